"""A search for one query at a time, whose cost would otherwise be mostly allocation and type dispatch.

It runs the same kernels as a batch, bound to buffers that it reuses. Each NumPy call would cost as much as a kernel.
"""

from collections.abc import Sequence

import numpy as np

from bpformat._utils.binding import bind_kernel
from bpformat._utils.jit import bare_kernel, inline
from bpformat.search.key_ranges import NO_KEY_RANGES
from bpformat.search.neighbors import expand_slots, unpack_lists
from bpformat.search.scan.arguments import DISTANCE_SHIFT, ProbeBudget, TopKState
from bpformat.search.scan.kernel import search_batch
from bpformat.search.searcher import Searcher
from bpformat.search.slot_labels import SlotLabels, get_slot_labels
from bpformat.search.voting import add_votes, fill_voter_weights

MAX_K = 128
_MAX_SORTED_KEYS = 512  # With more hits, the fixed costs no longer matter, and an insertion sort is slow.


class _SingleQuery:
    """Searches for `code`, in a `Searcher` that accepts single queries. Only one thread may use it at a time."""

    def __init__(self, searcher: Searcher, k: int, budget: ProbeBudget | None) -> None:
        metric, budget = searcher.metric, budget or searcher.choose_budget(k)
        self.code = np.zeros((1, metric.code_bytes), np.uint8)
        batch, self._state = metric.prepare_queries(self.code), TopKState.create_empty(1, metric.max_distance)
        self._steps = [metric.bind_queries(self.code, batch), bind_kernel(_reset_state, self._state)]
        self._outputs = []
        for scanner in searcher.scanners:
            workspace = scanner.allocate_workspace(1, k)
            scan = scanner.create_scan(workspace, batch, NO_KEY_RANGES, k, budget, self._state)
            self._steps.append(bind_kernel(search_batch, scan))
            self._outputs.append((self._state, workspace.keys, workspace.key_count))


class SingleVote(_SingleQuery):
    def __init__(
        self,
        searcher: Searcher,
        k: int,
        budget: ProbeBudget | None,
        weights: str,
        labels: Sequence[np.ndarray],
        width: int,
    ) -> None:
        super().__init__(searcher, k, budget)
        self._shape, self._reducers = (1, width + 1), []
        for output, scope, scope_labels in zip(self._outputs, searcher.scopes, labels, strict=True):
            arguments = *output, k, weights == "uniform", get_slot_labels(scope.slot_rows, scope_labels, width)
            self._reducers.append(bind_kernel(_add_scope_votes, *arguments, examples=(0, np.zeros(self._shape))))

    def sum_votes(self) -> np.ndarray | None:
        """Return the result of `voting.sum_votes`, or None if there are too many hits."""
        sums, (_, _, *hit_counts) = np.zeros(self._shape), [step() for step in self._steps]
        for scope, hit_count in enumerate(hit_counts):
            if not self._reducers[scope](hit_count, sums):
                return None
        return sums


class SingleSearch(_SingleQuery):
    def __init__(self, searcher: Searcher, k: int, budget: ProbeBudget | None, weights: str) -> None:
        super().__init__(searcher, k, budget)
        self._shape, self._reducers, row_keys = (1, k), [], np.empty(_MAX_SORTED_KEYS + k, np.int64)
        self.voter_weights = np.empty(k)
        """For the last result of `find_nearest`, that of `voting.compute_voter_weights`."""
        for output, (_, slot_rows, row_offset) in zip(self._outputs, searcher.scopes, strict=True):
            arguments = *output, k, slot_rows.offsets, slot_rows.rows, row_offset, row_keys
            self._reducers.append(bind_kernel(_append_row_keys, *arguments, examples=(0, 0)))
        buffers, result = (row_keys, np.empty(1, np.int64), self.voter_weights), np.empty(self._shape, np.int64)
        self._list_nearest = bind_kernel(
            _list_nearest, self._state, weights == "uniform", *buffers, examples=(0, result, result)
        )

    def find_nearest(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the distances and rows, of shape (1, k), or None if there are too many hits. k rows must exist."""
        row_count, (_, _, *hit_counts) = 0, [step() for step in self._steps]
        for scope, hit_count in enumerate(hit_counts):
            row_count = self._reducers[scope](hit_count, row_count)
        distances, rows = result = np.zeros(self._shape, np.int64), np.zeros(self._shape, np.int64)
        return result if self._list_nearest(row_count, distances, rows) else None


@bare_kernel
def _add_scope_votes(
    state: TopKState,
    keys: np.ndarray,
    key_count: np.ndarray,
    k: int,
    is_uniform: bool,
    labels: SlotLabels,
    hit_count: int,
    sums: np.ndarray,
) -> bool:
    if key_count[0] > len(keys) or not _sort_keys(keys, hit_count):
        return False
    while hit_count and keys[hit_count - 1] >> DISTANCE_SHIFT > state.limits[0]:  # A later scope lowered the limit.
        hit_count -= 1
    add_votes(state, k, is_uniform, labels, keys[:hit_count], sums)
    return True


@bare_kernel
def _append_row_keys(
    state: TopKState,
    keys: np.ndarray,
    key_count: np.ndarray,
    k: int,
    offsets: np.ndarray,
    rows: np.ndarray,
    row_offset: int,
    row_keys: np.ndarray,
    hit_count: int,
    row_count: int,
) -> int:
    """Add a scope's rows to the first `row_count` row keys. Return their new count, which may be too large to sort."""
    if key_count[0] > len(keys):
        return len(row_keys)
    first_row = row_count
    for hit in range(hit_count):
        if row_count <= _MAX_SORTED_KEYS and keys[hit] >> DISTANCE_SHIFT <= state.limits[0]:
            row_count += expand_slots(offsets, rows, k, keys[hit : hit + 1], row_keys[row_count:])
    for index in range(first_row, row_count):
        row_keys[index] += row_offset
    return row_count


@bare_kernel
def _list_nearest(
    state: TopKState,
    is_uniform: bool,
    row_keys: np.ndarray,
    lengths: np.ndarray,
    voter_weights: np.ndarray,
    row_count: int,
    distances: np.ndarray,
    rows: np.ndarray,
) -> bool:
    if not _sort_keys(row_keys, row_count):
        return False
    k, lengths[0] = len(voter_weights), 0
    unpack_lists(row_keys[:row_count], k, 0, lengths, distances[0], rows[0])
    fill_voter_weights(state, k, is_uniform, lengths, distances[0], voter_weights)
    return True


@inline
def _sort_keys(keys: np.ndarray, count: int) -> bool:
    """Sort the first `count` keys unless they are too many, and return whether it did."""
    if count > _MAX_SORTED_KEYS:
        return False
    for stop in range(1, count):
        key, index = keys[stop], stop
        while index and keys[index - 1] > key:
            keys[index] = keys[index - 1]
            index -= 1
        keys[index] = key
    return True


@bare_kernel
def _reset_state(state: TopKState) -> None:
    state.limits[0], state.counts_within_limit[0] = state.counts.shape[1] - 1, 0
    for distance in range(state.counts.shape[1]):
        state.counts[0, distance] = 0
