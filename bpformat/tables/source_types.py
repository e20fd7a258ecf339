"""The source types of lossless columns: Arrow types as stored text, and exact conversion from the storage types."""

import re
from datetime import date, time
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bpformat._utils.limits import MAX_UNPACKED_BYTES
from bpformat.tables.arrays import ArrowArray, get_null_mask, get_values, infer_array

if TYPE_CHECKING:
    import pandas as pd

_DECIMAL = re.compile(r"decimal(32|64|128|256)\((\d+), (-?\d+)\)")
_MAX_DECIMAL_DIGITS = {"32": 9, "64": 18, "128": 38, "256": 76}
_BOUNDED_NUMERAL = r"^[-+]?\d{0,160}(\.\d{0,160})?([eE][-+]?1?\d{1,2})?$"
_FIXED_SIZE_BINARY = re.compile(r"fixed_size_binary\[(\d{1,9})\]")
_TIMESTAMP = re.compile(r"timestamp\[(\w+), tz=(.+)\]")
_DICTIONARY = re.compile(r"dictionary<values=(.+), indices=(u?int\d+), ordered=([01])>")


def parse_source_type(text: str) -> pa.DataType:
    """Invert `str` of an Arrow type. Raise `ValueError` for a type that cannot be stored exactly."""
    if match := _DICTIONARY.fullmatch(text):
        if _DICTIONARY.fullmatch(match[1]):
            raise ValueError("dictionaries cannot be nested")
        return pa.dictionary(pa.type_for_alias(match[2]), parse_source_type(match[1]), match[3] == "1")  # type: ignore[call-overload]
    if match := _DECIMAL.fullmatch(text):
        if abs(int(match[3])) > (limit := _MAX_DECIMAL_DIGITS[match[1]]):  # A larger scale can crash Arrow's casts.
            raise ValueError(f"its type is {text}, whose scale is not from {-limit} to {limit}")
        return getattr(pa, f"decimal{match[1]}")(int(match[2]), int(match[3]))
    if match := _FIXED_SIZE_BINARY.fullmatch(text):
        return pa.binary(int(match[1]))
    if match := _TIMESTAMP.fullmatch(text):
        return pa.timestamp(match[1], match[2])  # type: ignore[type-var]
    try:
        return pa.type_for_alias(text)
    except ValueError:
        raise ValueError(f"its type is {text}") from None


def infer_pandas_source_type(series: "pd.Series") -> pa.DataType:
    """Return the Arrow type of a Series, or raise `ValueError` if converting to it would change a value."""
    import pandas as pd

    if series.dtype == object and (kind := pd.api.types.infer_dtype(series)).startswith("mixed"):
        raise ValueError(f"it contains Python objects of {kind} types")
    try:
        array = infer_array(series if series.dtype == object else series.iloc[:0])
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise ValueError(f"its dtype is {series.dtype}") from error
    if series.dtype == object and pa.types.is_temporal(array.type):
        require_same_values(series, array)
    return array.type


def require_same_values(column: Any, converted: pa.Array | pa.ChunkedArray) -> None:
    """Raise `ValueError` if converting a column of Python objects or long doubles changed one of them."""
    if not isinstance(column, list | tuple) and getattr(getattr(column, "dtype", None), "char", "") not in ("O", "g"):
        return
    for source, value in zip(column, converted.to_pylist(), strict=True):
        if isinstance(source, date | time) and isinstance(value, date | time):
            is_same = source.isoformat() == value.isoformat()  # Unlike `==`, this compares the UTC offsets.
        else:
            is_same = value is None or value != value or isinstance(value, list | dict) or value == source
        if not is_same:
            raise ValueError(f"{source!r:.60} would become {value!r:.60}")


def get_value_type(type: pa.DataType) -> pa.DataType:
    return type.value_type if isinstance(type, pa.DictionaryType) else type


def restore_values(array: pa.Array, value_type: pa.DataType) -> ArrowArray:
    """Convert stored values to their source type, which must not be a dictionary, or raise `ArrowInvalid`."""
    if array.type == value_type:
        return array
    if pa.types.is_null(value_type):
        if array.null_count < len(array):
            raise pa.ArrowInvalid("a column of type null has a value")
        return pa.nulls(len(array))
    if pa.types.is_fixed_size_binary(value_type) and value_type.byte_width * len(array) > MAX_UNPACKED_BYTES:
        raise pa.ArrowInvalid(f"{len(array)} values of type {value_type} exceed {MAX_UNPACKED_BYTES} bytes")
    if pa.types.is_decimal(value_type):  # The shortest text of a float64 is the decimal that it was parsed from.
        import pyarrow.compute as pc

        array = array.cast(pa.large_string())
        if pc.match_substring_regex(array, _BOUNDED_NUMERAL).false_count:  # Arrow crashes on a very large exponent.
            raise pa.ArrowInvalid(f"a value is not a numeral in the range of {value_type}")
    return array.cast(value_type)


def are_identical(first: pa.Array, second: pa.Array) -> bool:
    """Compare two arrays of one type. Unlike `equals`, this compares floats by their bits."""
    if not pa.types.is_floating(first.type):
        return first.equals(second)
    is_valid = ~get_null_mask(first)
    return first.is_valid().equals(second.is_valid()) and (
        get_values(first)[is_valid].tobytes() == get_values(second)[is_valid].tobytes()
    )
