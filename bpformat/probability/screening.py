"""The preselection of the earlier columns that a context tree of a wide table may test."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bpformat.typing import IntArray

MAX_CANDIDATES = 128
_MIN_CANDIDATES = 16
_MAX_TOTAL_CANDIDATES = 1 << 17  # Fitting time is proportional to this, so a very wide table has fewer per level.
_MAX_SCREENED_RECORDS = 1024
_LEVELS_PER_BLOCK = 128


def iter_candidate_parents(records: NDArray[np.int32]) -> Iterator[IntArray]:
    """Yield for each level up to `MAX_CANDIDATES` earlier levels: those most correlated with it, in increasing order.

    A matrix product compares a pair of columns far faster than a search for their best split.
    """
    level_count = len(records)
    candidate_count = min(max(_MAX_TOTAL_CANDIDATES // level_count, _MIN_CANDIDATES), MAX_CANDIDATES)
    yield from map(np.arange, range(min(level_count, candidate_count + 1)))
    if level_count <= candidate_count + 1:
        return
    codes = records[:, :: -(-records.shape[1] // _MAX_SCREENED_RECORDS)]
    # The distance from the mean shows dependencies that are not monotonic in the codes.
    deviations = _standardize_rows(codes)
    features = deviations, _standardize_rows(np.abs(deviations))
    for start in range(candidate_count + 1, level_count, _LEVELS_PER_BLOCK):
        stop = start + _LEVELS_PER_BLOCK
        products = [np.abs(child[start:stop] @ parent[:stop].T) for child in features for parent in features]
        for level, correlations in enumerate(np.maximum.reduce(products), start):
            levels = np.flatnonzero(correlations[:level] >= np.sort(correlations[:level])[-candidate_count])
            yield np.sort(levels[np.argsort(-correlations[levels], kind="stable")[:candidate_count]])


def _standardize_rows(matrix: np.ndarray) -> NDArray[np.float32]:
    """Return z-scores in units of 1/32. They are integers, so that their products are exact on every platform."""
    deviations = matrix - matrix.mean(axis=1, keepdims=True, dtype=float)
    return np.rint(32 * deviations / deviations.std(axis=1, keepdims=True).clip(1e-9)).astype(np.float32)
