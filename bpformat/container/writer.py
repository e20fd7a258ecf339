"""Container writing: sections, then the manifest, then the commit record that makes them visible."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import numpy as np

from bpformat._utils import filesystem
from bpformat._utils.atomic_write import open_temporary_file
from bpformat.container.section import BLOCK_BITS, Section, compute_checksums
from bpformat.container.serialization import Buffer, pack_manifest, unpack_manifest
from bpformat.container.superblock import FIXED, GROWABLE, Commit, FileKind
from bpformat.errors import CorruptFileError, InputError
from bpformat.typing import Record, StrPath


@contextmanager
def create_container(
    path: StrPath, *, overwrite: bool = False, growable: bool, threads: int | None = 1
) -> Iterator["ContainerWriter"]:
    """Yield a writer whose commit atomically creates `path`. Only a growable file can be updated later."""
    with open_temporary_file(path, overwrite=overwrite) as temporary_file:
        on_commit = (lambda: None) if temporary_file is path else temporary_file.commit
        with open_writer(temporary_file.path, GROWABLE if growable else FIXED, 0, on_commit, threads) as writer:
            yield writer


@contextmanager
def open_writer(
    path: Path, kind: FileKind, generation: int, on_commit: Callable[[], None], threads: int | None
) -> Iterator["ContainerWriter"]:
    """Yield a writer for the empty file `path`. Its commit has `generation + 1`, and then calls `on_commit`."""
    with FileIO(path, "r+") as file:

        def write_commit(commit: Commit) -> None:
            with file:
                filesystem.disk.resize(file, commit.length)  # A failed `add_section` may have written more.
                records = [kind.pack_commit(commit)] * len(kind.record_offsets)
                filesystem.disk.write(file, 0, kind.pack_superblock(records))
            on_commit()

        empty_commit = Commit(generation, kind.body_start, manifest_length=0, manifest_checksum=0, body_checksum=0)
        yield ContainerWriter(file, kind, empty_commit, [], write_commit, threads)


class ContainerWriter:
    """Appends sections to a file after the `previous` commit. It is not thread-safe."""

    def __init__(
        self,
        file: FileIO,
        kind: FileKind,
        previous: Commit,
        sections: list[Section],
        write_commit: Callable[[Commit], None],
        threads: int | None,
    ) -> None:
        self._file, self._threads = file, threads
        self._alignment = kind.alignment
        self._generation = previous.generation
        self._end_offset = previous.length
        self._body_checksum = previous.body_checksum
        self._sections = set(sections)
        self._write_commit = write_commit

    def add_section(self, buffer: Buffer) -> Section:
        """Write bytes, or the elements of an array in C order, without buffering."""
        if isinstance(buffer, np.ndarray):
            data = np.ascontiguousarray(buffer).reshape(-1).view(np.uint8).data
        else:
            data = np.frombuffer(buffer, np.uint8).data
        padding = bytes(-self._end_offset % self._alignment)
        checksum_table, checksum = compute_checksums(data, BLOCK_BITS, self._threads)
        section = Section(self._end_offset + len(padding), len(data), BLOCK_BITS, checksum)
        self._append(padding, data, checksum_table)
        self._sections.add(section)
        return section

    def commit(self, manifest: Record, reader_flags: int = 0) -> None:
        """Commit `manifest` and the sections that it references at any depth. The commit is durable on return."""
        packed = pack_manifest(manifest)
        try:
            _, sections = unpack_manifest(packed)
        except CorruptFileError:
            raise InputError("The manifest cannot be deserialized; use dicts with str keys.") from None
        if foreign_sections := sections - self._sections:
            raise InputError(f"{min(foreign_sections)} belongs to another file; add its bytes to this one.")
        self._append(packed)
        self._generation += 1
        self._write_commit(
            Commit(
                self._generation, self._end_offset, len(packed), zlib.crc32(packed), self._body_checksum, reader_flags
            )
        )

    def _append(self, *buffers: bytes | memoryview) -> None:
        if self._file.closed:
            raise InputError("This writer is closed; create a new one.")
        end_offset, checksum = self._end_offset, self._body_checksum
        for buffer in filter(len, buffers):
            filesystem.disk.write(self._file, end_offset, buffer)
            end_offset, checksum = end_offset + len(buffer), zlib.crc32(buffer, checksum)
        self._end_offset, self._body_checksum = end_offset, checksum
