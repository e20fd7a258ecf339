"""Multithreaded search over several indexes as if they were one."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bpformat._utils.parallel import map_parallel, resolve_thread_count
from bpformat.search.index import MAX_ROWS, Index, SlotRows
from bpformat.search.key_ranges import NO_KEY_RANGES, KeyRanges, find_prefixes
from bpformat.search.metrics import DistanceMetric, QueryBatch
from bpformat.search.scan.arguments import DISTANCE_SHIFT, FIELD_MASK, QUERY_SHIFT, ProbeBudget, TopKState
from bpformat.search.scanner import HitLimitError, IndexScanner
from bpformat.search.simd import TILE_SIZE
from bpformat.typing import Codes

UNLIMITED_K = 1 << 62
"""The `k` of a radius search."""

_MAX_BATCH_QUERIES = 1024  # A larger batch amortizes each pass over a block across more queries.
_MAX_BATCH_TABLE_BYTES = 1 << 20  # Keeps a batch's lookup tables near the size of the L2 cache.
_MAX_BATCH_SCAN_BYTES = 1 << 36  # KeyboardInterrupt waits for one batch over one index, which may be a full scan.
_MAX_BATCH_NEIGHBORS = 1 << 20
MAX_BATCH_HITS = 1 << 21
"""The maximum number of slots, rows or labels that a batch of several queries holds at once."""
_WARM_QUERY_COUNT = 16  # For fewer queries, building bit planes or single-query buffers costs more than it saves.
_MAX_SMALL_BYTES = 1 << 25  # More codes get bit planes only after their scans have taken as long as building those.
_MAX_SINGLE_QUERY_SCOPES = 8
_MIN_BYTES_PER_THREAD = 1 << 24  # One query is split across threads only if each gets this many bytes of codes.


class SearchScope(NamedTuple):
    """One index, and the subset of its rows that a search may return."""

    index: Index  # type: ignore[assignment]
    slot_rows: SlotRows
    row_offset: int
    """The global row index of the index's row 0."""


class Hits(NamedTuple):
    """For a batch of queries, every slot that holds one of the k nearest rows or ties with the k-th."""

    k: int
    state: TopKState
    scopes: Sequence[SearchScope]
    keys: list[np.ndarray]
    """For each scope, sorted keys of the form `query << 48 | distance << 24 | slot`."""
    query_offset: int = 0
    """The index of the batch's first query among those of the search."""


