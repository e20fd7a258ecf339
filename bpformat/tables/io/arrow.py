"""Readers for Arrow data: Parquet and IPC files, tables, datasets and PyCapsule streams."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import split_range
from bpformat._utils.storage import Location, RemotePath
from bpformat.errors import InputError
from bpformat.tables.arrays import from_numpy, get_values, to_arrow
from bpformat.tables.chunks import ArrowChunk, Chunk, compute_chunk_rows
from bpformat.tables.table import Table
from bpformat.typing import ArrowStream, ColumnName

if TYPE_CHECKING:
    import pyarrow.dataset as ds

type _ArrowData = pa.Table | pa.RecordBatch
type _BatchReader = Callable[[list[int]], Iterable[_ArrowData]]
"""Yields batches of the fields at the given indices of a schema."""

_SIZE_PROBE_ROWS = 64


def wrap_arrow(data: _ArrowData) -> Table:
    table = wrap_batches(data.schema, lambda indices: [data.select(indices)], len(data))
    return replace(table, source_bytes=data.nbytes)


def wrap_arrow_stream(source: ArrowStream) -> Table:
    """Wrap a PyCapsule stream. It is read once, because a query need not return its rows in the same order twice."""
    try:
        reader = pa.RecordBatchReader.from_stream(source)
    except pa.ArrowInvalid as error:
        if "non-struct" not in str(error):
            raise InputError(f"The table has a type that Arrow lacks, such as Int128; cast it ({error}).") from None
        raise InputError(f"A table must have 2 dimensions, got a single column ({type(source).__name__}).") from None
    table = wrap_batches(
        reader.schema, lambda indices: (batch.select(indices) for batch in reader), is_repeatable=False
    )
    return replace(table, is_typed=False, close=reader.close)


def wrap_arrow_dataset(source: "ds.Dataset | ds.Fragment", schema: pa.Schema) -> Table:
    import pyarrow.dataset as ds

    def read_batches(indices: list[int]) -> Iterator[pa.RecordBatch]:
        scan = source.to_batches if isinstance(source, ds.Dataset) else partial(source.to_batches, schema)
        return scan(columns=[schema.field(index).name for index in indices], batch_readahead=1, fragment_readahead=1)

    return replace(wrap_batches(schema, read_batches), is_typed=False)  # Each file has its own dictionaries.


def read_parquet(path: Location) -> Table:
    import pyarrow.parquet as pq

    with pq.ParquetFile(_get_parquet_source(path)) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows
        physical_types = {column.path: column.physical_type for column in file.schema}  # type: ignore[attr-defined]
    int96_unit = _choose_int96_unit(path, [name for name in schema.names if physical_types.get(name) == "INT96"])
    return wrap_batches(schema, partial(_iter_parquet_batches, path, int96_unit), row_count)


def read_ipc(path: Location) -> Table:
    """Read an Arrow IPC file (Feather) or stream."""
    with _open_native_file(path) as file:
        return wrap_batches(_open_ipc(file).schema, partial(_iter_ipc_batches, path))


def read_declared_types(path: Location) -> dict[str, str]:
    """Return the pandas type of each column of the DataFrame from which a Parquet file was saved, if any."""
    import pyarrow.parquet as pq

    metadata: dict[str, Any] = pq.read_schema(_get_parquet_source(path)).pandas_metadata or {}
    return {column["name"]: column["pandas_type"] for column in metadata.get("columns", ())}


def wrap_batches(
    schema: pa.Schema, read_batches: _BatchReader, row_count: int | None = None, *, is_repeatable: bool = True
) -> Table:
    """Wrap batches of `schema`. A saved pandas index is hidden if it is unnamed, and otherwise marked as an index."""
    all_names = schema.names  # Each access builds a list.
    field_indices = [index for index, name in enumerate(all_names) if not name.startswith("__index_level_")]
    names: list[ColumnName] = [all_names[index] for index in field_indices]
    levels = (schema.pandas_metadata or {}).get("index_columns", ())
    index_columns = [level for level in levels if level in names]
    index_range = range(0)
    for level in levels:
        # A RangeIndex is saved as its bounds, which no longer apply once the rows are filtered or partitioned.
        if isinstance(level, dict) and level["name"] not in (None, *names) and is_repeatable:
            row_count = sum(map(len, read_batches([0]))) if row_count is None else row_count
            if len(index_range := range(level["start"], level["stop"], level["step"])) == row_count:
                names.append(level["name"])
                index_columns.append(level["name"])
    read_chunks = partial(_iter_chunks, read_batches, field_indices, index_range)
    return Table(
        names,
        read_chunks,
        row_count=row_count,
        is_repeatable=is_repeatable,
        index_columns=index_columns,
        arrow_schema=schema,
    )


def _iter_chunks(
    read_batches: _BatchReader, field_indices: list[int], index_range: range, positions: Sequence[int]
) -> Iterator[Chunk]:
    range_position = len(field_indices)
    stored_positions = [position for position in dict.fromkeys(positions) if position != range_position]
    for batch in read_batches([field_indices[position] for position in stored_positions]):
        for row_range in split_range(len(batch), compute_chunk_rows(range_position, _measure_row_text(batch))):
            rows = _resolve_pandas_types(batch.slice(row_range.start, row_range.stop - row_range.start))
            columns = dict(zip(stored_positions, map(_convert_pandas_type, rows.columns), strict=True))
            row_count = row_range.stop - row_range.start
            if range_position in positions:
                labels, index_range = index_range[:row_count], index_range[row_count:]
                columns[range_position] = from_numpy(np.arange(labels.start, labels.stop, labels.step))
            yield ArrowChunk(columns, row_count)


def _measure_row_text(batch: _ArrowData) -> int:
    """Return the mean bytes per row in the text and binary columns."""
    indices = [index for index, type in enumerate(batch.schema.types) if type.num_buffers == 3 or "_view" in str(type)]
    return batch.select(indices).nbytes // max(len(batch), 1)


def _resolve_pandas_types(batch: _ArrowData) -> _ArrowData:
    """Restore the period and interval types, which Arrow reads as their storage until pandas has registered them."""
    if not any(
        (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas.") for field in batch.schema
    ):
        return batch
    import pandas as pd

    pa.array(pd.array([], "period[D]"))  # type: ignore[call-overload]  # The first conversion registers the types.
    return pa.RecordBatchReader.from_stream(batch).read_all()


def _convert_pandas_type(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert periods and intervals as those of a DataFrame are converted."""
    type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    is_pandas_type = isinstance(type, pa.ExtensionType) and type.extension_name.startswith("pandas.")
    return to_arrow(column.to_pandas()) if is_pandas_type else column


