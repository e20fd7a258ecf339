"""Small tables and files for the tests of append, delete and compact."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import bpformat as bp


def make_table(row_count, seed=0, **extra_columns):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd"))
    return frame.assign(
        **{"y": np.where(frame.a + frame.b + rng.normal(size=row_count) > 0, "yes", "no")} | extra_columns
    )


@functools.cache
def fit_forest(trees=7, depth=5):
    with tempfile.TemporaryDirectory() as directory:
        return bp.compress(make_table(500), Path(directory, "f.bitpaths"), target="y", trees=trees, depth=depth).forest


def write_file(path, frame, **options):
    bp.compress(frame, path, **{"target": "y", "forest": fit_forest(), "threads": 1} | options).close()
    return path


def read_state(path):
    """Verify a file, and return its ids, labels and codes."""
    bp.verify(path)
    with bp.open(path, threads=1) as dataset:
        return dataset.ids.tolist(), dataset.labels.tolist(), dataset.codes().tobytes()
