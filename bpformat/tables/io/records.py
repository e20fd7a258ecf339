"""Selection of the records among the rows of text cells that follow a header."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.errors import emit_notice
from bpformat.tables.arrays import from_numpy, from_strings, get_true_mask
from bpformat.tables.chunks import ArrowChunk, Chunk
from bpformat.tables.io.header import TableHeader
from bpformat.tables.io.totals import SAMPLE_ROWS, ColumnSums, find_totals_candidate
from bpformat.tables.parsing.options import UNNAMED_PREFIX
from bpformat.tables.table import Table


class _ChunkWithEmptyRecords(ArrowChunk):
    """A chunk in which some records are empty in every column of the file, including those that were not read."""

    non_empty_indices: np.ndarray


def iter_record_chunks(
    iter_blocks: Callable[[], Iterator[pa.Table]],
    header: TableHeader,
    positions: Sequence[int],
    chunk_rows: int,
    display_name: str,
    *,
    is_repeatable: bool = True,
) -> Iterator[Chunk]:
    """Yield every row except repeated headers, trailing empty records and a last row of column totals."""

    def iter_chunks(cells: pa.Table, is_empty: np.ndarray) -> Iterator[Chunk]:
        offset = 0
        for batch in cells.select(list(positions)).combine_chunks().to_batches(chunk_rows):
            chunk = ArrowChunk.from_arrow(batch, positions, header.parse_options)
            if (is_empty_record := is_empty[offset : offset + len(batch)]).any():
                chunk = _ChunkWithEmptyRecords(chunk.columns, chunk.row_count, chunk.parse_options)
                chunk.non_empty_indices = np.flatnonzero(~is_empty_record)
            offset += len(batch)
            yield chunk

    # The end of a block is withheld while it could be the end of the table.
    preceding, pending, candidate = None, None, None
    sums = ColumnSums(header.parse_options)
    for block in iter_blocks():
        cells = _drop_non_records(block, header)
        cells = cells if pending is None else pa.concat_tables([pending, cells])
        is_empty = _match_rows(cells, [""] * cells.num_columns)
        end = len(np.trim_zeros(~is_empty, "b"))
        if not is_repeatable:
            sums.add(cells[0 if pending is None else len(pending) :])
        preceding = cells[:0] if preceding is None else preceding
        candidate = (
            find_totals_candidate(pa.concat_tables([preceding, cells[:end]]), header.parse_options) if end else None
        )
        if candidate:
            end = len(np.trim_zeros(~is_empty[: end - 1], "b"))
        pending = cells[end:] if end < len(cells) else None
        preceding = cells[max(0, end - SAMPLE_ROWS) : end] if end else preceding
        yield from iter_chunks(cells[:end], is_empty)
    if candidate and pending:
        # A file is summed only now, so that one without such a row costs nothing.
        for block in iter_blocks() if is_repeatable else ():
            sums.add(_drop_non_records(block, header))
        if candidate.matches_sums(sums):
            emit_notice(f"{display_name} ends with a row of column totals, which is skipped: {candidate.text!r}.")
        else:
            is_empty = _match_rows(pending, [""] * pending.num_columns)
            yield from iter_chunks(pending[: len(np.trim_zeros(~is_empty, "b"))], is_empty)


def skip_empty_records(table: Table) -> Table:
    """Return `table` without the empty records of a text file or sheet, which have no label or id to store."""

    def read_chunks(positions: Sequence[int]) -> Iterator[Chunk]:
        for chunk in table.iter_chunks(positions):
            yield chunk.take(chunk.non_empty_indices) if isinstance(chunk, _ChunkWithEmptyRecords) else chunk

    return table if table.is_typed else replace(table, read=read_chunks, row_count=None)


def _drop_non_records(cells: pa.Table, header: TableHeader) -> pa.Table:
    """Drop the rows that repeat the header or, in a single column, are lines of whitespace."""
    if len(header.names) == 1:
        return cells.filter(from_numpy(~get_true_mask(pc.utf8_is_space(cells.column(0)))))
    if isinstance(header.names[0], str):
        texts = ["" if str(name).startswith(UNNAMED_PREFIX) else str(name) for name in header.names]
        if any(texts) and (is_header := _match_rows(cells, texts)).any():
            return cells.filter(from_numpy(~is_header))
    return cells


def _match_rows(cells: pa.Table, texts: Sequence[str]) -> np.ndarray:
    """Return a mask of the rows whose stripped cells equal `texts`."""
    is_match = np.ones(len(cells), bool)
    for position, text in enumerate(texts):
        stripped, expected = pc.utf8_trim_whitespace(cells.column(position)), from_strings([text])[0]
        # A null cell is empty.
        is_match &= (
            get_true_mask(pc.equal(stripped, expected)) if text else ~get_true_mask(pc.not_equal(stripped, expected))
        )
        if not is_match.any():
            break
    return is_match
