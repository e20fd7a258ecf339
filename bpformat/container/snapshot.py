"""Container reading: one memory-mapped commit of a file."""

import hashlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.filesystem import RawFile, open_for_reading
from bpformat._utils.mapped_file import map_file
from bpformat.container.section import Section, compute_checksums
from bpformat.container.serialization import unpack_manifest
from bpformat.container.superblock import GROWABLE, RECORD_SIZE, read_superblock
from bpformat.errors import CorruptFileError, attribute_corruption_to
from bpformat.typing import StrPath


class Snapshot:
    """The latest commit at the time of opening. It takes no lock, and later writes do not affect it.

    `size` is the committed length. `commit_id` is a digest of the commit record and the manifest, which contain every
    checksum. It is machine-independent, and equal only for copies of the same commit.
    """

    def __init__(self, path: StrPath, *, threads: int | None = None) -> None:
        self.threads = threads
        with open_for_reading(path) as file:
            self._load(file)

    @classmethod
    def from_file(cls, file: RawFile, threads: int | None) -> Self:
        snapshot = cls.__new__(cls)
        snapshot.threads = threads
        snapshot._load(file)
        return snapshot

    def _load(self, file: RawFile) -> None:
        self.superblock = read_superblock(file)
        commit = self.superblock.commit
        self.generation = commit.generation
        self.size = commit.length
        self._latest_commit = commit
        self._verified_sections: set[Section] = set()
        self._mapped_file = map_file(file, self.size)
        self.path, self.inode = self._mapped_file.path, self._mapped_file.inode
        try:
            self._read_manifest()
        except BaseException:
            self.close()
            raise

    def _read_manifest(self) -> None:
        commit = self.superblock.commit
        manifest_start = self.size - commit.manifest_length
        packed_manifest = bytes(self._mapped_file.view(manifest_start, self.size))
        if zlib.crc32(packed_manifest) != commit.manifest_checksum:
            self._reject_checksum("manifest checksum mismatch")
        with attribute_corruption_to(self.path):
            self.manifest, self._sections = unpack_manifest(packed_manifest)
        self._check_section_offsets(manifest_start)
        self._mapped_file.declare_ranges(self._iter_boundaries(manifest_start))
        digest = hashlib.sha256(self.superblock.kind.pack_commit(commit))
        digest.update(packed_manifest)
        self.commit_id = digest.hexdigest()[:32]

    def list_sections(self) -> list[Section]:
        """Return the distinct sections that the manifest references, in file order."""
        return sorted(self._sections)

    def read(self, section: Section) -> NDArray[np.uint8]:
        """Return a read-only, zero-copy view of a section. Its checksum is verified on the first call."""
        stored_bytes = self._view_section(section)
        # No lock: a race only repeats the verification, whereas a lock could be held across a fork, or deadlock
        # when its holder waits for pool threads that are blocked on it.
        if section not in self._verified_sections:
            self._verify_section(section, stored_bytes)
            if isinstance(self.path, Path):  # The next view of an object may be another download.
                self._verified_sections.add(section)
        return np.frombuffer(stored_bytes, np.uint8, section.length)

    def read_unverified(self, section: Section) -> NDArray[np.uint8]:
        """Return a view like `read`, for a caller that verifies the few bytes it uses with separate checksums."""
        return np.frombuffer(self._view_section(section), np.uint8, section.length)

    def verify(self) -> None:
        """Verify every committed byte, including padding and unreferenced data from earlier commits."""
        superblock = self.superblock
        if not superblock.has_clean_padding:
            raise CorruptFileError("nonzero padding between the commit records", path=self.path)
        if superblock.stale_offsets and not superblock.has_tail:
            raise CorruptFileError(
                f"the commit record at offset {superblock.stale_offsets[0]} differs from its mirror", path=self.path
            )
        self._mapped_file.discard_cache()
        for section in self.list_sections():
            self._verify_section(section, self._view_section(section))
        if not self._has_valid_body():
            raise CorruptFileError("checksum mismatch in the bytes between sections", path=self.path)

    def require_unmodified(self) -> None:
        """Raise `CorruptFileError` if the committed bytes were overwritten or truncated since they were mapped."""
        self._mapped_file.require_unmodified(self._is_intact)

    def release_pages(self) -> None:
        """See `MappedFile.release_pages`."""
        self._mapped_file.release_pages()

    def close(self) -> None:
        """Release the memory map. It is unmapped when the last view of it is freed."""
        self._mapped_file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _view_section(self, section: Section) -> memoryview:
        """Return the data and the checksum table."""
        if not isinstance(section, Section) or section not in self._sections:
            raise CorruptFileError(f"{section!r:.100} is not a section of this file", path=self.path)
        return self._mapped_file.view(section.offset, section.end)

    def _iter_boundaries(self, manifest_start: int) -> Iterator[int]:
        """Yield the aligned offsets that separate the sections from each other and from unreferenced data."""
        for section in self.list_sections():
            yield section.offset
            yield min(section.end + -section.end % self.superblock.kind.alignment, manifest_start)

    def _has_valid_body(self) -> bool:
        checksum = 0
        for data in self._mapped_file.iter_views(self.superblock.kind.body_start, self.size):
            checksum = zlib.crc32(data, checksum)
        return checksum == self.superblock.commit.body_checksum

    def _is_intact(self, may_be_edited: bool) -> bool:
        commit, buffer = self.superblock.commit, self._mapped_file.view(0, self.size)
        # The manifest contains the checksum of every section, so no other file has it at this offset.
        if zlib.crc32(buffer[self.size - commit.manifest_length :]) != commit.manifest_checksum:
            return False
        if self.superblock.kind is GROWABLE:
            # Writing the record of a later commit keeps the file size too, and must not cost a verification.
            records = [bytes(buffer[offset : offset + RECORD_SIZE]) for offset in GROWABLE.record_offsets]
            oldest, newest = sorted(GROWABLE.unpack_commit(record) or commit for record in records)
            previous, self._latest_commit = self._latest_commit, max(oldest, commit)
            if newest > previous and newest.length > previous.length:
                return True
        return not may_be_edited or self._has_valid_body()

    def _check_section_offsets(self, manifest_start: int) -> None:
        kind = self.superblock.kind
        min_offset = kind.body_start
        for section in self.list_sections():
            if section.offset < min_offset or section.end > manifest_start or section.offset % kind.alignment:
                raise CorruptFileError(
                    f"a section of {section.length} bytes has the invalid offset {section.offset}", path=self.path
                )
            min_offset = section.end

    def _verify_section(self, section: Section, stored_bytes: memoryview) -> None:
        checksum_table, checksum = compute_checksums(stored_bytes[: section.length], section.block_bits, self.threads)
        if checksum != section.checksum or checksum_table != bytes(stored_bytes[section.length :]):
            self._reject_checksum(f"checksum mismatch in the {section.length} bytes at offset {section.offset}")

    def _reject_checksum(self, reason: str) -> NoReturn:
        self._mapped_file.discard_cache()  # Only the download may be corrupt.
        raise CorruptFileError(reason, path=self.path)
