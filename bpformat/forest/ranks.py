"""Rank encoding of features for training, and conversion of the fitted trees back to feature values.

Ranks keep any two different values apart, however close they are.
"""

import itertools
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets, split_range
from bpformat._utils.intrinsics import get_bit_length
from bpformat._utils.jit import bare_kernel, inline
from bpformat._utils.parallel import map_parallel
from bpformat.forest.builder import PreorderNodes, build_preorder_forest
from bpformat.forest.histogram import MISSING_RANK
from bpformat.forest.structure import LEAF, Forest
from bpformat.forest.thresholds import choose_thresholds

NO_RANK = np.iinfo(np.int32).max
NODE_DTYPE = np.dtype(
    [
        ("parent", "i4"),
        ("right", "i4"),  # The left child is the next node.
        ("level", "i4"),
        ("start", "i4"),  # The node's range of the training rows, once they are ordered by leaf.
        ("stop", "i4"),
        ("column", "i4"),
        ("missing_right", "i4"),
        ("max_left_rank", "i4"),  # The gap between the training rows on the two sides of a threshold.
        ("min_right_rank", "i4"),
        ("member_count", "i4"),
    ]
)
_SPLIT_FIELDS = ["column", "missing_right", "max_left_rank", "min_right_rank", "member_count"]
_CELLS_PER_TASK = 1 << 18


class ColumnKind(IntEnum):
    """How a split tests a column."""

    ORDERED = 0
    CATEGORICAL = 1
    """For any set of values."""
    ONE_HOT = 2
    """For one value, as a split on a one-hot encoding does."""


class RankTree(NamedTuple):
    """A tree over ranks, in which a split has a gap instead of a threshold."""

    nodes: np.ndarray
    """Of `NODE_DTYPE`, in preorder."""
    members: np.ndarray
    """The ranks that each set test sends right, concatenated."""


