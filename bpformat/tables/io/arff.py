"""Reader for dense and sparse ARFF files, which are loaded into memory."""

import io
import itertools
import re
from collections.abc import Iterator

import arff
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.errors import InputError
from bpformat.tables.arrays import ArrowArray
from bpformat.tables.chunks import compute_chunk_rows
from bpformat.tables.io.in_memory import wrap_columns
from bpformat.tables.parsing.cell_parser import CellParser
from bpformat.tables.parsing.options import ReadOptions
from bpformat.tables.parsing.text_formats import parse_number_literals, parse_with_strptime
from bpformat.tables.table import Table

_TYPED_ATTRIBUTE = re.compile(
    r"""\s*@attribute\s+('(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\S+)\s+(numeric|real|integer|date)\b\s*(.*)""", re.IGNORECASE
)
_JAVA_DATE_TOKEN = re.compile(r"'([^']*)'|([A-Za-z])\2*")
_STRPTIME_DIRECTIVES = {
    **{"yyyy": "%Y", "yy": "%y", "y": "%Y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d", "d": "%d"},
    **{"HH": "%H", "H": "%H", "hh": "%I", "h": "%I", "mm": "%M", "m": "%M", "ss": "%S", "s": "%S", "SSS": "%f"},
    **{"a": "%p", "EEEE": "%A", "EEE": "%a", "E": "%a", "DDD": "%j", "D": "%j"},
    **dict.fromkeys(("Z", "X", "XX", "XXX"), "%z"),
}


def read_arff(text: str, display_name: str, options: ReadOptions) -> Table:
    declarations: list[re.Match[str] | None] = []
    line_number = 0

    def iter_lines() -> Iterator[str]:
        """Declare numbers and dates as strings, because the arff library rounds the former and rejects the latter."""
        nonlocal line_number
        for line in io.StringIO(text, newline=None):
            line_number += 1
            if line.lstrip()[:10].lower() == "@attribute":
                declarations.append(match := _TYPED_ATTRIBUTE.match(line))
                yield f"@attribute {match[1]} string" if match else f"@attribute {line.lstrip()[10:]}"
            else:
                yield line

    try:
        document = arff.ArffDecoder().decode(iter_lines(), return_type=arff.DENSE_GEN)
        names = [name for name, _ in document["attributes"]]
        chunks = []
        while rows := list(itertools.islice(document["data"], compute_chunk_rows(len(names)))):
            chunks.append([pa.array(cells, pa.large_string()) for cells in zip(*rows, strict=True)])
    except arff.ArffException as error:
        error.line = line_number
        raise InputError(f"{display_name} is not valid ARFF: {error}") from None
    if not chunks:
        raise InputError(f"{display_name} is empty; it needs at least one row.")
    columns: list[ArrowArray] = []
    for name, declaration, arrays in zip(names, declarations, zip(*chunks, strict=True), strict=False):
        cells = pa.concat_arrays(arrays)
        try:
            columns.append(_parse_attribute(name, cells, declaration, options) if declaration else cells)
        except pa.ArrowInvalid as error:
            reason = str(error).partition("You might want")[0].strip()
            raise InputError(f"{display_name} is not valid ARFF: attribute {name!r}: {reason}") from None
    return wrap_columns(names, columns)


def _parse_attribute(name: str, cells: ArrowArray, declaration: re.Match[str], options: ReadOptions) -> ArrowArray:
    if declaration[2].lower() != "date":
        floats = cells.cast(pa.float64())
        has_large_values = (pc.max(pc.abs(floats)).as_py() or 0) >= 2**53
        values = parse_number_literals(cells) if has_large_values else None
        return floats if values is None else values
    if not (pattern := re.match(r""""([^"]+)"|'((?:\\.|[^'])+)'|([^%\s]+)""", declaration[3])):
        return _parse_if_temporal(name, cells, options)
    java_format = (pattern[1] or pattern[2] or pattern[3]).replace("\\'", "'")
    try:
        date_format = _JAVA_DATE_TOKEN.sub(lambda token: token[1] or _STRPTIME_DIRECTIVES[token[0]], java_format)
    except KeyError:  # The format has no strptime equivalent, so `date_format=` or inference applies.
        return _parse_if_temporal(name, cells, options)
    return parse_with_strptime(date_format, cells)


def _parse_if_temporal(name: str, cells: ArrowArray, options: ReadOptions) -> ArrowArray:
    parser = CellParser(name, options.parse_options, is_exact=True)
    parser.observe(cells)
    format, type = parser.infer_format()
    return parser.parse(cells, format) if pa.types.is_temporal(type) else cells
