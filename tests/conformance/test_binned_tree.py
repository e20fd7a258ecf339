"""Probability trees with sampling bounds: version 3, and the optional keys of version 1."""

import msgpack
import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from tests.conformance.arrow_conversion import build_table
from tests.conformance.golden_files import EXPECTED, GOLDEN, with_tolerance
from tests.probability.test_serialization import read_unpacked_document, write_with_valid_checksum


@pytest.mark.parametrize(("case", "version"), [("binned", 3), ("binned_times", 3), ("bounded", 1)])
def test_tree_has_expected_probabilities(case, version):
    expected = EXPECTED[case]
    tree, types = bp.open(GOLDEN / expected["ptree"]), expected["columns"]
    assert msgpack.unpackb((GOLDEN / expected["ptree"]).read_bytes())["version"] == version
    for cells, probability in expected["conditions"]:
        [given] = build_table([cells], {name: types[name] for name in cells}).to_pylist()
        assert tree.probability(given) == with_tolerance(probability)


def test_bounded_tree_is_sampled_without_replacement_and_within_bounds():
    sample = bp.open(GOLDEN / "bounded.ptree").sample(60, seed=0, intervals=False)
    assert sample["number"].dtype == "int16"
    assert sample.groupby("flag")["number"].agg(["size", "min", "max"]).to_numpy().tolist() == [
        [20, 20, 20],
        [40, 0, 10],
    ]


def test_binned_tree_has_expected_order_and_types():
    tree, types = bp.open(GOLDEN / "binned.ptree"), EXPECTED["binned"]["columns"]
    assert tree.columns[0] == "flag"
    assert list(tree.sample(1)) == list(types)
    assert tree.sample(1).dtypes.map(str).tolist() == [
        "float64",
        "float32",
        "int16",
        "datetime64[s, Europe/Paris]",
        "bool",
    ]


@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({}, 1),
        ({"bins": 2}, 1),
        ({"bins": 2, "min_count": 20, "columns": ["x", "flag"]}, 1),
        ({"bins": {"day": 2}}, 3),
        ({"min_count": 20, "columns": ["x"]}, 3),
        ({"bins": 3, "min_count": 20}, 3),
    ],
)
def test_file_has_the_lowest_possible_version(options, version, tmp_path):
    table = {"x": np.arange(100), "flag": np.arange(100) < 50, "day": pd.date_range("2024", periods=100)}
    bp.ProbabilityTree.fit(table, **options).save(tmp_path / "t.ptree")
    assert msgpack.unpackb((tmp_path / "t.ptree").read_bytes())["version"] == version


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (None, {"version": 1}, "header is malformed"),
        (None, {"order": [0, 1, 2, 3, 3]}, "header is malformed"),
        (None, {"replacement": 0}, "header is malformed"),
        ("number", {"step": 0}, "grid of column 'number'"),
        ("number", {"origin": 10}, "grid of column 'number'"),
        ("number", {"local": True}, "grid of column 'number'"),
        ("number", {"automatic": False}, "contradict its type"),
        ("number", {"field": ["text"]}, "numbers or times"),
        ("price", {"decimals": 22}, "grid of column 'price'"),
        ("price", {"buffers": {"data": np.array([0, 2, 1, 0, 1, 3.0]).tobytes()}}, "finite and increasing"),
        ("price", {"buffers": {"data": np.array([0, 1, 2, 0, 2, np.inf]).tobytes()}}, "finite and increasing"),
    ],
)
def test_invalid_order_and_bounds_are_rejected(name, changes, message, tmp_path):
    document = read_unpacked_document(GOLDEN / "binned.ptree")
    names = [column["name"] for column in document["columns"]]
    (document["body"]["columns"][names.index(name)]["bounds"] if name else document).update(changes)
    document["crc32"] = document.pop("crc32")  # It must follow any new key.
    write_with_valid_checksum(tmp_path / "t.ptree", document)
    with pytest.raises(bp.CorruptFileError, match=message):
        bp.open(tmp_path / "t.ptree")
