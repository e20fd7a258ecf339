"""container.md: the superblock, the manifest and the sections, all verified on opening."""

import itertools
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import msgpack

from .errors import CorruptFileError, UnsupportedVersionError, check_rule

MAGIC = b"\x89BPF\r\n\x1a\n"
EXTENSIONS_FLAG = 0x2
COMMIT_RECORD = struct.Struct("<QQIIIIII")


class Commit(NamedTuple):
    generation: int
    length: int
    manifest_length: int
    manifest_checksum: int
    body_checksum: int
    reader_flags: int
    writer_flags: int
    checksum: int


class Section(NamedTuple):
    offset: int
    length: int
    block_bits: int
    checksum: int


def reject_extension(code: int, payload: bytes) -> NoReturn:
    raise CorruptFileError(f"unexpected msgpack extension type {code} in a record")


def unpack_record(
    data: bytes, max_size: int = 2**31, ext_hook: Callable[[int, bytes], object] = reject_extension
) -> Any:
    size, inflater = int.from_bytes(data[:4], "little"), zlib.decompressobj(-15)
    check_rule(size <= max_size, f"a record must inflate to at most {max_size} bytes, got {size}")
    check_rule(len(data) >= (size - 2**21) // 32, f"{len(data)} bytes are too few for a record of size {size}")
    try:
        inflated = inflater.decompress(data[4:], size + 1)
    except zlib.error as error:
        raise CorruptFileError(f"invalid deflate stream in a record: {error}") from error
    is_complete = len(inflated) == size and inflater.eof and not inflater.unused_data
    check_rule(is_complete, f"a record must inflate to exactly its declared size, {size}")
    return msgpack.unpackb(inflated, ext_hook=ext_hook, strict_map_key=False)


class Container:
    def __init__(self, data: bytes) -> None:
        check_rule(data[:8] == MAGIC and len(data) >= 12, "the file must start with the preamble")
        version, record_count = struct.unpack_from("<HH", data, 8)
        if version > 1:
            raise UnsupportedVersionError(f"container version {version}, expected at most 1; upgrade the reader")
        check_rule(version == 1, f"the container version must be 1, got {version}")
        check_rule(record_count in (1, 2), f"the number of commit records must be 1 or 2, got {record_count}")
        self.data, self.is_growable = data, record_count == 2
        self.record_offsets = (12, 4096)[:record_count]
        self.body_start = 4136 if self.is_growable else 52

        commit = self.find_current_commit()
        check_rule(zlib.crc32(data[self.body_start : commit.length]) == commit.body_checksum, "body checksum mismatch")
        manifest_start = commit.length - commit.manifest_length
        check_rule(manifest_start >= self.body_start, "the manifest must be inside the body")
        packed_manifest = data[manifest_start : commit.length]
        check_rule(zlib.crc32(packed_manifest) == commit.manifest_checksum, "manifest checksum mismatch")
        self.sections: set[Section] = set()
        self.manifest = unpack_record(packed_manifest, 2**26, self.register_section)

        extents = [(section.offset, self.verify_section(section)) for section in sorted(self.sections)]
        for (_, end), (offset, _) in itertools.pairwise([(0, self.body_start), *extents, (manifest_start, 0)]):
            check_rule(end <= offset, "sections must not overlap each other, the superblock or the manifest")

    def find_current_commit(self) -> Commit:
        data = self.data
        check_rule(len(data) >= self.body_start, "the superblock is truncated")
        records = [data[offset : offset + COMMIT_RECORD.size] for offset in self.record_offsets]
        valid_commits = []
        for record in records:
            commit = Commit(*COMMIT_RECORD.unpack(record))
            if zlib.crc32(data[:12] + record[:36]) == commit.checksum:
                valid_commits.append(commit)
        check_rule(valid_commits, "no commit record is valid")
        commit = max(valid_commits, key=lambda commit: commit.generation)
        if commit.reader_flags & ~EXTENSIONS_FLAG:
            raise UnsupportedVersionError(f"unknown reader flags {commit.reader_flags:#x}; upgrade the reader")
        has_tail = len(data) > commit.length
        check_rule(
            len(data) == commit.length or (has_tail and self.is_growable),
            f"the file has {len(data)} bytes, expected {commit.length}",
        )
        check_rule(has_tail or len(set(records)) == 1, "the commit records must be equal if there is no tail")
        check_rule(not self.is_growable or not any(data[52:4096]), "the bytes between commit records must be zero")
        return commit

    def register_section(self, code: int, payload: bytes) -> Section:
        """Decode a section reference in the manifest, and add it to `sections`."""
        check_rule(code == 1, f"the msgpack extension type must be 1, got {code}")
        section = Section(*msgpack.unpackb(payload))
        is_valid = all(type(value) is int and value >= 0 for value in section)
        check_rule(is_valid, "a section reference must be four non-negative integers")
        self.sections.add(section)
        return section

    def verify_section(self, section: Section) -> int:
        """Verify the checksums of `section`, and return its end offset, including its checksum table."""
        check_rule(6 <= section.block_bits <= 30, f"block_bits must be from 6 to 30, got {section.block_bits}")
        check_rule(not self.is_growable or section.offset % 64 == 0, "a section must start at a multiple of 64")
        data, block_size, end = self.read_section(section), 2**section.block_bits, section.offset + section.length
        if section.length <= block_size:
            check_rule(zlib.crc32(data) == section.checksum, "section checksum mismatch")
            return end
        checksums = [zlib.crc32(data[start : start + block_size]) for start in range(0, len(data), block_size)]
        table = self.data[end : end + 4 * len(checksums)]
        check_rule(table == struct.pack(f"<{len(checksums)}I", *checksums), "block checksum mismatch")
        check_rule(zlib.crc32(table) == section.checksum, "section checksum mismatch")
        return end + len(table)

    def read_section(self, section: Section) -> bytes:
        return self.data[section.offset : section.offset + section.length]

    def read_record(self, section: Section) -> Any:
        return unpack_record(self.read_section(section))
