"""Calibration of approximate search: the smallest probe budget that reaches a recall on the stored rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bpformat._utils.arrays import select_range
from bpformat.search.neighbors import Neighbors, list_nearest
from bpformat.search.scan.arguments import ProbeBudget
from bpformat.search.searcher import Searcher
from bpformat.typing import Codes

_SAMPLE_SIZE = 1000
_MAX_SAMPLED_FRACTION = 0.125
_STANDARD_ERRORS = 3
_MIN_BUDGET = ProbeBudget(1, 2, is_exact=False)
_REGION_COST = 2  # Scoring the groups of a region takes as long as scanning this many groups.
_MAX_PROBED_FRACTION = 0.125  # Probing a larger fraction of the groups is no faster than an exact search.


def calibrate_probe_budget(searcher: Searcher, k: int, recall: float) -> ProbeBudget | None:
    """Return the smallest budget that reaches `recall`, or None if the search should be exact.

    A row that is no farther than the true k-th neighbor counts as a true neighbor.
    """
    max_count = _MAX_PROBED_FRACTION * max((len(scope.index.blocks) for scope in searcher.scopes), default=0)
    if max_count < _MIN_BUDGET.group_count:
        return None
    codes, held_out_searcher = _hold_out_codes(searcher)
    # A query may have duplicates among the stored rows, or none. Either case can be the harder one.
    estimators = [_create_estimator(searcher, codes, k, 1), _create_estimator(held_out_searcher, codes, k, 0)]
    if None in estimators:
        return None

    def measure_recall(budget: ProbeBudget) -> float:
        return min(estimate_recall(budget) for estimate_recall in filter(None, estimators))

    budget = _MIN_BUDGET
    budget_recall = measure_recall(budget)
    while budget_recall < recall:  # Take the step that gains the most recall for its cost.
        steps = [
            budget._replace(group_count=budget.group_count + 1 + budget.group_count // 8),
            budget._replace(region_count=budget.region_count + 1 + budget.region_count // 8),
        ]
        recalls = list(map(measure_recall, steps))
        gains = [
            (value - budget_recall) / (_compute_cost(step) - _compute_cost(budget))
            for step, value in zip(steps, recalls, strict=True)
        ]
        best = int(np.argmax(gains))
        budget, budget_recall = steps[best], recalls[best]
        if budget.group_count > max_count or budget.region_count > max_count:
            return None
    return budget


def _create_estimator(
    searcher: Searcher, codes: Codes, k: int, self_match_count: int
) -> Callable[[ProbeBudget], float] | None:
    """Return a function that gives a lower confidence bound of the recall, or None if there are too few rows."""
    neighbor_count = k + self_match_count

    def search_distances(budget: ProbeBudget | None) -> np.ndarray:
        return Neighbors.concatenate(searcher.search(codes, list_nearest, neighbor_count, None, budget)).distances

    exact_distances = search_distances(None)
    if not 0 < len(exact_distances) == len(codes) * neighbor_count:
        return None
    kth_distances = exact_distances.reshape(len(codes), -1)[:, -1:]

    def estimate_recall(budget: ProbeBudget) -> float:
        distances = search_distances(budget).reshape(len(codes), -1)[:, self_match_count:]
        recalls = (distances <= kth_distances).mean(axis=1)
        return float(recalls.mean() - _STANDARD_ERRORS * recalls.std() / len(recalls) ** 0.5)

    return estimate_recall


def _compute_cost(budget: ProbeBudget) -> int:
    return budget.group_count + _REGION_COST * budget.region_count


def _hold_out_codes(searcher: Searcher) -> tuple[Codes, Searcher]:
    """Sample the rows' codes, and return a search that cannot find them."""
    slot_count = sum(scope.index.slot_count for scope in searcher.scopes)
    sample_size = min(_SAMPLE_SIZE, int(_MAX_SAMPLED_FRACTION * min(slot_count, searcher.row_count)))
    positions = np.sort(np.random.default_rng(0).choice(searcher.row_count, sample_size, replace=False))
    codes, scopes, start = [], [], 0
    for scope in searcher.scopes:
        local_positions = select_range(positions, start, len(scope.slot_rows.rows))
        slots = np.searchsorted(scope.slot_rows.offsets, local_positions, "right") - 1
        codes.append(scope.index.take_slot_codes(slots))
        scopes.append(scope._replace(slot_rows=replace(scope.slot_rows, hidden_slots=slots)))
        start += len(scope.slot_rows.rows)
    return np.concatenate(codes), Searcher(scopes, searcher.metric, searcher.threads)
