import os

import numpy as np
import pandas as pd
import pytest

import bpformat as bp


def pytest_configure():
    # By default, scikit-learn's idle OpenMP threads spin, which takes CPU time from the other test processes.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def make_mixed_table(row_count, seed=0):
    """Generate a table with every column type, missing values, and a label that depends on several columns."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "size": rng.normal(size=row_count).round(3),
            "count": rng.integers(0, 9, row_count),
            "color": rng.choice(["red", "green", "blue", None], row_count),
            "flag": rng.random(row_count) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, row_count), "D"),
        }
    )
    table.loc[rng.random(row_count) < 0.1, "size"] = np.nan
    score = table["size"].fillna(0) + (table["color"] == "red") + table["count"] / 4 + (table["day"].dt.month > 5)
    return table.assign(label=np.array(["low", "mid", "top"])[np.digitize(score, [1.2, 2.4])])


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("BPFORMAT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def table():
    return make_mixed_table(1500)


@pytest.fixture(scope="session")
def new_rows():
    return make_mixed_table(200, seed=1)


@pytest.fixture(scope="session")
def mapped_path(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("mapped") / "mixed.bitpaths"
    bp.compress(table, path, target="label").close()
    return path
