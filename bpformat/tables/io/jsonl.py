"""Reader for JSON Lines, through Arrow. A first pass finds the columns, because any record may add one."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from bpformat.errors import InputError
from bpformat.tables.io.arrow import wrap_batches
from bpformat.tables.parsing.cell_parser import UTC_OFFSET_PATTERN
from bpformat.tables.parsing.precision import is_rounded
from bpformat.tables.table import Table

_TIME_TYPES = (
    pa.date32(),
    pa.timestamp("us"),
    pa.timestamp("us", "UTC"),
    pa.timestamp("ns"),
    pa.timestamp("ns", "UTC"),
)
_STRING_OR_NAN = re.compile(r'("(?:[^"\\]++|\\.)*+")|NaN')


def read_jsonl(iter_blocks: Callable[[], Iterable[str]], display_name: str) -> Table:
    """Parse blocks of complete lines. A column whose strings are all ISO 8601 dates or times is temporal."""
    schemas, time_types, row_count = [], dict[str, list[pa.DataType]](), 0
    for block in filter(str.strip, iter_blocks()):
        try:
            records = _infer_block(block)
        except pa.ArrowInvalid as error:
            if line := next(filter(_is_invalid_record, filter(str.strip, block.split("\n"))), None):
                raise InputError(f"{display_name} has the line {line[:70]!r}, which is not a JSON object.") from error
            raise
        schemas.append(records.schema)
        row_count += len(records)
        for name, column in zip(records.column_names, records.columns, strict=True):
            if column.type == pa.string():
                time_types[name] = [type for type in time_types.get(name, _TIME_TYPES) if _can_cast(column, type)]
    if not schemas:
        raise InputError(f"{display_name} is empty; it needs at least one row.")
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    if unsigned := {field.name for block_schema in schemas for field in block_schema if field.type == pa.uint64()}:
        schema = pa.schema(field.with_type(pa.uint64()) if field.name in unsigned else field for field in schema)
    typed_schema = pa.schema((field.name, (time_types.get(field.name) or [field.type])[0]) for field in schema)

    def read_batches(indices: list[int]) -> Iterator[pa.Table]:
        for block in filter(str.strip, iter_blocks()):
            yield _parse_block(block, schema).cast(typed_schema).select(indices)

    find_inexact_values = cache(lambda: _find_inexact_values(iter_blocks(), typed_schema))

    def check_column(position: int) -> None:
        if reason := find_inexact_values().get(position):
            raise ValueError(reason)

    return wrap_batches(typed_schema, read_batches, row_count).mark_as_converted(check_column)


def _find_inexact_values(blocks: Iterable[str], schema: pa.Schema) -> dict[int, str]:
    """Describe, by column position, a number that float64 rounds or a time whose offset UTC does not retain."""
    positions = {
        field.name: position
        for position, field in enumerate(schema)
        if field.type == pa.float64() or getattr(field.type, "tz", None)
    }
    decoder, reasons = json.JSONDecoder(parse_float=str, parse_int=str), {}
    for block in blocks if positions else ():
        offset = 0
        while (offset := block.find("{", offset)) >= 0:
            record, offset = decoder.raw_decode(block, offset)
            for name, position in positions.items():
                if not isinstance(text := record.get(name), str):
                    continue
                if schema.field(position).type != pa.float64():
                    if re.search(UTC_OFFSET_PATTERN, text):
                        reasons[position] = f"{text} would lose its UTC offset"
                elif text != repr(value := float(text)) and is_rounded(text, value):
                    reasons[position] = f"{text:.60} would become {value}"
    return reasons


def _infer_block(block: str) -> pa.Table:
    """Parse a block without Arrow's lossy inferences: times lose their zone, and integers from 2**63 are rounded."""
    records = _parse_block(block, None)
    names = records.column_names
    overrides: dict[str, pa.DataType] = {
        field.name: pa.string() for field in records.schema if pa.types.is_timestamp(field.type)
    }
    for name, column in zip(names, records.columns, strict=True):
        if column.type == pa.float64() and 2**63 <= pc.max(column).as_py() <= 2**64:
            with suppress(pa.ArrowInvalid):
                _parse_block(block, pa.schema({name: pa.uint64()}))
                overrides[name] = pa.uint64()
    return _parse_block(block, pa.schema(overrides)).select(names) if overrides else records


def _parse_block(block: str, schema: pa.Schema | None) -> pa.Table:
    if "NaN" in block:  # Python's json module writes it for a missing float, but it is not JSON.
        block = _STRING_OR_NAN.sub(lambda match: match[1] or "null", block)
    data = block.encode()
    read_options = arrow_json.ReadOptions(block_size=len(data) + 1)  # A record must not span Arrow's blocks.
    return arrow_json.read_json(pa.BufferReader(data), read_options, arrow_json.ParseOptions(explicit_schema=schema))


def _is_invalid_record(line: str) -> bool:
    try:
        return not isinstance(json.loads(line), dict)
    except ValueError, RecursionError:
        return True


def _can_cast(column: pa.ChunkedArray, type: pa.DataType) -> bool:
    try:
        column.slice(0, 16).cast(type)  # A failing cast is slow, so ordinary text is rejected early.
        column.cast(type)
    except pa.ArrowInvalid:
        return False
    return True