class RankMatrix(NamedTuple):
    """A feature matrix in which each value is replaced by its position, from 1, among its column's distinct values."""

    ranks: np.ndarray
    """int32[column, row]."""
    column_kinds: np.ndarray
    values: np.ndarray
    """The sorted distinct values of all columns."""
    value_offsets: np.ndarray
    medians: np.ndarray
    """NaN for a column with missing values, whose side each split learns."""
    max_category_rank: int = 0

    @classmethod
    def from_features(cls, feature_matrix: np.ndarray, threads: int | None) -> Self:
        row_count, column_count = feature_matrix.shape
        ranks, medians = np.empty((column_count, row_count), np.int32), np.empty(column_count)

        def rank_columns(columns: slice) -> list[np.ndarray]:
            values = np.ascontiguousarray(feature_matrix[:, columns].T, np.float64) + 0.0  # -0.0 becomes 0.0.
            sorted_values, counts = np.sort(values), np.empty(len(values), np.int64)
            medians[columns] = np.where(np.isnan(sorted_values[:, -1]), np.nan, sorted_values[:, (row_count - 1) // 2])
            hash_table = np.empty(2 << row_count.bit_length(), np.int32)
            bits = values.view(np.uint64), sorted_values.view(np.uint64)
            _rank_values(values, sorted_values, *bits, hash_table, ranks[columns], counts)
            return [column[:count].copy() for column, count in zip(sorted_values, counts, strict=True)]

        tasks = split_range(column_count, max(1, _CELLS_PER_TASK // row_count))
        distinct_values = [values for columns in map_parallel(rank_columns, tasks, threads) for values in columns]
        offsets = lengths_to_offsets(list(map(len, distinct_values)))
        return cls(ranks, np.zeros(column_count, np.int8), np.concatenate([[], *distinct_values]), offsets, medians)

    def with_column_kind(self, is_selected: np.ndarray, kind: ColumnKind) -> Self:
        """Return the matrix with `kind` for the selected columns, whose values must be non-negative integers."""
        max_rank = int(np.diff(self.value_offsets)[is_selected].max(initial=0))
        return self._replace(column_kinds=np.where(is_selected, kind, 0).astype(np.int8), max_category_rank=max_rank)

    def find_leaves(self, tree: RankTree) -> np.ndarray:
        """Return the leaf of each row. A threshold lies in the middle of its gap."""
        leaves, member_offsets = (
            np.empty(self.ranks.shape[1], np.uint32),
            lengths_to_offsets(tree.nodes["member_count"]),
        )
        scratch = (
            np.arange(len(leaves), dtype=np.uint32),
            np.empty_like(leaves),
            np.zeros(self.max_category_rank + 1, bool),
        )
        _route_rows(self.ranks, tree.nodes.copy(), tree.members, member_offsets, *scratch, leaves)
        return leaves

    def assemble_forest(self, trees: Iterable[RankTree], depth: int) -> Forest:
        """Return the equivalent forest over the original feature values."""
        split_dtype = np.dtype([(name, "i4") for name in _SPLIT_FIELDS])
        # Only the fields of the splits are retained, because a deep forest has tens of millions of nodes.
        tree_nodes, members = zip(
            *((tree.nodes[_SPLIT_FIELDS].astype(split_dtype), tree.members) for tree in trees), strict=True
        )
        nodes = np.concatenate(tree_nodes)
        del tree_nodes
        thresholds, missing_right = self._resolve_thresholds(nodes)
        set_test, sets = self._resolve_sets(nodes, np.concatenate(members))
        preorder_nodes = PreorderNodes(nodes["column"].copy(), thresholds, set_test, missing_right)
        return build_preorder_forest(preorder_nodes, sets, len(self.ranks), depth)

    def _resolve_thresholds(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the threshold and `missing_right` of every node."""
        thresholds, missing_right = np.full(len(nodes), np.inf), nodes["missing_right"] != 0
        splits = np.flatnonzero(nodes["min_right_rank"] != NO_RANK)
        columns = nodes["column"][splits]
        gaps = (self.value_offsets[columns] + nodes[side][splits] - 1 for side in ("max_left_rank", "min_right_rank"))
        thresholds[splits] = choose_thresholds(self.values, self.value_offsets, *gaps)
        medians = self.medians[columns]
        missing_right[splits] = np.where(np.isnan(medians), missing_right[splits], medians > thresholds[splits])
        return thresholds, missing_right

    def _resolve_sets(self, nodes: np.ndarray, member_ranks: np.ndarray) -> tuple[np.ndarray, list[tuple[int, ...]]]:
        """Return the `set_test` of every node, and the distinct sets."""
        splits = np.flatnonzero(nodes["column"] != LEAF)
        splits = splits[self.column_kinds[nodes["column"][splits]] != ColumnKind.ORDERED]
        counts = nodes["member_count"][splits]
        value_indices = np.repeat(self.value_offsets[nodes["column"][splits]], counts) + member_ranks - 1
        members, set_test = self.values[value_indices].astype(np.int64).tolist(), np.zeros(len(nodes), np.int32)
        set_indices: dict[tuple[int, ...], int] = {}
        set_test[splits] = [
            ~set_indices.setdefault(tuple(sorted(members[start:stop])), len(set_indices))
            for start, stop in itertools.pairwise(lengths_to_offsets(counts).tolist())
        ]
        return set_test, list(set_indices)


@bare_kernel
def _route_rows(
    ranks: np.ndarray,
    nodes: np.ndarray,
    members: np.ndarray,
    member_offsets: np.ndarray,
    rows: np.ndarray,
    right_rows: np.ndarray,
    is_member: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """Partition `rows` from the root down, overwriting each node's range."""
    nodes[0].stop = len(rows)
    for index in range(len(nodes)):
        node, node_rows = nodes[index], rows[nodes[index].start : nodes[index].stop]
        if node.column == LEAF:
            for row in node_rows:
                leaves[row] = index
            continue
        column, node_members = ranks[node.column], members[member_offsets[index] : member_offsets[index + 1]]
        threshold = NO_RANK if node.min_right_rank == NO_RANK else (node.max_left_rank + node.min_right_rank - 1) // 2
        for member in node_members:
            is_member[member] = True
        left_count = right_count = np.uint32(0)
        for row in node_rows:
            rank = column[row]
            is_right = is_member[rank] if len(node_members) else rank > threshold
            is_right |= (rank == MISSING_RANK) & (node.missing_right != 0)
            node_rows[left_count] = right_rows[right_count] = row
            left_count, right_count = np.uint32(left_count + (not is_right)), np.uint32(right_count + is_right)
        for position in range(right_count):
            node_rows[left_count + position] = right_rows[position]
        for member in node_members:
            is_member[member] = False
        nodes[index + 1].start, nodes[node.right].stop = node.start, node.stop
        nodes[index + 1].stop = nodes[node.right].start = node.start + left_count


@bare_kernel
def _rank_values(
    values: np.ndarray,
    sorted_values: np.ndarray,
    bits: np.ndarray,
    sorted_bits: np.ndarray,
    hash_table: np.ndarray,
    ranks: np.ndarray,
    distinct_counts: np.ndarray,
) -> None:
    """Move each column's distinct values to the front of `sorted_values`, and look up every value's rank.

    A sort and a hash table are several times faster than an argsort.
    """
    for column in range(len(values)):
        distinct, count = sorted_values[column], 0
        for value in distinct:
            if not np.isnan(value) and (count == 0 or value != distinct[count - 1]):
                distinct[count], count = value, count + 1
        distinct_counts[column], mask = count, (2 << get_bit_length(count)) - 1
        for slot in range(mask + 1):
            hash_table[slot] = MISSING_RANK
        for index in range(count):
            slot = _hash_bits(sorted_bits[column, index]) & mask
            while hash_table[slot] != MISSING_RANK:
                slot = slot + 1 & mask
            hash_table[slot] = index + 1
        for row in range(values.shape[1]):
            slot = _hash_bits(bits[column, row]) & mask
            while hash_table[slot] != MISSING_RANK and distinct[hash_table[slot] - 1] != values[column, row]:
                slot = slot + 1 & mask
            ranks[column, row] = hash_table[slot]


@inline
def _hash_bits(bits: np.uint64) -> np.int64:
    return np.int64((bits ^ bits >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32))
