"""The classes of appended labels."""

import unicodedata

import pytest

import bpformat as bp
from bpformat.cli import main
from tests.api.update_samples import make_table, write_file


def test_each_new_class_is_reported_with_its_near_match(tmp_path, capsys):
    path = write_file(tmp_path / "t.bitpaths", make_table(10, y=["bad", "very good"] * 5))
    for labels, expected in [
        (["bad", "very good"], None),
        (["Very  Good", "fair", "bad"], "new classes 'Very  Good' (similar to 'very good'), 'fair';"),
    ]:
        make_table(len(labels), y=labels).to_csv(tmp_path / "new.csv", index=False)
        assert main(["append", str(path), str(tmp_path / "new.csv")]) == 0
        output = " ".join(capsys.readouterr().err.split())
        assert " ".join(expected.split()) in output if expected else "new class" not in output


@pytest.mark.parametrize(("stored_form", "appended_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_label_takes_stored_unicode_form(tmp_path, stored_form, appended_form):
    path = write_file(tmp_path / "t.bitpaths", make_table(2, y=[unicodedata.normalize(stored_form, "café"), "tea"]))
    expected = bp.open(path).classes.tolist()
    bp.append(path, make_table(1, y=unicodedata.normalize(appended_form, "café")))
    assert bp.open(path).classes.tolist() == expected


@pytest.mark.parametrize(
    ("stored", "appended"), [("csv", "bool"), ("text", "bool"), ("bool", "csv"), ("bool", "text"), ("text", "csv")]
)
def test_boolean_labels_in_any_form_are_two_classes(tmp_path, stored, appended):
    tables = {"bool": make_table(4, y=[True, False] * 2), "text": make_table(4, y=["TRUE", "FALSE"] * 2)}
    tables["text"].to_csv(tmp_path / "t.csv", index=False)
    tables["csv"] = tmp_path / "t.csv"
    path = write_file(tmp_path / "t.bitpaths", tables[stored])
    expected = bp.open(path).labels.tolist() * 2
    bp.append(path, tables[appended])
    assert bp.open(path).labels.tolist() == expected
