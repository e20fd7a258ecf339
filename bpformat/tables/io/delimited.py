"""Reader for CSV and other delimited text. Arrow splits the cells, which remain text until types are inferred."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bpformat.errors import InputError
from bpformat.tables.arrays import fill_empty_text, from_numpy, from_strings, get_text_buffers, get_values
from bpformat.tables.chunks import Chunk, compute_chunk_rows
from bpformat.tables.io.header import (
    NUMBER_OR_TIME,
    count_preview_rows,
    find_modal_width,
    infer_header,
    is_comment,
)
from bpformat.tables.io.records import iter_record_chunks
from bpformat.tables.io.text import count_lines
from bpformat.tables.io.tokenizer import LINE_ENDING, Dialect, Record
from bpformat.tables.parsing.options import BLANK_MARKERS, MISSING_MARKERS, ReadOptions
from bpformat.tables.table import Table

_NOT_LINE_ENDING = re.compile(r"[^\r\n]")
_SEPARATOR_PREVIEW_ROWS = 300
_MAX_AMBIGUOUS_LINES = 3
_QUOTING_ADVICE = "pass quoting=False if quotes are ordinary characters"
_SEPARATORS = ("\t", ";", ",", "|", " ")
_SEPARATOR_ALIASES = {"\\t": "\t", "tab": "\t", r"\s+": " "}


def read_delimited(
    first_block: str,
    iter_remaining_blocks: Callable[[], Iterator[str]],
    display_name: str,
    options: ReadOptions,
    *,
    is_repeatable: bool,
) -> Table:
    """Infer the separator and header from `first_block`, and return a table that parses the blocks on demand."""
    separator = _SEPARATOR_ALIASES.get(options.sep or "", options.sep)
    if declaration := re.match(r'"?sep=(.)"?(?=[\r\n])', first_block):  # Excel's separator declaration.
        separator, first_block = separator or declaration[1], first_block[declaration.end() :]
    if separator is not None and (len(separator) != 1 or not separator.isascii()):
        raise InputError(f"sep must be one ASCII character, got {separator!r}.")
    quoting = options.quoting is not False
    separator = separator or max(_SEPARATORS, key=lambda text: _score_dialect(first_block, Dialect(text, quoting)))
    dialect = Dialect(separator, quoting)
    first_block = dialect.normalize_spaces(first_block)
    records = list(itertools.islice(dialect.iter_records(first_block), count_preview_rows(options)))
    header = infer_header({record.line_index: record.cells for record in records}, display_name, options)
    data_offset = max((record.end for record in records if record.line_index < header.data_start), default=0)
    # Arrow recognizes a quote only as the first character of a cell, so spaces before it must be removed.
    padded_quotes = re.compile(rf'("[^"]*")|(?:(?<={re.escape(separator)})|^) +(?=")', re.MULTILINE)
    has_padded_quotes = quoting and any(match[1] is None for match in padded_quotes.finditer(first_block))
    if not has_padded_quotes and _is_padded([record for record in records if record.end > data_offset]):
        header = replace(header, parse_options=replace(header.parse_options, is_padded=True))
    parser = _BlockParser(dialect, len(header.names), display_name, checks_quotes=options.quoting is None)
    parser.check_records([record for record in records if record.end <= data_offset], 0)

    def iter_cell_blocks() -> Iterator[pa.Table]:
        line_index = count_lines(first_block[:data_offset])
        remaining_blocks = map(dialect.normalize_spaces, iter_remaining_blocks())
        for block in itertools.chain([first_block[data_offset:]], remaining_blocks):
            if _NOT_LINE_ENDING.search(block):
                yield parser.parse(padded_quotes.sub(r"\1", block) if has_padded_quotes else block, line_index)
            line_index += count_lines(block)

    def read_chunks(positions: Sequence[int]) -> Iterator[Chunk]:
        chunk_rows = 4 * compute_chunk_rows(len(header.names))
        return iter_record_chunks(
            iter_cell_blocks, header, positions, chunk_rows, display_name, is_repeatable=is_repeatable
        )

    return Table(header.names, read_chunks, is_typed=False, is_repeatable=is_repeatable, first_row=header.first_row)


@dataclass(frozen=True)
class _BlockParser:
    """Parses blocks into text columns. `line_index` is the index of a block's first line in the file."""

    dialect: Dialect
    column_count: int
    display_name: str
    checks_quotes: bool

    @property
    def column_keys(self) -> list[str]:
        return list(map(str, range(self.column_count)))

    def parse(self, block: str, line_index: int) -> pa.Table:
        has_quotes = self.dialect.quoting and '"' in block
        try:
            cells = self._parse_regular_block(block.encode(), has_quotes)
        except pa.ArrowInvalid:
            return self._parse_irregular_block(block, line_index)
        if has_quotes and self._may_have_stray_quotes(cells):
            self.check_records(list(self.dialect.iter_records(block)), line_index)
        return cells

    def check_records(self, records: Sequence[Record], line_index: int) -> None:
        """Raise `InputError` if a quote is never closed, or encloses lines that are records themselves."""
        if records and records[-1].is_unclosed:
            raise InputError(
                f"{self.display_name} has a quote in line {line_index + records[-1].line_index + 1} that is never "
                f"closed; close it, or {_QUOTING_ADVICE}."
            )
        multiline_records = [record for record in records if count_lines("".join(record.cells))]
        suspects = [record for record in multiline_records if self.checks_quotes and self._spans_records(record.cells)]
        for record in suspects:
            line_count = 1 + count_lines("".join(record.cells))
            # A few lines can resemble records by chance, in a file whose other cells also contain line breaks.
            if line_count > _MAX_AMBIGUOUS_LINES or (len(suspects) == len(multiline_records) and self.column_count > 1):
                first_line = line_index + record.line_index + 1
                raise InputError(
                    f"{self.display_name} has a quote in line {first_line} that is closed in line "
                    f"{first_line + line_count - 1}, but each of these lines resembles a record; {_QUOTING_ADVICE}, "
                    "or quoting=True if they enclose one cell."
                )

    def _parse_regular_block(self, data: bytes, has_quotes: bool) -> pa.Table:
        block_size = max(1 << 21, 2048 * self.column_count, 4 * data.find(b"\n"))
        column_types = dict.fromkeys(self.column_keys, pa.string())
        return arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(column_names=self.column_keys, block_size=block_size),
            arrow_csv.ParseOptions(
                delimiter=self.dialect.separator, quote_char=has_quotes and '"', newlines_in_values=has_quotes
            ),
            arrow_csv.ConvertOptions(
                column_types=column_types, null_values=[""], strings_can_be_null=True, check_utf8=False
            ),
        )

    def _parse_irregular_block(self, block: str, line_index: int) -> pa.Table:
        """Parse, by a slow path, a block with comments, whitespace-only lines, trailing separators or a huge cell."""
        records, rows, column_count = list(self.dialect.iter_records(block)), [], self.column_count
        if self.dialect.quoting and '"' in block:
            self.check_records(records, line_index)
        for record in records:
            row = record.cells
            if len(row) != column_count:
                if is_comment(row) or (len(row) == 1 and not row[0].strip()):
                    continue
                if "".join(row[column_count:] if len(row) > column_count else row).strip():
                    text, separator = self.dialect.separator.join(row), self.dialect.separator
                    advice = (
                        _QUOTING_ADVICE if count_lines(text) else f"pass sep= if {separator!r} is not the separator"
                    )
                    raise InputError(
                        f"{self.display_name} has {column_count} columns, but in line "
                        f"{line_index + record.line_index + 1} the row {text[:70]!r} has {len(row)}; "
                        f"correct or remove that row, or {advice}."
                    )
                row = [*row, *[""] * column_count]
            rows.append(row)
        columns = [
            from_strings([row[position] or None for row in rows]).cast(pa.string()) for position in range(column_count)
        ]
        return pa.table(columns, self.column_keys)

    def _may_have_stray_quotes(self, cells: pa.Table) -> bool:
        """Return whether `check_records` could fail, without its cost."""
        if len(cells) and (cells.column(-1)[-1].as_py() or "").endswith(("\n", "\r")):
            return True
        for batch in cells.to_batches() if self.checks_quotes else ():
            for column in batch.columns:
                if get_text_buffers(column)[1].min(initial=255) > ord("\r"):
                    continue
                counts = {
                    text: get_values(pc.count_substring(fill_empty_text(column), text))
                    for text in ("\n", "\r", self.dialect.separator)
                }
                line_counts = np.maximum(counts["\n"], counts["\r"])
                is_candidate = (line_counts > 0) & (counts[self.dialect.separator] >= self.column_count - 1)
                columns = [
                    fill_empty_text(column).to_pylist() for column in batch.filter(from_numpy(is_candidate)).columns
                ]
                if any(map(self._spans_records, zip(*columns, strict=True))):
                    return True
        return False

    def _spans_records(self, cells: Sequence[str]) -> bool:
        """Return whether a record with line breaks would be several similar records if its quotes were ignored."""
        separator = self.dialect.separator
        # A separator in a single-line cell does not split it.
        text = separator.join(cell if "\n" in cell or "\r" in cell else cell.replace(separator, "") for cell in cells)
        rows = [line.split(separator) for line in LINE_ENDING.split(text) if line.strip()]
        if len(rows) < 2 or not len(rows[0]) == len(rows[-1]) == self.column_count:
            return False
        if sum(len(row) == self.column_count for row in rows) < 0.75 * len(rows):
            return False
        return len(rows) > 2 * _MAX_AMBIGUOUS_LINES or all(
            (NUMBER_OR_TIME.fullmatch(first.strip()) is None) == (NUMBER_OR_TIME.fullmatch(last.strip()) is None)
            for first, last in zip(rows[0], rows[-1], strict=True)
            if not {first.strip(), last.strip()} & {*BLANK_MARKERS, *MISSING_MARKERS}
        )


