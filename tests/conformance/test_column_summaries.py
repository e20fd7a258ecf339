"""Both readers against `spec/columns.md`: the golden files, and defects that have valid checksums."""

import pytest

import bpformat as bp
from spec import reference_reader
from tests.conformance.generators.container_edits import edit_container
from tests.conformance.golden_files import DATASETS, EXPECTED, GOLDEN

SUMMARIES = EXPECTED["summaries"]


@pytest.mark.parametrize("name", SUMMARIES["files"])
def test_golden_file_has_expected_summaries(name):
    reference = reference_reader.read(GOLDEN / name)
    assert [[column.name, column.role, column.missing] for column in reference.columns] == SUMMARIES["columns"]
    with bp.open(GOLDEN / name) as dataset:
        columns = dataset.info()["columns"]
    for column, (column_name, role, missing_count) in zip(columns, SUMMARIES["columns"], strict=True):
        assert (column["name"], column["role"]) == (column_name, role)
        assert column.get("missing_rate") == (None if missing_count is None else missing_count / len(SUMMARIES["rows"]))
    assert [column["class_counts"] for column in columns if column["role"] == "target"] == SUMMARIES["class_counts"]


@pytest.mark.parametrize("name", EXPECTED["partial"]["files"])
def test_golden_file_has_partial_summaries(name, tmp_path):
    bp.convert(GOLDEN / name, tmp_path / "copy.bitpaths").close()
    for path in GOLDEN / name, tmp_path / "copy.bitpaths":
        columns = reference_reader.read(path).description.columns
        assert (columns["partial"], columns["sample"]) == (True, EXPECTED["partial"]["partial"])


@pytest.mark.parametrize("name", EXPECTED["optional_keys"]["files"])
def test_golden_file_has_unsampled_missing_feature(name, tmp_path):
    with bp.convert(GOLDEN / name, tmp_path / "copy.bitpaths") as dataset:
        assert [column.get("missing_rate") for column in dataset.info()["columns"]] == [0, 0, None]
    for path in [tmp_path / "copy.bitpaths", *[GOLDEN / name] * name.endswith(".bitpaths")]:
        assert reference_reader.read(path).description.unsampled_missing == DATASETS[name]["unsampled_missing"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("columns", 3),
        ("columns.order", []),
        ("columns.order.7", ["secret"]),
        ("columns.order.0", -1),
        ("columns.order.2", -1),
        ("columns.order.2", 99),
        ("columns.sample", 0),
        ("columns.partial", 1),
        ("columns.statistics", [None]),
        ("columns.statistics.0.0", 31),
        ("columns.statistics.0.0", -1),
        *(("columns.statistics.0.1", text) for text in ("2 1", "1", "1 inf", "1 x", "1*0 2 3", "1*999999999999")),
        ("columns.statistics.2.1", [1]),
        ("unsampled_missing", [99]),
        ("class_counts", []),
        ("class_counts.0.0.1", 1000),
        ("class_counts.0.0.0", 5),
    ],
)
def test_invalid_summary_is_corruption(key, value, tmp_path):
    path = tmp_path / "invalid"
    path.write_bytes(edit_container((GOLDEN / "summaries.bitpaths").read_bytes(), {f"description.{key}": value}))
    with pytest.raises(bp.CorruptFileError):
        bp.verify(path)
    with pytest.raises(reference_reader.CorruptFileError):
        reference_reader.read(path)
