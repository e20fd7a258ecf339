import numpy as np

from bpformat.forest.encoder import Encoder
from bpformat.forest.training import train_forest


def train_boosted(feature_matrix, labels, **options):
    return train_forest(feature_matrix, labels[:, None], task="regression", kind="boosted", **options)


def test_no_leaf_has_fewer_rows_than_min_leaf():
    feature_matrix = np.random.default_rng(0).normal(size=(2000, 5))
    forest = train_boosted(feature_matrix, feature_matrix[:, 0] * feature_matrix[:, 1], trees=5, depth=64, min_leaf=17)
    assert np.bincount(Encoder(forest).find_leaves(feature_matrix).ravel())[forest.is_leaf].min() == 17


def test_later_trees_fit_the_residuals_of_earlier_ones():
    feature_matrix = np.random.default_rng(0).integers(0, 2, (400, 3)).astype(float)
    forest = train_boosted(
        feature_matrix, feature_matrix @ [1, 100, 10], trees=3, depth=1, max_features=1, learning_rate=1, l2_penalty=1
    )
    assert forest.column[forest.tree_offsets[:-1]].tolist() == [1, 2, 0]


def test_subsampled_trees_find_a_rare_class():
    feature_matrix = np.random.default_rng(0).normal(size=(40_000, 3))
    labels = np.digitize(feature_matrix[:, 0], [0, 3.3])
    forest = train_forest(
        feature_matrix, labels, task="classification", kind="boosted", trees=3, depth=3, max_features=1
    )
    leaves = Encoder(forest).find_leaves(feature_matrix)[:, -1]
    assert 10 < (labels == 2).sum() < 40
    assert np.mean(labels[np.isin(leaves, leaves[labels == 2])] == 2) > 0.8
