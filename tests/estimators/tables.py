"""A table with every column type, and labels that depend on several of the columns."""

import numpy as np
import pandas as pd


def make_people(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count),
            "height": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(170, 10, row_count)),
            "job": rng.choice(np.array(["cook", "nurse", "pilot", "smith", None]), row_count),
            "size": pd.Categorical(rng.choice(["S", "M", "L"], row_count), ["S", "M", "L"], ordered=True),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1000, row_count), "D"),
            "member": rng.random(row_count) < 0.5,
        }
    )
    amount = frame.age / 20 + 2 * (frame.job == "pilot") + (frame["size"] == "L") + (frame.joined > "2021-06-01")
    return frame, pd.Series(np.where(amount > 3.7, "high", "low"), name="pay"), amount.rename("amount")
