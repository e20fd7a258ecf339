"""The exact probability tree: the sorted distinct rows of a table, with their counts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.limits import MAX_UNPACKED_BYTES
from bpformat.errors import check_integrity
from bpformat.probability.distribution import Condition, NodeKey, SampledCodes, Sampler
from bpformat.probability.records import get_code_dtype
from bpformat.typing import IntArray


class ExactDistribution:
    """The empirical `RowDistribution` of a table.

    Sorted records with a common prefix are adjacent, so a node needs no storage: its key is `(level, start, stop)`,
    a range of `records`.
    """

    ARRAY_NAMES = ("shared", "codes", "counts")

    def __init__(self, records: IntArray, counts: IntArray) -> None:
        self.records = records
        self.counts = counts
        self._row_offsets = lengths_to_offsets(counts)

    @property
    def row_count(self) -> int:
        return int(self._row_offsets[-1])

    @property
    def root_key(self) -> NodeKey:
        return 0, 0, len(self.counts)

    def get_branches(self, key: NodeKey) -> tuple[IntArray, IntArray]:
        level, start, stop = key
        codes = self.records[level, start:stop]
        branch_starts = np.flatnonzero(np.concatenate([[True], codes[1:] != codes[:-1]]))
        return codes[branch_starts], np.diff(self._row_offsets[np.append(start + branch_starts, stop)])

    def follow_branch(self, key: NodeKey, code: int) -> tuple[float, NodeKey]:
        level, start, stop = key
        codes, typed_code = self.records[level, start:stop], self.records.dtype.type(code)
        child_start = start + int(codes.searchsorted(typed_code, "left"))
        child_stop = start + int(codes.searchsorted(typed_code, "right"))
        offsets = self._row_offsets
        probability = (offsets[child_stop] - offsets[child_start]) / (offsets[stop] - offsets[start])
        return float(probability), (level + 1, child_start, child_stop)

    def count_rows(self, condition: Condition) -> int:
        return int(self.counts[self._find_matching_records(condition)].sum())

    def compute_probability(self, condition: Condition, tolerance: float | None) -> float:
        return self.count_rows(condition) / self.row_count

    def find_mode(self) -> tuple[IntArray, float]:
        index = self.counts.argmax()
        return self.records[:, index], int(self.counts[index]) / self.row_count

    def create_sampler(self, condition: Condition, sample_size: int, rng: np.random.Generator) -> Sampler | None:
        """Draw row indices uniformly, which is equivalent to random walks from the root."""
        records, row_stops = self.records, self._row_offsets[1:]
        if condition:
            matches = self._find_matching_records(condition)
            if not len(matches):
                return None
            records, row_stops = records[:, matches], np.cumsum(self.counts[matches])
        find_records = _create_record_lookup(row_stops, sample_size)

        def draw_rows(row_count: int) -> SampledCodes:
            record_indices = find_records(rng.integers(row_stops[-1], size=row_count))
            if row_count > len(row_stops):
                return SampledCodes(records, record_indices)
            return SampledCodes(records.take(record_indices, axis=1))

        return draw_rows

    def to_arrays(self) -> dict[str, IntArray]:
        """Front-code the records: omit the prefix that each one has in common with its predecessor."""
        is_stored = np.ones(self.records.shape, bool)
        is_stored[:, 1:] = np.logical_or.accumulate(self.records[:, 1:] != self.records[:, :-1])
        prefix_lengths = len(is_stored) - is_stored.sum(axis=0)
        return {"shared": prefix_lengths, "codes": self.records[is_stored], "counts": self.counts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, IntArray], cardinalities: Sequence[int], row_count: int) -> Self:
        """Validate and decode the result of `to_arrays`."""
        prefix_lengths, codes, counts = arrays["shared"], arrays["codes"], arrays["counts"]
        record_count, column_count = len(prefix_lengths), len(cardinalities)
        check_integrity(
            record_count == len(counts) > 0,
            f"'shared' and 'counts' must have equal nonzero lengths, got {record_count} and {len(counts)}",
        )
        check_integrity(
            counts.min() > 0 and counts.sum(dtype=float) == row_count,
            f"'counts' must be positive and sum to the row count {row_count}",
        )
        check_integrity(
            prefix_lengths[0] == 0 and prefix_lengths.max() < column_count,
            f"'shared' must start with 0 and be less than the column count {column_count}",
        )
        check_integrity(
            is_within_size_limit(record_count, cardinalities),
            f"{record_count} records of {column_count} columns exceed the limit of {MAX_UNPACKED_BYTES} bytes",
        )
        code_count = column_count * record_count - int(prefix_lengths.sum())
        check_integrity(len(codes) == code_count, f"'codes' must have {code_count} entries, got {len(codes)}")

        records = np.empty((column_count, record_count), get_code_dtype(max(cardinalities)))
        for level, cardinality in enumerate(cardinalities):
            branch_starts = np.flatnonzero(prefix_lengths <= level)
            level_codes, codes = codes[: len(branch_starts)], codes[len(branch_starts) :]
            check_integrity(level_codes.max() < cardinality, f"a code of column {level} is out of range")
            is_sibling = prefix_lengths[branch_starts[1:]] == level
            check_integrity(
                np.all((level_codes[1:] > level_codes[:-1]) | ~is_sibling), "records must be sorted and distinct"
            )
            records[level] = np.repeat(level_codes, np.diff(branch_starts, append=record_count))
        return cls(records, counts.astype(np.int64))

    def _find_matching_records(self, condition: Condition) -> IntArray:
        matches = np.arange(len(self.counts))
        for level, allowed_fractions in condition.items():
            matches = matches[(allowed_fractions > 0)[self.records[level, matches]]]
        return matches


def is_within_size_limit(record_count: int, cardinalities: Sequence[int]) -> bool:
    """Return whether the decoded records are small enough for a `.ptree` file."""
    return record_count * len(cardinalities) * get_code_dtype(max(cardinalities)).itemsize <= MAX_UNPACKED_BYTES


def _create_record_lookup(row_stops: IntArray, sample_size: int) -> Callable[[IntArray], IntArray]:
    """Choose the fastest of three equivalent mappings from row indices to record indices for `sample_size` draws."""
    record_count = len(row_stops)
    if row_stops[-1] == record_count:
        return lambda row_indices: row_indices
    if row_stops[-1] > min(64 * sample_size, 1 << 26):
        return lambda row_indices: row_stops.searchsorted(row_indices, "right")
    return np.repeat(np.arange(record_count, dtype=get_code_dtype(record_count)), np.diff(row_stops, prepend=0)).take
