"""Samples of intervals are ordered categoricals that pandas can write to Parquet."""

import numpy as np
import pandas as pd
import pytest

from bpformat import ProbabilityTree

TABLE = pd.DataFrame(
    {
        "number": np.where(np.arange(200) % 5, np.arange(200) / 7, np.nan),
        "time": pd.date_range("2024", periods=200, freq="h", tz="Europe/Paris"),
    }
)


@pytest.mark.parametrize(
    ("options", "intervals"), [({"bins": {"number": 3, "time": 2}}, None), ({"min_count": 20}, True)]
)
@pytest.mark.parametrize(
    "transform", [lambda rows: rows, lambda rows: rows[::2].copy(), lambda rows: pd.concat([rows, rows])]
)
def test_intervals_are_written_to_parquet_as_text(options, intervals, transform, tmp_path):
    sample = transform(ProbabilityTree.fit(TABLE, **options).sample(50, seed=0, intervals=intervals))
    sample.to_parquet(tmp_path / "rows.parquet")
    restored = pd.read_parquet(tmp_path / "rows.parquet")
    for name in TABLE:
        assert sample[name].cat.ordered and restored[name].cat.ordered
        assert set(map(type, sample[name].dropna())) == {pd.Interval}
        assert restored[name].isna().tolist() == sample[name].isna().tolist()
        assert restored[name].dropna().tolist() == list(map(str, sample[name].dropna()))
