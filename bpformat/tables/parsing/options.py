"""Options and constants for reading files and parsing their text cells."""

from dataclasses import dataclass

from bpformat.typing import ColumnName, TableFormat

BLANK_MARKERS = ("", "?")
"""The cells that are missing values in every column."""
MISSING_MARKERS = (
    *("NA", "N/A", "n/a", "na", "N.A.", "n.a.", "NaN", "nan", "NAN", "-nan", "NaT", "<NA>", "NULL", "null", "None"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "\\N", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"),
)
"""The cells that are missing values in a numeric, boolean or temporal column, but ordinary values in a text column."""
UNNAMED_PREFIX = "Unnamed: "
"""A column whose header cell is blank is named with this prefix and its position."""
TEXT_FORMAT = ""
"""The name of the format that leaves cells as text."""
BOOLEAN_LITERALS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}


@dataclass(frozen=True)
class ParseOptions:
    """The options that determine how text cells are parsed."""

    decimal: str | None = None
    na: tuple[str, ...] = ()
    date_format: str | None = None
    inferred_decimal: str | None = None
    """The decimal separator of the file's first rows, which resolves a column that is valid with either."""
    is_padded: bool = False
    """Whether the file's separator includes the space that follows it, as in ``1, a``."""


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_table`."""

    header: bool | int | None
    """Whether there is a header row, or its zero-based index. Test for `bool` first, because 0 is a row."""
    names: list[ColumnName]
    sep: str | None
    encoding: str | None
    parse_options: ParseOptions
    sheet: str | int | None
    keys: list[str]
    quoting: bool | None = None
    format: TableFormat | None = None
