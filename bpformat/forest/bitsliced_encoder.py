"""A bit-sliced encoder for forests of small trees. It evaluates every test on every row, giving one bit per row.

That takes more operations than traversal, but they are vector operations: a test is a few comparisons for 512 rows,
and a split is one AND of the mask of rows that reach it with the mask of rows that pass its test.
"""

from typing import NamedTuple, Self

import numpy as np

from bpformat._utils.arrays import allocate_aligned
from bpformat._utils.intrinsics import ROW_LANES, compare_greater_equal, load_row, store_row
from bpformat._utils.jit import bare_kernel, inline
from bpformat.forest.structure import Forest

BLOCK_ROWS = 32 * ROW_LANES

_WORDS_PER_BLOCK = BLOCK_ROWS // 64
_MAX_SPLITS = 1 << 17
_SPLIT_DTYPE = np.dtype([("test", "u4"), ("node_mask", "u4"), ("child_masks", "u4"), ("plane", "u4")])
# Entry `b` has bit `i` of `b` in its byte `i`.
_BITS_TO_BYTES = (
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").view(np.uint64).ravel()
)


class BitslicedEncoder(NamedTuple):
    """A forest prepared for one float dtype. Its distinct tests are grouped by column."""

    columns: np.ndarray
    """The columns that have tests."""
    test_offsets: np.ndarray
    """The first test of each of `columns`, followed by the test count."""
    bounds: np.ndarray
    """Per test: the smallest value that goes right."""
    missing_right: np.ndarray
    """Per test: a word of all ones or all zeros."""
    splits: np.ndarray
    """In preorder. `node_mask` and `child_masks` index the row masks, of which there are two per level. `plane` is
    twice the bit position in the code, plus one if the right child is a leaf."""
    tree_count: int
    depth: int

    @classmethod
    def from_forest(cls, forest: Forest, dtype: np.dtype) -> Self | None:
        """Return None if traversal is faster, or if the forest has set tests, which only traversal supports."""
        nodes = np.flatnonzero(~forest.is_leaf)
        if len(nodes) > _MAX_SPLITS or (forest.test < 0).any():
            return None
        threshold_indices = forest.threshold_offsets[forest.column[nodes]] + forest.test[nodes]
        # A test is identified by twice its threshold index, plus one if missing values go right.
        tests, split_tests = np.unique(2 * threshold_indices + forest.missing_right[nodes], return_inverse=True)
        dtype = np.dtype(np.float32) if _is_float32_safe(forest.thresholds) else dtype
        traversal_steps = np.maximum.reduceat(forest.level, forest.tree_offsets[:-1]).sum(dtype=np.int64)
        bitsliced_cost = len(tests) * dtype.itemsize + 32 * (len(forest.used_columns) + forest.code_bits)
        if bitsliced_cost > 224 * traversal_steps:
            return None

        is_right_child = np.zeros(forest.node_count, bool)
        is_right_child[forest.right[nodes]] = True
        level, tree = forest.level[nodes].astype(np.int64), np.searchsorted(forest.tree_offsets, nodes, "right") - 1
        splits = np.empty(len(nodes), _SPLIT_DTYPE)
        splits["test"] = split_tests
        splits["node_mask"] = 2 * level + is_right_child[nodes]
        splits["child_masks"] = 2 * level + 2
        splits["plane"] = 2 * (tree * forest.depth + level) + forest.is_leaf[forest.right[nodes]]
        first_tests = np.searchsorted(tests >> 1, forest.threshold_offsets[forest.used_columns])
        return cls(
            columns=forest.used_columns,
            test_offsets=np.append(first_tests, len(tests)),
            bounds=find_next_float(forest.thresholds[tests >> 1], dtype),
            missing_right=(-(tests & 1)).view(np.uint64),
            splits=splits,
            tree_count=forest.tree_count,
            depth=forest.depth,
        )

    def encode(self, flat_matrix: np.ndarray, row_stride: int, column_stride: int, codes: np.ndarray) -> None:
        """Fill `codes`, one block of rows at a time."""
        test_masks, node_masks, planes = (
            allocate_aligned((mask_count, ROW_LANES), np.int32)
            for mask_count in (len(self.bounds), 2 * self.depth + 2, 16 * codes.shape[1])
        )
        values, missing_mask = allocate_aligned((BLOCK_ROWS,), self.bounds.dtype), np.empty(_WORDS_PER_BLOCK, np.uint64)
        test_words = test_masks.view(np.uint64)
        node_masks[0] = -1  # Every row reaches the root.
        for first_row in range(0, len(codes), BLOCK_ROWS):
            block, block_matrix = codes[first_row : first_row + BLOCK_ROWS], flat_matrix[first_row * row_stride :]
            _evaluate_tests(self, block_matrix, row_stride, column_stride, len(block), values, missing_mask, test_words)
            planes[:] = 0
            _apply_splits(self.splits, self.tree_count, self.depth, test_masks, node_masks, planes)
            _transpose_planes(planes.view(np.uint8), block)


