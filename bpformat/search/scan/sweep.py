"""The second phase of a scan: the queries visit every group that their limits do not prune."""

import numpy as np

from bpformat._utils.intrinsics import count_ones, count_trailing_zeros
from bpformat._utils.jit import inline
from bpformat.search.biases import get_bias_row
from bpformat.search.index import LANES, MAJORITY
from bpformat.search.plane_simd import MAX_SUM, PLANE_WORDS, PLANES_PER_STEP, SUM_PLANES, measure_planes
from bpformat.search.planes import BitPlanes
from bpformat.search.scan.arguments import (
    DEFERRED,
    ONE,
    SCANNED,
    Scan,
)
from bpformat.search.scan.hits import collect_hits, get_group_mask, get_slot_mask
from bpformat.search.simd import (
    TILE_SIZE,
    compare_less_equal,
    get_tile_size,
    measure_boxes,
    measure_codes,
    measure_tile,
)

_MIN_GROUPS_FOR_BALL_TEST = 4  # If fewer groups pass the box test, scanning them costs less than a second bound.
_MAX_FAILED_PRUNES = 16  # After this many consecutive failures to prune, only one in this many queries tests bounds.
_BLOCK_LANES = np.uint64((1 << PLANE_WORDS) - 1)


@inline
def sweep_regions(scan: Scan, planes: BitPlanes | None) -> None:
    """In each region, queue every query for the groups that it cannot prune, then scan those groups.

    `sums[TILE_SIZE + query]` holds lower bounds for 64 regions.
    """
    view, workspace, limits = scan.index_view, scan.workspace, scan.state.limits
    sums, probed, queues = workspace.sums, workspace.probed, workspace.queues
    failed_prunes, has_planes = 0, False
    if planes is not None:
        has_planes = len(planes.blocks) > 0 and scan.budget.is_exact  # Probed groups are too sparse for planes.
        for query in range(len(limits) if has_planes else 0):
            workspace.plane_counts[query] = _list_planes(scan, planes, query)
            has_planes &= limits[query] + workspace.plane_counts[query] <= MAX_SUM
    for region in range(scan.region_start, scan.region_stop):
        for lane in range(LANES):
            queues[lane, 0] = 0
        for query in range(len(limits)):
            lane_mask, limit = probed[DEFERRED, region, query], limits[query] + scan.batch.biases[query]
            if scan.budget.is_exact or scan.state.counts_within_limit[query] < scan.k:
                if region == scan.region_start or region % LANES == 0:
                    box = view.region_count + region // LANES
                    bias_row = get_bias_row(view.biases.boxes, box)
                    measure_boxes((view.boxes, 3 * box), bias_row, scan.batch, query, (sums, TILE_SIZE + query))
                if sums[TILE_SIZE + query, region % LANES] <= limit:
                    lane_mask = get_group_mask(scan, query, region) & ~probed[SCANNED, region, query]
                if lane_mask and (failed_prunes < _MAX_FAILED_PRUNES or query % _MAX_FAILED_PRUNES == 0):
                    pruned_mask = _prune_groups(scan, query, region, lane_mask, limit)
                    failed_prunes, lane_mask = (failed_prunes + 1) * (pruned_mask == lane_mask), pruned_mask
            if lane_mask:
                workspace.lane_masks[query] = lane_mask
                _enqueue_query(queues, lane_mask, query, has_planes)
        for lane in range(0, LANES, PLANE_WORDS if has_planes else 1):
            if planes is not None and has_planes:
                for index in range(queues[lane, 0]):
                    _scan_planes(scan, planes, np.int64(queues[lane, index + 1]), region * LANES + lane)
            elif queues[lane, 0]:
                _scan_group(scan, lane, region * LANES + lane)


@inline
def _enqueue_query(queues: np.ndarray, lane_mask: np.uint64, query: int, has_planes: bool) -> None:
    """Append a query to the queue of each group, or with planes to that of the first group in each block."""
    lanes = _BLOCK_LANES if has_planes else ONE
    while lane_mask:
        lane = np.uint64(count_trailing_zeros(lane_mask) & (-PLANE_WORDS if has_planes else -1))
        lane_mask &= ~(lanes << lane)
        length = queues[lane, 0] + 1
        queues[lane, 0], queues[lane, np.uint64(length)] = length, query


