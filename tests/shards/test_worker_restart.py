"""Queries on a local Dask cluster of one worker process."""

import os
import signal
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bpformat as bp
from tests.api.update_samples import make_table, write_file

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    addresses = {"host": "127.0.0.1", "dashboard_address": None}
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, scheduler_kwargs=scheduler_options, **addresses
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_query_is_answered_when_only_worker_restarts(tmp_path, client):
    class KillOnce(distributed.WorkerPlugin):
        def transition(self, key, start, finish, **options):
            if finish == "executing" and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    paths, queries = [write_file(tmp_path / str(seed), make_table(5, seed)) for seed in range(2)], make_table(3)
    remote, expected = bp.open(paths, client=client), bp.open(paths).predict(queries).tolist()
    remote.predict(queries)
    client.register_plugin(KillOnce())
    assert ThreadPoolExecutor(1).submit(remote.predict, queries).result(timeout=120).tolist() == expected
    assert (tmp_path / "killed").exists()


def test_workers_read_staged_states(tmp_path, client, monkeypatch):
    write_file(tmp_path / "1.bitpaths", make_table(2, y="old"))
    write_file(tmp_path / "2.bitpaths", make_table(2, 1, y="old"), layout="hdf5")
    monkeypatch.setattr("bpformat.shards.update.DirectoryUpdate.finish", lambda update: None)  # As after a crash.
    bp.update_rows(tmp_path, {"id": [0, 3], "y": ["new", "new"]})
    assert bp.open(tmp_path, client=client).labels.tolist() == ["new", "old", "old", "new"]


def test_workers_use_ids_types_and_classes_of_directory(tmp_path, client):
    write_file(tmp_path / "1.bitpaths", make_table(5, y="café", serial=1), keep="serial")
    write_file(tmp_path / "2.bitpaths", make_table(6, y=unicodedata.normalize("NFD", "café"), serial=2), keep="serial")
    bp.compact(tmp_path)
    bp.append(tmp_path / "1.bitpaths", make_table(1, y="tea", serial=2.5))
    remote, local = bp.open(tmp_path, client=client), bp.open(tmp_path)
    assert remote.ids.tolist() == [0, 1, 2, 3, 4, 11, 5, 6, 7, 8, 9, 10]
    assert remote.kept["serial"].tolist() == [1] * 5 + [2.5] + [2] * 6
    assert remote.classes.tolist() == ["café", "tea"]
    np.testing.assert_allclose(remote.predict_proba(make_table(3)), local.predict_proba(make_table(3)))
