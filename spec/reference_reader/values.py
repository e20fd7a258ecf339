"""schema.md: fields and value buffers."""

import itertools
import re
import struct
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from .errors import check_rule

type Value = bool | int | float | str | None
"""One cell. None is a missing value."""

# Each table maps a type name to its `struct` format character.
SIGNED_TYPES = {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
UNSIGNED_TYPES = {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}
NUMERIC_TYPES = SIGNED_TYPES | UNSIGNED_TYPES | {"float32": "f", "float64": "d"}
TEMPORAL_TYPES = {"date": "i", "time": "q", "timestamp": "q", "duration": "q"}
STRUCT_FORMATS = NUMERIC_TYPES | TEMPORAL_TYPES | {"bool": "B"}
DTYPE_KINDS = ("", "nullable", "arrow", "object", "category", "ordered")
# Maps a pattern of source types to the field types that can store them. A group is the field's unit.
SOURCE_TYPES = {
    **{name: [name] for name in ("bool", *SIGNED_TYPES, *UNSIGNED_TYPES)},
    "halffloat|float": ["float32"],
    "double": ["float64"],
    r"(?:large_)?(?:string|binary)|(?:string|binary)_view|fixed_size_binary\[\d+\]|null": ["text"],
    r"date32\[day\]|date64\[ms\]": ["date"],
    r"time32\[m?s\]|time64\[[un]s\]": ["time"],
    r"timestamp\[(\w+)(?:, tz=.+)?\]": ["timestamp"],
    r"duration\[(\w+)\]": ["duration"],
    r"decimal(?:32|64|128|256)\(\d+, 0\)": ["int64", "text"],
    r"decimal(?:32|64|128|256)\(\d+, -?[1-9]\d?\)": ["float64", "text"],
}
DICTIONARY_TYPE = re.compile(r"dictionary<values=(.+), indices=u?int(?:8|16|32|64), ordered=[01]>")


class Field(NamedTuple):
    name: str | int
    type: str
    unit: str = ""
    zone: str = ""
    dtype_kind: str = ""
    categories: Sequence[Value] = ()
    source_type: str = ""
    metadata: dict[str, str] | None = None


def read_field(record: list[Any]) -> Field:
    field = Field(*record)
    check_rule(field.type == "text" or field.type in STRUCT_FORMATS, f"unknown field type {field.type!r}")
    units = ("s", "ms", "us", "ns") if field.type in ("timestamp", "duration") else ("",)
    check_rule(field.unit in units, f"invalid unit {field.unit!r} for type {field.type}")
    check_rule(field.type == "timestamp" or not field.zone, "only a timestamp may have a zone")
    check_rule(field.dtype_kind in DTYPE_KINDS, f"unknown dtype kind {field.dtype_kind!r}")
    check_rule(is_unique(field.categories), "categories must be distinct")
    check_rule(field.source_type == "" or is_storage_type(field), f"{field.type} cannot store {field.source_type!r}")
    return field


def is_storage_type(field: Field) -> bool:
    """Return whether the field's type and unit are those that store its source type."""
    dictionary = DICTIONARY_TYPE.fullmatch(field.source_type)
    for pattern, type_names in SOURCE_TYPES.items():
        if match := re.fullmatch(pattern, dictionary[1] if dictionary else field.source_type):
            return field.type in type_names and field.unit == "".join(match.groups())
    return False


def is_missing(value: Value) -> bool:
    return value is None or value != value


def is_unique(values: Sequence[Hashable]) -> bool:
    return len(set(values)) == len(values)


def is_strictly_increasing(values: Iterable[float]) -> bool:
    return all(previous < value for previous, value in itertools.pairwise(values))


def unpack_array(data: bytes, type_name: str, expected_length: int | None = None) -> list[Any]:
    item_format = "<" + STRUCT_FORMATS[type_name]
    length, remainder = divmod(len(data), struct.calcsize(item_format))
    check_rule(not remainder, f"{len(data)} bytes are not an array of {type_name}")
    check_rule(expected_length in (None, length), f"an array has {length} items, expected {expected_length}")
    return [value for (value,) in struct.iter_unpack(item_format, data)]


def split_by_offsets[Items: Sequence[object]](items: Items, offsets: list[int]) -> list[Items]:
    is_valid = offsets[0] == 0 and offsets[-1] == len(items) and sorted(offsets) == offsets
    check_rule(is_valid, f"offsets must be non-decreasing from 0 to {len(items)}")
    return [items[start:end] for start, end in itertools.pairwise(offsets)]


def get_type_range(type_name: str) -> range:
    if type_name in ("bool", "time"):
        return range(2 if type_name == "bool" else 86_400 * 10**6)
    item_format = STRUCT_FORMATS[type_name]
    value_count = 256 ** struct.calcsize("<" + item_format)
    return range(value_count) if item_format.isupper() else range(-value_count // 2, value_count // 2)


def convert_value(value: Value, type_name: str, keeps_nan: bool = False) -> Value:
    """Validate a stored value and convert it to its Python type. NaN becomes None unless `keeps_nan` is set."""
    if is_missing(value):
        return value if keeps_nan else None
    if type_name != "text" and not type_name.startswith("float"):
        check_rule(value in get_type_range(type_name), f"{value} is out of range for {type_name}")
    return bool(value) if type_name == "bool" else value


def read_buffers(buffers: dict[str, bytes], type_name: str, value_count: int, keeps_nan: bool = False) -> list[Value]:
    if type_name == "text":
        offsets = unpack_array(buffers["offsets"], "int64", value_count + 1)
        values = [text.decode() for text in split_by_offsets(buffers["data"], offsets)]
    else:
        values = unpack_array(buffers["data"], type_name, value_count)
    missing_mask = unpack_array(buffers.get("missing", bytes(value_count)), "bool", value_count)
    return [
        None if convert_value(is_null, "bool") else convert_value(value, type_name, keeps_nan)
        for value, is_null in zip(values, missing_mask, strict=True)
    ]
