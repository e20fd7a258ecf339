"""Chunked output of results: CSV to standard output, or a file in the format that its suffix indicates."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import BinaryIO, cast

import pyarrow as pa
import pyarrow.compute as pc

from bpformat._utils.atomic_write import atomic_write
from bpformat._utils.storage import to_location
from bpformat.errors import InputError
from bpformat.tables.io.delimited_writer import Frame, write_delimited
from bpformat.typing import StrPath

ARROW_SUFFIXES = (".parquet", ".feather")


def write_frames(
    frames: Iterable[Frame], path: StrPath | None, *, overwrite: bool = False, escape_formulas: bool = True
) -> None:
    """Write DataFrames or Arrow tables with the same columns as one: atomically to `path`, or to standard output.

    With `escape_formulas`, CSV and TSV text that a spreadsheet would evaluate is prefixed with an apostrophe.
    """
    write_text = partial(write_delimited, escape_formulas=escape_formulas)
    if path is None or str(path) == "-":
        sys.stdout.flush()
        write_text(iter(frames), sys.stdout.buffer, ",")
        return
    writers: dict[str, Callable[[Iterator[Frame], BinaryIO], None]] = {
        ".csv": partial(write_text, separator=","),
        ".tsv": partial(write_text, separator="\t"),
        **{suffix: partial(_write_arrow_frames, suffix=suffix) for suffix in ARROW_SUFFIXES},
        ".xlsx": _write_workbook,
    }
    if (suffix := to_location(path).suffix.lower()) not in writers:
        raise InputError(f"The suffix of {path} must be one of {', '.join(writers)}, got {suffix!r}.", path=path)
    with atomic_write(path, overwrite=overwrite) as file:
        writers[suffix](iter(frames), file)


def write_batches(reader: pa.RecordBatchReader, path: StrPath, *, overwrite: bool = False) -> None:
    """Write Arrow batches atomically and with unchanged types. The suffix of `path` is one of `ARROW_SUFFIXES`."""
    with atomic_write(path, overwrite=overwrite) as file:
        _write_arrow_tables(map(pa.table, reader), reader.schema, file, to_location(path).suffix.lower())


def _write_arrow_frames(frames: Iterator[Frame], file: BinaryIO, suffix: str) -> None:
    tables = map(_to_arrow_table, frames)
    if (first_table := next(tables, None)) is None:
        return
    fields = [field.with_type(_choose_type(first_table[index])) for index, field in enumerate(first_table.schema)]
    schema = pa.schema(fields, first_table.schema.metadata)
    _write_arrow_tables((table.cast(schema) for table in itertools.chain([first_table], tables)), schema, file, suffix)


def _to_arrow_table(frame: Frame) -> pa.Table:
    if isinstance(frame, pa.Table):
        return frame
    return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False)


def _write_arrow_tables(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO, suffix: str) -> None:
    from pyarrow.parquet import ParquetWriter

    dictionaries: dict[int, pa.Array] = {}
    with (
        ParquetWriter(file, schema, compression="zstd")
        if suffix != ".feather"
        else pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True))  # type: ignore[arg-type]
    ) as writer:
        for table in tables:
            writer.write_table(_extend_dictionaries(table, dictionaries))


def _extend_dictionaries(table: pa.Table, dictionaries: dict[int, pa.Array]) -> pa.Table:
    """Re-encode each categorical so that its dictionary extends the previous one, which is all that Feather allows."""
    for position, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            column = cast(pa.DictionaryArray, table.column(position).combine_chunks())
            previous = dictionaries.get(position, column.dictionary)
            dictionary = dictionaries[position] = pa.concat_arrays([previous, column.dictionary]).unique()
            indices = pc.index_in(column.dictionary, dictionary).take(column.indices).cast(field.type.index_type)
            extended = pa.DictionaryArray.from_arrays(indices, dictionary, ordered=field.type.ordered)
            table = table.set_column(position, field, pa.chunked_array([extended]))
    return table


def _choose_type(first_column: pa.ChunkedArray) -> pa.DataType:
    """Return a type that also represents the column's later frames."""
    type = first_column.type
    if isinstance(type, pa.DictionaryType):
        if len(cast(pa.DictionaryArray, first_column.combine_chunks()).dictionary):
            return pa.dictionary(pa.int32(), type.value_type, type.ordered)
        type = type.value_type  # Feather cannot extend an empty dictionary.
    # An object column that is all missing in the first frame has the null type, and can only be text.
    return pa.large_string() if type == pa.null() else type


def _write_workbook(frames: Iterator[Frame], file: BinaryIO) -> None:
    from bpformat.tables.io.excel_writer import write_workbook

    data_frames = (
        frame.to_pandas(integer_object_nulls=True) if isinstance(frame, pa.Table) else frame for frame in frames
    )
    write_workbook(data_frames, file)
