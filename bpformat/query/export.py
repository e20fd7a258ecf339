"""The exactly stored columns of a dataset as Arrow batches and DataFrames, in the source's order and types."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import split_range
from bpformat._utils.storage import Location
from bpformat.core.metadata import ID_COLUMN
from bpformat.core.sizes import split_by_bytes
from bpformat.query.engine import QueryEngine
from bpformat.query.exact_columns import select_positions
from bpformat.query.results import resolve_ids
from bpformat.tables.arrays import from_numpy
from bpformat.tables.chunks import ArrowChunk, Chunk, compute_chunk_rows
from bpformat.tables.field import Field
from bpformat.tables.frames import build_frame, make_names_unique
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, ColumnNames, IdsLike, WhereLike

if TYPE_CHECKING:
    import pandas as pd


class Export:
    """A selection of stored rows and columns. The arguments are those of `Dataset.to_arrow`."""

    def __init__(
        self,
        engine: QueryEngine,
        columns: ColumnNames | None = None,
        ids: IdsLike | None = None,
        where: WhereLike | None = None,
        with_ids: bool = False,
    ) -> None:
        self._row_reader, metadata = engine.row_reader, engine.metadata
        self._positions = select_positions(metadata, columns)
        if with_ids and ID_COLUMN not in self._positions:
            self._positions.insert(0, ID_COLUMN)
        self._fields = [metadata.fields[position] for position in self._positions]
        self._names = [field.name for field in self._fields]
        if with_ids and metadata.id is None:
            self._names[0] = make_names_unique([*self._names[1:], self._names[0]])[-1]
        self._mask = None if where is None else engine.resolve_mask(where)
        self._row_indices = None if ids is None else resolve_ids(self._row_reader, ids)
        if self._row_indices is not None and self._mask is not None:
            self._row_indices = self._row_indices[self._mask[self._row_indices]]
        elif self._mask is not None and self._row_reader.has_random_access:
            has_few_rows = np.count_nonzero(self._mask) <= compute_chunk_rows(len(metadata.fields))
            self._row_indices = np.flatnonzero(self._mask) if has_few_rows else None  # Otherwise a scan is cheaper.

    def to_reader(self) -> pa.RecordBatchReader:
        schema = self._build_schema()
        batches = (
            pa.record_batch(
                [field.to_source(column) for field, column in zip(self._fields, columns, strict=True)], schema=schema
            )
            for columns in self._iter_columns()
        )
        return pa.RecordBatchReader.from_batches(schema, batches)

    def to_pandas(self) -> "pd.DataFrame":
        chunks = list(self._iter_columns())
        return self._build_frame(
            [field.concatenate([chunk[index] for chunk in chunks]) for index, field in enumerate(self._fields)]
        )

    def iter_frames(self) -> Iterator["pd.DataFrame"]:
        """Yield at least one DataFrame, so that an empty selection still has its columns."""
        chunks = self._iter_columns()
        empty_columns: list[pa.Array] = [field.make_nulls(0) for field in self._fields]
        yield self._build_frame(next(chunks, empty_columns))
        yield from map(self._build_frame, chunks)

    def to_table(self, path: Location) -> Table:
        """Return a `Table` that can be read repeatedly, and that retains the pandas dtypes."""

        def read_chunks(_: object) -> Iterator[Chunk]:
            for columns in self._iter_columns():
                for row_range in split_range(len(columns[0]), compute_chunk_rows(len(columns))):
                    yield _StoredChunk(self._fields, [column[row_range] for column in columns])

        row_reader = self._row_reader
        return Table(
            self._names,
            read_chunks,
            row_reader.metadata.source_bytes,
            path=path,
            row_count=row_reader.row_count,
            source_paths=[path],
            arrow_schema=self._build_schema(),
        )

    def _build_schema(self) -> pa.Schema:
        return pa.schema(map(Field.to_arrow_field, self._fields, map(str, self._names), strict=True))

    def _build_frame(self, columns: list[pa.Array]) -> "pd.DataFrame":
        arrays = map(Field.to_pandas_array, self._fields, columns, strict=True)
        return build_frame(list(zip(self._names, arrays, strict=True)), len(columns[0]))

    def _iter_columns(self) -> Iterator[list[pa.Array]]:
        """Yield the selected rows in bounded batches, in the storage types."""
        row_reader = self._row_reader
        if self._row_indices is not None:
            for block in split_range(len(self._row_indices), compute_chunk_rows(len(self._positions))):
                row_indices = self._row_indices[block]
                for row_range in split_by_bytes(row_reader.measure_rows(self._positions, row_indices)):
                    yield [row_reader.take_values(position, row_indices[row_range]) for position in self._positions]
            return
        row_offset = 0
        for columns in row_reader.iter_columns(self._positions):
            row_range, row_offset = slice(row_offset, row_offset + len(columns[0])), row_offset + len(columns[0])
            if self._mask is None:
                yield columns
            elif len(row_indices := np.flatnonzero(self._mask[row_range])):
                yield [column.take(from_numpy(row_indices)) for column in columns]


class _StoredChunk(ArrowChunk):
    def __init__(self, fields: list[Field], columns: list[pa.Array]) -> None:
        source_columns = (field.to_source(column) for field, column in zip(fields, columns, strict=True))
        super().__init__(dict(enumerate(source_columns)), len(columns[0]))
        self._fields = fields

    def get_field(self, position: int, name: ColumnName) -> Field:
        field = super().get_field(position, name)
        return replace(field, dtype_kind=self._fields[position].dtype_kind)
