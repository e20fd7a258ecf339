"""The golden files that use an extension are marked, and cover each kind of chunk."""

from unittest import mock

import h5py
import numpy as np
import pytest
import scipy.sparse

import bpformat as bp
from spec import reference_reader
from spec.reference_reader.archive import values
from spec.reference_reader.archive.values_header import DICTIONARY, GRID, parse_column
from spec.reference_reader.container import Container
from tests.api.lossless_samples import make_arrow_table
from tests.conformance.golden_files import DATASETS, EXPECTED, GOLDEN


@pytest.mark.parametrize("name", [name for name in DATASETS if (GOLDEN / name).is_file()])
def test_only_files_with_extensions_have_flag_or_version(name):
    extension_keys = {"source_types", "missing_labels", "matrix_rule", "extended_chunks", "patches"}
    has_extension = bool(DATASETS[name].keys() & extension_keys)
    has_extension |= "blend" in DATASETS[name]["queries"][0]
    if name.endswith(".h5"):
        with h5py.File(GOLDEN / name) as file:
            assert file.attrs["version"] == (3 if has_extension else 1)
    else:
        assert Container((GOLDEN / name).read_bytes()).find_current_commit().reader_flags == 2 * has_extension


@pytest.mark.parametrize(
    ("case", "expected_keys", "chunk_count"),
    [
        ("lossless", {"rows", "ids", "values"}, 2),
        ("stacked_lossless", {"rows", "ids", "values"}, 1),
        ("partly_lossless", {"rows", "ids", "values", "codes"}, 3),
        ("long_text", {"rows", "ids", "values", "codes"}, 2),
        ("matrix_rule", {"ids", "labels", "codes"}, 1),
    ],
)
def test_archive_has_expected_chunk_keys(case, expected_keys, chunk_count):
    chunks = Container((GOLDEN / f"{case}.archive.bitpaths").read_bytes()).manifest["chunks"]
    assert list(map(set, chunks)) == [expected_keys] * chunk_count


@pytest.mark.parametrize("name", EXPECTED["matrix_rule"]["files"])
def test_absent_sparse_entries_are_missing(name):
    queries = DATASETS[name]["queries"]
    entries = [
        (cell, row, column)
        for row, query in enumerate(queries)
        for column, cell in enumerate(query["row"].values())
        if cell is not None
    ]
    cells, *coordinates = zip(*entries, strict=True)
    matrix = scipy.sparse.csr_array((cells, coordinates), (len(queries), 2))
    with bp.open(GOLDEN / name) as ds:
        assert [code.tobytes().hex() for code in ds.encode(matrix)] == [query["code"] for query in queries]


def test_patched_file_has_expected_patch_count():
    [segment] = Container((GOLDEN / "patched.bitpaths").read_bytes()).manifest["segments"]
    assert len(segment["labels"][0]["patches"]) == EXPECTED["patched"]["patches"]


def test_integer_matrix_is_rounded_to_float32():
    exact, rounded = EXPECTED["float32_rule"]["queries"]
    with bp.open(GOLDEN / "float32_rule.archive.bitpaths") as ds:
        assert ds.encode(np.array([[rounded["row"]["n"]]])).tobytes().hex() == exact["code"] != rounded["code"]


@pytest.mark.parametrize("name", [name for name, expected in DATASETS.items() if "field_metadata" in expected])
def test_field_metadata_is_restored(name):
    [(column, expected)] = DATASETS[name]["field_metadata"].items()
    with bp.open(GOLDEN / name) as ds:
        metadata = ds.to_arrow().field(column).metadata
    assert {key.decode(): value.decode() for key, value in metadata.items()} == expected


def test_coded_values_cover_each_kind_of_model():
    with mock.patch.object(values, "parse_column", wraps=values.parse_column) as parse_spy:
        reference_reader.read(GOLDEN / "coded_values.archive.bitpaths")
    columns = [parse_column(*call.args) for call in parse_spy.call_args_list]
    for attribute in ("key", "mode", "match", "exception_count", "has_nulls", "is_float32"):
        assert any(getattr(column, attribute) for column in columns), attribute
    numeric_columns = [column for column in columns if column.is_numeric]
    assert {column.storage for column in numeric_columns} == {DICTIONARY, GRID}
    assert {view for column in numeric_columns for view, _, _ in column.outputs} == {1, 2, 3}


@pytest.mark.parametrize("layout", ["mapped", "archive"])
def test_reference_reader_matches_library_on_newly_trained_lossless_file(tmp_path, layout):
    table, path = make_arrow_table(0, row_count=40), tmp_path / "new.bitpaths"
    with bp.compress(table, path, target="label", id="key", lossless=True, trees=8, depth=4, layout=layout) as ds:
        expected_codes = ["".join(f"{byte:08b}" for byte in code) for code in ds.codes()]
    rows = reference_reader.read(path).rows
    assert [row.code for row in rows] == expected_codes
    assert [row.id for row in rows] == table["key"].to_pylist()
