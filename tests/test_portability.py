"""Other tests again, compiled for a CPU with no vector extensions, with bounds and undefined arithmetic checked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SEARCH = ["tests/search/test_searcher.py", "-k", "oracle or every_width"]
ARCHIVES = ["tests/layouts/archive", "tests/conformance/test_library.py", "-k", "round_trip or content"]
AS_AVX512 = "from bpformat.search import emitter; emitter.HAS_AVX512 = emitter.HAS_VECTOR_POPCOUNT = True"


@pytest.mark.parametrize(
    ("prelude", "tests"),
    [("pass", SEARCH), (AS_AVX512, SEARCH), ("pass", ARCHIVES)],
    ids=["search by look-up", "search as with AVX-512", "archives"],
)
def test_any_cpu_gives_the_same_answers(prelude, tests, tmp_path):
    arguments = [*tests, "-q", "-p", "no:cacheprovider", "-p", "tests.undefined"]
    script = f"{prelude}; import pytest, sys; sys.exit(pytest.main({arguments!r}))"
    cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    environment = os.environ | cpu | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_BOUNDSCHECK": "1"}
    root = Path(__file__).parent.parent
    run = subprocess.run([sys.executable, "-c", script], cwd=root, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
