"""The types, errors, caches and command-line options of filters, and leave-one-out votes in special cases."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import bpformat as bp
from bpformat.cli import main
from bpformat.query import filters

GRADES = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
TABLE = pd.DataFrame(
    {
        "x": np.arange(12.0),
        "y": np.arange(12) // 6,
        "small": np.arange(-2, 10, dtype=np.int8),
        "day": [datetime.date(2024, 1, day) for day in range(1, 13)],
        "instant": pd.date_range("2024-01-01", periods=12, tz="UTC", unit="s"),
        "grade": pd.Series(["high", "low", "mid"] * 4, dtype=GRADES),
        "large": np.arange(12, dtype=np.uint64) + np.uint64(2**63),
        "ratio": [np.nan, -0.0, 0.0, 0.5] * 3,
    }
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("filters") / "a.bitpaths"
    bp.compress(TABLE, path, target="y", keep=list(TABLE)[2:], trees=4).close()
    return path


@pytest.fixture
def dataset(path):
    with bp.open(path) as dataset:
        yield dataset


@pytest.mark.parametrize(
    ("column", "value", "equal", "smaller"),
    [
        ("small", 300, [], range(12)),
        ("small", 1.0, [3], range(3)),
        ("small", 1.5, [], range(4)),
        ("small", -0.5, [], range(2)),
        ("small", np.inf, [], range(12)),
        ("small", "1", [3], range(3)),
        ("small", None, [], []),
        ("day", datetime.datetime(2024, 1, 3, 12), [], range(3)),
        ("day", "2024-01-03", [2], range(2)),
        ("instant", pd.Timestamp("2024-01-03 09:00", tz="Asia/Tokyo"), [2], range(2)),
        ("instant", pd.Timestamp("2024-01-03 00:00:00.5", tz="UTC"), [], range(3)),
        ("grade", "high", [0, 3, 6, 9], [1, 2, 4, 5, 7, 8, 10, 11]),
        ("large", 2**63 + 1, [1], [0]),
        ("ratio", 0, [1, 2, 5, 6, 9, 10], []),
        ("ratio", np.nan, [], []),
    ],
)
def test_query_value_is_compared_exactly(dataset, column, value, equal, smaller):
    for option, expected in [("match_on", equal), ("before", smaller)]:
        _, ids = dataset.kneighbors({"x": 0, column: value}, 12, **{option: column})
        assert sorted(ids[0]) == list(expected)
        _, ids = dataset.search(dataset.codes([0, 1]), 12, **{option: {column: value}})
        assert sorted(ids[1]) == list(expected)


def test_query_without_a_voter_has_a_missing_prediction(dataset):
    with pytest.warns(bp.Notice, match="no stored row that may vote"):
        predictions = dataset.predict({"x": [0, 0], "small": [99, 9]}, match_on="small")
    pd.testing.assert_extension_array_equal(predictions, pd.array([None, 1], "Int64"))


def test_empty_table_has_empty_results(dataset):
    assert dataset.kneighbors(TABLE[:0], match_on="grade", before="day")[1].shape == (0,)
    assert dataset.predict_proba(TABLE[:0], before="day").shape == (0, 2)
    assert dataset.precedents(TABLE[:0], with_prediction=True, with_conditions=True).shape == (0, 14)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match_on": "x"}, r"lossy feature 'x'; compress again, and name it in lossless="),
        ({"match_on": {"small": 1}}, "match_on must name columns"),
        ({"where": "x>3"}, "lossy feature 'x'"),
        ({"before": "dya"}, "before must name one of the stored columns id, y, small"),
        ({"before": ["day", "small"]}, "before must name one of"),
        ({"match_on": "small"}, "no column 'small'.*which match_on or before needs"),
        ({"before": "instant"}, "must contain timestamps with a time zone"),
        ({"where": "small"}, "COLUMN=VALUE"),
        ({"where": pc.field("x") > 3}, "cannot evaluate .* on the exactly stored columns"),
        ({"where": pc.field("small") + 3}, "boolean expression"),
        ({"where": pc.field(0) > 3}, "by name"),
    ],
)
def test_invalid_filter_is_rejected(dataset, options, message):
    with pytest.raises(bp.InputError, match=message):
        dataset.predict({"x": 0, "instant": datetime.datetime(2024, 1, 1)}, **options)


def test_search_needs_filter_values(dataset):
    with pytest.raises(bp.InputError, match="dict from columns to values"):
        dataset.search(dataset.codes(), match_on="small")
    with pytest.raises(bp.InputError, match="Expected 12 values"):
        dataset.search(dataset.codes(), before={"small": [1, 2]})


def test_export_takes_conditions(dataset):
    where = ["day>=2024-01-03", pc.field("grade") == "low", pc.field("ratio") < 1]
    assert dataset.to_arrow("small", where=where)["small"].to_pylist() == [5, 8]
    assert len(dataset.to_pandas(where=[])) == 12


def test_expressions_that_differ_inside_a_long_set_are_distinct(dataset):
    for value in (3, 4):
        where = pc.field("small").isin(pa.array([*range(20, 60), value, *range(60, 100)], pa.int8()))
        assert dataset.to_arrow("small", where=where)["small"].to_pylist() == [value]


def test_condition_is_evaluated_once_for_each_commit(tmp_path, monkeypatch):
    conditions, evaluate = [], filters.evaluate_condition
    monkeypatch.setattr(filters, "evaluate_condition", lambda *args: conditions.append(args[1]) or evaluate(*args))
    with bp.compress(TABLE[["x", "y"]], tmp_path / "a.bitpaths", target="y") as dataset:
        for _ in range(2):
            assert sorted(dataset.kneighbors({"x": 0}, where=pc.field("y") == 1)[1][0]) == list(range(6, 12))
        bp.delete(tmp_path / "a.bitpaths", [0, 6])
        dataset.refresh()
        assert sorted(dataset.kneighbors({"x": 0}, where=pc.field("y") == 1)[1][0]) == list(range(7, 12))
    assert len(conditions) == 2


def test_leave_one_out_with_several_targets_and_class_weights(tmp_path):
    table = TABLE[["x", "y"]].assign(z=list("aab") * 4)
    for index, options in enumerate([{"target": ["y", "z"]}, {"target": "z", "class_weight": "balanced"}]):
        with bp.compress(table, tmp_path / f"{index}.bitpaths", trees=3, depth=2, **options) as dataset:
            actual = np.array(dataset.predict_proba(k=3, recall=0.5))
            for row in range(12):
                expected = dataset.predict_proba(table[row : row + 1], 3, where=dataset.ids != row)
                np.testing.assert_allclose(actual[..., row : row + 1, :], expected)


def test_command_line_filters_use_the_read_options(path, tmp_path):
    (tmp_path / "q.csv").write_text("x,day,grade\n0,07/01/2024,low\n0,01/01/2024,low\n")
    query = [str(path), str(tmp_path / "q.csv"), "--date-format", "%d/%m/%Y", "--match-on", "grade", "--before", "day"]
    assert main(["neighbors", *query, "--with-prediction", "--with-conditions", "-o", str(tmp_path / "n.csv")]) == 0
    neighbors = pd.read_csv(tmp_path / "n.csv")
    assert neighbors[["row", "id", "prediction"]].to_numpy().tolist() == [[0, 1, 0], [0, 4, 0]]
    assert neighbors["shared_conditions"].str.startswith("x <= ").all()
    assert main(["predict", *query, "--explain", "-o", str(tmp_path / "p.parquet")]) == 0
    predictions = pd.read_parquet(tmp_path / "p.parquet")
    assert predictions["prediction"].isna().tolist() == [False, True]
    assert predictions["rule"][0] == bp.open(path).explain({"x": 0})


def test_command_line_leave_one_out(path, dataset, tmp_path):
    assert main(["predict", str(path), "--before", "day", "-k", "2", "--proba", "-o", str(tmp_path / "p.csv")]) == 0
    output = pd.read_csv(tmp_path / "p.csv")
    assert output["row_id"].tolist() == list(range(12))
    np.testing.assert_allclose(output[["proba_0", "proba_1"]], dataset.predict_proba(k=2, before="day"))


@pytest.mark.parametrize(("lossless", "expected"), [(False, [[0, 1], [0, 1], [], [3]]), (True, [[0], [1], [2], [3]])])
def test_text_cells_of_a_query_are_read_like_stored_cells(tmp_path, lossless, expected):
    (table := tmp_path / "t.csv").write_text("x,y,region\n0,a,east\n1,a, east\n2,b,?\n3,b,NA\n")
    with bp.compress(table, tmp_path / "a.bitpaths", target="y", keep="region", lossless=lossless) as dataset:
        assert list(map(sorted, dataset.kneighbors(table, match_on="region")[1])) == expected
