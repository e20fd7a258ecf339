"""The most probable category, or the median, within the bounds of a code."""

import numpy as np
import pyarrow as pa

from bpformat.query.decoding.distributions import Distribution
from bpformat.query.decoding.feature_bounds import FeatureBounds
from bpformat.tables.feature import Feature
from bpformat.typing import FloatArray, IntArray

_ROUNDING_STEPS = 16  # A median is rounded to at most this fraction of the interquartile range within its bounds.


def choose_probable_values(bounds: FeatureBounds, distribution: Distribution) -> pa.Array:
    """Return one value within each row's bounds, or null if the value is untested or most probably missing."""
    feature = bounds.feature
    if not len(distribution.probabilities) or (bounds.has_category_sets and not feature.is_categorical):
        return bounds.expand_values(bounds.choose_representatives())
    choose_values = _choose_categories if feature.is_categorical else _choose_medians
    values, masses = choose_values(bounds, distribution)
    is_missing_likelier = distribution.missing_rate > masses * (1 - distribution.missing_rate)
    null_mask = bounds.may_be_missing & is_missing_likelier[bounds.bound_indices]
    return bounds.expand_values(bounds.choose_representatives(values), null_mask)


def _choose_categories(bounds: FeatureBounds, distribution: Distribution) -> tuple[FloatArray, FloatArray]:
    """Return the index and the probability of the most probable category in each distinct bound."""
    if len(distribution.probabilities) != len(bounds.feature.categories or ()):
        return np.full(len(bounds.high), np.nan), np.ones(len(bounds.high))
    order = np.argsort(-distribution.probabilities, kind="stable")
    if (masks := bounds.allowed_categories) is not None:
        indices, has_category = order[masks[:, order].argmax(axis=1)], masks.any(axis=1)
    else:
        starts, stops = bounds.get_category_ranges()
        indices, has_category = order[_find_range_minima(np.argsort(order), starts, stops)], starts < stops
    return np.where(has_category, indices, np.nan), distribution.probabilities[indices]


def _find_range_minima(values: IntArray, starts: IntArray, stops: IntArray) -> IntArray:
    """Return the minimum of `values` in each range, or 0 if it is empty, from two windows that cover the range."""
    minima, lengths, width = np.zeros(len(starts), np.int64), stops - starts, 1
    while width <= lengths.max(initial=0):
        is_covered = (width <= lengths) & (lengths < 2 * width)
        minima[is_covered] = np.minimum(values[starts[is_covered]], values[stops[is_covered] - width])
        values, width = np.minimum(values[:-width], values[width:]), 2 * width
    return minima


def _choose_medians(bounds: FeatureBounds, distribution: Distribution) -> tuple[FloatArray, FloatArray]:
    """Return the encoded median of each distinct bound, or NaN if it is unknown, and the bound's probability."""
    feature, levels, quantiles = bounds.feature, distribution.probabilities, distribution.quantiles
    with np.errstate(all="ignore"):
        low_levels, high_levels = (np.interp(ends, quantiles, levels, 0, 1) for ends in bounds.get_value_intervals())
        masses = high_levels - low_levels
        lower, medians, upper = (np.interp(low_levels + masses * q, levels, quantiles) for q in (0.25, 0.5, 0.75))
        if feature.bin_edges is not None:
            medians = feature.bin_edges.searchsorted(medians).astype(np.float64)
        elif _is_integer_valued(feature):
            medians = medians.round()
        else:
            scales = 10 ** -np.floor(np.log10((upper - lower) / _ROUNDING_STEPS))
            medians = np.where(upper > lower, (medians * scales).round() / scales, medians)
        if not feature.is_numeric or _is_integer_valued(feature):
            medians = np.clip(medians, np.floor(bounds.low) + 1, np.floor(bounds.high))
        elif feature.field.type == "float32":
            medians = medians.astype(np.float32).astype(np.float64)
        is_valid = (masses > 0) & np.isfinite(medians) & (bounds.low < medians) & (medians <= bounds.high)
    return np.where(is_valid, medians, np.nan), masses


def _is_integer_valued(feature: Feature) -> bool:
    return feature.is_integer or not feature.field.type.startswith("float")
