"""Small in-memory inputs give the same features, notices and errors as the chunked path."""

import datetime
import decimal
import pickle
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import pytest

from bpformat.errors import InputError, Notice
from bpformat.tables.feature import Feature
from bpformat.tables.field import Field
from bpformat.tables.io.resolve import resolve_table
from bpformat.tables.schema import Schema

DAY = datetime.datetime(2024, 3, 1)
MICROSECONDS = 1_709_251_200_000_000
FEATURES = [
    Feature(Field("number", "float64")),
    Feature(Field("comma", "float64"), text_format=","),
    Feature(Field("count", "int64")),
    Feature(Field("flag", "bool")),
    Feature(Field("text", "text"), ("a", "b c", "7", "true")),
    Feature(Field("word", "text"), ("a", "b")),
    Feature(Field("code", "int64"), (1, 7, 2**60 + 1)),
    Feature(Field("level", "float32"), (float(np.float32(0.1)), 7.0)),
    Feature(Field("switch", "bool"), (False, True)),
    Feature(Field("holiday", "date"), (7, 19_783)),
    Feature(Field("large", "int64"), bin_edges=np.array([5, 2**60, 2**60 + 1])),
    Feature(Field("unsigned", "uint64"), bin_edges=np.array([5 - 2**63, 0])),
    Feature(Field("day", "date"), bin_edges=np.array([19_782, 19_783])),
    Feature(Field("local", "timestamp", "ns"), bin_edges=np.array([-1, 0, 1]) + MICROSECONDS * 1000),
    Feature(Field("instant", "timestamp", "us", "UTC"), bin_edges=np.array([-1, 0]) + MICROSECONDS),
    Feature(Field("elapsed", "duration", "s"), bin_edges=np.array([6, 7])),
]
VALUE_GROUPS = [
    [1, 7, -3, 0],
    [2**60, 2**60 + 1, 2**60 + 2],
    [2**63, 2**64 - 1],
    [0.1, 7.0, -0.0, 1e30, np.inf],
    [np.float32(0.1), np.float32(7)],
    [np.int8(7), np.int8(-1)],
    [True, False],
    ["a", "b c", " b  c", "unseen", "", "NA", "?", "TRUE"],
    [np.str_("a"), np.str_("unseen")],
    ["7", "1.5", "1.234", "1e3", "-.5", "1152921504606846977"],
    ["1,5", "1_0", "12%"],
    [b"a"],
    ["2024-03-01", "2024-02-29", "2024-02-30"],
    ["2024-03-01 00:00:00", "2024-03-01 00:00:01"],
    ["2024-03-01T01:00:00+01:00"],
    [DAY.date()],
    [DAY, DAY + datetime.timedelta(microseconds=1)],
    [DAY.replace(tzinfo=datetime.UTC)],
    [pd.Timestamp(DAY).as_unit("ns"), pd.Timestamp(DAY) + pd.Timedelta(1)],
    [pd.Timestamp("2024-03-01 01:00", tz="Europe/Paris")],
    [np.timedelta64(7, "ns")],
    [decimal.Decimal("0.5")],
]


def record_outcome(convert: Callable[..., object], *arguments: object) -> tuple[object, list[str]]:
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", Notice)
        try:
            result = convert(*arguments)
        except InputError as error:
            result = str(error)
    return result, [str(notice.message).split(" (such as")[0] for notice in notices]


def convert_chunks(schema: Schema, table, required: list[int]) -> np.ndarray:
    return np.concatenate(list(schema.iter_matrices(resolve_table(table), required)))


def compare_paths(schema: Schema, table, required: list[int]) -> bool:
    """Return whether the row converter accepts `table`, after checking it against the chunked path."""
    actual, actual_notices = record_outcome(schema.get_row_converter(required).convert, table)
    if actual is None:
        assert not actual_notices
        return False
    expected, expected_notices = record_outcome(convert_chunks, schema, table, required)
    assert isinstance(actual, np.ndarray)
    assert isinstance(expected, np.ndarray), (table, expected)
    assert actual.flags.c_contiguous
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual[:, required], expected[:, required], str(table))
    assert actual_notices == expected_notices, table
    return True


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.name)
def test_values_match_chunked_path(feature):
    schema, generator, accepted_count = Schema((feature,)), np.random.default_rng(0), 0
    for group in VALUE_GROUPS:
        for value in group:
            accepted_count += compare_paths(schema, {feature.name: value, "extra": "x"}, [0])
        values = [group[index] for index in generator.integers(len(group), size=2)]
        values.append([None, np.nan, pd.NA, pd.NaT][generator.integers(4)])
        accepted_count += compare_paths(schema, [{feature.name: value} for value in values], [0])
        frame = pd.DataFrame({"extra": 0.5, feature.name: pd.Series(values[:2])})
        with_missing = frame.convert_dtypes().reindex([0, 1, 2])
        for table in (frame, with_missing, frame.astype("category").reindex([0, 1, 2])):
            accepted_count += compare_paths(schema, table, [0])
        for table in (frame[:1], with_missing[2:], frame[:1].astype("category").assign(label="x")):
            accepted_count += compare_paths(schema, table, [0])
    assert accepted_count + compare_paths(schema, {feature.name: None}, [0])


@pytest.mark.parametrize("names", [["a", "b", "c"], [0, 2, 3]])
@pytest.mark.parametrize("matrix_rule", ["", "integers_as_float32", "absent_as_missing"])
@pytest.mark.parametrize("categories", [None, (2**24 + 1, 2**24 + 3)])
def test_columns_match_chunked_path(names, matrix_rule, categories):
    features = [Feature(Field(name, "int64"), categories if name == names[1] else None) for name in names]
    schema, generator = Schema(tuple(features), (1,), (), matrix_rule), np.random.default_rng(0)
    accepted_count = 0
    for labels in (names, names[::-1], ["x", *names], names[:2], [*names, names[0]], [0, 1, 2], [0, 1, 2, 3], []):
        for required in ([0, 1, 2], [0, 1], [2], []):
            array = 2**24 + generator.integers(5, size=(generator.integers(1, 4), len(labels)))
            rows = [dict(zip(labels, row, strict=True)) for row in array.tolist()]
            frame = pd.DataFrame(array, columns=labels)
            arrays = [array.astype(dtype) for dtype in ("i8", ">f4", "f8", "?", "O", "U")]
            for table in (*arrays, array[:, ::-1], array.tolist(), rows, rows[0], frame, frame.iloc[0]):
                accepted_count += compare_paths(schema, table, required)
    assert accepted_count > 200


def test_common_inputs_are_accepted():
    schema = Schema(tuple(FEATURES[index] for index in (0, 2, 3, 4, 13)))
    row = {"label": "x", "text": "b c", "number": 1.5, "count": None, "flag": True, "local": DAY}
    frame = pd.DataFrame([row]).astype({"count": "Int64"})
    for table in (row, [row], frame, frame.astype({"text": "category"}), frame.iloc[0]):
        np.testing.assert_array_equal(schema.get_row_converter().convert(table), [[1.5, np.nan, 1, 1, 1]])
    restored = pickle.loads(pickle.dumps(schema))
    np.testing.assert_array_equal(restored.get_row_converter().convert(row), [[1.5, np.nan, 1, 1, 1]])


@pytest.mark.parametrize(
    "table",
    [{"number": [1.0]}, {"number": 1.0, "extra": [1]}, {"number": np.ones(1)}, {"number": 10**400}, [[1.0], []], []],
)
def test_columns_and_invalid_rows_need_chunked_path(table):
    assert Schema((FEATURES[0],)).get_row_converter().convert(table) is None
