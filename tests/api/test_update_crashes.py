import os
import random
import signal
import subprocess
import sys

import pytest

import bpformat as bp
from bpformat.api.update import append, compact, delete, update_rows
from bpformat.container import Snapshot
from tests.api.update_samples import fit_forest, make_table, read_state, write_file
from tests.container.simulated_disk import assert_survives_crashes, assert_survives_full_disk

pytestmark = pytest.mark.filterwarnings("ignore:.*could not be reclaimed")

SMALL_TABLE, LARGE_TABLE = make_table(2, 1), make_table(1500, 2)
ACTIONS = {
    "append": lambda path: append(path, SMALL_TABLE, threads=1),
    "append and rewrite": lambda path: append(path, LARGE_TABLE, threads=1),
    "delete": lambda path: delete(path, [3, 4], threads=1),
    "delete again": lambda path: delete(path, [5], threads=1),
    "update": lambda path: update_rows(path, {"id": [1, 6], "y": ["no", "yes"]}, threads=1),
    "compact": lambda path: compact(path, threads=1),
}


@pytest.fixture
def path(tmp_path):
    delete(write_file(tmp_path / "t.bitpaths", make_table(1000)), [0])
    return tmp_path / "t.bitpaths"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("append", "delete"),
        ("delete", "delete again"),
        ("update", "delete"),
        ("compact", "append"),
        ("delete", "compact"),
        ("append and rewrite", None),
    ],
)
def test_update_is_atomic_under_power_loss(path, first, second):
    generation = Snapshot(path).generation
    actions = [name and (lambda name=name: ACTIONS[name](path)) for name in (first, second)]
    assert_survives_crashes(path.parent, lambda: read_state(path), *actions, samples=1, repeats=1)
    assert Snapshot(path).generation == generation + 1 + first.endswith("rewrite")


@pytest.mark.parametrize("name", ["append", "append and rewrite", "delete", "update", "compact"])
def test_update_is_atomic_when_disk_is_full(path, name):
    assert_survives_full_disk(path.parent, lambda: read_state(path), lambda: ACTIONS[name](path), samples=0)


KEYED_TABLE = make_table(6, y="no", key=range(6))
KEYED_ACTIONS = {
    "update": lambda path: update_rows(path, {"key": [1, 4], "y": ["yes", "yes"]}, threads=1),
    "replace": lambda path: append(path, make_table(3, 1, y="no", key=[1, 4, 9]), replace=True, threads=1),
}


@pytest.mark.parametrize(("name", "last_layout"), [("update", "mapped"), ("replace", "archive")])
def test_update_of_several_shards_is_atomic_under_power_loss(tmp_path, name, last_layout):
    write_file(tmp_path / "1.bitpaths", KEYED_TABLE[:3], id="key")
    write_file(tmp_path / "2.bitpaths", KEYED_TABLE[3:], id="key", layout=last_layout)
    compact(tmp_path)
    before, recovered_phases = read_state(tmp_path), set()

    def read_state_and_recover():
        state = read_state(tmp_path)
        phase = state == before, *(Snapshot(path).generation for path in sorted(tmp_path.glob("[!.]*")))
        if phase not in recovered_phases:
            recovered_phases.add(phase)
            delete(tmp_path, [], threads=1)  # Any update finishes or discards the interrupted one.
            assert read_state(tmp_path) == state and not list(tmp_path.glob("*.staged"))
        return state

    assert_survives_crashes(tmp_path, read_state_and_recover, lambda: KEYED_ACTIONS[name](tmp_path), samples=0)
    assert read_state(tmp_path) != before


def test_replacement_in_file_is_atomic(tmp_path):
    path = write_file(tmp_path / "t.bitpaths", KEYED_TABLE, id="key")
    assert_survives_crashes(tmp_path, lambda: read_state(path), lambda: KEYED_ACTIONS["replace"](path), samples=1)
    assert read_state(path)[0] == [0, 2, 3, 5, 1, 4, 9]


def test_compress_is_atomic(tmp_path):
    path, _ = tmp_path / "t.bitpaths", fit_forest()
    assert_survives_full_disk(tmp_path, lambda: read_state(path), lambda: write_file(path, SMALL_TABLE), samples=0)
    path.unlink()
    assert_survives_crashes(tmp_path, lambda: read_state(path), lambda: write_file(path, SMALL_TABLE), samples=1)


# Imports once, then forks a writer per input line. Step n appends rows 2n and 2n + 1 with label n, then deletes row 2n.
WRITER_SCRIPT = """
import os, sys
import bpformat as bp
from bpformat.api.update import append, compact, delete

def run_step(path):
    step = int(bp.open(path).ids[-1]) // 2 + 1
    append(path, {name: [step % 7 - 3.0] * 2 for name in "abcd"} | {"y": [str(step)] * 2}, threads=1)
    os.write(1, b"added %d\\n" % (2 * step + 1))
    delete(path, [2 * step], threads=1)
    os.write(1, b"deleted %d\\n" % (2 * step))
    if step % 3 == 0:
        compact(path, threads=1)

run_step(sys.argv[1])
for _ in sys.stdin:
    if not (child := os.fork()):
        os.write(1, b"started %d\\n" % os.getpid())
        while True:
            run_step(sys.argv[1])
    os.write(1, b"ended %d\\n" % os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Requires os.fork.")
def test_killed_writer_loses_no_commit_and_does_not_affect_reader(tmp_path):
    path, rng, query = write_file(tmp_path / "t.bitpaths", make_table(2, y="0")), random.Random(0), make_table(1)
    events = {"added": [], "deleted": [], "started": [], "ended": []}
    command = [sys.executable, "-W", "ignore", "-c", WRITER_SCRIPT, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as writer:

        def read_until(expected_event):
            for event, value in map(str.split, writer.stdout):
                events[event].append(int(value))
                if event == expected_event:
                    return int(value)
            pytest.fail("The writer exited unexpectedly.")

        reader = bp.open(path, threads=1)
        for _ in range(6):
            writer.stdin.write("go\n")
            child_pid = read_until("started")
            try:
                read_until("added")  # Shows that the previous writer's lock was released.
                for _ in range(rng.randint(1, 25)):
                    reader.refresh()
                    precedents = reader.precedents(query, len(reader))
                    assert len(precedents) == len(reader) and (precedents.y.astype(int) == precedents.id // 2).all()
                    assert reader.ids[-1] % 2 == 1
            finally:
                os.kill(child_pid, signal.SIGKILL)
            assert read_until("ended") == signal.SIGKILL
            ids = set(read_state(path)[0])
            assert ids >= set(events["added"]) and ids.isdisjoint(events["deleted"])
    compact(path)
    assert list(tmp_path.iterdir()) == [path]
