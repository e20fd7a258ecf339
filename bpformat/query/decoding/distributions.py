"""The distribution of each feature, from the stored statistics or estimated from the codes."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from bpformat.core.row_source import RowReader
from bpformat.core.statistics import ColumnStatistics
from bpformat.query.decoding.feature_bounds import FeatureBounds, compute_code_bounds, compute_decode_rows
from bpformat.typing import Codes, FloatArray, IntArray

_MAX_LEADING_ROWS = 1 << 18
_MAX_SAMPLE_ROWS = 1 << 13
_ITERATION_COUNT = 30
_TOLERANCE = 1e-14
_NAME_LENGTH_SCALE = 1000  # Large, so that a name only breaks ties.
_MIN_ATOM_MASS = 0.25
_MIN_SPREAD_RATIO = 16

_cache: WeakKeyDictionary[RowReader, list["Distribution"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Distribution:
    """The distribution of a feature. Without `probabilities`, nothing is known about it."""

    missing_rate: float
    probabilities: FloatArray
    """The probability of each category, or the cumulative probability at each of `quantiles`, if not missing."""
    quantiles: FloatArray
    """Sorted values, or ticks for a binned feature. The distribution is uniform between two of them."""

    @classmethod
    def from_statistics(cls, statistics: ColumnStatistics) -> "Distribution":
        if statistics.category_counts:
            probabilities = np.array(statistics.category_counts) / max(1, sum(statistics.category_counts))
        else:
            probabilities = np.linspace(0, 1, len(statistics.quantiles))
        return cls(statistics.missing_rate, probabilities, np.array(statistics.quantiles))


def load_distributions(row_reader: RowReader) -> list[Distribution]:
    """Return the distribution of each feature. It does not depend on which rows are decoded."""
    if row_reader not in _cache:
        metadata = row_reader.metadata
        stored = {
            column.name: Distribution.from_statistics(column.statistics)
            for column in metadata.columns
            if column.role == "feature"
            and column.statistics
            and (column.statistics.category_counts or len(column.statistics.quantiles) > 3)
        }
        model, names = metadata.model, metadata.model.schema.names
        has_all = all(names[index] in stored for index in model.used_features)
        batches = () if has_all else (batch.codes for batch in row_reader.iter_batches())
        codes = _sample_codes(model.empty_codes, batches, row_reader.row_count, compute_decode_rows(model))
        bounds = compute_code_bounds(model, codes, row_reader.threads)
        _cache[row_reader] = [
            stored.get(feature.name) or _estimate_distribution(FeatureBounds(feature, bounds, index))
            for index, feature in enumerate(model.schema.features)
        ]
    return _cache[row_reader]


def _sample_codes(empty_codes: Codes, batches: Iterable[Codes], row_count: int, max_rows: int) -> Codes:
    """Take evenly spaced codes from the start of the dataset, in bounded time and memory."""
    row_count = min(row_count, _MAX_LEADING_ROWS)
    step = -(-row_count // min(max_rows, _MAX_SAMPLE_ROWS)) | 1
    chunks, row_offset = [empty_codes], 0
    for codes in batches:
        chunks.append(codes[-row_offset % step : row_count - row_offset : step].copy())
        if (row_offset := row_offset + len(codes)) >= row_count:
            break
    return np.concatenate(chunks)


def _estimate_distribution(bounds: FeatureBounds) -> Distribution:
    """Maximize the likelihood of the bounds by expectation maximization (Turnbull's estimator)."""
    counts = np.bincount(bounds.bound_indices, minlength=len(bounds.high))
    is_observed = ~np.isnan(bounds.high) & (counts > 0)
    if not is_observed.any():
        return Distribution(0, np.zeros(0), np.zeros(0))
    missing_rate, counts = float(bounds.must_be_missing.mean()), counts[is_observed]
    if bounds.feature.is_categorical:
        # Codes cannot rank categories that no split separates. Frequent categories tend to have shorter names.
        name_lengths = np.array([len(str(value)) for value in bounds.feature.categories or ()], np.float64)
        probabilities: FloatArray = 1 / (_NAME_LENGTH_SCALE + name_lengths)
        if bounds.allowed_categories is None:
            starts, stops = (ends[is_observed] for ends in bounds.get_category_ranges())
            probabilities = _fit_range_masses(probabilities, starts, stops, counts)
        else:
            probabilities = _fit_set_masses(probabilities, bounds.allowed_categories[is_observed], counts)
        return Distribution(missing_rate, probabilities, np.zeros(0))
    low, high = (endpoints[is_observed] for endpoints in bounds.get_value_intervals())
    edges = np.unique(np.concatenate([[-np.inf, np.inf], low, high]))
    if len(edges) == 2:
        return Distribution(missing_rate, np.zeros(0), np.zeros(0))
    uniform_masses = np.full(len(edges) - 1, 1 / (len(edges) - 1))
    masses = _fit_range_masses(uniform_masses, edges.searchsorted(low), edges.searchsorted(high), counts)
    cumulative = np.append(0, np.cumsum(masses))
    cumulative /= cumulative[-1]  # A rounding error above 1 would give a bound a negative probability.
    # The outer intervals are unbounded, so their mass is placed at the outermost thresholds.
    quantiles = edges.clip(edges[1], edges[-2])
    if cumulative[1] > _MIN_ATOM_MASS and 0 < edges[1] < edges[-2] / _MIN_SPREAD_RATIO:
        quantiles[:2] = 0  # Many rows below a first threshold that is close to 0 are almost always zeros.
    return Distribution(missing_rate, cumulative, quantiles)


def _fit_range_masses(masses: FloatArray, starts: IntArray, stops: IntArray, counts: IntArray) -> FloatArray:
    """Refine the initial `masses` of some bins, given the `counts` of rows within ranges of bins."""
    fractions, cumulative = counts * (starts < stops) / counts.sum(), np.zeros(len(masses) + 1)
    for _ in range(_ITERATION_COUNT):
        masses.cumsum(out=cumulative[1:])
        weights = fractions / np.maximum(cumulative[stops] - cumulative[starts], 1e-12)
        changes = np.bincount(starts, weights, len(cumulative)) - np.bincount(stops, weights, len(cumulative))
        masses, previous_masses = masses * np.maximum(changes.cumsum()[:-1], 0), masses
        if abs(masses - previous_masses).max() < _TOLERANCE:
            break
    return masses


def _fit_set_masses(masses: np.ndarray, masks: np.ndarray, counts: IntArray) -> FloatArray:
    """Refine the initial `masses` of some categories, given the `counts` of rows within sets of categories."""
    masks, masses = masks.astype(np.float32), masses.astype(np.float32)
    for _ in range(_ITERATION_COUNT):
        masses *= (counts / np.maximum(masks @ masses, 1e-20)) @ masks / counts.sum()
    return masses
