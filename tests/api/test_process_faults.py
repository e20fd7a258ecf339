"""Signals, forks, a faulty kernel cache and large outputs, through the public API and the command line only."""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat.cli import main
from tests.api.update_samples import make_table, write_file

# Imports once, and forks for each case. It prints the result of each case as JSON.
FORKING_SCRIPT = """
import fcntl, json, os, signal
import bpformat as bp
from bpformat.cli import main

TABLE = {"x": [1, 2], "y": ["a", "b"]}
WRITERS = {
    "compress": lambda: bp.compress(TABLE, "output", target="y", trees=1, threads=1),
    "convert": lambda: bp.convert("data", "output", layout="mapped", threads=1),
    "decode": lambda: main(["decode", "data", "-o", "output.csv", "--threads", "1"]),
}

def run_in_child(function):
    if not (child := os.fork()):
        function()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def write_until_signal(write, number):
    os.fsync = os.fdatasync = lambda descriptor: signal.raise_signal(number)
    write()

def iter_chunks_until_killed():
    yield from (TABLE, TABLE)
    if not os.fork():
        os.close(write_end)
        os.read(read_end, 1)
        os._exit(0)
    signal.raise_signal(signal.SIGKILL)

signal.signal(signal.SIGHUP, signal.SIG_DFL)
bp.compress(TABLE, "data", target="y", trees=1, threads=1).decode()
results = {}
for name, write in WRITERS.items():
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGKILL:
        old_names = set(os.listdir())
        status = run_in_child(lambda: write_until_signal(write, number))
        if number == signal.SIGKILL:
            bp.compact("data", threads=1)
        results[f"{name} {number.name}"] = [status == -number, sorted(set(os.listdir()) - old_names)]
read_end, write_end = os.pipe()
status = run_in_child(lambda: bp.append("data", iter_chunks_until_killed(), threads=1))
results["fork"] = [status, run_in_child(lambda: (signal.alarm(10), bp.delete("data", 0, threads=1)))]
print(json.dumps(results))
"""

# Looking up a text id compiles one small kernel, and writes no other file.
LOOKUP_SCRIPT = """
import bpformat as bp
try:
    bp.delete("data", "unknown")
except bp.InputError as error:
    print(error)
"""


def run_script(script, directory, **environment):
    return subprocess.check_output(
        [sys.executable, "-c", script], cwd=directory, env=os.environ | environment, text=True
    )


@pytest.fixture(scope="module")
def fork_results(tmp_path_factory):
    return json.loads(run_script(FORKING_SCRIPT, tmp_path_factory.mktemp("forks")))


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGKILL"])
@pytest.mark.parametrize("command", ["compress", "convert", "decode"])
def test_terminated_writer_leaves_no_file(fork_results, command, signal_name):
    """After SIGKILL, the next write removes the temporary file."""
    assert fork_results[f"{command} {signal_name}"] == [True, []]


def test_update_succeeds_while_child_of_killed_writer_runs(fork_results):
    assert fork_results["fork"] == [-9, 0]


@pytest.mark.parametrize("fault", ["empty entries", "full disk"])
def test_faulty_kernel_cache_changes_no_result(tmp_path, fault):
    write_file(tmp_path / "data", make_table(2000, key=[f"k{index}" for index in range(2000)]), id="key")
    cache, script = tmp_path / "cache", LOOKUP_SCRIPT
    if fault == "full disk":
        script = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)){script}"
    else:
        run_script(script, tmp_path, NUMBA_CACHE_DIR=str(cache))
        entries = [path for path in cache.rglob("*") if path.is_file()]
        assert entries
        for path in entries:
            path.write_bytes(b"")
    assert "has no id 'unknown'" in run_script(
        script, tmp_path, NUMBA_CACHE_DIR=str(cache), PYTHONDONTWRITEBYTECODE="1"
    )


def test_hdf5_table_keeps_no_file_open(tmp_path):
    with h5py.File(path := tmp_path / "table.h5", "w") as file:
        file["x"] = np.arange(12.0).reshape(6, 2)
    table = bp.read_table(path)
    assert len(bp.compress(table, tmp_path / "data", target=list("ababab"), trees=2)) == 6
    assert str(path) not in map(os.path.realpath, Path("/proc/self/fd").iterdir())


def test_predict_command_holds_few_probabilities_at_once(tmp_path):
    row_count = 4000
    table = make_table(row_count, y=[f"class {index}" for index in range(row_count)])
    path = write_file(tmp_path / "data", table, task="classification")
    table.to_parquet(tmp_path / "queries.parquet")
    bp.open(path).predict(table[:1])  # Loads the kernels.
    tracemalloc.start()
    status = main(["predict", str(path), str(tmp_path / "queries.parquet"), "-o", str(tmp_path / "output.csv")])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (status, len(pd.read_csv(tmp_path / "output.csv"))) == (0, row_count)
    assert peak_bytes < 8 * row_count**2  # The size of all probabilities.
