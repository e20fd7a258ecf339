"""Ids, labels and kept columns are stored losslessly, and no other input value is stored."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import bpformat as bp

TABLE = pd.DataFrame({"a": np.arange(40.0) % 7, "sex": ["f", "m"] * 20, "y": ["hi", "hi", "lo", "lo"] * 10})
EMAILS = [f"user{index:02}@example.org" for index in range(40)]


@pytest.fixture
def compress(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda table, **options: bp.compress(table, "file", overwrite=True, **{"target": "y", "trees": 5} | options)


def get_stored_emails(dataset):
    metadata = dataset._engine.metadata
    columns = [*metadata.fields, *metadata.model.schema.features]
    return {value for column in columns for value in column.categories or () if "@" in str(value)}


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("role", ["keep", "id", "target"])
def test_unused_categories_are_not_stored(compress, role, ordered):
    table = TABLE.assign(email=pd.Categorical(EMAILS, ordered=ordered))[:10]
    assert get_stored_emails(compress(table, **{role: "email"})) == set(EMAILS[:10])


def test_unused_categories_of_features_and_label_arrays_are_not_stored(compress):
    table = TABLE.assign(email=pd.Categorical(EMAILS, ordered=True))[:10]
    assert get_stored_emails(compress(table, trees=50)) == set(EMAILS[:10])
    assert get_stored_emails(compress(TABLE[:10], target=table["email"])) == set(EMAILS[:10])


def test_short_ordered_categorical_keeps_unused_categories(compress):
    sizes = pd.Categorical(["S", "L"] * 20, ["S", "M", "L"], ordered=True)
    assert compress(TABLE.assign(size=sizes), keep="size").kept["size"].dtype == sizes.dtype


@pytest.mark.parametrize("source", ["file", ["file"]])
def test_convert_drops_category_of_deleted_row(compress, source):
    compress(TABLE.assign(email=pd.Categorical(EMAILS)), keep="email")
    bp.delete("file", 39)
    assert get_stored_emails(bp.convert(source, "other")) == set(EMAILS[:39])


def test_appended_targets_match_by_name(compress):
    table = TABLE.rename(columns={"sex": "z"})
    compress(table, target=["y", "z"])
    for target in (["z", "y"], table[["z", "y"]][:1]):
        bp.append("file", table[:1], target=target)
    bp.append("file", table[:1].rename(columns={"y": "other"}), target=["z", "other"])
    assert bp.open("file").labels[-3:].tolist() == [["hi", "f"]] * 3


def test_classes_that_differ_by_trailing_zero_stay_distinct(compress):
    TABLE.assign(y=["250.1", "250.10"] * 20).to_csv("table.csv", index=False)
    assert compress("table.csv", task="classification").classes.tolist() == ["250.1", "250.10"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *((text, text) for text in ("1E5", "1-", "1.123456789012345678", "12345678901234567.89")),
        *((text, float(text)) for text in ("1.10", "1e-05", "0.30000000000000004", "1.500000000000000000")),
    ],
)
def test_kept_text_is_parsed_as_number_only_if_lossless(compress, cell, expected):
    TABLE.assign(note=cell).to_csv("table.csv", index=False)
    assert compress("table.csv", keep="note").kept["note"][0] == expected


def test_kept_decimal_is_never_rounded(compress):
    assert compress(TABLE.assign(sum=Decimal("19.990000000000000000")), keep="sum").kept["sum"][0] == 19.99
    with pytest.raises(bp.InputError, match="too many digits"):
        compress(TABLE.assign(sum=Decimal("12345678901234567.89")), keep="sum")


@pytest.mark.parametrize("role", ["id", "keep"])
@pytest.mark.parametrize("cell", ["01234", "+44"])
def test_append_rejects_lossy_numeric_text(compress, role, cell):
    compress(TABLE.assign(zip=range(10_000, 10_040)), **{role: "zip"})
    TABLE[:1].assign(zip=cell).to_csv("new.csv", index=False)
    with pytest.raises(bp.InputError, match="would not preserve"):
        bp.append("file", "new.csv")


def test_drop_rejects_column_that_fitted_forest_tests(compress):
    forest = compress(TABLE, trees=50).forest
    with pytest.raises(bp.InputError, match="tests column 'sex'"):
        compress(TABLE, forest=forest, trees=None, drop="sex")
    assert len(compress(TABLE.assign(note=1), forest=forest, trees=None, drop="note")) == 40


@pytest.mark.parametrize("method_name", ["codes", "decode", "bounds", "ercp"])
def test_boolean_mask_is_rejected_as_ids(compress, method_name):
    dataset = compress(TABLE)
    with pytest.raises(bp.InputError, match="boolean mask"):
        getattr(dataset, method_name)(dataset.labels == "lo")
