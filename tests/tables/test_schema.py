import datetime
import subprocess
import sys
import warnings

import msgpack
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from bpformat.errors import CorruptFileError, InputError, Notice
from bpformat.tables.feature import Feature
from bpformat.tables.field import Field
from bpformat.tables.inference.profile import profile_table
from bpformat.tables.schema import Schema


def infer_schema(table, **options):
    with profile_table(table, **options) as profile:
        return Schema.from_record(msgpack.unpackb(msgpack.packb(profile.schema.to_record())))


def convert_table(schema, table, required_features=None):
    return np.concatenate(list(schema.iter_matrices(table, required_features)))


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "amount": rng.normal(size=40),
            "small": rng.normal(size=40).astype(np.float32),
            "count": rng.integers(0, 9, 40).astype(np.uint8),
            "color": rng.choice(["red", "green", "blue"], 40),
            "size": pd.Categorical(rng.choice(["S", "M", "L"], 40), ["S", "M", "L"], ordered=True),
            "member": rng.random(40) < 0.5,
            "seen": pd.to_datetime(rng.integers(0, 2**40, 40) * 1000, unit="ns", utc=True),
            "born": [datetime.date(2000, 1, 1) + datetime.timedelta(int(days)) for days in rng.integers(0, 999, 40)],
            "serial": 2**62 + rng.integers(0, 50, 40),
            "hash": np.uint64(2**63 - 20) + rng.integers(0, 50, 40).astype(np.uint64),
        }
    )


def test_encoding_preserves_the_order_of_values(frame):
    matrix = convert_table(infer_schema(frame), frame)
    for index, name in enumerate(frame):
        assert pd.Series(matrix[:, index]).rank().tolist() == frame[name].rank().tolist(), name


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame[frame.columns[::-1]].assign(extra=[[1]] * 40),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"color": "category", "size": str}),
        lambda frame: frame.astype(object).to_numpy(),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("list"),
        lambda frame: (chunk for chunk in (frame[:7], frame[7:][frame.columns[::-1]])),
        pa.Table.from_pandas,
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).lazy(),
    ],
)
def test_every_table_representation_gives_the_same_matrix(frame, convert):
    schema = infer_schema(frame)
    np.testing.assert_array_equal(convert_table(schema, convert(frame)), convert_table(schema, frame))


def test_single_dict_is_encoded_like_its_table_row(frame):
    schema = infer_schema(frame)
    for row, expected in zip(frame.to_dict("records"), convert_table(schema, frame), strict=True):
        python_row = {**row, "seen": row["seen"].to_pydatetime()}
        for variant in (row, python_row, {name: str(value) for name, value in python_row.items()}):
            np.testing.assert_array_equal(convert_table(schema, variant)[0], expected)


def test_dict_of_numeric_scalars_is_encoded_in_feature_order():
    row = {"c": np.float32(0.1), "a": 2**53 + 1, "extra": 7, "b": True, "d": float("nan")}
    schema = Schema.from_names("abcd")
    np.testing.assert_array_equal(convert_table(schema, row), [[2.0**53, 1, np.float32(0.1), np.nan]])
    with pytest.raises(InputError, match="no column 'd'"):
        convert_table(schema, {name: row[name] for name in "abc"})


