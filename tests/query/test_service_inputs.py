"""Conditions and updates in the forms that a case-based service passes them."""

import io
import warnings

import duckdb
import numpy as np
import pandas as pd
import pytest

import bpformat as bp


@pytest.fixture
def cases():
    return pd.DataFrame(
        {
            "case": list("abcd"),
            "region": ["north", "south", "east, upper", " north"],
            "opened": pd.date_range("2024-01-01", periods=4, tz="Europe/Oslo"),
            "amount": [1, 2, 3, 4],
            "income": [10, 20, 30, 40],
            "outcome": ["default", "default", "repaid", "repaid"],
        }
    )


@pytest.fixture
def path(cases, tmp_path):
    path = tmp_path / "cases.bitpaths"
    bp.compress(cases, path, target="outcome", id="case", keep=["region", "opened", "amount"], trees=2).close()
    return path


@pytest.mark.parametrize(
    ("condition", "expected_ids"),
    [
        ('region == "north"', "a"),
        ("region != 'north'", "bcd"),
        ("region=north, south", "ab"),
        ("region=east, upper", "c"),
        ('region="east, upper", " north"', "cd"),
        ("amount='1', 3", "ac"),
        ("opened=2024-01-02", "b"),
        ("opened>'2024-01-02 23:30'", "cd"),
        ("opened>2024-01-02T23:30Z", "d"),
    ],
)
def test_condition_accepts_quotes_spaces_and_local_times(path, condition, expected_ids):
    assert "".join(bp.open(path).to_pandas(where=condition)["case"]) == expected_ids


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("region=north and amount>1", "must have one comparison"),
        ("region=north|region=south", "must have one comparison"),
        ("opened>yesterday", r"needs a value of type timestamp\[.*Oslo\], got 'yesterday'"),
        ("amount=many", "needs a value of type int64, got 'many'"),
        (["region=north", np.ones(4, bool)], "only conditions"),
        ([np.ones(4, bool), "region=north"], "only conditions"),
    ],
)
def test_invalid_where_names_its_cause(path, where, message):
    with pytest.raises(bp.InputError, match=message):
        bp.open(path).to_arrow(where=where)


def test_kept_frame_and_its_columns_are_updates(path):
    kept = bp.open(path).kept
    bp.update_rows(path, kept[2:].assign(region="west"))
    bp.update_rows(path, kept["amount"][:1] + 8)
    assert bp.open(path).kept[["region", "amount"]].to_dict("list") == {
        "region": ["north", "south", "west", "west"],
        "amount": [9, 2, 3, 4],
    }


def test_kept_frame_updates_a_column_named_id(tmp_path):
    dataset = bp.compress({"x": [1, 2], "id": [5, 6]}, tmp_path / "a", keep="id", trees=1)
    bp.update_rows(tmp_path / "a", dataset.kept + 1)
    assert bp.open(tmp_path / "a").kept["id"].tolist() == [6, 7]


def test_pending_label_is_not_a_new_class(path, cases):
    with warnings.catch_warnings(action="error"):
        bp.append(path, cases[:1].assign(case="e", outcome=None), missing_labels="keep")
        bp.update_rows(path, {"case": "a", "outcome": None}, missing_labels="keep")
    assert bp.open(path).labels.tolist() == [None, "default", "repaid", "repaid", None]


@pytest.mark.parametrize(
    "operation",
    [
        bp.append,
        bp.update_rows,
        lambda path, table: bp.open(path).predict(table, match_on="region"),
        lambda path, table: bp.open(path).measure_drift(table),
        lambda path, table: bp.open(path).score_outliers(table),
    ],
)
def test_connection_is_usable_after_its_rows_are_rejected(path, operation):
    with duckdb.connect() as connection:
        with pytest.raises(bp.InputError) as error_info:
            operation(path, connection.sql("SELECT range AS x FROM range(10)"))
        assert connection.sql("SELECT 1").fetchall() == [(1,)], error_info


def test_file_object_cannot_be_updated(path):
    with pytest.raises(bp.InputError, match="Expected a path or a URL"):
        bp.delete(io.BytesIO(path.read_bytes()), "a")
