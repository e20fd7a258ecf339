"""Sections: immutable, checksummed byte ranges that a manifest references."""

import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat._utils.parallel import map_parallel

BLOCK_BITS = 20
ALLOWED_BLOCK_BITS = range(6, 31)
_BYTES_PER_TASK = 1 << 22


@dataclass(frozen=True, order=True)
class Section:
    """A byte range in one file. If it spans several blocks, a table of block checksums follows it."""

    offset: int
    length: int
    block_bits: int
    checksum: int
    """The CRC-32 of the checksum table, or of the data if there is no table."""

    @property
    def end(self) -> int:
        """The offset after the data and the checksum table."""
        block_count = -(-self.length >> self.block_bits)
        return self.offset + self.length + (4 * block_count if block_count > 1 else 0)


def compute_checksums(data: memoryview, block_bits: int, threads: int | None) -> tuple[bytes, int]:
    """Return the checksum table and the checksum of a section that contains `data`."""
    block_size = 1 << block_bits
    if len(data) <= block_size:
        return b"", zlib.crc32(data)

    def checksum_blocks(byte_range: slice) -> bytes:
        starts = range(byte_range.start, byte_range.stop, block_size)
        return np.array([zlib.crc32(data[start : start + block_size]) for start in starts], "<u4").tobytes()

    byte_ranges = split_range(len(data), max(block_size, _BYTES_PER_TASK))
    checksum_table = b"".join(map_parallel(checksum_blocks, byte_ranges, threads))
    return checksum_table, zlib.crc32(checksum_table)


def iter_leaves(record: object, leaf_keys: Collection[str] = ()) -> Iterator[tuple[Any, Any, object]]:
    """Yield `(parent, key, value)` for each leaf of nested dicts and lists. Values under `leaf_keys` are leaves too.

    The traversal is iterative, because a stored record can nest more deeply than Python's recursion limit.
    """
    stack = [record] if isinstance(record, dict | list) else []
    while stack:
        parent = stack.pop()
        for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if isinstance(value, dict | list) and key not in leaf_keys:
                stack.append(value)
            else:
                yield parent, key, value


def find_sections(record: object) -> list[Section]:
    """Return every section reference in a manifest or a part of one, including duplicates."""
    return [value for _, _, value in iter_leaves([record]) if isinstance(value, Section)]
