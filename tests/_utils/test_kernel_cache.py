import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bpformat

CALLEE = """
from bpformat._utils.jit import inline

@inline
def add_constant(value):
    return value + {}
"""
CALLER = """
from bpformat.callee import add_constant
from bpformat._utils.jit import kernel

@kernel
def call(value):
    return add_constant(value)
"""
SCRIPT = "from bpformat.caller import call; print(call(1), call.stats.cache_hits.total())"


@pytest.fixture
def package(tmp_path):
    """A copy of the package with two more modules: a kernel, and its callee."""
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(bpformat.__file__).parent, tmp_path / "bpformat", ignore=ignored)
    (package / "callee.py").write_text(CALLEE.format(1))
    (package / "caller.py").write_text(CALLER)
    return package


def run_kernel(package, prelude="pass"):
    """Return the kernel's result and the number of cache hits in a new process."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package.parent / "cache")}
    command = [sys.executable, "-B", "-c", f"{prelude}; {SCRIPT}"]
    output = subprocess.check_output(command, cwd=package.parent, env=environment, text=True)
    return tuple(map(int, output.split()))


def list_entries(package):
    return [path for path in (package.parent / "cache").rglob("*") if path.is_file()]


def test_editing_a_callee_or_the_version_recompiles(package):
    assert [run_kernel(package), run_kernel(package)] == [(2, 0), (2, 1)]
    (package / "callee.py").write_text(CALLEE.format(5))
    assert run_kernel(package) == (6, 0)
    next(package.rglob("version.py")).write_text('__version__ = "99"')
    assert run_kernel(package) == (6, 0)
    assert len(list_entries(package)) == 1


def test_an_empty_or_corrupt_entry_recompiles(package):
    run_kernel(package)
    [entry] = list_entries(package)
    original = entry.read_bytes()
    for corrupt in (b"", original[:-500] + bytes(500)):
        entry.write_bytes(corrupt)
        assert run_kernel(package) == (2, 0)
    assert run_kernel(package) == (2, 1)


def test_a_full_cache_disk_costs_only_compile_time(package):
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run_kernel(package, limit_file_size) == (2, 0)
    assert list_entries(package) == []


def test_a_read_only_cache_is_read(package):
    forbid_writes = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    run_kernel(package)
    [entry] = list_entries(package)
    entry.parent.chmod(0o555)
    assert run_kernel(package, forbid_writes) == (2, 1)
    entry.parent.chmod(0o755)
