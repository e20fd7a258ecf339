"""A plan that has answered some queries searches single rows with reused buffers. A batch is the oracle."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numba.core.compiler_lock import global_compiler_lock

import bpformat as bp

ROW_COUNT, QUERY_COUNT = 3000, 40


def create_table(target):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT + QUERY_COUNT, 4)), columns=list("abcd"))
    table.iloc[::3] = table.iloc[::3].clip(0, 0.01).round(2)  # Slots with many rows.
    signal = table["a"] + table["b"] * table["c"] + rng.normal(size=len(table)) / 2
    labels = {
        "classes": pd.cut(signal, [-np.inf, -1, 1, np.inf], labels=["low", "middle", "high"]).astype(str),
        "values": signal,
        "missing": signal.where(rng.random(len(table)) < 0.7),
    }
    return table.assign(y=labels[target], year=rng.integers(2000, 2020, len(table)), key=[f"k{i}" for i in table.index])


@pytest.fixture(scope="module")
def open_dataset(tmp_path_factory):
    def compress(target="classes", **options):
        table, path = create_table(target), tmp_path_factory.mktemp("single") / "rows.bitpaths"
        options = {"target": "y", "keep": ["year"], "id": "key", "trees": 21, "depth": 5} | options
        return bp.compress(table[QUERY_COUNT:], path, **options), table[:QUERY_COUNT][list("abcd")]

    return compress


@pytest.mark.parametrize(
    ("target", "file_options"),
    [
        ("classes", {}),
        ("classes", {"class_weight": "balanced"}),
        ("values", {}),
        ("missing", {"id": None, "drop": "key", "missing_labels": "keep"}),
    ],
)
def test_single_rows_equal_a_batch(open_dataset, target, file_options):
    ds, queries = open_dataset(target, **file_options)
    rows, codes = np.split(queries.to_numpy(), QUERY_COUNT), ds.encode(queries)
    for options in (
        {},
        {"metric": "leaf", "k": 1},
        {"metric": "ercp", "k": 128},
        {"where": "year<2003"},
        {"recall": 0.5},
    ):
        for method in (ds.predict, ds.predict_proba)[: 1 + (target == "classes")]:
            for weights in ("uniform", "distance"):
                expected = method(queries, weights=weights, **options)
                actual = np.concatenate([method(row, weights=weights, **options) for row in rows])
                np.testing.assert_array_equal(actual, expected)
        expected = ds.search(codes, **options)
        for results in (
            [ds.search(code, **options) for code in codes],
            [ds.kneighbors(row, **options) for row in rows],
        ):
            for actual, expected_array in zip(zip(*results, strict=True), expected, strict=True):
                np.testing.assert_array_equal(np.concatenate(actual), expected_array)
        np.testing.assert_array_equal(ds.predict(queries[:5], **options), ds.predict(queries, **options)[:5])
        np.testing.assert_array_equal(ds.search(codes[:5], **options)[1], expected[1][:5])
        expected = ds.precedents(queries[:8], **options)
        actual = pd.concat([ds.precedents(row, **options).assign(row=index) for index, row in enumerate(rows[:8])])
        pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected, check_categorical=False)


def test_too_many_ties_fall_back_to_a_batch(tmp_path):
    """All stored codes differ from the query's in every tree, so they tie under the leaf metric."""
    rng = np.random.default_rng(0)
    features = rng.random((6000, 12))
    ds = bp.compress(features, tmp_path / "ties.bitpaths", target=rng.random(6000), trees=2, depth=12, forest="extra")
    codes = rng.integers(256, size=(20, 3), dtype=np.uint8)
    expected_distances, expected_ids = ds.search(codes, 100, metric="leaf")
    assert (expected_distances[:, -1] == 2).any()
    for code, distances, ids in zip(codes, expected_distances, expected_ids, strict=True):
        np.testing.assert_array_equal(ds.search(code, 100, metric="leaf"), [[distances], [ids]])
    expected = ds.predict(features[:20], 100, metric="leaf")
    np.testing.assert_array_equal([ds.predict(row, 100, metric="leaf")[0] for row in features[:20]], expected)


def test_single_rows_equal_a_batch_in_several_segments(tmp_path, monkeypatch):
    monkeypatch.setattr("bpformat.layouts.mapped.merged_segment._MAX_MERGED_BYTES", 0)
    table, path = create_table("values").drop(columns=["key", "year"]), tmp_path / "segments.bitpaths"
    bp.compress(table[QUERY_COUNT:500], path, target="y").close()
    bp.append(path, table[500:2900])
    bp.append(path, table[2900:])
    bp.delete(path, np.arange(0, 2000, 7))
    ds, rows = bp.open(path), table[:QUERY_COUNT].drop(columns="y").to_numpy()
    assert len(ds._engine.row_reader.segments) > 1
    for k in (1, 10, 100):
        expected_labels, expected_neighbors = ds.predict(rows, k), ds.kneighbors(rows, k)
        np.testing.assert_array_equal([ds.predict(row, k)[0] for row in rows], expected_labels)
        np.testing.assert_array_equal(np.hstack([ds.kneighbors(row, k) for row in rows]), expected_neighbors)


def test_threads_share_a_plan(open_dataset):
    ds, queries = open_dataset("values")
    rows = list(queries.to_numpy(np.float32)) * 30
    expected = ds.predict(np.array(rows))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(np.concatenate(list(pool.map(ds.predict, rows))), expected)


def test_cached_plan_does_not_accept_invalid_options(open_dataset):
    ds, queries = open_dataset()
    ds.predict(queries, 1)
    for options in ({"k": 1.0}, {"k": True}, {"k": [1]}, {"k": 1, "metric": ["leaf"]}, {"k": 1, "recall": [1]}):
        with pytest.raises(bp.InputError, match="must be"):
            ds.predict(queries[:1], **options)


def test_prepared_plan_does_not_keep_a_closed_file_mapped(open_dataset):
    ds, queries = open_dataset()
    for row in queries.to_numpy():
        ds.predict(row), ds.precedents(row)
    index = weakref.ref(ds._engine.row_reader.segments[0].index)
    gc.disable()
    try:
        ds.close()
        assert index() is None
    finally:
        gc.enable()


def test_preparing_a_plan_does_not_wait_for_the_compiler(open_dataset):
    ds, queries = open_dataset()
    for row in queries.to_numpy():
        ds.kneighbors(row)
    with ThreadPoolExecutor(1) as pool, global_compiler_lock:
        distances, _ = pool.submit(ds.kneighbors, row, 3).result(timeout=60)
    np.testing.assert_array_equal(distances, ds.kneighbors(row)[0][:, :3])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_unhashable_value_is_converted_as_in_a_batch(tmp_path):
    ds = bp.compress({"text": list("ab") * 20, "y": [0, 1] * 20}, tmp_path / "text.bitpaths", target="y")
    with pytest.warns(bp.Notice):
        expected = ds.encode({"text": [np.timedelta64(1)] * 130})[:1]
    with pytest.warns(bp.Notice):
        np.testing.assert_array_equal(ds.encode({"text": np.timedelta64(1)}), expected)
