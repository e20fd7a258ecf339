"""Coarsening of column domains: binning of numbers and times into intervals, and pooling of rare values.

Each step takes a domain and the row count of each code, and returns a new domain and a map from old to new codes.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real

import numpy as np
import pyarrow as pa

from bpformat.errors import InputError, emit_notice
from bpformat.probability.domain import ColumnDomain, is_numeric_field, to_number
from bpformat.probability.encoding import unify_dictionaries
from bpformat.probability.histogram import Histogram
from bpformat.probability.intervals import IntervalDomain, SamplingBounds, are_valid_edges, find_intervals
from bpformat.probability.records import count_records
from bpformat.tables.arrays import from_numpy, get_null_mask, get_values
from bpformat.tables.field import Field, to_record_values
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, IntArray

_POOLED_TEXT = "(other)"
_MAX_RARE_FRACTION = 0.1
"""If rare values cover more of the rows than this, replacing them with frequent values would distort the column."""
_MAX_REPORTED_COLUMNS = 8

type ColumnBins = int | Iterable[object]
"""A number of intervals, or their edges: numbers or times."""
type Bins = int | Mapping[ColumnName, ColumnBins] | None
"""The `bins` parameter of `ProbabilityTree.fit`."""


def coarsen_domains(
    table: Table, domains: Sequence[ColumnDomain], records: IntArray, counts: IntArray, bins: Bins, min_count: int
) -> tuple[list[ColumnDomain], IntArray, IntArray]:
    """Drop unused values, apply `bins` and pool rare values. Return the new domains, records and counts."""
    categorical_names = {str(name) for name in table.categorical}
    bins_by_name = _validate_bins(table, domains, bins)
    new_domains, new_columns, pooling_notes = [], [], []
    for domain, codes in zip(domains, records, strict=True):
        field = domain.field
        is_binnable = is_numeric_field(field) and str(domain.name) not in categorical_names
        column_bins = bins_by_name.get(str(domain.name))
        has_common_bins = is_binnable and (field.is_number or min_count > 1)
        if isinstance(bins, Integral) and has_common_bins and len(domain) - domain.values.null_count > int(bins):
            column_bins = int(bins)
        if column_bins is None and min_count == 1 and not field.is_categorical:
            new_domains.append(domain)
            new_columns.append(codes)
            continue

        value_counts = np.bincount(codes, counts, len(domain))
        if column_bins is not None or (is_binnable and _needs_automatic_bins(domain, value_counts, min_count)):
            if column_bins is None:
                rare_row_count = _count_rare_rows(domain, value_counts, min_count)
                domain, code_map = _bin_automatically(domain, value_counts, min_count)
                is_binned = isinstance(domain, IntervalDomain)
                pooling_notes.append(f"{rare_row_count:,} rows of {domain.name!r}" + " into bins" * is_binned)
            else:
                domain, code_map = _bin_explicitly(domain, value_counts, column_bins, min_count)
            codes, value_counts = code_map[codes], np.bincount(code_map, value_counts)
        if not value_counts.all():
            is_used = value_counts > 0
            domain = domain.filter_values(is_used)
            codes, value_counts = (np.cumsum(is_used) - 1)[codes], value_counts[is_used]
        if value_counts.min() < min_count:
            pooling_notes.append(f"{int(value_counts[value_counts < min_count].sum()):,} rows of {domain.name!r}")
            domain, code_map = _pool_rare_values(domain, value_counts, min_count)
            codes = code_map[codes]
        new_domains.append(_drop_unused_categories(domain) if min_count > 1 else domain)
        new_columns.append(codes)

    if pooling_notes:
        _report_pooling(pooling_notes, min_count)
    if any(new.values is not old.values for new, old in zip(new_domains, domains, strict=True)):
        records, counts = count_records(new_columns, [len(domain) for domain in new_domains], counts)
    return new_domains, records, counts


def _report_pooling(notes: Sequence[str], min_count: int) -> None:
    summary = ", ".join(notes[:_MAX_REPORTED_COLUMNS])
    if len(notes) > _MAX_REPORTED_COLUMNS:
        summary += f", and {len(notes) - _MAX_REPORTED_COLUMNS:,} more"
    emit_notice(f"Values in fewer than {min_count} rows were pooled: {summary}.")


def _validate_bins(table: Table, domains: Sequence[ColumnDomain], bins: Bins) -> dict[str, ColumnBins]:
    """Return the per-column entries of `bins`, keyed by the column name as a string."""
    if not isinstance(bins, Mapping):
        if bins is not None and not (isinstance(bins, Integral) and int(bins) >= 1):
            raise InputError(f"bins must be a count >= 1 or a dict from columns to counts or edges, got {bins!r:.60}.")
        return {}
    fields = {str(domain.name): domain.field for domain in domains}
    for name in bins:
        table.find_column(name)
        if str(name) not in fields:
            raise InputError(f"bins has the key {name!r}, which is not in columns; add it to columns or remove it.")
        if not ((field := fields[str(name)]).is_number or field.is_time):
            raise InputError(f"Column {name!r} has type {field.type}; only numeric columns and times can be binned.")
    return {str(name): column_bins for name, column_bins in bins.items()}


def _count_rare_rows(domain: ColumnDomain, value_counts: np.ndarray, min_count: int) -> int:
    return int(value_counts[~get_null_mask(domain.values) & (value_counts < min_count)].sum())


def _count_non_null_rows(domain: ColumnDomain, value_counts: np.ndarray) -> int:
    return int(value_counts[~get_null_mask(domain.values)].sum())


def _has_many_rare_values(domain: ColumnDomain, value_counts: np.ndarray, min_count: int) -> bool:
    rare_row_count = _count_rare_rows(domain, value_counts, min_count)
    return rare_row_count > _MAX_RARE_FRACTION * _count_non_null_rows(domain, value_counts)


def _needs_automatic_bins(domain: ColumnDomain, value_counts: np.ndarray, min_count: int) -> bool:
    has_rare_values = _count_rare_rows(domain, value_counts, min_count) > 0
    return has_rare_values and _count_non_null_rows(domain, value_counts) >= min_count


def _build_histogram(domain: ColumnDomain, value_counts: np.ndarray, min_count: int) -> Histogram:
    is_used = ~get_null_mask(domain.values) & (value_counts > 0)
    values, field = get_values(domain.values)[is_used], domain.field
    if field.is_categorical:
        field = replace(field, dtype_kind="", categories=())
    order = np.argsort(values, kind="stable")
    return Histogram(field, values[order], value_counts[is_used][order], min_count)


def _bin_automatically(domain: ColumnDomain, value_counts: np.ndarray, min_count: int) -> tuple[ColumnDomain, IntArray]:
    """Keep the frequent values and bin the others. If these are too few for any bin, the result is not binned."""
    histogram = _build_histogram(domain, value_counts, min_count)
    bins = histogram.select_bins()
    edges, bounds = histogram.compute_edges(bins), SamplingBounds(*histogram.compute_bounds(bins))
    interval_indices, is_null = find_intervals(get_values(domain.values), edges), get_null_mask(domain.values)
    if np.array_equal(bounds.low, bounds.high):
        values = from_numpy(bounds.low[interval_indices], is_null, domain.field.arrow_type)
        return unify_dictionaries(domain.field, [(values, np.arange(len(values)))])
    return _create_interval_domain(domain, interval_indices, edges, bounds, is_automatic=True)


def _bin_explicitly(
    domain: ColumnDomain, value_counts: np.ndarray, bins: ColumnBins, min_count: int
) -> tuple[ColumnDomain, IntArray]:
    field, histogram = domain.field, _build_histogram(domain, value_counts, min_count)
    if field.is_time and not len(histogram.values):
        return domain, np.arange(len(domain))
    edge_dtype = np.int64 if field.is_time else np.float64
    values = histogram.values.astype(edge_dtype)
    if isinstance(bins, Integral) and int(bins) >= 1:
        edges = _compute_quantile_edges(values, histogram.counts, int(bins))
    else:
        edges = _validate_edges(field, bins)
    interval_indices = find_intervals(values, edges)
    if len(outside := np.flatnonzero(interval_indices < 0)):
        numbers = [values[outside[0]], edges[0], edges[-1]]
        value, low, high = field.from_record_values(numbers) if field.is_time else (f"{x:g}" for x in numbers)
        raise InputError(
            f"Column {domain.name!r} has the value {value}, outside its bins ({low}, {high}]; extend the edges."
        )
    if min_count > 1:
        edges = _merge_rare_intervals(edges, np.bincount(interval_indices, histogram.counts, len(edges) - 1), min_count)
        interval_indices = find_intervals(values, edges)
    bounds = _compute_interval_bounds(histogram, interval_indices, len(edges) - 1)
    if bounds is None and field.is_time:
        return domain, np.arange(len(domain))  # Too few rows: they are pooled.
    code_intervals = find_intervals(get_values(domain.values).astype(edge_dtype), edges)
    return _create_interval_domain(domain, code_intervals, edges, bounds, is_automatic=False)


def _compute_interval_bounds(
    histogram: Histogram, interval_indices: IntArray, interval_count: int
) -> SamplingBounds | None:
    """Return the bounds of each interval, or None if the column has too few rows to disclose any."""
    if histogram.counts.sum() < histogram.min_count:
        return None
    used_intervals, starts = np.unique(interval_indices, return_index=True)
    low, high, grid = histogram.compute_bounds(list(itertools.pairwise([*starts.tolist(), len(interval_indices)])))
    # An empty interval is never sampled, and repeats the bounds of a neighbor.
    bin_indices = used_intervals.searchsorted(np.arange(interval_count)).clip(max=len(used_intervals) - 1)
    return SamplingBounds(low[bin_indices], high[bin_indices], grid)


def _create_interval_domain(
    domain: ColumnDomain,
    interval_indices: IntArray,
    edges: Sequence[float],
    bounds: SamplingBounds | None,
    *,
    is_automatic: bool,
) -> tuple[ColumnDomain, IntArray]:
    chunk = from_numpy(interval_indices, get_null_mask(domain.values)), np.arange(len(interval_indices))
    indices, code_map = unify_dictionaries(Field(domain.name, "int64"), [chunk])
    return IntervalDomain(indices.field, indices.values, tuple(edges), bounds, is_automatic), code_map


def _validate_edges(field: Field, bins: ColumnBins) -> list[float]:
    edges = list(bins) if isinstance(bins, Iterable) and not isinstance(bins, str) else []
    if field.is_time:
        numbers = [to_number(field, edge) for edge in edges]
    else:
        numbers = [edge for edge in edges if isinstance(edge, Real)]  # type: ignore[misc]
        fits_int64 = all(isinstance(edge, Integral) and abs(int(edge)) < 1 << 63 for edge in numbers)
        numbers = [int(edge) if fits_int64 else float(edge) for edge in numbers]
    if len(numbers) < len(edges) or not are_valid_edges(numbers if field.is_time else list(map(float, numbers))):
        raise InputError(
            f"bins[{field.name!r}] must be a count >= 1 or two or more increasing edges, got {bins!r:.60}."
        )
    return numbers


def _compute_quantile_edges(values: np.ndarray, value_counts: np.ndarray, bin_count: int) -> list[float]:
    """Return edges of approximately equal-frequency bins. The outer edges are infinite, so none discloses a value."""
    is_finite = np.isfinite(values)
    values, inverse = np.unique(values[is_finite], return_inverse=True)
    cumulative_counts = np.cumsum(np.bincount(inverse, value_counts[is_finite]))
    gaps: IntArray = np.arange(len(values) - 1)  # Gap i lies between values i and i + 1.
    if len(values) > bin_count:
        quantile_counts = cumulative_counts[-1] * np.arange(1, bin_count) / bin_count
        gaps = np.unique(cumulative_counts.searchsorted(quantile_counts).clip(max=len(values) - 2))
    pairs = zip(values[gaps].tolist(), values[gaps + 1].tolist(), strict=True)
    inner_edges = (_round_midpoint(low, high) if isinstance(low, float) else (low + high) // 2 for low, high in pairs)
    return [-math.inf, *inner_edges, math.inf]


def _round_midpoint(low: float, high: float) -> float:
    """Round the midpoint to the fewest significant digits that keep it in `(low, high)`, or return `low`."""
    candidates = (float(f"{low / 2 + high / 2:.{digits}g}") for digits in range(1, 18))
    return next((edge for edge in candidates if low < edge < high), low)


def _merge_rare_intervals(edges: list[float], interval_counts: np.ndarray, min_count: int) -> list[float]:
    """Remove the inner edges that would leave an interval with fewer than `min_count` rows."""
    retained_edges, previous_count, total = edges[:1], 0, interval_counts.sum()
    for edge, cumulative_count in zip(edges[1:-1], np.cumsum(interval_counts), strict=False):
        if min(cumulative_count - previous_count, total - cumulative_count) >= min_count:
            retained_edges.append(edge)
            previous_count = cumulative_count
    return [*retained_edges, edges[-1]]


def _pool_rare_values(domain: ColumnDomain, value_counts: np.ndarray, min_count: int) -> tuple[ColumnDomain, IntArray]:
    """Replace each value that has fewer than `min_count` rows.

    In an ordered column with few rare values, the replacement is the nearest frequent value. Otherwise it is
    `_POOLED_TEXT` for text and null for other types.
    """
    field, is_null = domain.field, get_null_mask(domain.values)
    rare_codes = np.flatnonzero(~is_null & (value_counts < min_count))
    frequent_codes = np.flatnonzero(~is_null & (value_counts >= min_count))
    replacements = np.arange(len(domain))
    is_unordered_text = field.type == "text" and field.dtype_kind != "ordered"
    if is_unordered_text or _has_many_rare_values(domain, value_counts, min_count):
        replacements[rare_codes] = len(domain)  # The index of the pooled value, which is appended below.
    elif len(rare_codes):
        coordinates = (replacements if field.is_categorical else get_values(domain.values)).astype(float)
        midpoints = coordinates[frequent_codes[:-1]] / 2 + coordinates[frequent_codes[1:]] / 2
        replacements[rare_codes] = frequent_codes[midpoints.searchsorted(coordinates[rare_codes])]
    if field.type == "text" and field.is_categorical:
        field = replace(field, categories=tuple(dict.fromkeys((*field.categories, _POOLED_TEXT))))
    pooled_value = pa.array([_POOLED_TEXT if field.type == "text" else None], field.arrow_type)
    new_domain, code_map = unify_dictionaries(field, [(pa.concat_arrays([domain.values, pooled_value]), replacements)])

    # The pooled value or null can still be rare, and is then merged into the most frequent value.
    new_counts = np.bincount(code_map, value_counts, len(new_domain))
    code_map[new_counts[code_map] < min_count] = new_counts.argmax()
    is_used = np.bincount(code_map, minlength=len(new_domain)) > 0
    return replace(domain, field=field, values=new_domain.filter_values(is_used).values), (np.cumsum(is_used) - 1)[
        code_map
    ]


def _drop_unused_categories(domain: ColumnDomain) -> ColumnDomain:
    """Restrict a categorical dtype to the domain, because its categories would disclose rare values in the file."""
    if not domain.field.is_categorical:
        return domain
    categories = tuple(to_record_values(domain.values.drop_null()))
    return replace(domain, field=replace(domain.field, categories=categories))
