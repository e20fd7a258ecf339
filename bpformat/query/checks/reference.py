"""The reference distribution of each feature: from the column statistics if possible, else from the stored rows.

Quantiles and codes only bound a distribution. A reference keeps those bounds instead of an estimate, so that a loss of
detail makes a check less sensitive and never causes a false positive.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np
import pyarrow as pa

from bpformat.core.model import Model
from bpformat.core.row_source import RowReader
from bpformat.core.statistics import ColumnStatistics
from bpformat.forest.bounds import Bounds, compute_bounds
from bpformat.tables.arrays import decode_array, get_null_mask
from bpformat.tables.chunks import compute_chunk_rows
from bpformat.tables.converter import ABSENT
from bpformat.tables.feature import Feature
from bpformat.tables.schema import Schema
from bpformat.tables.table import Table
from bpformat.tables.ticks import to_ticks
from bpformat.typing import FloatArray, IntArray

_FLOAT32_TOLERANCE = 2.0**-22  # A stored quantile of a float32 column is its shortest decimal.
_MAX_CATEGORY_CELLS = 1 << 24
_MAX_SAMPLE_ROWS = 1 << 13


@dataclass(frozen=True)
class Reference:
    """Lower and upper bounds on the fraction of rows that have each of some events.

    The events of an ordered feature are `value <= edge` for each edge, and then `value > edge` for each edge. Those of
    a categorical feature are its cells: a group of categories, or a missing value.
    """

    row_count: int
    """The size of the sample that the rates come from."""
    missing_rate: float
    min_rates: FloatArray
    max_rates: FloatArray
    edges: FloatArray | None = None
    """For an ordered feature, sorted encoded values that end with infinity."""
    category_cells: IntArray | None = None
    """For a categorical feature, the cell of each category, followed by that of a missing value."""
    quantiles: FloatArray | None = None
    """For a numeric feature, its quantiles at evenly spaced levels from 0 to 1, if the codes are not the source."""
    tick_range: tuple[float, float] | None = None
    """For a date or time with quantiles, the range that they imply."""

    def count_events(self, values: FloatArray) -> IntArray:
        """Count the encoded `values` that have each event."""
        if self.category_cells is not None:
            cells = self.category_cells[np.where(np.isnan(values), -1, values).astype(np.intp)]
            return np.bincount(cells, minlength=len(self.min_rates))
        assert self.edges is not None
        counts = np.sort(values).searchsorted(self.edges, "right")  # NaN sorts after infinity.
        return np.concatenate([counts, counts[-1] - counts])

    @property
    def max_missing_rate(self) -> float:
        return float(self.max_rates[-1] if self.edges is None else 1 - self.min_rates[len(self.edges) - 1])

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The lowest and the highest of `quantiles`, or else `tick_range`."""
        if self.quantiles is None:
            return self.tick_range
        low, high = _add_tolerance(self.quantiles[[0, -1]])
        return low[0], high[1]


def sample_row_indices(row_count: int, max_rows: int) -> IntArray:
    """Return the sorted indices of a reproducible random sample."""
    return np.sort(np.random.default_rng(0).choice(row_count, min(row_count, max_rows), replace=False))


def find_present_features(model: Model, table: Table) -> list[int]:
    """Return the indices of the features that the forest needs, and of the others that `table` has."""
    is_present = model.schema.find_positions(table, model.used_features) != ABSENT
    return np.union1d(np.flatnonzero(is_present), model.used_features).tolist()


class _TickFeature(Feature):
    """A date or time that is encoded as its ticks."""

    @override
    def encode_array(self, array: pa.Array, unseen_counts: Counter[object]) -> np.ndarray:
        array = decode_array(array)
        if array.null_count == len(array):
            return np.full(len(array), np.nan)
        return np.where(get_null_mask(array), np.nan, to_ticks(self.field, array))


