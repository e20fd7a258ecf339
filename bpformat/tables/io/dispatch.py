"""Detection of a file's format, and dispatch to the reader of that format."""

import contextlib
import itertools
import lzma
import re
import shutil
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa

from bpformat._utils.filesystem import open_for_reading
from bpformat._utils.storage import Location, RemotePath, to_location
from bpformat.container import MAGIC
from bpformat.errors import Error, InputError
from bpformat.tables.chunks import Chunk
from bpformat.tables.io.arrow import read_ipc, read_parquet
from bpformat.tables.io.ndarrays import read_hdf5, read_npy, read_npz
from bpformat.tables.io.text import ZIP_MAGIC, iter_text_blocks, open_decompressed
from bpformat.tables.parsing.options import ReadOptions
from bpformat.tables.table import Table
from bpformat.typing import TableFormat

_ZIP_SUFFIXES = (".zip", ".npz")
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zstd|zip)$")
_FORMATS_BY_SUFFIX: dict[str, TableFormat] = {
    **{".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".arff": "arff"},
    **{".libsvm": "libsvm", ".svm": "libsvm", ".parquet": "parquet", ".feather": "arrow", ".arrow": "arrow"},
    **{".arrows": "arrow", ".npy": "npy", ".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5"},
}
# No text starts with one of these signatures. 0x15 starts the Thrift structure that follows Parquet's magic.
_FORMATS_BY_SIGNATURE: dict[bytes, TableFormat] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "npy",
    b"\x89HDF": "hdf5",
    b"MATLAB 7.3 MAT-file": "hdf5",
    b"\xd0\xcf\x11\xe0": "excel",
}
_ERRORS_BY_SIGNATURE = {
    MAGIC: "is a bpformat file, not a table; open it, or export or decode it to a table first",
    b"SQLite format 3\0": "is a SQLite database; pass the result of a query, such as from pandas.read_sql",
    b"MATLAB 5.0 MAT-file": "is a MATLAB file older than version 7.3; save it with -v7.3, or use scipy.io.loadmat",
}
_FALSE_BZIP2_START = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")
_JSON_ARRAY_START = re.compile(r'\s*\[[\s\[]*\{\s*"')
_NUMBER = r"[-+]?[\d.]+([eE][-+]?\d+)?"
_TEXT_STARTS: dict[TableFormat, re.Pattern[str]] = {
    "jsonl": re.compile(r'\s*\{\s*"'),
    "arff": re.compile(r"(\s*%.*\n)*\s*@relation\b", re.IGNORECASE),
    "libsvm": re.compile(
        rf"(\s*#.*\n)*(\s*{_NUMBER}[ \t]*\n)*\s*({_NUMBER})?"
        rf"([ \t]+qid:\d+)?([ \t]+\d+:{_NUMBER})+[ \t]*(#.*)?(\n|$)"
    ),
}


def open_table(path: Location | None, display_name: str, options: ReadOptions) -> Table:
    """Open the file at `path`, or standard input for None."""
    with translate_errors(display_name, path):
        table = _dispatch_file(path, display_name, options)
    if options.names:
        if len(options.names) not in (len(table.names), len(table.data_names)):
            raise InputError(
                f"{display_name} has {len(table.data_names)} columns, but names= has {len(options.names)}.", path=path
            )
        names = [*options.names, *table.names[len(options.names) :]]
        table = replace(
            table, names=names, index_columns=[names[table.find_column(name)] for name in table.index_columns]
        )
    size = path.stat().st_size if path is not None and path.is_file() else None
    read_chunks = partial(_iter_chunks, table, display_name, path)
    return replace(table, read=read_chunks, display_name=display_name, source_bytes=size, path=path)


def open_file_object(stream: IO[bytes] | IO[str], options: ReadOptions) -> Table:
    name = getattr(stream, "name", None)
    source_paths = [to_location(name).absolute()] if isinstance(name, str) and name else []
    display_name = source_paths[0].name if source_paths else "The file object"
    return replace(_open_copy(stream, display_name, options), path=None, source_paths=source_paths)


def _open_copy(stream: IO[bytes] | IO[str], display_name: str, options: ReadOptions) -> Table:
    """Copy the rest of `stream` to a temporary file, which lasts as long as the table, so that any reader applies."""

    def read_chunks(positions: Sequence[int]) -> Iterator[Chunk]:
        return iter(table.read(positions))

    path = Path(tempfile.mkdtemp(prefix="bpformat-"), display_name)
    weakref.finalize(read_chunks, shutil.rmtree, path.parent, ignore_errors=True)
    with translate_errors(display_name, None), path.open("wb") as copy:
        while block := stream.read(1 << 20):
            if isinstance(block, str):
                block, options = block.encode(), replace(options, encoding=None)
            copy.write(block)
    table = open_table(path, display_name, options)
    return replace(table, read=read_chunks)


def _iter_chunks(table: Table, display_name: str, path: Location | None, positions: Sequence[int]) -> Iterator[Chunk]:
    with translate_errors(display_name, path):
        yield from table.read(positions)


