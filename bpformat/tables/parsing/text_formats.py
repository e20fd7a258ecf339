"""Parsers for the text formats of numbers, booleans, dates and times."""

import re
from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from bpformat.tables.arrays import ArrowArray, get_text_buffers
from bpformat.tables.parsing.options import ParseOptions

type FormatParser = Callable[[ArrowArray], ArrowArray]
"""Parses stripped cells, or raises `ArrowInvalid` if any cell has another format."""

FULLWIDTH_PATTERN = r"[\x{ff10}-\x{ff19}]"
"""Matches the digits of East Asian input methods."""

_PROBE_CELLS = 16
_DECIMAL_POINT = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")
_DATE_FORMATS = (
    *(f"{order}/{year}" for order in ("%d/%m", "%m/%d", "%d/%b", "%b/%d") for year in ("%Y", "%y")),
    "%Y/%m/%d",
)


def _parse_numbers(decimal: str, cells: ArrowArray) -> ArrowArray:
    """Parse numbers with the separator `decimal`, and optional digit grouping, currency symbol or percent sign."""
    text = get_text_buffers(cells)[1].tobytes()
    may_be_literals = decimal == "." or not text.translate(None, b"-0123456789")
    has_plus_sign = b"+" in text and has_match(cells, r"^\+")
    if may_be_literals and not has_plus_sign and (values := parse_number_literals(cells)) is not None:
        return values
    if decimal == "," and shows_decimal_point(cells):
        raise pa.ArrowInvalid("a cell has a decimal point")
    group = rf"[{',' if decimal == '.' else '.'} \x{{a0}}\x{{202f}}'\x{{2019}}]"
    integer = rf"([1-9]\d{{0,2}}(({group}\d{{3}})+|({group}\d\d)+{group}\d{{3}})|\d+)"
    mantissa = rf"({integer}([{decimal}]\d*)?|[{decimal}]\d+)"
    if has_match(cells, FULLWIDTH_PATTERN):
        cells = pc.utf8_normalize(cells, "NFKC")
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    cells = pc.replace_substring_regex(cells, r"^\((.*[.,].*)\)$|^(.*\d)-$", r"-\1\2")  # (3.50) and 3.50- are negative.
    cells = pc.replace_substring_regex(cells, r"^\+|[ \x{a0}]?[$€£¥][ \x{a0}]?", "")
    _require_all_match(cells, rf"^-?({mantissa}([eE][-+]?\d+|[ \x{{a0}}]?%)?|(?i:inf|infinity))$")
    cells = pc.replace_substring(pc.replace_substring_regex(cells, group, ""), decimal, ".")
    if (values := parse_number_literals(pc.replace_substring(cells, "%", "e-2"))) is None:
        raise pa.ArrowInvalid("a cell is not a number")
    return values


def _parse_booleans(cells: ArrowArray) -> ArrowArray:
    _require_all_match(cells, "^(?i:true|false)$")
    return cells.cast(pa.bool_())


def _parse_iso_times(type: pa.DataType, cells: ArrowArray) -> ArrowArray:
    _require_all_match(cells, r"^\d{4}-\d\d-\d\d")
    return pc.replace_substring_regex(cells, r" ?UTC$", "Z").cast(type)


def _parse_times_of_day(cells: ArrowArray) -> ArrowArray:
    _require_all_match(cells, r"^\d?\d:\d\d(:\d\d(\.\d+)?)?$")
    padded = pc.replace_substring_regex(cells, r"^(\d:)", r"0\1")
    return pc.replace_substring_regex(padded, "^(.)", r"1970-01-01 \1").cast(pa.timestamp("us")).cast(pa.time64("us"))


def parse_with_strptime(format: str, cells: ArrowArray) -> ArrowArray:
    import pandas as pd  # Arrow's strptime accepts 31 February, and a two-digit year for %Y.

    try:
        times: ArrowArray = pa.array(pd.to_datetime(cells.to_pandas(), format=format, utc="%z" in format))
    except ValueError as error:
        raise pa.ArrowInvalid(str(error)) from None
    return times.cast(pa.timestamp("us", times.type.tz) if re.search("%[HIXcz]", format) else pa.date32())


