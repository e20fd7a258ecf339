"""Conversion between Arrow arrays and columns of indices (`spec/values.md`, section 2)."""

from typing import cast

import numpy as np
import pyarrow as pa

from bpformat._utils import limits
from bpformat._utils.arrays import lengths_to_offsets
from bpformat.errors import check_integrity
from bpformat.layouts.archive.floats import BINARY_ENCODING, decode_floats, to_ordered_bits
from bpformat.layouts.archive.text import validate_text_size
from bpformat.layouts.archive.values.column import MAX_GRID_SIZE, Column, Storage
from bpformat.tables.arrays import from_numpy, get_null_mask, get_storage_dtype, get_values
from bpformat.tables.buffers import from_buffers, to_buffers
from bpformat.tables.field import Field

_UNIT_ENCODING = 44  # The float encoding in which an integer represents itself. Each decimal digit adds 2.
_MAX_DECIMAL_DIGITS = 22
_EXCEPTION_BITS = 48  # The approximate cost of a float that is not on the decimal grid.
_SMALL_DICTIONARY_SIZE = 256
_NOISE_STEP = 1 << 44  # Numbers that change by more than this between rows consist mostly of incompressible bits.


def to_column(field: Field, array: pa.Array) -> Column:
    """Choose a storage for `array`, and convert it."""
    non_null = array.drop_null() if array.null_count else array
    column = Column(has_nulls=int(array.null_count > 0), is_text=field.type == "text")
    if len(non_null) and column.is_text:
        _convert_text(column, non_null)
    elif len(non_null):
        values = get_values(non_null)
        _convert_fixed_width(column, values)
        if byte_count := _count_noise_bytes(column, values):
            value_bytes = values.view(np.uint8).reshape(len(values), -1).copy()
            column = Column(has_nulls=column.has_nulls, blob=value_bytes[:, :byte_count].T.tobytes())
            value_bytes[:, :byte_count] = 0
            _convert_fixed_width(column, value_bytes.view(values.dtype)[:, 0])
    else:
        column.storage = Storage.DICTIONARY
    if column.has_nulls:
        indices = np.full(len(array), -column.special_count)
        indices[~get_null_mask(array)] = column.indices
        column.indices = indices
    return column


def to_array(field: Field, column: Column) -> pa.Array:
    """Invert `to_column`, or raise `CorruptFileError`."""
    is_null = (column.indices == -column.special_count) & bool(column.has_nulls)
    if column.is_text:
        return _restore_text(field, column, is_null)
    dtype = get_storage_dtype(field.arrow_type)
    bits = np.zeros(len(is_null), f"<i{dtype.itemsize}")
    is_regular = column.indices >= 0 if column.special_count else slice(None)
    integers = column.to_numbers(column.indices[is_regular]) * column.divisor
    values = _restore_floats(column, integers, dtype) if dtype.kind == "f" else _narrow(field, integers, dtype)
    bits[is_regular] = values.view(bits.dtype)
    if column.exception_count:
        is_exception = (column.indices < 0) & ~is_null
        bits[is_exception] = _narrow(field, column.exceptions, bits.dtype)[-1 - column.indices[is_exception]]
    if column.blob:
        value_count = int((~is_null).sum())
        is_valid = len(column.blob) in [value_count * count for count in range(1, dtype.itemsize)]
        check_integrity(is_valid, f"column {field.name!r} has {len(column.blob)} low bytes for {value_count} values")
        planes = np.frombuffer(column.blob, np.uint8).reshape(-1, value_count)
        bits.view(np.uint8).reshape(len(bits), -1)[~is_null, : len(planes)] = planes.T
    return from_buffers(field, len(bits), {"data": bits.view(np.uint8), "missing": is_null.view(np.uint8)})


