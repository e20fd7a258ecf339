"""Brute-force NumPy reference implementations of search and voting."""

import numpy as np


def unpack_paths(codes, tree_count, depth):
    return np.unpackbits(codes, axis=1, count=tree_count * depth).reshape(len(codes), tree_count, depth)


def compute_distances(queries, stored, tree_count, depth, metric="hamming", compute_leaf_depths=None):
    differs = unpack_paths(queries, tree_count, depth)[:, None] != unpack_paths(stored, tree_count, depth)
    if metric == "hamming":
        return differs.sum(axis=(2, 3))
    if metric == "leaf":
        return differs.any(axis=3).sum(axis=2)
    query_depths, stored_depths = (
        compute_leaf_depths(queries).astype(int)[:, None],
        compute_leaf_depths(stored).astype(int),
    )
    return np.where(differs.any(axis=3), query_depths + stored_depths - 2 * differs.argmax(axis=3), 0).sum(axis=2)


def find_nearest(distances, k, where=None):
    allowed_rows = np.arange(distances.shape[1]) if where is None else np.flatnonzero(where)
    rows = allowed_rows[np.argsort(distances[:, allowed_rows], axis=1, kind="stable")[:, :k]]
    return np.take_along_axis(distances, rows, axis=1), rows


def compute_vote_fractions(distances, k, weights="uniform"):
    """Return [query, stored row]: each row's fraction of the vote."""
    k = min(k, distances.shape[1])
    kth_distances = np.sort(distances, axis=1)[:, k - 1 : k]
    is_closer, is_tied = distances < kth_distances, distances == kth_distances
    votes = is_closer + is_tied * (k - is_closer.sum(axis=1, keepdims=True)) / is_tied.sum(axis=1, keepdims=True)
    if weights == "distance":
        votes *= np.where((distances == 0).any(axis=1, keepdims=True), distances == 0, 1 / np.maximum(distances, 1))
    return votes / votes.sum(axis=1, keepdims=True)
