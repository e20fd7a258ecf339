"""The stored parameters of a column's model, and the cells that they refer to (`spec/values.md`, section 3)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bpformat.errors import check_integrity
from bpformat.layouts.archive.values.column import Column
from bpformat.layouts.archive.values.logarithm import replace_with_logs

INDEX, FILLED_INDEX, NUMBER, LOG = range(4)
"""The views of a cell."""
VIEW_COUNT = 4
ROW_HASH, CHANGE_COUNT, VALUE_SET = -1, -2, -3
"""The sources that summarize all the earlier columns of a row. Source 0 is the column, and `k` the kth before it."""
LANE_COUNT = 8
RECALL_LANE = 8
CONTEXT_TERM_COUNT = 16
LINEAR_TERM_COUNT = 8
MAX_LAG = 1 << 20
MAX_TABLE_BITS = 18

PLAN_DTYPE = np.dtype(
    [
        ("table_bits", np.int64),
        ("is_numeric", np.int64),
        ("mode", np.int64),  # 1 + the index that a flag tests, or 0.
        ("match", np.int64),  # 1 + the predictor that a flag tests, or 0.
        ("contexts", np.int64, (CONTEXT_TERM_COUNT, 4)),  # Source, lag, shift and lane mask.
        ("outputs", np.int64, (2, 3)),  # View, shift and intercept.
        ("terms", np.int64, (2, LINEAR_TERM_COUNT, 4)),  # Source, lag, view and coefficient.
    ]
)
PLAN_SIZE = PLAN_DTYPE.itemsize // 8


def validate_plan(plan: np.void, column: Column, column_index: int) -> None:
    """Raise `CorruptFileError` unless every parameter is in range."""
    contexts, outputs, terms = plan["contexts"], plan["outputs"], plan["terms"].reshape(-1, 4)
    for name, values, minimum, maximum in (
        ("table_bits", plan["table_bits"], 0, MAX_TABLE_BITS),
        ("is_numeric", plan["is_numeric"], 0, min(column.count, 1)),
        ("mode", plan["mode"], 0, column.count),
        ("match", plan["match"], 0, 3 if plan["is_numeric"] else 0),
        ("context source", contexts[:, 0], VALUE_SET, column_index),
        ("term source", terms[:, 0], 0, column_index),
        ("lag", np.append(contexts[:, 1], terms[:, 1]), -MAX_LAG, MAX_LAG),
        ("shift", np.append(contexts[:, 2], outputs[:, 1]), 0, 63),
        ("mask", contexts[:, 3], 0, (2 << RECALL_LANE) - 1),
        ("view", np.append(outputs[:, 0], terms[:, 2]), 0, VIEW_COUNT - 1),
    ):
        is_in_range = minimum <= values.min() and values.max() <= maximum
        check_integrity(is_in_range, f"a {name} of a column's model is not from {minimum} to {maximum}")


def compute_view(column: Column, indices: np.ndarray, view: int) -> np.ndarray:
    """Return a view of the cells of `column` that have `indices`."""
    if view != INDEX and column.special_count:
        indices = np.where(indices < 0, column.fill_index, indices)
    values = column.to_numbers(indices) if view >= NUMBER else indices
    if view == LOG:
        replace_with_logs(values.reshape(-1))
    return values


@dataclass(frozen=True)
class Sources:
    """What the model of a column can refer to."""

    columns: Sequence[Column]
    """The earlier columns."""
    summaries: np.ndarray
    """int64[3, row_count]: the sources -1, -2 and -3."""

    @classmethod
    def create_empty(cls, row_count: int) -> Sources:
        return cls((), np.zeros((3, row_count), np.int64))

    def add_column(self, column: Column) -> Sources:
        """Return the sources of the column after `column`."""
        summaries = self.summaries
        if column.is_modeled:
            summaries, indices = summaries.copy(), column.indices
            row_hash, change_count, value_set = summaries
            row_hash += indices
            row_hash *= 0x1E3779B97F4A7C15
            change_count[1:] += indices[1:] != indices[:-1]
            value_set += indices * indices * indices
        return Sources((*self.columns, column), summaries)

    def get_indices(self, source: int) -> np.ndarray:
        return self.summaries[-1 - source] if source < 0 else self.columns[-source].indices

    def compute_cells(self, source: int, view: int) -> np.ndarray:
        indices = self.get_indices(source)
        return indices if view == INDEX else compute_view(self.columns[-source], indices, view)
