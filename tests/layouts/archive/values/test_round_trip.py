"""Every array comes back bit for bit, and structure in the columns makes them smaller."""

import numpy as np
import pyarrow as pa
import pytest

from bpformat.layouts.archive.values import compute_chunk_rows, decode_columns, encode_columns
from tests.layouts.archive.values.samples import (
    SHAPES,
    TYPES,
    assert_round_trip,
    build_fields,
    generate_array,
    generate_related_arrays,
)

ROW_COUNT = 4000


@pytest.mark.parametrize("arrow_type", TYPES, ids=str)
@pytest.mark.parametrize("null_fraction", [0, 0.2])
def test_round_trip_of_each_type(arrow_type, null_fraction):
    rng = np.random.default_rng(0)
    assert_round_trip([generate_array(rng, arrow_type, shape, 700, null_fraction) for shape in SHAPES])


@pytest.mark.parametrize("row_count", [0, 1, 2, 3, 9, 33, 70, 300, 1500])
def test_round_trip_of_random_tables(row_count):
    rng = np.random.default_rng(row_count)
    assert_round_trip(
        [
            generate_array(rng, arrow_type, rng.choice(SHAPES), row_count, rng.choice([0, 0, 0.01, 0.9, 1]))
            for arrow_type in rng.permutation(TYPES * 2)
        ]
    )


@pytest.mark.parametrize("bit_count", [40, 55, 56, 57, 62])
@pytest.mark.parametrize("base", [-(2**63), 0, 2**62])
def test_round_trip_of_wide_ranges(bit_count, base):
    rng = np.random.default_rng(bit_count)
    values = base + np.append(rng.integers(1000, size=600).cumsum(), [0, 2**bit_count - 1])
    assert_round_trip([pa.array(column) for column in (values, np.roll(values, 1), rng.choice(values[-40:], 602))])


def test_round_trip_of_a_wide_table():
    rng = np.random.default_rng(0)
    assert_round_trip([generate_array(rng, type, shape, 300, 0.05) for type in TYPES[2:] for shape in SHAPES])


def test_round_trip_of_no_columns():
    assert decode_columns([], encode_columns([], []), 5) == []


def test_threads_do_not_change_the_bytes():
    arrays = generate_related_arrays(np.random.default_rng(0), 1000)
    fields = build_fields(arrays)
    data = encode_columns(fields, arrays, threads=3)
    assert data == encode_columns(fields, arrays, threads=1)
    assert decode_columns(fields, data, 1000, threads=3) == arrays


@pytest.mark.parametrize(
    ("derive_column", "max_bits_per_row"),
    [
        pytest.param(lambda first, second: first + second, 0.5, id="sum"),
        pytest.param(lambda first, second: first * second // 10**7, 1.5, id="product"),
        pytest.param(lambda first, second: np.roll(first, -1), 0.5, id="sliding window"),
        pytest.param(lambda first, second: np.arange(ROW_COUNT) * 60 + 10**15, 0.2, id="sequence"),
        pytest.param(lambda first, second: np.resize(first[:48], ROW_COUNT), 1, id="period"),
        pytest.param(lambda first, second: np.where(second % 50, first / 100, np.nan), 1, id="decimals with NaN"),
    ],
)
def test_a_predictable_column_is_nearly_free(derive_column, max_bits_per_row):
    first, second = np.random.default_rng(0).integers(1000, 90_000, (2, ROW_COUNT))
    arrays = [pa.array(first), pa.array(second)]
    added_bytes = assert_round_trip([*arrays, pa.array(derive_column(first, second))]) - assert_round_trip(arrays)
    assert 8 * added_bytes < max_bits_per_row * ROW_COUNT


def test_one_hot_columns_cost_about_their_entropy():
    categories = np.random.default_rng(0).integers(32, size=ROW_COUNT)
    assert 8 * assert_round_trip([pa.array(categories == value) for value in range(32)]) < 6.5 * ROW_COUNT


@pytest.mark.parametrize(("dtype", "entropy_bits"), [(np.float32, 26.5), (np.float64, 55.5)])
def test_random_floats_cost_about_their_entropy(dtype, entropy_bits):
    array = pa.array(np.random.default_rng(0).normal(size=10 * ROW_COUNT).astype(dtype))
    assert 8 * assert_round_trip([array]) < (entropy_bits + 0.5) * len(array)


def test_wide_tables_have_shorter_chunks():
    assert [compute_chunk_rows(count) for count in (0, 64, 1024, 10**6)] == [98_304, 98_304, 8192, 1024]
