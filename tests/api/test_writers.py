"""Writers take the lock, check what they publish, and leave nothing behind when they are terminated."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

import bpformat as bp
from bpformat import container
from bpformat._utils.atomic_write import atomic_write
from bpformat.tables.schema import Schema

WRITER = """
    import select, signal
    from bpformat._utils.atomic_write import atomic_write
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with atomic_write("data.bitpaths", overwrite=True) as file:
        print(flush=True)
        while not select.select([0], [], [], 0.01)[0]:  # Python misses a signal just before a blocking call.
            pass
"""


@pytest.fixture
def path(mapped_path, tmp_path):
    return shutil.copy(mapped_path, tmp_path / "data.bitpaths")


@contextmanager
def start_script(script, directory):
    """Run `script` until it prints a line. Its standard input is closed after the block."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def test_appends_survive_conversion_in_place(path, table):
    def convert_repeatedly():
        for _ in range(5):
            bp.convert(path, path, layout="mapped", overwrite=True).close()

    with ThreadPoolExecutor(1) as pool:
        future, ids = pool.submit(convert_repeatedly), []
        while not future.done():
            ids += bp.append(path, table[:1]).tolist()
        future.result()
    assert bp.open(path).ids.tolist() == [*range(len(table)), *ids]


def test_overwrite_waits_for_the_writer_lock(path):
    def overwrite():
        with atomic_write(path, overwrite=True) as file:
            file.write(b"new")

    with ThreadPoolExecutor(1) as pool, container.begin_transaction(path):
        assert not wait([pool.submit(overwrite)], timeout=0.2).done
    assert path.read_bytes() == b"new"


def test_nested_update_raises_instead_of_deadlocking(path, table):
    def iter_chunks():
        yield from (table[:1], table[1:2])
        bp.delete(path, 0)

    with pytest.raises(bp.InputError, match="already being written by this thread"):
        bp.append(path, iter_chunks())
    assert len(bp.open(path)) == len(table)


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5", "ercp"])
def test_unreadable_file_is_not_published(path, layout, monkeypatch):
    data = path.read_bytes()
    monkeypatch.setattr(Schema, "to_record", lambda self: ["malformed"])
    with pytest.raises(bp.InputError, match=r"data\.bitpaths was not written"):
        bp.convert(path, path, layout=layout, overwrite=True)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [data]


def test_unreadable_classifier_or_tree_is_not_published(path, monkeypatch):
    data, features, labels = path.read_bytes(), [[row] for row in range(40)], [0, 1] * 20
    models = [bp.DeepForestClassifier(trees=2, depth=2).fit(features, labels), bp.ProbabilityTree.fit({"x": labels})]
    monkeypatch.setattr(Schema, "to_record", lambda self: ["malformed"])
    monkeypatch.setattr("bpformat.probability.document._compute_checksum", lambda payload: os.urandom(4))
    for model in models:
        with pytest.raises(bp.InputError, match=r"data\.bitpaths was not written"):
            model.save(path, overwrite=True)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [data]


def test_unreadable_compaction_is_not_published(path, monkeypatch):
    data = path.read_bytes()
    monkeypatch.setattr("bpformat.layouts.mapped.update.build_description", lambda *args: {})
    with pytest.raises(bp.InputError, match=r"data\.bitpaths was not written"):
        bp.compact(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [data]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_removes_temporary_file(path, signal_number):
    with start_script(WRITER, path.parent) as process:
        process.send_signal(signal_number)
        assert process.wait(60) == -signal_number
    assert list(path.parent.iterdir()) == [path]


def test_application_signal_handlers_are_kept(tmp_path):
    previous_handler = signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        with atomic_write(tmp_path / "file", overwrite=False):
            assert signal.getsignal(signal.SIGHUP) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


def test_next_write_removes_files_of_killed_writer_only(path):
    with start_script(WRITER, path.parent) as process:
        bp.delete(path, 0)
        assert len(list(path.parent.glob(".*.tmp"))) == 1
        process.kill()
    bp.delete(path, 1)
    assert list(path.parent.iterdir()) == [path]


def test_forked_child_of_killed_writer_holds_no_lock(path):
    script = """
        import os
        from bpformat import container
        with container.begin_transaction("data.bitpaths"):
            if not os.fork():
                print(flush=True)
            os.read(0, 1)
            os._exit(0)
    """
    with start_script(script, path.parent) as process, path.open("rb") as file:
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
