import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat.core import metadata
from tests.search import oracle


@pytest.fixture(scope="module", params=["mapped", "archive", "segments"])
def dataset(request, mapped_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("dataset") / "copy.bitpaths"
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "segments":
            patch.setattr(metadata, "_MAX_SEGMENT_ROWS", 333)
        return bp.convert(mapped_path, path, layout=request.param.replace("segments", "mapped"))


@pytest.fixture(scope="module")
def distances(mapped_path, new_rows):
    dataset = bp.open(mapped_path)
    return oracle.compute_distances(dataset.encode(new_rows), dataset.codes(), 50, 8)


def compress_columns(tmp_path, x, y, **options):
    return bp.compress(pd.DataFrame({"x": x, "y": y}), tmp_path / "small", target="y", overwrite=True, **options)


def test_neighbors_match_oracle(dataset, new_rows, distances):
    np.testing.assert_array_equal(dataset.kneighbors(new_rows), oracle.find_nearest(distances, 10))
    where = dataset.labels == "top"
    actual = dataset.search(dataset.encode(new_rows), 25, where=where)
    np.testing.assert_array_equal(actual, oracle.find_nearest(distances, 25, where))


def test_tree_metrics_match_distances_between_ercp_rows(dataset):
    nodes = dataset.ercp().astype(int)
    ercp_distances = np.add.outer(nodes[:40].sum(axis=1), nodes.sum(axis=1)) - 2 * (nodes[:40] @ nodes.T).toarray()
    leaf_distances = oracle.compute_distances(dataset.codes()[:40], dataset.codes(), 50, 8, "leaf")
    for metric, expected in [("ercp", ercp_distances), ("leaf", leaf_distances)]:
        np.testing.assert_array_equal(
            dataset.search(dataset.codes()[:40], metric=metric), oracle.find_nearest(expected, 10)
        )


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_votes_and_precedents_match_oracle(dataset, new_rows, distances, weights):
    vote_weights = oracle.compute_vote_fractions(distances, 7, weights)
    expected = vote_weights @ (dataset.labels[:, None] == dataset.classes)
    np.testing.assert_allclose(dataset.predict_proba(new_rows, 7, weights=weights), expected, atol=1e-12)
    assert (dataset.predict(new_rows, 7, weights=weights) == dataset.classes[expected.round(9).argmax(axis=1)]).all()
    voters = dataset.precedents(new_rows, 7, weights=weights, ties="all")
    assert list(voters) == ["row", "rank", "id", "distance", "weight", "label"]
    np.testing.assert_allclose(voters["weight"], vote_weights[voters["row"], voters["id"]])
    np.testing.assert_allclose(voters.groupby("row")["weight"].sum(), 1)
    assert (voters["label"] == dataset.labels[voters["id"]]).all()


def test_radius_is_inclusive(dataset, new_rows, distances):
    actual_distances, actual_ids = dataset.radius_neighbors(new_rows, 20)
    all_neighbors = zip(*oracle.find_nearest(distances, len(dataset)), strict=True)
    expected_ids = [ids[query_distances <= 20].tolist() for query_distances, ids in all_neighbors]
    assert [ids.tolist() for ids in actual_ids] == expected_ids
    assert np.concatenate(actual_distances).max() == 20


def test_kneighbors_graph_excludes_query_row(dataset):
    self_penalty = 999 * np.eye(100, len(dataset), dtype=int)
    pairwise_distances = oracle.compute_distances(dataset.codes()[:100], dataset.codes(), 50, 8) + self_penalty
    graph = dataset.kneighbors_graph(k=3, mode="distance")
    assert graph.shape == (1500, 1500)
    actual = graph.data[:300].reshape(100, 3), graph.indices[:300].reshape(100, 3)
    np.testing.assert_array_equal(actual, oracle.find_nearest(pairwise_distances, 3))


def test_encode_accepts_dict_rows_and_any_column_order(dataset, new_rows):
    codes = dataset.encode(new_rows)
    np.testing.assert_array_equal(dataset.encode(new_rows[new_rows.columns[::-1]]), codes)
    np.testing.assert_array_equal([dataset.encode(row)[0] for row in new_rows.to_dict("records")], codes)


def test_empty_query_returns_empty_results(dataset, new_rows):
    assert dataset.predict(new_rows[:0]).shape == (0,)
    assert dataset.predict_proba(new_rows[:0]).shape == (0, 3)
    assert dataset.kneighbors(new_rows[:0])[1].shape == (0, 10)
    assert dataset.kneighbors(new_rows, where=np.zeros(1500, bool))[1].shape == (200, 0)
    assert len(dataset.precedents(new_rows[:0])) == len(dataset.radius_neighbors(new_rows[:0], 3)[0]) == 0


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_regression_returns_weighted_means_and_quantiles(table, new_rows, tmp_path, weights):
    source = table.assign(a=table["count"] * 1.5, b=np.arange(1500) % 7 / 2)
    dataset = bp.compress(source, tmp_path / "r", target=["a", "b"], drop="label", trees=5, depth=3)
    vote_weights = oracle.compute_vote_fractions(
        oracle.compute_distances(dataset.encode(new_rows), dataset.codes(), 5, 3), 10, weights
    )
    np.testing.assert_allclose(dataset.predict(new_rows, weights=weights), vote_weights @ dataset.labels)
    actual = dataset.predict_quantiles(new_rows, [0.13, 0.51, 0.97], weights=weights)[1]
    expected = [
        np.quantile(source["b"], [0.13, 0.51, 0.97], weights=row_weights, method="inverted_cdf")
        for row_weights in vote_weights
    ]
    np.testing.assert_array_equal(actual, expected)


def test_two_rows_give_two_neighbors_and_tied_vote(tmp_path):
    dataset = compress_columns(tmp_path, [0.0, 1.0], ["b", "a"])
    assert dataset.kneighbors({"x": 0})[1].tolist() == [[0, 1]]
    assert dataset.predict_proba({"x": 0}).tolist() == [[0.5, 0.5]]
    assert dataset.predict({"x": 0}).tolist() == ["a"]


@pytest.mark.parametrize("step", [1, -1])
def test_prediction_does_not_depend_on_row_order(tmp_path, step):
    dataset = compress_columns(tmp_path, np.ones(100), (["A"] * 10 + ["B"] * 90)[::step])
    assert dataset.predict_proba({"x": 1}).tolist() == [[0.1, 0.9]]


def test_filter_can_select_only_farthest_row(tmp_path):
    dataset = compress_columns(tmp_path, np.arange(5.0), np.arange(5) * 1.5)
    assert dataset.kneighbors({"x": 0}, 1, where=dataset.ids == 4)[1].tolist() == [[4]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dataset, queries: dataset.predict(queries.drop(columns="size")), "no column 'size'"),
        (lambda dataset, queries: dataset.predict(queries.assign(size="big")), "size"),
        (lambda dataset, queries: dataset.predict(queries, 0), "k must be"),
        (lambda dataset, queries: dataset.predict(queries, metric="cosine"), "metric must be"),
        (lambda dataset, queries: dataset.predict(queries, recall=0), "recall must be"),
        (lambda dataset, queries: dataset.predict(queries, where=[1, 2]), "boolean mask"),
        (lambda dataset, queries: dataset.predict(queries, where=dataset.ids < 0), "No stored row"),
        (lambda dataset, queries: dataset.predict_quantiles(queries, 0.5), "need a regression"),
        (lambda dataset, queries: dataset.search(np.zeros((1, 49), np.uint8)), r"uint8\[n_queries, 50\]"),
        (lambda dataset, queries: dataset.codes([1500]), "no id 1500"),
    ],
)
def test_invalid_query_raises_input_error(mapped_path, new_rows, call, message):
    with pytest.raises(bp.InputError, match=message):
        call(bp.open(mapped_path), new_rows)


