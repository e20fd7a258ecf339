"""Fitting of a numeric column's two linear predictors. Only the encoder does this, so it may use floats."""

from dataclasses import dataclass

import numpy as np

from bpformat.layouts.archive.values.column import Column, Storage
from bpformat.layouts.archive.values.plan import FILLED_INDEX, LINEAR_TERM_COUNT, LOG, NUMBER, compute_view

type Reference = tuple[int, int]
"""A source and a lag."""

_MAX_LINEAR_NUMBER = 1 << 40
_MIN_COPY_RATE = 0.1


@dataclass
class Predictor:
    output: tuple[int, int, int]
    terms: list[tuple[int, int, int, int]]
    errors: np.ndarray
    """The error on each sampled row, in indices."""

    @property
    def bits(self) -> float:
        """An estimate of the cost per row, up to a constant."""
        return float(np.log2(np.abs(self.errors) + 0.5).mean())

    @property
    def hit_rate(self) -> float:
        return float((np.abs(self.errors) < 0.5).mean())


def fit_predictors(
    columns: dict[int, Column], lags: dict[int, list[int]], rows: np.ndarray, max_view_count: int
) -> list[Predictor]:
    """Return two predictors of `columns[0]` at `rows`, the better one first. Both maps are keyed by source."""
    column = columns[0]
    references = [(source, lag) for source in columns for lag in lags[source]]
    samples = {
        source: other.indices.take(rows - np.array(lags[source])[:, None], mode="clip")
        for source, other in columns.items()
    }

    def sample_cells(view: int) -> tuple[list[int], np.ndarray]:
        views = {source: _choose_view(other, view) for source, other in columns.items()}
        cells = [compute_view(other, samples[source], views[source]) for source, other in columns.items()]
        return [views[source] for source, _ in references], np.concatenate(cells)

    targets = column.indices[rows]
    output_views = {_choose_view(column, NUMBER): NUMBER}
    output_views.setdefault(_choose_view(column, LOG), LOG)
    output_views.setdefault(FILLED_INDEX, FILLED_INDEX)
    predictors = [
        _fit_linear(column, targets, output_view, references, *sample_cells(view))
        for output_view, view in list(output_views.items())[:max_view_count]
    ]
    predictors.sort(key=lambda predictor: predictor.bits)
    numbers = np.concatenate([compute_view(other, samples[source], NUMBER) for source, other in columns.items()])
    copy_rates = (numbers == column.to_numbers(targets)).mean(axis=1)
    best = int(copy_rates.argmax())
    if (copy_rates[best] > _MIN_COPY_RATE and references[best][0]) or len(predictors) == 1:
        errors = _to_indices(column, numbers[best].astype(np.float64), NUMBER) - targets
        predictors[1:] = [Predictor((NUMBER, 0, 0), [(*references[best], NUMBER, 8)], errors)]
    return sorted(predictors[:2], key=lambda predictor: predictor.bits)


def _choose_view(column: Column, view: int) -> int:
    """Return `view`, or the nearest view that suits the numbers of `column`."""
    if column.is_text or not column.count or view == FILLED_INDEX:
        return FILLED_INDEX
    lowest, highest = column.to_numbers(np.array([0, column.count - 1])).tolist()
    if view == LOG and 0 <= 2 * lowest < highest < _MAX_LINEAR_NUMBER and column.count > 2:
        return LOG
    is_nonlinear = column.storage == Storage.DICTIONARY and highest - lowest >= column.count
    return NUMBER if is_nonlinear and max(-lowest, highest) < _MAX_LINEAR_NUMBER else FILLED_INDEX


def _fit_linear(
    column: Column, targets: np.ndarray, view: int, references: list[Reference], views: list[int], cells: np.ndarray
) -> Predictor:
    """Fit by forward selection, with rows reweighted so that outliers have little influence."""
    target_cells = compute_view(column, targets, view)
    outputs, inputs = target_cells.astype(np.float64), cells.astype(np.float64)
    residuals = outputs - _compute_median(outputs)
    selected = np.arange(len(inputs))
    for iteration in range(3):
        magnitudes = np.abs(residuals)
        weights = 1 / (1 + (magnitudes / (3 * _compute_median(magnitudes) + 0.1 * magnitudes.mean() + 1e-9)) ** 2)
        matrix = np.vstack([inputs if iteration < 2 else inputs[selected], outputs])
        # Unlike `@`, `einsum` does not use BLAS, whose threads ignore `threads` and can change the rounding.
        means = np.einsum("ij,j", matrix, weights) / weights.sum()
        matrix -= means[:, None]
        matrix *= np.sqrt(weights)
        chosen, coefficients = _select_terms(np.einsum("ik,jk", matrix, matrix), len(outputs))
        selected = chosen if iteration < 2 else selected[chosen]
        residuals = outputs - means[-1] - np.einsum("i,ij", coefficients, inputs[selected] - means[chosen, None])
    # The sum may wrap, provided that its final value does not.
    unit = 1 if view == LOG else 8
    precision = np.abs(residuals).mean() * unit / 64 + 0.01
    shift = int(np.log2(inputs[selected].std(axis=1).max(initial=1) / precision + 1)) + 1
    shift = max(min(shift, 58 - int(np.abs(outputs).max()).bit_length()), 0)
    integers = np.rint(np.clip(coefficients * unit * 2.0**shift, -(2.0**62), 2.0**62)).astype(np.int64)
    sums = integers @ cells[selected]
    intercept = _compute_median((target_cells * unit << shift) + (1 << shift >> 1) - sums)
    terms = [(*references[index], views[index], value) for index, value in zip(selected, integers, strict=True)]
    errors = _to_indices(column, (sums + intercept >> shift) / unit, view) - targets
    return Predictor((view, shift, int(intercept)), terms, errors)


def _compute_median(values: np.ndarray) -> np.number:
    """Return the upper median, which is exact for integers and much faster than `np.median` on short arrays."""
    return np.sort(values)[len(values) // 2]


def _select_terms(gram: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose inputs greedily from their Gram matrix, in which the output is last. Return them with coefficients."""
    chosen: list[int] = []
    swept, min_variances = gram.copy(), 1e-10 * gram.diagonal()[:-1] + 1e-6
    for _ in range(min(LINEAR_TERM_COUNT, len(gram) - 1)):
        variances = swept.diagonal()[:-1]
        gains = swept[-1, :-1] ** 2 / np.where(variances > min_variances, variances, np.inf)
        gains[chosen] = 0
        best = int(gains.argmax())
        if gains[best] <= swept[-1, -1] * 12 / row_count + 1e-13 * gram[-1, -1]:
            break
        chosen.append(best)
        # A Gauss-Jordan step, after which the last column holds the coefficients of the chosen inputs.
        pivot_row = swept[best] / swept[best, best]
        swept -= np.outer(swept[:, best], pivot_row)
        swept[best] = pivot_row
    return np.array(chosen, np.intp), swept[chosen, -1]


def _to_indices(column: Column, values: np.ndarray, view: int) -> np.ndarray:
    """Convert `values` in `view` to fractional indices."""
    if view == LOG:
        values = np.exp2(np.clip(values / 65536, 0, 60) - 3)
    if view >= NUMBER and len(column.dictionary):
        return np.interp(values, column.dictionary, np.arange(column.count))
    return np.clip(values - (column.base if view >= NUMBER else 0), 0, column.count - 1)