class ValueReader:
    """Reads some features of a table, both encoded and in the units of `Reference.value_range`."""

    def __init__(self, schema: Schema, table: Table, indices: Sequence[int]) -> None:
        self.converter, self._table = schema.create_converter(table, indices), table
        features = list(schema.features)
        self._time_indices = [index for index in indices if is_binned_time(features[index])]
        for index in self._time_indices:
            feature = features[index]
            features[index] = _TickFeature(feature.field, bin_edges=feature.bin_edges, text_format=feature.text_format)
        self._tick_converter = replace(schema, features=tuple(features)).create_converter(table, self._time_indices)

    def __iter__(self) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each chunk's feature matrix, and the same with ticks instead of the bin indices of dates and times."""
        for chunk in self._table.iter_chunks(sorted(self.converter.positions) or [0]):
            values = matrix = self.converter.convert(chunk)
            if self._time_indices:
                values = matrix.astype(np.float64)
                values[:, self._time_indices] = self._tick_converter.convert(chunk)[:, self._time_indices]
            yield matrix, values


def is_binned_time(feature: Feature) -> bool:
    return feature.field.is_time and feature.bin_edges is not None


def read_exact_feature(row_reader: RowReader, index: int, row_indices: IntArray) -> FloatArray | None:
    """Return the encoded values of a feature, or None if it is not stored exactly."""
    feature = row_reader.metadata.model.schema.features[index]
    if (position := row_reader.metadata.exact_features.get(feature.name)) is None:
        return None
    values = feature.encode_stored_array(row_reader.take_values(position, row_indices))
    return None if values is None else values.astype(np.float64)


def build_references(
    row_reader: RowReader, feature_indices: Iterable[int], max_rows: int = _MAX_SAMPLE_ROWS
) -> dict[int, Reference]:
    """Return the references by feature index, for those features of which the dataset has any information."""
    metadata, sample, references = row_reader.metadata, _StoredSample(row_reader, max_rows), {}
    statistics_by_name = {
        column.name: column.statistics
        for column in metadata.columns
        if column.role == "feature" and column.statistics and not column.statistics.is_partial
    }
    for index in feature_indices:
        feature = metadata.model.schema.features[index]
        if feature.categories == ():  # No split tests the feature, so the schema omits its categories.
            continue
        statistics = statistics_by_name.get(feature.name)
        if statistics and statistics.category_counts:
            references[index] = _convert_category_counts(statistics)
        elif statistics and statistics.quantile_runs and feature.is_numeric:
            references[index] = _convert_quantiles(statistics)
        elif reference := sample.build_reference(index):
            tick_range = _find_tick_range(statistics) if statistics and is_binned_time(feature) else None
            missing_rate = (statistics or reference).missing_rate
            references[index] = replace(reference, missing_rate=missing_rate, tick_range=tick_range)
    return references


def _find_tick_range(statistics: ColumnStatistics) -> tuple[float, float] | None:
    """Extend the quantiles by one interval on each side, because they are bin edges, which lie between the values."""
    ticks = [value for value, _ in statistics.quantile_runs]
    return (2 * ticks[0] - ticks[1], 2 * ticks[-1] - ticks[-2]) if len(ticks) > 1 else None


def _convert_category_counts(statistics: ColumnStatistics) -> Reference:
    """Give each recorded category a cell. The others share one."""
    counts = np.array(statistics.category_counts)
    is_recorded = counts > 0
    other_count = statistics.row_count - statistics.missing_count - counts.sum()
    rates = np.array([other_count, *counts[is_recorded], statistics.missing_count]) / statistics.row_count
    cells = np.append(is_recorded.cumsum() * is_recorded, len(rates) - 1)
    return Reference(statistics.row_count, statistics.missing_rate, rates, rates, category_cells=cells)


def _convert_quantiles(statistics: ColumnStatistics) -> Reference:
    """Apply the definition of the quantile `q` at level `p`: `P(value < q) <= p <= P(value <= q)`."""
    values, counts = np.array(statistics.quantile_runs).T
    quantiles, present_rate = values.repeat(counts.astype(np.intp)), 1 - statistics.missing_rate
    levels = np.linspace(0, present_rate, len(quantiles))
    below, above = _add_tolerance(quantiles)
    edges = np.unique(np.concatenate([np.nextafter(below, -np.inf), above, [np.inf]]))
    min_rates = np.append(0, levels)[above.searchsorted(edges, "right")]
    max_rates = np.append(levels, present_rate)[below.searchsorted(edges, "right")]
    return Reference(
        statistics.row_count,
        statistics.missing_rate,
        np.concatenate([min_rates, present_rate - max_rates]),
        np.concatenate([max_rates, present_rate - min_rates]),
        edges,
        quantiles=quantiles,
    )


