"""Corrupt data raises `CorruptFileError` or decodes to valid arrays. The container's checksums detect the rest."""

from compression import zstd
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest

from bpformat.errors import CorruptFileError
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.values import codec, decode_columns, encode_columns
from tests.layouts.archive.values.samples import build_fields, generate_array

ROW_COUNT = 80


@pytest.fixture(scope="module")
def sample():
    rng = np.random.default_rng(0)
    shapes = [("float32", "walk"), ("large_string", "extremes"), ("float64", "noise"), ("int16", "few")]
    arrays = [generate_array(rng, pa.type_for_alias(name), shape, ROW_COUNT, 0.1) for name, shape in shapes]
    arrays += [pa.array(np.arange(ROW_COUNT) % 3 == value) for value in range(3)]
    fields = build_fields(arrays)
    return fields, encode_columns(fields, arrays)


def split_header(data, field_count):
    stop = 4 + int.from_bytes(data[:4], "little")
    return codec._code_records(ArithmeticCoder(data[4:stop]), np.zeros(0), field_count), data[stop:]


def join_header(records, payload, field_count):
    coder = ArithmeticCoder()
    codec._code_records(coder, records, field_count)
    header = coder.finish()
    return len(header).to_bytes(4, "little") + header + payload


def assert_valid_or_rejected(fields, data):
    with suppress(CorruptFileError):
        for field, array in zip(fields, decode_columns(fields, data, ROW_COUNT), strict=True):
            array.validate(full=True)
            assert (array.type, len(array)) == (field.arrow_type, ROW_COUNT)


def test_truncated_or_extended_data_is_rejected(sample):
    fields, data = sample
    for changed in [*(data[:size] for size in range(0, len(data), 5)), data[:-1], data + b"\0"]:
        with pytest.raises(CorruptFileError):
            decode_columns(fields, changed, ROW_COUNT)


def test_changed_bytes_never_crash(sample):
    fields, data = sample
    rng = np.random.default_rng(0)
    for offset in range(0, len(data), 3):
        changed = bytearray(data)
        changed[offset] ^= rng.integers(1, 256)
        assert_valid_or_rejected(fields, bytes(changed))


def test_changed_attributes_never_crash(sample):
    fields, data = sample
    records, payload = split_header(data, len(fields))
    rng = np.random.default_rng(0)
    for attribute in [*range(21), *range(81, 91)]:
        for value in (-(2**63), -4, -1, 0, 1, 2, 3, 64, ROW_COUNT, 2**56, 2**63 - 1):
            changed = records.copy()
            changed[rng.integers(len(records)), attribute] = value
            assert_valid_or_rejected(fields, join_header(changed, payload, len(fields)))


@pytest.mark.parametrize("row_count", [0, ROW_COUNT - 1, 100_000])
def test_another_row_count_is_rejected(sample, row_count):
    with pytest.raises(CorruptFileError):
        decode_columns(*sample, row_count)


def test_a_frame_that_expands_beyond_its_column_is_rejected():
    arrays = [pa.array(["only"])]
    fields = build_fields(arrays)
    records, payload = split_header(encode_columns(fields, arrays), 1)
    frame = zstd.compress(bytes(10**7))
    records[0, 2] = len(frame)
    with pytest.raises(CorruptFileError, match="at most 4 bytes"):
        decode_columns(fields, join_header(records, payload[: records[0, 1]] + frame, 1), 1)