def test_replacing_file_preserves_open_dataset_and_invalidates_pickle(tmp_path):
    dataset = compress_columns(tmp_path, [0.0, 1.0], ["a", "a"])
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 500
    assert pickle.loads(pickled).predict({"x": 0}).tolist() == ["a"]
    compress_columns(tmp_path, [0.0, 1.0], ["b", "b"])
    assert dataset.predict({"x": 0}).tolist() == ["a"]
    with pytest.raises(bp.InputError, match="has changed"):
        pickle.loads(pickled)
    dataset.refresh()
    assert dataset.predict({"x": 0}).tolist() == ["b"]
    dataset.close()
    with pytest.raises(bp.InputError, match="closed"):
        dataset.predict({"x": 0})


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-1], lambda data: data[:30], lambda _: b"", lambda _: b"a,b\n1,2"]
)
def test_open_rejects_truncated_or_foreign_file(mapped_path, tmp_path, corrupt):
    (tmp_path / "bad").write_bytes(corrupt(mapped_path.read_bytes()))
    with pytest.raises(bp.CorruptFileError):
        bp.open(tmp_path / "bad")


@pytest.mark.filterwarnings("ignore:This process")
def test_threads_and_forked_child_match_serial_results(mapped_path, table):
    expected = bp.open(mapped_path, threads=1).predict_proba(table)
    dataset = bp.open(mapped_path, threads=2)
    with ThreadPoolExecutor(4) as pool:
        assert all((actual == expected).all() for actual in pool.map(dataset.predict_proba, [table] * 8))
    if hasattr(os, "fork"):
        child = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_array_equal(dataset.predict_proba(table), expected)
        )
        child.start()
        child.join(60)
        assert child.exitcode == 0


def test_query_needs_no_sklearn_pandas_or_writable_directory(mapped_path, tmp_path):
    shutil.copytree(Path(bp.__file__).parent, tmp_path / "bpformat", ignore=shutil.ignore_patterns("__pycache__"))
    for directory in [tmp_path / "bpformat", *(tmp_path / "bpformat").rglob("*/")]:
        (directory / "__pycache__").touch()  # A regular file blocks mkdir, even for root.
    row = {"size": 3.0, "count": 8, "color": "red", "flag": True, "day": "2024-09-01"}
    script = (
        f"import sys, bpformat as bp; print(bp.open({str(mapped_path)!r}).predict({row})[0], bp.__file__);"
        "assert not {'sklearn', 'pandas'} & set(sys.modules)"
    )
    environment = os.environ | {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout.split()) == (0, ["top", str(tmp_path / "bpformat/__init__.py")]), (
        process.stderr
    )


def test_single_file_query_imports_no_shards_module(mapped_path):
    script = f"""
import sys
import bpformat as bp

row = {{"size": 3.0, "count": 8, "color": "red", "flag": True, "day": "2024-09-01"}}
with bp.open({str(mapped_path)!r}) as dataset:
    dataset.predict(row), dataset.kneighbors(row), dataset.precedents(row), dataset.info()
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "bpformat.query.engine" in modules
    assert [name for name in modules if name.startswith("bpformat.shards")] == []


@pytest.mark.parametrize("source", [None, 3, [None]])
def test_open_rejects_non_path_argument(source):
    with pytest.raises(bp.InputError, match="a path or a list of paths"):
        bp.open(source)
