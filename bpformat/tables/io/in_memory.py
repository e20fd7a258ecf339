"""Tables that wrap in-memory objects: DataFrames, matrices and lists."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import split_range
from bpformat._utils.limits import MAX_COLUMNS
from bpformat.errors import InputError
from bpformat.tables.arrays import count_dimensions, to_arrow
from bpformat.tables.chunks import FrameChunk, MatrixChunk, compute_chunk_rows
from bpformat.tables.io.arrow import wrap_arrow
from bpformat.tables.source_types import require_same_values
from bpformat.tables.table import Table
from bpformat.typing import ColumnName

if TYPE_CHECKING:
    import pandas as pd

_SIZE_SAMPLE_ROWS = 1000


def wrap_columns(names: Sequence[object], columns: Sequence[Any]) -> Table:
    if not all(map(_is_one_dimensional, columns)):
        raise InputError("Either every column must be a scalar, or every column must be a 1-D sequence.")
    if len(lengths := sorted({len(column) for column in columns})) > 1:
        raise InputError(f"The columns must have the same length, got lengths from {lengths[0]} to {lengths[-1]}.")
    data = pa.table([to_arrow(column) for column in columns], list(map(str, range(len(columns)))))

    def check_column(position: int) -> None:
        if position < len(columns):
            require_same_values(columns[position], data.column(position))

    return replace(wrap_arrow(data), names=normalize_names(names)).mark_as_converted(check_column)


def wrap_matrix(matrix: Any) -> Table:
    """Wrap a NumPy array, which may be structured or masked, or any SciPy sparse matrix."""
    if matrix.dtype.names and matrix.ndim == 1:
        return wrap_columns(matrix.dtype.names, [matrix[name] for name in matrix.dtype.names])
    if matrix.ndim != 2:
        raise InputError(
            f"A table must have 2 dimensions, got the shape {matrix.shape}; for one row, use reshape(1, -1)."
        )
    if matrix.dtype.kind not in "biuf" or hasattr(matrix, "mask"):
        matrix = matrix.toarray() if hasattr(matrix, "tocsr") else matrix
        return wrap_columns(range(matrix.shape[1]), list(matrix.T))
    if isinstance(matrix, np.ndarray):
        matrix = np.asarray(matrix)
        source_bytes = matrix.nbytes
    else:
        matrix = matrix.tocsr()
        source_bytes = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    row_count, column_count = matrix.shape
    row_ranges = split_range(row_count, compute_chunk_rows(column_count))
    return Table(
        list(range(min(column_count, MAX_COLUMNS + 1))),
        lambda _: (MatrixChunk(matrix[row_range]) for row_range in row_ranges),
        source_bytes,
        row_count=row_count,
    )


def wrap_frame(frame: "pd.DataFrame") -> Table:
    dtypes = frame.dtypes.tolist()
    is_numeric = np.array([isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes], bool)
    source_bytes = len(frame) * sum(dtype.itemsize for dtype in itertools.compress(dtypes, is_numeric))
    other_columns = [frame.iloc[:, position] for position in np.flatnonzero(~is_numeric).tolist()]
    source_bytes += sum(column.nbytes for column in other_columns)
    row_ranges = split_range(len(frame), compute_chunk_rows(len(dtypes), sum(map(_estimate_cell_bytes, other_columns))))
    chunks = [FrameChunk(frame.iloc[row_range], is_numeric) for row_range in row_ranges]
    return Table(
        normalize_names(frame.columns.tolist()),
        lambda _: chunks,
        int(source_bytes),
        row_count=len(frame),
        is_typed=len(row_ranges) < 2 or np.dtype(object) not in dtypes,  # An object column's type may vary by chunk.
        index=frame.index,
    )


def wrap_rows(rows: Sequence[Any]) -> Table | None:
    """Wrap a non-empty list of rows, or return None if it is a list of tables."""
    first_row = rows[0]
    if isinstance(first_row, Mapping) and is_single_row(first_row):
        names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
        return wrap_columns(names, [[row.get(name) for row in rows] for name in names])
    if isinstance(first_row, int | float | np.number):
        raise InputError("A table must have 2 dimensions, got a flat list; for one row, wrap it in another list.")
    if not isinstance(first_row, list | tuple | np.ndarray) or np.ndim(first_row) != 1:
        return None
    if len(lengths := sorted(set(map(len, rows)))) > 1:
        raise InputError(f"The rows must have the same length, got lengths from {lengths[0]} to {lengths[-1]}.")
    return wrap_columns(range(len(first_row)), [list(column) for column in zip(*rows, strict=True)])


def is_single_row(mapping: Mapping) -> bool:
    """Return whether a mapping contains scalars rather than columns."""
    return all(count_dimensions(value) == 0 for value in mapping.values())


def _estimate_cell_bytes(column: "pd.Series") -> int:
    if column.dtype != object:
        return column.nbytes // max(len(column), 1)
    sample = column.iloc[:: 1 + len(column) // _SIZE_SAMPLE_ROWS]
    return sample.memory_usage(index=False, deep=True) // max(len(sample), 1)


def _is_one_dimensional(column: object) -> bool:
    return column.ndim == 1 if isinstance(column, np.ndarray) else isinstance(column, Sized)


def normalize_names(names: Iterable[object]) -> list[ColumnName]:
    return [int(name) if isinstance(name, int | np.integer) else str(name) for name in names]
