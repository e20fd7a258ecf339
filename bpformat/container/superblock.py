"""The superblock: the preamble and the commit records, which are the only bytes that are ever overwritten."""

import os
import struct
import zlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bpformat._utils.filesystem import RawFile
from bpformat.errors import CorruptFileError, UnsupportedVersionError
from bpformat.typing import StrPath

MAGIC = b"\x89BPF\r\n\x1a\n"
VERSION = 1
EXTENSIONS_FLAG = 0x2
"""The file has lossless columns, missing labels, a matrix rule, a blend, patches or a staged state."""
KNOWN_READER_FLAGS = EXTENSIONS_FLAG
KNOWN_WRITER_FLAGS = 0

_PREAMBLE = struct.Struct("<8sHH")  # Magic, version, commit record count.
_COMMIT = struct.Struct("<QQIIIII")
RECORD_SIZE = _COMMIT.size + 4


class Commit(NamedTuple):
    """The fields of a commit record. The manifest is at the end of the `length` committed bytes."""

    generation: int
    length: int
    manifest_length: int
    manifest_checksum: int
    body_checksum: int
    reader_flags: int = 0
    writer_flags: int = 0


@dataclass(frozen=True)
class FileKind:
    """The commit record offsets and the section alignment of a fixed or a growable file."""

    record_offsets: tuple[int, ...]
    alignment: int

    @property
    def preamble(self) -> bytes:
        return _PREAMBLE.pack(MAGIC, VERSION, len(self.record_offsets))

    @property
    def body_start(self) -> int:
        return self.record_offsets[-1] + RECORD_SIZE

    def pack_commit(self, commit: Commit) -> bytes:
        fields = _COMMIT.pack(*commit)
        return fields + zlib.crc32(self.preamble + fields).to_bytes(4, "little")

    def unpack_commit(self, record: bytes) -> Commit | None:
        """Parse a commit record, or return None on a checksum mismatch."""
        commit = Commit(*_COMMIT.unpack_from(record))
        return commit if self.pack_commit(commit) == record else None

    def pack_superblock(self, records: list[bytes]) -> bytes:
        data = self.preamble
        for offset, record in zip(self.record_offsets, records, strict=True):
            data = data.ljust(offset, b"\0") + record
        return data


FIXED = FileKind((_PREAMBLE.size,), alignment=1)
GROWABLE = FileKind((_PREAMBLE.size, 4096), alignment=64)
_KIND_BY_RECORD_COUNT = {len(kind.record_offsets): kind for kind in (FIXED, GROWABLE)}


@dataclass(frozen=True)
class Superblock:
    """The state of the superblock at one point in time."""

    kind: FileKind
    commit: Commit
    stale_offsets: list[int]
    """The offsets of the commit records that differ from `commit`."""
    has_tail: bool
    """Whether bytes follow the committed length, which means that a writer is active or was interrupted."""
    has_clean_padding: bool


def read_superblock(file: RawFile) -> Superblock:
    path = str(file.name)
    data, file_size = _read_stable_prefix(file)
    kind = _parse_preamble(data, path)
    if len(data) < kind.body_start:
        raise CorruptFileError(
            f"truncated to {len(data)} bytes, inside the {kind.body_start}-byte superblock", path=path
        )
    records = [data[offset : offset + RECORD_SIZE] for offset in kind.record_offsets]
    commits = [kind.unpack_commit(record) for record in records]
    latest = max(filter(None, commits), key=lambda commit: commit.generation, default=None)
    if latest is None:
        raise CorruptFileError("no commit record has a valid checksum", path=path)
    reject_unknown_flags(path, latest.reader_flags & ~KNOWN_READER_FLAGS, "reader")
    if file_size < latest.length:
        raise CorruptFileError(f"truncated to {file_size} bytes, expected {latest.length}", path=path)
    if file_size > latest.length and kind is FIXED:
        raise CorruptFileError(f"trailing data: the size is {file_size} bytes, expected {latest.length}", path=path)
    if latest.length - latest.manifest_length < kind.body_start:
        raise CorruptFileError(
            f"a manifest of {latest.manifest_length} bytes cannot end at offset {latest.length}", path=path
        )
    return Superblock(
        kind,
        latest,
        stale_offsets=[offset for offset, commit in zip(kind.record_offsets, commits, strict=True) if commit != latest],
        has_tail=file_size > latest.length,
        has_clean_padding=data.startswith(kind.pack_superblock(records)),
    )


def reject_unknown_flags(path: StrPath, unknown_flags: int, role: Literal["reader", "writer"]) -> None:
    if unknown_flags:
        raise UnsupportedVersionError(f"unknown {role} feature flags {unknown_flags:#x}", path=path)


def _read_stable_prefix(file: RawFile) -> tuple[bytes, int]:
    """Return the superblock bytes and the file size, retrying until no writer changes those bytes in between."""
    previous_data, file_size = None, 0
    while True:
        file.seek(0)
        data = file.read(GROWABLE.body_start) or b""
        if data == previous_data:
            return data, file_size
        previous_data, file_size = data, file.seek(0, os.SEEK_END)


def _parse_preamble(data: bytes, path: StrPath) -> FileKind:
    magic = data[: len(MAGIC)]
    if not magic or not MAGIC.startswith(magic):
        reason = f"it starts with {magic!r}" if magic else "it is empty"
        raise CorruptFileError(reason, path=path, summary="is not a .bitpaths file")
    if len(data) < _PREAMBLE.size:
        raise CorruptFileError(f"truncated to {len(data)} bytes, inside the preamble", path=path)
    _, version, record_count = _PREAMBLE.unpack_from(data)
    if version > VERSION:
        raise UnsupportedVersionError(f"container version {version}, expected at most {VERSION}", path=path)
    if version < 1 or record_count not in _KIND_BY_RECORD_COUNT:
        raise CorruptFileError(f"invalid preamble with version {version} and {record_count} commit records", path=path)
    return _KIND_BY_RECORD_COUNT[record_count]
