"""Inference of one type per column over a complete table, with spooling of input that is costly to read again."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from bpformat._utils.parallel import run_parallel
from bpformat._utils.progress import track_progress
from bpformat.errors import InputError
from bpformat.tables.arrays import ArrowArray, decode_array, from_numpy, get_null_mask, get_values, is_text
from bpformat.tables.chunks import ArrowChunk, Chunk
from bpformat.tables.field import TIME_UNITS, Field
from bpformat.tables.parsing.cell_parser import CellParser
from bpformat.tables.parsing.options import TEXT_FORMAT, ParseOptions
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, StrPath

_MAX_IN_MEMORY_SPOOL_BYTES = 1 << 24
_COLUMN_GROUP_COUNT = 8
_CELLS_PER_COLUMN_GROUP = 1 << 22


class TypedTable:
    """A table that can be read repeatedly, with a single type for each column."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._first_chunk = next(table.iter_chunks(), None)
        self.row_count = (
            table.row_count if table.row_count is not None else sum(chunk.row_count for chunk in table.iter_chunks([0]))
        )

    def iter_chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        return self.table.iter_chunks(positions)

    def iter_column_chunks(self, positions: Sequence[int]) -> Iterator[tuple[int, Iterable[Chunk]]]:
        """Yield each position with the chunks of its column.

        Short columns are read in groups, because the cost of starting a pass grows with the table's width.
        """
        for group in itertools.batched(positions, max(1, _CELLS_PER_COLUMN_GROUP // self.row_count), strict=False):
            chunks = self.iter_chunks(group) if len(group) == 1 else list(self.iter_chunks(group))
            yield from ((position, chunks) for position in group)

    def get_field(self, position: int) -> Field:
        assert self._first_chunk is not None
        return self._first_chunk.get_field(position, self.table.names[position])

    def get_text_format(self, position: int) -> str:
        """Return the name of the format in which the column's text cells were parsed, if any."""
        return TEXT_FORMAT

    def get_cell_parser(self, position: int) -> CellParser | None:
        """Return the parser that inferred the column's type, if the type was inferred from text."""
        return None

    def read_column(self, chunk: Chunk, position: int) -> ArrowArray:
        """Return a column of one of this table's chunks, in the column's type."""
        array = decode_array(chunk.get_column(position))
        return Field.from_arrow_type(self.table.names[position], array.type).cast_column(array)


@dataclass
class _ColumnInference:
    """The state of type inference for one column. `CellParser` documents the first four flags."""

    name: ColumnName
    is_exact: bool
    is_lossless: bool
    is_id: bool
    is_class_label: bool
    is_verbatim: bool
    """Whether to spool the original text even of a chunk that consists of number literals."""
    field: Field | None = None
    parser: CellParser | None = None
    text_format: str = TEXT_FORMAT
    has_discarded_text: bool = False

    def observe(self, chunk: Chunk, position: int) -> ArrowArray:
        """Update the state with a chunk, and return the array to spool."""
        array = chunk.get_column(position)
        if chunk.parse_options is None or not is_text(array.type):
            if decode_array(array).null_count < len(array):
                self._merge_field(chunk.get_field(position, self.name))
            return array
        self.parser = self.parser or CellParser(
            self.name,
            chunk.parse_options,
            is_exact=self.is_exact,
            is_lossless=self.is_lossless,
            is_id=self.is_id,
            is_class_label=self.is_class_label,
        )
        if not self.is_verbatim and (values := self.parser.try_parse_literals(array)) is not None:
            self.has_discarded_text = True
            return _narrow_integers(values)
        encoded = array.dictionary_encode()
        self.parser.observe(encoded)
        return encoded

    def finalize_field(self) -> Field:
        """Return the column's field, after every chunk has been observed."""
        if self.parser:
            self.text_format, type = self.parser.infer_format()
            if self.field is None or not self.parser.is_empty:
                self._merge_field(Field.from_arrow_type(self.name, type))
        return self.field or Field(self.name, "text")

    @property
    def needs_original_text(self) -> bool:
        """Whether the column proved to be text after some of its chunks were spooled as numbers."""
        if not self.has_discarded_text or self.parser is None or self.parser.is_empty:
            return False
        return self.text_format == TEXT_FORMAT or not self.parser.is_exact_format(self.text_format)

    def _merge_field(self, new: Field) -> None:
        merged = self.field or new
        if new.arrow_type != merged.arrow_type:
            if "text" in (merged.type, new.type):
                merged = Field(self.name, "text")
            elif all(field.is_number or field.type == "bool" for field in (merged, new)):
                merged = Field(self.name, np.result_type(merged.type, new.type).name)
            else:
                merged.check_temporal_type(new.arrow_type)
                merged = max(merged, new, key=lambda field: ("", *TIME_UNITS).index(field.unit))
        elif merged.is_categorical:
            merged = replace(merged, categories=tuple(dict.fromkeys(merged.categories + new.categories)))
        self.field = merged


class _SpooledChunk(NamedTuple):
    offset: int
    size: int
    parse_options: ParseOptions | None


class _ParsedChunk(ArrowChunk):
    def __init__(self, columns: dict[int, ArrowArray], unparsed_chunk: Chunk) -> None:
        super().__init__(columns, unparsed_chunk.row_count, unparsed_chunk.parse_options)
        self._unparsed_chunk = unparsed_chunk

    def get_unparsed_column(self, position: int) -> ArrowArray:
        return self._unparsed_chunk.get_column(position)


class _SpooledTable(TypedTable):
    """A table that is copied to a temporary file, as one Arrow stream per chunk, while its types are inferred."""

    def __init__(
        self,
        table: Table,
        inferences: dict[int, _ColumnInference],
        passthrough_positions: Collection[int],
        file: IO[bytes],
        threads: int | None,
    ) -> None:
        self.table, self._inferences, self._file, self.row_count = table, inferences, file, 0
        self._positions = [*inferences, *passthrough_positions]
        self._chunks: list[_SpooledChunk] = []
        with track_progress("Reading", table.row_count) as advance:
            for chunk in table.iter_chunks(self._positions):
                self._write_chunk(chunk, threads)
                self.row_count += chunk.row_count
                advance(chunk.row_count)
        self._fields = {position: inference.finalize_field() for position, inference in inferences.items()}

    def _write_chunk(self, chunk: Chunk, threads: int | None) -> None:
        positions, arrays = self._positions, dict[int, ArrowArray]()

        def observe_columns(group: list[int]) -> None:
            for position in group:
                inference = self._inferences.get(position)
                arrays[position] = inference.observe(chunk, position) if inference else chunk.get_column(position)

        groups = [positions[start::_COLUMN_GROUP_COUNT] for start in range(_COLUMN_GROUP_COUNT)]
        run_parallel(observe_columns, groups, threads if isinstance(chunk, ArrowChunk) else 1)
        batch = pa.record_batch([arrays[position] for position in positions], list(map(str, positions)))
        # Integers parsed from text are already narrowed, so they are not compressed.
        is_narrowed = chunk.parse_options is not None and all(map(pa.types.is_integer, batch.schema.types))
        options = pa.ipc.IpcWriteOptions(compression=None if is_narrowed else "lz4")
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        self._chunks.append(_SpooledChunk(self._file.tell(), self._file.write(sink.getvalue()), chunk.parse_options))

    def iter_chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        requested = set(positions)
        positions_by_index = {
            index: position for index, position in enumerate(self._positions) if position in requested or not requested
        }
        options = pa.ipc.IpcReadOptions(included_fields=list(positions_by_index))
        for offset, size, parse_options in self._chunks:
            self._file.seek(offset)
            batch = pa.ipc.open_stream(self._file.read(size), options=options).read_next_batch()
            chunk = ArrowChunk.from_arrow(batch, list(positions_by_index.values()), parse_options)
            # Only `read_column` widens narrowed integers, because the feature converter accepts any numeric type.
            yield _ParsedChunk({position: self._parse_column(chunk, position) for position in chunk.columns}, chunk)

    def _parse_column(self, chunk: Chunk, position: int) -> ArrowArray:
        array, inference = chunk.get_column(position), self._inferences.get(position)
        if chunk.parse_options and inference and inference.parser and pa.types.is_dictionary(array.type):
            return inference.parser.parse(array, inference.text_format)
        return array

    def get_field(self, position: int) -> Field:
        return self._fields[position]

    def get_text_format(self, position: int) -> str:
        return self._inferences[position].text_format

    def get_cell_parser(self, position: int) -> CellParser | None:
        return self._inferences[position].parser

    def read_column(self, chunk: Chunk, position: int) -> ArrowArray:
        array, field = chunk.get_column(position), self._fields[position]
        if field.type == "float64" and pa.types.is_integer(array.type):
            return array.cast(pa.float64(), safe=False)
        return field.cast_column(array)


@contextlib.contextmanager
def infer_types(
    table: Table,
    positions: Sequence[int],
    *,
    exact_positions: Collection[int] = (),
    lossless_positions: Collection[int] = (),
    id_positions: Collection[int] = (),
    class_label_positions: Collection[int] = (),
    passthrough_positions: Collection[int] = (),
    spool_directory: StrPath | None = None,
    threads: int | None = None,
) -> Iterator[TypedTable]:
    """Infer the types of the columns at `positions`. The result is valid within the `with` block.

    `exact_positions`, `lossless_positions`, `id_positions` and `class_label_positions` select the columns for the
    `CellParser` flags of those names. The columns at `passthrough_positions` are left for a stored schema to parse.
    """
    if not positions and not passthrough_positions:
        raise InputError(f"{table.display_name} is empty; it needs at least one column.", path=table.path)
    if table.is_typed and table.is_repeatable:
        yield _validate_not_empty(TypedTable(table))
        return
    exact_positions = {*exact_positions, *map(table.find_column, table.categorical)}
    directory = None if spool_directory is None else os.fspath(spool_directory)
    with tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_SPOOL_BYTES, dir=directory) as file:
        verbatim_positions = set() if table.is_repeatable else set(positions)
        while True:
            inferences = {
                position: _ColumnInference(
                    table.names[position],
                    is_exact=position in exact_positions,
                    is_lossless=position in lossless_positions,
                    is_id=position in id_positions,
                    is_class_label=position in class_label_positions,
                    is_verbatim=position in verbatim_positions,
                )
                for position in positions
            }
            spooled_table = _SpooledTable(table, inferences, passthrough_positions, file, threads)
            retry_positions = {position for position, inference in inferences.items() if inference.needs_original_text}
            if not retry_positions:
                break
            verbatim_positions |= retry_positions
            file.seek(0)
        yield _validate_not_empty(spooled_table)


def _validate_not_empty(typed_table: TypedTable) -> TypedTable:
    if typed_table.row_count == 0:
        table = typed_table.table
        raise InputError(f"{table.display_name} is empty; it needs at least one row.", path=table.path)
    return typed_table


def _narrow_integers(array: ArrowArray) -> ArrowArray:
    """Cast an int64 array to the smallest signed type that represents its values."""
    if array.type != pa.int64():
        return array
    data = get_values(array)
    dtype = np.min_scalar_type(min(int(data.min()), -int(data.max()) - 1))
    return from_numpy(data.astype(dtype), get_null_mask(array) if array.null_count else None)
