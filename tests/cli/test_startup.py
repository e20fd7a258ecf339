import os
import pty
import subprocess
import sys

import pytest

WARMUP_SCRIPT = """
import gc, shlex, sys
import bpformat as bp
from bpformat._utils.jit import _Callee, _Kernel
from bpformat.cli import main

def list_signatures():
    kernels = [kernel for kernel in gc.get_objects() if type(kernel) is _Kernel]
    return {(kernel.__name__, signature) for kernel in kernels for signature in kernel.signatures}

assert main(["warmup"]) == 0
expected = list_signatures()
functions = [function for function in gc.get_objects() if type(function) in (_Callee, _Kernel)]
callee_names = {name for function in functions for name in function.py_func.__code__.co_names}
assert not [f for f in functions if type(f) is _Kernel and not f.signatures and f.__name__ not in callee_names]
for command in sys.argv[1:]:
    assert main(shlex.split(command)) == 0, command
with bp.open("file") as dataset:
    for size in range(20):
        row = {"size": size, "color": "red", "flag": True, "day": "2024-02-01"}
        dataset.predict(row), dataset.precedents(row)
assert list_signatures() == expected, list_signatures() - expected
"""
COMMANDS = [
    "compress table.csv -t label --keep count --trees 7 --depth 5 -o file",
    "compress table.csv -t count --task regression --forest boosted --trees 5 --predictor blend -o blend",
    "compress table.csv --lossless --layout archive --forest clustering --trees 4 -o lossless",
    "convert file file.h5",
    "convert file archive",
    *(f"predict {name} rows.csv --proba --explain" for name in ("file", "file.h5", "archive")),
    "predict file rows.csv --metric leaf --where count>2 --recall 0.9",
    "predict blend rows.csv --quantiles 0.5",
    "neighbors lossless rows.csv --metric ercp --before day",
    "neighbors file rows.csv --radius 3 --match-on count",
    "export lossless",
    "decode archive",
    "measure-drift file rows.csv",
    "score-outliers file",
    "find-label-errors file",
    "append file rows.csv",
    "delete file 1 2",
    "compact file",
    "ptree fit table.csv --min-count 20 -o tree.ptree",
    "ptree sample tree.ptree -n 10 --given color=red",
]
PREDICT_SCRIPT = """
import sys
from bpformat.cli import main
main(sys.argv[1:])
print(*{"pandas", "scipy.linalg", "sklearn", "tqdm"} & sys.modules.keys(), file=sys.stderr, end="")
"""
KERNEL_SCRIPT = """
import numpy as np
from bpformat.layouts.archive.values.logarithm import replace_with_logs
replace_with_logs(np.ones(1, np.int64))
replace_with_logs(np.ones(1, np.int32))
"""


@pytest.fixture
def run_script(table, new_rows, tmp_path):
    table.to_csv(tmp_path / "table.csv", index=False)
    new_rows.to_csv(tmp_path / "rows.csv", index=False)

    def run_script(script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process

    return run_script


def test_warmup_leaves_nothing_to_compile(run_script):
    assert "The kernel cache is complete." in run_script(WARMUP_SCRIPT, *COMMANDS).stderr


def test_warm_predict_imports_no_slow_library(run_script, mapped_path):
    _, warm = (run_script(PREDICT_SCRIPT, "predict", mapped_path, "rows.csv", "--proba") for _ in range(2))
    assert (warm.stderr, len(warm.stdout.splitlines())) == ("", 201)


def test_only_a_terminal_is_told_of_compilation_and_only_once(tmp_path):
    def run_kernels(cache_name, stderr):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / cache_name)}
        return subprocess.run([sys.executable, "-c", KERNEL_SCRIPT], env=environment, stderr=stderr, check=True).stderr

    assert run_kernels("warm", subprocess.PIPE) == b""
    reader, terminal = pty.openpty()
    run_kernels("warm", terminal)
    os.write(terminal, b"cold:")
    run_kernels("cold", terminal)
    output = os.read(reader, 1000)
    os.close(reader)
    os.close(terminal)
    assert output == b"cold:bpformat: compiling kernels; later runs load them from a cache.\r\n"
