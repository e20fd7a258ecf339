"""Compiled kernels that route rows through a context tree and draw their codes."""

import numpy as np

from bpformat._utils.jit import kernel


@kernel
def find_leaves(
    codes: np.ndarray, tested_levels: np.ndarray, low: np.ndarray, high: np.ndarray, child_or_leaf: np.ndarray
) -> np.ndarray:
    """Return the leaf of each row. Partitioning the rows node by node avoids the mispredicted branches of a descent."""
    row_count, one = codes.shape[1], np.uint64(1)
    leaves, rows, right_rows = (
        np.empty(row_count, np.int64),
        np.empty(row_count, np.uint64),
        np.empty(row_count, np.uint64),
    )
    for row in range(row_count):
        rows[row] = row
    starts, stops = np.zeros(len(tested_levels), np.uint64), np.zeros(len(tested_levels), np.uint64)
    stops[0] = row_count
    for node in range(len(tested_levels)):
        start, stop, level, child = starts[node], stops[node], tested_levels[node], child_or_leaf[node]
        if level < 0:
            for index in range(start, stop):
                leaves[rows[index]] = child
            continue
        middle, right_count, node_low, width = start, np.uint64(0), low[node], np.uint64(high[node] - low[node])
        for index in range(start, stop):
            row_index = rows[index]
            is_right = np.uint64(np.uint64(codes[np.uint64(level), row_index] - node_low) > width)
            rows[middle], right_rows[right_count] = row_index, row_index
            middle, right_count = middle + (one - is_right), right_count + is_right
        for index in range(right_count):
            rows[middle + index] = right_rows[index]
        starts[child], stops[child], starts[child + 1], stops[child + 1] = start, middle, middle, stop
    return leaves


@kernel
def sample_entries(
    leaves: np.ndarray,
    uniform_draws: np.ndarray,
    entry_offsets: np.ndarray,
    cumulative_weights: np.ndarray,
    codes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Draw one entry from each row's leaf by binary search in the cumulative weights of the entries."""
    for row in range(len(leaves)):
        start, stop = entry_offsets[leaves[row]], entry_offsets[leaves[row] + 1]
        if start < stop:
            first_weight = cumulative_weights[start]
            drawn_weight = first_weight + uniform_draws[row] * (cumulative_weights[stop] - first_weight)
            entry, length = np.uint64(start), np.uint64(stop - start)
            while length > 1:
                half = length >> np.uint64(1)
                entry += half * np.uint64(cumulative_weights[entry + half] <= drawn_weight)
                length -= half
            out[row] = codes[entry]


@kernel
def sample_without_replacement(
    leaves: np.ndarray,
    uniform_draws: np.ndarray,
    entry_offsets: np.ndarray,
    cumulative_counts: np.ndarray,
    remaining_counts: np.ndarray,
    remaining_totals: np.ndarray,
    codes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Draw and remove one count from each row's leaf, after refilling the leaf if its remaining total is 0.

    A leaf's slice of `remaining_counts` is a Fenwick tree, so one descent both finds an entry and decrements it.
    """
    for row in range(len(leaves)):
        leaf = leaves[row]
        start, stop = entry_offsets[leaf], entry_offsets[leaf + 1]
        if remaining_totals[leaf] == 0:
            remaining_totals[leaf] = cumulative_counts[stop] - cumulative_counts[start]
            for size in range(1, stop - start + 1):
                first_entry = start + (size & (size - 1))
                remaining_counts[start + size - 1] = cumulative_counts[start + size] - cumulative_counts[first_entry]
        rank = int(uniform_draws[row] * remaining_totals[leaf])
        remaining_totals[leaf] -= 1
        entry, step = start, 1
        while step < stop - start:
            step *= 2
        while step > 1:
            step >>= 1
            if entry + step < stop:
                node = np.uint64(entry + step - 1)
                count = remaining_counts[node]
                is_after = np.int64(count <= rank)
                remaining_counts[node] = count - 1 + is_after
                entry, rank = entry + step * is_after, rank - count * is_after
        out[row] = codes[entry]
