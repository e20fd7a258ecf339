"""Decompression and decoding of a text file into blocks of complete rows."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zipfile
from collections.abc import Callable, Generator, Iterator
from typing import IO, cast

import pyarrow as pa

from bpformat._utils.filesystem import get_reader_source
from bpformat._utils.storage import Location
from bpformat.errors import InputError

ZIP_MAGIC = b"PK\x03\x04"

_FIRST_BLOCK_CHARACTERS = 1 << 18
_BLOCK_CHARACTERS = 1 << 23
_MIN_FIRST_BLOCK_LINES = 20
_WIDE_BLOCK_ROWS = 2000
_MAX_QUOTED_LINES = 100_000


def open_decompressed(path: Location, magic: bytes) -> IO[bytes]:
    """Open a file that starts with `magic`, and decompress it if it is gzip, bzip2, xz, zstd or zip."""
    source = get_reader_source(path)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(source))
    if magic.startswith(b"BZh"):
        return bz2.open(source)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.open(source)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        return io.BufferedReader(pa.input_stream(source, "zstd"))  # type: ignore[type-var]
    return _open_zip_member(path) if magic.startswith(ZIP_MAGIC) else path.open("rb")


def _open_zip_member(path: Location) -> IO[bytes]:
    with zipfile.ZipFile(get_reader_source(path)) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise InputError(f"{path.name} contains {len(members)} files, expected 1; extract it and pass one of them.")
        return archive.open(members[0])


def iter_text_blocks(open_stream: Callable[[], IO[bytes]], encoding: str | None) -> Generator[str]:
    """Open and decode a stream, and yield blocks of complete rows. The first block is small, for format detection."""
    try:
        codec = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise InputError(
            f"encoding must be a known codec, such as 'utf-8', 'cp1252' or 'utf-16', got {encoding!r}."
        ) from None
    with io.TextIOWrapper(open_stream(), "utf-8-sig" if codec == "utf-8" else codec, newline="") as stream:
        yield from _split_blocks(stream)


def count_lines(text: str) -> int:
    """Count the line endings, which are not translated because a quoted cell must keep its own."""
    return text.count("\n") or text.count("\r")


def _split_blocks(stream: IO[str]) -> Iterator[str]:
    """Yield blocks that end at a line break outside quotes, unless a quote is never closed."""
    block_size, is_first_block = _FIRST_BLOCK_CHARACTERS, True
    while block := stream.read(block_size) + stream.readline():
        lines = [block]
        # In a wide table the header can fill the first block, and inference also needs data rows.
        if is_first_block and count_lines(block) < _MIN_FIRST_BLOCK_LINES:
            lines += itertools.islice(iter(stream.readline, ""), _MIN_FIRST_BLOCK_LINES)
        is_in_quotes = '"' in block and sum(line.count('"') for line in lines) % 2
        while is_in_quotes and len(lines) < _MAX_QUOTED_LINES and (line := stream.readline()):
            lines.append(line)
            is_in_quotes ^= line.count('"') % 2
        block = "".join(lines)
        yield block
        if is_first_block:  # Long rows get large blocks, to amortize the per-column overhead of each block.
            wide_block_size = _WIDE_BLOCK_ROWS * len(block) // (1 + count_lines(block))
            block_size, is_first_block = max(_BLOCK_CHARACTERS, min(wide_block_size, 8 * _BLOCK_CHARACTERS)), False
