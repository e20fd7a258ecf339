"""Writer for xlsx workbooks. A value that a sheet cannot represent exactly is written as text."""

import datetime
import itertools
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import BinaryIO

import numpy as np
import pandas as pd
from xlsxwriter import Workbook
from xlsxwriter.worksheet import Worksheet

from bpformat.errors import InputError

_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_MIN_INEXACT_INTEGER = 10**15
_MIN_DATE = (1900, 3)
"""The first year and month with unambiguous serial numbers: Excel counts 29 February 1900, and others do not."""


class _ExactFloat(float):
    """A float that keeps its 17th digit, which XlsxWriter's format specification would round."""

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def write_workbook(frames: Iterator[pd.DataFrame], file: BinaryIO) -> None:
    with Workbook(file, {"default_date_format": "yyyy-mm-dd hh:mm:ss", "in_memory": True}) as workbook:
        sheet, row_index = workbook.add_worksheet(), 0
        time_format = workbook.add_format({"num_format": "hh:mm:ss"})
        for frame in frames:
            if max(row_index, 1) + len(frame) > _MAX_SHEET_ROWS or frame.shape[1] > _MAX_SHEET_COLUMNS:
                raise InputError(
                    f"A sheet is limited to {_MAX_SHEET_ROWS} rows and {_MAX_SHEET_COLUMNS} columns; "
                    "write .csv or .parquet."
                )
            header_rows = [] if row_index else [tuple(map(str, frame.columns))]
            cells = frame.astype(object).where(frame.notna(), None)
            for row in itertools.chain(header_rows, cells.itertuples(index=False, name=None)):
                for column_index, value in enumerate(row):
                    cell = value.item() if isinstance(value, np.number | np.bool_) else value
                    if cell is None:
                        continue
                    if _is_representable(cell):
                        cell_format = time_format if isinstance(cell, datetime.time) else None
                        cell = _ExactFloat(cell) if isinstance(cell, float | Decimal) else cell
                        sheet.write(row_index, column_index, cell, cell_format)
                    else:
                        _write_text(sheet, row_index, column_index, str(cell))
                row_index += 1


def _is_representable(cell: object) -> bool:
    """Return whether a sheet has a type other than text that represents `cell` exactly."""
    match cell:
        case int():
            return abs(cell) < _MIN_INEXACT_INTEGER
        case float():
            return math.isfinite(cell)
        case Decimal():
            return Decimal(f"{float(cell):.15g}") == cell and cell.is_finite()
        case datetime.date() if not _MIN_DATE <= (cell.year, cell.month) <= (datetime.MAXYEAR, 12):
            return False
        case datetime.datetime() | datetime.time():
            return not (cell.tzinfo or cell.microsecond % 1000 or getattr(cell, "nanosecond", 0))
    return isinstance(cell, datetime.date)


def _write_text(sheet: Worksheet, row_index: int, column_index: int, text: str) -> None:
    if (length := len(text.encode("utf-16-le")) // 2) > _MAX_CELL_CHARACTERS:
        raise InputError(
            f"A cell in row {row_index + 1} has {length} UTF-16 characters, but a sheet's limit is "
            f"{_MAX_CELL_CHARACTERS}; write .csv or .parquet."
        )
    if text.startswith("<r>") and text.endswith("</r>"):  # `write_string` would copy it into the file as XML.
        sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:])
    else:
        sheet.write_string(row_index, column_index, text)
