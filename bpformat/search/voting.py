"""Neighbor voting. The rows that tie at the k-th distance divide the remaining weight equally."""

from collections.abc import Callable, Sequence

import numpy as np

from bpformat._utils.jit import bare_kernel, inline
from bpformat.search.neighbors import Neighbors
from bpformat.search.scan.arguments import DISTANCE_SHIFT, FIELD_MASK, QUERY_SHIFT, TopKState
from bpformat.search.searcher import Hits
from bpformat.search.slot_labels import SlotLabels, add_slot_labels, get_slot_labels

_TOLERANCE = 1e-12  # Votes that differ by a smaller fraction are equal, so the order of summation does not matter.


def compute_row_weights(
    state: TopKState, k: int, queries: np.ndarray, distances: np.ndarray, weights: str
) -> np.ndarray:
    """Return the weight of one row at each pair of query and distance, scaled so that uniform weights are integers.

    `weights="distance"` follows scikit-learn: the inverse distance, but if any row is at distance 0, only those vote.
    """
    row_weights = np.empty(len(queries))
    _fill_row_weights(state, k, weights == "uniform", queries, distances, row_weights)
    return row_weights


@bare_kernel
def _fill_row_weights(
    state: TopKState, k: int, is_uniform: bool, queries: np.ndarray, distances: np.ndarray, row_weights: np.ndarray
) -> None:
    for index in range(len(queries)):
        row_weights[index] = _compute_row_weight(state, k, is_uniform, queries[index], distances[index])


@inline
def _compute_row_weight(state: TopKState, k: int, is_uniform: bool, query: int, distance: int) -> float:
    limit = state.limits[query]
    tie_count, has_duplicates = state.counts[query, limit], state.counts[query, 0] > 0
    # A query that found fewer than k rows may have none at its limit.
    weight = max(tie_count, 1) if distance < limit else min(k - state.counts_within_limit[query], 0) + tie_count
    if distance == 0:
        return weight * has_duplicates  # `sum_other_votes` may have emptied distance 0.
    return weight if is_uniform else weight * (not has_duplicates) * (1 / distance)


def sum_other_votes(
    hits: Hits, own_labels: np.ndarray, weights: str, sum_hits: Callable[[Hits], np.ndarray]
) -> np.ndarray:
    """Return the vote sums of queries that are stored rows, without their own votes. `hits` has one extra neighbor.

    A row is not summed unless it has duplicates, whose slot is summed once for all of them. Its weight is then an
    integer, so the subtraction is exact for classes.
    """
    limits, counts_within_limit, counts = hits.state
    counts[:, 0] -= 1
    hits = hits._replace(k=hits.k - 1, state=TopKState(limits, counts_within_limit - 1, counts))
    sums, queries = sum_hits(hits), np.arange(len(limits))
    own_labels = own_labels[hits.query_offset + queries]
    own_weights = compute_row_weights(hits.state, hits.k, queries, np.zeros_like(queries), weights)[:, None]
    if own_labels.dtype == np.float64:
        sums[:, :-1] -= own_weights * own_labels
    else:
        sums[queries[:, None], own_labels] -= own_weights
    sums[:, -1:] -= own_weights
    return sums


def sum_votes(hits: Hits, labels: Sequence[np.ndarray], width: int, weights: str) -> np.ndarray:
    """Return [query, width + 1]: the weighted sums of the voters' labels, then their total weight.

    `labels` has a [row, target] array for each scope: float64 values to sum, or int32 output columns to count in.
    """
    sums, state = np.zeros((len(hits.state.limits), width + 1)), hits.state
    for scope, keys, scope_labels in zip(hits.scopes, hits.keys, labels, strict=True):
        add_votes(
            state, hits.k, weights == "uniform", get_slot_labels(scope.slot_rows, scope_labels, width), keys, sums
        )
    return sums


@bare_kernel
def add_votes(
    state: TopKState, k: int, is_uniform: bool, labels: SlotLabels, keys: np.ndarray, sums: np.ndarray
) -> None:
    """Add the hits of one scope to `sums`."""
    for key in keys:
        weight = _compute_row_weight(state, k, is_uniform, key >> QUERY_SHIFT, key >> DISTANCE_SHIFT & FIELD_MASK)
        if weight:
            add_slot_labels(labels, key & FIELD_MASK, weight, sums, key >> QUERY_SHIFT)
    if labels.classes.size and not is_uniform:
        # A class is summed in more steps than the total, so rounding can make it larger.
        for query in range(len(sums)):
            for column in range(sums.shape[1]):
                sums[query, column] = min(sums[query, column], sums[query, -1])


def select_classes(probabilities: np.ndarray) -> np.ndarray:
    """Return the index of each row's maximum. The first index wins a tie."""
    indices = np.empty(len(probabilities), np.int64)
    fill_selected_classes(np.ascontiguousarray(probabilities, np.float64), 0, probabilities.shape[1], indices)
    return indices


@bare_kernel
def fill_selected_classes(votes: np.ndarray, start: int, stop: int, indices: np.ndarray) -> bool:
    """Apply `select_classes` to `votes[:, start:stop]`, at any scale. Return whether every row has a vote."""
    is_complete = True
    for row in range(len(votes)):
        maximum = total = 0.0
        for column in range(start, stop):
            maximum, total = max(maximum, votes[row, column]), total + votes[row, column]
        column = start
        while column + 1 < stop and votes[row, column] < maximum - _TOLERANCE * total:
            column += 1
        indices[row], is_complete = column - start, is_complete and total > 0
    return is_complete


def compute_voter_weights(hits: Hits, voters: Neighbors, weights: str) -> np.ndarray:
    """Return each voter's fraction of its query's vote. Over all rows that voted, the fractions sum to 1."""
    fractions, state = np.empty(len(voters.rows)), hits.state
    fill_voter_weights(state, hits.k, weights == "uniform", voters.lengths, voters.distances, fractions)
    return fractions


@bare_kernel
def fill_voter_weights(
    state: TopKState, k: int, is_uniform: bool, lengths: np.ndarray, distances: np.ndarray, fractions: np.ndarray
) -> None:
    start = 0
    for query in range(len(lengths)):
        total = 0.0
        for distance in range(state.limits[query] + 1):
            if state.counts[query, distance]:
                total += state.counts[query, distance] * _compute_row_weight(state, k, is_uniform, query, distance)
        for index in range(start, start + lengths[query]):
            fractions[index] = _compute_row_weight(state, k, is_uniform, query, distances[index]) / total
        start += lengths[query]
