"""Conversion of sampled codes to DataFrames, with values drawn within the bins of binned columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bpformat.errors import InputError
from bpformat.probability.conditions import PositionRanges, Selection, get_position_ranges
from bpformat.probability.distribution import SampledCodes
from bpformat.probability.domain import ColumnDomain
from bpformat.probability.grid import to_fractions
from bpformat.probability.intervals import IntervalDomain
from bpformat.tables.arrays import from_numpy
from bpformat.typing import IntArray

if TYPE_CHECKING:
    import pandas as pd

type _ColumnDecoder = Callable[[IntArray], pd.Series]


class FrameDecoder:
    """A converter of consecutive blocks of sampled codes. The rows do not depend on the sizes of the blocks."""

    def __init__(
        self,
        domains: Sequence[ColumnDomain],
        column_levels: Sequence[int],
        selections: Mapping[int, Selection],
        intervals: bool | None,
        rng: np.random.Generator,
    ) -> None:
        if intervals not in (None, True, False):
            raise InputError(f"intervals must be True, False or None, got {intervals!r}.")
        binned = {level: domain for level, domain in enumerate(domains) if isinstance(domain, IntervalDomain)}
        drawn = {
            level: domain
            for level, domain in binned.items()
            if (domain.is_automatic if intervals is None else not intervals) and len(domain) > domain.values.null_count
        }
        # With automatic bins, a seed selects the same bins for every value of `intervals`.
        needs_seed = drawn or any(domain.is_automatic for domain in binned.values())
        seed = int(rng.integers(1 << 63)) if needs_seed else 0
        decoders: list[_ColumnDecoder] = [domain.decode_codes for domain in domains]
        for level, domain in drawn.items():
            allowed = selections[level].position_ranges if level in selections else None
            decoders[level] = _create_value_decoder(domain, allowed, np.random.default_rng([seed, level]))
        self._columns = [(domains[level].name, level, decoders[level]) for level in column_levels]
        self._draws_values = bool(drawn)

    def decode(self, sampled: SampledCodes) -> "pd.DataFrame":
        import pandas as pd

        codes, row_indices = sampled
        if row_indices is not None and self._draws_values:
            codes, row_indices = codes.take(row_indices, axis=1), None
        columns = {name: decode_column(codes[level]) for name, level, decode_column in self._columns}
        # Copying consolidates the columns of each dtype, which speeds up `take`.
        frame = pd.DataFrame(columns, copy=row_indices is not None)
        if row_indices is not None:
            frame = frame.take(row_indices)
            frame.index = pd.RangeIndex(len(row_indices))
        return frame


def _create_value_decoder(
    domain: IntervalDomain, allowed: PositionRanges | None, rng: np.random.Generator
) -> _ColumnDecoder:
    """Return a function that draws a value uniformly from the `allowed` positions of each code, by default all."""
    if (bounds := domain.bounds) is None:
        raise InputError(
            f"intervals=False needs the type and bounds of column {domain.name!r}, but a file of an exact tree or of "
            "bpformat 1.0 has only its bin edges; fit the tree again, with min_count > 1 if it is to be saved."
        )
    ranges = get_position_ranges(domain) if allowed is None else allowed
    range_offsets = ranges.codes.searchsorted(np.arange(len(domain) + 1))
    sizes = ranges.sizes
    cumulative_weights = np.cumsum(sizes / np.bincount(ranges.codes, sizes)[ranges.codes])
    first_weights = np.r_[0, cumulative_weights][range_offsets]
    has_one_range_per_code = np.diff(range_offsets).max() <= 1
    single_values, is_null = bounds.high[domain.interval_indices], domain.interval_indices < 0

    def draw_values(codes: IntArray) -> "pd.Series":
        codes = codes.astype(np.intp)
        # A trailing null gives every block the nullable dtype, even a block that has no missing value.
        padded_codes = np.append(codes, np.flatnonzero(is_null))
        values = single_values[padded_codes]
        rows = np.flatnonzero(range_offsets[codes] < range_offsets[codes + 1])
        range_codes = codes[rows]
        range_indices = range_offsets[range_codes]
        bits = rng.integers(1 << 64, size=(len(rows), 1 if has_one_range_per_code else 2), dtype=np.uint64)
        if not has_one_range_per_code:
            drawn_weights = first_weights[range_codes] + to_fractions(bits[:, 1])
            last_indices = range_offsets[range_codes + 1] - 1
            range_indices = cumulative_weights.searchsorted(drawn_weights, "right").clip(range_indices, last_indices)
        values[rows] = bounds.grid.draw_values(ranges.starts, ranges.stops, range_indices, bits[:, 0])
        series = bounds.field.to_pandas(from_numpy(values, is_null[padded_codes], bounds.field.arrow_type))
        return series.iloc[: len(codes)] if len(series) > len(codes) else series

    return draw_values
