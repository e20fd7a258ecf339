"""NumPy array and index helpers."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

_CACHE_LINE_BYTES = 64


def split_range(length: int, step: int) -> list[slice]:
    """Split `range(length)` into consecutive slices of at most `step` items."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def lengths_to_offsets(lengths: ArrayLike) -> NDArray[np.int64]:
    """Return the start of each of some consecutive ranges, followed by the end of the last."""
    return np.cumulative_sum(np.asarray(lengths), dtype=np.int64, include_initial=True)


def select_range(sorted_indices: np.ndarray, start: int, length: int) -> np.ndarray:
    """Return the indices in `range(start, start + length)`, relative to `start`."""
    return sorted_indices[slice(*np.searchsorted(sorted_indices, [start, start + length]))] - start


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate an uninitialized array on a cache-line boundary, so that no vector load spans two lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :][:size].view(dtype).reshape(shape)


def make_read_only[Array](array: Array) -> Array:
    """Clear the writeable flag of a NumPy array. numba then compiles one kernel for it and for mapped arrays."""
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array
