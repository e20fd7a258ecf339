"""The rule of a stored row holds for a missing value that the column statistics did not sample."""

import numpy as np
import pytest

import bpformat as bp

OPTIONS = {"target": "y", "trees": 1, "depth": 1}


@pytest.mark.parametrize("is_directory", [False, True])
def test_rule_holds_for_an_appended_row(tmp_path, is_directory):
    bp.compress({"x": range(8), "y": list("aaaabbbb")}, tmp_path / "a.bitpaths", **OPTIONS).close()
    if is_directory:
        dataset = bp.open(tmp_path / "a.bitpaths")
        bp.compress({"x": range(8), "y": list("aaabbbbb")}, tmp_path / "b.bitpaths", target="y", forest=dataset.forest)
    path = tmp_path if is_directory else tmp_path / "a.bitpaths"
    assert "missing" not in bp.open(path).explain(0) + bp.open(path).explain(7)
    [row_id] = bp.append(path, {"x": [None], "y": ["a"]})
    bp.append(path, {"x": [1], "y": ["a"]})
    assert bp.open(path).explain(row_id).endswith("(or missing)")
    bp.compact(path)
    assert bp.open(path).explain(row_id).endswith("(or missing)")


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5"])
def test_rule_holds_for_a_row_outside_the_training_sample(tmp_path, layout):
    x = np.arange(300_000.0)
    table = {"x": np.where(x == 7, np.nan, x), "y": x > 150_000}
    dataset = bp.compress(table, tmp_path / "a", layout=layout, **OPTIONS)
    assert dataset.info()["columns"][0]["missing_rate"] == 0
    assert dataset.explain(7).endswith("(or missing)")
