"""Sharded compression and queries on a local Dask cluster of two worker processes."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat._utils.sorting import sort_naturally
from bpformat.cli import main
from bpformat.shards import worker
from bpformat.shards.writer import _write_shard
from tests.query import filter_oracle
from tests.shards.samples import (
    TASK_OPTIONS,
    assert_equal,
    assert_equal_results,
    make_options,
    make_table,
    split_table,
    write_file_and_shards,
)

distributed = pytest.importorskip("distributed")
dd = pytest.importorskip("dask.dataframe")


@pytest.fixture(scope="module")
def client():
    addresses = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def write_partitions(partitions, directory, suffix=".csv"):
    directory.mkdir()
    for index, partition in enumerate(partitions, 8):
        (partition.to_csv if suffix == ".csv" else partition.to_parquet)(directory / f"{index}{suffix}", index=False)
    return directory


@pytest.mark.parametrize("task_name", TASK_OPTIONS)
def test_remote_results_match_single_file(tmp_path, client, task_name):
    single_file, directory = write_file_and_shards(tmp_path, **TASK_OPTIONS[task_name])
    shards = bp.open(directory, client=client)
    assert_equal_results(shards, single_file)
    assert_equal(shards.retention(), single_file.retention())
    if Path("/proc/self/maps").exists():
        assert str(directory) not in Path("/proc/self/maps").read_text()


def test_queries_split_across_tasks_match_single_file(tmp_path, client):
    single_file, directory = write_file_and_shards(tmp_path)
    queries = make_table(worker.MAX_TASK_QUERIES + 50, seed=4)
    assert_equal(bp.open(directory, client=client).predict_proba(queries, 60), single_file.predict_proba(queries, 60))


def test_workers_reject_modified_shard_until_refresh(tmp_path, client):
    single_file, directory = write_file_and_shards(tmp_path)
    shards = bp.open(directory, client=client)
    shards.predict(make_table(2))
    bp.compress(make_table(30), directory / "day11.bitpaths", **make_options(forest=single_file.forest), overwrite=True)
    with pytest.raises(bp.InputError, match=r"day11.bitpaths has changed.*refresh"):
        shards.predict(make_table(2))
    shards.refresh()
    assert_equal(shards.predict_proba(make_table(9)), bp.open(directory).predict_proba(make_table(9)))


@pytest.mark.parametrize("source", ["csv", "parquet", "read_table", "dask"])
def test_distributed_compress_of_small_table_matches_single_file(tmp_path, client, source):
    frame, options = make_table(), make_options(id="key", keep=["amount"], class_weight="balanced")
    partitions = split_table(frame, (3, 3, 100))
    directory = write_partitions(partitions, tmp_path / "in", ".parquet" if source == "parquet" else ".csv")
    table_source = {
        "read_table": [bp.read_table(path, na="n/a") for path in sort_naturally(directory.iterdir())],
        "dask": dd.from_pandas(frame, npartitions=3),
    }.get(source, directory)
    shards = bp.compress(table_source, tmp_path / "out", client=client, **options)
    single_file = bp.compress(table_source, tmp_path / "single.bitpaths", **options)
    assert (shards.forest.fingerprint, shards.info()["shards"]) == (single_file.forest.fingerprint, 3)
    assert_equal(shards.precedents(frame[:9]), single_file.precedents(frame[:9]))
    assert_equal_results(bp.open(tmp_path / "out"), single_file)
    bp.verify(tmp_path / "out")


def test_types_are_inferred_from_all_partitions(tmp_path, client):
    first = pd.DataFrame({"x": [1, 2, 3], "y": [0, 1, 0], "zip": ["10", "20", "30"], "size": [1, 2, 3], "note": None})
    second = pd.DataFrame({"note": 4, "size": [0.5, None], "zip": ["007", "8"], "y": [1, 2], "x": [0.5, 1.5]})
    directory = write_partitions([first, second], tmp_path / "in")
    shards = bp.compress(directory, tmp_path / "out", client=client, target="y", keep=["zip", "size", "note"], trees=2)
    assert shards.kept["zip"].tolist() == ["10", "20", "30", "007", "8"]
    np.testing.assert_array_equal(shards.kept["size"], [1, 2, 3, 0.5, np.nan])
    assert shards.kept["note"].dropna().tolist() == [4, 4]


def test_sample_includes_every_partition_and_rare_class(tmp_path, client):
    frames = [pd.DataFrame({"x": np.full(250_000, index), "y": index}) for index in range(3)]
    frames[2].loc[[77, 200_000], ["x", "y"]] = 9
    directory = write_partitions(frames, tmp_path / "in", ".parquet")
    with pytest.warns(bp.Notice, match="Possible target leakage"):
        shards = bp.compress(directory, tmp_path / "out", client=client, target="y", trees=8, depth=3)
    assert shards.predict(pd.DataFrame({"x": [0, 1, 2, 9]}), k=1).tolist() == [0, 1, 2, 9]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("key", 5, "unique across shards"),
        ("key", 300_001, r"9.parquet: .*has the duplicate id"),
        ("y", np.inf, r"9.parquet: .*infinite"),
        ("y", np.nan, r"9.parquet: .*missing label in row 100000"),
    ],
)
def test_invalid_row_outside_sample_leaves_directory_unchanged(tmp_path, client, column, value, message):
    output_directory, keys = tmp_path / "out", np.arange(400_000)
    frame = pd.DataFrame({"key": keys, "x": keys % 7, "y": keys % 5 / 2})
    options = {"client": client, "target": "y", "task": "regression", "id": "key", "trees": 1, "depth": 2}
    bp.compress(write_partitions([frame[:50]], tmp_path / "good"), output_directory, **options)
    before = set(output_directory.glob("part-*"))
    frame.loc[300_000, column] = value
    with pytest.raises(bp.InputError, match=message):
        bp.compress(
            write_partitions(split_table(frame, [200_000]), tmp_path / "bad", ".parquet"),
            output_directory,
            overwrite=True,
            **options,
        )
    assert len(bp.open(output_directory)) == 50
    assert before <= set(output_directory.glob("part-*"))


def test_overwrite_is_atomic_and_preserves_other_files(tmp_path, client):
    output_directory, old_source, new_source = (
        tmp_path / "out",
        write_partitions(split_table(make_table(200)), tmp_path / "old"),
        write_partitions(split_table(make_table()), tmp_path / "new"),
    )
    bp.compress(old_source, output_directory, client=client, **make_options())
    (output_directory / "notes.txt").write_text("unrelated")
    with pytest.raises(FileExistsError):
        bp.compress(new_source, output_directory, client=client, **make_options())
    row_counts = set()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            bp.compress, new_source, output_directory, client=client, overwrite=True, layout="archive", **make_options()
        )
        while not future.done():
            row_counts.add(len(bp.open(output_directory).labels))
    assert row_counts | {len(future.result())} == {200, 240}
    assert ((output_directory / "notes.txt").read_text(), len(list(output_directory.iterdir()))) == ("unrelated", 6)


def test_write_shard_is_idempotent(tmp_path, client):
    shards = bp.compress(
        write_partitions([make_table()], tmp_path / "in"), tmp_path / "out", client=client, **make_options()
    )
    [path] = (tmp_path / "out").glob("part-*")
    bp.append(path, make_table(5))
    _write_shard(bp.read_table(tmp_path / "in/8.csv"), shards._engine.metadata, path, "mapped", 240, 1)
    assert len(bp.open(tmp_path / "out")) == 245


def test_compress_rejects_in_memory_data_and_invalid_client(tmp_path, client):
    with pytest.raises(bp.InputError, match="files or a Dask DataFrame"):
        bp.compress(make_table(), tmp_path / "out", client=client, **make_options())
    with pytest.raises(bp.InputError, match="must name columns"):
        bp.compress(dd.from_pandas(make_table()), tmp_path / "out", client=client, target=make_table()["label"])
    with pytest.raises(bp.InputError, match="must be a dask"):
        bp.compress(tmp_path, tmp_path / "out", client="scheduler", **make_options())
    assert not list(tmp_path.iterdir())


def test_cli_accepts_scheduler(tmp_path, client, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_partitions(split_table(make_table()[["a", "b", "c", "label"]]), tmp_path / "in")
    scheduler_flags = ["--scheduler", client.scheduler.address]
    assert main(["compress", "in", "-t", "label", "--trees", "3", "-o", "out", *scheduler_flags]) == 0
    for command in [["predict", "out", "in/8.csv", "--proba"], ["neighbors", "out", "in/8.csv", "--where", "id>99"]]:
        capsys.readouterr()
        assert main(command) == main([*command, *scheduler_flags]) == 0
        stdout = capsys.readouterr().out
        assert stdout[: len(stdout) // 2] == stdout[len(stdout) // 2 :] != ""


def test_compress_survives_worker_killed_during_write(tmp_path, client):
    output_directory, kill_flag = tmp_path / "out", tmp_path / "kill_flag"
    kill_flag.touch()

    def kill_worker_once(frame):
        if list(output_directory.glob("part-*")) and kill_flag.exists():
            kill_flag.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return frame

    partitions = split_table(make_table(), range(30, 240, 30))
    frame = dd.from_map(kill_worker_once, partitions, meta=partitions[0][:0])
    before = client.run(os.getpid)
    shards = bp.compress(frame, output_directory, client=client, **make_options())
    assert not kill_flag.exists()
    assert client.run(os.getpid) != before
    single_file = bp.compress(make_table(), tmp_path / "single.bitpaths", **make_options())
    assert_equal(shards.predict_proba(make_table(20)), single_file.predict_proba(make_table(20)))
    assert len(list(output_directory.iterdir())) == 9


def test_query_survives_killed_worker(tmp_path, client):
    single_file, directory = write_file_and_shards(tmp_path)
    client.wait_for_workers(2)
    shards = bp.open(directory, client=client)
    os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
    assert_equal(shards.kneighbors(make_table(20)), single_file.kneighbors(make_table(20)))
    shutil.rmtree(directory)
    with pytest.raises(bp.InputError, match="cannot find"):
        shards.kneighbors(make_table(20))


@pytest.mark.parametrize("target", filter_oracle.TARGETS)
def test_remote_filters_match_oracle(tmp_path, client, target):
    directory, stored = filter_oracle.write_shards(tmp_path, target)
    with bp.open(directory, client=client) as dataset:
        for seed in (0, 1, 10):
            filter_oracle.assert_matches_oracle(dataset, stored, target, seed)


def test_remote_radius_and_tie_batches_are_sized_by_bytes(tmp_path, client, monkeypatch):
    single_file, directory = write_file_and_shards(tmp_path)
    monkeypatch.setattr("bpformat.shards.client._MAX_RESPONSE_BYTES", 40_000)
    queries = make_table(20, seed=1)
    with bp.open(directory, client=client) as shards:
        engine = shards._engine
        plan = engine.plan(1, metric="leaf")
        [encoded] = engine.iter_queries(plan, queries)
        batch_sizes = [len(batch.rows) for batch in engine.iter_within(plan, encoded, 99)]
        assert sum(batch_sizes) == 20 * len(single_file)
        assert 16 * max(batch_sizes) <= 40_000
        assert_equal(shards.radius_neighbors(queries, 99), single_file.radius_neighbors(queries, 99))
        monkeypatch.setattr("bpformat.shards.client._MAX_RESPONSE_BYTES", 2_000)
        assert len(list(engine.iter_voters(plan, encoded, all_ties=True))) > 4
        assert_equal(shards.precedents(queries, 1, ties="all"), single_file.precedents(queries, 1, ties="all"))


def test_blend_gives_the_same_probabilities_on_workers_and_after_compaction(client, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": np.sort(rng.normal(size=300)), "z": rng.integers(4, size=300)})
    table["y"] = np.array(list("abc"))[np.digitize(table["x"] + rng.normal(size=300) / 9, [-0.5, 1])]
    parts = [tmp_path / f"{index}.parquet" for index in range(3)]
    for index, path in enumerate(parts):  # The first shard lacks the last class.
        table[100 * index : 100 * (index + 1)].to_parquet(path, index=False)
    directory, queries = tmp_path / "shards", table[::30]
    bp.compress(parts, directory, target="y", trees=5, predictor="blend", client=client).close()
    bp.delete(directory, [0])
    with bp.open(directory, client=client) as remote, bp.open(directory) as local:
        expected = local.predict_proba(queries)
        assert expected.min() > 0
        assert remote.predict_proba(queries) == pytest.approx(expected)
    bp.compact(directory)
    with bp.open(directory) as local:
        assert local.predict_proba(queries) == pytest.approx(expected)
