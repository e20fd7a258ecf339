"""Encoding of a feature matrix as leaves and bit-packed codes."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import make_read_only, split_range
from bpformat._utils.binding import bind_kernel
from bpformat._utils.jit import bare_kernel, inline
from bpformat._utils.parallel import run_parallel
from bpformat.errors import InputError
from bpformat.forest.bitsliced_encoder import BLOCK_ROWS, BitslicedEncoder, find_next_float
from bpformat.forest.structure import Forest
from bpformat.typing import Codes

_STEPS_PER_TASK = 1 << 21
_MAX_INITIAL_STEPS = 1 << 21
_INTERLEAVED_ROWS = 64  # These rows, or the trees of a single row, are traversed in lockstep, to overlap their steps.
_FLOAT_DTYPES = np.dtype(np.float32), np.dtype(np.float64)
_RECORD_DTYPE = np.dtype(
    [("bound", "f8"), ("sign", "f8"), ("column", "u4"), ("child", "u4"), ("node", "i4"), ("set", "i4")]
)

type _ChunkEncoder = Callable[[np.ndarray, int, int, np.ndarray], None]
"""Takes the flattened feature matrix, its row stride, its column stride, and the output array to fill."""


class _TraversalTable(NamedTuple):
    """A forest arranged for branchless traversal. The roots come first, and siblings are adjacent.

    A row moves to the record at `child + (sign * value >= bound)`. The comparison is false for NaN, so a split that
    sends missing values right has sign -1 and swapped children. A leaf points to itself.
    """

    records: np.ndarray
    tree_depths: np.ndarray
    set_members: np.ndarray
    set_offsets: np.ndarray


class Encoder:
    """Applies a forest to feature matrices of shape (n_rows, forest.column_count)."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self._encoded_row_count = 0
        self._bitsliced_encoders: dict[np.dtype, BitslicedEncoder | None] = {}

    def find_leaves(self, feature_matrix: np.ndarray, threads: int | None = None) -> NDArray[np.int32]:
        """Return the node index of each row's leaf in each tree, with shape (n_rows, n_trees)."""
        leaves = np.empty((len(feature_matrix), self.forest.tree_count), np.int32)
        self._run_chunks(leaves, self._validate_matrix(feature_matrix), self._fill_leaves, _INTERLEAVED_ROWS, threads)
        return leaves

    def encode(self, feature_matrix: np.ndarray, threads: int | None = None) -> Codes:
        """Return the code of each row, with shape (n_rows, forest.code_bytes)."""
        feature_matrix = self._validate_matrix(feature_matrix)
        codes = np.empty((len(feature_matrix), self.forest.code_bytes), np.uint8)
        self._encoded_row_count += len(feature_matrix)
        if self._encoded_row_count * max(self.forest.code_bits, self.forest.column_count) <= _MAX_INITIAL_STEPS:
            # A few milliseconds of work do not justify compiling the bit-sliced kernels, or a second dtype.
            self._run_chunks(
                codes, np.asarray(feature_matrix, np.float64), self._fill_codes, _INTERLEAVED_ROWS, threads
            )
        elif len(feature_matrix) >= BLOCK_ROWS and (bitsliced := self._get_bitsliced_encoder(feature_matrix.dtype)):
            self._run_chunks(codes, feature_matrix, bitsliced.encode, 4 * BLOCK_ROWS, threads)
        else:
            self._run_chunks(codes, feature_matrix, self._fill_codes, _INTERLEAVED_ROWS, threads)
        return codes

    def create_row_encoder(self, code: Codes) -> Callable[[np.ndarray], None]:
        """Return a function that encodes one row into `code`, for one thread at a time.

        It does not validate its matrix, which must be C-contiguous native float32 or float64, with every column.
        """
        leaves, cursors = np.empty((1, self.forest.tree_count), np.int32), np.empty(_INTERLEAVED_ROWS, np.uint32)
        pack_paths = bind_kernel(_pack_paths, leaves, self.forest.path, self.forest.depth, code)

        @cache
        def bind_traversal(dtype: np.dtype) -> Callable[[np.ndarray], None]:
            example = make_read_only(np.empty(0, dtype))
            return bind_kernel(_traverse_trees, *self._traversal_table, 0, 1, cursors, leaves, examples=(example,))

        def encode_row(feature_matrix: np.ndarray) -> None:
            bind_traversal(feature_matrix.dtype)(feature_matrix[0])
            pack_paths()

        return encode_row

    def _get_bitsliced_encoder(self, dtype: np.dtype) -> BitslicedEncoder | None:
        if dtype not in self._bitsliced_encoders:
            self._bitsliced_encoders[dtype] = BitslicedEncoder.from_forest(self.forest, dtype)
        return self._bitsliced_encoders[dtype]

    def _validate_matrix(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Check the shape, and convert to float32 if that is lossless or else to float64."""
        if feature_matrix.ndim != 2 or feature_matrix.shape[1] != self.forest.column_count:
            raise InputError(
                f"feature_matrix must have shape (n_rows, {self.forest.column_count}), got {feature_matrix.shape}."
            )
        if feature_matrix.dtype in _FLOAT_DTYPES:
            return feature_matrix
        return feature_matrix.astype(np.float32 if np.can_cast(feature_matrix.dtype, np.float32) else np.float64)

    def _run_chunks(
        self,
        output: np.ndarray,
        feature_matrix: np.ndarray,
        encode_chunk: _ChunkEncoder,
        row_alignment: int,
        threads: int | None,
    ) -> None:
        """Call `encode_chunk` in parallel on chunks whose row count is a multiple of `row_alignment`."""
        row_count, column_count = feature_matrix.shape
        is_column_major = feature_matrix.flags.f_contiguous
        # With a flat read-only array and explicit strides, numba compiles one specialization per dtype.
        flat_matrix = make_read_only(feature_matrix.ravel("F" if is_column_major else "C"))
        row_stride, column_stride = (1, row_count) if is_column_major else (column_count, 1)
        if row_count <= row_alignment:
            encode_chunk(flat_matrix, row_stride, column_stride, output)
            return
        rows_per_task = row_alignment * max(1, _STEPS_PER_TASK // self.forest.code_bits // row_alignment)

        def encode_slice(row_slice: slice) -> None:
            encode_chunk(flat_matrix[row_slice.start * row_stride :], row_stride, column_stride, output[row_slice])

        run_parallel(encode_slice, split_range(row_count, rows_per_task), threads)

    def _fill_leaves(self, flat_matrix: np.ndarray, row_stride: int, column_stride: int, leaves: np.ndarray) -> None:
        cursors = np.empty(_INTERLEAVED_ROWS, np.uint32)
        _traverse_trees(*self._traversal_table, row_stride, column_stride, cursors, leaves, flat_matrix)

    def _fill_codes(self, flat_matrix: np.ndarray, row_stride: int, column_stride: int, codes: np.ndarray) -> None:
        leaves = np.empty((len(codes), self.forest.tree_count), np.int32)
        self._fill_leaves(flat_matrix, row_stride, column_stride, leaves)
        _pack_paths(leaves, self.forest.path, self.forest.depth, codes)

    @cached_property
    def _traversal_table(self) -> _TraversalTable:
        forest = self.forest
        return _TraversalTable(
            records=_build_node_records(forest),
            tree_depths=np.maximum.reduceat(forest.level, forest.tree_offsets[:-1]),
            set_members=forest.set_members.astype(np.float64),
            set_offsets=forest.set_offsets.astype(np.int64),
        )


def leaves_to_codes(forest: Forest, leaves: np.ndarray) -> Codes:
    """Pack the paths to `leaves`, which are node indices of shape (n_rows, n_trees)."""
    codes = np.empty((len(leaves), forest.code_bytes), np.uint8)
    _pack_paths(np.ascontiguousarray(leaves, np.int32), forest.path, forest.depth, codes)
    return codes


def _build_node_records(forest: Forest) -> np.ndarray:
    splits = np.flatnonzero(~forest.is_leaf)
    column, test, is_swapped = forest.column[splits], forest.test[splits], forest.missing_right[splits]
    first_child = forest.tree_count + 2 * np.arange(len(splits))
    record_index = np.empty(forest.node_count, np.int64)
    record_index[forest.tree_offsets[:-1]] = np.arange(forest.tree_count)
    record_index[splits + 1] = first_child + is_swapped
    record_index[forest.right[splits]] = first_child + ~is_swapped

    # Initialize every record as a leaf, then overwrite the splits.
    records = np.zeros(forest.node_count, _RECORD_DTYPE)
    records["bound"], records["child"], records["set"] = np.nan, np.arange(forest.node_count), -1
    records["node"][record_index] = np.arange(forest.node_count)

    threshold_index = np.where(test >= 0, forest.threshold_offsets[column] + test, -1)
    threshold = np.append(forest.thresholds, np.nan)[threshold_index]  # NaN for a set test.
    split_records = record_index[splits]
    records["bound"][split_records] = np.where(is_swapped, -threshold, find_next_float(threshold, threshold.dtype))
    records["sign"][split_records] = np.where(is_swapped, -1, 1)
    records["column"][split_records] = column
    records["child"][split_records] = first_child
    records["set"][split_records] = np.maximum(~test, -1)
    return records


@bare_kernel
def _traverse_trees(
    records: np.ndarray,
    tree_depths: np.ndarray,
    set_members: np.ndarray,
    set_offsets: np.ndarray,
    row_stride: int,
    column_stride: int,
    cursors: np.ndarray,
    leaves: np.ndarray,
    flat_matrix: np.ndarray,
) -> None:
    """Fill `leaves`. `cursors` is scratch space for the current record index of each interleaved row or tree."""
    has_sets, tree_count = len(set_offsets) > 1, len(tree_depths)
    row_step, tree_step = (0, 1) if len(leaves) == 1 else (1, 0)
    for first_row in range(0, len(leaves), _INTERLEAVED_ROWS):
        for first_tree in range(0, tree_count, _INTERLEAVED_ROWS if tree_step else 1):
            remaining_count = tree_count - first_tree if tree_step else len(leaves) - first_row
            lane_count, depth = min(_INTERLEAVED_ROWS, remaining_count), 0
            for lane in range(lane_count):
                cursors[lane] = first_tree + lane * tree_step
                depth = max(depth, tree_depths[cursors[lane]])
            for _ in range(depth):
                for lane in range(lane_count):
                    record, row = records[cursors[lane]], first_row + lane * row_step
                    value = flat_matrix[np.uint64(row * row_stride + record.column * column_stride)]
                    if has_sets and record.set >= 0 and value == value:
                        is_member = _is_set_member(set_members, set_offsets, record.set, value)
                        cursors[lane] = record.child + (is_member == (record.sign > 0))
                    else:
                        cursors[lane] = record.child + (record.sign * value >= record.bound)
            for lane in range(lane_count):
                leaves[first_row + lane * row_step, first_tree + lane * tree_step] = records[cursors[lane]].node


@inline
def _is_set_member(set_members: np.ndarray, set_offsets: np.ndarray, set_index: int, value: float) -> bool:
    """Look up `value` by branchless binary search."""
    start, count = set_offsets[set_index], set_offsets[set_index + 1] - set_offsets[set_index]
    while count > 1:
        half = count >> 1
        start += half * (set_members[start + half] <= value)
        count -= half
    return count > 0 and set_members[start] == value


@bare_kernel
def _pack_paths(leaves: np.ndarray, path: np.ndarray, depth: int, codes: np.ndarray) -> None:
    for row in range(len(leaves)):
        if depth == 8:
            for tree in range(leaves.shape[1]):
                codes[row, tree] = path[np.uint32(leaves[row, tree])]
            continue
        buffer, buffered_bits, byte = np.uint64(0), 0, 0
        for tree in range(leaves.shape[1]):
            bits, remaining_bits = path[np.uint32(leaves[row, tree])], depth
            while buffered_bits + remaining_bits >= 8:
                remaining_bits -= 8 - buffered_bits
                codes[row, byte] = buffer | (bits >> np.uint64(remaining_bits)) & np.uint64(0xFF >> buffered_bits)
                buffer, buffered_bits, byte = np.uint64(0), 0, byte + 1
            buffered_bits += remaining_bits
            buffer |= (bits & np.uint64((1 << remaining_bits) - 1)) << np.uint64(8 - buffered_bits)
        if buffered_bits:
            codes[row, byte] = buffer
