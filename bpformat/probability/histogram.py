"""The choice of bins and of their sampling bounds, from the distinct values of a numeric or temporal column.

Edges and bounds lie strictly between adjacent values, so they copy none. The exception is two values with no number of
the column's type between them, such as consecutive integers: their edge is the lower one.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.probability.grid import Grid, infer_grid, to_numbers
from bpformat.tables.field import Field

_TARGET_BIN_COUNT = 128
_MIN_SPAN_ROWS = 8  # With fewer rows, random gaps would often seem wide.

type Bin = tuple[int, int]
"""A half-open range of indices into the distinct values."""


class Histogram:
    """The increasing distinct values of a column, in its storage dtype, with their row counts."""

    def __init__(self, field: Field, values: np.ndarray, counts: np.ndarray, min_count: int) -> None:
        self.field, self.values, self.counts, self.min_count = field, values, counts.astype(np.int64), min_count
        self._numbers: list[float] = values.tolist()
        self._row_offsets: list[int] = lengths_to_offsets(self.counts).tolist()

    def select_bins(self) -> list[Bin]:
        """Give each frequent value its own bin, and divide each run of other values into bins of `min_count` or more.

        A run with fewer rows is in no bin.
        """
        is_exact = self._find_exact_values()
        is_separate = is_exact | ~np.isfinite(self.values)
        run_starts = np.flatnonzero(is_separate[:-1] | is_separate[1:] | self._is_wide_gap) + 1
        bin_size = max(self.min_count, int(self.counts[~is_exact].sum()) // _TARGET_BIN_COUNT)
        runs = itertools.pairwise([0, *run_starts.tolist(), len(self.values)])
        bins = [bin for start, stop in runs for bin in self._split_run(start, stop, bin_size)]
        return bins or [(0, len(self.values))]

    def compute_edges(self, bins: Sequence[Bin]) -> list[float]:
        """Return the edges of intervals that contain `bins`, and assign every other value to a neighboring bin."""
        edges = []
        for (_, stop), (start, _) in itertools.pairwise(bins):
            edge = self._select_between(self._numbers[stop - 1], self._numbers[start])
            if start > stop and self._numbers[index := bisect.bisect_left(self._numbers, edge)] == edge:
                edge = self._select_between(edge, self._numbers[index + 1])
            edges.append(edge)
        return [-math.inf, *edges, math.inf]

    def compute_bounds(self, bins: Sequence[Bin]) -> tuple[np.ndarray, np.ndarray, Grid]:
        """Return the inclusive bounds within which each bin is sampled, and the grid of the values within them."""
        bounds = np.array([self._compute_bin_bounds(*bin) for bin in bins], self.values.dtype)
        low, high = bounds.T
        is_in_range = np.zeros(len(self.values), bool)
        for (start, stop), is_range in zip(bins, (low < high).tolist(), strict=True):
            is_in_range[start:stop] = is_range
        if not is_in_range.any():
            return low, high, infer_grid(self.field, np.arange(2, dtype=self.values.dtype))
        is_in_range &= np.isfinite(self.values)
        is_within_bounds = is_in_range & (self.values >= low[0]) & (self.values <= high[-1])
        # Outliers do not determine the precision. Neither do a few rows, because their grid would disclose them.
        is_used = is_within_bounds if self.counts[is_within_bounds].sum() >= self.min_count else is_in_range
        return low, high, infer_grid(self.field, self.values[is_used])

    def _find_exact_values(self) -> NDArray[np.bool]:
        """Mark the frequent values, except those that barely outnumber a rare neighbor, which they would absorb."""
        is_frequent = self.counts >= self.min_count
        if len(self.values) == 1 or not is_frequent.any():
            return is_frequent
        gaps, rare_counts = self._gaps, np.where(is_frequent, 0, self.counts)
        is_adjacent = np.isfinite(gaps) & (gaps / 1.5 <= gaps.min())
        neighbor_counts = np.maximum(np.r_[0, rare_counts[:-1] * is_adjacent], np.r_[rare_counts[1:] * is_adjacent, 0])
        return is_frequent & (self.counts > 2 * neighbor_counts)

    @cached_property
    def _gaps(self) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return np.diff(to_numbers(self.values)).astype(float)

    @cached_property
    def _is_wide_gap(self) -> NDArray[np.bool]:
        """Mark each gap that is wider than the nearest `min_count` rows on both of its sides together."""
        offsets, numbers = np.array(self._row_offsets), to_numbers(self.values)
        span_rows = max(self.min_count, _MIN_SPAN_ROWS)
        below = (offsets.searchsorted(offsets[1:-1] - span_rows, "right") - 1).clip(0)
        above = (offsets.searchsorted(offsets[1:-1] + span_rows, "left") - 1).clip(max=len(numbers) - 1)
        with np.errstate(over="ignore"):
            spans = (numbers[above] - numbers[below]).astype(float)
        return np.isinf(self._gaps) | ((self._gaps > spans / 2) & (self._gaps / 1.5 > self._gaps.min(initial=np.inf)))

    def _split_run(self, start: int, stop: int, bin_size: int) -> Iterator[Bin]:
        """Yield bins of about `bin_size` rows. They are smaller near both ends, where the density changes quickly."""
        offsets = self._row_offsets
        first_row, end_row = offsets[start], offsets[stop]
        while end_row - offsets[start] >= self.min_count:
            size = max(self.min_count, min(bin_size, offsets[start] - first_row, (end_row - offsets[start]) // 2))
            end = bisect.bisect_left(offsets, offsets[start] + size, start, stop)
            if end_row - offsets[end] < self.min_count:
                end = stop
            elif self._numbers[end] - self._numbers[end - 1] == 1 and self.values.dtype.kind != "f":
                end = self._find_nonempty_gap(end, bisect.bisect_right(offsets, end_row - self.min_count), size)
            yield start, end
            start = end

    def _find_nonempty_gap(self, index: int, stop: int, max_distance: int) -> int:
        """Return the first nearby index whose value does not directly follow its predecessor, or else `index`."""
        candidates = range(index, min(index + max_distance, stop))
        return next((end for end in candidates if self._numbers[end] - self._numbers[end - 1] > 1), index)

    def _compute_bin_bounds(self, start: int, stop: int) -> tuple[float, float]:
        numbers = self._numbers
        if stop - start == 1 and self.counts[start] >= self.min_count:
            return numbers[start], numbers[start]
        # An explicit interval can contain infinities.
        start, stop = start + (numbers[start] == -math.inf), stop - (numbers[stop - 1] == math.inf)
        if stop - start <= 1:
            is_frequent = stop > start and self.counts[start] >= self.min_count
            value = numbers[start] if is_frequent else numbers[0 if start == 1 and math.isinf(numbers[0]) else -1]
            return value, value
        if start == 0 or self._is_wide_gap[start - 1]:
            low = self._compute_tail_bound(start, stop - 1)
        else:
            low = self._select_between(numbers[start - 1], numbers[start])
        if stop == len(numbers) or self._is_wide_gap[stop - 1]:
            high = self._compute_tail_bound(stop - 1, start)
        else:
            high = self._select_between(numbers[stop - 1], numbers[stop])
        return min(low, high), max(low, high)

    def _compute_tail_bound(self, outer: int, inner: int) -> float:
        """Return the outer bound of a bin whose values run from index `inner` to index `outer`.

        It is inside the range of the values, and extrapolates from the rows behind the outermost `min_count`, so it
        does not depend on how extreme an outlier is.
        """
        numbers, offsets = self._numbers, self._row_offsets
        if self.counts[outer] >= self.min_count:
            return numbers[outer]
        is_upper = outer > inner

        def get_value(rank: int) -> float:
            row = offsets[outer + 1] - rank if is_upper else offsets[outer] + rank - 1
            return numbers[min(max(bisect.bisect_right(offsets, row) - 1, 0), len(numbers) - 1)]

        tail_rows = max(min(self.min_count, offsets[-1] // 3), 1)
        base, reference = get_value(tail_rows), get_value(2 * tail_rows)
        extrapolated = base + (base - reference) if base != reference else base
        trimmed = get_value(max(tail_rows // 4, 1))
        if is_upper:
            limit = min(extrapolated, trimmed)
            index = max(bisect.bisect_left(numbers, limit) - 1, inner)
            return self._select_between(numbers[index], limit if limit > numbers[index] else numbers[index + 1])
        limit = max(extrapolated, trimmed)
        index = min(bisect.bisect_right(numbers, limit), inner)
        bound = self._select_between(limit if limit < numbers[index] else numbers[index - 1], numbers[index])
        return numbers[index] if bound == numbers[outer] else bound

    def _select_between(self, low: float, high: float) -> float:
        """Return a round number of the column's type strictly between `low` and `high`, or else `low`."""
        if isinstance(low, int) and isinstance(high, int):
            floor_middle = (low + high) // 2
            return floor_middle if self.field.is_time else round(floor_middle, 1 - len(str((high - low) // 2)))
        to_type, limit = self.values.dtype.type, self._max_float
        middle, half_gap = max(low, -limit) / 2 + min(high, limit) / 2, min(high, limit) / 2 - max(low, -limit) / 2
        if half_gap > 0:
            for candidate in (round(middle, -math.floor(math.log10(half_gap))), middle):
                if low < (number := float(to_type(candidate))) < high:
                    return number
        return low

    @cached_property
    def _max_float(self) -> float:
        return float(np.finfo(self.values.dtype).max)
