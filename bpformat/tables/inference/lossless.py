"""Lossless columns: which are requested, whether they can be stored exactly, and in which fields."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bpformat._utils.validation import to_list
from bpformat.errors import InputError
from bpformat.tables.arrays import decode_array
from bpformat.tables.chunks import Chunk, FrameChunk
from bpformat.tables.field import Field, to_record_values
from bpformat.tables.inference.column_types import TypedTable
from bpformat.tables.inference.roles import list_column_names
from bpformat.tables.source_types import get_value_type, parse_source_type
from bpformat.tables.table import Table
from bpformat.typing import ColumnNames, Lossless

if TYPE_CHECKING:
    import pandas as pd


def stores_all_columns(lossless: Lossless) -> bool:
    return isinstance(lossless, bool | np.bool_) and bool(lossless)


def find_lossless_positions(table: Table, lossless: Lossless, drop: ColumnNames) -> list[int]:
    """Return the positions of the columns that `lossless` selects."""
    dropped_positions = set(map(table.find_column, to_list(drop)))
    if isinstance(lossless, bool | np.bool_):
        if lossless:
            _require_no_lost_index(table.index, table.arrow_schema)
        names = (name for position, name in enumerate(table.names) if lossless and position not in dropped_positions)
        return list(map(table.find_column, names))  # It rejects duplicate names.
    positions = list(map(table.find_column, list_column_names(lossless, table)))
    if conflicts := dropped_positions.intersection(positions):
        raise InputError(f"Column {table.names[min(conflicts)]!r} is named in lossless and in drop; give it one role.")
    return positions


def _require_no_lost_index(index: "pd.Index | None", schema: pa.Schema | None = None) -> None:
    """Reject a DataFrame's index, or a hidden one that pandas saved in `schema`, unless it has unnamed integers."""
    hidden_types = [field.type for field in schema or () if field.name.startswith("__index_level_")]
    is_lost = index is not None and (any(name is not None for name in index.names) or index.dtype.kind not in "iu")
    if is_lost or len(hidden_types) > 1 or not all(map(pa.types.is_integer, hidden_types)):
        raise InputError(
            "lossless=True stores only columns, so the DataFrame's index would be lost; call reset_index() to "
            "store it, or reset_index(drop=True) to discard it."
        )


def _require_storable_axes(frame: "pd.DataFrame") -> None:
    _require_no_lost_index(frame.index)
    if names := [name for name in frame.columns.tolist() if not isinstance(name, str | int | np.integer)]:
        raise InputError(f"lossless=True needs column names that are strings or integers, got {names[0]!r}; rename it.")


