"""archive.md, section 5: ids, labels and kept columns."""

import itertools
import lzma
from types import SimpleNamespace
from typing import NamedTuple

from ..errors import CorruptFileError, check_rule
from ..values import Value, convert_value, split_by_offsets
from .floats import BINARY_ENCODING, decode_float, get_radix
from .streams import Stream, wrap


class ColumnHeader(NamedTuple):
    value_count: int
    is_sorted: int
    has_missing: int
    encoding: int
    divisor: int

    @property
    def max_index(self) -> int:
        return (self.value_count - 1 if self.is_sorted else 0) + self.has_missing


def list_consecutive_ids(description: SimpleNamespace, first_id: int, row_count: int) -> list[int]:
    is_valid = not description.id and 0 <= first_id <= 2**62
    check_rule(is_valid, "ids may be an integer only if they are automatic, and then from 0 to 2^62")
    return list(range(first_id, first_id + row_count))


def read_columns(data: bytes, types: list[str], row_count: int) -> list[list[Value]]:
    """Return one list of values per column. Temporal values are integer ticks."""
    text, data = decompress_text(data) if "text" in types else (b"", data)
    stream, column_count = Stream(data), len(types)
    headers = read_headers(stream, column_count, row_count)
    run_headers = [header for header, name in zip(headers, types, strict=True) if header.is_sorted and name != "text"]
    run_lengths = [header.value_count for header in run_headers]
    runs = iter(stream.read_runs(run_lengths, [get_radix(header.encoding) for header in run_headers]))
    sparse_parameters = stream.read_words(2 * column_count)
    columns = []
    indices: list[int] = []
    for position, (header, type_name) in enumerate(zip(headers, types, strict=True)):
        if type_name == "text":
            offsets = [0, *itertools.accumulate(stream.read_words(header.value_count))]
            values = [encoded.decode() for encoded in split_by_offsets(text[: offsets[-1]], offsets)]
            text = text[offsets[-1] :]
        else:
            integers = next(runs) if header.is_sorted else stream.read_deltas(header.value_count)
            values = decode_numbers(integers, header, type_name)
        mode, sparse_count = sparse_parameters[position::column_count]
        if sparse_count:
            indices = read_sparse_indices(stream, row_count, header.max_index, mode, sparse_count - 1)
        else:  # The previous column's indices are the hints.
            indices = stream.read_symbols(row_count, header.max_index, indices)
        missing_index = header.max_index if header.has_missing else None
        present_rows = [row for row, index in enumerate(indices) if index != missing_index]
        if header.is_sorted:
            cells = {row: values[indices[row]] for row in present_rows}
        else:
            cells = dict(zip(present_rows, values, strict=True))
        columns.append([convert_value(cells.get(row), type_name) for row in range(row_count)])
    check_rule(not text, f"the text has {len(text)} trailing bytes")
    stream.check_end()
    return columns


def decompress_text(data: bytes) -> tuple[bytes, bytes]:
    """Return the decompressed text at the start of a section, and the rest of the section."""
    decompressor = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 2**22}])
    try:
        return decompressor.decompress(bytes(data), 2**31), decompressor.unused_data
    except lzma.LZMAError as error:
        raise CorruptFileError(f"invalid LZMA2 data in a chunk: {error}") from error


def read_headers(stream: Stream, column_count: int, row_count: int) -> list[ColumnHeader]:
    words = stream.read_words(5 * column_count)
    headers = [ColumnHeader(*words[position::column_count]) for position in range(column_count)]
    for header in headers:
        check_rule({header.is_sorted, header.has_missing} <= {0, 1}, "a column's flags must be 0 or 1")
        check_rule(header.is_sorted <= header.value_count <= row_count, "a column's value count is out of range")
        check_rule(
            0 <= header.encoding <= BINARY_ENCODING,
            f"encoding must be from 0 to {BINARY_ENCODING}, got {header.encoding}",
        )
    return headers


def decode_numbers(integers: list[int], header: ColumnHeader, type_name: str) -> list[int] | list[float]:
    integers = [wrap(integer * header.divisor) for integer in integers]
    if type_name.startswith("float"):
        return [decode_float(integer, header.encoding, int(type_name.removeprefix("float"))) for integer in integers]
    return [integer % 2**64 for integer in integers] if type_name == "uint64" else integers


def read_sparse_indices(stream: Stream, row_count: int, max_index: int, mode: int, exception_count: int) -> list[int]:
    """Read dictionary indices that equal `mode` in all but `exception_count` rows."""
    check_rule(0 <= mode <= max_index, f"the mode must be from 0 to {max_index}, got {mode}")
    check_rule(0 <= exception_count <= (row_count if max_index else 0), "the exception count is out of range")
    indices: list[int] = []
    gaps = stream.read_words(exception_count)
    for gap, symbol in zip(gaps, stream.read_symbols(exception_count, max_index - 1), strict=True):
        check_rule(0 <= gap < row_count - len(indices), "an exception row is outside the chunk")
        indices += [mode] * gap + [symbol + (symbol >= mode)]
    return indices + [mode] * (row_count - len(indices))