def find_next_float(thresholds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the smallest float of `dtype` that exceeds each threshold, or NaN if none does."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(dtype)
        successor = np.where(nearest > thresholds, nearest, np.nextafter(nearest, np.inf))
        return np.where(thresholds == np.inf, np.nan, successor)


def _is_float32_safe(thresholds: np.ndarray) -> bool:
    """Return whether no value crosses a threshold when cast to float32, as in a model trained on float32."""
    with np.errstate(over="ignore"):
        successors = find_next_float(thresholds, thresholds.dtype)
        return bool((thresholds.astype(np.float32) != successors.astype(np.float32)).all())


@bare_kernel
def _evaluate_tests(
    encoder: BitslicedEncoder,
    flat_matrix: np.ndarray,
    row_stride: int,
    column_stride: int,
    row_count: int,
    values: np.ndarray,
    missing_mask: np.ndarray,
    test_masks: np.ndarray,
) -> None:
    """Set a bit in `test_masks[test]` for each row that goes right."""
    for index in range(len(encoder.columns)):
        column_offset = encoder.columns[index] * column_stride
        for row in range(row_count):
            values[row] = flat_matrix[np.uint64(column_offset + row * row_stride)]
        for word in range(_WORDS_PER_BLOCK):
            missing_mask[word] = ~compare_greater_equal(values, word, -np.inf)
        for test in range(np.uint64(encoder.test_offsets[index]), np.uint64(encoder.test_offsets[index + 1])):
            bound, missing_right = encoder.bounds[test], encoder.missing_right[test]
            for word in range(_WORDS_PER_BLOCK):
                test_masks[test, word] = compare_greater_equal(values, word, bound) | missing_mask[word] & missing_right


@bare_kernel
def _apply_splits(
    splits: np.ndarray, tree_count: int, depth: int, test_masks: np.ndarray, node_masks: np.ndarray, planes: np.ndarray
) -> None:
    """Set a bit in `planes[2 * position]` for each row whose code has a one at that bit position.

    Masks that are added are disjoint, so addition equals OR.
    """
    for split in splits:
        node_mask = load_row(node_masks, split.node_mask)
        right_mask = node_mask & load_row(test_masks, split.test)
        store_row(node_masks, split.child_masks, node_mask - right_mask)
        store_row(node_masks, split.child_masks + 1, right_mask)
        store_row(planes, split.plane, load_row(planes, split.plane) + right_mask)
    for tree in range(tree_count):
        padding_mask = load_row(planes, 0) * 0  # A path that ends at a right child is padded with ones.
        for position in range(tree * depth, (tree + 1) * depth):
            padding_mask = padding_mask + load_row(planes, 2 * position + 1)
            store_row(planes, 2 * position, load_row(planes, 2 * position) + padding_mask)


@bare_kernel
def _transpose_planes(planes: np.ndarray, codes: np.ndarray) -> None:
    for first_row in range(0, len(codes), 8):
        for byte in range(codes.shape[1]):
            row_bytes = _gather_code_bytes(planes, byte, np.uint64(first_row >> 3))
            for row in range(8):
                if first_row + row < len(codes):
                    codes[np.uint64(first_row + row), byte] = row_bytes >> np.uint64(8 * row)


@inline
def _gather_code_bytes(planes: np.ndarray, byte: int, row_group: int) -> np.uint64:
    """Return one code byte of each of the eight rows in `row_group`, packed into a word."""
    row_bytes = np.uint64(0)
    for bit in range(8):
        row_bytes += row_bytes + _BITS_TO_BYTES[planes[np.uint64(16 * byte + 2 * bit), row_group]]
    return row_bytes
