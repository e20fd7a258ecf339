import numpy as np
import pandas as pd
import pytest

from bpformat.probability.tree import ProbabilityTree


@pytest.fixture
def residents():
    """Correlated columns of several types, with missing values."""
    rng = np.random.default_rng(0)
    age = rng.integers(0, 4, 1500)
    pay = np.minimum(age + rng.integers(0, 3, 1500), 4)
    return pd.DataFrame(
        {
            "age": pd.Categorical.from_codes(age, ["young", "adult", "middle", "old"], ordered=True),
            "town": rng.choice(np.array(["Ash", "Bay", "Cove", None]), 1500, p=[0.5, 0.3, 0.1, 0.1]).tolist(),
            "pay": pay.astype(np.uint8),
            "owns": (pay >= 2) & (rng.random(1500) < 0.7),
            "score": rng.choice([0.5, 0.7, np.nan], 1500).astype(np.float32),
        }
    )


@pytest.fixture
def small_tree():
    """A tree whose values contain matplotlib's math delimiter."""
    return ProbabilityTree.fit({"a": ["$x", "$x", "$x", "$x", "y$_$"], "b": [1, 1, 1, None, 2]})


@pytest.fixture
def all_types_table():
    times = pd.to_datetime(["2024-03-01 12:00:00.000000001", None, "1999-01-01 00:00:00.000000000"])
    return pd.DataFrame(
        {
            "id": [0, 1, 2],
            "big": np.array([2**64 - 1, 2**64 - 2, 0], np.uint64),
            "real": np.array([0.1, np.nan, -np.inf], np.float32),
            "flag": [True, False, True],
            "nullable": pd.array([1, None, -3], "Int16"),
            "text": ["é", None, ""],
            "objects": pd.Series(["a", None, "None"], dtype=object),
            "ordered": pd.Categorical(["low", None, "high"], ["low", "unused", "high"], ordered=True),
            "coded": pd.Categorical([5, 1, 5], [5, 1]),
            "time": times,
            "zoned": times.tz_localize("Europe/Warsaw"),
            "span": pd.to_timedelta([1, None, 3], unit="s"),
            "day": times.to_series().dt.date.where(times.notna(), None).tolist(),
            "empty": [np.nan] * 3,
            7: [1, 1, 2],
        }
    )
