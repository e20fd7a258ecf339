import os
import subprocess
import sys
import threading
import zlib

import numpy as np
import pytest

import bpformat as bp
from bpformat._utils.parallel import read_cpu_quotas


def run_script(script, directory, **environment):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    assert result.stderr == ""
    return result.stdout.strip()


def test_one_thread_computes_every_checksum(tmp_path, monkeypatch):
    thread_ids, crc32 = set(), zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda *args: thread_ids.add(threading.get_ident()) or crc32(*args))
    table = {"x": np.arange(600.0), "note": [f"{index:10000}" for index in range(600)]}
    path = tmp_path / "data.bitpaths"
    assert len(bp.compress(table, path, keep="note", trees=2, threads=1).kept) == 600
    bp.append(path, table, threads=1)
    bp.compact(path, threads=1)
    assert thread_ids == {threading.get_ident()}


def test_compress_in_thread_that_outlives_main_thread(tmp_path):
    script = """
import threading
import bpformat as bp
def run():
    threading.main_thread().join()
    print(len(bp.compress({"x": range(5000), "y": list("ab") * 2500}, "data.bitpaths", target="y", threads=2)))
threading.Thread(target=run).start()
"""
    assert run_script(script, tmp_path) == "5000"


def test_python_cpu_count_sets_default(tmp_path):
    script = """
import threading, zlib
thread_ids, crc32 = set(), zlib.crc32
zlib.crc32 = lambda *args: thread_ids.add(threading.get_ident()) or crc32(*args)
import bpformat as bp
bp.verify("data.bitpaths")
print(len(thread_ids))
"""
    table = {"x": np.arange(600.0), "note": [f"{index:10000}" for index in range(600)]}
    bp.compress(table, tmp_path / "data.bitpaths", keep="note", trees=2).close()
    assert run_script(script, tmp_path, PYTHON_CPU_COUNT="1") == "1"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, (2,)),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, (3,)),
        ("4:cpu:/docker/a\n3:memory:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, (1,)),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, ()),
    ],
)
def test_cpu_quotas(tmp_path, groups, files, expected):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert read_cpu_quotas(tmp_path) == expected
