"""Scoring of precomputed predictions.

Predictions have shape (n_rows, n_outputs): one value per target, or one probability per class of each target.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from bpformat._utils.standardization import compute_mean_and_scale
from bpformat.query.label_encoder import Classes
from bpformat.search.voting import select_classes
from bpformat.training.labels import EncodedLabels
from bpformat.typing import Scoring, Task

type ScoreFunction = Callable[[np.ndarray, np.ndarray, Classes], float]
"""Scores one target's true values or class indices, and its predictions."""

_JACKKNIFE_BLOCKS = 20
_MAX_RARE_FRACTION = 0.1  # Of the rows that a class would have if all classes were equal.
_MIN_RARE_CLASS_ROWS = 2


def choose_default_scoring(labels: EncodedLabels) -> str:
    """Return R² or accuracy, unless accuracy would undo the class weights or overlook a rare class."""
    if not labels.classes:
        return "r2"
    if labels.class_weight == "balanced":
        return "balanced_accuracy"
    for counts in map(np.bincount, labels.values.T):
        if ((counts >= _MIN_RARE_CLASS_ROWS) & (counts <= _MAX_RARE_FRACTION * counts.mean())).any():
            return "roc_auc" if max(map(len, labels.classes)) == 2 else "roc_auc_ovr"
    return "accuracy"


class Scorer:
    """A score for which higher is better. It is averaged over the targets, and is NaN where undefined."""

    def __init__(self, scoring: Scoring | None, task: Task) -> None:
        scoring = ("r2" if task == "regression" else "accuracy") if scoring is None else scoring
        self.name = scoring if isinstance(scoring, str) else "custom"
        if self.name in _OWN_SCORES[task]:
            self._score_target = _OWN_SCORES[task][self.name]
        else:
            from bpformat.training.tuning.sklearn_scoring import resolve_scorer, score_with_sklearn

            self._score_target = partial(score_with_sklearn, self.name, resolve_scorer(scoring))

    def __call__(self, labels: EncodedLabels, predictions: np.ndarray) -> float:
        by_target = np.split(predictions, labels.class_offsets[1:-1], axis=1) if labels.classes else predictions.T
        targets = zip(labels.values.T, by_target, labels.classes or [[]] * len(by_target), strict=True)
        return float(np.mean([self._score_target(*target) for target in targets]))

    def estimate_standard_error(self, labels: EncodedLabels, first: np.ndarray, second: np.ndarray) -> float:
        """Jackknife the standard error of the score difference between two predictions of shuffled rows."""
        block_count = min(_JACKKNIFE_BLOCKS, len(labels))
        masks = (np.arange(len(labels)) % block_count != block for block in range(block_count))
        differences = [self(labels[mask], first[mask]) - self(labels[mask], second[mask]) for mask in masks]
        return float(np.std(differences) * np.sqrt(block_count - 1))


def _compute_r2(true_values: np.ndarray, predictions: np.ndarray, _: Classes) -> float:
    if len(true_values) < 2:
        return math.nan
    if true_values.min() == true_values.max():
        return float((predictions == true_values).all())
    return float(1 - np.mean(np.square((predictions - true_values) / compute_mean_and_scale(true_values)[1])))


def _compute_accuracy(true_classes: np.ndarray, probabilities: np.ndarray, _: Classes) -> float:
    return np.mean(select_classes(probabilities) == true_classes)


def _compute_balanced_accuracy(true_classes: np.ndarray, probabilities: np.ndarray, _: Classes) -> float:
    counts = np.bincount(true_classes)
    correct_counts = np.bincount(true_classes, select_classes(probabilities) == true_classes)
    return float(np.mean(correct_counts[counts > 0] / counts[counts > 0]))


def _compute_auc(true_classes: np.ndarray, probabilities: np.ndarray, _: Classes) -> float:
    """Return the mean one-against-rest AUC of the classes that occur."""
    aucs = []
    for class_index in np.unique(true_classes):
        # Equal votes must tie despite rounding errors.
        values, is_positive = probabilities[:, class_index].round(12), true_classes == class_index
        positives, negatives = np.sort(values[is_positive]), np.sort(values[~is_positive])
        wins = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
        aucs.append(wins.mean() / 2 / len(negatives) if len(negatives) else math.nan)
    return float(np.mean(aucs))


# Tuning computes hundreds of scores, and importing scikit-learn and validating its input cost far more than these.
_OWN_SCORES: dict[Task, dict[str, ScoreFunction]] = {
    "regression": {"r2": _compute_r2},
    "classification": {
        "accuracy": _compute_accuracy,
        "balanced_accuracy": _compute_balanced_accuracy,
        "roc_auc": _compute_auc,
        "roc_auc_ovr": _compute_auc,
    },
}