def _add_tolerance(quantiles: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the lowest and the highest value that count as equal to each quantile."""
    tolerances = np.where(quantiles == quantiles.round(), 0, _FLOAT32_TOLERANCE * abs(quantiles))
    return np.sort(quantiles - tolerances), np.sort(quantiles + tolerances)


class _StoredSample:
    """A random sample of the stored rows, which is read on first use."""

    def __init__(self, row_reader: RowReader, max_rows: int) -> None:
        self._row_reader, self._model, self._max_rows = row_reader, row_reader.metadata.model, max_rows

    def build_reference(self, index: int) -> Reference | None:
        if not self._row_reader.row_count:
            return None
        if (values := read_exact_feature(self._row_reader, index, self._row_indices)) is not None:
            return self._measure_values(index, values)
        if self._model.layers or index not in self._model.used_features:
            return None
        return self._measure_bounds(index)

    @cached_property
    def _row_indices(self) -> IntArray:
        max_rows = min(self._max_rows, compute_chunk_rows(len(self._model.schema.features)))
        return sample_row_indices(self._row_reader.row_count, max_rows)

    @cached_property
    def _bounds(self) -> Bounds:
        codes = self._row_reader.take_codes(self._row_indices)
        return compute_bounds(self._model.forest, codes, self._row_reader.threads)

    def _measure_values(self, index: int, values: FloatArray) -> Reference:
        feature, finite_values = self._model.schema.features[index], np.sort(values[np.isfinite(values)])
        reference = Reference(len(values), float(np.isnan(values).mean()), np.zeros(0), np.zeros(0))
        if feature.categories is not None:
            cells = np.arange(len(feature.categories) + 1)
            reference = replace(reference, min_rates=np.zeros(len(cells)), category_cells=cells)
        else:
            quantiles = finite_values if feature.is_numeric and len(finite_values) > 1 else None
            edges = np.unique(np.concatenate([*_add_tolerance(finite_values), [np.inf]]))
            reference = replace(reference, edges=edges, quantiles=quantiles)
        rates = reference.count_events(values) / len(values)
        return replace(reference, min_rates=rates, max_rates=rates)

    def _measure_bounds(self, index: int) -> Reference | None:
        """An event's lower bound counts the codes that imply it, and its upper bound those that allow it."""
        bounds, categories = self._bounds, self._model.schema.features[index].categories
        may_be_missing, must_be_missing = bounds.may_be_missing[:, index], bounds.must_be_missing[:, index]
        row_count, missing_rate = len(may_be_missing), float(must_be_missing.mean())
        if categories is not None and len(categories) * row_count <= _MAX_CATEGORY_CELLS:
            is_allowed = bounds.get_allowed_categories(index, len(categories)) & ~must_be_missing[:, None]
            is_allowed = np.column_stack([is_allowed, may_be_missing])
            min_rates = is_allowed[is_allowed.sum(axis=1) == 1].sum(axis=0) / row_count
            cells = np.arange(len(min_rates))
            return Reference(row_count, missing_rate, min_rates, is_allowed.mean(axis=0), category_cells=cells)
        if index in bounds.set_categories:
            return None
        low, high = bounds.low[:, index], bounds.high[:, index]
        forest = self._model.forest
        edges = np.union1d(forest.thresholds[slice(*forest.threshold_offsets[index : index + 2])], [np.inf])

        def count_events(is_counted: np.ndarray, at_most_keys: FloatArray, above_keys: FloatArray) -> FloatArray:
            at_most = np.sort(at_most_keys[is_counted]).searchsorted(edges, "right")
            above = is_counted.sum() - np.sort(above_keys[is_counted]).searchsorted(edges, "right")
            return np.concatenate([at_most, above]) / row_count

        lowest = np.nextafter(low, np.inf)
        min_rates, max_rates = count_events(~may_be_missing, high, lowest), count_events(~must_be_missing, lowest, high)
        return Reference(row_count, missing_rate, min_rates, max_rates, edges)