def _convert_text(column: Column, strings: pa.Array) -> None:
    validate_text_size(strings.nbytes)
    encoded = strings.dictionary_encode()
    if 2 * len(encoded.dictionary) <= len(strings):
        import pyarrow.compute as pc

        order = pc.sort_indices(encoded.dictionary)
        column.storage, column.count, strings = Storage.DICTIONARY, len(order), encoded.dictionary.take(order)
        column.indices = np.argsort(get_values(order))[get_values(encoded.indices)]
    else:
        column.storage, column.count, column.indices = Storage.PLAIN, 1, np.zeros(len(strings), np.int64)
    buffers = to_buffers(strings)
    column.entries, column.blob = np.diff(buffers["offsets"]).astype(np.int64), buffers["data"].tobytes()


def _restore_text(field: Field, column: Column, is_null: np.ndarray) -> pa.Array:
    lengths, text = column.entries, np.frombuffer(column.blob, np.uint8)
    strings = from_buffers(field, len(lengths), {"offsets": lengths_to_offsets(lengths), "data": text})
    indices = np.cumsum(~is_null) - 1 if column.storage == Storage.PLAIN else column.indices
    size = lengths[indices[~is_null]].sum()
    check_integrity(
        size <= limits.MAX_UNPACKED_BYTES,
        f"column {field.name!r} has {size} bytes of text, more than the limit of {limits.MAX_UNPACKED_BYTES}",
    )
    return strings.take(cast(pa.Int64Array, from_numpy(indices, is_null)))


