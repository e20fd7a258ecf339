import contextlib

import numpy as np
import pyarrow as pa
import pytest

from bpformat.errors import CorruptFileError
from bpformat.layouts.archive.columns import pack_columns, unpack_columns
from bpformat.tables.arrays import from_numpy, get_null_mask, get_storage_dtype, get_values
from bpformat.tables.field import Field, to_record_values
from spec.reference_reader import archive as reference

INTEGER_TYPES = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = [
    *INTEGER_TYPES,
    pa.bool_(),
    pa.float32(),
    pa.float64(),
    pa.large_string(),
    pa.date32(),
    pa.timestamp("ns", "UTC"),
]
ROW_COUNT = 70


def generate_column(rng, type, distinct_count, null_fraction):
    indices = rng.integers(distinct_count, size=ROW_COUNT) * (rng.random(ROW_COUNT) < rng.choice([0.03, 1]))
    is_null = rng.random(ROW_COUNT) < null_fraction
    if type == pa.large_string():
        return pa.array(["é\0𝄞"[: index % 4] + str(index) * (index % 3) for index in indices], type, mask=is_null)
    dtype = get_storage_dtype(type)
    if dtype.kind == "b":
        return from_numpy(indices % 2 == 1, is_null)
    values = np.frombuffer(rng.bytes(distinct_count * dtype.itemsize), dtype).copy()
    if dtype.kind == "f":
        values = rng.normal(size=distinct_count).round(2).astype(dtype) if rng.integers(2) else np.nan_to_num(values)
        edge_cases = [np.inf, -0.0] if rng.integers(2) else [-np.inf]
    else:
        edge_cases = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    values[: len(edge_cases)] = edge_cases[:distinct_count]
    return from_numpy(values[indices], is_null, type)


def pack_arrays(arrays):
    fields = [Field.from_arrow_type(index, array.type) for index, array in enumerate(arrays)]
    return fields, pack_columns(fields, arrays)


def assert_same_bits(decoded, array):
    assert decoded.equals(array)
    if pa.types.is_floating(array.type):
        assert (
            get_values(decoded)[~get_null_mask(decoded)].tobytes() == get_values(array)[~get_null_mask(array)].tobytes()
        )


@pytest.mark.parametrize("type", TYPES, ids=str)
def test_columns_round_trip_and_match_reference_reader(type):
    rng = np.random.default_rng(TYPES.index(type))
    arrays = [generate_column(rng, type, n, null_fraction)[3:] for n in (1, 3, 500) for null_fraction in (0, 0.3, 1)]
    fields, data = pack_arrays(arrays)
    reference_columns = reference.read_columns(data, [field.type for field in fields], ROW_COUNT - 3)
    for array, decoded, values in zip(
        arrays, unpack_columns(fields, data, ROW_COUNT - 3), reference_columns, strict=True
    ):
        assert_same_bits(decoded, array)
        assert [value is None for value in values] == get_null_mask(array).tolist()
        assert [value for value in values if value is not None] == to_record_values(array.drop_null())


@pytest.mark.parametrize(
    ("generate_values", "max_bits"),
    [
        (lambda rng, n: np.delete(np.arange(n + 5), [7, 8, 900, 4000, 15000]), 0.03),
        (lambda rng, n: np.repeat([3, 1, 2, 1], n // 4), 0.03),
        (lambda rng, n: rng.random(n) < 0.5, 1.03),
        (lambda rng, n: rng.integers(1000, size=n), 10.6),
        (lambda rng, n: rng.integers(1000, size=n) / 100, 10.6),
        (lambda rng, n: (rng.integers(1000, size=n) / 100).astype(np.float32), 10.6),
        (lambda rng, n: rng.random(n, np.float32).astype(np.float64), 27),
        (lambda rng, n: np.cumsum(rng.integers(16, size=n)) * 10**9, 4.4),
    ],
)
def test_column_size_is_close_to_entropy(generate_values, max_bits):
    array = from_numpy(generate_values(np.random.default_rng(0), 20_000))
    fields, data = pack_arrays([array])
    assert 8 * len(data) < max_bits * len(array)
    assert_same_bits(unpack_columns(fields, data, len(array))[0], array)


def test_sparse_targets_size_is_proportional_to_nonzero_count():
    ones = np.random.default_rng(0).random((1000, 2000)) < 0.01
    arrays = [from_numpy(column.astype(np.int8)) for column in ones]
    fields, data = pack_arrays(arrays)
    assert 8 * len(data) < 12 * ones.sum()
    assert unpack_columns(fields, data, 2000) == arrays


def test_corrupted_bytes_are_rejected_or_decode_to_valid_columns():
    rng = np.random.default_rng(1)
    for type in TYPES:
        fields, data = pack_arrays([generate_column(rng, type, distinct_count, 0.2) for distinct_count in (2, 200)])
        with pytest.raises(CorruptFileError):
            unpack_columns(fields, data[:-1], ROW_COUNT)
        for offset in rng.integers(len(data), size=25):
            corrupted = data[:offset] + rng.bytes(1) + data[offset + 1 :]
            with contextlib.suppress(CorruptFileError):
                for array in unpack_columns(fields, corrupted, ROW_COUNT):
                    array.validate(full=True)
                    assert len(array) == ROW_COUNT
