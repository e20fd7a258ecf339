"""The encoder's choice of a model for a column, from a sample of its rows. The format does not depend on it."""

import itertools

import numpy as np

from bpformat.layouts.archive.values.column import Column, Storage
from bpformat.layouts.archive.values.contexts import select_chains, select_recall_key
from bpformat.layouts.archive.values.plan import (
    CHANGE_COUNT,
    MAX_TABLE_BITS,
    ROW_HASH,
    VALUE_SET,
    Sources,
)
from bpformat.layouts.archive.values.regression import Predictor, fit_predictors

type Term = tuple[int, int, int]
"""A source, a lag and a shift."""

_MAX_SOURCE_COUNT = 32
_MAX_QUICK_ROW_COUNT = 1 << 15
_MAX_CATEGORY_COUNT = 20
_MAX_NOMINAL_COUNT = 256
_CONTEXT_SAMPLE_SIZE = 6144
_REGRESSION_SAMPLE_SIZE = 2048
_RECALL_SAMPLE_SIZE = 16384


def choose_plan(plan: np.void, column: Column, sources: Sources) -> None:
    """Fill the zeroed `plan` for `column`."""
    row_count = len(column.indices)
    earlier = ((distance, other) for distance, other in enumerate(reversed(sources.columns), 1) if other.is_modeled)
    columns = {0: column} | dict(itertools.islice(earlier, _MAX_SOURCE_COUNT))
    rows = _sample_rows(np.arange(row_count), min(_CONTEXT_SAMPLE_SIZE, max(row_count // 16, 1024)))
    targets = column.indices[rows]
    values, counts = np.unique(targets, return_counts=True)
    mode = values[counts.argmax()]
    min_mode_fraction = 0.05 if column.storage == Storage.GRID and column.count > 1024 else 0.5
    if mode >= 0 and column.count > 2 and counts.max() > min_mode_fraction * len(rows):
        plan["mode"] = mode + 1
    plan["table_bits"] = min((row_count * min(column.index_count - 1, 8)).bit_length() - 2, MAX_TABLE_BITS)
    ordinary_rows = np.flatnonzero((column.indices >= 0) & (column.indices != plan["mode"] - 1))
    # The order of text values and of one-hot positions means nothing.
    is_one_hot_key = column.storage == Storage.GRID and 8 * column.count < row_count
    is_nominal = column.count <= _MAX_NOMINAL_COUNT and (column.is_text or is_one_hot_key)
    # In a wide chunk with few rows, the full search would take many times as long as the coding.
    is_quick = len(columns) > _MAX_SOURCE_COUNT and row_count < _MAX_QUICK_ROW_COUNT
    if column.count <= _MAX_CATEGORY_COUNT or is_nominal or not len(ordinary_rows):
        candidates = _sample_candidates(columns, sources, rows)
        first, second, third = _select_terms(candidates, targets, (4, 0, 0) if is_quick else (8, 4, 3), row_count)
        middle = max((len(first) + 1) // 2, 2)
        lanes = [first[:length] for length in (1, middle, (middle + len(first) + 1) // 2, len(first))]
        lanes += [second[:2], second, third, [(ROW_HASH, 0, 0)]]
    elif is_quick:
        lanes = _plan_numeric_quickly(plan, columns, ordinary_rows)
    else:
        lanes = _plan_numeric(plan, columns, sources, rows, ordinary_rows)
    masks: dict[Term, int] = {}
    for lane, lane_terms in enumerate(lanes):
        for term in lane_terms:
            masks[term] = masks.get(term, 0) | 1 << lane
    for context, (term, mask) in zip(plan["contexts"], masks.items(), strict=False):
        context[:] = *term, mask


def _plan_numeric(
    plan: np.void, columns: dict[int, Column], sources: Sources, context_rows: np.ndarray, ordinary_rows: np.ndarray
) -> list[list[Term]]:
    """Choose the predictors. Return the terms of each lane, then those of the recall key."""
    indices = columns[0].indices
    rows = _sample_rows(ordinary_rows, min(_REGRESSION_SAMPLE_SIZE, max(len(indices) // 8, 512)))
    period = _find_period(indices)
    lags = {source: [0, 1, -1] if rank <= 12 else [0] for rank, source in enumerate(columns)}
    lags[0] = [1, 2, 3, 4] + ([period - 1, period, period + 1] if period else [])
    predictors = fit_predictors(columns, lags, rows, max_view_count=3)

    head = ordinary_rows[:_RECALL_SAMPLE_SIZE]
    key_terms = [(source, 0, 0) for source in (ROW_HASH, *itertools.islice(columns, 1, 13))]
    keys = [sources.get_indices(source)[head] for source, _, _ in key_terms]
    chosen, recall_rate = select_recall_key([*keys, indices[head - 1]], indices[head])
    key_terms.append((0, 1, 0))
    _set_predictors(plan, columns[0], predictors, recall_rate)

    errors, targets = predictors[0].errors, indices[context_rows]
    error_classes = np.searchsorted(np.quantile(errors, [0.08, 0.25, 0.5, 0.75, 0.92]), errors)
    (error_terms,) = _select_terms(_sample_candidates(columns, sources, rows), error_classes, (2,), len(indices))
    candidates = _sample_candidates(columns, sources, context_rows)
    first, second = _select_terms(candidates, targets >> _choose_shift(targets, 16), (3, 2), len(indices))
    return [[], [], [], error_terms, [], first[:1], first, second, [key_terms[index] for index in chosen]]


def _plan_numeric_quickly(plan: np.void, columns: dict[int, Column], ordinary_rows: np.ndarray) -> list[list[Term]]:
    """Like `_plan_numeric`, but take the contexts from the strongest linear terms instead of searching for them."""
    column, rows = columns[0], _sample_rows(ordinary_rows, 768)
    lags = {source: [0, 1, -1] if rank == 1 else [0] for rank, source in enumerate(columns)} | {0: [1, 2]}
    predictors = fit_predictors(columns, lags, rows, max_view_count=1)
    head = column.indices[ordinary_rows]
    _set_predictors(plan, column, predictors, select_recall_key([], head)[1])
    terms = [(source, lag, _choose_shift(columns[source].indices[rows], 8)) for source, lag, *_ in predictors[0].terms]
    return [[], [], [], [], [], terms[:2], terms[2:4], terms[:1] + terms[4:5]]


def _set_predictors(plan: np.void, column: Column, predictors: list[Predictor], recall_rate: float) -> None:
    plan["is_numeric"] = 1
    for index, predictor in enumerate(predictors):
        plan["outputs"][index] = predictor.output
        plan["terms"][index, : len(predictor.terms)] = np.array(predictor.terms, np.int64).reshape(-1, 4)
    hit_rates = [*(predictor.hit_rate for predictor in predictors), recall_rate]
    # Without the flag, the raw low bits of a grid would be paid for even if a prediction is exact.
    min_hit_rate = min(0.02 + 2.0 ** -predictors[0].bits, 0.8) if column.storage == Storage.GRID else 0.8
    if max(hit_rates) > min_hit_rate:
        plan["match"] = 1 + np.argmax(hit_rates)


def _select_terms(
    candidates: dict[Term, np.ndarray], targets: np.ndarray, max_lengths: tuple[int, ...], row_count: int
) -> list[list[Term]]:
    terms, chains = list(candidates), select_chains(list(candidates.values()), targets, max_lengths, row_count)
    return [[terms[index] for index in chain] for chain in chains]


def _sample_rows(rows: np.ndarray, size: int) -> np.ndarray:
    """Draw about `size` of `rows` with irregular strides, which do not alias with periodic data."""
    if len(rows) <= size:
        return rows
    return rows[((np.arange(size) + np.arange(size) ** 2 * 0.6180339887 % 1) * (len(rows) / size)).astype(np.intp)]


def _sample_candidates(columns: dict[int, Column], sources: Sources, rows: np.ndarray) -> dict[Term, np.ndarray]:
    """Return the terms that a context may use, with their values at `rows`."""
    candidates = {
        (source, lag, 0): sources.get_indices(source).take(rows - lag, mode="clip")
        for source, lag in ((CHANGE_COUNT, 0), (VALUE_SET, 0), (VALUE_SET, 1))
    }
    period = _find_period(columns[0].indices)
    for rank, (source, column) in enumerate(columns.items()):
        lags = ([0, 1, -1] if rank <= 3 else [0]) if source else [1, 2, *([period] if period else [])]
        samples = [column.indices.take(rows - lag, mode="clip") for lag in lags]
        shift = _choose_shift(samples[0][::8], 12) if column.count > _MAX_CATEGORY_COUNT else 0
        if column.count <= 1024:
            candidates[source, lags[0], 0] = samples[0]
        for lag, sample in zip(lags, samples, strict=True):
            candidates[source, lag, shift] = sample >> shift if shift else sample
    return candidates


def _choose_shift(indices: np.ndarray, max_bin_count: int) -> int:
    """Return the right shift that puts most non-negative `indices` into at most `max_bin_count` bins."""
    regular = np.sort(indices[indices >= 0])
    spread = int(regular[-1 - len(regular) // 20] - regular[len(regular) // 20]) if len(regular) else 0
    return (spread // max_bin_count).bit_length()


def _find_period(indices: np.ndarray) -> int:
    """Return the lag above 4 at which the changes between rows correlate most, or 0 if none correlates clearly."""
    changes = np.sign(np.diff(indices[:4096]))
    if len(changes) < 64:
        return 0
    correlations = np.fft.irfft(np.abs(np.fft.rfft(changes, 8192)) ** 2)[: len(changes) // 4]
    period = 5 + int(correlations[5:].argmax())
    return period if correlations[period] > 0.1 * correlations[0] else 0