def test_single_row_imports_neither_pandas_nor_arrow_compute(frame):
    record = infer_schema(frame[["amount", "color", "born", "member"]]).to_record()
    script = f"""
import sys, numpy
from bpformat.tables.schema import Schema
schema = Schema.from_record({record!r})
assert next(schema.iter_matrices(dict(amount=1, color="red", born="2001-01-01", member=None)))[0, 1] == 2
assert next(Schema.from_names(2).iter_matrices(numpy.array([[1, 2]]))).tolist() == [[1, 2]]
assert not {{"pandas", "pyarrow.compute"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_contiguous_float_array_is_not_copied():
    table = np.ones((5, 3), np.float32)
    assert np.shares_memory(next(Schema.from_names(3).iter_matrices(table)), table)


def test_sparse_matrix_is_densified_in_chunks():
    table = sparse.random_array((3000, 3000), density=0.001, format="coo", rng=np.random.default_rng(0))
    chunks = [chunk[:, [5, 9]] for chunk in Schema.from_names(3000).iter_matrices(table, [5, 9])]
    assert len(chunks) > 1
    np.testing.assert_array_equal(np.concatenate(chunks), table.tocsr()[:, [5, 9]].toarray())


def test_category_index_is_independent_of_the_query_categories():
    schema = infer_schema(pd.DataFrame({"x": ["a", "b", "c"]}))
    assert convert_table(schema, pd.DataFrame({"x": pd.Categorical(["c"])})).tolist() == [[2]]


def test_missing_values_are_not_categories():
    assert infer_schema(pd.DataFrame({"x": ["a", None, pd.NA, np.nan]})).features[0].categories == ("a",)


def test_unseen_categories_are_missing_and_reported_once():
    schema, chunk = infer_schema(pd.DataFrame({"x": ["a", "b"]})), pd.DataFrame({"x": ["z", "a", None]})
    with pytest.warns(Notice, match="2 in column 'x'") as caught:
        np.testing.assert_array_equal(convert_table(schema, iter([chunk, chunk]))[:3, 0], [np.nan, 0, np.nan])
    assert len(caught) == 1


def test_only_required_features_must_be_present_and_valid():
    schema = Schema.from_names(["age", "height", "weight"])
    assert convert_table(schema, pd.DataFrame({"age": [3], "height": ["tall"]}), [0])[0, 0] == 3
    with pytest.raises(InputError, match=r"no column 'age' \(closest: 'Age '\)"):
        convert_table(schema, {"Age ": 3}, [0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("amount", "tall"),
        ("amount", datetime.date.min),
        ("color", 2),
        ("seen", 5),
        ("seen", "2020-01-01"),
        ("member", "x"),
    ],
)
def test_value_of_the_wrong_type_is_rejected(frame, name, value):
    with pytest.raises(InputError, match=name):
        convert_table(infer_schema(frame), {**frame.to_dict("records")[0], name: value})


def test_unnamed_columns_match_with_or_without_the_target():
    table = np.array([[7, 0, 1, 2], [8, 1, 3, 4]])
    schema = infer_schema(table, id=0, target=1)
    for columns in ([0, 1, 2, 3], [0, 2, 3], [2, 3]):
        assert convert_table(schema, table[:, columns]).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(InputError, match="2 or 3 or 4"):
        convert_table(schema, table[:, :1])


def test_bin_edges_lie_strictly_between_non_adjacent_values():
    times = np.array(["2024-01-01T05:17", "2024-01-03T09:01", "2024-01-03T09:02"], "M8[s]")
    feature = infer_schema(pd.DataFrame({"t": times})).features[0]
    assert [str(threshold) for threshold in feature.decode_thresholds([0.5, 1.5]).to_pylist()] == [
        "2024-01-02 00:00:00",
        "2024-01-03 09:01:30",
    ]


def test_pruning_and_reordering_renumber_values(frame):
    schema = infer_schema(frame)
    before = convert_table(schema, frame)
    after = convert_table(schema.select_bin_edges({6: [3, 20]}).reorder_categories({3: [2, 0, 1]}), frame)
    np.testing.assert_array_equal(after[:, 6], np.searchsorted([3, 20], before[:, 6]))
    np.testing.assert_array_equal(np.array([2, 0, 1])[after[:, 3].astype(int)], before[:, 3])


def test_imported_model_keeps_its_category_codes():
    assert convert_table(Schema.from_names(["x"], {0: ["b", "a"]}), {"x": ["a", "b"]}).tolist() == [[1], [0]]


def test_representative_value_is_encoded_within_its_interval(frame):
    schema, rng = infer_schema(frame), np.random.default_rng(1)
    for feature, values in zip(schema.features, convert_table(schema, frame).T, strict=True):
        distinct = np.unique(values)
        bounds = np.array([-np.inf, *(distinct[1:] + distinct[:-1]) / 2, np.inf])
        low, high = bounds[np.sort([rng.choice(len(bounds), 2, replace=False) for _ in range(200)]).T]
        representatives = feature.to_pandas(feature.choose_representatives(low, high))
        assert representatives.dtype == frame[feature.name].dtype
        matrix = convert_table(Schema((feature,)), representatives.to_frame())[:, 0]
        assert ((low < matrix) & (matrix <= high)).all(), feature.name


def test_integer_feature_has_a_representative_between_consecutive_integers():
    feature = Feature(Field("x", "int64"), is_integer=True)
    assert feature.choose_representatives([1.2, np.nan], [1.8, np.nan]).to_pylist() == [1.5, None]
    assert feature.has_single_value([0.5, 0.5, -np.inf], [1.5, 2.5, 0.5]).tolist() == [True, False, False]


def test_corrupt_record_is_rejected_or_is_a_valid_schema(frame):
    packed, rng, rejected_count = (
        msgpack.packb(infer_schema(frame[:8], target="member").to_record()),
        np.random.default_rng(0),
        0,
    )
    for _ in range(1500):
        corrupted = bytearray(packed)
        corrupted[rng.integers(len(packed))] = rng.integers(256)
        try:
            record = msgpack.unpackb(corrupted)
        except ValueError:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                assert len(Schema.from_record(record).features) == 9
        except CorruptFileError:
            rejected_count += 1
    assert rejected_count > 100


def test_intervals_keep_their_order_as_categories():
    frame = pd.DataFrame({"band": pd.cut([1, 7, 50], [0, 5, 10, 100])})
    assert convert_table(infer_schema(frame), frame).tolist() == [[0], [1], [2]]
