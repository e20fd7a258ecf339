"""Computation of the column summaries of a new dataset, within a size budget."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bpformat import container
from bpformat._utils.arrays import select_range
from bpformat.core.model import Model
from bpformat.core.statistics import (
    MAX_QUANTILES,
    UNKNOWN_DTYPE,
    ColumnStatistics,
    ColumnSummary,
    QuantileRuns,
    format_dtype,
)
from bpformat.layouts.class_counts import ClassCounter
from bpformat.layouts.column_summaries import pack_statistics
from bpformat.tables.arrays import get_values
from bpformat.tables.converter import ABSENT
from bpformat.tables.feature import Feature
from bpformat.tables.field import Field
from bpformat.tables.inference.profile import TableProfile
from bpformat.training.sampling import TrainingSample
from bpformat.typing import ColumnRole, FloatArray, IntArray

_MAX_SAMPLE_CELLS = 1 << 20
_MIN_SAMPLE_ROWS = 256
_MAX_LEADING_CELLS = 1 << 22
_MIN_FREQUENT_COUNT = 5  # A value that fewer rows have is rare, and is not stored.
_INTERVAL_COUNTS = (64, 32, 16, 8, 4, 2, 0)  # The levels of detail: intervals between distinct quantiles.
_CATEGORIES_PER_INTERVAL = 8
_LEVELS_PER_INTERVAL = 16
_MIN_BUDGET_BYTES = 800  # With the column order and the keys, this is under 1 KB.
_MAX_INFINITE_RATE = 0.02
_MAX_GROWTH = 0.03
_MIN_ARCHIVE_BYTES_PER_CODE = 3

type _StatisticsList = list[ColumnStatistics | None]


def summarize_columns(
    profile: TableProfile, model: Model, sample: TrainingSample | None, threads: int | None
) -> tuple[ColumnSummary, ...]:
    """Summarize every column of a table in source order. `sample` is None if the forest was already fitted."""
    if sample is None:
        positions = model.schema.find_positions(profile.typed_table.table, (), profile.roles.non_feature_positions)
        statistics, matrix = _measure_leading_rows(profile, model)
    else:
        assert profile.feature_positions is not None
        source_positions = dict(zip(sample.schema.names, profile.feature_positions.tolist(), strict=True))
        positions = np.array([source_positions[name] for name in model.schema.names])
        statistics, matrix = _measure_training_sample(profile, model, sample)
    statistics = _fit_budget(statistics, _measure_class_counts(profile), model, matrix, threads)
    feature_count, roles = len(positions), profile.roles
    columns = {
        position: _summarize_field(feature.field, "feature", item)
        for position, feature, item in zip(positions.tolist(), model.schema.features, statistics, strict=False)
        if position != ABSENT
    }
    target_positions = roles.targets or range(len(roles.names), len(roles.names) + len(profile.targets))
    for position, field, item in zip(target_positions, profile.targets, statistics[feature_count:], strict=True):
        columns[position] = _summarize_field(field, "target", item)
    if profile.id:
        columns[roles.id[0]] = _summarize_field(profile.id, "id")
    kept_fields = {field.name: field for field in profile.kept}
    for position, name in enumerate(roles.names):
        if position not in columns:
            kept = kept_fields.get(name)
            columns[position] = _summarize_field(kept, "kept") if kept else _summarize_dropped(profile, position)
    return tuple(columns[position] for position in sorted(columns))


def _summarize_field(field: Field, role: ColumnRole, statistics: ColumnStatistics | None = None) -> ColumnSummary:
    return ColumnSummary(field.name, role, format_dtype(field.to_record()[1:]), statistics=statistics)


def _summarize_dropped(profile: TableProfile, position: int) -> ColumnSummary:
    """Summarize a column that is not stored. Only those that were candidates for features have been read."""
    name = profile.roles.names[position]
    if position in profile.roles.dropped:
        return ColumnSummary(name, "dropped", UNKNOWN_DTYPE, "named in drop=")
    if profile.feature_positions is None:
        return ColumnSummary(name, "dropped", UNKNOWN_DTYPE, "not a feature of the fitted forest")
    field = profile.typed_table.get_field(position)
    is_empty = not any(len(profile.typed_table.read_column(c, position).drop_null()) for c in profile.sample_chunks)
    reason = "empty" if is_empty else "free text or nearly unique" if field.type == "text" else "row index"
    return replace(_summarize_field(field, "dropped"), reason=reason)


def _limit_intervals(row_count: int, column_count: int) -> int:
    """Return the most detail that the budget could allow at a byte per quantile, to save time on a wide table."""
    max_budget = max(_MIN_BUDGET_BYTES, _MAX_GROWTH * _MIN_ARCHIVE_BYTES_PER_CODE * row_count)
    return max((count for count in _INTERVAL_COUNTS if (count + 1) * column_count <= max_budget), default=0)


def _select_rows(row_count: int, column_count: int) -> IntArray:
    sample_size = max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // column_count)
    if row_count <= sample_size:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, sample_size, replace=False))


def _measure_training_sample(
    profile: TableProfile, model: Model, sample: TrainingSample
) -> tuple[_StatisticsList, FloatArray]:
    """Return the statistics of the features and the targets, and the feature matrix of the whole sample."""
    row_indices = _select_rows(*sample.feature_matrix.shape)
    matrix, max_intervals = sample.feature_matrix[row_indices], _limit_intervals(*sample.feature_matrix.shape)
    source_indices = {name: index for index, name in enumerate(sample.schema.names)}
    statistics: _StatisticsList = []
    for feature in model.schema.features:
        index = source_indices[feature.name]
        statistics.append(_measure_feature(sample.schema.features[index], feature, matrix[:, index], max_intervals))
    for labels in profile.sample_labels:
        is_measured = profile.task == "regression" and not labels.null_count
        statistics.append(_measure_numbers(get_values(labels)[row_indices], max_intervals) if is_measured else None)
    return statistics, sample.feature_matrix


def _measure_leading_rows(profile: TableProfile, model: Model) -> tuple[_StatisticsList, FloatArray]:
    """Sample only the start of a large table, so that encoding with a fitted forest stays a single pass."""
    features, typed_table = model.schema.features, profile.typed_table
    converter = model.schema.create_converter(
        typed_table.table, model.used_features, profile.roles.non_feature_positions
    )
    row_count = min(profile.row_count, max(_MIN_SAMPLE_ROWS, _MAX_LEADING_CELLS // len(features)))
    row_indices = _select_rows(row_count, len(features))
    matrices, row_offset = [np.zeros((0, len(features)), np.float32)], 0
    for chunk in typed_table.iter_chunks(sorted(converter.positions)) if converter.positions else ():
        if len(local_indices := select_range(row_indices, row_offset, chunk.row_count)):
            matrices.append(converter.convert(chunk.take(local_indices)))
        if (row_offset := row_offset + chunk.row_count) >= row_count:
            break
    matrix = np.concatenate(matrices)
    max_intervals = _limit_intervals(len(matrix), len(model.used_features))
    statistics: _StatisticsList = [None] * (len(features) + len(profile.targets))
    for index in model.used_features.tolist() if len(matrix) else ():
        item = _measure_feature(features[index], features[index], matrix[:, index], max_intervals)
        statistics[index] = replace(item, is_partial=row_count < profile.row_count)
    return statistics, matrix


def _measure_feature(
    source_feature: Feature, stored_feature: Feature, values: FloatArray, max_intervals: int
) -> ColumnStatistics:
    """Measure `values`, which `source_feature` encoded. `stored_feature` is that feature after pruning."""
    if source_feature.is_numeric:
        return _measure_numbers(values, max_intervals)
    indices = values[~np.isnan(values)].astype(np.int64)
    statistics = ColumnStatistics(len(values), len(values) - len(indices))
    if source_feature.categories is not None:
        counts = dict(zip(source_feature.categories, np.bincount(indices).tolist(), strict=False))
        stored_counts = tuple(counts.get(value, 0) for value in stored_feature.categories or ())
        return replace(statistics, category_counts=stored_counts)
    edges = source_feature.bin_edges
    if edges is None or not len(edges):
        return statistics
    return replace(statistics, quantile_runs=_compute_quantiles(edges.take(indices, mode="clip"), max_intervals))


def _measure_numbers(values: np.ndarray, max_intervals: int) -> ColumnStatistics:
    # Quantiles describe only the finite values, so they would misrepresent a column with many infinite ones.
    is_described = np.isinf(values).sum() <= _MAX_INFINITE_RATE * len(values)
    quantile_runs = _compute_quantiles(values[np.isfinite(values)], max_intervals) if is_described else ()
    return ColumnStatistics(len(values), int(np.isnan(values).sum()), quantile_runs)


def _compute_quantiles(values: np.ndarray, max_intervals: int) -> QuantileRuns:
    """Return quantiles that are frequent values, or are rounded so that they do not identify a rare one.

    The extreme values take no part, because rounding would not hide an outlier.
    """
    margin = _MIN_FREQUENT_COUNT - 1
    if not max_intervals or len(values) < 2 * _MIN_FREQUENT_COUNT:
        return ()
    values = np.sort(values.astype(np.float64))
    first, last = margin, len(values) - 1 - margin
    ranks = (
        np.linspace(0, len(values) - 1, _count_quantiles(values, max_intervals))
        .round()
        .astype(np.int64)
        .clip(first, last)
    )
    exact = values[ranks]
    is_frequent = values.searchsorted(exact, "right") - values.searchsorted(exact) >= _MIN_FREQUENT_COUNT
    radius = np.maximum(margin, np.minimum(len(values) // 128, np.minimum(ranks - first, last - ranks)))
    with np.errstate(all="ignore"):
        width = values[np.minimum(ranks + radius, last)] - values[np.maximum(ranks - radius, first)]
        exponents = np.floor(np.log10(np.where(width > 0, width, abs(exact) + 1e-300)))
    distinct, indices, counts = np.unique(exact, return_index=True, return_counts=True)
    runs = Counter[float]()
    for value, is_exact, exponent, count in zip(
        distinct.tolist(), is_frequent[indices].tolist(), exponents[indices].tolist(), counts.tolist(), strict=True
    ):
        runs[_shorten_float(value) if is_exact else _round_to_power(value, exponent)] += count
    return tuple(sorted(runs.items()))


def _count_quantiles(values: np.ndarray, max_intervals: int) -> int:
    """Use more levels for sorted `values` with many ties, so that the rest of the distribution is resolved too."""
    count = min(MAX_QUANTILES, _LEVELS_PER_INTERVAL * max_intervals + 1)
    while count > max_intervals + 1:
        quantiles = values[np.arange(count) * (len(values) - 1) // (count - 1)]
        if np.count_nonzero(quantiles[1:] > quantiles[:-1]) <= max_intervals:
            break
        count = count // 2 + 1
    return count


def _round_to_power(value: float, exponent: float) -> float:
    """Round to a multiple of `10 ** exponent`, which is limited so that the result is finite."""
    return round(min(max(value, -1e308), 1e308), -int(min(exponent, 308))) + 0.0


def _shorten_float(value: float) -> float:
    """Drop the digits that a float32 gained by conversion to float64."""
    if value.is_integer() or abs(value) > 1e38 or float(np.float32(value)) != value:
        return value + 0.0
    return float(str(np.float32(value)))


def _measure_class_counts(profile: TableProfile) -> int:
    """Estimate the stored size of the class counts, which share the budget."""
    counter = ClassCounter([[] for _ in profile.sample_labels] if profile.task == "classification" else None)
    counter.add_labels(profile.sample_labels)
    return len(container.pack_record(counter.get_counts()))


def _fit_budget(
    statistics: _StatisticsList, reserved_bytes: int, model: Model, matrix: FloatArray, threads: int | None
) -> _StatisticsList:
    """Return the most detailed statistics that enlarge an archive by at most 3% or 1 KB."""
    budget = None
    for candidate in _iter_reductions(statistics):
        size = reserved_bytes + len(container.pack_record(list(map(pack_statistics, candidate))))
        if size <= _MIN_BUDGET_BYTES:
            return candidate
        if budget is None:
            budget = _MAX_GROWTH * _estimate_min_archive_bytes(model, matrix, threads)
        if size <= budget:
            return candidate
    return [None] * len(statistics)


def _estimate_min_archive_bytes(model: Model, matrix: FloatArray, threads: int | None) -> float:
    """Bound the size from below. Every layout gets the same statistics, so the real size is not available."""
    codes = model.encode_matrix(matrix, threads)
    distinct_count = len(set(np.ascontiguousarray(codes).view(f"V{codes.shape[1]}").ravel().tolist()))
    return distinct_count * min(_MIN_ARCHIVE_BYTES_PER_CODE, codes.shape[1] / 8)


def _iter_reductions(statistics: Sequence[ColumnStatistics | None]) -> Iterator[_StatisticsList]:
    reduced = list(statistics)
    for interval_count in _INTERVAL_COUNTS:
        yield (reduced := [item and _reduce_detail(item, interval_count) for item in reduced])


def _reduce_detail(statistics: ColumnStatistics, interval_count: int) -> ColumnStatistics:
    if not interval_count:
        return replace(statistics, quantile_runs=(), category_counts=())
    counts = statistics.category_counts
    if len(counts) > (max_categories := _CATEGORIES_PER_INTERVAL * interval_count):
        recorded = set(sorted(range(len(counts)), key=counts.__getitem__)[-max_categories:])
        counts = tuple(count if index in recorded else 0 for index, count in enumerate(counts))
    quantiles = statistics.quantiles
    while (
        len(runs := Counter(quantiles)) > interval_count + 1
        or len(quantiles) > _LEVELS_PER_INTERVAL * interval_count + 1
    ):
        quantiles = quantiles[::2]
    return replace(statistics, quantile_runs=tuple(runs.items()), category_counts=counts)
