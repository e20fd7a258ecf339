"""Outlier scores, from the distance to the nearest stored rows and from values beyond a feature's range.

A code does not change beyond the outermost threshold, so distance alone cannot detect an extreme value. Each of the two
signals becomes a tail probability, and the smaller one determines the score.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import split_range
from bpformat._utils.progress import track_progress
from bpformat.core.model import Model
from bpformat.errors import InputError
from bpformat.query.checks.reference import (
    Reference,
    ValueReader,
    build_references,
    find_present_features,
    is_binned_time,
    read_exact_feature,
    sample_row_indices,
)
from bpformat.query.engine import QueryEngine
from bpformat.tables.chunks import compute_chunk_rows
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.tables.table import Table
from bpformat.typing import Codes, FloatArray, IntArray, TableLike

_NEIGHBOR_COUNT = 10
_MAX_CALIBRATION_ROWS = 2048
_TAIL_EXPONENT = 2  # A Pareto tail this heavy is conservative for most columns.
_TAIL_ROWS = 5  # The number of sampled rows at or beyond the outermost stored quantile.
_INNER_LEVEL = 1 / 64
_MAX_UPPER_RATE = 0.9  # If more rows may be above the highest threshold, they can be at any distance from it.
_SENTINELS = [-1, *(1 - 10**digits for digits in range(1, 10))]  # Common codes for a missing value, such as -999.
_MIN_SENTINEL_RATE = 0.1
_COUNT_SCALE = 10  # For an indicator or a small count, the scale relative to its highest threshold.
_MIN_THRESHOLD_COUNT = 8  # Fewer thresholds do not indicate a feature's scale.


class _Tails(NamedTuple):
    """A Pareto model of the values of one feature that are below `low` or above `high`."""

    low: float
    high: float
    scale: float
    rate: float
    """The fraction of rows in each tail."""
    allows_sentinels: bool = False
    """Whether many rows are below the lowest threshold, so that they may have one of `_SENTINELS`."""

    @classmethod
    def from_range(cls, low: float, high: float, scale: float, rate: float) -> Self:
        return cls(low, high, scale or abs(high) or 1, rate)

    def compute_probabilities(self, values: FloatArray) -> FloatArray:
        """Return the probability of a value as extreme as each of `values`, or 1 if it is in neither tail."""
        with np.errstate(all="ignore"):
            excess = np.maximum(self.low - values, values - self.high) / self.scale
            is_extreme = (excess > 0) & ~np.isin(values, _SENTINELS if self.allows_sentinels else ())
            return np.where(is_extreme, self.rate / (1 + excess) ** _TAIL_EXPONENT, 1)


@dataclass(frozen=True)
class _ValueModel:
    """The extreme values of all features, by feature index."""

    tails: dict[int, _Tails]
    missing_rates: dict[int, float]
    """For the features in which a missing value, or an unknown category, is extreme."""

    @property
    def extreme_rate(self) -> float:
        """The fraction of rows that have an extreme value, if the features are independent."""
        return -np.expm1(-sum(tails.rate for tails in self.tails.values()) - sum(self.missing_rates.values()))

    def compute_probabilities(self, matrix: FloatArray) -> FloatArray:
        """Return the probability that a row has a value as extreme as the most extreme one in each row of `matrix`."""
        smallest = np.ones(len(matrix))
        for index, tails in self.tails.items():
            np.minimum(smallest, tails.compute_probabilities(matrix[:, index].astype(np.float64)), out=smallest)
        for index, rate in self.missing_rates.items():
            np.minimum(smallest, np.where(np.isnan(matrix[:, index]), rate, 1), out=smallest)
        return np.where(smallest < 1, -np.expm1(-smallest * (len(self.tails) + len(self.missing_rates))), 1)


_calibrations: WeakKeyDictionary[QueryEngine, tuple[FloatArray, dict[int, Reference]]] = WeakKeyDictionary()


def score_new_rows(engine: QueryEngine, table: TableLike) -> NDArray[np.float64]:
    """Estimate, for each row of `table`, the fraction of stored rows that are less unusual."""
    if (row_count := engine.row_reader.row_count) < 2:
        raise InputError(f"Scoring new rows needs at least 2 stored rows, got {row_count}.")
    is_single_row = isinstance(table, np.ndarray) and table.ndim == 1 and not table.dtype.names
    with open_resolved_table(np.atleast_2d(table) if is_single_row else table) as resolved:
        return _score_table(engine, resolved)


def _score_table(engine: QueryEngine, table: Table) -> NDArray[np.float64]:
    model, row_count = engine.metadata.model, engine.row_reader.row_count
    if engine not in _calibrations:
        distances = _measure_stored_distances(engine, sample_row_indices(row_count, _MAX_CALIBRATION_ROWS))
        references = build_references(engine.row_reader, range(len(model.schema.features)))
        _calibrations[engine] = np.sort(distances), references
    stored_distances, references = _calibrations[engine]
    references = {index: references[index] for index in find_present_features(model, table) if index in references}
    value_model, indices = _fit_value_model(model, references), sorted({*references, *model.used_features.tolist()})
    chunks = [np.zeros(0)]
    reader = ValueReader(model.schema, table, indices)
    for matrix, value_matrix in reader:
        distances = _sum_distances(engine, model.encode_matrix(matrix, engine.row_reader.threads), is_stored=False)
        by_distance = _compute_tail_probabilities(stored_distances, distances)
        smallest = np.minimum(by_distance, value_model.compute_probabilities(value_matrix))
        chunks.append((1 - smallest) * (1 - np.minimum(smallest, value_model.extreme_rate)))
    reader.converter.report_unseen_categories()
    return np.concatenate(chunks)


def score_stored_rows(engine: QueryEngine) -> NDArray[np.float64]:
    """Return, for each stored row, the fraction of the other rows that are less unusual."""
    row_reader = engine.row_reader
    if row_reader.row_count < 2:
        return np.zeros(row_reader.row_count)
    row_indices = np.arange(row_reader.row_count)
    distances = _measure_stored_distances(engine, row_indices)
    smallest = _compute_tail_probabilities(np.sort(distances), distances)
    schema, exact_names = engine.metadata.model.schema, engine.metadata.exact_features
    exact_indices = [
        index for index, item in enumerate(schema.features) if item.is_numeric and item.name in exact_names
    ]
    for index in exact_indices:
        values = read_exact_feature(row_reader, index, row_indices)
        if values is not None and (tails := _fit_inner_tails(values)):
            np.minimum(smallest, tails.compute_probabilities(values) * len(exact_indices), out=smallest)
    return np.sort(-smallest).searchsorted(-smallest) / (row_reader.row_count - 1)


def _measure_stored_distances(engine: QueryEngine, row_indices: IntArray) -> FloatArray:
    chunks = []
    with track_progress("Searching", len(row_indices)) as advance:
        for row_range in split_range(len(row_indices), compute_chunk_rows(engine.metadata.model.forest.code_bytes)):
            chunks.append(_sum_distances(engine, engine.row_reader.take_codes(row_indices[row_range]), is_stored=True))
            advance(len(chunks[-1]))
    return np.concatenate(chunks)


def _sum_distances(engine: QueryEngine, codes: Codes, is_stored: bool) -> FloatArray:
    """Sum the distances to the nearest rows. A stored row finds one more, because it is at distance 0 from itself."""
    k = min(_NEIGHBOR_COUNT, engine.row_reader.row_count - 1) + is_stored
    neighbors = engine.find_nearest(engine.plan(k), codes)
    return np.bincount(neighbors.queries, neighbors.distances, len(codes))


def _compute_tail_probabilities(sorted_distances: FloatArray, distances: FloatArray) -> FloatArray:
    """Return the fraction of `sorted_distances` at or above each distance, extrapolated beyond the largest."""
    counts = len(sorted_distances) - sorted_distances.searchsorted(distances)
    extrapolated = ((1 + sorted_distances[-1]) / (1 + distances)) ** _TAIL_EXPONENT
    return np.where(counts, counts, extrapolated) / len(sorted_distances)


def _fit_value_model(model: Model, references: dict[int, Reference]) -> _ValueModel:
    tails, missing_rates, thresholds = {}, {}, model.forest.thresholds
    max_threshold = float(abs(thresholds[np.isfinite(thresholds)]).max(initial=0))
    for index, reference in references.items():
        feature, rate = model.schema.features[index], min(0.5, _TAIL_ROWS / reference.row_count)
        if reference.max_missing_rate < rate:
            missing_rates[index] = reference.missing_rate + 1 / reference.row_count
        if is_binned_time(feature):
            assert feature.bin_edges is not None
            ticks = [*feature.bin_edges.tolist(), *(reference.tick_range or ())]
            if len(ticks) >= _MIN_THRESHOLD_COUNT or (reference.tick_range and rate < _INNER_LEVEL):
                span = max(ticks) - min(ticks)  # New rows are normally later than the stored ones, so add a margin.
                tails[index] = _Tails.from_range(min(ticks) - span, max(ticks) + span, span, rate)
        elif limits := reference.value_range:
            # The range excludes both tails, which are most of a small sample.
            tails[index] = _Tails.from_range(*limits, (limits[1] - limits[0]) / 2 / max(0.1, 1 - 2 * rate), rate)
        elif feature.is_numeric and reference.edges is not None:
            tails[index] = _extrapolate_thresholds(reference, feature.is_integer, max_threshold, rate)
    return _ValueModel(tails, missing_rates)


def _extrapolate_thresholds(reference: Reference, is_integer: bool, max_threshold: float, rate: float) -> _Tails:
    """Estimate the range of a feature without quantiles as three times that of its thresholds.

    If the thresholds do not indicate the scale, use `max_threshold`, the largest magnitude in any feature.
    """
    assert reference.edges is not None
    thresholds = reference.edges[np.isfinite(reference.edges)].tolist()
    at_most_rates, above_rates = reference.max_rates.reshape(2, -1)
    allows_sentinels = bool(at_most_rates[0] >= _MIN_SENTINEL_RATE)
    if len(thresholds) < _MIN_THRESHOLD_COUNT:
        is_count = is_integer and bool(thresholds) and 0 <= thresholds[0] <= 1
        scale = min(max_threshold, _COUNT_SCALE * max(1, thresholds[-1])) if is_count else max_threshold
        return _Tails(-3 * scale, 3 * scale, scale or 1, rate, allows_sentinels)
    scale = thresholds[-1] - thresholds[0]
    high = thresholds[-1] + scale if above_rates[-2] < _MAX_UPPER_RATE else 3 * max_threshold
    return _Tails(thresholds[0] - scale, high, scale, rate, allows_sentinels)


def _fit_inner_tails(values: FloatArray) -> _Tails | None:
    """Model the tails from inner quantiles, which the outliers among `values` do not affect."""
    if not len(finite_values := values[np.isfinite(values)]):
        return None
    low, high = np.quantile(finite_values, [_INNER_LEVEL, 1 - _INNER_LEVEL], method="nearest").tolist()
    return _Tails.from_range(low, high, (high - low) / 2, _INNER_LEVEL)
