"""Inference of the header, the first data row and the decimal separator from the first rows of text cells."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from bpformat.errors import InputError, emit_notice
from bpformat.tables.parsing.options import BLANK_MARKERS, MISSING_MARKERS, UNNAMED_PREFIX, ParseOptions, ReadOptions
from bpformat.typing import ColumnName

type _Rows = Sequence[Sequence[str]]

_PREVIEW_ROW_COUNT = 300
_MAX_PROPERTY_ROWS = 6
_MAX_SYMBOL_LENGTH = 3
_SPECIAL_NUMBER = re.compile(r"^\W*(\d|inf(inity)?$)", re.IGNORECASE)  # Such as -inf and "5 €".
_NUMBER = re.compile(r"[-+]?[.,]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_MAX_BODY_ROWS = 200
NUMBER_OR_TIME = re.compile(r"[-+(]?[$€£¥]?[.,]?\d[\d.,:/ T+-]*([eE][-+]?\d+|[%)Z])?")
_UNAMBIGUOUS_DECIMAL = re.compile(
    r"[-+]?(?:\d+([.,])(?:\d\d?|\d{4,})|(?:0|\d{4,})([.,])\d+|\d{1,3}(?:\.\d{3})+(,)\d+|\d{1,3}(?:,\d{3})+(\.)\d+)"
)


@dataclass(frozen=True)
class TableHeader:
    """The result of `infer_header`."""

    data_start: int
    """The rows with at least this index are data."""
    names: list[ColumnName]
    first_row: Sequence[str]
    """The first row, if the table was inferred to have no header row."""
    parse_options: ParseOptions


def count_preview_rows(options: ReadOptions) -> int:
    """Return the number of rows that a reader passes to `infer_header`."""
    return _PREVIEW_ROW_COUNT + (options.header or 0)


def infer_header(preview_rows: Mapping[int, Sequence[str]], display_name: str, options: ReadOptions) -> TableHeader:
    """Locate the table in the first rows, keyed by line index, which may begin with titles or comments."""
    rows = {index: [cell.strip() for cell in row] for index, row in preview_rows.items() if any(map(str.strip, row))}
    if not rows:
        raise InputError(f"{display_name} is empty; it needs at least one row.")
    has_header: bool | None = True
    if options.header is None or isinstance(options.header, bool):
        has_header, title_indices = options.header, _find_titles(rows, options)
    else:
        title_indices = []
        rows = {index: row for index, row in rows.items() if index >= options.header}
        if not rows:
            raise InputError(f"{display_name} has no header at or after row {options.header}, counting from 0.")
    width = find_modal_width(list(rows.values()))
    first_index = min(rows.keys() - title_indices)
    first_row, *body = (row for index, row in rows.items() if index >= first_index)
    parse_options = replace(options.parse_options, inferred_decimal=infer_decimal_separator(body))
    if has_header is None:
        has_header = first_row == list(map(str, options.names)) or _is_header(first_row, body, options)
    if not has_header:  # Without a header below it, a row with few filled cells is data rather than a title.
        first_index = min(first_index, *(index for index, row in rows.items() if len(row) == width))
    titles = {index: preview_rows[index] for index in title_indices if index < first_index}
    if (data_index := _find_data_among_titles(titles, first_row if has_header else None)) is not None:
        raise InputError(
            f"{display_name} has a table of {width} columns from line {first_index + 1}, but line {data_index + 1} "
            f"above it has {sum(map(bool, rows[data_index]))} cells and may be data; give all rows the same columns, "
            + (f"or pass header={first_index} to skip the lines above." if has_header else "or remove that line.")
        )
    if not has_header:
        return TableHeader(first_index, list(range(width)), first_row if options.header is None else (), parse_options)
    if len(first_row) == width - 1 and any(row[-1] for row in body if len(row) == width):
        first_row = ["", *first_row]  # R writes no header cell for its row names.
    if not any(first_row[width:]):
        first_row = [*first_row, *[""] * width][:width]
    names: list[ColumnName] = [
        re.sub(r"\r\n?|\n", " ", name) or f"{UNNAMED_PREFIX}{position}" for position, name in enumerate(first_row)
    ]
    if body and _is_units_row(body[0], body[1:], options):
        first_index = min(index for index in rows if index > first_index)
        units = ", ".join(filter(None, body[0]))[:60]
        emit_notice(f"{display_name} has a row of units in line {first_index + 1}, which is skipped: {units!r}.")
    return TableHeader(first_index + 1, names, (), parse_options)


def find_modal_width(rows: _Rows) -> int:
    return _find_mode(map(len, rows))


def is_comment(row: Sequence[str]) -> bool:
    """Return whether a row that has fewer or more cells than the table is a comment, unlike `#12,5`."""
    return re.match(r"#(\s|#|$)" if any(row[1:]) else "#", row[0]) is not None


def _find_titles(rows: Mapping[int, Sequence[str]], options: ReadOptions) -> list[int]:
    """Return the indices of the leading rows that do not have the shape of the table."""
    cells = list(rows.values())
    width, modal_filled_count = find_modal_width(cells), _find_mode(sum(map(bool, row)) for row in cells)
    count = 0
    for row, next_row in itertools.pairwise(cells):
        is_above_header = len(row) < width and (
            len(next_row) < width or (next_row[-1] and _is_header(next_row, cells[count + 2 :], options))
        )
        if not (is_above_header or _is_title(row, width, modal_filled_count)):
            break
        count += 1
    return list(rows)[:count]


def _find_data_among_titles(titles: Mapping[int, Sequence[str]], header_row: Sequence[str] | None) -> int | None:
    """Return the index of the first title if the titles may include records, rather than prose or a few properties."""
    filled_rows = {index: [cell for cell in row if cell.strip()] for index, row in titles.items()}
    rows = {
        index: [cell.strip() for cell in row]
        for index, row in filled_rows.items()
        if not row[0].startswith("#")
        and (_NUMBER.fullmatch(row[0]) or not all(cell.startswith(" ") for cell in row[1:]))
    }
    number_counts = [sum(_NUMBER.fullmatch(cell) is not None for cell in row) for row in rows.values()]
    may_be_data = (
        sum(map(bool, number_counts)) > 1
        or max(number_counts, default=0) > 1
        or sum(len(row) > 2 for row in rows.values()) > 1
        or len(rows) > _MAX_PROPERTY_ROWS
        or any(len(row) > 1 if header_row is None else {*row} <= {*header_row} for row in rows.values())
    )
    return min(rows) if may_be_data else None


def _find_mode(values: Iterable[int]) -> int:
    """Return the most frequent value, or the largest of several."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def infer_decimal_separator(body: _Rows) -> str | None:
    """Return the decimal separator if all unambiguous numbers agree on it."""
    matches = (_UNAMBIGUOUS_DECIMAL.fullmatch(cell) for row in body[:_MAX_BODY_ROWS] for cell in row)
    separators = {separator for match in matches if match for separator in match.groups() if separator}
    return separators.pop() if len(separators) == 1 else None


