"""The sums of the labels of a slot's rows."""

from typing import NamedTuple, cast

import numpy as np

from bpformat._utils.jit import bare_kernel, inline
from bpformat.search.index import SlotRows

_MIN_LARGE_SLOT_ROWS = 64
_NO_CLASSES, _NO_VALUES = np.zeros((0, 0), np.int32), np.zeros((0, 0))


class SlotLabels(NamedTuple):
    """The labels of a `SlotRows`. A slot with many rows is summed once, instead of once for every query."""

    offsets: np.ndarray
    rows: np.ndarray
    classes: np.ndarray
    """int32[row, target]: the output columns to count in. Empty in regression."""
    values: np.ndarray
    """float64[row, target]: the values to sum. Empty in classification."""
    large_slots: np.ndarray
    large_sums: np.ndarray

    def sum_slots(self, slots: np.ndarray) -> np.ndarray:
        """Return [slot, width + 1]: the sums of the labels of each slot's rows, then their count."""
        sums = np.zeros((len(slots), self.large_sums.shape[1]))
        if len(slots):
            _sum_slots(self, slots, sums)
        return sums


def get_slot_labels(slot_rows: SlotRows, labels: np.ndarray, width: int) -> SlotLabels:
    """Return the result for an array of classes or values that never changes, computing it on first use."""
    if id(labels) not in slot_rows.label_cache:  # The entry refers to `labels`, so that its id is not reused.
        slot_rows.label_cache[id(labels)] = labels, _prepare_labels(slot_rows, labels, width)
    return cast(tuple[np.ndarray, SlotLabels], slot_rows.label_cache[id(labels)])[1]


def _prepare_labels(slot_rows: SlotRows, labels: np.ndarray, width: int) -> SlotLabels:
    classes, values = (
        (_NO_CLASSES, labels) if labels.dtype == np.float64 else (np.asarray(labels, np.int32), _NO_VALUES)
    )
    large_slots = np.flatnonzero(np.diff(slot_rows.offsets) >= max(_MIN_LARGE_SLOT_ROWS, 2 * width // labels.shape[1]))
    no_sums = np.zeros((0, width + 1))
    slot_labels = SlotLabels(slot_rows.offsets, slot_rows.rows, classes, values, large_slots[:0], no_sums)
    return slot_labels._replace(large_slots=large_slots, large_sums=slot_labels.sum_slots(large_slots))


@bare_kernel
def _sum_slots(labels: SlotLabels, slots: np.ndarray, sums: np.ndarray) -> None:
    for index in range(len(slots)):
        add_slot_labels(labels, slots[index], 1.0, sums, index)


@inline
def add_slot_labels(labels: SlotLabels, slot: int, weight: float, sums: np.ndarray, output_row: int) -> None:
    """Add `weight` times a slot's label sums and row count to `sums[output_row]`."""
    offsets, rows, classes, values, large_slots, large_sums = labels
    start, stop = np.int64(offsets[slot]), np.int64(offsets[slot + 1])
    low, high = 0, len(large_slots) if stop - start >= _MIN_LARGE_SLOT_ROWS else 0
    while low < high:
        middle = (low + high) >> 1
        if large_slots[middle] == slot:
            for column in range(sums.shape[1]):
                sums[output_row, column] += weight * large_sums[middle, column]
            return
        low, high = (middle + 1, high) if large_slots[middle] < slot else (low, middle)
    for target in range(classes.shape[1]):
        for index in range(start, stop):
            sums[output_row, classes[rows[index], target]] += weight
    for target in range(values.shape[1]):
        total = 0.0
        for index in range(start, stop):
            total += values[rows[index], target]
        sums[output_row, target] += weight * total
    sums[output_row, -1] += weight * (stop - start)
