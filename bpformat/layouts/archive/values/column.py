"""A column as one integer index per row, and the values that the indices represent (`spec/values.md`, section 2)."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from bpformat.layouts.archive.floats import BINARY_ENCODING

MAX_GRID_SIZE = 1 << 56


class Storage(IntEnum):
    """What a non-negative index represents."""

    DICTIONARY = 0
    """An entry of a sorted list."""
    GRID = 1
    """The number `base + index`."""
    PLAIN = 2
    """The next string of a list in row order. The index is 0."""


def _create_empty() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass
class Column:
    """A column whose indices range from `-special_count` to `count - 1`. The lowest is null, if there are nulls."""

    storage: int = Storage.GRID
    count: int = 0
    has_nulls: int = 0
    exception_count: int = 0
    base: int = 0
    divisor: int = 1
    encoding: int = BINARY_ENCODING
    is_float32: int = 0
    fill_index: int = 0
    """The index that replaces a negative one in a linear prediction."""
    key_distance: int = 0
    """If positive, the indices are a function of those of the column that many columns earlier."""

    indices: np.ndarray = field(default_factory=_create_empty)
    """int64[row_count]"""
    entries: np.ndarray = field(default_factory=_create_empty)
    """int64: the numbers of a dictionary, or the byte lengths of text values."""
    exceptions: np.ndarray = field(default_factory=_create_empty)
    """int64[exception_count]: the bits of the values with indices -1, -2 and so on, which are not numbers."""
    blob: bytes = b""
    """The uncompressed text, or the low bytes of the other values, one byte position at a time."""
    is_text: bool = False

    HEADER_SIZE = 10

    @property
    def header(self) -> list[int]:
        """The stored attributes, in the order of the constructor's parameters."""
        return [int(value) for value in list(vars(self).values())[: self.HEADER_SIZE]]

    @property
    def special_count(self) -> int:
        return self.has_nulls + self.exception_count

    @property
    def index_count(self) -> int:
        return self.special_count + self.count

    @property
    def dictionary(self) -> np.ndarray:
        """The number of each non-negative index, or an empty array if it is `base + index`."""
        return self.entries if self.storage == Storage.DICTIONARY and not self.is_text else self.entries[:0]

    def to_numbers(self, indices: np.ndarray) -> np.ndarray:
        """Return the numbers of non-negative `indices`."""
        return self.dictionary[indices] if len(self.dictionary) else indices + self.base

    @property
    def is_modeled(self) -> bool:
        """Whether the indices are coded row by row."""
        return self.index_count > 1 and not self.key_distance
