"""Scoring of precomputed predictions with any scikit-learn scorer."""

import difflib
import warnings
from collections.abc import Callable

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import get_scorer, get_scorer_names

from bpformat.errors import InputError
from bpformat.query.label_encoder import Classes
from bpformat.search.voting import select_classes
from bpformat.typing import Scoring


def resolve_scorer(scoring: Scoring) -> Callable[..., float]:
    if not callable(scoring) and not (isinstance(scoring, str) and scoring in get_scorer_names()):
        closest = difflib.get_close_matches(str(scoring), get_scorer_names(), 1, 0)[0]
        raise InputError(f"scoring must be a scikit-learn scorer or its name, got {scoring!r} (closest: {closest!r}).")
    return get_scorer(scoring)


def score_with_sklearn(
    name: str, scorer: Callable[..., float], true_values: np.ndarray, predictions: np.ndarray, classes: Classes
) -> float:
    """Score one target. `name` is "custom" for a scorer that has none."""
    estimator: BaseEstimator = _PrecomputedRegressor(predictions)
    if classes:
        # Named scorers treat 1 as the positive class, so other labels are replaced by their indices.
        uses_indices = name != "custom" and not (isinstance(classes[0], int) and (len(classes) > 2 or 1 in classes))
        class_values = np.arange(len(classes)) if uses_indices else np.array(classes)
        estimator = _PrecomputedClassifier(predictions, class_values, np.unique(true_values))
        true_values = class_values[true_values]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UndefinedMetricWarning)
            warnings.filterwarnings("ignore", "y_pred contains classes not in y_true|A single label was found")
            return scorer(estimator, np.arange(len(true_values))[:, None], true_values)
    except (ValueError, AttributeError) as error:
        if classes and (true_values == true_values[0]).all():
            return np.nan
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"scoring={name!r} does not apply to this target ({reason}); choose another.") from None


class _PrecomputedRegressor(RegressorMixin, BaseEstimator):
    """Adapts predictions to the estimator interface. Its only feature is the row index."""

    def __init__(self, predictions: np.ndarray) -> None:
        self.predictions = predictions

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.predictions[X[:, 0]]


class _PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    """Adapts probabilities to the estimator interface. Scorers reject a class that no row has, so it is omitted."""

    def __init__(self, probabilities: np.ndarray, class_values: np.ndarray, present_classes: np.ndarray) -> None:
        self.probabilities, self.class_values = probabilities, class_values
        self.present_classes = present_classes if len(present_classes) > 1 else np.arange(len(class_values))
        self.classes_ = class_values[self.present_classes]

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.class_values[select_classes(self.probabilities[X[:, 0]])]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        # Equal votes must tie despite rounding errors.
        probabilities = self.probabilities[X, self.present_classes].round(12) + 1e-300
        if len(self.present_classes) == len(self.class_values):
            return probabilities
        return probabilities / probabilities.sum(axis=1, keepdims=True)
