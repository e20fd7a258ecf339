"""Writer for CSV and TSV, with the text that pandas would write.

Columns of the same type are formatted together, so that the cost does not depend on the number of columns.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat._utils.arrays import split_range
from bpformat.errors import emit_notice
from bpformat.tables.arrays import (
    ArrowArray,
    decode_array,
    decode_dictionary,
    fill_empty_text,
    from_numpy,
    from_strings,
    get_null_mask,
    get_text_buffers,
    get_true_mask,
    get_values,
    is_number,
    is_text,
    to_arrow,
)

if TYPE_CHECKING:
    import pandas as pd

type Frame = pd.DataFrame | pa.Table

_CELLS_PER_CHUNK = 1 << 19
_MIN_CHUNK_ROWS = 256
# A sign followed only by digits and punctuation is a number or a telephone number, and calls no function.
_FORMULA_START = r"^\s*[-+=@]"
_SIGNED_NUMBER = r"^\s*[-+][-\d\s.,()/%$€£¥]*(?:\d[eE][-+]?\d+)?$"
# Between these magnitudes, neither Arrow nor NumPy writes an exponent.
_MIN_POSITIONAL_FLOAT = 1e-4
_MAX_POSITIONAL_FLOATS = {2: 0, 4: 1e6, 8: 1e10}  # By item size.


class _ColumnGroup(NamedTuple):
    positions: list[int]
    cells: ArrowArray
    """The text of the columns at `positions`, one column after another."""
    is_text: bool
    """Whether a cell may need quotes or be a formula."""


def write_delimited(frames: Iterable[Frame], file: BinaryIO, separator: str, *, escape_formulas: bool) -> None:
    formatter = _LineFormatter(separator, escape_formulas)
    for index, frame in enumerate(frames):
        row_count, column_count = frame.shape
        if index == 0:
            names = frame.column_names if isinstance(frame, pa.Table) else frame.columns
            header = _ColumnGroup(list(range(column_count)), from_strings(list(map(str, names))), is_text=True)
            file.write(formatter.format_lines([header], 1))
        source_columns: Iterable[pd.Series | pa.ChunkedArray] = (
            frame.columns if isinstance(frame, pa.Table) else (series for _, series in frame.items())
        )
        columns_by_kind: dict[tuple[pa.DataType, bool], dict[int, ArrowArray]] = defaultdict(dict)
        for position, source_column in enumerate(source_columns):
            column, is_source_text = _convert_column(source_column)
            columns_by_kind[column.type, is_source_text][position] = column
        for row_range in split_range(row_count, max(_MIN_CHUNK_ROWS, _CELLS_PER_CHUNK // max(column_count, 1))):
            groups = [
                _ColumnGroup(list(columns), _format_columns(columns.values(), row_range), is_source_text)
                for (_, is_source_text), columns in columns_by_kind.items()
            ]
            file.write(formatter.format_lines(groups, row_range.stop - row_range.start))
    file.flush()


class _LineFormatter:
    def __init__(self, separator: str, escape_formulas: bool) -> None:
        self._separator, self._escapes_formulas, self._has_notified = separator, escape_formulas, False

    def format_lines(self, groups: list[_ColumnGroup], row_count: int) -> memoryview:
        positions = [position for group in groups for position in group.positions]
        cells = pa.concat_arrays([self._escape_text(group.cells) if group.is_text else group.cells for group in groups])
        cells = fill_empty_text(cells)
        if len(positions) == 1:  # An empty line would not be a record.
            cells = _enclose_cells(cells, np.diff(get_text_buffers(cells)[0]) == 0, '"', '"')
        cell_indices = np.argsort(positions) * row_count + np.arange(row_count)[:, None]
        row_offsets = cast("pa.Int64Array", from_numpy(np.arange(row_count + 1) * len(positions)))
        rows = pa.LargeListArray.from_arrays(row_offsets, cells.take(from_numpy(cell_indices.ravel())))
        lines = pc.binary_join(rows, _to_scalar(self._separator))
        return get_text_buffers(_concatenate_text(lines, _to_scalar("\n")))[1].data

    def _escape_text(self, cells: ArrowArray) -> ArrowArray:
        if self._escapes_formulas:
            cells = self._escape_formulas(cells)
        needs_quotes = _match_cells(cells, f'[{self._separator}"\r\n]')
        if not needs_quotes.any():
            return cells
        return _enclose_cells(pc.replace_substring(cells, '"', '""'), needs_quotes, '"', '"')

    def _escape_formulas(self, cells: ArrowArray) -> ArrowArray:
        """Prefix an apostrophe to the cells that a spreadsheet would evaluate."""
        is_formula = _match_cells(cells, _FORMULA_START)
        if not is_formula.any() or not (is_formula := is_formula & ~_match_cells(cells, _SIGNED_NUMBER)).any():
            return cells
        if not self._has_notified:
            self._has_notified = True
            emit_notice(
                f"Text such as {cells[int(is_formula.argmax())].as_py()[:40]!r} is prefixed with an apostrophe, so "
                "that a spreadsheet does not evaluate it; pass --no-escape-formulas to write it unchanged."
            )
        return _enclose_cells(cells, is_formula, "'", "")


def _convert_column(column: "pd.Series | pa.ChunkedArray") -> tuple[ArrowArray, bool]:
    """Return numbers, booleans or text, and whether the column's source type is text."""
    if isinstance(column, pa.ChunkedArray):
        array = decode_dictionary(to_arrow(column))
        if is_text(array.type) or is_number(array.type) or pa.types.is_boolean(array.type):
            return array, is_text(array.type)
        return _convert_column(array.to_pandas())
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return to_arrow(column.to_numpy()), False
    if column.dtype.name == "category":  # With a missing value, `astype` would convert integer categories to floats.
        values = cast("pd.Categorical", column.array)
        indices = from_numpy(values.codes, values.codes < 0)
        return pa.DictionaryArray.from_arrays(indices, to_arrow(values.categories.astype("str")), safe=False), True
    return to_arrow(column.astype("str")), column.dtype.kind in "OU"


