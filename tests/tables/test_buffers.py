import numpy as np
import pyarrow as pa
import pytest

from bpformat.errors import CorruptFileError
from bpformat.tables.buffers import from_buffers, to_buffers
from bpformat.tables.field import Field


@pytest.mark.parametrize("values", [[7, 8, 9], ["ab", "hidden", "c"], [True, True, False]])
def test_buffers_exclude_values_at_nulls_and_outside_a_slice(values):
    unmasked = pa.array([values[1], *values])
    masked = pa.Array.from_buffers(unmasked.type, 4, [pa.py_buffer(bytes([0b1011])), *unmasked.buffers()[1:]])[1:]
    actual, expected = to_buffers(masked), to_buffers(pa.array([values[0], None, values[2]]))
    assert {name: buffer.tobytes() for name, buffer in actual.items()} == {
        name: buffer.tobytes() for name, buffer in expected.items()
    }


@pytest.mark.parametrize(
    ("type", "buffers"),
    [
        ("int32", {"data": np.zeros(3, np.int32)}),
        ("int32", {"data": np.zeros(2, np.float32)}),
        ("int32", {}),
        ("int8", {"data": np.zeros(2, np.int8), "missing": np.array([0, 2], np.uint8)}),
        ("bool", {"data": np.array([0, 9], np.uint8)}),
        ("time", {"data": np.array([0, -1])}),
        ("text", {"data": np.zeros(2, np.uint8), "offsets": np.array([0, 5, 2])}),
        ("text", {"data": np.zeros(2, np.uint8), "offsets": np.array([0, 1, 3])}),
        ("text", {"data": np.array([255, 65], np.uint8), "offsets": np.array([0, 1, 2])}),
    ],
)
def test_corrupt_buffers_are_rejected(type, buffers):
    with pytest.raises(CorruptFileError):
        from_buffers(Field("x", type), 2, buffers)
