"""The options that determine the content of a file, validated before any work starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Self

from bpformat._utils.validation import validate_choice
from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import InputError
from bpformat.query.backend import VoteOptions
from bpformat.typing import (
    MISSING_LABELS,
    PREDICTORS,
    ClassWeight,
    ColumnName,
    ColumnNames,
    ForestLike,
    Lossless,
    Metric,
    MissingLabels,
    Predictor,
    Scoring,
    TargetLike,
    Task,
    Weights,
)

DEFAULT_TREES = 50
DEFAULT_DEPTH = 8

_DEFAULT_VOTE_OPTIONS = VoteOptions(DatasetMetadata.k, DatasetMetadata.metric, DatasetMetadata.weights)
_TUNING_SAMPLE_ROWS = 1 << 19


def keeps_missing_labels(missing_labels: MissingLabels | None, is_lossless: bool) -> bool:
    """Validate and resolve the option. A lossless file must hold every row, so it keeps them by default."""
    if missing_labels is None:
        return is_lossless
    return validate_choice("missing_labels", missing_labels, MISSING_LABELS) == "keep"


@dataclass(frozen=True)
class TrainingConfig:
    """The options of `compress` that determine the content of a file."""

    target: TargetLike | None = None
    task: Task | None = None
    id: ColumnName | None = None
    keep: ColumnNames = ()
    drop: ColumnNames = ()
    lossless: Lossless = False
    missing_labels: MissingLabels | None = None
    forest: ForestLike | None = None
    trees: int | None = None
    depth: int | None = None
    ratio: float | None = None
    class_weight: ClassWeight | None = None
    seed: int = 0
    k: int | None = None
    metric: Metric | None = None
    weights: Weights | None = None
    predictor: Predictor | None = None
    metadata: Mapping[str, object] | None = None
    tune: bool = False
    tolerance: float | None = None
    scoring: Scoring | None = None
    hyperparameters: Mapping[str, float] = field(default_factory=dict)
    """Additional keyword arguments of `train_forest`."""

    def __post_init__(self) -> None:
        from bpformat.forest.training import validate_training_options

        _DEFAULT_VOTE_OPTIONS.override(self.k, self.metric, self.weights)
        if self.predictor is not None:
            validate_choice("predictor", self.predictor, PREDICTORS)
        if self.predictor == "blend" and self.target is None:
            raise InputError('predictor="blend" is fitted to labels; pass target= or omit predictor.')
        if self.ratio is not None and self.trees is not None:
            raise InputError("ratio determines the number of trees; pass ratio or trees, not both.")
        if self.ratio is not None and not (isinstance(self.ratio, Real) and 0 < self.ratio < math.inf):
            raise InputError(f"ratio must be a number > 0, got {self.ratio!r}.")
        if self.tolerance is not None and not (isinstance(self.tolerance, Real) and 0 <= self.tolerance < math.inf):
            raise InputError(f"tolerance must be a number >= 0, got {self.tolerance!r}.")
        if self.tolerance is not None and not self.trains_forest:
            raise InputError("tolerance selects the number of trees, which a fitted forest fixes; use tune instead.")
        if self.is_tuned and self.target is None:
            raise InputError("Tuning scores predictions, so it needs a target; pass target= or omit tune.")
        if self.trains_forest:
            shape = self.resolve_tree_count(1), self.tree_depth
            validate_training_options(self.forest_kind, *shape, self.seed, dict(self.hyperparameters))

    @property
    def vote_options(self) -> VoteOptions:
        return _DEFAULT_VOTE_OPTIONS.override(self.k, self.metric, self.weights)

    @property
    def keeps_missing_labels(self) -> bool:
        return keeps_missing_labels(self.missing_labels, self.lossless is True)

    @property
    def trains_forest(self) -> bool:
        """False if `forest` is a fitted model."""
        return self.forest is None or isinstance(self.forest, str)

    @property
    def is_tuned(self) -> bool:
        return bool(self.tune) or self.tolerance is not None

    @property
    def needs_validation(self) -> bool:
        """Whether some rows are held out, to tune on or to fit the coefficients of a blend."""
        return self.is_tuned or self.predictor == "blend"

    @property
    def forest_kind(self) -> str:
        if isinstance(self.forest, str) and self.forest:
            return self.forest
        return "clustering" if self.target is None else "random"

    @property
    def tree_depth(self) -> int:
        return DEFAULT_DEPTH if self.depth is None else self.depth

    @property
    def training_row_count(self) -> int:
        """Enough rows to fill the leaves. More rows cost time, and only boosted trees benefit from them."""
        if not self.trains_forest:
            return 0
        if self.forest_kind == "boosted" and self.needs_validation:
            return _TUNING_SAMPLE_ROWS
        return 1 << min(18, max(17 if self.forest_kind == "boosted" else 16, self.tree_depth + 6))

    @property
    def sample_row_count(self) -> int:
        """Tuning samples more rows than it trains on, because the best k depends on the number of stored rows."""
        return _TUNING_SAMPLE_ROWS if self.needs_validation else self.training_row_count

    def resolve_tree_count(self, feature_count: int) -> int:
        if self.ratio is not None:
            return max(1, round(32 * feature_count / (self.ratio * max(1, self.tree_depth))))
        return DEFAULT_TREES if self.trees is None else self.trees

    def apply_ercp_defaults(self) -> Self:
        """Default to extremely randomized trees and the ERCP metric."""
        forest = "extra" if self.forest is None and self.target is not None else self.forest
        return replace(self, forest=forest, metric=self.metric or "ercp")
