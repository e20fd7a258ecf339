"""The encoding of one feature's values as numbers, and the decoding of numbers and intervals to values."""

import datetime
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from bpformat._utils.optional import is_instance_of
from bpformat.errors import check_integrity
from bpformat.tables.arrays import ArrowArray, decode_array, from_numpy, get_null_mask, get_values, is_number, is_text
from bpformat.tables.field import Field, RecordValue, to_record_values
from bpformat.tables.parsing.options import BLANK_MARKERS, MISSING_MARKERS
from bpformat.tables.ticks import (
    MAX_TICK,
    MIN_TICK,
    compute_midpoints,
    from_ticks,
    get_ticks_per_day,
    round_times,
    to_ticks,
)
from bpformat.typing import ColumnName, Record, ValueArray

if TYPE_CHECKING:
    import pandas as pd

type _Number = int | float | np.integer | np.floating | np.bool_

_NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType")
_NUMBER_LITERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:\d\d)?)?", re.ASCII)
NUMBER_TYPES = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
"""The scalar types that a numeric feature encodes as themselves."""


@dataclass(frozen=True, eq=False)
class Feature:
    """One column of the feature matrix.

    A number is encoded as itself, a boolean as 0 or 1, a category as its index, and a temporal value or large integer
    as the number of bin edges below it.
    """

    field: Field
    categories: tuple[RecordValue, ...] | None = None
    bin_edges: np.ndarray | None = None
    """Strictly increasing int64 ticks."""
    is_integer: bool = False
    """Whether the training sample contained only integers."""
    text_format: str = ""
    """The column's format in the training file, if a query's cells could be ambiguous without it."""

    @property
    def name(self) -> ColumnName:
        return self.field.name

    @property
    def is_categorical(self) -> bool:
        return self.categories is not None

    @property
    def is_ordered(self) -> bool:
        return self.field.dtype_kind == "ordered"

    @property
    def is_numeric(self) -> bool:
        """Whether values are encoded as themselves."""
        return self.categories is None and self.bin_edges is None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and (self.name, self.to_record()) == (other.name, other.to_record())

    def to_record(self) -> Record:
        """Serialize everything except the name, so that equivalent features can share a record."""
        record = {
            "type": self.field.to_record()[1:],
            "categories": None if self.categories is None else list(self.categories),
            "knots": None if self.bin_edges is None else self.bin_edges.tolist(),
            "whole": self.is_integer or None,
            "style": self.text_format or None,
        }
        return {key: value for key, value in record.items() if value is not None}

    @classmethod
    def from_record(cls, record: Any) -> "Feature":
        check_integrity(
            isinstance(record, dict) and isinstance(record.get("type"), list | tuple), "a feature is malformed"
        )
        field = Field.from_record(["", *record["type"]])
        categories, bin_edges = record.get("categories"), record.get("knots")
        is_integer, text_format = record.get("whole", False), record.get("style", "")
        check_integrity(type(is_integer) is bool and type(text_format) is str, "a feature is malformed")
        if categories is not None:
            check_integrity(bin_edges is None, "a feature has both categories and bin edges")
            categories = field.validate_values(categories)
        elif bin_edges is not None:
            check_integrity(
                field.is_time or field.type in ("int64", "uint64"), f"a feature of type {field.type} has bin edges"
            )
            bin_edges = np.array(Field("knots", "int64").validate_values(bin_edges), np.int64)
            check_integrity((bin_edges[1:] > bin_edges[:-1]).all(), "a feature's bin edges are out of order")
        else:
            check_integrity(
                field.is_number or field.type == "bool",
                f"a feature of type {field.type} has neither categories nor bin edges",
            )
        return cls(field, categories, bin_edges, is_integer, text_format)

    def rename(self, name: ColumnName) -> "Feature":
        field = replace(self.field, name=name)
        return Feature(field, self.categories, self.bin_edges, self.is_integer, self.text_format)

    def encode_array(self, array: pa.Array, unseen_counts: Counter[object]) -> np.ndarray:
        """Encode typed values as numbers of any dtype. Unknown categories are added to `unseen_counts`."""
        if array.null_count == len(array):
            return np.full(len(array), np.nan, np.float32)
        if self.categories is not None:
            return self._encode_categories(array, unseen_counts)
        if pa.types.is_dictionary(array.type) or self.bin_edges is not None:
            array = decode_array(array)
        if not (is_number(array.type) or pa.types.is_boolean(array.type) or self.field.is_time):
            array = Field(self.name, "float64").cast_column(array)
        if self.bin_edges is None:
            encoded = get_values(array)
        else:
            encoded = np.searchsorted(self.bin_edges, to_ticks(self.field, array))
        return np.where(get_null_mask(array), np.float32("nan"), encoded) if array.null_count else encoded

    def encode_stored_array(self, array: pa.Array) -> np.ndarray | None:
        """Encode stored values by the strict rules of `spec/archive.md`, or return None if they do not apply."""
        if self.is_numeric and (is_number(array.type) or pa.types.is_boolean(array.type)):
            return self.encode_array(array, Counter())
        if array.type != self.field.arrow_type:
            return None
        if self.categories is not None:
            import pyarrow.compute as pc

            indices = pc.index_in(array, self._decoded_field.category_array)
            return np.where(get_null_mask(indices), np.nan, get_values(indices))
        return self.encode_array(array, Counter())

    def encode_value(self, value: Any, unseen_counts: Mapping[int, Counter[object]], index: int) -> float | None:
        """Encode one value without Arrow. Return None if the value needs the complete rules of `encode_array`.

        An unknown category is added to `unseen_counts[index]`.
        """
        if type(value).__name__ in _NULL_TYPE_NAMES or (isinstance(value, float | np.floating) and value != value):
            return math.nan
        if self.categories is not None:
            if self.field.type == "text" and isinstance(value, str):
                return self._encode_category(str.__str__(value), 1, unseen_counts[index])
            if type(value) in NUMBER_TYPES and self.field.is_number and type(value) not in (bool, np.bool_):
                return self._encode_category(np.asarray(value).item(), 1, unseen_counts[index])
            return None
        if self.bin_edges is not None:
            ticks = self._convert_to_ticks(value)
            if ticks is None or not MIN_TICK <= ticks <= MAX_TICK:
                return None
            return float(self.bin_edges.searchsorted(ticks))
        if isinstance(value, str) and self.text_format != "," and self.field.is_number:
            return float(value) if _NUMBER_LITERAL.fullmatch(value) else None
        return float(value) if type(value) in NUMBER_TYPES else None

    @property
    def direct_encodings(self) -> Mapping[object, int] | None:
        """Some values that `encode_value` need not be called for, with their encodings. None stands for all numbers."""
        if self.is_numeric:
            return None
        return {} if self.field.is_time else self._category_indices

    def has_category(self, value: str) -> bool:
        return value in self._category_indices or _normalize_category(value) in self._normalized_category_indices

    @cached_property
    def has_numeric_categories(self) -> bool:
        return any(isinstance(key, float) for key in self._normalized_category_indices)

    def decode_thresholds(self, thresholds: ArrayLike) -> ArrowArray:
        """Return for each threshold the `v` for which `encoded <= threshold` means `value <= v`, or null if none."""
        thresholds = np.asarray(thresholds, np.float64)
        if self.is_numeric:
            return from_numpy(thresholds, ~np.isfinite(thresholds))
        if self.bin_edges is None:
            return self.decode_categories(np.floor(thresholds))
        is_in_range = (thresholds >= 0) & (thresholds < len(self.bin_edges))
        edge_indices = np.where(is_in_range, thresholds, -1).astype(np.int64)
        return from_ticks(self.field, np.append(self.bin_edges, 0)[edge_indices], ~is_in_range)

    def decode_categories(self, indices: ArrayLike) -> ArrowArray:
        """Return the categories at `indices`, with null for an index that is NaN or out of range."""
        indices, categories = np.asarray(indices, np.float64), self.categories or ()
        is_in_range = (indices >= 0) & (indices < len(categories))
        nullable_indices = from_numpy(np.where(is_in_range, indices, 0).astype(np.int64), ~is_in_range)
        return self._decoded_field.category_array.take(nullable_indices)

    def choose_representatives(self, low: ArrayLike, high: ArrayLike) -> ArrowArray:
        """Return for each interval `(low, high]` a value whose encoding lies in it, or null if a bound is NaN.

        The result has the field's type, or float64 if some interval contains no value of that type.
        """
        low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        null_mask = np.isnan(low) | np.isnan(high)
        low, high = np.where(null_mask, -np.inf, low), np.where(null_mask, np.inf, high)
        first, last = self._compute_integer_bounds(low, high)
        if self.categories is not None:
            return self.decode_categories(np.where(null_mask | (first > last), np.nan, (first + last) // 2))
        if self.bin_edges is not None:
            start, end = self._compute_tick_bounds(first, last)
            ticks = np.where(start == MIN_TICK, end, np.where(end == MAX_TICK, start, compute_midpoints(start, end)))
            ticks = np.where((start == MIN_TICK) & (end == MAX_TICK), 0, ticks)
            return from_ticks(self.field, round_times(self.field, ticks, start, end), null_mask | (first > last))
        values = _choose_short_decimals(low, high)
        if self._is_integer_valued:
            start = np.where(np.isinf(low), np.where(np.isinf(high), 0, last), first)
            midpoints = np.floor(start / 2 + np.where(np.isinf(high), start, last) / 2)
            values = np.where((first <= last) & (low < midpoints), midpoints, values)
        with np.errstate(all="ignore"):
            cast_values = values.astype(self.field.type)
        is_cast_in_bounds = (((low < cast_values) & (cast_values <= high)) | null_mask).all()
        return from_numpy(cast_values if is_cast_in_bounds else values, null_mask)

    def has_single_value(self, low: ArrayLike, high: ArrayLike) -> np.ndarray:
        """Return whether each interval `(low, high]` contains exactly one possible value of the feature."""
        first, last = self._compute_integer_bounds(np.asarray(low, np.float64), np.asarray(high, np.float64))
        if self.bin_edges is not None:
            start, end = self._compute_tick_bounds(np.nan_to_num(first), np.nan_to_num(last))
            return (start == end) & (first == last)
        return (first == last) & (self._is_integer_valued or self.is_categorical)

    def to_pandas(self, values: pa.Array) -> "pd.Series":
        """Convert the result of `choose_representatives`, `decode_thresholds` or `decode_categories` to a Series."""
        return self._choose_field(values).to_pandas(values)

    def to_pandas_array(self, values: pa.Array) -> ValueArray:
        """Return the values of `to_pandas`."""
        return self._choose_field(values).to_pandas_array(values)

    def _choose_field(self, values: pa.Array) -> Field:
        has_field_type = values.type == self.field.arrow_type
        return self._decoded_field if has_field_type else Field.from_arrow_type(self.name, values.type)

    @cached_property
    def _decoded_field(self) -> Field:
        return replace(self.field, categories=self.categories) if self.categories else self.field

    @property
    def _is_integer_valued(self) -> bool:
        return self.is_integer or self.field.type == "bool"

    def _compute_integer_bounds(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last integer in each interval `(low, high]` that is a possible encoding."""
        minimum, maximum = 0.0, math.inf
        if self.categories is not None:
            maximum = len(self.categories) - 1
        elif self.bin_edges is not None:
            maximum = len(self.bin_edges)
        elif self.field.type == "bool":
            maximum = 1
        elif not self.field.type.startswith("uint"):
            minimum = -math.inf
        return np.maximum(np.floor(low) + 1, minimum), np.minimum(np.floor(high), maximum)

    def _compute_tick_bounds(self, first_bins: np.ndarray, last_bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first tick of each of `first_bins` and the last tick of each of `last_bins`."""
        assert self.bin_edges is not None
        bin_starts, bin_ends = np.append(MIN_TICK, self.bin_edges + 1), np.append(self.bin_edges, MAX_TICK)
        first_bins, last_bins = (bins.clip(0, len(self.bin_edges)).astype(np.int64) for bins in (first_bins, last_bins))
        return bin_starts[first_bins], bin_ends[last_bins]

    def _convert_to_ticks(self, value: Any) -> int | None:
        """Convert a Python value to ticks, or return None if it needs `to_ticks`."""
        if not self.field.is_time:
            return value - (2**63 if self.field.type == "uint64" else 0) if type(value) is int else None
        if isinstance(value, str) and _ISO_TIMESTAMP.fullmatch(value):
            try:
                value = datetime.datetime.fromisoformat(value)
            except ValueError:
                return None
        if is_instance_of(value, "pandas", "Timestamp") and not value.nanosecond and 1 <= value.year <= 9999:
            value = value.to_pydatetime()
        if type(value) is datetime.date:
            value = datetime.datetime.combine(value, datetime.time())
        if type(value) is not datetime.datetime or self.field.type not in ("date", "timestamp"):
            return None
        if bool(value.tzinfo) != bool(self.field.zone):
            return None
        epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC if value.tzinfo else None)
        microseconds = (value - epoch) // datetime.timedelta(microseconds=1)
        return microseconds * get_ticks_per_day(self.field.arrow_type) // 86_400_000_000

    def _encode_categories(self, array: pa.Array, unseen_counts: Counter[object]) -> np.ndarray:
        """Encode each distinct value once, and expand the results through the dictionary indices."""
        encoded = array if isinstance(array, pa.DictionaryArray) else decode_array(array).dictionary_encode()
        values, codes = decode_array(encoded.dictionary), get_values(encoded.indices)
        if encoded.null_count:
            codes = np.where(get_null_mask(encoded.indices), np.int64(len(values)), codes)
        if self.field.is_time or not (is_text(values.type) or is_number(values.type)):
            values = self.field.cast_column(values)
        elif pa.types.is_string_view(values.type):  # Arrow has no `take` kernel for it.
            values = values.cast(pa.large_string())
        counts = np.bincount(codes.astype(np.intp, copy=False), minlength=len(values) + 1)
        used_codes = np.flatnonzero((counts[:-1] > 0) & ~get_null_mask(values))
        used_values = to_record_values(values.take(from_numpy(used_codes)))
        lookup = np.full(len(counts), np.nan, np.float32 if len(self.categories or ()) < 1 << 24 else np.float64)
        lookup[used_codes] = [
            self._encode_category(value, count, unseen_counts)
            for value, count in zip(used_values, counts[used_codes].tolist(), strict=True)
        ]
        return lookup[codes]

    def _encode_category(self, value: str | _Number, count: int, unseen_counts: Counter[object]) -> float:
        index = self._category_indices.get(float(np.float32(value)) if self.field.type == "float32" else value)
        if index is None and (index := self._normalized_category_indices.get(_normalize_category(value))) is None:
            if not isinstance(value, str) or value.strip() not in BLANK_MARKERS + MISSING_MARKERS:
                unseen_counts[value] += count
            return math.nan
        return index

    @cached_property
    def _category_indices(self) -> dict[object, int]:
        return {value: index for index, value in enumerate(self.categories or ())}

    @cached_property
    def _normalized_category_indices(self) -> dict[object, int]:
        """The index of each category whose normalized form is unique."""
        keys = [_normalize_category(value) for value in self.categories or ()]
        counts = Counter(keys)
        return {key: index for index, key in enumerate(keys) if counts[key] == 1}


def _normalize_category(value: str | _Number) -> str | _Number:
    """Return a key under which ' a' equals 'a' and '1' equals 1.0, because files and DataFrames differ in such ways."""
    if not isinstance(value, str):
        return float(value) if abs(value) < 2**53 else value  # type: ignore[operator]
    text = " ".join(unicodedata.normalize("NFC", value).split())
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    return float(text) if len(text) < 16 and _NUMBER_LITERAL.fullmatch(text) else text


def _choose_short_decimals(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return a number with few digits in each interval `(low, high]`, near its midpoint or its only finite bound."""
    with np.errstate(all="ignore"):
        start = np.where(np.isinf(low), high - np.where(high == 0, 1, abs(high) / 50), low)
        end = np.where(np.isinf(high), low + np.where(low == 0, 1, abs(low) / 50), high)
        scale = 10 ** -np.floor(np.log10((end - start) / 2))
        values = np.round((start / 2 + end / 2) * scale) / scale
    fallback = np.where(high < np.inf, high, np.where(low == -np.inf, 0, np.nextafter(low, np.inf)))
    return np.where((low < values) & (values <= high), values, fallback)