def _convert_fixed_width(column: Column, values: np.ndarray) -> None:
    """Work on the distinct bit patterns of `values`, which are usually far fewer than the rows."""
    encoded = from_numpy(values.view(f"<i{values.itemsize}")).dictionary_encode()
    bits, codes = get_values(encoded.dictionary), get_values(encoded.indices).astype(np.intp)
    distinct, counts = bits.view(values.dtype), np.bincount(codes)
    if values.dtype.kind == "f":
        integers, is_regular = _convert_floats(column, distinct)
    else:
        integers, is_regular = distinct.astype(np.int64), np.ones(len(distinct), bool)
    order = np.flatnonzero(is_regular)
    order = order[np.argsort(integers[order])]
    order = _drop_sentinel(order, integers, counts)
    column.divisor = max(int(np.gcd.reduce(integers[order])), 1)
    numbers = integers[order] // column.divisor
    index_by_code = np.full(len(distinct), -1)
    are_high_bytes_few = bool(column.blob) and values.dtype.kind == "f" and 4 * len(numbers) < len(values)
    if are_high_bytes_few or _is_dictionary_smaller(numbers, counts[order]):
        column.storage, column.count, column.entries = Storage.DICTIONARY, len(numbers), numbers
        index_by_code[order] = np.arange(len(numbers))
    else:
        column.base, column.count = int(numbers[0]), int(numbers[-1]) - int(numbers[0]) + 1
        index_by_code[order] = numbers - column.base
    is_exception = np.ones(len(distinct), bool)
    is_exception[order] = False
    column.exceptions, ranks = np.unique(bits[is_exception].astype(np.int64), return_inverse=True)
    column.exception_count, index_by_code[is_exception] = len(ranks), -1 - ranks
    column.indices = index_by_code[codes]
    if column.special_count and len(order):
        cumulative_counts = np.cumsum(counts[order])
        column.fill_index = int(index_by_code[order[np.searchsorted(cumulative_counts, cumulative_counts[-1] // 2)]])


def _count_noise_bytes(column: Column, values: np.ndarray) -> int:
    """Return how many low bytes of `values` do not repay modeling. Without one, any grid fits `MAX_GRID_SIZE`."""
    if column.storage != Storage.GRID:
        return 0
    step = int(np.median(np.abs(np.diff(column.indices[:4096].astype(np.float64)))))
    # The bits of floats of both signs form two distant clusters, which only a dictionary of high bytes models well.
    is_signed_binary = values.dtype.kind == "f" and column.encoding == BINARY_ENCODING and column.base < 0
    if column.count <= MAX_GRID_SIZE and step < (1 << 22 if is_signed_binary else _NOISE_STEP):
        return 0
    return min(max((step * column.divisor).bit_length() // 8, 1), values.itemsize - 2)


def _drop_sentinel(order: np.ndarray, integers: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Drop a frequent, isolated extreme such as -999 from the sorted `order`, because it would distort predictions."""
    if len(order) > _SMALL_DICTIONARY_SIZE:
        numbers = integers[order].astype(np.float64)
        spread = numbers[-len(order) // 4] - numbers[len(order) // 4]
        is_frequent = 100 * counts[order[[0, -1]]] > counts.sum()
        is_sentinel = is_frequent & (np.diff(numbers)[[0, -1]] > spread)
        return order[int(is_sentinel[0]) : len(order) - int(is_sentinel[1])]
    return order


def _is_dictionary_smaller(numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Estimate whether the sorted `numbers` recur more than a smooth distribution on their grid would explain."""
    if len(numbers) <= _SMALL_DICTIONARY_SIZE:
        return len(numbers) < 32 or 2 * len(numbers) <= counts.sum()
    counts = np.minimum(counts, np.partition(counts, -2)[-2])  # The model has a flag for the mode.
    row_count = counts.sum()
    # In a smooth distribution, the counts of 2k and 2k + 1 differ only by chance.
    pair_starts = np.flatnonzero(np.diff(numbers >> 1, prepend=(numbers[0] >> 1) - 1))
    differences = np.add.reduceat(np.where(numbers & 1, counts, -counts), pair_starts)
    excess_chi_square = (differences**2 / np.add.reduceat(counts, pair_starts) - 1).sum()
    gaps = np.maximum(np.gradient(numbers.astype(np.float64)), 1)
    saved_bits = ((counts - 1) * np.log2(gaps) - 1.44 * (1 - 1 / gaps)).sum()
    return bool(excess_chi_square > row_count / 16 and (saved_bits > 0 or 8 * len(numbers) < row_count))


def _convert_floats(column: Column, floats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose the column's float encoding. Return the floats' integers, and whether each integer is exact."""
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(floats)
        column.is_float32 = int((floats.astype(np.float32) == floats)[is_finite].all())
        finite = np.where(is_finite, floats, 0).astype(np.float32 if column.is_float32 else np.float64)
        finite[finite == 0] = 0  # Negative zero becomes an exception.
        sample = finite[finite != 0]
        sample = sample[:: len(sample) // 256 + 1]
        scales = 10.0 ** np.arange(_MAX_DECIMAL_DIGITS + 1)[:, None]
        is_exact = (np.rint(sample * scales) / scales).astype(sample.dtype) == sample
        extra_bits = np.log2(np.abs(np.spacing(sample)) * scales)  # Relative to the binary encoding.
        costs = np.where(is_exact, extra_bits, np.maximum(extra_bits, 0) + _EXCEPTION_BITS / 4).sum(axis=1)
        digit_count = int(costs.argmin())
        if costs[digit_count] < -len(sample) and is_exact[digit_count].mean() > 0.75:
            column.encoding = _UNIT_ENCODING + 2 * digit_count
            significands = np.rint(finite * scales[digit_count])
            integers = np.where(np.abs(significands) < 1 << 51, significands, 0).astype(np.int64)
        else:
            integers = to_ordered_bits(finite)
    bits_dtype = f"<i{floats.itemsize}"
    return integers, _restore_floats(column, integers, floats.dtype).view(bits_dtype) == floats.view(bits_dtype)


def _restore_floats(column: Column, integers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    coded_dtype = np.dtype(np.float32) if column.is_float32 else dtype
    with np.errstate(invalid="ignore"):
        return decode_floats(integers, np.array([len(integers)]), np.array([column.encoding]), coded_dtype).astype(
            dtype
        )


def _narrow(field: Field, integers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    values = integers.astype(dtype)
    is_in_range = (values.astype(np.int64) == integers).all()
    check_integrity(is_in_range, f"a value of column {field.name!r} is out of range for {dtype}")
    return values
