"""The golden probability trees with sampling bounds."""

import numpy as np
import pandas as pd

import bpformat as bp
from tests.conformance.arrow_conversion import build_table

TYPES = {
    "price": ["float64"],
    "ratio": ["float32"],
    "number": ["int16"],
    "day": ["timestamp", "s", "Europe/Paris"],
    "flag": ["bool"],
}


def generate_binned(stem, rng):
    """Bin a column on each kind of grid. All columns but `flag` have three bins, of the same 20 rows."""
    days = pd.date_range("2024-03-01", periods=60, tz="Europe/Paris", unit="s").asi8.tolist()
    ratios = sorted(float(np.float32(rng.random())) for _ in days)
    rows = [
        {"price": max(index - 19, 0) / 4, "ratio": ratio, "number": 10 * index, "day": day, "flag": index < 20}
        for index, (ratio, day) in enumerate(zip(ratios, days, strict=True))
    ]
    path = stem.with_suffix(".ptree")
    bp.ProbabilityTree.fit(build_table(rows, TYPES), min_count=20).save(path)
    # The bounds exclude the 5 most extreme rows at each end, so the outer bins have 15 points and the middle one 20.
    conditions = [
        [{"price": 0.0, "flag": True}, 1 / 3],
        [{"price": 0.0, "flag": False}, 0.0],
        [{"price": 0.25}, 1 / 3 / 20],
        [{"price": 0.3}, 0.0],
        [{"price": 8.75, "number": 540}, 1 / 3 / 15 / 15],
        [{"number": 550}, 0.0],
        [{"number": 205}, 0.0],
        [{"day": days[5]}, 1 / 3 / 15],
        [{"day": days[35]}, 1 / 3 / 20],
        [{"day": days[35] + 3600}, 0.0],
    ]
    return {"ptree": path.name, "columns": TYPES, "rows": len(rows), "min_count": 20, "conditions": conditions}


def generate_bounded(stem, rng):
    """Cover the keys that version 1 allows a reader to ignore: `replacement`, and `bounds` of an `interval` column."""
    types = {"number": ["int16"], "flag": ["bool"]}
    rows = [{"number": 10 * (index // 20), "flag": index < 40} for index in range(60)]
    path = stem.with_suffix(".ptree")
    table, bins = build_table(rows, types), {"number": [-5, 15, 25]}
    bp.ProbabilityTree.fit(table, columns=list(types), bins=bins, min_count=20).save(path)
    conditions = [[{"number": 10, "flag": True}, 2 / 3], [{"number": 10, "flag": False}, 0.0], [{"number": 20}, 1 / 3]]
    return {"ptree": path.name, "columns": types, "rows": len(rows), "min_count": 20, "conditions": conditions}


def generate_binned_times(stem, rng):
    """Cover version 3 in an exact tree: explicit bins of a temporal column."""
    types = {"day": ["date"]}
    rows = [{"day": 19_000 + index} for index in range(8)] + [{"day": None}] * 2
    path = stem.with_suffix(".ptree")
    bp.ProbabilityTree.fit(build_table(rows, types), bins={"day": 2}).save(path)
    conditions = [[{"day": 19_000}, 0.4], [{"day": 19_007}, 0.4], [{"day": None}, 0.2]]
    return {"ptree": path.name, "columns": types, "rows": len(rows), "min_count": 1, "conditions": conditions}


TREE_CASES = {"binned": generate_binned, "bounded": generate_bounded, "binned_times": generate_binned_times}