def _dispatch_file(path: Location | None, display_name: str, options: ReadOptions) -> Table:
    """Choose a reader by `options.format`, or else by a binary signature, the suffix and the text, in that order."""
    if path is None:
        return _dispatch_text(lambda: sys.stdin.buffer, display_name, options, is_repeatable=False)
    suffix_format = _FORMATS_BY_SUFFIX.get(Path(_COMPRESSION_SUFFIX.sub("", path.name.lower())).suffix)
    if not path.is_file():  # A pipe, or a nonexistent path, for which `open` raises the error.
        options = replace(options, format=options.format or suffix_format)
        return _dispatch_text(lambda: path.open("rb"), display_name, options, is_repeatable=False)
    with open_for_reading(path) as stream:
        magic = stream.read(32) or b""
    for signature, message in _ERRORS_BY_SIGNATURE.items():
        if magic.startswith(signature):
            raise InputError(f"{display_name} {message}.")
    signature_format = next((name for start, name in _FORMATS_BY_SIGNATURE.items() if magic.startswith(start)), None)
    if magic.startswith(ZIP_MAGIC) and path.suffix.lower() not in _ZIP_SUFFIXES:
        signature_format = "excel"
    match format := options.format or signature_format or suffix_format:
        case "parquet":
            return read_parquet(path)
        case "arrow":
            return read_ipc(path)
        case "npy" | "npz" | "hdf5" | "excel":
            if isinstance(path, RemotePath):
                return _open_copy(path.open("rb"), path.name, replace(options, names=[]))
            return _read_local_file(path, format, options)
    open_stream = partial(open_decompressed, path, b"" if _FALSE_BZIP2_START.match(magic) else magic)
    return _dispatch_text(open_stream, display_name, replace(options, format=format), is_repeatable=True)


def _read_local_file(path: Path, format: TableFormat, options: ReadOptions) -> Table:
    """Call one of the readers that map their file, or seek all over it."""
    match format:
        case "npy":
            return read_npy(path)
        case "npz":
            return read_npz(path, options.keys)
        case "hdf5":
            return read_hdf5(path, options.keys)
        case _:
            from bpformat.tables.io.excel import read_workbook

            return read_workbook(path, options)


def _dispatch_text(
    open_stream: Callable[[], IO[bytes]], display_name: str, options: ReadOptions, *, is_repeatable: bool
) -> Table:
    """Choose a reader by `options.format`, or else by the first block of text."""
    blocks = iter_text_blocks(open_stream, options.encoding)
    if options.format not in (None, "csv", *_TEXT_STARTS):
        open_stream().close()
        raise InputError(f"{display_name} is a pipe, but the format {options.format!r} needs a file; save it first.")
    first_block = next(blocks, "")
    if "\0" in first_block:
        raise InputError(
            f"{display_name} is not in a supported table format; if it is text, pass its encoding=, such as 'utf-16'."
        )
    if options.format != "csv" and _JSON_ARRAY_START.match(first_block):
        raise InputError(
            f"{display_name} is JSON with a top-level array; save it as JSON Lines, or load it with pandas."
        )
    text = first_block.replace("\r", "\n")
    formats = (name for name, start in _TEXT_STARTS.items() if options.sep is None and start.match(text))
    format = options.format or next(formats, "csv")
    if format == "jsonl":
        from bpformat.tables.io.jsonl import read_jsonl

        if is_repeatable:
            blocks.close()
            return read_jsonl(lambda: iter_text_blocks(open_stream, options.encoding), display_name)
        return read_jsonl([first_block, *blocks].copy, display_name)
    if format == "arff":
        from bpformat.tables.io.arff import read_arff

        return read_arff(first_block + "".join(blocks), display_name, options)
    if format == "libsvm":
        from bpformat.tables.io.libsvm import read_libsvm

        return read_libsvm(first_block + "".join(blocks), display_name)

    from bpformat.tables.io.delimited import read_delimited

    def reread_remaining_blocks() -> Iterator[str]:
        return itertools.islice(iter_text_blocks(open_stream, options.encoding), 1, None)

    if not is_repeatable:
        return read_delimited(first_block, lambda: blocks, display_name, options, is_repeatable=False)
    blocks.close()  # The table must not refer to the generator, so that it can be pickled for Dask.
    return read_delimited(first_block, reread_remaining_blocks, display_name, options, is_repeatable=True)


@contextlib.contextmanager
def translate_errors(display_name: str, path: Location | None) -> Iterator[None]:
    """Convert the exceptions of third-party readers to a one-line `InputError`, and set `path` on the readers' own."""
    try:
        yield
    except Error as error:
        error.path = error.path or (None if path is None else str(path))
        raise
    except UnicodeError as error:
        raise InputError(
            f"{display_name} is not {getattr(error, 'encoding', 'Unicode')} text; "
            "pass its encoding=, such as 'cp1252' or 'utf-16'.",
            path=path,
        ) from None
    except (ValueError, EOFError, OSError, pa.ArrowException, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(f"{display_name} cannot be read: {' '.join(str(error).split())[:300]}", path=path) from None
