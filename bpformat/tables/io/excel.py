"""Reader for spreadsheets, through calamine. Any cell may be text, so all cells are parsed like CSV cells."""

import datetime
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, MergedCellsNotSupported

from bpformat.errors import InputError
from bpformat.tables.chunks import Chunk, compute_chunk_rows
from bpformat.tables.io.excel_formulas import find_uncalculated_formula
from bpformat.tables.io.header import count_preview_rows, infer_decimal_separator, infer_header
from bpformat.tables.io.records import iter_record_chunks
from bpformat.tables.parsing.options import ReadOptions
from bpformat.tables.table import Table


def read_workbook(path: Path, options: ReadOptions) -> Table:
    try:
        with path.open("rb") as stream:
            sheet = _select_sheet(CalamineWorkbook.from_filelike(stream), path.name, options.sheet)
            if reference := find_uncalculated_formula(stream, sheet.name):
                raise InputError(
                    f"{path.name} has a formula in {reference} of sheet {sheet.name!r} that was never calculated; "
                    "open the workbook in a spreadsheet application, recalculate it and save it."
                )
    except CalamineError as error:
        raise InputError(f"{path.name} cannot be read as a workbook: {error}") from None
    rows: dict[int, list[object]] = dict(enumerate(map(list, sheet.to_python()), (sheet.start or (0, 0))[0]))
    merged_ranges = _list_merged_ranges(sheet)
    # Only vertical ranges are filled before the header is known, because a filled title would resemble a header.
    for row_indices, positions in merged_ranges:
        _fill_range(rows, row_indices, positions[:1])
    preview_rows = dict(itertools.islice(rows.items(), count_preview_rows(options)))
    preview_texts = {index: [_format_cell(cell, ".") for cell in row] for index, row in preview_rows.items()}
    header = infer_header(preview_texts, path.name, options)
    column_count = len(header.names)
    for row_indices, positions in merged_ranges:
        _fill_range(rows, row_indices, positions)
    # Text that is merged across every column is a heading or a note.
    note_indices = {
        index
        for row_indices, positions in merged_ranges
        for index in row_indices
        if len(positions) == column_count > 1 and isinstance(rows[index][0], str)
    }
    body = [row for index, row in rows.items() if index >= header.data_start and index not in note_indices]

    # Numeric cells are formatted with the decimal separator of the text cells, so that one format matches both.
    text_rows = [[cell.strip() for cell in row if isinstance(cell, str)] for row in body[: len(preview_rows)]]
    parse_options = replace(header.parse_options, inferred_decimal=infer_decimal_separator(text_rows))
    header = replace(header, parse_options=parse_options)
    decimal = parse_options.decimal or parse_options.inferred_decimal or "."
    columns = [
        pa.array([_format_cell(row[position], decimal) or None for row in body], pa.string())
        for position in range(column_count)
    ]
    cells = pa.table(columns, list(map(str, range(column_count))))

    def read_chunks(positions: Sequence[int]) -> Iterator[Chunk]:
        return iter_record_chunks(lambda: iter([cells]), header, positions, compute_chunk_rows(column_count), path.name)

    return Table(header.names, read_chunks, is_typed=False, first_row=header.first_row)


def _select_sheet(workbook: CalamineWorkbook, display_name: str, sheet: str | int | None) -> CalamineSheet:
    """Return `sheet` or, by default, the only visible sheet that contains a table."""
    names = workbook.sheet_names

    def load_sheet(name: str) -> CalamineSheet:
        try:
            return workbook.get_sheet_by_name(name, load_merged_cells=True)
        except MergedCellsNotSupported:
            return workbook.get_sheet_by_name(name, load_merged_cells=False)

    if sheet is None:
        visible_names = [entry.name for entry in workbook.sheets_metadata if str(entry.visible).endswith(".Visible")]
        non_empty_sheets = {name: cells for name in visible_names if (cells := load_sheet(name)).height}
        table_names = [name for name, cells in non_empty_sheets.items() if cells.height > 1 and cells.width > 1]
        table_names = table_names or list(non_empty_sheets)
        if len(table_names) > 1:
            raise InputError(
                f"{display_name} has tables on the sheets {', '.join(map(repr, table_names))}; select one with sheet=."
            )
        if not table_names:
            raise InputError(f"{display_name} is empty; it needs at least one row.")
        return non_empty_sheets[table_names[0]]
    if sheet not in names and not (str(sheet).isdigit() and int(sheet) < len(names)):
        raise InputError(f"{display_name} has no sheet {sheet!r}; it has {', '.join(map(repr, names))}.")
    return load_sheet(str(sheet) if sheet in names else names[int(sheet)])


def _list_merged_ranges(sheet: CalamineSheet) -> list[tuple[range, range]]:
    """Return the row indices and the column positions of each merged range, clipped to the cells with values."""
    if sheet.start is None or sheet.end is None:
        return []
    try:
        corners = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # calamine does not report them for ods.
        return []
    (first_row, first_column), (last_row, last_column) = sheet.start, sheet.end
    return [
        (range(top, min(bottom, last_row) + 1), range(left - first_column, min(right, last_column) - first_column + 1))
        for (top, left), (bottom, right) in corners
        if first_row <= top <= last_row and first_column <= left <= last_column
    ]


def _fill_range(rows: dict[int, list[object]], row_indices: range, positions: range) -> None:
    for index, position in itertools.product(row_indices, positions):
        rows[index][position] = rows[row_indices[0]][positions[0]]


def _format_cell(cell: object, decimal: str) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e16 else repr(cell).replace(".", decimal)
    return str(cell.total_seconds()).replace(".", decimal) if isinstance(cell, datetime.timedelta) else str(cell)
