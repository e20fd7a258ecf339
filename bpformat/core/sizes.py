"""The decoded size of rows, and ranges of rows that fit in a byte limit."""

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.tables.arrays import get_null_mask, get_storage_dtype, get_text_buffers, get_values, is_text
from bpformat.typing import IntArray

MAX_BATCH_BYTES = 1 << 24
"""The size of a batch that is read or computed at once. It does not affect the bytes of a file."""
MAX_CHUNK_COLUMN_BYTES = 1 << 26
"""The size of the columns at which an archive or HDF5 writer ends a chunk."""
MAX_SEGMENT_COLUMN_BYTES = 1 << 27
"""The size of the columns at which a segment ends."""

_TEXT_OFFSET_BYTES = 8


def measure_values(column: pa.Array, row_indices: np.ndarray | slice = slice(None)) -> IntArray | int:
    """Return the decoded size in bytes of each selected value, or one size for a fixed-width type."""
    if isinstance(column, pa.DictionaryArray):
        return measure_values(column.dictionary, get_values(column.indices)[row_indices])
    if not is_text(column.type):
        return get_storage_dtype(column.type).itemsize
    offsets, _ = get_text_buffers(column)
    lengths = np.subtract(offsets[1:][row_indices], offsets[:-1][row_indices], dtype=np.int64)
    if column.null_count:
        lengths[get_null_mask(column)[row_indices]] = 0  # Arrow allows a null to span any bytes.
    return lengths + _TEXT_OFFSET_BYTES


def split_by_bytes(row_bytes: np.ndarray) -> list[slice]:
    """Split rows into one or more ranges, each of which ends at the row that brings it to `MAX_BATCH_BYTES`."""
    offsets, ranges, start = lengths_to_offsets(row_bytes), list[slice](), 0
    while start < len(row_bytes):
        stop = min(int(offsets.searchsorted(offsets[start] + MAX_BATCH_BYTES)), len(row_bytes))
        ranges.append(slice(start, stop))
        start = stop
    return ranges or [slice(0, 0)]


def compute_batch_rows(row_bytes: int) -> int:
    """Return how many rows of `row_bytes` each fit in `MAX_BATCH_BYTES`, or 1 if none does."""
    return max(1, MAX_BATCH_BYTES // max(1, row_bytes))