def _format_columns(columns: Iterable[ArrowArray], row_range: slice) -> ArrowArray:
    """Format some rows of columns that have the same type, one column after another."""
    values = pa.concat_arrays([decode_dictionary(column[row_range]) for column in columns])
    return values.cast(pa.large_string()) if is_text(values.type) else _format_numbers(values)


def _format_numbers(array: ArrowArray) -> ArrowArray:
    """Format numbers or booleans as `str` does, with null for NaN."""
    if pa.types.is_boolean(array.type):
        return from_strings(["False", "True"]).take(array.cast(pa.int8()))
    if pa.types.is_integer(array.type):
        return array.cast(pa.large_string())
    array = decode_array(array)
    values, is_present = get_values(array), ~get_null_mask(array)
    with np.errstate(invalid="ignore"):
        magnitudes, is_integer = abs(values), values == np.floor(values)
        is_in_range = (magnitudes > _MIN_POSITIONAL_FLOAT) & (magnitudes < _MAX_POSITIONAL_FLOATS[values.itemsize])
    cells = _enclose_cells(array.cast(pa.large_string()), is_integer, "", ".0")
    if not (is_other := is_present & ~is_in_range & (values != 0)).any():
        return cells
    return pc.replace_with_mask(cells, from_numpy(is_other), from_strings(values[is_other].astype(str).tolist()))


def _enclose_cells(cells: ArrowArray, mask: np.ndarray, prefix: str, suffix: str) -> ArrowArray:
    """Add `prefix` and `suffix` to the cells in `mask`."""
    if not mask.any():
        return cells
    selection = from_numpy(mask)
    enclosed = _concatenate_text(_to_scalar(prefix), cells.filter(selection), _to_scalar(suffix))
    return pc.replace_with_mask(cells, selection, enclosed)


def _match_cells(cells: ArrowArray, pattern: str) -> np.ndarray:
    return get_true_mask(pc.match_substring_regex(cells, pattern))


def _concatenate_text(*operands: Any) -> ArrowArray:
    return pc.binary_join_element_wise(*operands, _to_scalar(""))


def _to_scalar(text: str) -> Any:
    return from_strings([text])[0]
