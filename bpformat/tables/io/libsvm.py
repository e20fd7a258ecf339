"""Reader for LIBSVM files, which are loaded into memory as a sparse matrix."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from bpformat._utils.arrays import split_range
from bpformat._utils.limits import MAX_COLUMNS
from bpformat.errors import InputError
from bpformat.tables.arrays import ArrowArray
from bpformat.tables.chunks import Chunk, Matrix, MatrixChunk, compute_chunk_rows
from bpformat.tables.field import Field
from bpformat.tables.parsing.text_formats import parse_number_literals
from bpformat.tables.table import Table
from bpformat.typing import ColumnName

_LABEL = re.compile(r"^[ \t]*([^\s#]+)", re.MULTILINE)
_LARGE_INTEGER_ENTRY = re.compile(r"\s(\d+):[-+]?\d{16,}(?![\d.eE])")


class _LabeledChunk(MatrixChunk):
    """A chunk of a sparse float64 matrix, with separate arrays for the labels and for columns that it would round."""

    def __init__(self, matrix: Matrix, exact_columns: Mapping[int, ArrowArray]) -> None:
        super().__init__(matrix)
        self._exact_columns = exact_columns

    def get_column(self, position: int) -> ArrowArray:
        return self._exact_columns[position] if position in self._exact_columns else super().get_column(position)

    def get_field(self, position: int, name: ColumnName) -> Field:
        if position in self._exact_columns:
            return Chunk.get_field(self, position, name)
        return super().get_field(position, name)

    def take(self, row_indices: np.ndarray) -> Chunk:
        columns = {position: column.take(row_indices) for position, column in self._exact_columns.items()}
        return _LabeledChunk(self.matrix[row_indices], columns)


def read_libsvm(text: str, display_name: str) -> Table:
    """Parse a LIBSVM file. The columns are named by the file's feature indices, followed by `target`."""
    text = text.replace("\r", "\n")
    matrix, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    if matrix.shape[1] > MAX_COLUMNS:
        raise InputError(f"{display_name} has {matrix.shape[1]} columns; the limit is {MAX_COLUMNS}.")
    first_index = 0 if (matrix.indices == 0).any() else 1
    names: list[ColumnName] = [*map(str, range(first_index, matrix.shape[1])), "target"]
    exact_columns = {len(names) - 1: _parse_labels(text, labels)}
    if (abs(matrix.data) >= 2**53).any():
        for index in set(map(int, _LARGE_INTEGER_ENTRY.findall(re.sub("#.*", "", text)))):
            cells = re.findall(rf"(?m)^[ \t]*[^\s#]+(?:[^#\n]*?[ \t]0*{index}:([^\s#]+))?", text)
            exact_columns[index - first_index] = _parse_exactly([cell or "0" for cell in cells])
    matrix = sparse.hstack([matrix[:, first_index:], sparse.csr_matrix(labels[:, None])], format="csr")

    def read_chunks(_: Sequence[int]) -> Iterator[Chunk]:
        for row_range in split_range(len(labels), compute_chunk_rows(len(names))):
            columns = {position: column[row_range] for position, column in exact_columns.items()}
            yield _LabeledChunk(matrix[row_range], columns)

    return Table(names, read_chunks, row_count=len(labels), omits_zeros=True)


def _parse_labels(text: str, labels: np.ndarray) -> ArrowArray:
    if (abs(labels) >= 2**53).any():
        return _parse_exactly(_LABEL.findall(text))
    return pa.array(labels.astype(np.int64) if (labels == np.round(labels)).all() else labels)


def _parse_exactly(cells: list[str]) -> ArrowArray:
    """Parse number literals as 64-bit integers if all are integers, and otherwise as floats."""
    literals = pa.array([cell.removeprefix("+").removesuffix(".0") for cell in cells])
    values = parse_number_literals(literals)
    return literals.cast(pa.float64()) if values is None else values
