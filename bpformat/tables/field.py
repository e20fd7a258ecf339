"""The name and type of a column that is stored exactly: labels, ids, kept columns and categories."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import pyarrow as pa

from bpformat.errors import CorruptFileError, InputError, check_integrity, parse_as
from bpformat.tables.arrays import (
    ArrowArray,
    decode_array,
    decode_dictionary,
    from_numpy,
    from_strings,
    get_null_mask,
    get_storage_dtype,
    get_values,
    is_number,
    is_text,
    to_arrow,
)
from bpformat.tables.frames import unwrap_series
from bpformat.tables.source_types import are_identical, get_value_type, parse_source_type, restore_values
from bpformat.tables.time_zones import is_time_zone, normalize_zone_name
from bpformat.typing import ColumnLike, ColumnName, ValueArray

if TYPE_CHECKING:
    import pandas as pd

type RecordValue = str | int | float
"""A column value as a stored record represents it. Temporal values are integer ticks."""

TIME_UNITS = ("s", "ms", "us", "ns")
"""The units of timestamps and durations, from coarsest to finest."""

_UNITLESS_TYPES: dict[str, pa.DataType] = {
    **{f"{sign}int{bits}": pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": pa.bool_(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "text": pa.large_string(),
    "date": pa.date32(),
    "time": pa.time64("us"),
}
_TYPE_NAMES = {type: name for name, type in _UNITLESS_TYPES.items()}
_DTYPE_KINDS = ("", "nullable", "arrow", "object", "category", "ordered")
_NULLABLE_TYPES = ("text", "float32", "float64")  # Their default pandas dtypes represent missing values.
MAX_DECLARED_CATEGORIES = 1 << 16  # Bounds the record's size. Undeclared values still round-trip.
_MAX_ORDINAL_SCALE_LENGTH = 32
_MIN_PYTHON_DAY, _MAX_PYTHON_DAY = -719_162, 2_932_896  # The years 1 to 9999, in days since 1970.
_MICROSECONDS_PER_DAY = 86_400_000_000
_POLARS_ENUM_KEY = "_PL_ENUM_VALUES2"  # Its value lists the categories, so it is derived from the current ones.


@dataclass(frozen=True)
class Field:
    """A column's name and type, with the information needed to restore its original dtype."""

    name: ColumnName
    type: str
    """bool, int8 to uint64, float32, float64, text, date, time, timestamp or duration."""
    unit: str = ""
    """The unit of a timestamp or duration: s, ms, us or ns."""
    zone: str = ""
    """The time zone of a timestamp."""
    dtype_kind: str = ""
    """The kind of pandas dtype, unless it is the default: nullable, arrow, object, category or ordered."""
    categories: tuple[RecordValue, ...] = ()
    """The declared values of a categorical, in order."""
    source_type: str = ""
    """The Arrow type that a lossless column had in its source. Such a column also distinguishes NaN from null."""
    metadata: tuple[tuple[str, str], ...] = ()
    """The Arrow field metadata of a lossless column."""

    @classmethod
    def from_column(cls, name: ColumnName, column: ColumnLike) -> "Field":
        array = to_arrow(column)
        if not isinstance(array, pa.DictionaryArray):
            field = cls.from_arrow_type(name, array.type)
            return replace(field, dtype_kind=_get_dtype_kind(getattr(column, "dtype", None), field))
        field, is_ordered = cls.from_arrow_type(name, array.type.value_type), array.type.ordered
        categories = []
        if is_ordered or len(array.dictionary) <= MAX_DECLARED_CATEGORIES:
            categories = to_record_values(field.cast_column(array.dictionary).drop_null().unique())
        return replace(field, dtype_kind="ordered" if is_ordered else "category", categories=tuple(categories))

    @classmethod
    def from_arrow_type(cls, name: ColumnName, type: pa.DataType) -> "Field":
        if type in _TYPE_NAMES:
            return cls(name, _TYPE_NAMES[type])
        if pa.types.is_timestamp(type):
            return cls(name, "timestamp", type.unit, normalize_zone_name(type.tz) if type.tz else "")
        if pa.types.is_duration(type):
            return cls(name, "duration", type.unit)
        if pa.types.is_decimal(type):
            return cls(name, "float64" if type.scale else "int64")
        is_binary = "binary" in str(type) and not pa.types.is_nested(type)
        if is_text(type) or is_binary or pa.types.is_null(type):
            return cls(name, "text")
        if pa.types.is_float16(type):
            return cls(name, "float32")
        if pa.types.is_date(type):
            return cls(name, "date")
        if pa.types.is_time(type):
            return cls(name, "time")
        raise InputError(f"Column {name!r} has the type {type}, which cannot be stored; flatten it or drop it.")

    @cached_property
    def arrow_type(self) -> pa.DataType:
        unit = cast(Literal["s", "ms", "us", "ns"], self.unit)
        if self.type == "timestamp":
            return pa.timestamp(unit, self.zone) if self.zone else pa.timestamp(unit)
        return pa.duration(unit) if self.type == "duration" else _UNITLESS_TYPES[self.type]

    @cached_property
    def source_arrow_type(self) -> pa.DataType:
        """The result type of `to_source`."""
        source_type = parse_source_type(self.source_type) if self.source_type else self.arrow_type
        if not self.is_categorical:
            return get_value_type(source_type)
        index_type = source_type.index_type if isinstance(source_type, pa.DictionaryType) else pa.int32()
        if not 0 < len(self.categories) <= np.iinfo(get_storage_dtype(index_type).name).max + 1:
            index_type = pa.int32()
        return pa.dictionary(index_type, get_value_type(source_type), self.dtype_kind == "ordered")  # type: ignore[call-overload]

    def with_arrow_metadata(self, metadata: Mapping[bytes, bytes]) -> "Field":
        try:
            texts = {key.decode(): value.decode() for key, value in metadata.items()}
        except UnicodeDecodeError:
            raise InputError(f"Column {self.name!r} has Arrow field metadata that is not UTF-8; remove it.") from None
        return replace(self, metadata=tuple((key, "" if key == _POLARS_ENUM_KEY else texts[key]) for key in texts))

    def to_arrow_field(self, name: str) -> pa.Field:
        """Return the Arrow field of the result of `to_source`."""
        metadata = dict(self.metadata if self.source_type else ())
        if metadata.pop(_POLARS_ENUM_KEY, None) is not None and self.dtype_kind == "ordered" and self.type == "text":
            metadata[_POLARS_ENUM_KEY] = "".join(f"{len(str(value).encode())};{value}" for value in self.categories)
        return pa.field(name, self.source_arrow_type, metadata=metadata or None)

    @property
    def is_categorical(self) -> bool:
        return self.dtype_kind in ("category", "ordered")

    @property
    def is_number(self) -> bool:
        return is_number(self.arrow_type)

    @property
    def is_time(self) -> bool:
        return pa.types.is_temporal(self.arrow_type)

    def drop_unused_categories(self, chunks: Iterable[pa.Array]) -> "Field":
        """Drop the declared categories that occur in none of the column's `chunks`.

        A filtered DataFrame still declares the categories of the rows that were removed. A short ordinal scale is kept
        complete, because values that are appended later need their rank in it.
        """
        if self.dtype_kind == "ordered" and len(self.categories) <= _MAX_ORDINAL_SCALE_LENGTH:
            return self
        return replace(self, categories=filter_used_values(self.categories, chunks))

    def to_record(self) -> list[object]:
        record: list[object] = [
            self.name,
            self.type,
            self.unit,
            self.zone,
            self.dtype_kind,
            list(self.categories),
            self.source_type,
            dict(self.metadata if self.source_type else ()),
        ]
        while not record[-1]:
            record.pop()
        return record

    @classmethod
    def from_record(cls, record: Any) -> "Field":
        check_integrity(isinstance(record, list | tuple) and 2 <= len(record) <= 8, "a field is malformed")
        omitted_defaults: tuple[object, ...] = ("", "", "", (), "", {})[len(record) - 2 :]
        items: list[Any] = [*record, *omitted_defaults]
        name, type_name, unit, zone, dtype_kind, categories, source_type, metadata = items
        check_integrity(type(name) in (str, int), "a field has no name")
        check_integrity(
            all(type(value) is str for value in (type_name, unit, zone, dtype_kind, source_type))
            and type(metadata) is dict
            and all(type(text) is str for pair in metadata.items() for text in pair),
            f"field {name!r} is malformed",
        )
        if type_name in ("timestamp", "duration"):
            is_known_type = unit in TIME_UNITS
        else:
            is_known_type = type_name in _UNITLESS_TYPES and not unit
        check_integrity(is_known_type and dtype_kind in _DTYPE_KINDS, f"field {name!r} has an unknown type")
        check_integrity(
            not zone or (type_name == "timestamp" and is_time_zone(zone)), f"field {name!r} has an unknown time zone"
        )
        field = cls(name, type_name, unit, zone, dtype_kind, source_type=source_type, metadata=tuple(metadata.items()))
        if source_type:
            with parse_as(f"source type of field {name!r}"):
                value_type = get_value_type(field.source_arrow_type)
                is_long_decimal = type_name == "text" and pa.types.is_decimal(value_type)
                is_stored_type = is_long_decimal or cls.from_arrow_type(name, value_type).arrow_type == field.arrow_type
            check_integrity(is_stored_type, f"field {name!r} has a source type that does not match its type")
        return replace(field, categories=field.validate_values(categories))

    def validate_values(self, values: Any) -> tuple[RecordValue, ...]:
        """Return a stored list as a tuple, or raise `CorruptFileError` unless it has distinct values of this type."""
        reason = f"the categories of {self.name!r} are malformed"
        check_integrity(isinstance(values, list | tuple), reason)
        if values:
            dtype = np.dtype(str) if self.type == "text" else get_storage_dtype(self.arrow_type)
            expected_type = {"U": str, "b": bool, "f": float}.get(dtype.kind, int)
            check_integrity(all(type(value) is expected_type and value == value for value in values), reason)
            check_integrity(len(set(values)) == len(values), reason)
            if expected_type is int:
                limits = np.iinfo(dtype.name)
                check_integrity(limits.min <= min(values) <= max(values) <= limits.max, reason)
            check_integrity(self.type != "time" or 0 <= min(values) <= max(values) < _MICROSECONDS_PER_DAY, reason)
        return tuple(values)

    def from_record_values(self, values: Sequence[Any]) -> ArrowArray:
        """Invert `to_record_values`."""
        if self.type == "text":
            return from_strings(values)
        return from_numpy(np.array(values, get_storage_dtype(self.arrow_type)), type=self.arrow_type)

    @cached_property
    def category_array(self) -> ArrowArray:
        return self.from_record_values(self.categories)

    def make_nulls(self, length: int) -> ArrowArray:
        return pa.nulls(length, self.arrow_type)  # type: ignore[call-overload]

    def concatenate(self, chunks: Sequence[pa.Array]) -> ArrowArray:
        """Join any number of arrays of this type."""
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [self.make_nulls(0)])

    def cast_column(self, column: ColumnLike) -> ArrowArray:
        """Cast a column to this type without loss. Missing values become null, except a lossless column's NaN."""
        if not self.source_type:
            return self._cast_array(decode_array(to_arrow(column)))
        array = decode_dictionary(to_arrow(column))
        stored = self._cast_array(array if self.type.startswith("float") else decode_array(array))
        value_type = get_value_type(self.source_arrow_type)
        if value_type in (self.arrow_type, pa.string()):
            return stored
        try:
            restored = restore_values(stored, value_type)
            # Different decimals can give the same float, so compare in the source type where possible.
            is_exact = (
                are_identical(restored, array)
                if array.type == value_type
                else are_identical(self._cast_array(restored), stored)
            )
        except pa.ArrowException:
            is_exact = False
        if not is_exact:
            raise InputError(
                f"Column {self.name!r} has a value that cannot be stored exactly as {value_type}; convert it."
            )
        return stored

    def to_source(self, array: pa.Array) -> ArrowArray:
        """Convert stored values to `source_arrow_type`."""
        source_type = self.source_arrow_type
        try:
            if not isinstance(source_type, pa.DictionaryType):
                return restore_values(array, source_type)
            indices, categories = self._encode_categories(array)
            dictionary = restore_values(categories, source_type.value_type)
            return pa.DictionaryArray.from_arrays(
                indices.cast(source_type.index_type),  # type: ignore[arg-type]
                dictionary,
                ordered=source_type.ordered,
            )
        except pa.ArrowInvalid as error:
            raise CorruptFileError(f"column {self.name!r} does not match its source type ({error})") from None

    def _encode_categories(self, array: pa.Array) -> tuple[ArrowArray, ArrowArray]:
        """Return each value's index in the categories, and these: the declared ones followed by any others."""
        import pyarrow.compute as pc

        if (indices := pc.index_in(array, self.category_array)).null_count == array.null_count:
            return indices, self.category_array
        categories = pa.concat_arrays([self.category_array, decode_array(array).drop_null().unique()]).unique()
        return pc.index_in(array, categories), categories

    def _cast_array(self, array: pa.Array) -> ArrowArray:
        if array.type == self.arrow_type:
            return array
        if array.null_count == len(array):
            return self.make_nulls(len(array))
        if is_text(array.type) and self.type != "text":
            from bpformat.tables.parsing.cell_parser import CellParser

            return self._cast_array(CellParser(self.name).parse_as(array, self.arrow_type))
        if self.is_time or pa.types.is_temporal(array.type):
            self.check_temporal_type(array.type)
        try:
            if pa.types.is_decimal(array.type):
                text = array.cast(pa.large_string())
                return text.cast(self.arrow_type) if self.type == "float64" else self._cast_array(text)
            converted = array.cast(self.arrow_type)
            # Arrow does not report a lossy cast to these types.
            if self.type in ("bool", "date") and not converted.cast(array.type).equals(array):
                raise pa.ArrowInvalid("the cast would change a value")
        except pa.ArrowException as error:
            raise InputError(
                f"Column {self.name!r} must contain {self.type} values, got {array.type}: {error}."
            ) from None
        return converted

    def check_temporal_type(self, actual_type: pa.DataType) -> None:
        """Reject a type that Arrow would cast by treating ticks as numbers, or local time as UTC."""
        expected, actual = _describe_temporal_type(self.arrow_type), _describe_temporal_type(actual_type)
        if self.type != "text" and actual != expected:
            raise InputError(f"Column {self.name!r} must contain {expected}, got {actual}; convert it.")

    def to_numpy(self, array: pa.Array) -> ValueArray:
        """Convert to a NumPy array (of objects for text), or to a pandas extension array if NumPy lacks the type."""
        array = to_arrow(array)
        if self.type in ("text", "time"):
            return np.array(array.to_pylist(), object)
        if self.zone or (array.null_count and get_storage_dtype(array.type).kind != "f" and not self.is_time):
            return Field(self.name, self.type, self.unit, self.zone).to_pandas(array).array
        data = get_values(array)
        if self.is_time:
            numpy_type = "timedelta64" if self.type == "duration" else "datetime64"
            data = data.astype(f"{numpy_type}[{self.unit or 'D'}]")
        if array.null_count:
            return np.where(get_null_mask(array), np.array("NaT" if self.is_time else "nan", data.dtype), data)
        return data

    def to_pandas(self, array: pa.Array) -> "pd.Series":
        """Convert to a Series with the column's original dtype."""
        import pandas as pd

        values = self.to_pandas_array(array)
        return pd.Series(values, dtype=values.dtype, name=self.name, copy=True)

    def to_pandas_array(self, array: pa.Array) -> ValueArray:
        """Return the values of `to_pandas`. They may be a view of `array`, and so of a read-only memory map."""
        import pandas as pd

        array = to_arrow(array)
        if self.type == "date" and not (
            _is_in_python_date_range(array) and _is_in_python_date_range(self.category_array)
        ):
            return Field(self.name, "timestamp", "s").to_pandas_array(array.cast(pa.timestamp("s")))
        if self.is_categorical:
            indices, categories = self._encode_categories(array)
            dtype = self._declared_dtype if categories is self.category_array else self._create_dtype(categories)
            codes = np.where(get_null_mask(indices), -1, get_values(indices))
            return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)
        if self.dtype_kind == "arrow":
            array = (
                self.to_source(array) if self.source_type else array.cast("string") if self.type == "text" else array
            )
            return pd.arrays.ArrowExtensionArray(array)
        if self.source_type and (source := self.to_source(array)).type != array.type and not is_text(source.type):
            return unwrap_series(source.to_pandas())
        if self.dtype_kind == "object":
            return np.fromiter(self.to_source(array).to_pylist(), object, len(array))
        if self.is_time:
            return unwrap_series(array.to_pandas())
        if self.dtype_kind or (array.null_count and self.type not in _NULLABLE_TYPES):
            dtype_name = {"text": "string", "bool": "boolean"}.get(self.type) or self.type.title().replace("Ui", "UI")
            return _get_extension_dtype(dtype_name).__from_arrow__(array)
        return _get_extension_dtype("str").__from_arrow__(array) if self.type == "text" else self.to_numpy(array)

    def has_fixed_dtype(self, array: pa.Array) -> bool:
        """Return whether `to_pandas_array` is known to give the same dtype for any selection of `array`'s values."""
        if self.type == "date":
            return False
        if self.is_categorical:
            return self._encode_categories(array)[1] is self.category_array
        return not array.null_count or self.type in _NULLABLE_TYPES

    @cached_property
    def _declared_dtype(self) -> "pd.CategoricalDtype":
        return self._create_dtype(self.category_array)

    def _create_dtype(self, categories: pa.Array) -> "pd.CategoricalDtype":
        import pandas as pd

        return pd.CategoricalDtype(pd.Index(categories.to_pandas()), ordered=self.dtype_kind == "ordered")


