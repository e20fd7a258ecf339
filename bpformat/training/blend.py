"""Fitting a blend: its leaf scores on training rows, and its coefficients on validation rows."""

from collections.abc import Mapping

import numpy as np

from bpformat.core.blend import Blend
from bpformat.forest.boosting import DEFAULT_L2_PENALTY, DEFAULT_LEARNING_RATE
from bpformat.forest.paths import codes_to_leaves
from bpformat.forest.scores import ScoreFitter, apply_softmax
from bpformat.forest.structure import Forest
from bpformat.query.blend_kernels import INTERCEPT_TERM
from bpformat.training.labels import EncodedLabels
from bpformat.typing import Codes

K_VALUES = (1, 3, 10, 40)

# The validation rows say nothing about residuals if the scores fit them perfectly. These priors then let the votes of
# appended rows overrule the scores.
_CLASS_PRIOR = np.array([1, 1, *[1 / len(K_VALUES)] * len(K_VALUES), *[1] * len(K_VALUES)], float)
_REGRESSION_PRIOR = np.array([1, 0, *[0] * len(K_VALUES), *[1 / len(K_VALUES)] * len(K_VALUES)], float)
_CLASS_PRIOR_PRECISION = 1.0
_REGRESSION_PRIOR_PRECISION = 10.0
_MAX_CELLS = 1 << 24
_MAX_NEWTON_STEPS = 50


def fit_leaf_scores(
    forest: Forest, codes: Codes, labels: EncodedLabels, hyperparameters: Mapping[str, float], threads: int | None
) -> Blend:
    """Return a blend whose coefficients are the priors."""
    row_indices = labels.sample_rows(_MAX_CELLS // max(labels.output_count, forest.tree_count // 2), seed=0)
    class_counts, l2_penalty = list(map(len, labels.classes)), hyperparameters.get("l2_penalty", DEFAULT_L2_PENALTY)
    fitter = ScoreFitter(labels.values[row_indices], class_counts, np.ones(len(row_indices)), l2_penalty)
    leaves = codes_to_leaves(forest, codes[row_indices], threads)
    scores = fitter.fit_leaf_scores(forest, leaves, hyperparameters.get("learning_rate", DEFAULT_LEARNING_RATE))
    prior = _CLASS_PRIOR if labels.classes else _REGRESSION_PRIOR
    return Blend(labels.classes, fitter.intercepts, fitter.scales, scores.astype(np.float16), K_VALUES, prior)


def fit_coefficients(terms: np.ndarray, labels: EncodedLabels) -> tuple[np.ndarray, float]:
    """Regress class indices or standardized labels on the terms of a `Blender`.

    Also return the log-likelihood of the labels, less that of a constant prediction.
    """
    coefficients, gain = _fit_logistic(terms, labels) if labels.classes else _fit_ridge(terms, labels.values)
    return coefficients.round(4), gain  # Later digits depend on the linear algebra library's order of summation.


def _fit_ridge(terms: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, float]:
    design = terms.reshape(len(terms), -1)
    errors = expected.ravel() - _REGRESSION_PRIOR @ design
    ridge = _REGRESSION_PRIOR_PRECISION * np.mean(errors**2) * np.eye(len(terms))
    change = np.linalg.lstsq(design @ design.T + ridge, design @ errors)[0]
    variance_ratio = (np.mean(expected**2) + 1e-12) / (np.mean((errors - change @ design) ** 2) + 1e-12)
    return _REGRESSION_PRIOR + change, expected.size / 2 * np.log(variance_ratio)


def _fit_logistic(terms: np.ndarray, labels: EncodedLabels) -> tuple[np.ndarray, float]:
    """Minimize the log loss by Newton's method with step halving."""
    terms, offsets = np.ascontiguousarray(terms.swapaxes(1, 2)), labels.class_offsets
    true_cells = (labels.values + offsets[:-1]).T, np.arange(len(labels))
    true_term_sums = terms[:, *true_cells].sum(axis=(1, 2))

    def evaluate(coefficients: np.ndarray) -> tuple[float, float, np.ndarray]:
        probabilities = apply_softmax(np.tensordot(coefficients, terms, 1), offsets)
        loss = -np.log(np.maximum(probabilities[true_cells], 1e-300)).sum()
        return loss + _CLASS_PRIOR_PRECISION / 2 * np.sum((coefficients - _CLASS_PRIOR) ** 2), loss, probabilities

    coefficients = np.eye(len(terms))[INTERCEPT_TERM]
    objective, loss, probabilities = evaluate(coefficients)
    constant_loss = loss
    for _ in range(_MAX_NEWTON_STEPS):
        weighted = terms * probabilities
        means = np.stack([part.sum(axis=1) for part in np.split(weighted, offsets[1:-1], axis=1)], axis=1)
        means, weighted = means.reshape(len(terms), -1), weighted.reshape(len(terms), -1)
        gradient = means.sum(axis=1) - true_term_sums + _CLASS_PRIOR_PRECISION * (coefficients - _CLASS_PRIOR)
        hessian = weighted @ terms.reshape(len(terms), -1).T - means @ means.T
        step = np.linalg.solve(hessian + _CLASS_PRIOR_PRECISION * np.eye(len(terms)), gradient)
        if step @ gradient < 1e-3:
            break
        while (result := evaluate(coefficients - step))[0] > objective:
            step /= 2
        coefficients, (objective, loss, probabilities) = coefficients - step, result
    return coefficients, constant_loss - loss
