"""The first phase of a scan: each query visits the groups that are most likely to hold its neighbors."""

import numpy as np

from bpformat._utils.intrinsics import count_trailing_zeros
from bpformat._utils.jit import inline
from bpformat.search.biases import get_bias_row
from bpformat.search.index import LANES, MAJORITY
from bpformat.search.scan.arguments import (
    BOX,
    DEFERRED,
    DISTANCE_SHIFT,
    FIELD_MASK,
    MINIMUM,
    ONE,
    SCANNED,
    Scan,
)
from bpformat.search.scan.hits import collect_hits, get_group_mask, get_slot_mask, initialize_limit
from bpformat.search.simd import (
    NO_MINIMUM,
    TILE_SIZE,
    compare_less_equal,
    keep_lanes,
    measure_boxes,
    measure_codes,
)

_ALL_LANES = ~np.uint64(0)


@inline
def probe_groups(scan: Scan, query: int) -> None:
    """Visit the most promising groups of the most promising regions, best first.

    Rows of `sums` from `TILE_SIZE` on hold scores: first of regions, then of groups. An approximate search needs no
    tight limit, so it defers most groups to the sweep, where queries scan them together.
    """
    view, workspace, budget = scan.index_view, scan.workspace, scan.budget
    for region in range(scan.region_start, scan.region_stop):
        workspace.probed[DEFERRED, region, query] = workspace.probed[SCANNED, region, query] = 0
    region_rows_end, first_block = TILE_SIZE, scan.region_start // LANES
    for block in range(first_block, (scan.region_stop + LANES - 1) // LANES):
        lane_mask = _ALL_LANES << np.uint64(max(scan.region_start - block * LANES, 0))
        lane_mask &= _ALL_LANES >> np.uint64(max((block + 1) * LANES - scan.region_stop, 0))
        _score_boxes(scan, query, view.region_count + block, lane_mask, region_rows_end)
        region_rows_end += 1
    group_rows_end = region_rows_end
    while group_rows_end - region_rows_end < budget.region_count:
        position = _pop_minimum(scan, TILE_SIZE, region_rows_end)
        if position < 0:
            break
        region = (first_block - TILE_SIZE) * LANES + position
        lane_mask = get_group_mask(scan, query, region)
        if lane_mask:
            _score_boxes(scan, query, region, lane_mask, group_rows_end)
            group_rows_end += 1
    for _ in range(budget.group_count):
        position = _pop_minimum(scan, region_rows_end, group_rows_end)
        if position < 0:
            break
        region, lane = workspace.candidates[BOX, position // LANES], position % LANES
        group, should_scan = region * LANES + lane, budget.is_exact or scan.state.counts_within_limit[query] < scan.k
        if should_scan:
            bias_row = get_bias_row(view.biases.codes, group)
            measure_codes((view.blocks, group), bias_row, scan.batch, query, (workspace.sums, 0))
            lane_mask = get_slot_mask(scan, query, group)
            initialize_limit(scan, query, lane_mask)
            collect_hits(scan, 0, query, group, lane_mask)
        workspace.probed[SCANNED if should_scan else DEFERRED, region, query] |= ONE << np.uint64(lane)


@inline
def _score_boxes(scan: Scan, query: int, box: int, lane_mask: np.uint64, row: int) -> None:
    """Set some lanes of `sums[row]` to the query's distance to a box plus its distance to that box's center."""
    view, sums, candidates = scan.index_view, scan.workspace.sums, scan.workspace.candidates
    bias_row = get_bias_row(view.biases.centers, box)
    measure_codes((view.boxes, 3 * box + MAJORITY), bias_row, scan.batch, query, (sums, row))
    measure_boxes((view.boxes, 3 * box), (sums, row), scan.batch, query, (sums, row))
    candidates[MINIMUM, row], candidates[BOX, row] = keep_lanes(sums, row, lane_mask), box


@inline
def _pop_minimum(scan: Scan, start: int, stop: int) -> int:
    """Remove the minimum of `sums[start:stop]` and return its flat index in `sums`, or -1 if no entry remains."""
    sums, candidates = scan.workspace.sums, scan.workspace.candidates
    best = NO_MINIMUM << DISTANCE_SHIFT
    for row in range(start, stop):
        best = min(best, candidates[MINIMUM, np.uint64(row)] << DISTANCE_SHIFT | row)
    value, row = best >> DISTANCE_SHIFT, best & FIELD_MASK
    if value == NO_MINIMUM:
        return -1
    lane = count_trailing_zeros(compare_less_equal(sums, row, value))
    candidates[MINIMUM, row] = keep_lanes(sums, row, ~(ONE << np.uint64(lane)))
    return row * LANES + lane