@inline
def _prune_groups(scan: Scan, query: int, region: int, lane_mask: int, limit: int) -> int:
    """Return `lane_mask` without the groups whose box or ball lies beyond `limit`."""
    boxes, biases, sums = scan.index_view.boxes, scan.index_view.biases, scan.workspace.sums
    measure_boxes((boxes, 3 * region), get_bias_row(biases.boxes, region), scan.batch, query, (sums, 0))
    lane_mask &= compare_less_equal(sums, 0, limit)
    if count_ones(lane_mask) >= _MIN_GROUPS_FOR_BALL_TEST:
        measure_codes((boxes, 3 * region + MAJORITY), (biases.balls, region), scan.batch, query, (sums, 0))
        lane_mask &= compare_less_equal(sums, 0, limit + biases.max_radius)
    return lane_mask


@inline
def _scan_group(scan: Scan, lane: int, group: int) -> None:
    """Measure the queries in `queues[lane]` against a group's codes, and collect the hits."""
    block, bias_row = (scan.index_view.blocks, group), get_bias_row(scan.index_view.biases.codes, group)
    queue, sums, tile_size = scan.workspace.queues[lane], scan.workspace.sums, get_tile_size(scan.batch)
    start, stop = 1, 1 + queue[0]
    scan.workspace.scan_count[0] += queue[0]
    while start < stop:
        query_count = min(tile_size, stop - start) if 3 * (stop - start) > 2 * tile_size else 1
        if query_count > 1:  # A partial tile also measures stale queue entries, whose sums are ignored.
            measure_tile(block, bias_row, scan.batch, (queue, start), (sums, 0))
        else:
            measure_codes(block, bias_row, scan.batch, queue[start], (sums, 0))
        for row in range(query_count):
            query = np.int64(queue[np.uint64(start + row)])
            collect_hits(scan, row, query, group, get_slot_mask(scan, query, group))
        start += query_count


@inline
def _scan_planes(scan: Scan, planes: BitPlanes, query: int, first_group: int) -> None:
    """Measure a query against the block of planes that starts at a group, and collect the hits."""
    workspace, index = scan.workspace, np.uint64(query)
    count, limit, sums = workspace.plane_counts[index], scan.state.limits[index], workspace.plane_sums
    block = planes.blocks, first_group // PLANE_WORDS
    if not measure_planes(block, (workspace.plane_offsets, query), count, limit, sums):
        return
    for word in range(PLANE_WORDS):
        group = first_group + word
        if sums[SUM_PLANES, word] and workspace.lane_masks[index] >> np.uint64(group % LANES) & ONE:
            lanes = lane_mask = sums[SUM_PLANES, word] & get_slot_mask(scan, query, group)
            while lanes:
                lane, total = np.uint64(count_trailing_zeros(lanes)), np.uint64(0)
                for plane in range(SUM_PLANES):
                    total |= (sums[plane, word] >> lane & ONE) << np.uint64(plane)
                workspace.sums[0, lane] = np.int64(total) + limit - MAX_SUM
                lanes &= lanes - ONE
            collect_hits(scan, 0, query, group, lane_mask)


@inline
def _list_planes(scan: Scan, planes: BitPlanes, query: int) -> np.int64:
    """List the planes in which a query differs from the center, and return their count."""
    offsets, center, count = scan.workspace.plane_offsets[query], planes.center, np.uint64(0)
    for first_byte in range(0, len(center), 8):
        bits = np.uint64(0)
        for byte in range(first_byte, min(first_byte + 8, len(center))):
            bits |= ((scan.batch.repeated_bytes[query, byte] ^ center[byte]) & np.uint64(0xFF)) << np.uint64(
                8 * (byte % 8)
            )
        while bits:
            offsets[count] = (8 * first_byte + count_trailing_zeros(bits)) * PLANE_WORDS
            count, bits = count + ONE, bits & (bits - ONE)
    for index in range(PLANES_PER_STEP):
        offsets[count + np.uint64(index)] = 8 * len(center) * PLANE_WORDS
    return np.int64(count)
