"""The arguments of the search kernel."""

from typing import NamedTuple

import numpy as np

from bpformat.search.biases import Biases
from bpformat.search.index import ZoneMap
from bpformat.search.key_ranges import KeyRanges
from bpformat.search.metrics import QueryBatch
from bpformat.search.planes import BitPlanes

QUERY_SHIFT, DISTANCE_SHIFT = 48, 24
FIELD_MASK = (1 << 24) - 1
DEFERRED, SCANNED = range(2)
MINIMUM, BOX = range(2)
ONE = np.uint64(1)


class ProbeBudget(NamedTuple):
    """The number of regions and groups that each query probes before the sweep."""

    region_count: int
    group_count: int
    is_exact: bool
    """If false, the sweep scans only the probed groups, unless a query has found fewer than k rows."""


class IndexView(NamedTuple):
    """An index and the rows that a search may return, as a tuple that kernels accept."""

    blocks: np.ndarray
    boxes: np.ndarray
    """[3 * box + (AND_MASK, OR_MASK or MAJORITY), byte, lane]."""
    biases: Biases
    slot_offsets: np.ndarray
    occupancy: np.ndarray
    row_keys: np.ndarray
    zone_map: ZoneMap
    region_count: int


class Workspace(NamedTuple):
    """The kernel's scratch arrays, which need no initialization, and its buffer of hit keys."""

    sums: np.ndarray
    """[row, lane]. The first `TILE_SIZE` rows are the output of the SIMD code."""
    candidates: np.ndarray
    """[MINIMUM or BOX, row]: the minimum of a row of scores in `sums`, and its index in `Index.boxes`."""
    probed: np.ndarray
    """[SCANNED or DEFERRED, region, query]: a bit for each group that was probed."""
    queues: np.ndarray
    """[lane]: a length, then the queries that must scan that group or block of planes. Stale entries are valid."""
    lane_masks: np.ndarray
    """[query]: a bit for each group of the current region that the query must scan."""
    plane_offsets: np.ndarray
    plane_counts: np.ndarray
    """[query]: with `plane_offsets[query]`, the arguments of `measure_planes`."""
    plane_sums: np.ndarray
    keys: np.ndarray
    key_count: np.ndarray
    """One element, which keeps counting past the capacity of `keys`."""
    scan_count: np.ndarray
    """One element, to which the kernel adds each group that a query sweeps without planes."""


class TopKState(NamedTuple):
    """The progress of each query, which carries over from one index to the next. The arrays are C-contiguous int64."""

    limits: np.ndarray
    """The k-th smallest distance so far, or the search radius until k rows are found."""
    counts_within_limit: np.ndarray
    """The number of rows found at a distance <= the limit."""
    counts: np.ndarray
    """[query, distance]: the number of rows found at each distance up to the limit."""

    @classmethod
    def create_empty(cls, query_count: int, limit: int) -> "TopKState":
        counts = np.zeros((query_count, limit + 1), np.int64)
        return cls(np.full(query_count, limit, np.int64), np.zeros(query_count, np.int64), counts)


class Scan(NamedTuple):
    """The arguments of the kernel."""

    index_view: IndexView
    planes: BitPlanes | None
    """None if this search never uses planes. numba then compiles a kernel without their code."""
    workspace: Workspace
    batch: QueryBatch
    key_ranges: KeyRanges
    """Empty unless queries are restricted by key."""
    budget: ProbeBudget
    k: int
    region_start: int
    region_stop: int
    state: TopKState
