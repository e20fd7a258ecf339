"""Validation of query options, and their conversion to a plan."""

from functools import cached_property
from numbers import Real

import numpy as np

from bpformat._utils.arrays import make_read_only
from bpformat._utils.validation import validate_choice
from bpformat.core.metadata import ID_COLUMN
from bpformat.errors import InputError
from bpformat.query.backend import PredictionPlan, Query, SearchBackend, SearchPlan, VoteOptions
from bpformat.query.blend import BLEND_METRIC, Blender, BlendPlan
from bpformat.query.filter_columns import resolve_filter_columns
from bpformat.query.row_mask import RowMask
from bpformat.query.where import MaskCache
from bpformat.typing import (
    PREDICTORS,
    ColumnName,
    ColumnNames,
    Metric,
    Predictor,
    ValueArray,
    Weights,
    WhereLike,
)

_MAX_CACHED_PLANS = 64


class QueryPlanner:
    """Plans queries on one immutable state of a dataset."""

    def __init__(self, backend: SearchBackend) -> None:
        self.backend, self.row_reader, self.metadata = backend, backend.row_reader, backend.row_reader.metadata
        self.default_options = VoteOptions(self.metadata.k, self.metadata.metric, self.metadata.weights)
        self._masks = MaskCache(self.row_reader)
        self._unfiltered_plans: dict[object, SearchPlan] = {}

    @cached_property
    def ids(self) -> ValueArray:
        # Copied, like `labels`, because a view would keep the file mapped after `close`.
        return make_read_only(self.metadata.id_field.to_numpy(self.row_reader.read_column(ID_COLUMN)).copy())

    def plan(
        self,
        k: int | None = None,
        metric: Metric | None = None,
        weights: Weights | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
        recall: float = 1.0,
        is_vote: bool = False,
    ) -> SearchPlan:
        """Validate and prepare a query. Options that are None take the file's defaults. A vote skips unlabeled rows."""
        key: object = None
        if where is None and match_on is None and before is None:
            key = k, type(k), metric, weights, recall, is_vote  # `type` distinguishes 1 from the invalid 1.0 and True.
            try:
                return self._unfiltered_plans[key]
            except KeyError:
                pass
            except TypeError:  # An option is unhashable, so validation will probably reject it.
                key = None
        k, metric, weights = self.default_options.override(k, metric, weights)
        if not (isinstance(recall, Real) and 0 < recall <= 1):
            raise InputError(f"recall must be a number > 0 and <= 1, got {recall!r}.")
        mask = None if where is None else self._resolve_where(where)
        if is_vote and self.metadata.missing_labels:
            mask = self._masks.exclude_unlabeled(mask)
        columns = resolve_filter_columns(self.metadata, match_on, before)
        if mask is not None or columns:
            recall = 1.0  # Recall is calibrated without a filter.
        candidate_count = self.row_reader.row_count if mask is None else mask.selected_count
        plan = self.backend.plan(
            Query(min(k, candidate_count), metric, weights, mask, candidate_count, recall, columns)
        )
        if key is not None and len(self._unfiltered_plans) < _MAX_CACHED_PLANS:
            self._unfiltered_plans[key] = plan
        return plan

    def plan_prediction(
        self,
        predictor: Predictor | None,
        k: int | None = None,
        metric: Metric | None = None,
        weights: Weights | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
        recall: float = 1.0,
        is_leave_one_out: bool = False,
    ) -> PredictionPlan:
        """Plan the blend if `uses_blend` says so, and otherwise a vote with the options of `plan`."""
        has_vote_option = not (None is k is metric is weights is where is match_on is before)
        if not self.uses_blend(predictor, is_leave_one_out or has_vote_option):
            return self.plan(k, metric, weights, where, match_on, before, recall, is_vote=True)
        plan = self.plan(max(self._blender.blend.k_values), metric=BLEND_METRIC, recall=recall, is_vote=True)
        return BlendPlan(plan, self._blender)

    def uses_blend(self, predictor: Predictor | None, needs_vote: bool) -> bool:
        """Validate and resolve `predictor`. `needs_vote` says that another option applies only to a vote."""
        if predictor is None:
            return self.metadata.blend is not None and not needs_vote
        if validate_choice("predictor", predictor, PREDICTORS) == "knn":
            return False
        if self.metadata.blend is None:
            raise InputError('This dataset has no blend; fit it with predictor="blend", or use predictor="knn".')
        if needs_vote:
            raise InputError('predictor="blend" needs query rows, and takes no k, weights, metric or filter.')
        return True

    def resolve_mask(self, where: WhereLike) -> np.ndarray:
        return self._resolve_where(where).to_numpy()

    @cached_property
    def _blender(self) -> Blender:
        assert self.metadata.blend is not None
        classes, threads = self.backend.label_encoder.classes, self.row_reader.threads
        return Blender(self.metadata.blend, self.metadata.model.forest, classes, threads)

    def _resolve_where(self, where: WhereLike) -> RowMask:
        return self._masks.resolve(where, lambda: self.ids)
