"""Which slots a query may find, and the recording of those within its limit."""

import numpy as np

from bpformat._utils.intrinsics import count_ones, count_trailing_zeros
from bpformat._utils.jit import inline
from bpformat.search.index import LANES
from bpformat.search.key_ranges import KeyRanges, count_slot_rows
from bpformat.search.scan.arguments import (
    DISTANCE_SHIFT,
    ONE,
    QUERY_SHIFT,
    Scan,
)
from bpformat.search.simd import (
    compare_less_equal,
)


@inline
def initialize_limit(scan: Scan, query: int, lane_mask: np.uint64) -> None:
    """Before a query's first hit, bisect for the smallest limit that k lanes of `sums[0]` meet, to avoid most hits."""
    low, high, query_bias = -1, scan.state.limits[query], scan.batch.biases[query]
    while high - low > 1 and not scan.state.counts_within_limit[query]:
        middle = (low + high) >> 1
        is_met = count_ones(compare_less_equal(scan.workspace.sums, 0, middle + query_bias) & lane_mask) >= scan.k
        low, high = low + (middle - low) * (not is_met), high - (high - middle) * is_met
    scan.state.limits[query] = high


@inline
def collect_hits(scan: Scan, row: int, query: int, group: int, lane_mask: np.uint64) -> None:
    """Record the lanes of `sums[row]` that are within the query's limit, and lower the limit as far as they allow."""
    view, workspace, state, index = scan.index_view, scan.workspace, scan.state, np.uint64(query)
    limit, query_bias = state.limits[index], scan.batch.biases[index]
    while lane_mask := lane_mask & compare_less_equal(workspace.sums, row, limit + query_bias):
        lane = np.uint64(count_trailing_zeros(lane_mask))
        slot, distance = np.uint64(group * LANES) + lane, workspace.sums[np.uint64(row), lane] - query_bias
        keys, key_count = workspace.keys, workspace.key_count[0]
        if key_count < len(keys):
            keys[np.uint64(key_count)] = query << QUERY_SHIFT | distance << DISTANCE_SHIFT | np.int64(slot)
        workspace.key_count[0] = key_count + 1
        row_count = np.int64(view.slot_offsets[slot + ONE]) - np.int64(view.slot_offsets[slot])
        if len(scan.key_ranges.highs):
            row_count = count_slot_rows(view.slot_offsets, view.row_keys, np.int64(slot), scan.key_ranges.highs[index])
        counts, total, k = state.counts[index], state.counts_within_limit[index] + row_count, scan.k
        counts[np.uint64(distance)] += row_count
        while total - counts[np.uint64(limit)] >= k:
            total -= counts[np.uint64(limit)]
            limit -= 1
        state.limits[index], state.counts_within_limit[index] = limit, total
        lane_mask &= lane_mask - ONE


@inline
def get_slot_mask(scan: Scan, query: int, group: int) -> np.uint64:
    """Return a bit for each slot of a group that has a row which the query may find."""
    if not len(scan.key_ranges.highs):
        return scan.index_view.occupancy[np.uint64(group)]
    slot_keys = scan.index_view.zone_map.slot_keys
    return _compare_key_range(slot_keys, slot_keys, group, scan.key_ranges, query)


@inline
def get_group_mask(scan: Scan, query: int, region: int) -> np.uint64:
    """Return a bit for each group of a region that may have such a slot."""
    lane_mask, zone_map = scan.index_view.occupancy[len(scan.index_view.blocks) + region], scan.index_view.zone_map
    if len(scan.key_ranges.highs):
        lane_mask &= _compare_key_range(zone_map.group_minima, zone_map.group_maxima, region, scan.key_ranges, query)
    return lane_mask


@inline
def _compare_key_range(minima: np.ndarray, maxima: np.ndarray, row: int, ranges: KeyRanges, query: int) -> np.uint64:
    return compare_less_equal(minima, row, ranges.highs[query]) & ~compare_less_equal(maxima, row, ranges.lows[query])
