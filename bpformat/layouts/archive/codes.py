"""The adaptive model that compresses rows' codes (`spec/archive.md`, section 6)."""

import copy

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat._utils.intrinsics import ROW_LANES
from bpformat.errors import InputError
from bpformat.forest.encoder import leaves_to_codes
from bpformat.layouts.archive.coder import ArithmeticCoder, create_tables
from bpformat.layouts.archive.integers import code_symbols
from bpformat.layouts.archive.row_kernel import INTERVAL_DTYPE, code_rows
from bpformat.layouts.archive.splits import SCALE_BITS, SplitTable
from bpformat.typing import Codes

_LEARNING_RATE = 4095
_LEAVES_PER_BLOCK = 1 << 18
_MAX_REFERENCE_COLUMNS = 256
_MAX_SAMPLE_PAIRS = 512
_MAX_SAMPLE_INTERVALS = 1 << 21


class RowModel:
    """The statistics learned from the rows so far. The first chunk's `row_count` determines the table size.

    Each column has a *reference*: the interval of another column, or of an earlier row, that helps to predict its own.
    """

    def __init__(self, splits: SplitTable, row_count: int) -> None:
        self._splits = splits
        max_index_bits = min(max(splits.forest.node_count.bit_length() + 1, 19), 21)
        index_bits = min(max((row_count * splits.forest.code_bits).bit_length() - 4, 12), max_index_bits)
        self._tables = create_tables(index_bits, _LEARNING_RATE)
        # Pseudorandom initialization breaks symmetry: equal factors would receive equal updates forever.
        noise = np.arange(1, max(splits.column_count, 1) * ROW_LANES + 1) * 0x2545F4914F6CDD1D
        self._factors = ((noise ^ noise >> 32) * 0x2545F4914F6CDD1D >> 54).astype(np.int32).reshape(-1, ROW_LANES)
        self._references: np.ndarray | None = None
        self._stride = 1 << max(splits.column_count - 1, 0).bit_length()

    def copy(self) -> "RowModel":
        clone = copy.copy(self)
        clone._tables, clone._factors = self._tables.copy(), self._factors.copy()
        return clone

    def code_chunk(self, coder: ArithmeticCoder, codes: Codes, hints: np.ndarray) -> Codes:
        """Encode or decode a chunk. A row's hint is an integer derived from its label, which the decoder also has."""
        is_changed = np.ones(len(codes), np.int64)
        if not coder.is_decoding:
            is_changed[1:] = (codes[1:] != codes[:-1]).any(axis=1)
        code_symbols(coder, is_changed[1:], 1, (hints[1:] != hints[:-1]).astype(np.int64))
        changed_rows = np.flatnonzero(is_changed)
        if self._references is None:
            column_count = self._splits.column_count
            if coder.is_decoding:
                references = np.zeros(column_count, np.int64)
            else:
                references = self._choose_references(codes, hints, changed_rows)
            self._references = code_symbols(coder, references, 2 * column_count)
        changed_codes, _ = self._code_rows(coder, codes[changed_rows], hints[changed_rows], self._references, 4)
        return changed_codes if len(changed_rows) == len(codes) else changed_codes[np.cumsum(is_changed) - 1]

    def _code_rows(
        self, coder: ArithmeticCoder, codes: Codes, hints: np.ndarray, references: np.ndarray, ring_row_count: int
    ) -> tuple[Codes, np.ndarray]:
        """Return the codes, and the ring buffer of the last `ring_row_count` rows' intervals."""
        splits, forest, stride = self._splits, self._splits.forest, self._stride
        initial_intervals = self._create_initial_intervals(references)
        intervals = np.zeros((ring_row_count, stride), INTERVAL_DTYPE)
        intervals[:, : splits.column_count] = initial_intervals
        tree_args = (forest.tree_offsets, forest.depth, splits.nodes)
        set_args = (splits.masks, splits.word_offsets, splits.all_categories, splits.all_categories.copy())
        model_args = (initial_intervals, intervals.reshape(-1), stride, self._tables, self._factors)
        for block in split_range(len(codes), max(1, _LEAVES_PER_BLOCK // forest.tree_count)):
            leaves = np.empty((block.stop - block.start, forest.tree_count), np.int32)
            row_args = (block.start, codes[block], hints[block], leaves)
            coder.run_kernel(code_rows, len(leaves), forest.code_bits, *row_args, *tree_args, *set_args, *model_args)
            decoded = leaves_to_codes(forest, leaves)
            if not coder.is_decoding and not np.array_equal(decoded, codes[block]):
                code = codes[block][(decoded != codes[block]).any(axis=1)][0]
                raise InputError(
                    f"The forest cannot produce the code {code.tobytes().hex():.100}; "
                    "encode the rows with the forest that is stored with them."
                )
            codes[block] = decoded
        return codes, intervals[:, : splits.column_count]

    def _create_initial_intervals(self, references: np.ndarray) -> np.ndarray:
        """Create a row's unconstrained intervals, and convert `references` to offsets in the ring buffer.

        Reference 0 is the same column two rows earlier. Any other is `1 + row_lag * column_count + column_shift`.
        """
        column_count = self._splits.column_count
        columns = np.arange(column_count)
        row_lags, column_shifts = np.divmod(references - 1, max(column_count, 1))
        offsets = row_lags * self._stride + columns - (columns + column_shifts) % column_count
        intervals = np.ones(column_count, INTERVAL_DTYPE)
        intervals["low"], intervals["high"] = 0, self._splits.domain_sizes
        intervals["reference_offset"] = np.where(references, offsets, 2 * self._stride)
        return intervals

    def _choose_references(self, codes: Codes, hints: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """For the most often split columns, choose the best-correlated interval in a sample of adjacent rows."""
        column_count, split_counts = self._splits.column_count, self._splits.threshold_split_counts
        references = np.zeros(column_count, np.int64)
        pair_count = min(len(row_indices) // 16, _MAX_SAMPLE_PAIRS, _MAX_SAMPLE_INTERVALS // self._stride)
        columns = np.argsort(-split_counts, kind="stable")[
            : min(_MAX_REFERENCE_COLUMNS, np.count_nonzero(split_counts))
        ]
        if pair_count < 32 or len(columns) < 2:
            return references
        sample = row_indices[: len(row_indices) // pair_count * pair_count].reshape(pair_count, -1)[:, :2].flatten()
        ring_row_count = 1 << (len(sample) - 1).bit_length()
        scratch_model = RowModel(self._splits, 0)
        _, intervals = scratch_model._code_rows(
            ArithmeticCoder(), codes[sample], hints[sample], references, ring_row_count
        )
        intervals = intervals[: len(sample), columns]
        midpoints = (intervals["low"] + intervals["high"].astype(np.int64)) >> (SCALE_BITS - 6)
        # These floats are small integers, so their products are exact on every machine.
        midpoints = (midpoints - midpoints.sum(axis=0) // len(sample)).astype(np.float64)
        current, candidates = midpoints[1::2], np.hstack([midpoints[1::2], midpoints[::2]])
        scores = (current.T @ candidates).astype(np.int64) ** 2 // ((candidates**2).sum(axis=0).astype(np.int64) + 1)
        diagonal = np.arange(len(columns))
        scores[diagonal, diagonal] = scores[diagonal, diagonal + len(columns)] = 0
        row_lags, best = np.divmod(scores.argmax(axis=1), len(columns))
        is_significant = scores.max(axis=1) * 8 > (current**2).sum(axis=0)
        references[columns] = (1 + row_lags * column_count + (columns[best] - columns) % column_count) * is_significant
        return references
