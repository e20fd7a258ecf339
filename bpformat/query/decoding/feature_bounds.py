"""The bounds that codes impose on each feature, converted to the feature's source type."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from bpformat._utils.arrays import split_range
from bpformat.core.model import Model
from bpformat.errors import InputError
from bpformat.forest.bounds import Bounds, compute_bounds
from bpformat.tables import chunks
from bpformat.tables.arrays import from_numpy, get_null_mask
from bpformat.tables.feature import Feature
from bpformat.typing import Codes, FloatArray, IntArray

type ObjectArray = NDArray[np.object_]


class FeatureBounds:
    """The bounds on one feature in a chunk of rows.

    Few bounds are distinct, so each is decoded once and the result is expanded to one value per row.
    """

    low: FloatArray
    high: FloatArray
    """Each distinct bound is the interval `(low, high]`, or NaN for rows without a tested, non-missing value."""
    allowed_categories: NDArray[np.bool] | None
    """For a feature with category set splits, a mask of shape (n_distinct_bounds, n_categories)."""
    bound_indices: IntArray
    """The index of each row's distinct bound."""

    def __init__(self, feature: Feature, bounds: Bounds, feature_index: int) -> None:
        self.feature = feature
        self.tested = bounds.tested[:, feature_index]
        self.may_be_missing = bounds.may_be_missing[:, feature_index]
        self.must_be_missing = bounds.must_be_missing[:, feature_index]
        has_value = self.tested & ~self.must_be_missing
        if feature_index in bounds.set_categories:
            self._deduplicate_category_sets(bounds, feature_index, has_value)
        else:
            self._deduplicate_intervals(bounds, feature_index, has_value)

    def _deduplicate_category_sets(self, bounds: Bounds, feature_index: int, has_value: NDArray[np.bool]) -> None:
        if self.feature.categories is not None:
            category_count = len(self.feature.categories)
        else:  # One extra category represents all those that no set contains.
            category_count = bounds.set_categories[feature_index].max(initial=0) + 2
        # Only the distinct rows of bits are unpacked.
        row_bits = bounds.allowed_bits[feature_index] * has_value[:, None]
        keys = np.ascontiguousarray(row_bits).view(f"V{row_bits.shape[1]}")[:, 0]
        _, first_rows, self.bound_indices = np.unique(keys, return_index=True, return_inverse=True)
        distinct_bounds = replace(bounds, allowed_bits={feature_index: row_bits[first_rows]})
        self.allowed_categories = masks = distinct_bounds.get_allowed_categories(feature_index, category_count)
        # The interval contains only the first allowed category, which is the representative value.
        first_allowed = np.append(masks, masks[:, :1] | True, axis=1).argmax(axis=1)
        self.high = np.where(masks.any(axis=1), first_allowed, np.nan)
        self.low = self.high - 1

    def _deduplicate_intervals(self, bounds: Bounds, feature_index: int, has_value: NDArray[np.bool]) -> None:
        row_indices = np.flatnonzero(has_value)
        # A complex number holds both endpoints, so that one call finds the distinct pairs.
        pairs = np.empty(len(row_indices), np.complex128)
        pairs.real, pairs.imag = bounds.low[row_indices, feature_index], bounds.high[row_indices, feature_index]
        pair_indices, unique_pairs = pd.factorize(pairs)
        self.allowed_categories = None
        self.bound_indices = np.full(len(has_value), len(unique_pairs))
        self.bound_indices[row_indices] = pair_indices
        self.low, self.high = np.append(unique_pairs.real, np.nan), np.append(unique_pairs.imag, np.nan)

    @property
    def has_category_sets(self) -> bool:
        return self.allowed_categories is not None

    def get_category_ranges(self) -> tuple[IntArray, IntArray]:
        """Return the start and stop index of the categories in each distinct interval. NaN gives an empty range."""
        category_count = len(self.feature.categories or ())
        starts, stops = (np.nan_to_num(np.floor(ends) + 1).clip(0, category_count) for ends in (self.low, self.high))
        return starts.astype(np.int64), np.maximum(starts, stops).astype(np.int64)

    def get_value_intervals(self) -> tuple[FloatArray, FloatArray]:
        """Return `low` and `high`, converted to ticks for a binned feature."""
        if self.feature.bin_edges is None:
            return self.low, self.high
        edges = np.concatenate([[-np.inf], self.feature.bin_edges, [np.inf]])
        low, high = (np.nan_to_num(np.floor(ends) + 1).clip(0, len(edges) - 1) for ends in (self.low, self.high))
        return edges[low.astype(np.int64)], edges[high.astype(np.int64)]

    def choose_representatives(self, preferred: FloatArray | None = None) -> pa.Array:
        """Return one value within each distinct bound. `preferred` has an encoded value for each, or NaN for any."""
        if self.has_category_sets and not self.feature.is_categorical:
            return from_numpy(self.high)
        low, high = self.low, self.high
        if preferred is not None:
            low = np.where(np.isnan(preferred), low, np.nextafter(preferred, -np.inf))
            high = np.where(np.isnan(preferred), high, preferred)
        return self.feature.choose_representatives(low, high)

    def expand_values(self, values: pa.Array, null_mask: NDArray[np.bool] | None = None) -> pa.Array:
        """Expand one value per distinct bound to one per row, with null for the rows in `null_mask`."""
        return values.take(cast("pa.Int64Array", from_numpy(self.bound_indices, null_mask)))

    def has_single_value(self) -> NDArray[np.bool]:
        """Return whether each distinct bound allows exactly one value."""
        if self.allowed_categories is None:
            return self.feature.has_single_value(self.low, self.high)
        return self.allowed_categories.sum(axis=1) == 1

    def is_pinned(self) -> NDArray[np.bool]:
        """Return, for each row, whether the bounds allow exactly one value or only a missing value."""
        return self.tested & (self.has_single_value()[self.bound_indices] | self.must_be_missing)

    def decode_endpoints(self) -> tuple[ObjectArray, ObjectArray]:
        """Return the lower and the upper end of each distinct bound, with None where there is none."""
        if self.feature.is_categorical or self.has_category_sets:
            return np.full(len(self.low), None), np.full(len(self.low), None)
        ends = to_object_array(self.feature, self.feature.decode_thresholds(np.append(self.low, self.high)))
        return ends[: len(self.low)], ends[len(self.low) :]

    def decode_categories(self) -> ObjectArray:
        """Return each distinct bound's tuple of categories, or None if there are no categories or no tested value."""
        feature, masks = self.feature, self.allowed_categories
        category_sets = np.full(len(self.low), None)
        if masks is None and not feature.is_categorical:
            return category_sets
        indices = np.arange(len(feature.categories or ()) if masks is None else masks.shape[1])
        categories = to_object_array(feature, feature.decode_categories(indices)) if feature.is_categorical else indices
        selections = list(map(slice, *self.get_category_ranges(), strict=True)) if masks is None else masks
        for bound in np.flatnonzero(~np.isnan(self.high)):
            category_sets[bound] = tuple(categories[selections[bound]].tolist())
        return category_sets


