"""Training of a forest on a sample of rows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bpformat._utils.limits import MAX_DEPTH, MAX_TREES
from bpformat._utils.parallel import map_parallel
from bpformat._utils.progress import track_progress
from bpformat._utils.validation import validate_choice, validate_integer
from bpformat.errors import InputError
from bpformat.forest.boosting import fit_boosted_trees
from bpformat.forest.grower import GrowthOptions, grow_tree
from bpformat.forest.ranks import ColumnKind, RankMatrix, RankTree
from bpformat.forest.structure import Forest
from bpformat.forest.targets import Targets
from bpformat.typing import FOREST_KINDS, TASKS, ForestKind, Task

MAX_ROWS = 1 << 24

_MAX_OUTPUTS = 14  # With the count and the weight, they fill four blocks of lanes.


def train_forest(
    feature_matrix: np.ndarray,
    labels: np.ndarray | None,
    *,
    task: Task | None,
    kind: ForestKind = "random",
    trees: int = 50,
    depth: int = 8,
    seed: int = 0,
    weights: np.ndarray | None = None,
    threads: int | None = None,
    is_categorical: np.ndarray | None = None,
    one_hot: bool = False,
    **hyperparameters: Any,
) -> Forest:
    """Train exactly `trees` trees of at most `depth` levels. The result does not depend on `threads`.

    `labels` has shape (n_rows, n_outputs) and contains class indices or numeric targets, according to `task`; a
    "clustering" forest ignores both. In a column with no missing training value, a missing value follows the column's
    median. A "boosted" forest tests the columns of the mask `is_categorical` for sets of category indices; the other
    kinds treat the indices as ordered, as the papers do. With `one_hot`, each split tests for one value.

    The `hyperparameters` are:

    - `max_features`: the fraction of columns that each split evaluates (default: the square root of the column count,
      or 0.5 for "boosted");
    - `min_leaf`: the minimum number of rows in a leaf (default: 1, or 5 for "boosted");
    - `learning_rate`: the shrinkage factor of each "boosted" tree (default: 0.3);
    - `l2_penalty`: the number of rows with which a "boosted" node is drawn to its parent's score (default: 100).
    """
    validate_training_options(kind, trees, depth, seed, hyperparameters)
    row_count = len(feature_matrix)
    weights = _normalize_weights(weights, row_count)
    labels = None if kind == "clustering" else _validate_labels(labels, task, kind, row_count)
    matrix = RankMatrix.from_features(feature_matrix, threads)
    if one_hot:
        matrix = matrix.with_column_kind(np.ones(len(matrix.ranks), bool), ColumnKind.ONE_HOT)
    if kind == "boosted":
        assert labels is not None
        if is_categorical is not None:
            matrix = matrix.with_column_kind(is_categorical, ColumnKind.CATEGORICAL)
        fitted = fit_boosted_trees(matrix, labels, task, weights, trees, int(depth), seed, **hyperparameters)
    else:
        targets = Targets.from_ranks(matrix.ranks) if labels is None else Targets.from_labels(labels, task)
        fitted = _fit_independent_trees(
            matrix, targets, weights, kind, trees, int(depth), seed, threads, **hyperparameters
        )
    return matrix.assemble_forest(_report_progress(fitted, trees), depth)


def draw_bag_counts(row_count: int, *, seed: int, tree: int) -> np.ndarray:
    """Return each row's count in the bootstrap sample of one tree of a "random" forest; 0 if it is out of bag."""
    sampled_rows = np.random.default_rng([seed, tree, 0]).integers(row_count, size=row_count)
    return np.bincount(sampled_rows, minlength=row_count)


def _fit_independent_trees(
    matrix: RankMatrix,
    targets: Targets,
    weights: np.ndarray,
    kind: ForestKind,
    tree_count: int,
    depth: int,
    seed: int,
    threads: int | None,
    max_features: float | None = None,
    min_leaf: int = 1,
) -> Iterator[RankTree]:
    column_count, row_count = matrix.ranks.shape
    candidate_count = math.isqrt(column_count) if max_features is None else max(1, round(max_features * column_count))
    options = GrowthOptions(depth, candidate_count, int(min_leaf), has_random_thresholds=kind != "random")

    def fit_tree(tree: int) -> RankTree:
        rng = np.random.default_rng([seed, tree, 1])
        tree_weights = weights * draw_bag_counts(row_count, seed=seed, tree=tree) if kind == "random" else weights
        return grow_tree(matrix, targets.limit_width(_MAX_OUTPUTS, rng), tree_weights, options, rng)

    return map_parallel(fit_tree, range(tree_count), threads)


def _report_progress[Item](trees: Iterator[Item], tree_count: int) -> Iterator[Item]:
    with track_progress("Training", tree_count, "trees") as advance:
        for tree in trees:
            advance(1)
            yield tree


def validate_training_options(
    kind: str, trees: int, depth: int, seed: int, hyperparameters: Mapping[str, object]
) -> None:
    """Raise `InputError` if an option of `train_forest` is invalid."""
    validate_choice("forest", kind, FOREST_KINDS)
    validate_integer("trees", trees, 1, MAX_TREES)
    validate_integer("depth", depth, 1, MAX_DEPTH)
    validate_integer("seed", seed, 0, (1 << 64) - 1)
    supported_names = ["max_features", "min_leaf", *(["learning_rate", "l2_penalty"] if kind == "boosted" else [])]
    for name, value in hyperparameters.items():
        validate_choice(f"A hyperparameter of forest={kind!r}", name, supported_names)
        if name == "min_leaf":
            validate_integer(name, value, 1, MAX_ROWS)
        elif name == "l2_penalty":
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"{name} must be a number > 0, got {value!r}.")
        elif not (isinstance(value, int | float) and 0 < value <= 1):
            raise InputError(f"{name} must be a number > 0 and <= 1, got {value!r}.")


def _normalize_weights(weights: np.ndarray | None, row_count: int) -> np.ndarray:
    """Validate the row count and the weights, and scale the weights to a mean of 1."""
    if not 1 <= row_count <= MAX_ROWS:
        raise InputError(f"Training needs 1 to {MAX_ROWS} rows, got {row_count}.")
    weights = np.ones(row_count) if weights is None else np.asarray(weights, np.float64)
    if weights.shape != (row_count,) or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise InputError(f"weights must be {row_count} finite non-negative numbers, one per row, and not all zero.")
    weights = weights / weights.max()
    return weights / weights.mean()


def _validate_labels(labels: np.ndarray | None, task: Task | None, kind: ForestKind, row_count: int) -> np.ndarray:
    """Return the labels with shape (n_rows, n_outputs)."""
    if labels is None:
        raise InputError(f'forest="{kind}" needs labels; specify a target, or use forest="clustering".')
    validate_choice("task", task, TASKS)
    if len(labels) != row_count or labels.size == 0:
        raise InputError(f"labels must have {row_count} rows and at least one column, got shape {labels.shape}.")
    if not np.isfinite(labels).all():
        raise InputError(f"{(~np.isfinite(labels)).sum()} labels are missing or infinite; remove those rows.")
    return labels.reshape(row_count, -1)
