import datetime

import msgpack
import numpy as np
import pandas as pd
import pytest

from bpformat.errors import CorruptFileError, InputError
from bpformat.tables.buffers import from_buffers, to_buffers
from bpformat.tables.field import Field

COLUMNS = [
    pd.Series([True, False, True]),
    pd.Series([True, None, False], dtype="boolean"),
    pd.Series([0, 2**64 - 1, 5], dtype="uint64"),
    pd.Series([-3, None, 7], dtype="Int8"),
    pd.Series([1, None, 3], dtype="int32[pyarrow]"),
    pd.Series([0.1, np.nan, np.inf], dtype="float32"),
    pd.Series([0.1, None, 2], dtype="Float64"),
    pd.Series(["é", None, ""], dtype=object),
    pd.Series(["007", None, "None"]),
    pd.Series(["a", None, "b"], dtype="string"),
    pd.Series(pd.Categorical(["low", None, "high"], ["low", "middle", "high"], ordered=True)),
    pd.Series(pd.Categorical([3, 1, 3], [3, 1])),
    pd.Series(pd.to_datetime([1, None, 2**62], unit="ns", utc=True)).dt.tz_convert("Europe/Brussels"),
    pd.Series(np.array([1, 2, "NaT"], "m8[ms]")),
    pd.Series([datetime.date(2024, 2, 29), None, datetime.date(1900, 1, 1)]),
    pd.Series([datetime.time(1, 2, 3), None, datetime.time(23)]),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.dtype))
def test_column_round_trips_through_record_and_buffers(column):
    field = Field.from_column("x", column)
    restored_field = Field.from_record(msgpack.unpackb(msgpack.packb(field.to_record())))
    byte_buffers = {name: buffer.view(np.uint8) for name, buffer in to_buffers(field.cast_column(column)).items()}
    array = from_buffers(restored_field, 3, byte_buffers)
    pd.testing.assert_series_equal(restored_field.to_pandas(array), column.rename("x"))
    assert pd.isna(restored_field.to_numpy(array)).tolist() == column.isna().tolist()


@pytest.mark.parametrize(
    "record",
    [
        None,
        ["x"],
        [1.5, "int8"],
        ["x", "pickle"],
        ["x", ["int8"]],
        ["x", "timestamp"],
        ["x", "timestamp", "s", "Mars/Olympus"],
        ["x", "int8", "", "", "category", [1, 300]],
        ["x", "text", "", "", "category", ["a", "a"]],
        ["x", "text", "", "", "category", [1]],
    ],
)
def test_corrupt_field_record_is_rejected(record):
    with pytest.raises(CorruptFileError):
        Field.from_record(record)


def test_every_missing_value_representation_becomes_null():
    assert Field("x", "text").cast_column(pd.Series(["a", None, pd.NA, np.nan])).to_pylist() == ["a", None, None, None]
    assert Field("x", "int8").cast_column(np.array([1.0, np.nan])).to_pylist() == [1, None]
    assert Field("x", "int8").cast_column([" 1", "?", "NA"]).to_pylist() == [1, None, None]


@pytest.mark.parametrize(
    ("field", "values"),
    [
        (Field("x", "int8"), [300]),
        (Field("x", "int64"), [1.5]),
        (Field("x", "int64"), ["0x1F"]),
        (Field("x", "bool"), [2]),
        (Field("x", "date"), [20240101]),
        (Field("x", "date"), [datetime.datetime(2024, 1, 1, 12)]),
        (Field("x", "timestamp", "us", "UTC"), [datetime.datetime(2024, 1, 1)]),
    ],
)
def test_lossy_cast_is_rejected(field, values):
    with pytest.raises(InputError, match="'x'"):
        field.cast_column(values)
