"""The reference decoder, which follows `spec/values.md`, reads what the library writes."""

import math

import numpy as np
import pyarrow as pa
import pytest

from bpformat.layouts.archive.values import codec, decode_columns, encode_columns
from bpformat.tables.arrays import get_null_mask, get_values
from spec.reference_reader.archive.values import decode_values
from tests.layouts.archive.values.samples import (
    SHAPES,
    TYPES,
    build_fields,
    generate_array,
    generate_related_arrays,
    to_bytes,
)


def to_reference_values(array):
    values = array.to_pylist() if array.type == pa.large_string() else get_values(array).tolist()
    return [None if is_null else value for value, is_null in zip(values, get_null_mask(array), strict=True)]


def to_comparable(values):
    """`repr` distinguishes NaN, None and the two zeros, but not the sign of NaN."""
    return [(repr(value), isinstance(value, float) and math.copysign(1, value)) for value in values]


def assert_reference_agrees(arrays):
    fields, row_count = build_fields(arrays), len(arrays[0])
    data = encode_columns(fields, arrays)
    columns = decode_values([[field.name, field.type] for field in fields], data, row_count)
    for values, array, decoded in zip(columns, arrays, decode_columns(fields, data, row_count), strict=True):
        assert to_comparable(values) == to_comparable(to_reference_values(array))
        assert to_bytes(decoded) == to_bytes(array)


@pytest.mark.parametrize("shape", SHAPES)
def test_reference_decodes_every_type(shape):
    rng = np.random.default_rng(0)
    assert_reference_agrees([generate_array(rng, type, shape, 70, rng.choice([0, 0.1, 0.1, 1])) for type in TYPES])


def test_reference_decodes_related_columns():
    rng = np.random.default_rng(0)
    assert_reference_agrees([*generate_related_arrays(rng, 400), generate_array(rng, pa.int32(), "sentinel", 400)])


@pytest.mark.parametrize("seed", range(4))
def test_reference_decodes_plans_that_the_encoder_never_chooses(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def choose_random_plan(plan, column, sources):
        source_stop = len(sources.columns) + 1
        plan["table_bits"], plan["mode"] = rng.integers(19), rng.integers(column.count + 1)
        plan["is_numeric"] = column.count > 0 and rng.random() < 0.8
        plan["match"] = rng.integers(4) * plan["is_numeric"]
        plan["contexts"] = rng.integers([-3, -3, 0, 0], [source_stop, 4, 64, 512], (16, 4))
        plan["outputs"] = rng.integers([0, 0, -(2**63)], [4, 64, 2**63 - 1], (2, 3))
        plan["terms"] = rng.integers([0, -3, 0, -(2**63)], [source_stop, 4, 4, 2**63 - 1], (2, 8, 4))

    monkeypatch.setattr(codec, "choose_plan", choose_random_plan)
    assert_reference_agrees([generate_array(rng, type, rng.choice(SHAPES), 60, 0.1) for type in rng.permutation(TYPES)])
