"""Conditions on columns: values and ranges, resolved to codes and to ranges of values within bins."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from bpformat._utils.validation import to_list
from bpformat.errors import InputError
from bpformat.probability.domain import ColumnDomain, to_arrow_scalar, to_number
from bpformat.probability.grid import Numbers, Side, to_numbers
from bpformat.probability.intervals import IntervalDomain
from bpformat.tables.arrays import get_null_mask, get_values
from bpformat.tables.field import Field
from bpformat.tables.table import Table
from bpformat.typing import FloatArray, IntArray

type Given = Mapping[Any, object] | str | Sequence[str] | None
"""Values and ranges by column, or conditions as text. The key type is open because `Mapping` is invariant in it."""

_MIN_FRACTION = 1e-200  # One value of a continuous bin must not underflow to an impossible condition.


@dataclass(frozen=True)
class _Range:
    """A range of values. None is no bound."""

    low: object = None
    high: object = None
    includes_low: bool = True
    includes_high: bool = True


class PositionRanges(NamedTuple):
    """Disjoint, nonempty, half-open ranges of grid positions, in the order of their codes."""

    codes: IntArray
    starts: Numbers
    stops: Numbers

    @property
    def sizes(self) -> FloatArray:
        with np.errstate(over="ignore"):
            return np.minimum((self.stops - self.starts).astype(float), np.finfo(float).max)


class Selection(NamedTuple):
    """The rows that a condition on one column allows."""

    fractions: FloatArray
    """The allowed fraction of each code's rows."""
    position_ranges: PositionRanges | None = None
    """The allowed values within bins, if the column has sampling bounds."""


def parse_given(given: Given, domains: Sequence[ColumnDomain], lookup: Table, is_exact: bool) -> dict[int, Selection]:
    """Return the selection of each constrained level. `lookup` resolves column names to levels."""
    if given is None:
        return {}
    if hasattr(given, "items"):
        alternatives: dict[int, list[object]] = {
            lookup.find_column(name): [None] if values is None else to_list(values) for name, values in given.items()
        }
    elif isinstance(given, str | list | tuple) and all(isinstance(text, str) for text in to_list(given)):
        alternatives = _parse_text_conditions(to_list(given), lookup)
    else:
        raise InputError(
            f"given must be a dict from columns to values, or conditions such as 'age>=18', got {type(given).__name__}."
        )
    return {level: _select_rows(domains[level], values, is_exact) for level, values in alternatives.items()}


def get_position_ranges(domain: IntervalDomain) -> PositionRanges:
    """Return the positions of the codes that have a range of values, as opposed to a single value or null."""
    starts, stops = (positions[domain.interval_indices] for positions in domain.position_ranges)
    codes = np.flatnonzero((starts < stops) & (domain.interval_indices >= 0))
    return PositionRanges(codes, starts[codes], stops[codes])


def _parse_text_conditions(conditions: Iterable[str], lookup: Table) -> dict[int, list[object]]:
    """Parse conditions such as `city=Oslo` and `age>=18`. A column has either values, or one bound on each side."""
    values: dict[int, list[object]] = {}
    bounds: dict[int, dict[str, tuple[str, bool]]] = {}
    for condition in conditions:
        # A name can contain an operator, so prefer the split that names a column.
        matches = list(re.finditer(r"[<>]=?|=", condition))
        if not matches:
            raise InputError(f"Expected NAME=VALUE, or a bound with <, <=, > or >=, got {condition!r}.")
        match = next((match for match in matches if lookup.has_column(condition[: match.start()])), matches[0])
        level, symbol, literal = lookup.find_column(condition[: match.start()]), match[0], condition[match.end() :]
        if symbol[0] in bounds.get(level, ()) or level in (bounds if symbol == "=" else values):
            raise InputError(f"A column takes either values or one bound on each side, got the extra {condition!r}.")
        if symbol == "=":
            values.setdefault(level, []).append(literal or None)
        else:
            bounds.setdefault(level, {})[symbol[0]] = literal.strip(), symbol.endswith("=")
    for level, sides in bounds.items():
        (low, includes_low), (high, includes_high) = (sides.get(symbol, (None, True)) for symbol in "><")
        values[level] = [_Range(low, high, includes_low, includes_high)]
    return values


def _select_rows(domain: ColumnDomain, alternatives: Sequence[object], is_exact: bool) -> Selection:
    import pandas as pd

    fractions, ranges = np.zeros(len(domain)), list[_Range]()
    for value in alternatives:
        if isinstance(value, slice):
            if value.step is not None:
                raise InputError(f"A range on column {domain.name!r} must not have a step, got {value!r}.")
            ranges.append(_Range(value.start, value.stop))
        elif isinstance(value, _Range):
            ranges.append(value)
        elif (code := domain.find_code(value)) < 0:
            if isinstance(value, pd.Interval):
                ranges.append(_Range(value.left, value.right, value.closed_left, value.closed_right))
        elif domain.python_values[code] is not None and _is_value_within_bin(domain, value):
            ranges.append(_Range(value, value))
        else:
            fractions[code] = 1
    if isinstance(domain, IntervalDomain) and domain.bounds and not is_exact:
        return _select_within_bins(domain, fractions, ranges)
    for value_range in ranges:
        fractions[_find_codes_in_range(domain, value_range)] = 1
    return Selection(fractions)


