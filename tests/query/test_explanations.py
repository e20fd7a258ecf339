"""Rules for new rows, the optional columns of `precedents`, and the notice for a row without features."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest

import bpformat as bp


@pytest.fixture(scope="module")
def dataset(mapped_path):
    with bp.open(mapped_path) as dataset:
        yield dataset


def satisfies_condition(row, condition):
    name = re.search("size|count|color|flag|day", condition)[0]
    if pd.isna(row[name]) or condition.endswith("is missing"):
        return pd.isna(row[name]) and condition.endswith(("is missing", "(or missing)"))
    expression = re.sub(r"\d{4}-\d\d-\d\d [\d:.]+", r"Timestamp('\g<0>')", condition.removesuffix(" (or missing)"))
    return eval(expression.replace(" = ", " == "), {"Timestamp": pd.Timestamp, **row})


def test_new_row_has_the_rule_of_an_equal_stored_row(dataset, table):
    for row in (table[3:4], table.iloc[3], table.iloc[3].to_dict()):
        assert dataset.explain(row) == dataset.explain(3)
    with pytest.raises(bp.InputError, match="one id or one row, got 2 rows"):
        dataset.explain(table[:2])


def test_only_incomplete_features_may_be_missing(table, tmp_path):
    with bp.compress(table, tmp_path / "a.bitpaths", target="label", trees=4, depth=2) as dataset:
        bounds = dataset.bounds(range(60)).query("tested and may_be_missing and not must_be_missing")
        suffix_count = sum(dataset.explain(row).count("(or missing)") for row in range(60))
    assert 0 < suffix_count == bounds["column"].isin(["size", "color"]).sum() < len(bounds)


def test_rule_holds_for_a_new_row_with_a_missing_value(tmp_path):
    table = {"x": range(8), "y": list("aaaabbbb")}
    with bp.compress(table, tmp_path / "a.bitpaths", target="y", trees=1, depth=1) as dataset:
        assert dataset.explain({"x": None}).endswith("(or missing)")
        assert "missing" not in dataset.explain({"x": 0}) + dataset.explain({"x": 7})


def test_precedents_have_the_prediction_and_conditions_that_hold_for_both_rows(dataset, table, new_rows):
    chunks = [new_rows[:20], new_rows[20:50]]
    frame = dataset.precedents(chunks, 4, with_prediction=True, with_conditions=True)
    pd.testing.assert_frame_equal(
        frame.drop(columns=["prediction", "shared_conditions"]), dataset.precedents(new_rows[:50], 4)
    )
    assert frame["prediction"].tolist() == dataset.predict(new_rows[:50], 4).repeat(4).tolist()
    for query, neighbor, rule in frame[["row", "id", "shared_conditions"]].to_numpy():
        for row in (new_rows.iloc[query], table.iloc[neighbor]):
            assert all(satisfies_condition(row.to_dict(), condition) for condition in rule.split(" and ")), rule
    duplicate = dataset.precedents(table[:1], 1, with_conditions=True)
    assert duplicate["shared_conditions"][0] == dataset.explain(0).replace("\n", " ")


def test_row_without_any_tested_feature_gives_a_notice(dataset, table):
    with pytest.warns(bp.Notice, match="In 1 of 3 query rows, every feature that the forest tests is missing"):
        dataset.predict(table[:2].reindex(range(3)))
    with pytest.warns(bp.Notice, match="In 1 of 1 query rows"):
        dataset.kneighbors(dict.fromkeys(table))
    with warnings.catch_warnings(action="error"):
        assert len(dataset.predict(table[:2].assign(size=np.nan))) == 2
