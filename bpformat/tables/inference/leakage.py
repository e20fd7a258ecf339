"""Detection of a feature that almost determines a target."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from bpformat.errors import emit_notice
from bpformat.tables.arrays import from_numpy, get_values
from bpformat.tables.field import Field
from bpformat.tables.inference.targets import encode_classes
from bpformat.typing import ColumnName, Task

_MIN_LEAKAGE_ROWS = 50
_MAX_LEAKAGE_ROWS = 2000
_MAX_LEAKAGE_CELLS = 1 << 19
_MAX_LEAKAGE_TARGETS = 4


def check_target_leakage(
    feature_names: Sequence[ColumnName],
    build_matrix: Callable[[np.ndarray], np.ndarray],
    targets: Sequence[Field],
    sample_labels: Sequence[pa.Array],
    task: Task,
) -> None:
    """Test a subsample of the training sample. `build_matrix` returns the features of its rows at sorted indices."""
    rng, sample_size = np.random.default_rng(0), len(sample_labels[0])
    row_count = min(sample_size, _MAX_LEAKAGE_ROWS, _MAX_LEAKAGE_CELLS // len(feature_names))
    row_indices = np.sort(rng.choice(sample_size, row_count, replace=False))
    matrix = build_matrix(row_indices)
    # Without shuffling, every constant column of a table that is sorted by label would be reported.
    order = rng.permutation(row_count)
    for field, labels in zip(targets[:_MAX_LEAKAGE_TARGETS], sample_labels, strict=False):
        _report_leakage(feature_names, matrix[order], field, labels.take(from_numpy(row_indices[order])), task)


def _report_leakage(
    feature_names: Sequence[ColumnName], feature_matrix: np.ndarray, target: Field, labels: pa.Array, task: Task
) -> None:
    """Emit a notice if rows that are adjacent in the order of one feature almost always agree on the label."""
    row_count = len(feature_matrix)
    if row_count < _MIN_LEAKAGE_ROWS:
        return
    order = np.argsort(feature_matrix, axis=0, kind="stable")
    if task == "classification":
        classes = encode_classes(labels)
        if classes.max() >= row_count / 4:
            return
        chance_disagreement = 1 - np.sum((np.bincount(classes) / len(classes)) ** 2)
        disagreement, max_ratio = (np.diff(classes[order], axis=0) != 0).sum(axis=0) - classes.max(), 0.02
    else:
        _, inverse, counts = np.unique(get_values(labels), return_inverse=True, return_counts=True)
        ranks = (np.cumsum(counts) - counts / 2)[inverse]
        chance_disagreement = 2 * ranks.var()
        disagreement, max_ratio = (np.diff(ranks[order], axis=0) ** 2).sum(axis=0), 0.01
    best_index = int(disagreement.argmin())
    expected_disagreement = chance_disagreement * row_count
    if expected_disagreement >= 20 and disagreement[best_index] <= max_ratio * expected_disagreement:
        emit_notice(
            f"Possible target leakage: column {feature_names[best_index]!r} almost determines target {target.name!r}. "
            "If it is not available at prediction time, name it in drop=."
        )
