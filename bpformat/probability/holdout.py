"""Measures of a sample against held-out rows: how realistic it is, and how much it memorizes the training rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bpformat._utils.jit import kernel
from bpformat._utils.parallel import map_parallel
from bpformat.errors import InputError
from bpformat.typing import IntArray

_MIN_ROWS = 10
_MAX_DISCRIMINATOR_ROWS = 25_000
_MAX_CATEGORIES = 255  # The limit of scikit-learn. It treats a feature with more as ordinal.
_MAX_QUERY_ROWS = 5000
_MAX_REFERENCE_CELLS = 1 << 21
_QUERY_BLOCK_ROWS = 100
_MISSING_COORDINATE = 2.0


class ComparedColumn(NamedTuple):
    """One column of the table, the sample and the holdout, concatenated in that order."""

    codes: IntArray
    numeric_code_count: int
    """The number of leading codes that are in the order of numbers or times."""


class HoldoutMeasures(NamedTuple):
    """The attributes of `Report` that need a holdout."""

    discriminator_auc: float
    dcr_share: float
    discriminator_roc: pd.Series
    closest_distances: pd.DataFrame


def measure_holdout(columns: Sequence[ComparedColumn], row_counts: Sequence[int]) -> HoldoutMeasures:
    """Compare equally sized random subsets of the table, the sample and the holdout, which have `row_counts` rows."""
    for name, row_count in zip(("sample", "holdout"), row_counts[1:], strict=True):
        if row_count < _MIN_ROWS:
            raise InputError(f"{name} must have at least {_MIN_ROWS} rows to train a discriminator, got {row_count}.")
    rng = np.random.default_rng(0)
    table_rows, sample_rows, holdout_rows = map(
        rng.permutation, np.split(np.arange(sum(row_counts)), np.cumsum(row_counts)[:-1])
    )
    class_size = min(len(sample_rows), len(holdout_rows), _MAX_DISCRIMINATOR_ROWS)
    auc, roc = _train_discriminator(columns, holdout_rows[:class_size], sample_rows[:class_size])

    reference_size = min(len(table_rows), len(holdout_rows), max(_MAX_REFERENCE_CELLS // len(columns), 100))
    subsets = sample_rows[:_MAX_QUERY_ROWS], table_rows[:reference_size], holdout_rows[:reference_size]
    coordinates = np.array([_compute_coordinates(column, np.concatenate(subsets)) for column in columns], np.float32)
    queries, *references = np.hsplit(coordinates, [len(subsets[0]), len(subsets[0]) + reference_size])
    to_table, to_holdout = (_compute_closest_distances(queries, reference) for reference in references)
    dcr_share = float(np.mean((to_table < to_holdout) + (to_table == to_holdout) / 2))
    return HoldoutMeasures(auc, dcr_share, roc, pd.DataFrame({"table": to_table, "holdout": to_holdout}))


def _train_discriminator(
    columns: Sequence[ComparedColumn], real_rows: IntArray, sampled_rows: IntArray
) -> tuple[float, pd.Series]:
    """Return the cross-validated AUC and ROC curve of a classifier of real and sampled rows."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import auc, roc_curve
    from sklearn.model_selection import cross_val_predict
    from threadpoolctl import threadpool_limits

    rows = np.concatenate([real_rows, sampled_rows])
    features = np.array([column.codes[rows] for column in columns], float).T
    is_sampled = np.arange(len(rows)) >= len(real_rows)
    is_categorical = [not column.numeric_code_count and column.codes.max() < _MAX_CATEGORIES for column in columns]
    classifier = HistGradientBoostingClassifier(
        categorical_features=is_categorical, early_stopping=True, random_state=0
    )
    # Its threads synchronize at every node, which is far slower than one thread when the CPUs are busy.
    with threadpool_limits(1, "openmp"):
        scores = cross_val_predict(classifier, features, is_sampled, cv=3, method="decision_function")
    false_positive_rates, true_positive_rates, _ = roc_curve(is_sampled, scores)
    return float(auc(false_positive_rates, true_positive_rates)), pd.Series(true_positive_rates, false_positive_rates)


def _compute_coordinates(column: ComparedColumn, rows: IntArray) -> np.ndarray:
    """Return quantiles for numbers and times. Any other value is at least 1 away from every different value."""
    codes = column.codes[rows]
    if not column.numeric_code_count:
        return codes
    counts = np.bincount(codes)
    quantiles = (np.cumsum(counts) - counts / 2) / len(codes)
    return np.where(codes < column.numeric_code_count, quantiles[codes], _MISSING_COORDINATE)


def _compute_closest_distances(queries: NDArray[np.float32], reference: NDArray[np.float32]) -> np.ndarray:
    reference = np.ascontiguousarray(reference)

    def search_block(start: int) -> np.ndarray:
        return _find_closest_distances(queries[:, start : start + _QUERY_BLOCK_ROWS].copy(), reference)

    blocks = map_parallel(search_block, range(0, queries.shape[1], _QUERY_BLOCK_ROWS), None)
    return np.concatenate(list(blocks)) / len(queries)


@kernel
def _find_closest_distances(queries: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return each query's L1 distance to its closest reference row, with each column's term limited to 1.

    Both matrices are indexed as `[column, row]`, so that the inner loop is vectorized.
    """
    closest_distances, distances = np.empty(queries.shape[1]), np.empty(reference.shape[1], np.float32)
    for query in range(queries.shape[1]):
        distances[:] = 0
        for column in range(len(queries)):
            coordinate = queries[column, query]
            for row in range(len(distances)):
                distances[row] += min(abs(reference[column, row] - coordinate), np.float32(1))
        closest_distances[query] = distances.min()
    return closest_distances
