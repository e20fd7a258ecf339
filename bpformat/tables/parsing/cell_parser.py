"""Format inference for a text column: every format starts as a candidate, and the cells eliminate candidates."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.errors import InputError, emit_notice
from bpformat.tables.arrays import (
    ArrowArray,
    decode_array,
    from_numpy,
    from_strings,
    get_null_mask,
    get_text_buffers,
    get_values,
    is_number,
    to_large_string,
)
from bpformat.tables.parsing.options import BLANK_MARKERS, BOOLEAN_LITERALS, MISSING_MARKERS, TEXT_FORMAT, ParseOptions
from bpformat.tables.parsing.precision import are_short_numerals, find_rounded_cell
from bpformat.tables.parsing.text_formats import (
    FULLWIDTH_PATTERN,
    ID_PARSERS,
    NUMBER_PARSERS,
    FormatParser,
    has_match,
    parse_number_literals,
    select_parsers,
    shows_decimal_point,
    try_parse,
)
from bpformat.typing import ColumnName

_AMBIGUOUS_FORMAT_PAIRS = ((".", ","), ("%d/%m/%Y", "%m/%d/%Y"), ("%d/%m/%y", "%m/%d/%y"))
"""The pairs of formats that can parse the same cell to different values."""
_MAX_UNPROBED_CELLS = 256  # For more cells, a format is tried on a prefix first.
_NULL_TEXT: Any = from_strings([None])[0]

# These patterns match cells that would not round-trip through a number.
_DIGIT_CODE_PATTERN = r"^\+\d+$|^-?0\d|^\d+[eE]\d+$"  # Such as +44, 007 and 1E5.
_FORMATTED_NUMBER_PATTERN = rf"{_DIGIT_CODE_PATTERN}|^[+(]|\d-$|[$€£¥%]|\d[ \x{{a0}}\x{{202f}}'\x{{2019}}]\d"
_EXCESS_PRECISION_PATTERN = r"^-?\d{16,}$|^-?[0.]*[1-9](\.?\d){16,}\.?[1-9]0*$"
_TRAILING_ZERO_PATTERN = r"[.,]\d*[1-9]0+$"
UTC_OFFSET_PATTERN = r"[T ]\d\d[\d:.]*[-+]0*:?0*[1-9]"
"""Matches a time whose offset is not zero, which a timestamp in UTC does not retain."""


@dataclass
class _Candidate:
    """A format that has parsed every cell so far, and the narrowest type of the results."""

    parser: FormatParser
    type: pa.DataType | None = None
    has_negative_values: bool = False
    has_formatted_cells: bool = False
    """Whether a cell, such as 007, says more than its value."""
    rounded_cell: str | None = None
    """A cell that would lose digits in a column of floats."""

    @property
    def is_rounded(self) -> bool:
        return self.rounded_cell is not None and self.type == pa.float64()

    @property
    def is_exact(self) -> bool:
        return not (self.has_formatted_cells or self.is_rounded)

    def promote_type(self, values: ArrowArray) -> None:
        """Widen `type` so that it also represents `values`."""
        if self.type is None or self.type == values.type:
            self.type = values.type
        elif pa.types.is_integer(self.type) and pa.types.is_integer(values.type):
            self.type = pa.uint64()
        else:
            self.type = pa.float64() if is_number(self.type) else pa.timestamp("us")
        if pa.types.is_signed_integer(values.type):
            self.has_negative_values |= pc.min(values).as_py() < 0
        if self.has_negative_values and self.type == pa.uint64():
            self.type = pa.float64()


class CellParser:
    """Parses one column chunk by chunk, and tracks the formats that match all of its cells.

    Parameters
    ----------
    name : str or int
        The column's name, for messages.
    parse_options : ParseOptions, optional
        The options of the file that the cells come from.
    is_exact : bool, default False
        Keep the column as text if a cell, such as 007, would not round-trip through a number.
    is_lossless : bool, default False
        Record such cells for `is_exact_format` and `require_no_rounding`, without affecting the type.
    is_id : bool, default False
        Allow only integers, ISO times and text, because 1.1 and 1.10 are distinct ids.
    is_class_label : bool, default False
        With `is_exact`, also keep the column as text if a fraction has trailing zeros, such as 1.10.
    training_format : str, optional
        The column's format in the training file, which resolves an ambiguity.
    """

    def __init__(
        self,
        name: ColumnName,
        parse_options: ParseOptions | None = None,
        *,
        is_exact: bool = False,
        is_lossless: bool = False,
        is_id: bool = False,
        is_class_label: bool = False,
        training_format: str = "",
    ) -> None:
        self.name, self.parse_options = name, parse_options or ParseOptions()
        self.is_empty = True
        self._is_exact, self._training_format = is_exact, training_format
        self._is_lossless, self._is_id, self._is_class_label = is_lossless, is_id, is_class_label
        self._lossy_pattern = "|".join(
            [_FORMATTED_NUMBER_PATTERN, FULLWIDTH_PATTERN, *[_TRAILING_ZERO_PATTERN] * is_class_label]
        )
        parsers = ID_PARSERS if is_id else select_parsers(self.parse_options)
        self._candidates = {format: _Candidate(parser) for format, parser in parsers.items()}
        self._ambiguous_cells: dict[str, str] = {}

    def try_parse_literals(self, cells: ArrowArray) -> ArrowArray | None:
        """Parse a chunk of number literals by a fast path that replaces `observe`, or return None for other chunks."""
        has_decimal_comma = "," in (self.parse_options.inferred_decimal, self._training_format)
        if "." not in self._candidates or has_decimal_comma or self._is_id or self._is_class_label:
            return None
        must_round_trip = self._is_exact or self._is_lossless
        if must_round_trip and not self._are_exact_literals(cells.drop_null()):
            return None
        values = None if self.parse_options.na else parse_number_literals(cells)
        if values is None and (must_round_trip or (values := parse_number_literals(self._clean_values(cells))) is None):
            return None
        if values.null_count < len(values):
            self.is_empty = False
            decimals = ".," if pa.types.is_integer(values.type) else "."
            self._candidates = {
                format: candidate for format, candidate in self._candidates.items() if format in decimals
            }
            for candidate in self._candidates.values():
                candidate.promote_type(values)
        return values

    def observe(self, cells: ArrowArray) -> None:
        """Eliminate the formats that do not match `cells`."""
        if not self._candidates:
            return
        cells = self._clean_values(cells.dictionary_encode().dictionary).drop_null()
        if len(cells) == 0:
            return
        self.is_empty = False
        # A cell without a digit, or a number, is not a time in any built-in format.
        parsed, excludes_times = {}, not any(map(str.isdigit, cells[0].as_py()))
        for format, candidate in list(self._candidates.items()):
            is_excluded = excludes_times and format not in (*NUMBER_PARSERS, "bool", self.parse_options.date_format)
            if is_excluded or (values := self._try_format(format, cells)) is None:
                del self._candidates[format]
                continue
            excludes_times |= format in NUMBER_PARSERS
            candidate.promote_type(values)
            if self._is_exact or self._is_lossless:
                self._record_inexact_cells(candidate, cells, values)
            if self._is_exact and not candidate.is_exact:
                del self._candidates[format]
            else:
                parsed[format] = values
        for first, second in _AMBIGUOUS_FORMAT_PAIRS:
            if first in parsed and second in parsed:
                mismatches = np.flatnonzero(get_values(parsed[first]) != get_values(parsed[second]))
                if len(mismatches):
                    self._ambiguous_cells[first] = self._ambiguous_cells[second] = cells[mismatches[0]].as_py()

    def infer_format(self) -> tuple[str, pa.DataType]:
        """Return the format name and the type of the cells observed so far."""
        if self.is_empty or not self._candidates:
            return TEXT_FORMAT, pa.large_string()
        format, *alternatives = self._candidates
        if alternatives and format in self._ambiguous_cells and alternatives[0] in self._ambiguous_cells:
            format = self._resolve_ambiguity(format, alternatives[0], self._ambiguous_cells[format])
        type = self._candidates[format].type
        assert type is not None
        return format, type

    def is_exact_format(self, format: str) -> bool:
        """Return whether the values in `format` retain all that the observed cells say."""
        return format == TEXT_FORMAT or self._candidates[format].is_exact

    def require_no_rounding(self) -> None:
        """Raise `InputError` if an observed number has more digits than its type represents."""
        if self._candidates and all(candidate.is_rounded for candidate in self._candidates.values()):
            cell = next(iter(self._candidates.values())).rounded_cell
            raise InputError(
                f"Column {self.name!r} contains {cell!s:.60}, which cannot be stored exactly as float64; round it."
            )

    def parse(self, cells: ArrowArray, format: str) -> ArrowArray:
        """Parse observed cells in a format that they match. `TEXT_FORMAT` matches any, and gives a dictionary array."""
        encoded = cells.dictionary_encode()
        if format == TEXT_FORMAT:
            return pa.DictionaryArray.from_arrays(encoded.indices, self._clean_text(encoded.dictionary), safe=False)
        values = self._clean_values(encoded.dictionary)
        if values.null_count == len(values):
            return pa.nulls(len(cells))
        return self._candidates[format].parser(values).take(encoded.indices)

    def parse_as(self, cells: ArrowArray, type: pa.DataType) -> ArrowArray:
        """Parse the next chunk of a column that must be numeric, boolean or temporal, according to `type`."""
        cells = to_large_string(decode_array(cells)) if cells.type != pa.string() else cells
        if pa.types.is_boolean(type):
            return self._parse_boolean_literals(cells)
        expects_numbers = is_number(type)
        self._candidates = {
            format: candidate
            for format, candidate in self._candidates.items()
            if format != "bool" and (format in NUMBER_PARSERS) == expects_numbers
        }
        if expects_numbers and (values := self.try_parse_literals(cells)) is not None:
            return values
        parsers = [candidate.parser for candidate in self._candidates.values()]
        self.observe(cells)
        if not self._candidates:
            cell = _find_first_invalid_cell(self._clean_values(cells).drop_null(), parsers)
            raise self._create_parse_error(cell, "a number" if expects_numbers else "a date or time")
        if self.is_empty:
            return pa.nulls(len(cells))
        format, _ = self.infer_format()
        if format in self._ambiguous_cells:  # The caller uses these values now, so later chunks must have this format.
            self._candidates = {format: self._candidates[format]}
        return self.parse(cells, format)

    def _are_exact_literals(self, cells: ArrowArray) -> bool:
        """Return whether cells that parse as literals round-trip, and cannot prove to have a decimal comma later."""
        is_unambiguous = (
            "," not in self._candidates or ord(".") not in get_text_buffers(cells)[1] or shows_decimal_point(cells)
        )
        return is_unambiguous and are_short_numerals(cells)

    def _try_format(self, format: str, cells: ArrowArray) -> ArrowArray | None:
        parser = self._candidates[format].parser
        is_rejected = len(cells) > _MAX_UNPROBED_CELLS and try_parse(parser, cells[:4]) is None
        return None if is_rejected else try_parse(parser, cells)

    def _parse_boolean_literals(self, cells: ArrowArray) -> ArrowArray:
        literals = pc.utf8_lower(self._clean_values(cells))
        indices = pc.index_in(literals, _to_value_set(tuple(BOOLEAN_LITERALS)))
        if indices.null_count > literals.null_count:
            invalid_cells = cells.filter(from_numpy(get_null_mask(indices) & ~get_null_mask(literals)))
            raise self._create_parse_error(invalid_cells[0].as_py(), "true or false")
        return from_numpy(np.array(list(BOOLEAN_LITERALS.values()))).take(indices)

    def _clean_text(self, cells: ArrowArray) -> ArrowArray:
        """Strip whitespace, and replace the missing-value markers of a text column with null."""
        return _replace_with_null(_strip_cells(cells), (*BLANK_MARKERS, *self.parse_options.na))

    def _clean_values(self, cells: ArrowArray) -> ArrowArray:
        """Strip whitespace, and replace all missing-value markers with null."""
        return _replace_with_null(_strip_cells(cells), (*BLANK_MARKERS, *self.parse_options.na, *MISSING_MARKERS))

    def _record_inexact_cells(self, candidate: _Candidate, cells: ArrowArray, values: ArrowArray) -> None:
        if is_number(values.type) and not self._is_class_label and are_short_numerals(cells):
            return
        pattern = None
        if pa.types.is_floating(values.type):
            pattern = f"{self._lossy_pattern}|{_EXCESS_PRECISION_PATTERN}"
            candidate.rounded_cell = candidate.rounded_cell or find_rounded_cell(cells, values)
        elif pa.types.is_integer(values.type):
            pattern, extreme = self._lossy_pattern, max(pc.min_max(values).as_py().values(), key=abs)
            if abs(extreme) > 2**53:  # Another chunk may promote the column to floats.
                candidate.rounded_cell = candidate.rounded_cell or str(extreme)
        elif pa.types.is_timestamp(values.type) and self._is_lossless and not self._is_exact:
            pattern = UTC_OFFSET_PATTERN
        if pattern and not candidate.has_formatted_cells:
            candidate.has_formatted_cells = has_match(cells, pattern)

    def _resolve_ambiguity(self, first: str, second: str, cell: str) -> str:
        """Choose between two formats that parse `cell` differently, or raise `InputError`."""
        if first == ".":
            if self.parse_options.inferred_decimal:
                return self.parse_options.inferred_decimal
            if ("," in cell) == (self._training_format == ","):
                return "," if "," in cell else "."
            advice = "pass decimal=',' or decimal='.' to specify the decimal separator"
        elif self._training_format in (first, second):
            emit_notice(
                f"Ambiguous dates such as {cell!r} in column {self.name!r} are parsed as {self._training_format}, "
                "as in training."
            )
            return self._training_format
        else:
            separator = re.sub(r"^\d+(.).*", r"\1", cell)
            advice = f"pass date_format={first.replace('/', separator)!r} or {second.replace('/', separator)!r}"
        raise InputError(f"{cell!r} in column {self.name!r} is ambiguous; {advice}.")

    def _create_parse_error(self, cell: str, expected: str) -> InputError:
        return InputError(
            f"{cell[:60]!r} in column {self.name!r} is not {expected} in the format of the preceding cells; "
            "correct it, or pass it as na= if it denotes a missing value."
        )


def read_verbatim_text(cells: ArrowArray, parse_options: ParseOptions) -> ArrowArray:
    """Return the text of a lossless column. Only empty cells and those that were passed as `na` are missing."""
    text = to_large_string(decode_array(cells))
    if parse_options.is_padded:
        text = _replace_with_null(pc.replace_substring_regex(text, "(?s)^ (.*)", r"\1"), ("",))
    if parse_options.na:
        is_missing = pc.is_in(_strip_cells(text), _to_value_set(parse_options.na))
        text = cast(ArrowArray, pc.if_else(is_missing, _NULL_TEXT, text))
    return text


def reject_digit_codes(name: ColumnName, cells: ArrowArray) -> None:
    """Raise `InputError` if text that is added to a stored numeric column has a cell such as 007 or +44."""
    cells = _strip_cells(cells)
    if len(codes := cells.filter(pc.match_substring_regex(cells, _DIGIT_CODE_PATTERN))):
        raise InputError(
            f"Column {name!r} is stored as numbers, which would not preserve {codes[0].as_py()!r}; "
            "write it as an unformatted number, or compress the table again with that column as text."
        )


def _strip_cells(cells: ArrowArray) -> ArrowArray:
    return pc.utf8_trim_whitespace(to_large_string(decode_array(cells)))


@lru_cache(16)
def _to_value_set(texts: tuple[str, ...]) -> ArrowArray:
    return from_strings(texts)


def _replace_with_null(cells: ArrowArray, markers: tuple[str, ...]) -> ArrowArray:
    is_marker = pc.is_in(cells, _to_value_set(markers))
    return cast(ArrowArray, pc.if_else(is_marker, _NULL_TEXT, cells)) if is_marker.true_count else cells


def _find_first_invalid_cell(cells: ArrowArray, parsers: list[FormatParser]) -> str:
    """Bisect for the cell that ends the shortest prefix that no parser accepts."""
    valid_length, invalid_length = 0, len(cells)
    while invalid_length - valid_length > 1:
        length = (valid_length + invalid_length) // 2
        if any(try_parse(parser, cells[:length]) is not None for parser in parsers):
            valid_length = length
        else:
            invalid_length = length
    return cells[valid_length].as_py()
