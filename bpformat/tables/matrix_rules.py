"""The rules by which other libraries read a numeric matrix, which their imported models must follow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from bpformat.tables.arrays import to_arrow
from bpformat.tables.chunks import ArrowChunk, Chunk, MatrixChunk
from bpformat.tables.table import Table

type MatrixRule = Literal["", "absent_as_missing", "integers_as_float32"]
"""XGBoost treats an absent entry of a sparse matrix as missing. LightGBM casts an integer matrix to float32."""


def cast_matrix(matrix: np.ndarray, rule: MatrixRule) -> np.ndarray:
    """Apply `rule` to a dense numeric matrix."""
    is_cast = rule == "integers_as_float32" and matrix.dtype != np.float64
    return matrix.astype(np.float32, copy=False) if is_cast else matrix


def read_numeric_block(chunk: Chunk, positions: np.ndarray, rule: MatrixRule) -> np.ndarray | None:
    """Return `chunk.get_numeric_block(positions)`, converted according to `rule`."""
    if not rule or not isinstance(chunk, MatrixChunk):
        return chunk.get_numeric_block(positions)
    block = chunk.get_numeric_block(positions)
    if rule == "integers_as_float32" or isinstance(chunk.matrix, np.ndarray):
        return cast_matrix(block, rule)
    entries, is_present = chunk.matrix[:, positions].tocoo(), np.zeros(block.shape, bool)
    is_present[entries.row, entries.col] = True
    return np.where(is_present, block, np.float32("nan"))


def apply_matrix_rule(table: Table, positions: list[int], rule: MatrixRule) -> Table:
    """Convert the columns at `positions` as they are read, because spooling turns a matrix into separate columns."""

    def read_chunks(requested_positions: Sequence[int]) -> Iterator[Chunk]:
        for chunk in table.iter_chunks(requested_positions):
            if (
                isinstance(chunk, MatrixChunk)
                and (block := read_numeric_block(chunk, np.array(positions), rule)) is not None
            ):
                columns = {position: chunk.get_column(position) for position in {*requested_positions} - {*positions}}
                chunk = ArrowChunk(columns | dict(zip(positions, map(to_arrow, block.T), strict=True)), chunk.row_count)
            yield chunk

    return replace(table, read=read_chunks)
