"""Weighted quantiles of the voters' labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpformat.search.index import expand_ranges
from bpformat.search.searcher import MAX_BATCH_HITS, Hits, unpack_hit_keys
from bpformat.search.voting import compute_row_weights

_TOLERANCE = 1e-9  # A cumulative weight this close to a level reaches it.


def compute_quantiles(hits: Hits, labels: Sequence[np.ndarray], weights: str, levels: np.ndarray) -> np.ndarray:
    """Return [query, target, level]: the smallest label at which the voters' cumulative weight reaches the level."""
    quantiles = np.empty((len(hits.state.limits), labels[0].shape[1], len(levels)))
    for target in range(quantiles.shape[1]):
        scope_votes = [_group_votes(hits, scope, values[:, target], weights) for scope, values in enumerate(labels)]
        vote_counts = sum(
            np.bincount(votes.queries, votes.stops - votes.starts, len(quantiles)) for votes in scope_votes
        )
        batch_indices = np.cumsum(vote_counts) // MAX_BATCH_HITS
        for queries in np.split(np.arange(len(quantiles)), np.flatnonzero(np.diff(batch_indices)) + 1):
            expanded = [votes.expand(queries[0], queries[-1] + 1) for votes in scope_votes]
            vote_queries, values, vote_weights = map(np.concatenate, zip(*expanded, strict=True))
            quantiles[queries, target] = _select_quantiles(vote_queries, values, vote_weights, len(queries), levels)
    return quantiles


def _select_quantiles(
    queries: np.ndarray, values: np.ndarray, vote_weights: np.ndarray, query_count: int, levels: np.ndarray
) -> np.ndarray:
    order = np.lexsort((values, queries))
    order = order[vote_weights[order] > 0]
    cumulative = np.cumsum(vote_weights[order] / np.bincount(queries, vote_weights)[queries[order]])
    offsets = np.searchsorted(queries[order], np.arange(query_count + 1))[:, None]
    indices = np.searchsorted(cumulative, np.append(0, cumulative)[offsets[:-1]] + levels - _TOLERANCE)
    indices = np.where(offsets[:-1] < offsets[1:], indices.clip(offsets[:-1], offsets[1:] - 1), -1)
    return np.append(values[order], np.nan)[indices]  # NaN for a query without voters.


class _GroupedVotes(NamedTuple):
    """The hits of one scope. Each has a query, a row weight, and the range of its slot in `values` and `counts`."""

    queries: np.ndarray
    row_weights: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    values: np.ndarray
    counts: np.ndarray

    def expand(self, query_start: int, query_stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the query (from `query_start`), value and total weight of each distinct value of each hit."""
        hits = slice(*np.searchsorted(self.queries, [query_start, query_stop]))
        hit, pair = expand_ranges(self.starts[hits], self.stops[hits])
        return self.queries[hits][hit] - query_start, self.values[pair], self.row_weights[hits][hit] * self.counts[pair]


def _group_votes(hits: Hits, scope_index: int, values: np.ndarray, weights: str) -> _GroupedVotes:
    """Count the distinct values in each hit slot of one scope."""
    slot_rows = hits.scopes[scope_index].slot_rows
    queries, distances, slots = unpack_hit_keys(hits.keys[scope_index])
    slots, hit_slot_indices = np.unique(slots, return_inverse=True)
    starts, stops = slot_rows.offsets[slots].astype(np.int64), slot_rows.offsets[slots + 1].astype(np.int64)
    slot_indices, positions = expand_ranges(starts, stops)
    distinct_values, ranks = np.unique(values[slot_rows.rows[positions]], return_inverse=True)
    pairs, pair_counts = np.unique(slot_indices << 32 | ranks, return_counts=True)
    pair_offsets = np.searchsorted(pairs >> 32, np.arange(len(slots) + 1))
    row_weights = compute_row_weights(hits.state, hits.k, queries, distances, weights)
    starts, stops = pair_offsets[hit_slot_indices], pair_offsets[hit_slot_indices + 1]
    return _GroupedVotes(queries, row_weights, starts, stops, distinct_values[pairs & 0xFFFFFFFF], pair_counts)
