import itertools
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bpformat._utils.atomic_write import atomic_write
from bpformat.container import begin_transaction
from bpformat.errors import CorruptFileError
from tests.container.samples import append_payload, compact_file, read_verified, write_file
from tests.container.simulated_disk import SimulatedDisk, assert_survives_crashes, assert_survives_full_disk


def append_and_compact(path):
    with begin_transaction(path) as transaction:
        transaction.commit({"payloads": [transaction.add_section(b"interim")]})
        with transaction.rewrite() as writer:
            writer.commit({"payloads": [writer.add_section(b"interim")]})


def roll_back_transaction(path):
    with begin_transaction(path) as transaction:
        transaction.add_section(b"never committed")


CHANGES = {
    "append": lambda path: append_payload(path, b"more" * 40),
    "append short": lambda path: append_payload(path, b"x"),
    "compact": compact_file,
    "overwrite": lambda path: write_file(path, b"other", overwrite=True),
}


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("growable", [True, False])
def test_new_file_is_absent_or_complete_after_crash_or_full_disk(tmp_path, growable, hard_links):
    path = tmp_path / "f"

    def create_file():
        write_file(path, b"one", b"two" * 50, growable=growable)

    def create_and_append():
        if growable and path.exists():
            append_payload(path, b"three")
        else:
            write_file(path, b"again", growable=growable, overwrite=True)

    assert_survives_crashes(
        tmp_path, lambda: read_verified(path), create_file, create_and_append, hard_links=hard_links
    )
    path.unlink()
    assert_survives_full_disk(tmp_path, lambda: read_verified(path), create_file, hard_links=hard_links)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(["append", "compact", "overwrite"], CHANGES)))
def test_consecutive_crashes_leave_old_or_new_state(tmp_path, first, second):
    path = write_file(tmp_path / "f", b"one")
    assert_survives_crashes(
        tmp_path, lambda: read_verified(path), lambda: CHANGES[first](path), lambda: CHANGES[second](path)
    )


@pytest.mark.parametrize("change", CHANGES)
def test_full_disk_leaves_old_or_new_state(tmp_path, change):
    path = write_file(tmp_path / "f", b"one")
    assert_survives_full_disk(tmp_path, lambda: read_verified(path), lambda: CHANGES[change](path))


def test_uncommitted_transaction_survives_crashes(tmp_path):
    path = write_file(tmp_path / "f", b"one")
    assert_survives_crashes(
        tmp_path, lambda: read_verified(path), lambda: roll_back_transaction(path), lambda: append_payload(path, b"two")
    )


def test_commit_followed_by_rewrite_survives_crashes(tmp_path):
    path = write_file(tmp_path / "f", b"one")
    assert_survives_crashes(tmp_path, lambda: read_verified(path)[1], lambda: append_and_compact(path))


def test_second_commit_is_safe_after_any_failure_in_first(tmp_path):
    path = write_file(tmp_path / "f", b"one")

    def commit_twice():
        with begin_transaction(path) as transaction:
            for _ in range(2):
                transaction.commit({"payloads": [transaction.add_section(b"one")]})

    assert_survives_full_disk(tmp_path, lambda: read_verified(path)[1], commit_twice, samples=10)


def test_atomic_write_survives_crashes_and_full_disk(tmp_path):
    path = tmp_path / "f"

    def write_atomically():
        with atomic_write(path, overwrite=True) as file:
            file.write(b"new")

    for check in assert_survives_crashes, assert_survives_full_disk:
        path.write_bytes(b"old")
        check(tmp_path, path.read_bytes, write_atomically)


@pytest.mark.parametrize(("change", "skipped_index"), [("append", 0), ("append", 1), ("append", 2), ("compact", 0)])
def test_simulation_detects_omitted_file_sync(tmp_path, monkeypatch, change, skipped_index):
    path = write_file(tmp_path / "f", b"one")
    call_counter, sync = itertools.count(), SimulatedDisk.sync
    monkeypatch.setattr(
        SimulatedDisk, "sync", lambda disk, file: next(call_counter) == skipped_index or sync(disk, file)
    )
    with pytest.raises((AssertionError, CorruptFileError)):
        assert_survives_crashes(tmp_path, lambda: read_verified(path), lambda: CHANGES[change](path), samples=50)


def test_simulation_detects_omitted_directory_sync(tmp_path, monkeypatch):
    path = write_file(tmp_path / "f", b"one")
    monkeypatch.setattr(SimulatedDisk, "sync_directory", lambda disk, directory: None)
    with pytest.raises(AssertionError):
        assert_survives_crashes(tmp_path, lambda: read_verified(path), lambda: compact_file(path))


WRITER_LOOP_SCRIPT = """
import sys
from tests.container.samples import append_payload, compact_file, read_verified
path = sys.argv[1]
for count in range(len(read_verified(path)[1]), 10_000):
    append_payload(path, b"%d," % count * 500)
    print(count + 1, flush=True)
    if count % 4 == 0:
        compact_file(path)
"""


def test_killed_writers_lose_no_commit_and_do_not_affect_readers(tmp_path):
    path = write_file(tmp_path / "f")
    stop, rng = threading.Event(), random.Random(0)

    def count_payloads():
        _, payloads = read_verified(path)
        assert payloads == [b"%d," % count * 500 for count in range(len(payloads))]
        return len(payloads)

    def read_until_stopped():
        counts = []
        while not stop.is_set():
            counts.append(count_payloads())
        return counts

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read_until_stopped)
        try:
            for _ in range(8):
                command = [sys.executable, "-c", WRITER_LOOP_SCRIPT, path]
                with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as writer:
                    lines = [writer.stdout.readline() for _ in range(rng.randint(1, 6))]
                    stop.wait(rng.random() / 100)
                    writer.kill()
                    acknowledged = int([*lines, *writer.stdout][-1])
                assert count_payloads() in (acknowledged, acknowledged + 1)
        finally:
            stop.set()
    counts = reader.result()
    assert counts == sorted(counts)
    assert len(set(counts)) > 1
    roll_back_transaction(path)
    assert list(tmp_path.iterdir()) == [path]
