"""Repeated calls of `precedents`, which use cached columns, give the results of a first call."""

import numpy as np
import pandas as pd
import pytest

import bpformat as bp

ROW_COUNT = 60


@pytest.mark.parametrize("layout", ["mapped", "archive"])
def test_repeated_precedents_match_first_call(tmp_path, layout):
    numbers = pd.Series(np.arange(ROW_COUNT))
    text, times = "t" + numbers.astype("str"), pd.to_datetime(numbers, unit="D")
    is_present = numbers > 5
    kept = {
        "integer": numbers,
        "sparse": numbers.astype(object).where(is_present, None),
        "nullable": numbers.astype("Int64").where(is_present),
        "float": (numbers / 2).where(is_present),
        "flag": is_present,
        "text": text.where(is_present),
        "object": text.astype(object),
        "arrow": numbers.astype("int64[pyarrow]"),
        "date": times.dt.date,
        "time": times,
        "zone": times.dt.tz_localize("UTC"),
    }
    table = pd.DataFrame({"x": numbers * 1.5, "key": text, "y": pd.Categorical(numbers % 3), **kept})
    path, queries = tmp_path / "table.bitpaths", [{"x": 0.0}, {"x": 80.0}]
    dataset = bp.compress(table, path, target="y", id="key", keep=list(kept), trees=4, layout=layout)
    expected_frames = [bp.open(path).precedents(query, k=3) for query in queries]
    for query, expected in list(zip(queries, expected_frames, strict=True)) * 6:
        actual = dataset.precedents(query, k=3)
        pd.testing.assert_frame_equal(actual, expected)
        actual.loc[:, ["integer", "float"]] = -1  # This must not reach the cache.