@cache
def _get_extension_dtype(name: str) -> Any:
    import pandas as pd

    return pd.api.types.pandas_dtype(name)


def to_record_values(array: pa.Array) -> list[Any]:
    """Convert an array without nulls to a list of `RecordValue`."""
    return array.to_pylist() if is_text(array.type) else get_values(array).tolist()


def filter_used_values[Value](values: tuple[Value, ...], chunks: Iterable[pa.Array]) -> tuple[Value, ...]:
    """Return the `values` that occur in a column's `chunks`, which are consumed only until all have been seen."""
    unused, remaining_chunks = set(values), iter(chunks)
    while unused and (chunk := next(remaining_chunks, None)) is not None:
        unused.difference_update(to_record_values(decode_array(chunk.unique()).drop_null()))
    return tuple(value for value in values if value not in unused)


def _is_in_python_date_range(dates: pa.Array) -> bool:
    days = get_values(dates)
    return bool(((days >= _MIN_PYTHON_DAY) & (days <= _MAX_PYTHON_DAY) | get_null_mask(dates)).all())


def _get_dtype_kind(dtype: object, field: Field) -> str:
    if isinstance(dtype, np.dtype):
        return "object" if dtype.kind == "O" and field.type in ("text", "bool") else ""
    if hasattr(dtype, "pyarrow_dtype"):
        return "arrow"
    return "nullable" if str(getattr(dtype, "na_value", "")) == "<NA>" else ""


def _describe_temporal_type(type: pa.DataType) -> str:
    if pa.types.is_timestamp(type) or pa.types.is_date(type):
        return "timestamps with a time zone" if getattr(type, "tz", None) else "dates or timestamps without a time zone"
    if pa.types.is_duration(type):
        return "durations"
    return "times of day" if pa.types.is_time(type) else f"{type} values"