def _is_title(row: Sequence[str], width: int, modal_filled_count: int) -> bool:
    """Return whether a row above the table is a comment, or has few cells that are not all numbers or times."""
    if (row[0].startswith("#") and len(row) != width) or len(row) == 1 < width:
        return True
    filled_cells = [cell for cell in row if cell]
    filled_count = len(filled_cells)
    is_sparse = filled_count == 1 < modal_filled_count or (filled_count <= 2 and 2 * filled_count < modal_filled_count)
    return (is_sparse or len(row) < width - 1) and not all(map(NUMBER_OR_TIME.fullmatch, filled_cells))


def _is_units_row(row: Sequence[str], body: _Rows, options: ReadOptions) -> bool:
    """Return whether every cell is blank, or is bracketed or other text above a column of numbers or times."""
    missing_markers = {*BLANK_MARKERS, *MISSING_MARKERS, *options.parse_options.na}
    units = {position: cell for position, cell in enumerate(row) if cell not in missing_markers}
    if any(map(NUMBER_OR_TIME.fullmatch, units.values())):
        return False
    evidence = 0
    for position, cell in units.items():
        column = {cells[position] for cells in body[:_MAX_BODY_ROWS] if position < len(cells)} - missing_markers
        is_bracketed = cell[0] + cell[-1] in ("()", "[]")
        if len(column) > 2 and all(map(NUMBER_OR_TIME.fullmatch, column)) and not _SPECIAL_NUMBER.search(cell):
            evidence += 2 if is_bracketed or len(cell) <= _MAX_SYMBOL_LENGTH else 1
        elif not is_bracketed:
            return False
    return evidence > 1


def _is_header(first_row: Sequence[str], body: _Rows, options: ReadOptions) -> bool:
    missing_markers, has_names = {*BLANK_MARKERS, *MISSING_MARKERS, *options.parse_options.na}, bool(options.names)
    body = [row for row in body[:_MAX_BODY_ROWS] if row != first_row]
    value_count = recurring_count = 0
    for position, cell in enumerate(first_row):
        column = [row[position] for row in body if position < len(row) and row[position] not in missing_markers]
        if cell in missing_markers:
            value_count += cell == "?"
        elif NUMBER_OR_TIME.fullmatch(cell):
            value_count += 1
        elif column and sum(NUMBER_OR_TIME.fullmatch(value) is not None for value in column) >= 0.9 * len(column):
            return True  # Text above a column of numbers or times is a name.
        else:
            recurring_count += cell in column
    # Consecutive integers are names if they are years, or the default column labels of pandas.
    integers = [int(cell) for cell in first_row if cell.isascii() and cell.isdigit() and len(cell) < 8]
    if len(integers) == value_count >= 3 and integers == list(range(integers[0], integers[0] + value_count)):
        is_year_range = 1900 <= integers[0] <= 2100
        has_fractions = any("." in cell for row in body[:1] for cell in row)
        is_pandas_range = integers[0] == 0 and (value_count > 5 or has_fractions)
        return not has_names and (is_year_range or is_pandas_range)
    return not (value_count or has_names or 2 * recurring_count > len(first_row))
