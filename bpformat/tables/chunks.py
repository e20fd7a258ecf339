"""Row ranges of a table, kept in their source representation until a column is requested."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from bpformat.tables.arrays import ArrowArray, decode_array, from_numpy, to_arrow
from bpformat.tables.field import Field
from bpformat.tables.parsing.options import ParseOptions
from bpformat.tables.source_types import infer_pandas_source_type
from bpformat.typing import ColumnName

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse

type Matrix = np.ndarray | sparse.csr_array | sparse.csr_matrix

_CELLS_PER_CHUNK = 1 << 22
_MAX_CHUNK_ROWS = 1 << 17
_CELLS_PER_WIDE_CHUNK = 1 << 24
_MAX_WIDE_CHUNK_ROWS = 1 << 11
_MAX_CHUNK_BYTES = 1 << 25


def compute_chunk_rows(column_count: int, row_bytes: int = 0) -> int:
    """Return the rows per chunk. Wide tables get more cells per chunk, to amortize the per-column overhead.

    `row_bytes` is the mean size of a row. What it has beyond 8 bytes per cell, such as long text, is limited too.
    """
    column_count = max(column_count, 1)
    default_row_count = min(_MAX_CHUNK_ROWS, _CELLS_PER_CHUNK // column_count)
    wide_row_count = min(_MAX_WIDE_CHUNK_ROWS, _CELLS_PER_WIDE_CHUNK // column_count)
    max_row_count = _MAX_CHUNK_BYTES // max(1, row_bytes - 8 * column_count)
    return max(1, min(max(default_row_count, wide_row_count), max_row_count))


class Chunk(ABC):
    """Consecutive rows of a table. Columns are addressed by their position in the table."""

    row_count: int
    is_sparse = False
    parse_options: ParseOptions | None = None
    """Set if the text cells are still to be parsed, as in a CSV file."""

    @abstractmethod
    def get_column(self, position: int) -> ArrowArray: ...

    @abstractmethod
    def take(self, row_indices: np.ndarray) -> "Chunk": ...

    def get_field(self, position: int, name: ColumnName) -> Field:
        return Field.from_column(name, self.get_column(position))

    def get_unparsed_column(self, position: int) -> ArrowArray:
        """Return a column's original text cells, if `get_column` returns their parsed values."""
        return self.get_column(position)

    def get_source_type(self, position: int) -> pa.DataType | None:
        """Return a column's exact Arrow type, or None for unparsed text. Raise `ValueError` if it has none."""
        return self.get_column(position).type

    def get_numeric_block(self, positions: np.ndarray) -> np.ndarray | None:
        """Return the columns at `positions` as one numeric matrix, or None if that needs per-column conversion."""
        return None


class ArrowChunk(Chunk):
    """A chunk of Arrow arrays, keyed by position."""

    def __init__(
        self,
        columns: Mapping[int, pa.Array | pa.ChunkedArray],
        row_count: int,
        parse_options: ParseOptions | None = None,
    ) -> None:
        self.columns, self.row_count, self.parse_options = columns, row_count, parse_options

    @classmethod
    def from_arrow(
        cls,
        data: pa.Table | pa.RecordBatch,
        positions: Sequence[int] | None = None,
        parse_options: ParseOptions | None = None,
    ) -> "ArrowChunk":
        """Wrap an Arrow table or record batch that consists of the columns at `positions`."""
        positions = range(data.num_columns) if positions is None else positions
        return cls(dict(zip(positions, data.columns, strict=True)), data.num_rows, parse_options)

    def get_column(self, position: int) -> ArrowArray:
        array = to_arrow(self.columns[position])
        return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array

    def get_source_type(self, position: int) -> pa.DataType | None:
        return None if self.parse_options else self.columns[position].type

    def take(self, row_indices: np.ndarray) -> Chunk:
        indices = from_numpy(row_indices)
        columns = {position: decode_array(self.get_column(position).take(indices)) for position in self.columns}
        return ArrowChunk(columns, len(row_indices), self.parse_options)


class ConvertedChunk(ArrowChunk):
    """A chunk that was converted from other values. `check_column` raises `ValueError` if that changed a column."""

    def __init__(self, check_column: Callable[[int], None], chunk: Chunk) -> None:
        assert isinstance(chunk, ArrowChunk)
        super().__init__(chunk.columns, chunk.row_count)
        self._check_column = check_column

    def get_source_type(self, position: int) -> pa.DataType | None:
        self._check_column(position)
        return super().get_source_type(position)


class MatrixChunk(Chunk):
    """A chunk of a numeric 2-D array or a CSR matrix."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix, self.row_count = matrix, matrix.shape[0]
        self.is_sparse = not isinstance(matrix, np.ndarray)

    def get_column(self, position: int) -> ArrowArray:
        if isinstance(self.matrix, np.ndarray):
            return to_arrow(self.matrix[:, position])
        return to_arrow(self._csc_matrix[:, [position]].toarray()[:, 0])

    @cached_property
    def _csc_matrix(self) -> "sparse.csc_array | sparse.csc_matrix":
        assert not isinstance(self.matrix, np.ndarray)
        return self.matrix.tocsc()

    def take(self, row_indices: np.ndarray) -> Chunk:
        return MatrixChunk(self.matrix[row_indices])

    def get_field(self, position: int, name: ColumnName) -> Field:
        return Field.from_column(name, np.zeros(0, self.matrix.dtype))

    def get_source_type(self, position: int) -> pa.DataType:
        if self.matrix.dtype.itemsize > 8:
            raise ValueError(f"its dtype is {self.matrix.dtype}")
        return pa.from_numpy_dtype(self.matrix.dtype)

    def get_numeric_block(self, positions: np.ndarray) -> np.ndarray:
        block = self.matrix[:, _to_indexer(positions)]
        return block if isinstance(block, np.ndarray) else block.toarray()


class FrameChunk(Chunk):
    """A chunk of a pandas DataFrame. The mask `is_numeric` marks the columns that have a numeric NumPy dtype."""

    def __init__(self, frame: "pd.DataFrame", is_numeric: np.ndarray) -> None:
        self.frame, self.is_numeric, self.row_count = frame, is_numeric, len(frame)
        self._series: dict[int, pd.Series] = {}

    def get_series(self, position: int) -> "pd.Series":
        if position not in self._series:  # Indexing takes longer than converting a short column.
            self._series[position] = self.frame.iloc[:, position]
        return self._series[position]

    def get_column(self, position: int) -> ArrowArray:
        return to_arrow(self.get_series(position))

    def take(self, row_indices: np.ndarray) -> Chunk:
        return FrameChunk(self.frame.take(row_indices), self.is_numeric)

    def get_field(self, position: int, name: ColumnName) -> Field:
        return Field.from_column(name, self.get_series(position))

    def get_source_type(self, position: int) -> pa.DataType:
        return infer_pandas_source_type(self.get_series(position))

    def get_numeric_block(self, positions: np.ndarray) -> np.ndarray | None:
        if not self.is_numeric[positions].all():
            return None
        block = self.frame.iloc[:, _to_indexer(positions)]
        return block.to_numpy(np.result_type(np.float32, *set(block.dtypes)))


def _to_indexer(positions: np.ndarray) -> Any:
    """Convert consecutive positions to a slice, which selects without copying."""
    is_consecutive = len(positions) and (np.diff(positions) == 1).all()
    return slice(positions[0], positions[-1] + 1) if is_consecutive else positions
