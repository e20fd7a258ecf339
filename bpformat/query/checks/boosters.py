"""Boosted trees for each fold of a cross-validation, with their capacity selected on the first fold."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bpformat._utils.parallel import map_parallel
from bpformat._utils.progress import track_progress
from bpformat.forest.boosting import DEFAULT_L2_PENALTY
from bpformat.forest.encoder import Encoder
from bpformat.forest.scores import ScoreFitter, apply_softmax
from bpformat.forest.training import train_forest
from bpformat.query.label_encoder import LabelEncoder
from bpformat.typing import FloatArray, IntArray

FOLD_COUNT = 5
_LOSS_TOLERANCE = 0.02  # Of capacities with nearly equal loss, the shallowest ranks label errors best.


class _Capacity(NamedTuple):
    trees: int
    depth: int
    learning_rate: float


_CAPACITIES = (_Capacity(100, 4, 0.2), _Capacity(60, 7, 0.2), _Capacity(80, 12, 0.2))


@dataclass(frozen=True)
class Booster:
    """Boosted trees with their scores by node and output."""

    encoder: Encoder
    node_scores: FloatArray
    intercepts: FloatArray
    scales: FloatArray
    class_offsets: IntArray | None

    def predict_outputs(self, matrix: FloatArray) -> FloatArray:
        sums = np.zeros((len(matrix), len(self.intercepts)))
        for leaves in self.encoder.find_leaves(matrix, 1).T:
            sums += self.node_scores[leaves]
        scores = sums * self.scales + self.intercepts
        return scores if self.class_offsets is None else apply_softmax(scores.T, self.class_offsets).T


@dataclass(frozen=True)
class CrossValidator:
    """Training rows, with the fold of each."""

    matrix: FloatArray
    labels: np.ndarray
    folds: IntArray
    encoder: LabelEncoder
    is_categorical: np.ndarray

    def fit_boosters(self, threads: int | None) -> list[Booster]:
        """Select the capacity on the first fold, and return the model for each fold."""
        with track_progress("Cross-validating", FOLD_COUNT, "folds") as advance:
            candidates = map_parallel(lambda capacity: (self._fit_booster(0, capacity), capacity), _CAPACITIES, threads)
            scored = [(self._compute_loss(booster, 0), booster, capacity) for booster, capacity in candidates]
            min_loss = min(loss for loss, _, _ in scored)
            max_loss = min_loss + _LOSS_TOLERANCE * abs(min_loss)
            _, first, capacity = min(scored, key=lambda item: item[0] > max_loss)
            boosters = [first]
            advance(1)
            for booster in map_parallel(lambda fold: self._fit_booster(fold, capacity), range(1, FOLD_COUNT), threads):
                boosters.append(booster)
                advance(1)
        return boosters

    def _fit_booster(self, fold: int, capacity: _Capacity) -> Booster:
        matrix, labels = self.matrix[self.folds != fold], self.labels[self.folds != fold]
        class_counts = list(map(len, self.encoder.classes))
        forest = train_forest(
            matrix,
            labels,
            task="classification" if class_counts else "regression",
            kind="boosted",
            seed=fold,
            threads=1,
            is_categorical=self.is_categorical,
            **capacity._asdict(),
        )
        encoder, fitter = Encoder(forest), ScoreFitter(labels, class_counts, np.ones(len(labels)), DEFAULT_L2_PENALTY)
        node_scores = np.zeros((forest.node_count, self.encoder.output_count), np.float32)
        node_scores[forest.is_leaf] = fitter.fit_leaf_scores(
            forest, encoder.find_leaves(matrix, 1), capacity.learning_rate
        ).T
        class_offsets = self.encoder.class_offsets if class_counts else None
        return Booster(encoder, node_scores, fitter.intercepts, fitter.scales, class_offsets)

    def _compute_loss(self, booster: Booster, fold: int) -> float:
        outputs, labels = booster.predict_outputs(self.matrix[self.folds == fold]), self.labels[self.folds == fold]
        if booster.class_offsets is None:
            return float(np.sum(abs(outputs - labels) / booster.scales))
        return -float(np.log(np.take_along_axis(outputs, labels + booster.class_offsets[:-1], 1) + 1e-3).sum())
