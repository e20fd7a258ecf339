"""Lossless compression of a chunk's ids, labels or kept columns (`spec/archive.md`, section 5).

A column is a list of values and one index per row. In a dictionary-encoded column, the list holds the sorted distinct
values, and the indices point into it. Otherwise the list holds every non-null value in row order, and an index only
indicates whether the row is null.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import Event
from typing import cast

import numpy as np
import pyarrow as pa

from bpformat._utils import limits
from bpformat._utils.arrays import lengths_to_offsets
from bpformat.errors import check_integrity
from bpformat.layouts.archive import floats
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.integers import code_deltas, code_runs, code_symbols, code_words
from bpformat.layouts.archive.text import compress_text, decompress_text, measure_text, validate_text_size
from bpformat.tables.arrays import from_numpy, get_null_mask, get_storage_dtype, get_values
from bpformat.tables.buffers import from_buffers, to_buffers
from bpformat.tables.field import Field

_SMALL_DICTIONARY_SIZE = 256
_SPARSITY_RATIO = 32  # If fewer than 1 in this many rows differ from the modal index, only those rows are coded.


@dataclass
class _EncodedColumn:
    """A column as the integer arrays that the coder reads or fills."""

    value_count: int
    is_dictionary: bool
    has_nulls: bool
    float_encoding: int
    divisor: int
    """A common divisor of the values."""
    values: np.ndarray
    """int64[value_count]: the values divided by `divisor`, or for text their lengths in bytes."""
    indices: np.ndarray
    """int64[row_count]. A null has `max_index`."""
    text: bytes = b""

    @property
    def max_index(self) -> int:
        return (self.value_count - 1 if self.is_dictionary else 0) + self.has_nulls

    @property
    def header(self) -> tuple[int, int, int, int, int]:
        return self.value_count, self.is_dictionary, self.has_nulls, self.float_encoding, self.divisor


def pack_columns(fields: Sequence[Field], arrays: Sequence[pa.Array], cancel_event: Event | None = None) -> bytes:
    """Compress arrays of equal length to the bytes of one section."""
    columns = [_encode_array(field, array) for field, array in zip(fields, arrays, strict=True)]
    coder = ArithmeticCoder(None, cancel_event)
    _code_headers(coder, np.array([column.header for column in columns], np.int64))
    _code_columns(coder, fields, columns)
    text = compress_text(b"".join(column.text for column in columns)) if _has_text(fields) else b""
    return text + coder.finish()


def unpack_columns(
    fields: Sequence[Field], data: bytes | np.ndarray, row_count: int, cancel_event: Event | None = None
) -> list[pa.Array]:
    """Invert `pack_columns`, or raise `CorruptFileError`."""
    data = bytes(data)
    text_stop, text_size = measure_text(data) if _has_text(fields) else (0, 0)
    coder = ArithmeticCoder(data[text_stop:], cancel_event)
    headers = _code_headers(coder, np.zeros((len(fields), 5), np.int64))
    columns = [_allocate_column(header, row_count) for header in headers.tolist()]
    _code_columns(coder, fields, columns)
    coder.finish()
    if text_columns := [column for field, column in zip(fields, columns, strict=True) if field.type == "text"]:
        lengths = np.concatenate([column.values for column in text_columns])
        check_integrity(
            ((lengths >= 0) & (lengths <= text_size)).all() and lengths.sum() == text_size,
            f"the text lengths do not sum to the text size of {text_size} bytes",
        )
        text, start = decompress_text(data[:text_stop], text_size), 0
        for column in text_columns:
            column.text = text[start : start + column.values.sum()]
            start += len(column.text)
    return [_decode_array(field, column) for field, column in zip(fields, columns, strict=True)]


def to_int64(array: pa.Array) -> np.ndarray:
    """Convert a fixed-width array to int64. Order is preserved, except for uint64 values that wrap."""
    values = get_values(array)
    return floats.to_ordered_bits(values) if values.dtype.kind == "f" else values.astype(np.int64)


def _has_text(fields: Sequence[Field]) -> bool:
    return any(field.type == "text" for field in fields)


def _allocate_column(header: list[int], row_count: int) -> _EncodedColumn:
    """Validate a decoded header, and allocate the arrays for the decoder to fill."""
    value_count, is_dictionary, has_nulls, float_encoding, divisor = header
    is_valid = {is_dictionary, has_nulls} <= {0, 1} and 0 <= float_encoding <= floats.BINARY_ENCODING
    check_integrity(
        is_valid and is_dictionary <= value_count <= row_count,
        f"a column of {row_count} rows has the invalid header {header}",
    )
    values, indices = np.zeros(value_count, np.int64), np.zeros(row_count, np.int64)
    return _EncodedColumn(value_count, bool(is_dictionary), bool(has_nulls), float_encoding, divisor, values, indices)


def _encode_array(field: Field, array: pa.Array) -> _EncodedColumn:
    non_null = array.drop_null() if array.null_count else array
    float_encoding, divisor, text = 0, 1, b""
    non_null_indices: np.ndarray | int = 0
    if field.type == "text":
        validate_text_size(non_null.nbytes)
        encoded, strings = non_null.dictionary_encode(), non_null
        if is_dictionary := 0 < 2 * len(encoded.dictionary) <= len(non_null):
            strings = encoded.dictionary.sort()
            non_null_indices = _remap_indices(encoded, strings)
        buffers = to_buffers(strings)
        values, text = np.diff(buffers["offsets"]).astype(np.int64), buffers["data"].tobytes()
    else:
        values = to_int64(non_null)
        if field.type.startswith("float"):
            values, (float_encoding,) = floats.encode_floats(get_values(non_null), np.array([len(non_null)]))
        divisor = max(int(np.gcd.reduce(values)), 1)
        values //= divisor
        distinct, counts = np.unique(values, return_counts=True)
        if is_dictionary := len(values) > 0 and _is_dictionary_smaller(values, distinct, counts):
            values, non_null_indices = distinct, np.searchsorted(distinct, values)
    indices, is_null = np.empty(len(array), np.int64), get_null_mask(array)
    has_nulls = array.null_count > 0
    column = _EncodedColumn(len(values), is_dictionary, has_nulls, float_encoding, divisor, values, indices, text)
    indices[is_null], indices[~is_null] = column.max_index, non_null_indices
    return column


def _remap_indices(encoded: pa.DictionaryArray, dictionary: pa.Array) -> np.ndarray:
    """Return the index in `dictionary` of each value of `encoded`."""
    import pyarrow.compute as pc

    return get_values(pc.index_in(encoded.dictionary, dictionary))[get_values(encoded.indices)]


def _is_dictionary_smaller(values: np.ndarray, distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Estimate whether dictionary encoding takes fewer bits than delta encoding."""

    def get_bit_lengths(integers: np.ndarray) -> np.ndarray:
        return np.frexp(integers.astype(np.float64))[1].astype(np.int64)

    deltas = np.diff(values)
    delta_bits = (get_bit_lengths(deltas[1:][deltas[1:] != deltas[:-1]]) + 3).sum()
    dictionary_bits = (get_bit_lengths(np.diff(distinct)) + 1).sum()
    index_bits = (counts * get_bit_lengths(len(values) // counts)).sum()
    is_small = len(distinct) <= min(_SMALL_DICTIONARY_SIZE, len(values) // 2)
    return is_small or bool(dictionary_bits + index_bits < delta_bits)


def _decode_array(field: Field, column: _EncodedColumn) -> pa.Array:
    values = _decode_values(field, column)
    is_null = (column.indices == column.max_index) & column.has_nulls
    if column.is_dictionary:
        indices = column.indices
        text_size = column.values[indices[~is_null]].sum() if field.type == "text" else 0
        check_integrity(
            text_size <= limits.MAX_UNPACKED_BYTES,
            f"column {field.name!r} has {text_size} bytes of text, "
            f"which exceeds the limit of {limits.MAX_UNPACKED_BYTES}",
        )
    else:
        non_null_count = len(is_null) - is_null.sum()
        check_integrity(
            non_null_count == column.value_count,
            f"column {field.name!r} has {column.value_count} values, expected {non_null_count}",
        )
        if not column.has_nulls:
            return values
        indices = np.cumsum(~is_null) - 1
    return values.take(cast(pa.Int64Array, from_numpy(indices, is_null)))


def _decode_values(field: Field, column: _EncodedColumn) -> pa.Array:
    """Convert a column's list of values to the field's type."""
    if field.type == "text":
        offsets, text = lengths_to_offsets(column.values), np.frombuffer(column.text, np.uint8)
        return from_buffers(field, column.value_count, {"offsets": offsets, "data": text})
    integers, dtype = column.values * column.divisor, get_storage_dtype(field.arrow_type)
    if dtype.kind == "f":
        data = floats.decode_floats(integers, np.array([column.value_count]), np.array([column.float_encoding]), dtype)
    else:
        data = integers.astype(dtype)
        is_in_range = (data.astype(np.int64) == integers).all()
        check_integrity(is_in_range, f"a value of column {field.name!r} is out of range for {dtype}")
    return from_buffers(field, column.value_count, {"data": data.view(np.uint8)})


def _code_headers(coder: ArithmeticCoder, headers: np.ndarray) -> np.ndarray:
    """Code int64[column, attribute], one attribute at a time."""
    return code_words(coder, headers.flatten("F")).reshape(headers.shape, order="F")


def _code_columns(coder: ArithmeticCoder, fields: Sequence[Field], columns: Sequence[_EncodedColumn]) -> None:
    pairs = list(zip(fields, columns, strict=True))
    if dictionary_columns := [column for field, column in pairs if column.is_dictionary and field.type != "text"]:
        _code_dictionaries(coder, dictionary_columns)
    sparse_headers = _code_headers(coder, np.array([_compute_sparse_header(column) for column in columns], np.int64))
    previous_indices = None
    for (field, column), (mode, exception_count_plus_one) in zip(pairs, sparse_headers.tolist(), strict=True):
        if field.type == "text":
            code_words(coder, column.values)
        elif not column.is_dictionary:
            column.values = code_deltas(coder, column.values)
        if exception_count_plus_one:
            _code_sparse_indices(coder, column, mode, exception_count_plus_one - 1)
        else:
            code_symbols(coder, column.indices, column.max_index, previous_indices)
        previous_indices = column.indices


def _code_dictionaries(coder: ArithmeticCoder, columns: Sequence[_EncodedColumn]) -> None:
    """Code numeric dictionaries with one shared model, so that many binary targets do not each pay for 0 and 1."""
    lengths = np.array([column.value_count for column in columns])
    radixes = floats.get_radixes(np.array([column.float_encoding for column in columns]))
    values = code_runs(coder, np.concatenate([column.values for column in columns]), lengths, radixes)
    for column, dictionary in zip(columns, np.split(values, np.cumsum(lengths)[:-1]), strict=True):
        column.values = dictionary


def _compute_sparse_header(column: _EncodedColumn) -> tuple[int, int]:
    """Return the modal index and 1 + the number of rows with another index, or zeros if the column is not sparse."""
    counts = np.bincount(column.indices)
    exception_count = len(column.indices) - int(counts.max())
    is_sparse = exception_count * _SPARSITY_RATIO < len(column.indices)
    return (int(counts.argmax()), exception_count + 1) if is_sparse else (0, 0)


def _code_sparse_indices(coder: ArithmeticCoder, column: _EncodedColumn, mode: int, exception_count: int) -> None:
    """Code only the rows whose index is not `mode`: the gaps between them, then their indices."""
    indices, max_index, row_count = column.indices, column.max_index, len(column.indices)
    check_integrity(
        0 <= mode <= max_index and 0 <= exception_count <= row_count * (max_index > 0),
        f"a sparse column of {row_count} rows with maximum index {max_index} "
        f"declares mode {mode} and {exception_count} exceptions",
    )
    rows = np.zeros(exception_count, np.int64) if coder.is_decoding else np.flatnonzero(indices != mode)
    gaps = code_words(coder, np.diff(rows, prepend=-1) - 1)
    rows = np.cumsum(gaps + 1) - 1
    is_in_range = ((gaps >= 0) & (gaps < row_count) & (rows < row_count)).all()
    check_integrity(is_in_range, f"a sparse column has a row index that is out of range for {row_count} rows")
    exceptions = code_symbols(coder, indices[rows] - (indices[rows] > mode), max(max_index - 1, 0))
    indices[:] = mode
    indices[rows] = exceptions + (exceptions >= mode)
