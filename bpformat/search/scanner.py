"""The Python side of the search kernel: its arguments and buffers, prepared once for each index."""

import sys

import numpy as np

from bpformat._utils.arrays import allocate_aligned
from bpformat.search.biases import get_biases
from bpformat.search.index import LANES, Index, SlotRows, ZoneMap
from bpformat.search.key_ranges import KeyRanges
from bpformat.search.metrics import DistanceMetric, QueryBatch
from bpformat.search.plane_simd import PLANE_WORDS, PLANES_PER_STEP, SUM_PLANES
from bpformat.search.planes import NO_PLANES, load_planes, supports_planes
from bpformat.search.scan.arguments import IndexView, ProbeBudget, Scan, TopKState, Workspace
from bpformat.search.scan.kernel import search_batch
from bpformat.search.simd import TILE_SIZE

_NO_KEYS, _NO_ZONE_MAP = np.zeros(0, np.uint32), ZoneMap(*np.zeros((3, 0, LANES), np.uint32))
_MAX_EXPECTED_K = 1024
_PLANE_COST_IN_SCANS = 64  # Building the planes of a group takes about as long as scanning it this many times.


class HitLimitError(Exception):
    """A batch of queries has `hit_count` hits, which is too many to hold at once."""

    def __init__(self, hit_count: int) -> None:
        self.hit_count = hit_count


class IndexScanner:
    """Scans the rows `slot_rows` of an index with one metric. Several threads may use it at once."""

    def __init__(self, index: Index, slot_rows: SlotRows, metric: DistanceMetric, threads: int | None) -> None:
        self._index, self._threads = index, threads
        self._view = IndexView(
            index.blocks,
            index.boxes.reshape(-1, *index.blocks.shape[1:]),
            get_biases(index, metric, threads),
            slot_rows.offsets,
            slot_rows.occupancy,
            _NO_KEYS if slot_rows.keys is None else slot_rows.keys,
            _NO_ZONE_MAP if slot_rows.keys is None else slot_rows.zone_map,
            index.region_count,
        )
        self._planes = NO_PLANES if metric.name == "hamming" and supports_planes(index) else None
        self._scans_until_planes = _PLANE_COST_IN_SCANS * len(index.blocks)

    def load_planes(self) -> None:
        if self._planes is NO_PLANES:
            self._planes = load_planes(self._index, self._threads)

    def scan(
        self,
        batch: QueryBatch,
        key_ranges: KeyRanges,
        k: int,
        budget: ProbeBudget,
        state: TopKState,
        max_key_count: int,
        partition: int,
        partition_count: int,
    ) -> np.ndarray:
        """Return the sorted int64 hit keys, `query << 48 | distance << 24 | slot`, and update `state` in place.

        Raise `HitLimitError` instead of growing the key buffer for more than `max_key_count` hits.
        """
        (limits, counts_within_limit, counts), query_count = state, len(state.limits)
        initial_counts = counts[:, : limits.max() + 1].copy() if np.count_nonzero(counts_within_limit) else None
        workspace = self.allocate_workspace(query_count, min(k, _MAX_EXPECTED_K))
        if self._scans_until_planes < 0:
            self._scans_until_planes = sys.maxsize  # Other threads continue without the planes meanwhile.
            self.load_planes()
        while True:
            scan = self.create_scan(workspace, batch, key_ranges, k, budget, state, partition, partition_count)
            kept_count = search_batch(scan)
            if (key_count := workspace.key_count.item()) <= len(workspace.keys):
                self._scans_until_planes -= workspace.scan_count.item() * budget.is_exact
                return np.sort(workspace.keys[:kept_count])
            # Retry with a larger buffer. The limits are now final, so it only needs to hold the hits that are kept.
            if (hit_count := min(key_count, int(counts_within_limit.sum()))) > max_key_count:
                raise HitLimitError(hit_count)
            workspace = workspace._replace(keys=np.empty(max(2 * len(workspace.keys), hit_count), np.int64))
            counts[:] = 0
            if initial_counts is not None:
                counts[:, : initial_counts.shape[1]] = initial_counts
            counts_within_limit[:] = counts.cumsum(axis=1)[np.arange(query_count), limits]

    def create_scan(
        self,
        workspace: Workspace,
        batch: QueryBatch,
        key_ranges: KeyRanges,
        k: int,
        budget: ProbeBudget,
        state: TopKState,
        partition: int = 0,
        partition_count: int = 1,
    ) -> Scan:
        """Return the kernel's arguments for one of `partition_count` equal ranges of regions."""
        start, stop = (self._view.region_count * index // partition_count for index in (partition, partition + 1))
        return Scan(self._view, self._planes, workspace, batch, key_ranges, budget, k, start, stop, state)

    def allocate_workspace(self, query_count: int, k: int) -> Workspace:
        view = self._view
        row_count = TILE_SIZE + max(query_count, view.region_count + view.region_count // LANES + 2)
        return Workspace(
            sums=allocate_aligned((row_count, LANES), view.biases.codes.dtype),
            candidates=np.empty((2, row_count), np.int64),
            probed=np.empty((2, view.region_count, query_count), np.uint64),
            queues=np.zeros((LANES, TILE_SIZE + query_count), np.int32),
            lane_masks=np.empty(query_count, np.uint64),
            plane_offsets=np.empty((query_count, 8 * view.blocks.shape[1] + PLANES_PER_STEP), np.uint16),
            plane_counts=np.empty(query_count, np.int64),
            plane_sums=np.empty((SUM_PLANES + 1, PLANE_WORDS), np.uint64),
            keys=np.empty(1024 + query_count * (128 + 8 * k), np.int64),
            key_count=np.empty(1, np.int64),
            scan_count=np.zeros(1, np.int64),
        )
