"""Selection, on validation rows, of the options that a config leaves unset."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from bpformat._utils.parallel import map_parallel
from bpformat._utils.progress import track_progress
from bpformat.core.blend import Blend
from bpformat.core.model import Model
from bpformat.errors import InputError, emit_notice
from bpformat.forest.scores import MAX_OUTPUTS
from bpformat.forest.structure import Forest
from bpformat.query.backend import VoteOptions
from bpformat.training.blend import fit_leaf_scores
from bpformat.training.config import TrainingConfig
from bpformat.training.labels import EncodedLabels
from bpformat.training.sampling import TrainingSample
from bpformat.training.tuning.candidates import list_first_candidates, list_variations
from bpformat.training.tuning.scoring import Scorer, choose_default_scoring
from bpformat.training.tuning.validation import FittedFold, ValidatedBlend, ValidationFolds, fit_forest
from bpformat.typing import WEIGHTS, Metric, Record

_MIN_ROWS = 30
_MAX_SEARCH_ROWS = 1 << 16
_MIN_LARGE_SAMPLE_ROWS = 1 << 17
_MIN_STANDARD_ERRORS = 2.5  # The best of a hundred equivalent candidates often leads by 2.
_MIN_BLEND_GAIN = 15.0  # Ten coefficients gain about 5 on random labels.
_K_VALUES = (10, 20, 5, 50, 3, 100, 1)  # The first wins a tie.


class Selection(NamedTuple):
    """The outcome of tuning."""

    config: TrainingConfig
    forest: Forest
    blend: Blend | None
    report: Record


class _Trial(NamedTuple):
    """A forest and a predictor, with their predictions of the validation rows."""

    config: TrainingConfig
    folds: list[FittedFold]
    predictions: np.ndarray
    score: float
    vote_options: VoteOptions | None = None
    blend: Blend | None = None
    gain: float = 0.0


def select_model(
    sample: TrainingSample, config: TrainingConfig, fitted_model: Model | None, threads: int | None
) -> Selection:
    """Tune if `config` says so, and fit the forest, unless `fitted_model` has it, and any blend."""
    labels = sample.labels
    assert labels is not None
    if config.predictor == "blend" and labels.output_count > MAX_OUTPUTS:
        raise InputError(
            f'predictor="blend" supports at most {MAX_OUTPUTS} classes or targets, got {labels.output_count}; '
            'use predictor="knn".'
        )
    Scorer(config.scoring, labels.task)  # An invalid scoring fails before any training.
    if len(labels) < _MIN_ROWS:
        emit_notice(f"Tuning needs at least {_MIN_ROWS} rows, got {len(labels)}; the defaults are used.")
        forest, blend = _fit_final_model(sample, config, fitted_model, config.predictor == "blend", threads)
        return Selection(config, forest, blend, {})
    search_sample = sample.select_rows(labels.sample_rows(_MAX_SEARCH_ROWS, config.seed))
    tuner = _Tuner(search_sample, config, fitted_model, threads)
    trials = tuner.search_forests()
    default_folds = trials[0].folds
    is_large = len(labels) >= _MIN_LARGE_SAMPLE_ROWS
    if is_large:  # The best k and the coefficients depend on the number of stored rows.
        # More rows favor deeper trees, so the deepest forest gets a second trial too.
        best = tuner.select_best(trials)
        deepest = max([best, *trials], key=lambda trial: trial.config.tree_depth)
        tuner = _Tuner(sample, config, fitted_model, threads)
        default_folds, trials = tuner.confirm([best.config] if deepest is best else [best.config, deepest.config])
    best, report = tuner.select_predictor(trials, default_folds)
    config = replace(best.config, **(best.vote_options or config.vote_options)._asdict())
    if is_large:  # The validation rows are too few to repay training again.
        return Selection(config, best.folds[-1].forest, best.blend, report)
    forest, blend = _fit_final_model(sample, config, fitted_model, best.blend is not None, threads)
    if blend and best.blend:
        blend = replace(blend, coefficients=best.blend.coefficients)
    return Selection(config, forest, blend, report)


def _fit_final_model(
    sample: TrainingSample, config: TrainingConfig, fitted_model: Model | None, has_blend: bool, threads: int | None
) -> tuple[Forest, Blend | None]:
    assert sample.labels is not None
    if not has_blend:
        return fitted_model.forest if fitted_model else sample.train_forest(config, threads), None
    forest, codes = fit_forest(sample, config, fitted_model, threads)
    return forest, fit_leaf_scores(forest, codes, sample.labels, config.hyperparameters, threads)


class _Tuner:
    """Fits and scores candidate configs on the validation folds of one sample."""

    def __init__(
        self, sample: TrainingSample, config: TrainingConfig, fitted_model: Model | None, threads: int | None
    ) -> None:
        self._config, self._feature_count, self._threads = config, len(sample.schema.features), threads
        self._folds = ValidationFolds(sample, fitted_model, config.seed, threads)
        self._labels: EncodedLabels = self._folds.validation_labels
        scoring = choose_default_scoring(self._labels) if config.scoring is None else config.scoring
        self._scorer = Scorer(scoring, self._labels.task)
        self._metrics: list[Metric] = [config.metric] if config.metric else ["hamming", "leaf"]
        is_vote_unset = (config.predictor, config.k, config.metric, config.weights) == (None,) * 4
        self._uses_blend = config.predictor == "blend" or (is_vote_unset and self._labels.output_count <= MAX_OUTPUTS)

    def search_forests(self) -> list[_Trial]:
        """Return a trial for each forest, starting with the untuned one."""
        candidates = list_first_candidates(self._config, self._feature_count)
        trials = self.run_trials([*candidates, self._config])
        if candidates:
            best_config = self.select_best(trials[:-1]).config
            trials[:0] = self.run_trials(list_variations(self._config, best_config, self._feature_count))
        return trials[::-1]

    def run_trials(self, configs: Sequence[TrainingConfig]) -> list[_Trial]:
        trials = []
        with track_progress("Tuning", len(configs), "forests") as advance:
            # Boosting is serial, so the candidates are fitted in parallel. A user's scorer runs on this thread only.
            for config, (folds, blend) in zip(configs, map_parallel(self._fit, configs, self._threads), strict=True):
                trials.append(self._score(config, folds, blend))
                advance(1)
        return trials

    def confirm(self, configs: list[TrainingConfig]) -> tuple[list[FittedFold], list[_Trial]]:
        """Return the untuned forest, and the trials of configs that another sample selected."""
        all_configs = configs if configs[0] is self._config else [*configs, self._config]
        fitted = list(map_parallel(self._folds.fit, all_configs, self._threads))
        trials = [
            self._score(config, folds, self._fit_blend(config, folds))
            for config, folds in zip(configs, fitted, strict=False)
        ]
        return fitted[0 if configs[0] is self._config else -1], trials

    def select_best(self, trials: Sequence[_Trial]) -> _Trial:
        """Unless the user chose the scoring, blends are compared by likelihood, which varies far less than accuracy."""
        if self._config.scoring is None and all(trial.blend for trial in trials):
            return max(trials, key=lambda trial: trial.gain)
        return max(trials, key=lambda trial: -math.inf if math.isnan(trial.score) else trial.score)

    def select_predictor(self, trials: Sequence[_Trial], default_folds: list[FittedFold]) -> tuple[_Trial, Record]:
        """Return the trial to use, with vote options even if it is a blend, and the report that the file stores."""
        config, best = self._config, self.select_best(trials)
        if not config.is_tuned:
            return best, {}
        [default] = self._try_votes(config, default_folds, [config.vote_options.metric], config.vote_options)
        if math.isnan(default.score):
            raise InputError(f"scoring={self._scorer.name!r} is undefined on the validation rows; choose another.")
        report: Record = {"default_score": default.score}
        if config.tolerance is not None:
            report |= {"best_score": best.score, "tolerance": float(config.tolerance)}
            best = self._minimize_bits(trials, best, best.score - config.tolerance)
        if best.blend:
            vote = self._score(best.config, best.folds, None)
            best = best._replace(vote_options=vote.vote_options)
            best = vote if config.predictor is None and self._is_better(vote, best) else best
        elif not config.metric:  # ERCP is the slowest metric and rarely the best, so it is tried on one forest.
            best = self.select_best([best, *self._try_votes(best.config, best.folds, ["ercp"])])
        if config.tolerance is None and config.predictor != "blend":
            # A blend that has learned anything has better probabilities, so it need not win on the default score.
            has_learned = config.scoring is None and best.gain > _MIN_BLEND_GAIN
            keeps_default = self._is_better(default, best) if has_learned else not self._is_better(best, default)
            best = default if keeps_default else best
        report = {"score": best.score, **report, "held_out_rows": len(self._labels), **best.config.hyperparameters}
        rounded = {name: float(f"{value:.5g}") if isinstance(value, float) else value for name, value in report.items()}
        return best, {"scoring": self._scorer.name, **rounded}

    def _fit(self, config: TrainingConfig) -> tuple[list[FittedFold], ValidatedBlend | None]:
        folds = self._folds.fit(config)
        return folds, self._fit_blend(config, folds)

    def _fit_blend(self, config: TrainingConfig, folds: list[FittedFold]) -> ValidatedBlend | None:
        return self._folds.fit_blend(folds, config) if self._uses_blend else None

    def _is_better(self, first: _Trial, second: _Trial) -> bool:
        """Return whether `first` has a significantly higher score."""
        return first.score > second.score and first.score - second.score > _MIN_STANDARD_ERRORS * (
            self._scorer.estimate_standard_error(self._labels, first.predictions, second.predictions)
        )

    def _minimize_bits(self, trials: Sequence[_Trial], best: _Trial, min_score: float) -> _Trial:
        """Bisect each forest that reaches `min_score` for its shortest prefix that does."""
        for trial in [best, *(trial for trial in trials if trial is not best and trial.score >= min_score)]:
            best = self._find_shortest_prefix(trial, best.folds[0].forest.code_bits - 1, min_score) or best
        return best

    def _find_shortest_prefix(self, trial: _Trial, max_bits: int, min_score: float) -> _Trial | None:
        @cache
        def try_prefix(tree_count: int) -> _Trial:
            config = replace(trial.config, trees=tree_count, ratio=None)
            folds = self._folds.truncate(trial.folds, tree_count)
            if trial.vote_options is None:
                return self._score(config, folds, self._folds.fit_blend(folds, config))
            return self.select_best(self._try_votes(config, folds, [trial.vote_options.metric]))

        max_count = max_bits // trial.config.tree_depth
        if not (max_count and try_prefix(max_count).score >= min_score):
            return None
        return try_prefix(
            1 + bisect_left(range(1, max_count), True, key=lambda count: try_prefix(count).score >= min_score)
        )

    def _score(self, config: TrainingConfig, folds: list[FittedFold], validated: ValidatedBlend | None) -> _Trial:
        """Return the trial of a blend or, for None, of the best vote."""
        if validated is None:
            return self.select_best(self._try_votes(config, folds, self._metrics))
        blend, predictions, gain = validated
        return _Trial(config, folds, predictions, self._scorer(self._labels, predictions), blend=blend, gain=gain)

    def _try_votes(
        self,
        config: TrainingConfig,
        folds: list[FittedFold],
        metrics: Sequence[Metric],
        only: VoteOptions | None = None,
    ) -> list[_Trial]:
        k, weights = (only.k, only.weights) if only else (self._config.k, self._config.weights)
        return [
            _Trial(config, folds, predictions, self._scorer(self._labels, predictions), options)
            for metric in metrics
            for options, predictions in self._folds.iter_votes(
                folds, metric, [k] if k else _K_VALUES, [weights] if weights else WEIGHTS
            )
        ]
