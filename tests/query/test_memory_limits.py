"""Batches, segments and command-line output are sized by bytes."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bpformat as bp
from bpformat.cli import main, query_output
from bpformat.core import sizes
from bpformat.layouts.registry import open_dataset_file
from bpformat.search import quantiles, searcher
from bpformat.tables import chunks

ROW_COUNT, TEXT_BYTES, LIMIT = 600, 1000, 50_000


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=list("abc"))
    text = [None if row % 50 == 0 else f"{row:04}" * int(rng.integers(TEXT_BYTES // 4)) for row in range(ROW_COUNT)]
    return frame.assign(y=frame.a + frame.b, text=text, repeated=["x" * 200, "y" * 300] * (ROW_COUNT // 2))


def compress_table(table, path, **options):
    bp.compress(table, path, target="y", keep=["text", "repeated"], trees=8, depth=4, **options).close()
    return path


def list_batch_sizes(path):
    file = open_dataset_file(path, 1)
    batch_sizes = [sum(column.nbytes for column in batch.columns) for batch in file.open_row_source().iter_batches()]
    file.close()
    return batch_sizes


def collect_frames(monkeypatch, *arguments):
    frames = []
    monkeypatch.setattr(query_output, "write_frames", lambda iterator, *_, **__: frames.extend(iterator))
    assert main(list(map(str, arguments))) == 0
    return frames


def test_segments_are_limited_by_bytes_independently_of_chunks(table, tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_SEGMENT_COLUMN_BYTES", LIMIT)
    path = compress_table(table, tmp_path / "a.bitpaths", threads=1)
    monkeypatch.setattr(chunks, "_MAX_CHUNK_ROWS", 37)
    assert compress_table(table, tmp_path / "b.bitpaths", threads=2).read_bytes() == path.read_bytes()
    assert LIMIT <= max(list_batch_sizes(path)) < LIMIT + 2 * TEXT_BYTES
    bp.delete(path, 0)
    bp.compact(path)
    assert max(list_batch_sizes(path)) < LIMIT + 2 * TEXT_BYTES
    with bp.open(path) as dataset:
        assert dataset.kept["text"].fillna("-").tolist() == table["text"][1:].fillna("-").tolist()


@pytest.mark.parametrize("layout", ["mapped", "hdf5"])
def test_read_batches_are_limited_by_bytes(table, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(sizes, "MAX_BATCH_BYTES", LIMIT)
    monkeypatch.setattr(sizes, "MAX_CHUNK_COLUMN_BYTES", 2 * LIMIT)
    path = compress_table(table, tmp_path / "a.bitpaths", layout=layout)
    assert max(list_batch_sizes(path)) < LIMIT + 2 * TEXT_BYTES
    with bp.open(path) as dataset:
        assert dataset.kept["text"].fillna("-").tolist() == table["text"].fillna("-").tolist()


def test_table_chunks_shrink_only_for_long_rows():
    assert chunks.compute_chunk_rows(5, 40) == chunks.compute_chunk_rows(5)
    assert 1 << 24 < chunks.compute_chunk_rows(5, 10_000) * 10_000 < 1 << 26


@pytest.mark.parametrize(
    "arguments",
    [
        ["neighbors", "QUERIES", "--radius", "400", "--carry", "repeated"],
        ["neighbors", "QUERIES", "-k", "300"],
        ["neighbors", "QUERIES", "--ties", "all", "--metric", "leaf", "-k", "200"],
        ["neighbors", "-k", "3"],
        ["decode"],
        ["decode", "--ids", ",".join(map(str, range(400, 0, -1)))],
    ],
    ids=["radius", "large-k", "ties", "self", "decode", "decode-ids"],
)
def test_command_output_is_limited_by_bytes(table, tmp_path, monkeypatch, arguments):
    table[:8].to_parquet(query_path := tmp_path / "queries.parquet")
    command, *options = [query_path if argument == "QUERIES" else argument for argument in arguments]
    path = compress_table(table, tmp_path / "a.bitpaths")
    expected = pd.concat(collect_frames(monkeypatch, command, path, *options), ignore_index=True)
    monkeypatch.setattr(sizes, "MAX_BATCH_BYTES", LIMIT)
    monkeypatch.setattr(searcher, "MAX_BATCH_HITS", 1000)
    frames = collect_frames(monkeypatch, command, path, *options)
    assert max(pa.Table.from_pandas(frame).nbytes for frame in frames) < 1.2 * LIMIT
    pd.testing.assert_frame_equal(pd.concat(frames, ignore_index=True), expected)


def test_probability_output_is_limited_by_bytes(table, tmp_path, monkeypatch):
    table = table.assign(y=[f"class {row % 200}" for row in range(ROW_COUNT)])
    table.to_parquet(query_path := tmp_path / "queries.parquet")
    path = compress_table(table, tmp_path / "a.bitpaths", task="classification")
    monkeypatch.setattr(sizes, "MAX_BATCH_BYTES", LIMIT)
    frames = collect_frames(monkeypatch, "predict", path, query_path, "--proba")
    assert max(frame.nbytes for frame in frames) < 1.2 * LIMIT
    with bp.open(path) as dataset:
        np.testing.assert_array_equal(
            pa.concat_tables(frames).to_pandas().filter(like="proba_"), dataset.predict_proba(table)
        )


@pytest.mark.parametrize(("trees", "depth", "k"), [(1, 1, 5), (12, 6, 1500)], ids=["large-slots", "many-slots"])
def test_quantiles_hold_few_hits_at_once(tmp_path, monkeypatch, trees, depth, k):
    matrix = np.random.default_rng(0).normal(size=(3000, 4))
    options = {"target": matrix.sum(axis=1), "trees": trees, "depth": depth, "threads": 1}
    with bp.compress(matrix, tmp_path / "a.bitpaths", **options) as dataset:
        expected = dataset.predict_quantiles(matrix[:500], [0.1, 0.9], k)
        monkeypatch.setattr(searcher, "MAX_BATCH_HITS", 10_000)
        monkeypatch.setattr(quantiles, "MAX_BATCH_HITS", 10_000)
        tracemalloc.start()
        actual = dataset.predict_quantiles(matrix[:500], [0.1, 0.9], k)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    np.testing.assert_array_equal(actual, expected)
    assert peak_bytes < (5e6 if k == 5 else 45e6)


def test_radius_search_splits_a_batch_with_many_hits(tmp_path, monkeypatch):
    matrix = np.random.default_rng(0).normal(size=(2000, 4))
    with bp.compress(matrix, tmp_path / "a.bitpaths", trees=12, depth=6, threads=1) as dataset:
        expected = np.concatenate(dataset.radius_neighbors(matrix[:200], 400)[1])
        monkeypatch.setattr(searcher, "MAX_BATCH_HITS", 10_000)
        engine = dataset._engine
        batches = list(engine.iter_within(engine.plan(), dataset.encode(matrix[:200]), 400))
    assert max(len(batch.rows) for batch in batches) <= 10_000
    np.testing.assert_array_equal(np.concatenate([batch.rows for batch in batches]), expected)
