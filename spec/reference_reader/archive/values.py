"""values.md, sections 1 and 2: the exact values of a chunk."""

import itertools
import struct
from collections.abc import Sequence
from compression import zstd
from typing import Any

from ..errors import CorruptFileError, check_rule
from ..values import STRUCT_FORMATS, Value, convert_value, is_strictly_increasing, split_by_offsets, unpack_array
from .floats import decode_float
from .streams import Stream, wrap
from .values_header import ATTRIBUTE_COUNT, DICTIONARY, PLAIN, Column, parse_column
from .values_model import IndexReader, update_summaries


def decode_values(field_records: Sequence[Sequence[Any]], data: bytes, row_count: int) -> list[list[Value]]:
    """Return one list of values per field. A null is None, NaN is a float, and temporal values are integer ticks."""
    types, data = [record[1] for record in field_records], bytes(data)
    offset = 4 + int.from_bytes(data[:4], "little")
    records = read_records(data[4:offset], len(types))
    field_indices = [record[0] + number for number, record in enumerate(records)]
    check_rule(
        sorted(index for index in field_indices if index != -1) == list(range(len(types))), "each field must occur once"
    )
    sizes = [size for record in records for size in record[1:3]]
    payloads = split_by_offsets(data[offset:], [0, *itertools.accumulate(sizes)])
    columns: list[Column] = []
    summaries = [[0] * row_count for _ in range(3)]
    values: dict[int, list[Value]] = {}
    for number, (field_index, record) in enumerate(zip(field_indices, records, strict=True)):
        type_name = types[field_index] if field_index >= 0 else ""
        column = parse_column(record[3:], number, row_count, type_name == "text")
        stream, blob = Stream(payloads[2 * number]), decompress_frame(payloads[2 * number + 1])
        (exceptions,) = stream.read_runs([column.exception_count], [1])
        if column.storage == DICTIONARY and type_name != "text":
            column.entries.extend(*stream.read_runs([column.count], [1]))
            check_rule(is_strictly_increasing(column.entries), "entries must increase")
        read_indices(stream, column, columns, summaries)
        columns.append(column)
        if type_name == "text":
            values[field_index] = read_strings(stream, column, blob)
        elif type_name:
            values[field_index] = convert_indices(column, type_name, exceptions, blob)
        stream.check_end()
    return [values[index] for index in range(len(types))]


def read_records(data: bytes, field_count: int) -> list[list[int]]:
    """Return the attributes of each column."""
    stream = Stream(data)
    (count,) = stream.read_words(1)
    check_rule(field_count <= count <= 2 * field_count, f"{field_count} fields cannot have {count} columns")
    words = [word % 2**64 for word in stream.read_words(ATTRIBUTE_COUNT * count)]
    stream.check_end()
    attributes = [-(word + 1) // 2 if word % 2 else word // 2 for word in words]
    return [attributes[number::count] for number in range(count)]


def decompress_frame(frame: bytes) -> bytes:
    decompressor = zstd.ZstdDecompressor()
    try:
        blob = decompressor.decompress(frame, 2**31)
    except zstd.ZstdError as error:
        raise CorruptFileError(f"invalid Zstandard data in a chunk: {error}") from error
    check_rule(not frame or (decompressor.eof and not decompressor.unused_data), "a column must have one frame")
    return blob


def read_indices(stream: Stream, column: Column, earlier: list[Column], summaries: list[list[int]]) -> None:
    row_count = len(summaries[0])
    if column.key:
        key = earlier[-column.key]
        check_rule(key.size <= row_count, "a key column has more indices than rows")
        table = stream.read_symbols(key.size, max(column.size - 1, 0))
        column.indices.extend(table[index + key.specials] - column.specials for index in key.indices)
    elif column.size <= 1:
        column.indices.extend([-column.specials] * row_count)
    else:
        reader = IndexReader(stream, column, earlier, summaries)
        for _ in range(row_count):
            column.indices.append(reader.read_index())
        update_summaries(summaries, column.indices)


def read_strings(stream: Stream, column: Column, blob: bytes) -> list[Value]:
    is_plain = column.storage == PLAIN
    lengths = stream.read_words(sum(index >= 0 for index in column.indices) if is_plain else column.count)
    strings = [encoded.decode() for encoded in split_by_offsets(blob, [0, *itertools.accumulate(lengths)])]
    remaining = iter(strings)
    return [None if index < 0 else next(remaining) if is_plain else strings[index] for index in column.indices]


def convert_indices(column: Column, type_name: str, exceptions: list[int], blob: bytes) -> list[Value]:
    item_format = "<" + STRUCT_FORMATS[type_name]
    width, is_float = struct.calcsize(item_format), type_name.startswith("float")
    check_rule(all(bits == wrap(bits, 8 * width) for bits in exceptions), "an exception is wider than its type")

    def pack_value(index: int) -> bytes:
        if index < 0:
            return exceptions[-1 - index].to_bytes(width, "little", signed=True)
        integer = wrap(column.get_number(index) * column.divisor)
        if is_float:
            return struct.pack(
                item_format, decode_float(integer, column.encoding, 32 if column.is_float32 else 8 * width)
            )
        return struct.pack(item_format, convert_value(integer % 2**64 if type_name == "uint64" else integer, type_name))

    null_index = -column.specials if column.has_nulls else None
    items = [pack_value(index) for index in column.indices if index != null_index]
    check_rule(len(blob) in [len(items) * k for k in range(width)], f"a frame does not match {len(items)} values")
    low_bytes = [blob[position :: len(items)] for position in range(len(items))]
    values = unpack_array(
        b"".join(low + item[len(low) :] for low, item in zip(low_bytes, items, strict=True)), type_name
    )
    remaining = iter(values if is_float else [convert_value(value, type_name) for value in values])
    return [None if index == null_index else next(remaining) for index in column.indices]
