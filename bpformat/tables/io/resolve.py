"""The entry points that resolve any table-like input to a `Table`, or to partitions for Dask workers."""

import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeIs

import numpy as np
import pyarrow as pa

from bpformat._utils.optional import is_instance_of
from bpformat._utils.storage import Location, to_location
from bpformat.errors import InputError
from bpformat.tables.arrays import require_arrow_type
from bpformat.tables.io.arrow import wrap_arrow, wrap_arrow_dataset, wrap_arrow_stream
from bpformat.tables.io.dispatch import open_file_object
from bpformat.tables.io.in_memory import is_single_row, wrap_columns, wrap_frame, wrap_matrix, wrap_rows
from bpformat.tables.io.partitions import (
    concatenate_tables,
    is_hive_directory,
    list_file_partitions,
    list_files,
    open_files,
)
from bpformat.tables.parsing.options import ParseOptions, ReadOptions
from bpformat.tables.table import Partition, Table
from bpformat.typing import ColumnName, StrPath, TableLike

_DEFAULT_OPTIONS = ReadOptions(None, [], None, None, ParseOptions(), None, [])


def resolve_table(table: TableLike) -> Table:
    """Wrap any `TableLike` in a `Table`."""
    source: Any = table  # `is_instance_of` avoids importing pandas and polars, but cannot narrow the type.
    if isinstance(source, Table):
        return source
    if paths := _get_paths(source):
        return open_files(paths, _DEFAULT_OPTIONS)
    if is_instance_of(source, "pandas", "DataFrame"):
        return wrap_frame(source)
    if is_instance_of(source, "pandas", "Series"):
        return resolve_table(source.to_dict())
    if is_instance_of(source, "dask.dataframe", "DataFrame"):
        return resolve_table(partition.compute() for partition in source.partitions)
    if is_instance_of(source, "polars", "LazyFrame") or is_instance_of(source, "polars", "DataFrame"):
        for name, dtype in source.collect_schema().items():
            require_arrow_type(name, dtype)
    if is_instance_of(source, "polars", "LazyFrame"):
        return resolve_table(source.collect_batches())
    if is_instance_of(source, "polars", "DataFrame"):
        return wrap_arrow(source.to_arrow())
    if isinstance(source, pa.Table | pa.RecordBatch):
        return wrap_arrow(source)
    if is_instance_of(source, "pyarrow.dataset", "Dataset"):
        return wrap_arrow_dataset(source, source.schema)
    if is_instance_of(source, "pyarrow.dataset", "Scanner"):
        return wrap_arrow_stream(source.to_reader())
    if hasattr(source, "__arrow_c_stream__"):
        return wrap_arrow_stream(source)
    if isinstance(source, np.ndarray) or hasattr(source, "tocsr"):
        return wrap_matrix(source)
    if isinstance(source, Mapping):
        columns = [[value] for value in source.values()] if is_single_row(source) else list(source.values())
        return wrap_columns(list(source), columns)
    if isinstance(source, list | tuple) and source and (row_table := wrap_rows(source)):
        return row_table
    if hasattr(source, "__array__"):
        return wrap_matrix(np.asarray(source))
    if hasattr(source, "read"):
        return open_file_object(source, _DEFAULT_OPTIONS)
    if isinstance(source, Iterable) and not isinstance(source, bytes):
        return _resolve_iterator(iter(source))
    raise InputError(f"A table must be a DataFrame, a 2-D array or a file path, got {type(source).__name__}.")


@contextmanager
def open_resolved_table(source: TableLike) -> Iterator[Table]:
    """Resolve a table, and release its stream on exit. A traceback would keep it open, and block its connection."""
    table = resolve_table(source)
    try:
        yield table
    finally:
        if table.close and table is not source:
            table.close()


def list_partitions(table: Any) -> list[Partition]:
    """Split a table into partitions that Dask workers can read independently."""
    if is_instance_of(table, "dask.dataframe", "DataFrame"):
        return [Partition(f"Partition {index}", delayed) for index, delayed in enumerate(table.to_delayed())]
    if is_instance_of(table, "pyarrow.dataset", "FileSystemDataset"):
        try:
            return [
                Partition(fragment.path, partial(wrap_arrow_dataset, fragment, table.schema))
                for fragment in table.get_fragments()
            ]
        except ValueError:
            raise InputError("With a client, a pyarrow dataset must have no filter; save the rows first.") from None
    if isinstance(table, Table) and table.partitions:
        return [
            Partition(name, partial(_open_with_categorical, source, table.categorical))
            for name, source in table.partitions
            if callable(source)
        ]
    if (
        isinstance(table, Iterable)
        and not isinstance(table, str | Mapping)
        and not hasattr(table, "shape")
        and not hasattr(table, "read")
    ):
        table = list(table)
        if not _get_paths(table):
            return [partition for item in table for partition in list_partitions(item)]
    if paths := _get_paths(table):
        return list_file_partitions(paths, _DEFAULT_OPTIONS)[0]
    raise InputError(
        f"With a client, table must be files or a Dask DataFrame, got a {type(table).__name__}; "
        "save it, or use dask.dataframe.from_pandas."
    )


def list_source_paths(table: Any) -> list[Location]:
    """List the files that a table is known to be read from."""
    if isinstance(table, list | tuple):
        return [path for item in table if not isinstance(item, list | tuple) for path in list_source_paths(item)]
    if isinstance(table, Table):
        return list(table.source_paths)
    if is_instance_of(table, "pyarrow.dataset", "FileSystemDataset"):
        return list(map(Path, table.files))
    location = getattr(table, "name", None) if isinstance(table, io.IOBase) else table
    return list_files(location) if _is_path(location) else []


def _resolve_iterator(sources: Iterator[TableLike]) -> Table:
    if (first_source := next(sources, None)) is None:
        raise InputError("The table is empty; it needs at least one row.")
    # The types of Hive columns depend on all the paths. Other iterators may produce each file on demand.
    if _is_path(first_source) and is_hive_directory(to_location(first_source).parent.name):
        sources = iter(remaining := list(sources))
        if paths := _get_paths([first_source, *remaining]):
            return open_files(paths, _DEFAULT_OPTIONS)
    non_empty_sources = itertools.filterfalse(_is_empty_file, itertools.chain([first_source], sources))
    first_table = resolve_table(next(non_empty_sources, first_source))
    return concatenate_tables(first_table, lambda: map(resolve_table, non_empty_sources), first_table.names)


def _open_with_categorical(open_partition: Callable[[], Table], categorical: Sequence[ColumnName]) -> Table:
    return replace(open_partition(), categorical=categorical)


def _get_paths(source: object) -> Sequence[StrPath]:
    """Return the paths of a path or of a list of paths, and none for any other input."""
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    return items if all(map(_is_path, items)) else []


def _is_path(source: object) -> TypeIs[StrPath]:
    return isinstance(source, str | os.PathLike)


def _is_empty_file(source: object) -> bool:
    return _is_path(source) and (path := to_location(source)).is_file() and not path.stat().st_size
