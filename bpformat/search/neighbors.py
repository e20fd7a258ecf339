"""Conversion of hits to neighbor lists, ordered by distance and then by row index."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bpformat._utils.jit import bare_kernel
from bpformat.search.scan.arguments import DISTANCE_SHIFT, FIELD_MASK, QUERY_SHIFT
from bpformat.search.searcher import UNLIMITED_K, Hits


class Neighbors(NamedTuple):
    """The concatenated neighbor lists of some queries. `lengths` has one entry per query."""

    lengths: np.ndarray
    distances: np.ndarray
    rows: np.ndarray

    @property
    def queries(self) -> np.ndarray:
        """The query index of each neighbor."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @property
    def ranks(self) -> np.ndarray:
        """The index of each neighbor in its query's list."""
        return np.arange(len(self.rows)) - (self.lengths.cumsum() - self.lengths).repeat(self.lengths)

    def select(self, is_kept: np.ndarray) -> "Neighbors":
        lengths = np.bincount(self.queries[is_kept], minlength=len(self.lengths))
        return Neighbors(lengths, self.distances[is_kept], self.rows[is_kept])

    @classmethod
    def create_empty(cls, query_count: int) -> "Neighbors":
        return cls(np.zeros(query_count, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64))

    @classmethod
    def concatenate(cls, batches: Iterable["Neighbors"]) -> "Neighbors":
        """Join the results of consecutive batches of queries."""
        results = list(batches) or [cls.create_empty(0)]
        return results[0] if len(results) == 1 else cls(*map(np.concatenate, zip(*results, strict=True)))


def list_nearest(hits: Hits) -> Neighbors:
    """List the k nearest rows of each query."""
    return _list_neighbors(hits, hits.k)


def list_with_ties(hits: Hits) -> Neighbors:
    """List every row within each query's distance limit."""
    return _list_neighbors(hits, UNLIMITED_K)


def merge_neighbors(results: list[Neighbors], max_count: int) -> Neighbors:
    """Merge the same queries' results over disjoint, increasing row ranges, keeping `max_count` rows per query."""
    if len(results) == 1:
        return results[0]
    queries = np.concatenate([result.queries for result in results])
    _, distances, rows = Neighbors.concatenate(results)
    order = np.argsort(queries << QUERY_SHIFT | distances, kind="stable")
    merged = Neighbors(np.sum([result.lengths for result in results], axis=0), distances[order], rows[order])
    return merged.select(merged.ranks < max_count)


def _list_neighbors(hits: Hits, max_count: int) -> Neighbors:
    results, query_count = [], len(hits.state.limits)
    for (_, slot_rows, row_offset), slot_keys in zip(hits.scopes, hits.keys, strict=True):
        capacity = min(int(hits.state.counts_within_limit.sum()), max_count * len(slot_keys))
        row_keys, lengths = np.empty(capacity, np.int64), np.zeros(query_count, np.int64)
        row_keys = row_keys[: expand_slots(slot_rows.offsets, slot_rows.rows, max_count, slot_keys, row_keys)]
        row_keys.sort()
        capacity = min(len(row_keys), max_count * query_count)
        distances, rows = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
        count = unpack_lists(row_keys, max_count, row_offset, lengths, distances, rows)
        results.append(Neighbors(lengths, distances[:count], rows[:count]))
    return merge_neighbors(results or [Neighbors.create_empty(query_count)], max_count)


@bare_kernel
def expand_slots(
    offsets: np.ndarray, rows: np.ndarray, max_count: int, slot_keys: np.ndarray, row_keys: np.ndarray
) -> int:
    """Write a key for each of a slot's first `max_count` rows, as no later one can be listed. Return the key count."""
    count = 0
    for key in slot_keys:
        slot = key & FIELD_MASK
        for index in range(np.int64(offsets[slot]), min(np.int64(offsets[slot + 1]), offsets[slot] + max_count)):
            row_keys[count] = key - slot + rows[index]
            count += 1
    return count


@bare_kernel
def unpack_lists(
    keys: np.ndarray, max_count: int, row_offset: int, lengths: np.ndarray, distances: np.ndarray, rows: np.ndarray
) -> int:
    """Fill the arrays of a `Neighbors` with the first `max_count` keys of each query, and return their count."""
    count = 0
    for key in keys:
        if lengths[key >> QUERY_SHIFT] < max_count:
            lengths[key >> QUERY_SHIFT] += 1
            distances[count], rows[count] = key >> DISTANCE_SHIFT & FIELD_MASK, row_offset + (key & FIELD_MASK)
            count += 1
    return count
