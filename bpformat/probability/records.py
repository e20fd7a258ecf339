"""Grouping of equal rows of codes. A record is a distinct row."""

from collections.abc import Sequence

import numpy as np

from bpformat.typing import IntArray


def get_code_dtype(cardinality: int) -> np.dtype:
    """Return the smallest unsigned dtype that holds `range(cardinality)`."""
    return np.min_scalar_type(max(cardinality - 1, 0))


def compute_row_keys(columns: Sequence[IntArray], cardinalities: Sequence[int]) -> tuple[IntArray, int]:
    """Return an order-preserving integer key for each row, and an exclusive upper bound on the keys.

    The bound is at most four times the number of rows, so the keys suit `numpy.bincount`.
    """
    keys: IntArray = np.zeros(len(columns[0]), np.uint8)
    key_bound = 1
    for codes, cardinality in zip(columns, cardinalities, strict=True):
        if key_bound * cardinality >= 1 << 63:
            keys, key_bound = _rank_keys(keys)
            if key_bound == len(keys):
                break  # The keys are already unique.
        key_bound *= cardinality
        keys = keys.astype(np.min_scalar_type(key_bound), copy=False)
        keys *= cardinality
        np.add(keys, codes, out=keys, dtype=keys.dtype, casting="unsafe")
    return _rank_keys(keys) if key_bound > 4 * len(keys) else (keys.astype(np.intp, copy=False), key_bound)


def count_records(
    columns: Sequence[IntArray], cardinalities: Sequence[int], weights: IntArray | None = None
) -> tuple[IntArray, IntArray]:
    """Return the sorted distinct rows and their counts. Row `i` counts as `weights[i]` rows."""
    keys, key_bound = compute_row_keys(columns, cardinalities)
    counts = np.bincount(keys, weights)
    used_keys = np.flatnonzero(counts)
    row_by_key = np.empty(key_bound, np.intp)
    row_by_key[keys] = np.arange(len(keys))
    row_indices = row_by_key[used_keys]
    records = np.empty((len(columns), len(used_keys)), get_code_dtype(max(cardinalities)))
    for level, codes in enumerate(columns):
        records[level] = codes.take(row_indices)
    return records, counts[used_keys].astype(np.int64)


def _rank_keys(keys: IntArray) -> tuple[IntArray, int]:
    unique_keys, ranks = np.unique(keys, return_inverse=True)
    return ranks, len(unique_keys)
