"""Validation folds, and the predictions of a candidate forest on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from bpformat.core.blend import Blend
from bpformat.core.model import Model
from bpformat.forest.encoder import Encoder
from bpformat.forest.structure import Forest
from bpformat.query.backend import VoteOptions
from bpformat.query.label_encoder import normalize_votes
from bpformat.training.blend import fit_coefficients, fit_leaf_scores
from bpformat.training.config import TrainingConfig
from bpformat.training.labels import EncodedLabels
from bpformat.training.sampling import TrainingSample
from bpformat.training.tuning.voting import NeighborVoter, truncate_codes
from bpformat.typing import Codes, Metric, Weights

_MAX_FOLDS = 3
_MIN_FOLD_ROWS = 1 << 12
_MAX_FOLD_ROWS = 1 << 15
_MINORITY_ROWS = 150
_MAX_PREDICTION_CELLS = 1 << 19  # Bounds memory when there are many classes.


class FittedFold(NamedTuple):
    forest: Forest
    codes: Codes
    """The codes of every row of the sample."""
    voter: NeighborVoter
    """Over the fold's training rows."""


class ValidatedBlend(NamedTuple):
    blend: Blend
    """With the leaf scores of the last fold."""
    predictions: np.ndarray
    gain: float
    """The log-likelihood of the validation labels, less that of a constant prediction."""


def fit_forest(
    sample: TrainingSample,
    config: TrainingConfig,
    fitted_model: Model | None,
    threads: int | None,
    row_indices: np.ndarray | None = None,
) -> tuple[Forest, Codes]:
    """Return the forest of `fitted_model` or one trained on `row_indices`, and the codes of the whole sample."""
    if fitted_model:
        return fitted_model.forest, fitted_model.encode_matrix(sample.feature_matrix, threads)
    forest = sample.train_forest(config, threads, row_indices)
    return forest, Encoder(forest).encode(sample.feature_matrix, threads)


class ValidationFolds:
    """Three folds for a small sample. A large sample needs only one."""

    def __init__(self, sample: TrainingSample, fitted_model: Model | None, seed: int, threads: int | None) -> None:
        assert sample.labels is not None
        self._sample, self._labels, self._fitted_model, self._threads = sample, sample.labels, fitted_model, threads
        order = np.random.default_rng([seed, 2]).permutation(len(self._labels))
        fold_rows = _choose_fold_rows(self._labels)
        max_fold_rows = min(fold_rows, 1 + _MAX_PREDICTION_CELLS // self._labels.output_count)
        folds = np.array_split(order[: _MAX_FOLDS * max_fold_rows], _MAX_FOLDS)
        fold_count = -(-min(fold_rows // 2, max_fold_rows) // len(folds[0]))
        self._validation_rows = folds[:fold_count]
        self._training_rows = [np.delete(np.arange(len(order)), indices) for indices in self._validation_rows]
        self.validation_labels: EncodedLabels = self._labels[np.concatenate(self._validation_rows)]

    def fit(self, config: TrainingConfig) -> list[FittedFold]:
        return [
            self._index_fold(*fit_forest(self._sample, config, self._fitted_model, self._threads, indices), indices)
            for indices in self._training_rows
        ]

    def truncate(self, folds: Sequence[FittedFold], tree_count: int) -> list[FittedFold]:
        """Keep the first `tree_count` trees of each fold."""
        return [
            self._index_fold(forest.truncate(tree_count), truncate_codes(codes, tree_count * forest.depth), indices)
            for (forest, codes, _), indices in zip(folds, self._training_rows, strict=True)
        ]

    def iter_votes(
        self, folds: Sequence[FittedFold], metric: Metric, k_values: Sequence[int], weightings: Sequence[Weights]
    ) -> Iterator[tuple[VoteOptions, np.ndarray]]:
        """Predict the validation rows with every combination of options."""
        by_fold = [
            fold.voter.predict(fold.codes[indices], metric, k_values, weightings)
            for fold, indices in zip(folds, self._validation_rows, strict=True)
        ]
        options = (VoteOptions(k, metric, weights) for k, weights in product(k_values, weightings))
        return zip(options, np.concatenate(by_fold, axis=1), strict=True)

    def fit_blend(self, folds: Sequence[FittedFold], config: TrainingConfig) -> ValidatedBlend:
        """Fit leaf scores on the training rows of each fold, and one set of coefficients on all validation rows."""
        blenders, terms, validation_labels = [], [], []
        for (forest, codes, voter), training, validation in zip(
            folds, self._training_rows, self._validation_rows, strict=True
        ):
            blend = fit_leaf_scores(
                forest, codes[training], self._labels[training], config.hyperparameters, self._threads
            )
            blenders.append(voter.create_blender(blend))
            terms.append(np.concatenate(list(voter.iter_blend_terms(blenders[-1], codes[validation])), axis=1))
            validation_labels.append(blend.standardize(self._labels.values[validation]))
        labels = replace(self._labels, values=np.concatenate(validation_labels))
        coefficients, gain = fit_coefficients(np.concatenate(terms, axis=1), labels)
        sums = [
            blender.combine_terms(fold_terms, coefficients) for blender, fold_terms in zip(blenders, terms, strict=True)
        ]
        predictions = normalize_votes(np.concatenate(sums), self._labels.class_weights)
        return ValidatedBlend(replace(blend, coefficients=coefficients), predictions, gain)

    def _index_fold(self, forest: Forest, codes: Codes, training_rows: np.ndarray) -> FittedFold:
        voter = NeighborVoter(forest, codes[training_rows], self._labels[training_rows], self._threads)
        return FittedFold(forest, codes, voter)


def _choose_fold_rows(labels: EncodedLabels) -> int:
    """Hold out more rows if one class has nearly all of them."""
    if not labels.classes:
        return _MIN_FOLD_ROWS
    minority_count = len(labels) - int(np.bincount(labels.values[:, 0]).max())
    return int(np.clip(_MINORITY_ROWS * len(labels) // max(1, minority_count), _MIN_FOLD_ROWS, _MAX_FOLD_ROWS))
