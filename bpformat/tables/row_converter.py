"""Conversion of a few in-memory rows to a feature matrix, without the per-column overhead of Arrow."""

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bpformat._utils.optional import is_instance_of
from bpformat.errors import InputError
from bpformat.tables.converter import report_unseen_categories
from bpformat.tables.feature import NUMBER_TYPES, Feature
from bpformat.tables.io.in_memory import is_single_row, normalize_names
from bpformat.tables.matrix_rules import MatrixRule, cast_matrix
from bpformat.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd

type _Row = Sequence[Any]
type _ColumnKey = int | tuple[Hashable, ...]
"""The labels of an input's columns, or their count if they are unnamed."""

_MAX_ROWS = 128
_MAX_OBJECT_CELLS = 1 << 14
_MAX_CACHED_SELECTIONS = 32
_SCALAR_TYPES = NUMBER_TYPES | {str, type(None)}


class _Selection(NamedTuple):
    """Where the features are among an input's columns."""

    positions: np.ndarray | None
    """The position of each feature, or None if the columns are the features. Only a required feature's is valid."""
    get_required: Callable[[_Row], _Row]
    get_others: Callable[[_Row], _Row] | None


class RowConverter:
    """Converts small inputs to the same features as `FeatureConverter`, and may be shared between threads.

    It only accepts valid input, so every error comes from the chunked path. `find_positions` matches a table's columns
    to the features, and is called once for each distinct list of column labels.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        required_indices: np.ndarray,
        find_positions: Callable[[Table], np.ndarray],
        matrix_rule: MatrixRule,
    ) -> None:
        self._features, self._find_positions, self._matrix_rule = features, find_positions, matrix_rule
        self._indices: list[int] = np.unique(required_indices).tolist()
        self._required_features = [features[index] for index in self._indices]
        self._lookups = [feature.direct_encodings for feature in self._required_features]
        self.is_all_numeric = all(feature.is_numeric for feature in self._required_features)
        is_required = np.isin(np.arange(len(features)), required_indices)
        self._row_format = "".join(np.where(is_required, "d", "8x"))  # Padding is written as zeros.
        self._selections: dict[_ColumnKey, _Selection] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_selections": {}}

    def convert(self, table: Any) -> np.ndarray | None:
        """Return a C-contiguous float32 or float64 matrix of 1 to 128 rows, or None if `table` needs the chunked path.

        The result may be a view of `table`. Features that are not required may have any value.
        """
        try:
            if type(table) is np.ndarray:
                if table.ndim == 1 and len(table) == len(self._features):
                    table = table[None]
                return self._convert_array(table, table.shape[1]) if table.ndim == 2 else None
            if isinstance(table, dict):
                return self._convert_dicts([table], list(table))
            if isinstance(table, list | tuple):
                return self._convert_list(table)
            if is_instance_of(table, "pandas", "DataFrame"):
                return self._convert_frame(table)
            return self.convert(table.to_dict()) if is_instance_of(table, "pandas", "Series") else None
        except InputError:
            return None

    def _convert_array(self, array: np.ndarray, key: _ColumnKey) -> np.ndarray | None:
        if not 0 < len(array) <= _MAX_ROWS or (kind := array.dtype.kind) not in "biufOU":
            return None
        selection = self._get_selection(key)
        if self._matrix_rule and type(key) is int and kind not in "OU":
            if not self.is_all_numeric and kind in "iu":
                return None  # The rule applies to only some of the columns.
            array = cast_matrix(array, self._matrix_rule)
        if not self.is_all_numeric or kind in "OU":
            return self._encode_rows(array.tolist(), selection) if _is_small(*array.shape) else None
        if selection.positions is not None:
            array = array.take(selection.positions, 1)
        return np.ascontiguousarray(array, np.float32 if array.dtype.char == "f" else np.float64)

    def _convert_frame(self, frame: "pd.DataFrame") -> np.ndarray | None:
        row_count, column_count = frame.shape
        if not _is_small(row_count, column_count) and not (
            row_count <= _MAX_ROWS and self.is_all_numeric and all(dtype.kind in "iuf" for dtype in {*frame.dtypes})
        ):
            return None
        # A common numeric dtype could round a large integer, which matters for a category or a bin edge.
        if row_count == 1 and not self.is_all_numeric and (row := frame.iloc[0]).dtype == object:
            array = row.to_numpy()[None]  # `frame.to_numpy` would convert all the categories of a categorical.
        else:
            array = frame.to_numpy(None if self.is_all_numeric else object, copy=True)
        return self._convert_array(array, tuple(np.asarray(frame.columns).tolist()))

    def _convert_list(self, rows: Sequence[Any]) -> np.ndarray | None:
        if not rows or not isinstance(first_row := rows[0], dict | list | tuple):
            return None
        column_count = len(first_row)
        if not _is_small(len(rows), column_count) or any(type(row) is not type(first_row) for row in rows):
            return None
        if isinstance(first_row, dict):
            labels = list(first_row)
            return self._convert_dicts(rows, labels) if all(list(row) == labels for row in rows) else None
        if any(len(row) != column_count for row in rows):
            return None
        selection = self._get_selection(column_count)
        return self._encode_rows(rows, selection) if _has_scalar_extras(first_row, selection) else None

    def _convert_dicts(self, rows: Sequence[dict[Hashable, object]], labels: list[Hashable]) -> np.ndarray | None:
        values, selection = [list(row.values()) for row in rows], self._get_selection(tuple(labels))
        return self._encode_rows(values, selection) if _has_scalar_extras(values[0], selection) else None

    def _get_selection(self, key: _ColumnKey) -> _Selection:
        if (selection := self._selections.get(key)) is None:
            if len(self._selections) >= _MAX_CACHED_SELECTIONS:
                self._selections.clear()
            selection = self._selections[key] = self._create_selection(key)
        return selection

    def _create_selection(self, key: _ColumnKey) -> _Selection:
        names = normalize_names(range(key) if isinstance(key, int) else key)
        if not names:
            raise InputError("The table has no columns.")
        positions = self._find_positions(Table(names, lambda _: ()))
        required_positions = positions[self._indices].tolist()
        other_positions = sorted({*range(len(names))} - {*required_positions})
        return _Selection(
            None if np.array_equal(positions, np.arange(len(names))) else positions,
            _create_getter(required_positions),
            _create_getter(other_positions) if other_positions else None,
        )

    def _encode_rows(self, rows: Sequence[_Row], selection: _Selection) -> np.ndarray | None:
        matrix, offset = np.empty((len(rows), len(self._features))), 0
        unseen_counts: dict[int, Counter[object]] | None = None
        try:
            for row in rows:
                encoded = values = selection.get_required(row)
                if not self.is_all_numeric:
                    pairs = zip(self._lookups, values)  # noqa: B905
                    encoded = [value if lookup is None else lookup.get(value) for lookup, value in pairs]
                if not NUMBER_TYPES.issuperset(map(type, encoded)):
                    unseen_counts = defaultdict(Counter) if unseen_counts is None else unseen_counts
                    encoded = [
                        code if type(code) in NUMBER_TYPES else feature.encode_value(value, unseen_counts, index)
                        for code, value, feature, index in zip(
                            encoded, values, self._required_features, self._indices, strict=True
                        )
                    ]
                struct.pack_into(self._row_format, matrix, offset, *encoded)
                offset += 8 * len(self._features)
        except (
            TypeError,
            ValueError,
            OverflowError,
            struct.error,
        ):  # Unhashable, too large, or encoded as None.
            return None
        if unseen_counts:
            report_unseen_categories(self._features, dict(sorted(unseen_counts.items())))
        return matrix


def _is_small(row_count: int, column_count: int) -> bool:
    """Return whether converting each cell as a Python object is faster than converting columns."""
    return row_count == 1 or (row_count <= _MAX_ROWS and row_count * column_count <= _MAX_OBJECT_CELLS)


def _has_scalar_extras(row: _Row, selection: _Selection) -> bool:
    """Return whether the cells that are not encoded are scalars. Otherwise `row` consists of columns, or is invalid."""
    if selection.get_others is None:
        return True
    values = selection.get_others(row)
    return _SCALAR_TYPES.issuperset(map(type, values)) or is_single_row(dict(enumerate(values)))


def _create_getter(positions: list[int]) -> Callable[[_Row], _Row]:
    start = positions[0] if positions else 0
    is_consecutive = positions == list(range(start, start + len(positions)))
    return itemgetter(slice(start, start + len(positions))) if is_consecutive else itemgetter(*positions)
