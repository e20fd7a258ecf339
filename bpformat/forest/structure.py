"""A forest as flat arrays. It is validated once, on construction, so that kernels need no bounds checks."""

from collections.abc import Buffer, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from bpformat._utils.limits import MAX_COLUMNS, MAX_DEPTH, MAX_NODES, MAX_TREES
from bpformat.errors import InputError

LEAF = -1
ARRAY_TYPES = {
    "column": "<i4",
    "test": "<i4",
    "missing_right": "?",
    "cuts": "<f8",
    "cut_starts": "<i8",
    "members": "<i4",
    "set_starts": "<i8",
    "node_numbers": "<i4",
}
"""The dtype of each array, by on-disk key."""
_ATTRIBUTE_BY_KEY = {key: key for key in ARRAY_TYPES} | {
    "cuts": "thresholds",
    "cut_starts": "threshold_offsets",
    "members": "set_members",
    "set_starts": "set_offsets",
}


@dataclass(frozen=True, eq=False)
class Forest:
    """Binary trees over a float matrix in which NaN is a missing value and a category is represented by its index.

    The trees are concatenated with their nodes in preorder, so `column` alone determines their shape and the left
    child of a split is the next node. A split with `test >= 0` sends a value right if it exceeds the column's threshold
    at index `test`. A split with `test < 0` sends it right if it is in the category set at index `~test`. A column has
    thresholds or sets, never both. Arrays that violate these rules raise `InputError`.
    """

    depth: int
    """The number of code bits per tree: at least the depth of the deepest tree."""
    column: np.ndarray
    """int32 per node: the column that it tests, or `LEAF`."""
    test: np.ndarray
    """int32 per node; 0 at a leaf."""
    missing_right: np.ndarray
    """bool per node; False at a leaf."""
    thresholds: np.ndarray
    """float64: the concatenated thresholds of all columns, strictly increasing within a column."""
    threshold_offsets: np.ndarray
    """int64: the start of each column's thresholds, followed by their total count."""
    set_members: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """int32: the concatenated categories of all sets, strictly increasing within a set."""
    set_offsets: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    """int64: the start of each set's members, followed by their total count."""
    node_numbers: np.ndarray | None = None
    """int32 per node: its index within its tree in an imported model. None if that order is preorder."""

    def __post_init__(self) -> None:
        self._validate_topology()
        self._validate_splits()

    @classmethod
    def from_arrays(cls, depth: int, arrays: Mapping[str, Buffer]) -> Self:
        """Invert `to_arrays`. Each array may be any buffer that contains its bytes."""
        typed_arrays = {key: np.frombuffer(buffer, ARRAY_TYPES[key]).copy() for key, buffer in arrays.items()}
        max_flag = typed_arrays["missing_right"].view(np.uint8).max(initial=0)
        _check_invariant(max_flag <= 1, f"missing_right must be 0 or 1, got {max_flag}")
        return cls(depth, **{_ATTRIBUTE_BY_KEY[key]: array for key, array in typed_arrays.items()})

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by on-disk key. Together with `depth`, they define the forest."""
        arrays = {key: getattr(self, attribute) for key, attribute in _ATTRIBUTE_BY_KEY.items()}
        return {key: array.astype(ARRAY_TYPES[key], copy=False) for key, array in arrays.items() if array is not None}

    def truncate(self, tree_count: int) -> Self:
        """Return the first `tree_count` trees of a trained forest."""
        nodes = slice(self.tree_offsets[tree_count])
        return replace(self, column=self.column[nodes], test=self.test[nodes], missing_right=self.missing_right[nodes])

    @property
    def tree_count(self) -> int:
        return len(self.tree_offsets) - 1

    @property
    def column_count(self) -> int:
        return len(self.threshold_offsets) - 1

    @property
    def node_count(self) -> int:
        return len(self.column)

    @property
    def code_bits(self) -> int:
        return self.tree_count * self.depth

    @cached_property
    def code_bytes(self) -> int:
        return (self.code_bits + 7) // 8

    @cached_property
    def is_leaf(self) -> np.ndarray:
        return self.column == LEAF

    @cached_property
    def used_columns(self) -> np.ndarray:
        """The sorted indices of the columns that some split tests."""
        return np.flatnonzero(np.bincount(self.column + 1, minlength=1)[1:])

    @cached_property
    def tree_offsets(self) -> np.ndarray:
        """The index of each tree's root, followed by the node count."""
        running_minimum = np.minimum.accumulate(self._balance)
        return np.flatnonzero(np.diff(running_minimum, prepend=1))

    @cached_property
    def right(self) -> np.ndarray:
        """int32 per node: the right child of a split; undefined at a leaf."""
        # A left subtree has one more leaf than splits, so it ends where the balance first returns to its parent's.
        order = np.argsort(self._balance[:-1], kind="stable").astype(np.int32)
        right = np.zeros(self.node_count, np.int32)
        right[order[:-1]] = order[1:]
        return right

    @cached_property
    def parent(self) -> np.ndarray:
        """The parent of each node; undefined at a root."""
        parent, splits = np.zeros(self.node_count, np.int64), np.flatnonzero(~self.is_leaf)
        parent[splits + 1] = parent[self.right[splits]] = splits
        return parent

    @cached_property
    def level(self) -> np.ndarray:
        """uint8 per node: its distance from the root."""
        return self._levels_and_paths[0]

    @cached_property
    def path(self) -> np.ndarray:
        """uint64 per node: its `depth`-bit path, most significant bit first, padded by repeating the last bit."""
        return self._levels_and_paths[1]

    @cached_property
    def first_byte_nodes(self) -> np.ndarray:
        """int32 of shape (n_trees, 256): the node reached by each value of the first eight bits of a path."""
        nodes = self.tree_offsets[:-1, None].astype(np.int32)
        for _ in range(8):
            children = np.stack([nodes + 1, self.right[nodes]], axis=2)
            nodes = np.where(self.is_leaf[nodes][..., None], nodes[..., None], children).reshape(self.tree_count, -1)
        return nodes

    @cached_property
    def _balance(self) -> np.ndarray:
        """The number of splits minus the number of leaves before each node, and after the last."""
        return np.concatenate([[0], np.cumsum(np.where(self.is_leaf, -1, 1))]).astype(np.int32)

    @cached_property
    def _levels_and_paths(self) -> tuple[np.ndarray, np.ndarray]:
        level, path = np.zeros(self.node_count, np.uint8), np.zeros(self.node_count, np.uint64)
        nodes = self.tree_offsets[:-1]
        for remaining_bits in range(self.depth, 0, -1):
            splits = nodes[~self.is_leaf[nodes]]
            suffix_mask = np.uint64((1 << remaining_bits) - 1)
            path[splits + 1], path[self.right[splits]] = path[splits] & ~suffix_mask, path[splits] | suffix_mask
            nodes = np.concatenate([splits + 1, self.right[splits]])
            level[nodes] = self.depth - remaining_bits + 1
        _check_invariant(self.is_leaf[nodes].all(), f"a tree is deeper than {self.depth}")
        return level, path

    def _validate_topology(self) -> None:
        node_count = self.node_count
        _check_invariant(1 <= self.depth <= MAX_DEPTH, f"depth must be from 1 to {MAX_DEPTH}, got {self.depth}")
        _check_invariant(1 <= node_count <= MAX_NODES, f"expected 1 to {MAX_NODES} nodes, got {node_count}")
        _check_invariant(
            len(self.test) == len(self.missing_right) == node_count,
            f"test and missing_right must have length {node_count}, got {len(self.test)} and {len(self.missing_right)}",
        )
        _check_invariant(self.tree_offsets[-1] == node_count, "the last tree is incomplete")
        _check_invariant(self.tree_count <= MAX_TREES, f"expected at most {MAX_TREES} trees, got {self.tree_count}")
        _ = self._levels_and_paths  # Validates the depth of each tree.
        if (node_numbers := self.node_numbers) is not None:
            _check_invariant(
                len(node_numbers) == node_count, f"node_numbers must have length {node_count}, got {len(node_numbers)}"
            )
            tree_sizes = np.diff(self.tree_offsets)
            is_in_range = (node_numbers >= 0) & (node_numbers < np.repeat(tree_sizes, tree_sizes))
            _check_invariant(is_in_range.all(), "a node number is out of range")
            occurrences = np.bincount(np.repeat(self.tree_offsets[:-1], tree_sizes) + node_numbers)
            _check_invariant(occurrences.max() == 1, "a tree has a duplicate node number")

    def _validate_splits(self) -> None:
        column_count, is_leaf = self.column_count, self.is_leaf
        _check_invariant(0 <= column_count <= MAX_COLUMNS, f"expected 0 to {MAX_COLUMNS} columns, got {column_count}")
        _check_invariant(
            _is_increasing_per_range(self.thresholds, self.threshold_offsets) and not np.isnan(self.thresholds).any(),
            "each column's thresholds must be strictly increasing and not NaN",
        )
        _check_invariant(
            _is_increasing_per_range(self.set_members, self.set_offsets) and (self.set_members >= 0).all(),
            "each set's members must be strictly increasing and non-negative",
        )
        _check_invariant(
            not (self.test[is_leaf].any() or self.missing_right[is_leaf].any()),
            "test and missing_right must be 0 at a leaf",
        )
        column, test = self.column[~is_leaf], self.test[~is_leaf]
        _check_invariant(((column >= 0) & (column < column_count)).all(), "a split's column index is out of range")
        threshold_counts, set_count = np.diff(self.threshold_offsets)[column], len(self.set_offsets) - 1
        is_valid = np.where(test >= 0, test < threshold_counts, (~test < set_count) & (threshold_counts == 0))
        _check_invariant(is_valid.all(), "a split refers to a threshold or set that its column does not have")


def _is_increasing_per_range(values: np.ndarray, offsets: np.ndarray) -> bool:
    """Return whether `offsets` partitions `values` into strictly increasing ranges."""
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != len(values) or (offsets[1:] < offsets[:-1]).any():
        return False
    return bool(np.isin(np.flatnonzero(values[1:] <= values[:-1]) + 1, offsets).all())


def _check_invariant(condition: bool | np.bool_, reason: str) -> None:
    if not condition:
        raise InputError(f"The forest is invalid: {reason}.")
