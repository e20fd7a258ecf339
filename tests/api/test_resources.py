"""A call reads one state, and files are released without the garbage collector."""

import gc
import os
import pickle
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bpformat as bp
from bpformat._utils import filesystem

LAYOUTS = ["mapped", "archive", "hdf5"]


@pytest.fixture(autouse=True)
def disable_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def path(mapped_path, tmp_path):
    return shutil.copy(mapped_path, tmp_path / "data.bitpaths")


def list_handles(prefix):
    """List this process's maps and descriptors of the paths that start with `prefix`."""
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(prefix) in line]
    targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return maps + [target for target in targets if target.startswith(str(prefix))]


def overwrite_in_place(path, change):
    data = path.read_bytes()
    middle = len(data) // 2
    edited = data[:middle] + bytes(byte ^ 255 for byte in data[middle : middle + 2000]) + data[middle + 2000 :]
    path.write_bytes({"empty": b"", "half": data[:middle], "edit": edited, "grow": bytes(2 * len(data))}[change])
    return data


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["refresh", "close"])
def test_running_call_keeps_its_state(path, table, layout, method):
    ds = bp.convert(path, path.with_name("open"), layout=layout)
    bp.delete(path, 0)

    def iter_queries():
        yield table[:5]
        bp.convert(path, path.with_name("open"), layout=layout, overwrite=True).close()
        getattr(ds, method)()
        yield table[5:10]

    _, ids = ds.kneighbors(iter_queries())
    assert not [handle for handle in list_handles(path.parent) if "deleted" in handle]
    with bp.compress(table, path.with_name("expected"), target="label") as expected:
        np.testing.assert_array_equal(ids, expected.kneighbors(table[:10])[1])


def test_refresh_in_another_thread_never_mixes_states(path, table):
    ds, is_done = bp.open(path), threading.Event()
    queries = table[-20:]
    expected = ds.kneighbors(queries, k=1)[1]

    def delete_rows():
        try:
            for row_id in np.setdiff1d(np.arange(30), expected):
                bp.delete(path, row_id)
                ds.refresh()
        finally:
            is_done.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(delete_rows)
        while not is_done.is_set():
            np.testing.assert_array_equal(ds.kneighbors(queries, k=1)[1], expected)
        future.result()
    assert len(pickle.loads(pickle.dumps(ds))) == len(ds) == ds.info()["rows"] < len(table)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_close_releases_file_and_keeps_results_valid(tmp_path, table, layout):
    source = table.assign(key=np.arange(len(table)) * 3, note=0.5 * np.arange(len(table)))
    ds = bp.compress(
        source, tmp_path / "data", target="count", task="regression", id="key", keep="note", layout=layout, trees=5
    )
    ids, labels, kept, codes, forest = ds.ids, ds.labels, ds.kept, ds.codes(), ds.forest
    ds.precedents(table[:3])
    ds.close()
    assert list_handles(tmp_path) == []
    assert ids.tolist() == kept.index.tolist() == source["key"].tolist()
    assert (len(labels), len(codes), forest.trees) == (len(ds), len(ds), 5)


def test_compact_and_refresh_release_old_files(path, table):
    ds = bp.open(path)
    for row_id in range(3):
        ds.predict(table[:3])
        bp.append(path, table[:2])
        bp.delete(path, row_id)
        bp.compact(path)
        ds.refresh()
        assert not [handle for handle in list_handles(path) if "deleted" in handle]


def test_600_shards_refresh_under_1024_descriptors(tmp_path):
    bp.compress({"x": range(4), "y": list("aabb")}, tmp_path / "0.bitpaths", target="y", trees=2).close()
    for index in range(1, 600):
        shutil.copy(tmp_path / "0.bitpaths", tmp_path / f"{index}.bitpaths")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with bp.open(tmp_path) as ds:
            shutil.copy(tmp_path / "0.bitpaths", tmp_path / "600.bitpaths")
            ds.refresh()
            assert len(ds.ids) == 601 * 4
            os.truncate(tmp_path / "599.bitpaths", 0)
            with pytest.raises(bp.CorruptFileError, match=r"599\.bitpaths was modified"):
                ds.codes()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", ["empty", "half", "edit", "grow"])
def test_in_place_change_raises_until_refresh(path, table, layout, change):
    ds = bp.convert(path, path, layout=layout, overwrite=True)
    expected = ds.predict(table[:9])
    data = overwrite_in_place(path, change)
    for call in lambda: ds.predict(table[:9]), ds.codes, ds.info:
        with pytest.raises(bp.CorruptFileError, match="was modified in place"):
            call()
    path.write_bytes(data)
    ds.refresh()
    np.testing.assert_array_equal(ds.predict(table[:9]), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_refresh_reads_file_that_was_copied_in_place(path, table, layout):
    ds = bp.convert(path, path, layout=layout, overwrite=True)
    bp.compress(table[:100], path.with_name("other"), target="label").close()
    shutil.copyfile(path.with_name("other"), path)
    with pytest.raises(bp.CorruptFileError, match="was modified in place"):
        ds.codes()
    ds.refresh()
    assert len(ds.codes()) == 100


@pytest.mark.parametrize("layout", LAYOUTS)
def test_legitimate_changes_do_not_raise(path, table, layout):
    ds = bp.convert(path, path, layout=layout, overwrite=True)
    expected, moved_path = ds.codes(), path.with_name("moved")
    updates = [lambda: bp.append(path, table[:5]), path.touch, lambda: bp.delete(path, 3), lambda: bp.compact(path)]
    changes = [path.touch, lambda: path.chmod(0o600), *(updates if layout == "mapped" else [])]
    for change in *changes, lambda: path.rename(moved_path), lambda: path.write_bytes(b"new"), moved_path.unlink:
        change()
        np.testing.assert_array_equal(ds.codes(), expected)


def test_convert_and_compact_close_the_file_before_replacing_it(path, table, monkeypatch):
    """Windows cannot replace a file that is open or mapped. Only the lock's descriptor is specific to POSIX."""
    handles = []

    class RecordingDisk(filesystem.Disk):
        def replace(self, source, destination):
            handles.append(list_handles(destination) + list_handles(source))
            super().replace(source, destination)

    monkeypatch.setattr(filesystem, "disk", RecordingDisk())
    bp.append(path, table[:5])
    bp.delete(path, range(1000))
    bp.compact(path)
    for layout in "hdf5", "archive", "mapped", "mapped":
        bp.convert(path, path, layout=layout, overwrite=True).close()
    assert len(handles) >= 5
    assert handles == [[str(path)]] * len(handles)


def test_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for function in bp.verify, bp.open, bp.compact:
        with pytest.raises(bp.CorruptFileError, match="is a pipe"):
            function(tmp_path / "pipe")
