"""A table whose label is a known function of its features, and datasets with each source of reference distributions."""

from dataclasses import replace

import numpy as np
import pandas as pd

import bpformat as bp
from bpformat.layouts.registry import open_dataset_file, write_dataset_file

FOREST_SHAPE = {"trees": 20, "depth": 6}
SOURCES = ("statistics", "codes", "exact values")


def make_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count),
            "income": rng.lognormal(10, 0.5, row_count),
            "rate": rng.choice([0.1, 0.3, 0.7], row_count).astype(np.float32),
            "balance": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
            "region": rng.choice(["north", "south", "east"], row_count, p=[0.5, 0.3, 0.2]),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 4, row_count), "D"),
        }
    )
    return table.assign(label=np.where(compute_risk(table) > 0, "bad", "good"))


def compute_risk(table):
    return (table["age"] - 50) / 20 - np.log(table["income"] / 22000) + (table["region"] == "south") - table["rate"]


def write_dataset(table, path, source="statistics", **options):
    """Without statistics, a lossy file is the same as one that release 1.0 wrote."""
    dataset = bp.compress(
        table, path, **{"target": "label", "lossless": source == "exact values"} | FOREST_SHAPE | options
    )
    if source == "statistics":
        return dataset
    dataset.close()
    stripped_path = path.with_suffix(".stripped")
    with open_dataset_file(path) as file:
        rows = file.open_row_source()
        metadata = replace(rows.metadata, columns=())
        write_dataset_file(stripped_path, "mapped", metadata, rows.iter_batches(), overwrite=False, threads=None)
    return bp.open(stripped_path)