class SourceTypes:
    """Records the source types of some columns while `table` is read, and rejects those that are not storable.

    With `checks_axes`, it also rejects a DataFrame whose index or column names would not be restored.
    """

    def __init__(self, table: Table, positions: Collection[int], *, checks_axes: bool = False) -> None:
        self._source, self._positions, self._checks_axes = table, set(positions), checks_axes
        self._types: dict[int, pa.DataType] = {}
        """The type of each column's first chunk that has a value, or else of its first chunk."""
        self._null_fields: dict[int, Field] = {}
        """The fields of the columns that have had only missing values."""
        self._object_positions: set[int] = set()
        self._arrow_fields = {field.name: field for field in table.arrow_schema or ()} if positions else {}
        self.table = replace(table, read=self._read_chunks) if positions else table

    def create_fields(self, typed_table: TypedTable, positions: Sequence[int], allows_text: bool) -> list[Field]:
        """Return the stored fields of any columns. With `allows_text`, values that fit no other type are text."""
        fields = {position: self._declare_field(typed_table, position, allows_text) for position in positions}
        scanned_positions = [
            position
            for position, field in fields.items()
            if field.categories or (allows_text and pa.types.is_decimal(field.source_arrow_type))
        ]
        for position, chunks in typed_table.iter_column_chunks(scanned_positions):
            field = fields[position]
            if position not in self._positions:
                columns = map(typed_table.read_column, chunks, itertools.repeat(position))
                fields[position] = field.drop_unused_categories(columns)
            else:
                complete_field = _declare_all_categories if field.is_categorical else _choose_decimal_type
                fields[position] = complete_field(field, map(methodcaller("get_column", position), chunks))
        return [fields[position] for position in positions]

    def _declare_field(self, typed_table: TypedTable, position: int, allows_text: bool) -> Field:
        if position not in self._positions:
            return typed_table.get_field(position)
        field, source_type = typed_table.get_field(position), self._types.get(position)
        if (parser := typed_table.get_cell_parser(position)) is None:
            field = self._null_fields.get(position, field)
        elif not allows_text:
            parser.require_no_rounding()
        elif not parser.is_exact_format(typed_table.get_text_format(position)):
            field = Field(field.name, "text")
        if source_type is None or _find_storage_type(source_type) != field.arrow_type:
            # The column was parsed from text, or its chunks have different types.
            source_type = pa.string() if field.type == "text" else field.arrow_type
            source_type = pa.dictionary(pa.int32(), source_type) if field.is_categorical else source_type  # type: ignore[call-overload]
        dtype_kind = "object" if position in self._object_positions else field.dtype_kind
        field = replace(field, source_type=str(source_type), dtype_kind=dtype_kind)
        if arrow_field := self._arrow_fields.get(str(field.name)):
            field = field.with_arrow_metadata(arrow_field.metadata or {})
        return field

    def _read_chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        for chunk in self._source.read(positions):
            if self._checks_axes and isinstance(chunk, FrameChunk) and chunk.row_count:
                _require_storable_axes(chunk.frame)
            for position in self._positions.intersection(positions) if chunk.row_count else ():
                try:
                    self._record_type(chunk, position)
                except ValueError as error:
                    name = self._source.names[position]
                    raise InputError(
                        f"Column {name!r} cannot be stored exactly ({error}); convert it or drop it."
                    ) from None
            yield chunk

    def _record_type(self, chunk: Chunk, position: int) -> None:
        if (source_type := chunk.get_source_type(position)) is None:
            return
        if isinstance(chunk, FrameChunk) and chunk.get_series(position).dtype == object:
            self._object_positions.add(position)
        known_type = None if position in self._null_fields else self._types.get(position)
        if source_type == known_type:
            return
        parse_source_type(str(source_type))
        if arrow_field := self._arrow_fields.get(str(self._source.names[position])):
            _reject_pandas_extension(arrow_field)
        if decode_array(chunk.get_column(position)).null_count == chunk.row_count:
            if pa.types.is_null(self._types.get(position, pa.null())):
                self._types[position] = source_type
                self._null_fields[position] = chunk.get_field(position, self._source.names[position])
        elif known_type is None:
            self._types[position] = source_type
            self._null_fields.pop(position, None)
        elif _classify_type(source_type) != _classify_type(known_type):
            raise ValueError(f"it has both {known_type} and {source_type} values")


def _reject_pandas_extension(field: pa.Field) -> None:
    """Reject saved periods and intervals, which the readers convert to text."""
    unregistered_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    if (name := getattr(get_value_type(field.type), "extension_name", unregistered_name)).startswith("pandas."):
        raise ValueError(f"its type is {name}")


def _classify_type(source_type: pa.DataType) -> tuple[bool, bool, str]:
    """Return a key that two types share unless merging them changes values. Inference rejects other mismatches."""
    field = Field.from_arrow_type("", get_value_type(source_type))
    return field.type == "text", field.type == "bool", field.zone


def _find_storage_type(source_type: pa.DataType) -> pa.DataType:
    return Field.from_arrow_type("", get_value_type(source_type)).arrow_type


def _choose_decimal_type(field: Field, chunks: Iterator[pa.Array]) -> Field:
    """Store decimals as text unless the field's numeric type represents all of them."""
    try:
        for chunk in chunks:
            field.cast_column(chunk)
    except InputError:
        return replace(field, type="text")
    return field


def _declare_all_categories(field: Field, chunks: Iterator[pa.Array]) -> Field:
    """Declare the categories of every chunk, used or not, so that the categorical dtype is restored exactly."""
    categories = dict.fromkeys(field.categories)
    for chunk in chunks if categories else ():  # None are declared if there are too many.
        values = chunk.dictionary if isinstance(chunk, pa.DictionaryArray) else chunk.unique()
        categories |= dict.fromkeys(to_record_values(field.cast_column(values).drop_null()))
    return replace(field, categories=tuple(categories))