def compute_decode_rows(model: Model) -> int:
    """Return the number of rows to decode at a time."""
    return chunks.compute_chunk_rows(max(model.forest.column_count, model.trees))


def split_codes(model: Model, codes: Codes) -> list[Codes]:
    """Split `codes` into at least one chunk of at most `compute_decode_rows` rows."""
    return [codes[row_range] for row_range in split_range(len(codes), compute_decode_rows(model))] or [codes]


def iter_feature_bounds(model: Model, codes: Codes, threads: int | None) -> Iterator[FeatureBounds]:
    bounds = compute_code_bounds(model, codes, threads)
    return (FeatureBounds(feature, bounds, index) for index, feature in enumerate(model.schema.features))


def compute_code_bounds(model: Model, codes: Codes, threads: int | None) -> Bounds:
    if model.layers:
        raise InputError(
            "The codes of a deep forest cannot be decoded: its last layer does not split on the table's columns."
        )
    return compute_bounds(model.forest, codes, threads)


def to_object_array(feature: Feature, values: pa.Array) -> ObjectArray:
    """Convert values of `feature` to Python objects, with None for null."""
    if values.type == pa.float64():
        return np.array(values.to_pylist(), object)
    objects = feature.to_pandas(values).to_numpy(object, copy=True)
    objects[get_null_mask(values)] = None
    return objects
