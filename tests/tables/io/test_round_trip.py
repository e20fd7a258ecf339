"""Property: a random typed table, saved by each format's usual writer, arrives intact in every function."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bpformat as bp
from bpformat.tables.io.resolve import resolve_table

WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.tsv.gz": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.feather": lambda frame, path: frame.to_feather(path),
    "t.arrows": lambda frame, path: pl.from_pandas(frame).write_ipc_stream(path),
    "hive": lambda frame, path: frame.to_parquet(path, partition_cols=["y"]),
}


def make_random_frame(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(40, 80))
    columns = {
        "integer": pd.array(rng.integers(-(10**12), 10**12, row_count), "Int64"),
        "float": rng.normal(size=row_count).round(4),
        "flag": pd.array(rng.random(row_count) < 0.5, "boolean"),
        "text": rng.choice(["a,b", 'say "x"', "durée", "one\ntwo", "007"], row_count),
        "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, row_count), "s"),
    }
    frame = pd.DataFrame(columns).mask(rng.random((row_count, len(columns))) < 0.1)
    frame = frame.assign(key=rng.permutation(row_count), x=rng.random(row_count).round(3))
    frame["y"] = rng.choice(["no", "yes"], row_count)
    return frame[rng.permutation(frame.columns)], list(columns)


def list_values(frame):
    return {name: [None if pd.isna(value) else value for value in frame[name]] for name in frame}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(WRITERS)))
def test_random_table_arrives_intact(seed, name, tmp_path):
    frame, kept = make_random_frame(seed)
    source, path = tmp_path / name, tmp_path / "t.bitpaths"
    WRITERS[name](frame, source)
    assert sorted(resolve_table(source).names) == sorted(frame)
    assert list_values(bp.read_table(source).to_pandas().sort_values("key")) == list_values(frame.sort_values("key"))

    options = {"target": "y", "keep": ["key", *kept], "trees": 4}
    with bp.compress(source, path, **options) as dataset:
        assert len(dataset.predict(source)) == len(frame)
    bp.append(path, source)
    with bp.open(path) as dataset:
        expected = pd.concat([frame, frame])[["key", *kept]]
        assert list_values(dataset.kept.sort_values("key")) == list_values(expected.sort_values("key"))
    assert bp.ProbabilityTree.fit(source, columns=["y"]).root.counts == frame["y"].value_counts().tolist()
