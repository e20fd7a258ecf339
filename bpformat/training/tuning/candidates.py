"""The forests that tuning compares: two opposite ones, then variations of the better one."""

import math
from dataclasses import replace
from typing import NamedTuple

from bpformat.training.config import DEFAULT_DEPTH, DEFAULT_TREES, TrainingConfig

_MIN_SPLIT_FEATURE_LIMIT = 28


class _Point(NamedTuple):
    depth: int
    learning_rate: float
    max_features: float
    min_leaf: int
    l2_penalty: float


# Shallow trees and small steps suit noisy labels or few rows. Deep trees and large steps suit the opposite.
_VARIATIONS = {
    _Point(8, 0.2, 0.5, 5, 100.0): (_Point(5, 0.2, 0.4, 20, 30.0), _Point(10, 0.25, 0.6, 3, 200.0)),
    _Point(10, 0.5, 0.9, 3, 100.0): (_Point(10, 0.3, 0.7, 3, 100.0), _Point(20, 0.45, 0.9, 3, 100.0)),
}


def list_first_candidates(config: TrainingConfig, feature_count: int) -> list[TrainingConfig]:
    """List the forests to try in addition to that of `config`."""
    if not (config.is_tuned and config.trains_forest):
        return []
    if config.forest and config.forest != "boosted":
        return [_configure(config, config.forest_kind, {"max_features": 0.5}, feature_count)]
    return [_configure_boosting(config, point, feature_count) for point in _VARIATIONS]


def list_variations(config: TrainingConfig, best: TrainingConfig, feature_count: int) -> list[TrainingConfig]:
    """List the forests to try once `best` has proved the best of the first candidates."""
    for point, variations in _VARIATIONS.items():
        if best.hyperparameters == _configure_boosting(config, point, feature_count).hyperparameters:
            return [_configure_boosting(config, variation, feature_count) for variation in variations]
    return []


def _configure_boosting(config: TrainingConfig, point: _Point, feature_count: int) -> TrainingConfig:
    hyperparameters = point._asdict()
    depth = hyperparameters.pop("depth")
    if config.trees is None and config.depth is None and config.ratio is None:
        config = replace(config, trees=DEFAULT_TREES * DEFAULT_DEPTH // depth, depth=depth)
    return _configure(config, "boosted", hyperparameters, feature_count)


def _configure(
    config: TrainingConfig, kind: str, hyperparameters: dict[str, float], feature_count: int
) -> TrainingConfig:
    # The cost of a split grows with the features that it evaluates: sqrt(feature_count) in an untuned forest.
    max_fraction = math.ceil(1e4 * max(_MIN_SPLIT_FEATURE_LIMIT, 2 * math.isqrt(feature_count)) / feature_count) / 1e4
    hyperparameters["max_features"] = min(hyperparameters["max_features"], max_fraction)
    return replace(config, forest=kind, hyperparameters=hyperparameters | dict(config.hyperparameters))