def _iter_parquet_batches(path: Location, int96_unit: str, indices: list[int]) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(
        _get_parquet_source(path), buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
    ) as file:
        all_names = file.schema_arrow.names
        names = [all_names[index] for index in indices]
        text_names = {column.path for column in file.schema if column.physical_type == "BYTE_ARRAY"}  # type: ignore[attr-defined]
        row_bytes = 0
        if probed_names := [name for name in names if name in text_names]:
            # The metadata gives encoded sizes, which understate repeated text, so the first rows are measured too.
            row_bytes = _measure_row_text(next(file.iter_batches(_SIZE_PROBE_ROWS, columns=probed_names), pa.table({})))
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                columns = map(group.column, range(group.num_columns))
                size = sum(column.total_uncompressed_size for column in columns if column.physical_type == "BYTE_ARRAY")
                row_bytes = max(row_bytes, size // max(group.num_rows, 1))
        batch_size = compute_chunk_rows(len(all_names), row_bytes)
        if isinstance(path, Path):
            yield from (batch.select(names) for batch in file.iter_batches(batch_size, columns=names))
            return
        # Pre-buffering merges requests, but retains its data until the reader is closed.
        for group_index in range(file.num_row_groups):
            with pq.ParquetFile(
                _get_parquet_source(path),
                metadata=file.metadata,
                pre_buffer=True,
                coerce_int96_timestamp_unit=int96_unit,
            ) as group_file:
                yield from (batch.select(names) for batch in group_file.iter_batches(batch_size, [group_index], names))


def _get_parquet_source(path: Location) -> Any:
    return path.open_raw() if isinstance(path, RemotePath) else path  # Buffering would fetch unselected columns.


def _open_native_file(path: Location) -> pa.NativeFile:
    return pa.PythonFile(path.open("rb"), "r") if isinstance(path, RemotePath) else pa.OSFile(str(path))


def _choose_int96_unit(path: Location, names: list[str]) -> str:
    """Return "us", or "ns" if the INT96 columns `names` need it and fit: nanoseconds span only 1677 to 2262."""
    if not names:
        return "us"
    import pyarrow.parquet as pq

    has_nanoseconds = False
    with (
        pq.ParquetFile(_get_parquet_source(path), coerce_int96_timestamp_unit="us") as coarse,
        pq.ParquetFile(_get_parquet_source(path)) as fine,
    ):
        for batches in zip(coarse.iter_batches(columns=names), fine.iter_batches(columns=names), strict=True):
            for name in names:
                microseconds, nanoseconds = (get_values(batch[name].drop_null()) for batch in batches)
                if (nanoseconds // 1000 != microseconds).any():
                    return "us"
                has_nanoseconds |= bool((nanoseconds % 1000).any())
    return "ns" if has_nanoseconds else "us"


def _open_ipc(file: pa.NativeFile) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    magic = file.read(6)
    file.seek(0)
    return pa.ipc.open_file(file) if magic == b"ARROW1" else pa.ipc.open_stream(file)


def _iter_ipc_batches(path: Location, indices: list[int]) -> Iterator[pa.RecordBatch]:
    with _open_native_file(path) as file:
        reader = _open_ipc(file)
        is_stream = isinstance(reader, pa.ipc.RecordBatchStreamReader)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):  # type: ignore[union-attr]
            yield batch.select(indices)
