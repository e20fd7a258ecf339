"""Conversion of trees with explicit child arrays, as other libraries store them, to a flat `Forest`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.limits import MAX_DEPTH
from bpformat.errors import InputError
from bpformat.forest.structure import LEAF, Forest


@dataclass
class Tree:
    """Arrays with one entry per node, in any order that has the root first. `left` is negative at a leaf."""

    left: np.ndarray
    right: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    """A greater value goes right."""
    missing_right: np.ndarray
    sets: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The sorted categories that go right, for each node that tests a set instead of a threshold."""


class PreorderNodes(NamedTuple):
    """The nodes of all trees, as in `Forest`, but with the values of their thresholds."""

    column: np.ndarray
    threshold: np.ndarray
    set_test: np.ndarray
    """int32: the complement of the index of the node's set, or 0."""
    missing_right: np.ndarray
    node_numbers: np.ndarray | None = None


def build_forest(trees: Sequence[Tree], column_count: int, depth: int | None = None) -> Forest:
    """Flatten `trees` in preorder, dropping unreachable nodes. `depth` defaults to that of the deepest tree."""
    if not trees:
        raise InputError("The model has no trees; fit it with at least one.")
    set_indices: dict[tuple[int, ...], int] = {}
    *node_arrays, depths = zip(*(_flatten_tree(tree, set_indices) for tree in trees), strict=True)
    column, threshold, test, missing_right, node_numbers = map(np.concatenate, node_arrays)
    del node_arrays
    is_preorder = ((np.diff(node_numbers) == 1) | (node_numbers[1:] == 0)).all()
    nodes = PreorderNodes(column, threshold, test, missing_right, None if is_preorder else node_numbers)
    return build_preorder_forest(nodes, list(set_indices), column_count, depth or max(1, *depths))


def build_preorder_forest(
    nodes: PreorderNodes, sets: Sequence[tuple[int, ...]], column_count: int, depth: int
) -> Forest:
    column, threshold, test, missing_right, node_numbers = nodes
    has_threshold = (column != LEAF) & (test == 0)
    test[has_threshold], thresholds, threshold_offsets = _index_thresholds(
        column[has_threshold], threshold[has_threshold], column_count
    )
    return Forest(
        depth=depth,
        column=column,
        test=test,
        missing_right=missing_right,
        thresholds=thresholds,
        threshold_offsets=threshold_offsets,
        set_members=np.array([member for members in sets for member in members], np.int32),
        set_offsets=lengths_to_offsets([len(members) for members in sets]),
        node_numbers=node_numbers,
    )


def _flatten_tree(
    tree: Tree, set_indices: dict[tuple[int, ...], int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]:
    """Return the node arrays in preorder, and the depth. Sets not yet in `set_indices` are added to it."""
    order, depth = _compute_preorder(tree.left, tree.right)
    is_split = tree.left[order] >= 0
    set_test = np.zeros(len(tree.left), np.int32)
    for node, members in tree.sets.items():
        set_test[node] = ~set_indices.setdefault(members, len(set_indices))
    node_numbers = np.empty(len(order), np.int32)
    node_numbers[np.argsort(order, kind="stable")] = np.arange(len(order))
    column = np.where(is_split, tree.column[order], LEAF).astype(np.int32)
    missing_right = (tree.missing_right[order] != 0) & is_split
    return column, tree.threshold[order], set_test[order] * is_split, missing_right, node_numbers, depth


def _compute_preorder(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the reachable nodes in preorder, and the depth. The loops are vectorized over each level."""
    splits_by_level, nodes = [], np.zeros(1, np.intp)
    while len(splits := nodes[left[nodes] >= 0]):
        splits_by_level.append(splits)
        if len(splits_by_level) > MAX_DEPTH:
            raise InputError(
                f"The model has a tree deeper than {MAX_DEPTH}; fit it with max_depth={MAX_DEPTH} or less."
            )
        nodes = np.concatenate([left[splits], right[splits]])
    subtree_size = np.ones(len(left), np.intp)
    for splits in reversed(splits_by_level):
        subtree_size[splits] += subtree_size[left[splits]] + subtree_size[right[splits]]
    position, order = np.zeros(len(left), np.intp), np.zeros(subtree_size[0], np.intp)
    for splits in splits_by_level:
        position[left[splits]] = position[splits] + 1
        position[right[splits]] = position[splits] + 1 + subtree_size[left[splits]]
    descendants = np.flatnonzero(position)
    order[position[descendants]] = descendants
    return order, len(splits_by_level)


def _index_thresholds(
    column: np.ndarray, threshold: np.ndarray, column_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each split's index among its column's distinct thresholds, those thresholds, and their column offsets."""
    order = np.lexsort((threshold, column))
    column, threshold = column[order], threshold[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (column[1:] != column[:-1]) | (threshold[1:] != threshold[:-1])
    offsets = np.searchsorted(column[is_first], np.arange(column_count + 1)).astype(np.int64)
    indices = np.empty(len(order), np.int32)
    indices[order] = np.cumsum(is_first) - 1 - offsets[column]
    return indices, threshold[is_first].astype(np.float64) + 0.0, offsets  # Adding zero turns -0.0 into 0.0.