def _is_value_within_bin(domain: ColumnDomain, value: object) -> bool:
    """A number selects only itself in an automatic bin, but its entire interval in an explicit one."""
    return isinstance(domain, IntervalDomain) and domain.is_automatic and not domain.is_interval(value)


def _convert_bounds(field: Field, value_range: _Range) -> tuple[float, float]:
    low, high = value_range.low, value_range.high
    return -math.inf if low is None else to_number(field, low), math.inf if high is None else to_number(field, high)


def _is_within(numbers: Numbers, low: float, high: float, value_range: _Range) -> np.ndarray:
    is_above = numbers >= low if value_range.includes_low else numbers > low
    return is_above & (numbers <= high if value_range.includes_high else numbers < high)


def _find_codes_in_range(domain: ColumnDomain, value_range: _Range) -> np.ndarray:
    """Return the mask of the codes in a range, which must not divide an interval."""
    field, is_null = domain.field, get_null_mask(domain.values)
    if isinstance(domain, IntervalDomain):
        low, high = _convert_bounds(domain.value_field, value_range)
        edges = np.array(domain.edges, object)
        left, right = edges[:-1][domain.interval_indices], edges[1:][domain.interval_indices]
        is_inside = (left >= low) & _is_within(right, low, high, value_range) & ~is_null
        is_overlapping = (left < high) & _is_within(right, low, math.inf, _Range(includes_low=value_range.includes_low))
        if len(divided := np.flatnonzero(is_overlapping & ~is_inside & ~is_null)):
            raise InputError(
                f"The range on column {domain.name!r} includes only part of the interval "
                f"{domain.python_values[divided[0]]}; use bounds that are bin edges, and close the range on the right."
            )
        return is_inside
    if field.dtype_kind == "ordered":
        ranks = get_values(pc.index_in(domain.values, field.from_record_values(field.categories)))
        low = 0 if value_range.low is None else _find_rank(field, value_range.low)
        high = math.inf if value_range.high is None else _find_rank(field, value_range.high)
        return _is_within(ranks, low, high, value_range) & ~is_null
    if not (field.is_number or field.is_time):
        raise InputError(f"Column {field.name!r} has unordered {field.type} values, so a condition cannot be a range.")
    numbers = to_numbers(get_values(domain.values))
    return _is_within(numbers, *_convert_bounds(field, value_range), value_range) & ~is_null


def _find_rank(field: Field, value: object) -> int:
    scalar = field.cast_column(to_arrow_scalar(value))[0]
    if (rank := field.from_record_values(field.categories).index(scalar).as_py()) < 0:
        raise InputError(f"Column {field.name!r} is ordered, and the bound {value!r} is not one of its categories.")
    return rank


def _select_within_bins(domain: IntervalDomain, fractions: FloatArray, ranges: Sequence[_Range]) -> Selection:
    """Add `ranges` to the complete codes that `fractions` selects."""
    assert domain.bounds is not None
    bounds, bins = domain.bounds, get_position_ranges(domain)
    single_values = to_numbers(bounds.high[domain.interval_indices])
    is_single_value = domain.interval_indices >= 0
    is_single_value[bins.codes] = False
    is_selected = fractions[bins.codes] > 0
    selected = list(zip(bins.starts[is_selected], bins.stops[is_selected], strict=True))
    grid, range_intervals = bounds.grid, domain.interval_indices[bins.codes]
    first = min(bounds.low[range_intervals].tolist(), default=math.nan)
    last = max(bounds.high[range_intervals].tolist(), default=math.nan)
    for value_range in ranges:
        low, high = _convert_bounds(bounds.field, value_range)
        fractions[is_single_value & _is_within(single_values, low, high, value_range)] = 1
        if low <= last and high >= first:
            # A grid has no positions for bounds far outside the values.
            limits = np.array([max(low, first), min(high, last)], single_values.dtype)
            start_side: Side = "left" if value_range.includes_low or low < first else "right"
            stop_side: Side = "right" if value_range.includes_high or high > last else "left"
            selected.append((grid.find_positions(limits, start_side)[0], grid.find_positions(limits, stop_side)[1]))
    allowed = _intersect_ranges(bins, selected)
    sizes = np.ones(len(domain))
    sizes[bins.codes] = bins.sizes
    fractions[bins.codes] = 0
    np.add.at(fractions, allowed.codes, np.maximum(allowed.sizes / sizes[allowed.codes], _MIN_FRACTION))
    return Selection(fractions, allowed)


def _intersect_ranges(bins: PositionRanges, selected: Iterable[tuple[float, float]]) -> PositionRanges:
    """Intersect `bins` with the union of the half-open ranges `selected`."""
    chunks, covered_stop = [PositionRanges(*(array[:0] for array in bins))], None
    for selected_start, stop in sorted(selected):
        start = selected_start if covered_stop is None else max(selected_start, covered_stop)
        covered_stop = max(start, stop)
        start_array, stop_array = np.array([[start], [stop]], bins.starts.dtype)
        starts, stops = np.maximum(bins.starts, start_array), np.minimum(bins.stops, stop_array)
        chunks.append(PositionRanges(*(array[starts < stops] for array in (bins.codes, starts, stops))))
    codes, starts, stops = map(np.concatenate, zip(*chunks, strict=True))
    order = np.argsort(codes, kind="stable")
    return PositionRanges(codes[order], starts[order], stops[order])
