"""Search in which each row has an integer key, and each query may find only the rows in its own range of keys.

The keys are divided into *partitions*, and a range begins at the start of one and ends within it. No slot spans two
partitions, so the rows that a query may find are a prefix of each slot whose first key is in range.
"""

from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.jit import bare_kernel, inline
from bpformat.search.index import Index, SlotRows, compute_boxes, to_blocks


class KeyRanges(NamedTuple):
    """For each query, the int64 bounds of `low < key <= high`."""

    lows: np.ndarray
    highs: np.ndarray


NO_KEY_RANGES = KeyRanges(np.zeros(0, np.int64), np.zeros(0, np.int64))


def partition_index(
    index: Index, slot_rows: SlotRows, row_partitions: np.ndarray, row_keys: np.ndarray, threads: int | None
) -> tuple[Index, SlotRows]:
    """Return an index whose slots are ordered by partition, and their rows with keys.

    Within a partition, slots keep their order, and so their clustering. A single partition needs no copy of the codes.
    """
    slots = np.repeat(np.arange(index.slot_count), np.diff(slot_rows.offsets))
    partitions, keys = row_partitions[slot_rows.rows], row_keys[slot_rows.rows]
    pairs = partitions << 32 | slots
    order = np.lexsort((keys, pairs))
    rows, keys = slot_rows.rows[order], keys[order]
    if (partitions == partitions[:1]).all():
        return index, SlotRows(slot_rows.offsets, rows, keys)
    pairs, lengths = np.unique(pairs, return_counts=True)
    blocks = to_blocks(index.take_slot_codes(pairs & 0xFFFFFFFF))
    slot_rows = SlotRows(lengths_to_offsets(lengths).astype(np.uint32), rows, keys)
    return Index(blocks, slot_rows, compute_boxes(blocks, threads)), slot_rows


def find_prefixes(slot_rows: SlotRows, slots: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the start and stop in `rows` of each distinct prefix up to a high key, and the index of each slot's."""
    lengths = np.empty(len(slots), np.int64)
    _measure_prefixes(slot_rows.offsets, slot_rows.keys, slots, highs, lengths)
    prefixes, prefix_indices = np.unique(slots << 32 | lengths, return_inverse=True)
    starts = slot_rows.offsets[prefixes >> 32].astype(np.int64)
    return starts, starts + (prefixes & 0xFFFFFFFF), prefix_indices


@bare_kernel
def _measure_prefixes(
    offsets: np.ndarray, keys: np.ndarray, slots: np.ndarray, highs: np.ndarray, lengths: np.ndarray
) -> None:
    for index in range(len(slots)):
        lengths[index] = count_slot_rows(offsets, keys, slots[index], highs[index])


@inline
def count_slot_rows(offsets: np.ndarray, keys: np.ndarray, slot: int, high: int) -> int:
    """Count the rows of a slot whose key is at most `high`, given that the first one's is."""
    start, stop = np.int64(offsets[slot]) + 1, np.int64(offsets[slot + 1])
    while start < stop:
        middle = (start + stop) >> 1
        if keys[middle] <= high:
            start = middle + 1
        else:
            stop = middle
    return int(start - np.int64(offsets[slot]))