def _parse_dates(date_format: str, cells: ArrowArray) -> ArrowArray:
    """Parse dates with the component order of `date_format`, any separator, and an optional time."""
    date_pattern = r"^(?:(\d+)|([A-Za-z]{3})[a-z]*)[-/. ]+(?:(\d+)|([A-Za-z]{3})[a-z]*)[-/., ]+(\d+)(?:,?( )|$)"
    # These shortcuts give the same result for ISO dates, without the import and the cost of pandas.
    if not date_format.startswith("%Y") and has_match(cells, r"^\d{4}"):
        raise pa.ArrowInvalid("a cell starts with a year")
    if date_format.startswith("%Y") and _is_all_matched(cells, r"^\d{4}-\d\d-\d\d( \d\d:\d\d(:\d\d)?)?$"):
        return cells.cast(pa.timestamp("us") if has_match(cells, " ") else pa.date32())
    _require_all_match(cells, date_pattern)
    if "%y" in date_format and has_match(cells, r"^(\d\.\d+|\d+\.\d)\."):
        raise pa.ArrowInvalid("a cell is a version number")
    cells = pc.replace_substring_regex(cells, date_pattern, r"\1\2/\3\4/\5\6")
    if not has_match(cells, " "):
        return parse_with_strptime(date_format, cells)
    cells = pc.replace_substring_regex(cells, r"^(\S+)$", r"\1 0:00")
    cells = pc.replace_substring_regex(cells, r"( \d+:\d+)( |$)", r"\1:00\2")
    time_format = "%I:%M:%S %p" if has_match(cells, "[Mm]$") else "%H:%M:%S"
    return parse_with_strptime(f"{date_format} {time_format}", cells)


def _parse_integer_ids(cells: ArrowArray) -> ArrowArray:
    _require_all_match(cells, r"^(0|-?[1-9]\d*)$")
    if (values := parse_number_literals(cells)) is None or pa.types.is_floating(values.type):
        raise pa.ArrowInvalid("an integer exceeds 64 bits")
    return values


NUMBER_PARSERS: dict[str, FormatParser] = {decimal: partial(_parse_numbers, decimal) for decimal in ".,"}
_ISO_PARSERS: dict[str, FormatParser] = {
    f"iso {type}": partial(_parse_iso_times, type)
    for type in (pa.date32(), *(pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")))
}
ID_PARSERS: dict[str, FormatParser] = {".": _parse_integer_ids, **_ISO_PARSERS}
_DATE_PARSERS: dict[str, FormatParser] = {format: partial(_parse_dates, format) for format in _DATE_FORMATS}


def select_parsers(options: ParseOptions) -> dict[str, FormatParser]:
    """Return the candidate parsers by format name, in order of precedence."""
    parsers = {decimal: NUMBER_PARSERS[decimal] for decimal in options.decimal or ".,"}
    if options.date_format:
        parsers[options.date_format] = partial(parse_with_strptime, options.date_format)
    parsers |= {"bool": _parse_booleans, "clock": _parse_times_of_day, **_ISO_PARSERS}
    return parsers if options.date_format else parsers | _DATE_PARSERS


def parse_number_literals(cells: ArrowArray) -> ArrowArray | None:
    """Parse the cells as int64, uint64 or float64, or return None unless all are unformatted number literals."""
    # Probe a prefix first: a failing cast is slow, because Arrow formats an error message for every cell.
    if len(cells) > 4 * _PROBE_CELLS and _try_cast(cells[:_PROBE_CELLS], pa.float64()) is None:
        return None
    _, text = get_text_buffers(cells)
    if text.max(initial=0) <= ord("9") and ord(".") not in text:  # Arrow would accept 0x1F as an integer.
        for type in (pa.int64(), pa.uint64()):
            if (values := _try_cast(cells, type)) is not None:
                return values
    return _try_cast(cells, pa.float64())


def shows_decimal_point(cells: ArrowArray) -> bool:
    """Return whether one of the first cells has a point that cannot separate groups of digits."""
    return any(_DECIMAL_POINT.fullmatch(str(cell)) for cell in cells[:_PROBE_CELLS].to_pylist())


def has_match(cells: ArrowArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def try_parse(parser: FormatParser, cells: ArrowArray) -> ArrowArray | None:
    try:
        return parser(cells)
    except pa.ArrowInvalid:
        return None


def _try_cast(cells: ArrowArray, type: pa.DataType) -> ArrowArray | None:
    return try_parse(lambda array: array.cast(type), cells)


def _is_all_matched(cells: ArrowArray, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern)).as_py() is not False


def _require_all_match(cells: ArrowArray, pattern: str) -> None:
    if not _is_all_matched(cells, pattern):
        raise pa.ArrowInvalid("a cell has another format")
