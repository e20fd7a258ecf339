"""The rules of the format's extensions that a file with valid checksums can violate."""

import pyarrow as pa
import pytest

import bpformat as bp
from spec import reference_reader
from tests.conformance.generators.container_edits import set_nested_value
from tests.conformance.golden_files import GOLDEN
from tests.corruption.mutations import disassemble_file


def write_edited_file(name, changes, directory):
    """Copy a golden file with `changes` applied. They map dotted paths to values."""
    components, assemble = disassemble_file(GOLDEN / name)
    for dotted_path, value in changes.items():
        set_nested_value(components, dotted_path, value)
    (path := directory / name).write_bytes(assemble(components))
    return path


def assert_rejected(path, message):
    with pytest.raises(bp.CorruptFileError, match=message):
        bp.verify(path)
    if path.suffix == ".bitpaths":
        with pytest.raises(reference_reader.CorruptFileError):
            reference_reader.read(path)


@pytest.mark.parametrize("name", ["lossless.bitpaths", "lossless.archive.bitpaths", "lossless.h5"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"description.lossless": 99}, "lossless"),
        ({"description.lossless": -1}, "lossless"),
        ({"description.missing_labels": 1}, "missing_labels"),
        ({"description.unsampled_missing": [999]}, "unsampled_missing"),
        ({"description.kept.0.6": "int16"}, "source type"),
        ({"description.kept.0.6": "list<item: int8>"}, "source type"),
        ({"description.kept.0.6": "decimal32(99, 0)"}, "source type"),
        ({"description.kept.9.6": "decimal32(9, 2000000000)"}, "source type"),
        ({"description.kept.0.6": 8}, "malformed"),
    ],
)
def test_invalid_description_is_rejected(tmp_path, name, changes, message):
    assert_rejected(write_edited_file(name, changes, tmp_path), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunks.0.rows": 0}, "row count"),
        ({"chunks.0.rows": 2**17 + 1}, "row count"),
        ({"description.rows": 21}, "do not contain 21 rows"),
        ({"chunks.0.labels": 0}, "unexpected keys"),
        ({"chunks.0.ids": 0}, "expected a section"),
        ({"description.lossless": 0, "description.columns": None}, "no codes"),
    ],
)
def test_invalid_extended_chunk_is_rejected(tmp_path, changes, message):
    assert_rejected(write_edited_file("lossless.archive.bitpaths", changes, tmp_path), message)


@pytest.mark.parametrize("name", ["partly_lossless.bitpaths", "partly_lossless.archive.bitpaths", "partly_lossless.h5"])
def test_undeclared_missing_label_is_rejected(tmp_path, name):
    assert_rejected(write_edited_file(name, {"description.missing_labels": False}, tmp_path), "label is missing")


@pytest.mark.parametrize(
    ("name", "dotted_path"),
    [("matrix_rule.archive.bitpaths", "schema.0.matrix_rule"), ("matrix_rule.h5", "schema.matrix_rule")],
)
@pytest.mark.parametrize("rule", ["absent_as_zero", 1, []])
def test_unknown_matrix_rule_is_rejected(tmp_path, name, dotted_path, rule):
    assert_rejected(write_edited_file(name, {dotted_path: rule}, tmp_path), "matrix rule")


@pytest.mark.parametrize("source_type", ["null", "fixed_size_binary[9]", "decimal128(5, 2)"])
def test_export_rejects_value_outside_source_type(tmp_path, source_type):
    path = write_edited_file("lossless.bitpaths", {"description.kept.3.6": source_type}, tmp_path)
    with bp.open(path) as ds, pytest.raises(bp.CorruptFileError, match="source type"):
        ds.to_arrow()


def test_export_rejects_nulls_of_excessive_width(tmp_path):
    path = write_edited_file("lossless.bitpaths", {"description.kept.5.6": "fixed_size_binary[999999999]"}, tmp_path)
    with bp.open(path) as ds, pytest.raises(bp.CorruptFileError, match="exceed"):
        ds.to_arrow()


@pytest.mark.parametrize("numeral", ["1e-2000000000", "5e-324"])
def test_export_rejects_decimal_with_excessive_exponent(tmp_path, numeral):
    table = pa.table({"x": [1.0, 2.0, 3.0], "amount": [numeral] * 3})
    bp.compress(table, path := tmp_path / "a.bitpaths", keep="amount", lossless=True, trees=1, depth=1).close()
    components, assemble = disassemble_file(path)
    components["description"]["kept"][0][6] = "decimal128(38, 5)"
    (edited_path := tmp_path / "edited.bitpaths").write_bytes(assemble(components))
    with bp.open(edited_path) as ds, pytest.raises(bp.CorruptFileError, match="not a numeral"):
        ds.to_arrow()


@pytest.mark.parametrize(
    "changes",
    [
        {"description.predictor": "knn"},
        {"description.predictor": "forest"},
        {"blend.0.0.k": []},
        {"blend.0.0.k.1": 1025},
        {"blend.0.0.classes": []},
        {"blend.0.0.classes.0.0": "absent"},
        {"blend.0.0.scales.0": 0.0},
        {"blend.0.0.intercepts": [0.0]},
        {"blend.0.0.intercepts.0": float("nan")},
        {"blend.0.0.coefficients.0": 1e300},
        {"blend.0.1": b"\0\0"},
    ],
)
def test_invalid_blend_is_rejected(tmp_path, changes):
    assert_rejected(write_edited_file("blend.bitpaths", changes, tmp_path), "blend|predictor")
