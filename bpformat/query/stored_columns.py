"""The stored columns of some rows as pandas arrays. A small dataset's columns are converted only once."""

import itertools
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from bpformat.core.metadata import ID_COLUMN
from bpformat.core.row_source import RowReader
from bpformat.tables.arrays import from_strings
from bpformat.tables.field import Field
from bpformat.typing import ValueArray

type _CachedColumn = ValueArray | list[str | None]

_MAX_CACHED_CELLS = 1 << 20
_MAX_CACHED_BYTES = 1 << 24
_UNCACHED_CALL_COUNT = 8  # Only repeated queries repay the conversion of complete columns.


class _ColumnCache:
    def __init__(self) -> None:
        self.call_counter = itertools.count()
        self.columns: dict[int, _CachedColumn | None] | None = None


_caches: WeakKeyDictionary[RowReader, _ColumnCache] = WeakKeyDictionary()


def take_pandas_arrays(row_reader: RowReader, positions: list[int], row_indices: np.ndarray) -> list[ValueArray]:
    """Return `Field.to_pandas_array` of the given rows of each column. For a few rows, Arrow's overhead dominates."""
    if (cache := _caches.get(row_reader)) is None:
        cache = _caches[row_reader] = _ColumnCache()
    if cache.columns is None and next(cache.call_counter) >= _UNCACHED_CALL_COUNT:
        cache.columns = _convert_columns(row_reader)
    fields, columns = row_reader.metadata.fields, cache.columns or {}
    arrays = []
    for position in positions:
        if (column := columns.get(position)) is None:
            arrays.append(fields[position].to_pandas_array(row_reader.take_values(position, row_indices)))
        elif isinstance(column, list):
            texts = from_strings([column[index] for index in row_indices.tolist()])
            arrays.append(fields[position].to_pandas_array(texts))
        else:
            arrays.append(column.take(row_indices))
    return arrays


def _convert_columns(row_reader: RowReader) -> dict[int, _CachedColumn | None]:
    """Read the complete columns, if they are small and local."""
    fields, row_count = row_reader.metadata.fields, row_reader.row_count
    positions = [
        position for position in range(len(fields)) if position != ID_COLUMN or not row_reader.ids_are_row_indices
    ]
    if row_reader.is_remote or not 0 < row_count * len(positions) <= _MAX_CACHED_CELLS:
        return {}
    if row_reader.measure_rows(positions, np.arange(row_count)).sum() > _MAX_CACHED_BYTES:
        return {}
    return {position: _convert_column(fields[position], row_reader.read_column(position)) for position in positions}


def _convert_column(field: Field, column: pa.Array) -> _CachedColumn | None:
    """Return None if the column's dtype depends on the selected rows. pandas selects text rows through Arrow."""
    if field.type == "text" and not field.is_categorical:
        return column.to_pylist()
    return field.to_pandas_array(column).copy() if field.has_fixed_dtype(column) else None
