"""The stored rows that a query may return."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_MAX_CACHE_BYTES = 1 << 28
_MAX_CACHE_ENTRIES = 256


class RowMask(NamedTuple):
    """A bit-packed boolean mask. `bytes` caches its hash, so a mask is a cache key at no cost per row."""

    bits: bytes
    row_count: int
    selected_count: int

    @classmethod
    def from_numpy(cls, mask: np.ndarray) -> "RowMask":
        return cls(np.packbits(mask).tobytes(), len(mask), int(np.count_nonzero(mask)))

    def to_numpy(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.row_count).view(bool)

    def take(self, row_indices: np.ndarray) -> np.ndarray:
        return np.frombuffer(self.bits, np.uint8)[row_indices >> 3] << (row_indices & 7) & 0x80 != 0


def cache_by_size[Result](function: Callable[..., Result], entry_bytes: int) -> Callable[..., Result]:
    """Add an LRU cache of bounded memory. A bound method would form a reference cycle that keeps the file mapped."""
    return lru_cache(max(2, min(_MAX_CACHE_ENTRIES, _MAX_CACHE_BYTES // max(1, entry_bytes))))(function)