def _is_padded(records: Sequence[Record]) -> bool:
    """Return whether a space follows every separator, and starts no line. Two columns are too few to tell."""
    rows = [record.cells for record in records if len(record.cells) > 2]
    return bool(rows) and all(row[0][:1] != " " and all(cell[:1] == " " for cell in row[1:] if cell) for row in rows)


def _score_dialect(block: str, dialect: Dialect) -> tuple[float, ...]:
    """Return a sort key for a separator: how consistently it splits the first rows, then its precedence."""
    separator = dialect.separator
    if separator not in block:
        return (0,)
    records = itertools.islice(dialect.iter_records(dialect.normalize_spaces(block)), _SEPARATOR_PREVIEW_ROWS)
    rows = [row for _, _, row, _ in records if "".join(row).strip() and not row[0].startswith("#")]
    width = find_modal_width(rows) if rows else 1
    if width == 1:
        return (0.1 if separator == "," else 0,)
    consistency = sum(len(row) == width for row in rows) / len(rows)
    if separator == " ":  # A single column of text or timestamps also contains spaces.
        consistency *= len(rows[0]) > 1 or width > 2
        is_consistent = consistency >= min(0.9, (len(rows) - 1) / len(rows))
        return (0.5 if is_consistent and any(cell[-1:].isdigit() for cell in rows[-1]) else 0,)
    return (consistency, -_SEPARATORS.index(separator) if separator != "|" else -1.5)
