import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier

from bpformat.errors import InputError
from bpformat.forest.encoder import Encoder
from bpformat.forest.ercp import build_node_indicator, get_node_columns
from bpformat.forest.importers.dispatch import import_model
from tests.forest.arbitrary import make_arbitrary_forest, make_arbitrary_matrix


@pytest.mark.parametrize("options", [{}, {"max_leaf_nodes": 12}, {"ccp_alpha": 0.01}])
def test_matrix_equals_decision_path(options):
    rng = np.random.default_rng(0)
    feature_matrix = np.where(rng.random((300, 4)) < 0.1, np.nan, rng.normal(size=(300, 4)))
    model = ExtraTreesClassifier(5, random_state=0, **options).fit(
        feature_matrix, feature_matrix[:, 0] > feature_matrix[:, 1]
    )
    forest = import_model(model).forest
    actual = build_node_indicator(forest, Encoder(forest).find_leaves(feature_matrix))
    expected = [tree.decision_path(feature_matrix) for tree in model.estimators_]
    assert np.array_equal(actual.toarray(), np.hstack([tree_matrix.toarray() for tree_matrix in expected]))


@pytest.mark.parametrize("seed", range(20))
def test_each_row_contains_its_path_nodes_in_sorted_order(seed):
    rng = np.random.default_rng(seed)
    forest = make_arbitrary_forest(rng)
    leaves = Encoder(forest).find_leaves(make_arbitrary_matrix(rng, 20))
    matrix, columns = build_node_indicator(forest, leaves), get_node_columns(forest)
    for row, row_leaves in enumerate(leaves):
        visited = []
        for node, leaf in zip(forest.tree_offsets, row_leaves, strict=False):
            while node != leaf:
                visited.append(node)
                node = forest.right[node] if leaf >= forest.right[node] else node + 1
        assert matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]].tolist() == sorted(
            columns[[*visited, *row_leaves]]
        )


def test_row_dot_products_do_not_overflow_with_multiple_tasks():
    feature_matrix = np.random.default_rng(0).normal(size=(9000, 2))
    model = ExtraTreesClassifier(60, max_depth=9, random_state=0).fit(feature_matrix[:200], np.arange(200) % 2)
    forest = import_model(model).forest
    matrix = build_node_indicator(forest, Encoder(forest).find_leaves(feature_matrix), threads=2)
    assert (matrix != model.decision_path(feature_matrix)[0]).nnz == 0
    assert (matrix[:1] @ matrix[:1].T)[0, 0] == matrix.indptr[1] > 255


def test_empty_leaves_give_an_empty_matrix():
    forest = make_arbitrary_forest(np.random.default_rng(0))
    assert build_node_indicator(forest, np.zeros((0, forest.tree_count), np.int32)).shape == (0, forest.node_count)


def test_out_of_range_leaves_are_rejected():
    forest = make_arbitrary_forest(np.random.default_rng(0))
    with pytest.raises(InputError, match="outside its tree"):
        build_node_indicator(forest, np.full((1, forest.tree_count), forest.node_count))