def unpack_hit_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the query, distance and slot of each key."""
    return keys >> QUERY_SHIFT, keys >> DISTANCE_SHIFT & FIELD_MASK, keys & FIELD_MASK


def _iter_results[Result](
    search_batch: Callable[[slice], Result | HitLimitError], queries: slice, step: int, threads: int
) -> Iterator[Result]:
    """Split any batch with too many hits. A recursive closure would be a reference cycle that keeps the file mapped."""
    batches = [slice(start, min(start + step, queries.stop)) for start in range(queries.start, queries.stop, step)]
    for batch, result in zip(batches, map_parallel(search_batch, batches, threads), strict=True):
        if isinstance(result, HitLimitError):
            split_count = 2 * -(-result.hit_count // MAX_BATCH_HITS)
            yield from _iter_results(search_batch, batch, -(-(batch.stop - batch.start) // split_count), threads)
        else:
            yield result


class Searcher:
    """A search over the union of `scopes`. It is prepared by its first query, so keep it for further ones."""

    def __init__(self, scopes: Sequence[SearchScope], metric: DistanceMetric, threads: int | None = None) -> None:
        self.scopes, self.metric, self.threads = scopes, metric, resolve_thread_count(threads)
        self.row_count = sum(len(scope.slot_rows.rows) for scope in scopes)
        self._rows_per_group = max(1, self.row_count // max(1, sum(len(scope.index.blocks) for scope in scopes)))
        index_bytes = sum(scope.index.blocks.nbytes for scope in scopes)
        self._partition_count = max(1, min(self.threads, index_bytes // _MIN_BYTES_PER_THREAD))
        self._is_small = index_bytes <= _MAX_SMALL_BYTES
        self._queries_until_warm = _WARM_QUERY_COUNT

    def search[Result](
        self,
        codes: Codes,
        reduce: Callable[[Hits], Result],
        k: int,
        radius: int | None = None,
        probe_budget: ProbeBudget | None = None,
        rows_per_slot: int = 1,
        key_ranges: KeyRanges | None = None,
    ) -> Iterator[Result]:
        """Yield `reduce(hits)` for each batch of `codes`, in order. Without `probe_budget`, the search is exact.

        `rows_per_slot` is the maximum that `reduce` lists for one hit. A batch with too many is split and repeated.
        With `key_ranges`, the scopes must come from `partition_index`, and a query may find fewer than `k` rows.
        """
        if self._queries_until_warm > 0:
            self._count_queries(len(codes))
        limit = self.metric.max_distance if radius is None else min(radius, self.metric.max_distance)
        budget = probe_budget or self.choose_budget(k)
        # Threads normally divide the queries. With few queries and many codes, they divide the regions instead.
        partition_count = self._partition_count if len(codes) < 4 * self.threads and budget.is_exact else 1
        if len(codes) == 1:  # It cannot be split, so it has no limit on hits.
            return iter([reduce(self._find_hits(codes, key_ranges, k, budget, limit, partition_count, UNLIMITED_K))])
        batch_size = len(codes)
        if partition_count == 1:
            batch_size = min(self._choose_batch_size(k), -(-len(codes) // self.threads))

        def search_batch(queries: slice) -> Result | HitLimitError:
            max_hit_count = MAX_BATCH_HITS if queries.stop - queries.start > 1 else UNLIMITED_K
            ranges = key_ranges and KeyRanges(key_ranges.lows[queries], key_ranges.highs[queries])
            try:
                hits = self._find_hits(codes[queries], ranges, k, budget, limit, partition_count, max_hit_count)
            except HitLimitError as error:
                return error.with_traceback(None)  # The traceback would keep the scan's buffers alive.
            hit_count = rows_per_slot * sum(map(len, hits.keys))
            if hit_count > max_hit_count:
                hit_count = min(hit_count, int(hits.state.counts_within_limit.sum()))
            return (
                HitLimitError(hit_count)
                if hit_count > max_hit_count
                else reduce(hits._replace(query_offset=queries.start))
            )

        return _iter_results(search_batch, slice(0, len(codes)), max(1, batch_size), self.threads)

    @cached_property
    def scanners(self) -> list[IndexScanner]:
        return [IndexScanner(index, slot_rows, self.metric, self.threads) for index, slot_rows, _ in self.scopes]

    @property
    def accepts_single_query(self) -> bool:
        """Whether `single_query` supports this search, and it has answered `_WARM_QUERY_COUNT` queries."""
        if self._queries_until_warm > 0 or self._partition_count > 1 or len(self.scopes) > _MAX_SINGLE_QUERY_SCOPES:
            return False
        return all(offset + len(index.slot_rows.rows) <= MAX_ROWS for index, _, offset in self.scopes)

    def choose_budget(self, k: int) -> ProbeBudget:
        """Return the probe budget of an exact search."""
        if k == UNLIMITED_K:
            return ProbeBudget(0, 0, is_exact=True)
        group_count = min(256, 2 + 4 * k // self._rows_per_group)
        return ProbeBudget(2 + group_count // 8, group_count, is_exact=True)

    def _count_queries(self, query_count: int) -> None:
        remaining_count = self._queries_until_warm - query_count
        for scanner in self.scanners:  # This also prepares the scanners before threads use them.
            if remaining_count <= 0 and self._is_small:
                scanner.load_planes()
        self._queries_until_warm = remaining_count

    def _choose_batch_size(self, k: int) -> int:
        max_index_bytes = max((scope.index.blocks.nbytes for scope in self.scopes), default=1)
        size = min(_MAX_BATCH_QUERIES, max(TILE_SIZE, _MAX_BATCH_TABLE_BYTES // self.metric.bytes_per_query))
        if k != UNLIMITED_K:
            size = min(size, _MAX_BATCH_NEIGHBORS // k)
        return max(1, min(size, _MAX_BATCH_SCAN_BYTES // max_index_bytes))

    def _find_hits(
        self,
        codes: Codes,
        key_ranges: KeyRanges | None,
        k: int,
        budget: ProbeBudget,
        limit: int,
        partition_count: int,
        max_key_count: int,
    ) -> Hits:
        arguments = self.metric.prepare_queries(codes), key_ranges or NO_KEY_RANGES, k, budget, limit, max_key_count
        if partition_count == 1:
            state, keys_by_scope = self._scan_partition(*arguments, 1, 0)
        else:
            scan_partition = partial(self._scan_partition, *arguments, partition_count)
            results = map_parallel(scan_partition, range(partition_count), self.threads)
            states, keys_by_partition = zip(*results, strict=True)
            state = merge_states(states, k)
            keys_by_scope = [np.sort(np.concatenate(keys)) for keys in zip(*keys_by_partition, strict=True)]
        if partition_count > 1 or len(keys_by_scope) > 1:  # Another scan may have lowered the limits.
            keys_by_scope = [
                keys[unpack_hit_keys(keys)[1] <= state.limits[keys >> QUERY_SHIFT]] for keys in keys_by_scope
            ]
        hits = Hits(k, state, self.scopes, keys_by_scope)
        return hits if key_ranges is None else _restrict_hits(hits, key_ranges, max_key_count)

    def _scan_partition(
        self,
        batch: QueryBatch,
        key_ranges: KeyRanges,
        k: int,
        budget: ProbeBudget,
        limit: int,
        max_key_count: int,
        partition_count: int,
        partition: int,
    ) -> tuple[TopKState, list[np.ndarray]]:
        state, keys_by_scope = TopKState.create_empty(len(batch.biases), limit), []
        for scanner in self.scanners:
            keys = scanner.scan(batch, key_ranges, k, budget, state, max_key_count, partition, partition_count)
            keys_by_scope.append(keys)
            max_key_count -= len(keys)
        return state, keys_by_scope


def _restrict_hits(hits: Hits, key_ranges: KeyRanges, max_row_count: int) -> Hits:
    """Point each hit to a new slot with only the rows in its query's range, so that no later step tests keys."""
    scopes, keys_by_scope, row_count = [], [], 0
    for scope, keys in zip(hits.scopes, hits.keys, strict=True):
        queries, _, slots = unpack_hit_keys(keys)
        starts, stops, new_slots = find_prefixes(scope.slot_rows, slots, key_ranges.highs[queries])
        if (row_count := row_count + int((stops - starts).sum())) > max_row_count:
            raise HitLimitError(row_count)
        scopes.append(scope._replace(slot_rows=scope.slot_rows.take_ranges(starts, stops)))
        keys_by_scope.append(keys - slots + new_slots)
    return hits._replace(scopes=scopes, keys=keys_by_scope)


def merge_states(states: Sequence[TopKState], k: int) -> TopKState:
    """Combine the states of searches over disjoint rows into the state of one search over their union."""
    counts = np.sum([state.counts for state in states], axis=0)
    cumulative_counts = counts.cumsum(axis=1)
    limits = np.min([(cumulative_counts < k).sum(axis=1), *(state.limits for state in states)], axis=0)
    return TopKState(limits, cumulative_counts[np.arange(len(limits)), limits], counts)
