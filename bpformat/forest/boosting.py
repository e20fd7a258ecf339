"""Gradient boosting with one tree per round, for any number of classes or outputs."""

import math
from collections.abc import Iterator

import numpy as np

from bpformat.forest.grower import GrowthOptions, grow_tree
from bpformat.forest.ranks import RankMatrix, RankTree
from bpformat.forest.scores import MAX_OUTPUTS, ScoreFitter
from bpformat.forest.targets import Targets, factorize_labels
from bpformat.typing import Task

DEFAULT_LEARNING_RATE = 0.3
DEFAULT_L2_PENALTY = 100.0

_MAX_SPLIT_OUTPUTS = 6  # With the count and the weight, they fill two blocks of lanes.
_MIN_TREE_ROWS = 1 << 14
_MAX_TREE_ROWS = 1 << 16
_UNIFORM_FRACTION = 0.25
_SKETCH_OUTPUTS = 16
_SPLIT_PENALTY_FRACTION = 0.05  # A leaf that is too small for a step still gives useful neighbors.
_MIN_GAIN = 1e-9


def fit_boosted_trees(
    matrix: RankMatrix,
    labels: np.ndarray,
    task: Task | None,
    weights: np.ndarray,
    tree_count: int,
    depth: int,
    seed: int,
    max_features: float = 0.5,
    min_leaf: int = 5,
    learning_rate: float = DEFAULT_LEARNING_RATE,
    l2_penalty: float = DEFAULT_L2_PENALTY,
) -> Iterator[RankTree]:
    """Yield the tree of each round. `train_forest` documents the hyperparameters."""
    rng = np.random.default_rng(seed)
    labels, class_counts = factorize_labels(labels) if task == "classification" else (labels, [])
    if (sum(class_counts) or labels.shape[1]) > MAX_OUTPUTS:
        targets = Targets.from_indicators(labels, class_counts) if class_counts else Targets.from_labels(labels, task)
        labels, class_counts = targets.limit_width(_SKETCH_OUTPUTS, rng).outputs.astype(np.float64), []
    fitter = ScoreFitter(labels, class_counts, weights, l2_penalty)
    candidate_count = math.ceil(max_features * len(matrix.ranks))
    options = GrowthOptions(
        depth, candidate_count, int(min_leaf), _SPLIT_PENALTY_FRACTION * fitter.l2_penalty, _MIN_GAIN
    )
    for _ in range(tree_count):
        residuals, hessians = fitter.residuals[fitter.free_outputs], fitter.hessians[fitter.free_outputs].mean(axis=0)
        rows, row_weights = _sample_rows(residuals, weights, rng)
        steps = residuals[:, rows] / hessians[rows]
        if len(class_counts) == 1 and class_counts[0] > 2:
            steps = _drop_redundant_dimension(steps)
        targets = Targets(np.ascontiguousarray(steps.T))
        sample = matrix if len(rows) == len(weights) else matrix._replace(ranks=matrix.ranks.take(rows, axis=1))
        tree = grow_tree(
            sample, targets.limit_width(_MAX_SPLIT_OUTPUTS, rng), row_weights * hessians[rows], options, rng
        )
        fitter.add_tree(tree.nodes["parent"].copy(), matrix.find_leaves(tree), float(learning_rate))
        yield tree


def _drop_redundant_dimension(steps: np.ndarray) -> np.ndarray:
    """Rotate class residuals, which sum to zero, to Helmert coordinates. That keeps distances and saves a lane."""
    counts = np.arange(1, len(steps), dtype=np.float32)[:, None]
    return (steps[:-1].cumsum(axis=0) - counts * steps[1:]) / np.sqrt(counts * (counts + 1))


def _sample_rows(residuals: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that one tree is grown on, and their weights.

    Of many rows, some are drawn by the size of their residuals and reweighted, which keeps sums unbiased.
    """
    sample_size = min(_MAX_TREE_ROWS, max(_MIN_TREE_ROWS, len(weights) // 2))
    if len(weights) <= sample_size:
        return np.arange(len(weights)), weights
    sizes = weights * np.abs(residuals).sum(axis=0)
    sizes += weights * (_UNIFORM_FRACTION * sizes.mean() + _MIN_GAIN)
    probabilities = np.minimum(1, sizes * (sample_size / sizes.sum()))
    rows = np.flatnonzero(rng.random(len(weights)) < probabilities)
    return rows, weights[rows] / probabilities[rows]
