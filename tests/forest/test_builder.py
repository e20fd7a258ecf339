import numpy as np
import pytest

from bpformat.errors import InputError
from bpformat.forest.builder import Tree, build_forest


def make_tree(left, right):
    return Tree(np.array(left), np.array(right), np.zeros(len(left), int), np.arange(len(left)) / 2, np.ones(len(left)))


def test_nodes_are_stored_in_preorder_with_their_original_numbers():
    forest = build_forest([make_tree([2, -1, 3, -1, -1], [1, -1, 4, -1, -1])], column_count=2)
    assert forest.column.tolist() == [0, 0, -1, -1, -1]
    assert forest.node_numbers.tolist() == [0, 2, 3, 4, 1]
    assert (forest.depth, forest.thresholds.tolist(), forest.threshold_offsets.tolist()) == (2, [0, 1], [0, 2, 2])


def test_unreachable_nodes_are_dropped():
    forest = build_forest([make_tree([3, -1, -1, -1, -1], [4, -1, -1, -1, -1]), make_tree([-1], [-1])], column_count=1)
    assert forest.column.tolist() == [0, -1, -1, -1]
    assert forest.node_numbers is None


def test_cyclic_tree_is_rejected():
    with pytest.raises(InputError, match="deeper than 64"):
        build_forest([make_tree([0, -1], [1, -1])], column_count=1)
