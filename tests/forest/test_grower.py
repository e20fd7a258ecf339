import itertools

import numpy as np
import pytest

from bpformat.forest.encoder import Encoder
from bpformat.forest.grower import GrowthOptions, grow_tree
from bpformat.forest.ranks import ColumnKind, RankMatrix
from bpformat.forest.targets import Targets
from bpformat.forest.training import train_forest


def score_split(outputs, weights, goes_right):
    return sum(((weights[side] @ outputs[side]) ** 2).sum() / weights[side].sum() for side in (goes_right, ~goes_right))


def list_threshold_splits(feature_matrix, min_leaf):
    splits = (
        np.where(np.isnan(column), missing_right, column > value)
        for column in feature_matrix.T
        for value in np.unique(column)
        for missing_right in (False, True)
    )
    return [split for split in splits if min(split.sum(), (~split).sum()) >= min_leaf]


def grow_forest(feature_matrix, targets, weights, options, kind=ColumnKind.ORDERED):
    matrix = RankMatrix.from_features(feature_matrix, 1).with_column_kind(np.ones(feature_matrix.shape[1], bool), kind)
    tree = grow_tree(matrix, targets, weights, options, np.random.default_rng(0))
    return matrix.assemble_forest([tree], options.depth)


@pytest.mark.parametrize(("class_count", "output_count"), [(2, 1), (5, 1), (20, 1), (3, 2), (0, 1), (0, 7)])
@pytest.mark.parametrize(("row_count", "min_leaf", "depth"), [(120, 1, 30), (120, 7, 4), (900, 2, 3)])
def test_every_split_is_optimal_and_no_leaf_is_splittable(class_count, output_count, row_count, min_leaf, depth):
    rng = np.random.default_rng([class_count, row_count])
    feature_matrix = rng.integers(9, size=(row_count, 3)).astype(float)
    feature_matrix[:, :2][rng.random((row_count, 2)) < 0.2] = np.nan
    weights, shape = rng.integers(4, size=row_count) * rng.uniform(1, 2, row_count), (row_count, output_count)
    labels = rng.integers(class_count, size=shape) if class_count else rng.normal(size=shape)
    targets = Targets.from_labels(labels, "classification" if class_count else "regression")
    outputs = np.eye(class_count)[labels].reshape(row_count, -1) if class_count else labels / labels.std(axis=0)
    forest = grow_forest(feature_matrix, targets, weights, GrowthOptions(depth, 3, min_leaf))
    leaves, pending = Encoder(forest).find_leaves(feature_matrix)[:, 0], [(0, np.flatnonzero(weights))]
    while pending:
        node, rows = pending.pop()
        splits = list_threshold_splits(feature_matrix[rows], min_leaf)
        if forest.is_leaf[node]:
            assert forest.level[node] == depth or not splits or (labels[rows] == labels[rows[0]]).all()
            continue
        goes_right = leaves[rows] >= forest.right[node]
        best_score = max(score_split(outputs[rows], weights[rows], split) for split in splits)
        assert min(goes_right.sum(), (~goes_right).sum()) >= min_leaf
        assert score_split(outputs[rows], weights[rows], goes_right) == pytest.approx(best_score, rel=1e-5)
        pending += [(node + 1, rows[~goes_right]), (forest.right[node], rows[goes_right])]


@pytest.mark.parametrize("kind", ["random", "boosted"])
@pytest.mark.parametrize("boundary", [1, 777, 31_415, 69_999])
def test_one_split_separates_neighbors_among_many_distinct_values(kind, boundary):
    values = 1.7e15 + np.arange(70_000.0)[:, None]
    labels = (np.arange(70_000) >= boundary).astype(int)
    options = {"kind": kind, "trees": 8 if kind == "random" else 1, "depth": 1, "min_leaf": 1}
    leaves = Encoder(train_forest(values, labels, task="classification", **options)).find_leaves(values)
    assert (leaves[boundary - 1] != leaves[boundary]).any()


@pytest.mark.parametrize("seed", range(5))
def test_categorical_split_is_the_best_subset_and_unseen_categories_follow_the_majority(seed):
    rng = np.random.default_rng(seed)
    categories = rng.integers(7, size=3000)
    labels = rng.permutation(7)[categories][:, None] + rng.normal(size=(3000, 1))
    targets, weights = Targets.from_labels(labels, "regression"), np.ones(3000)
    forest = grow_forest(categories[:, None] * 1.0, targets, weights, GrowthOptions(1, 1), ColumnKind.CATEGORICAL)
    goes_right = Encoder(forest).find_leaves(np.append(categories, 9.0)[:, None])[:, 0] == 2
    subsets = itertools.chain.from_iterable(itertools.combinations(range(7), size) for size in (1, 2, 3))
    best_score = max(score_split(labels, weights, np.isin(categories, subset)) for subset in subsets)
    assert score_split(labels, weights, goes_right[:-1]) == pytest.approx(best_score)
    assert goes_right.mean() < 0.5 and not goes_right[-1]


def test_one_hot_split_tests_for_one_value():
    values = np.random.default_rng(0).integers(12, size=(300, 4)).astype(float)
    forest = train_forest(values, values[:, 0] % 2, task="classification", trees=3, one_hot=True)
    assert (forest.test[~forest.is_leaf] < 0).all() and set(np.diff(forest.set_offsets)) == {1}


def test_constant_columns_do_not_stop_tree_growth():
    feature_matrix = np.zeros((40, 50))
    feature_matrix[:, 31] = np.arange(40)
    targets = Targets.from_labels(np.arange(40)[:, None] // 2, "classification")
    assert grow_forest(feature_matrix, targets, np.ones(40), GrowthOptions(64, 1)).is_leaf.sum() == 20
