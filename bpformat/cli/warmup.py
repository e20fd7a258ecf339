"""The `warmup` command."""

import compileall
import sys
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path

from bpformat._utils.progress import track_progress
from bpformat.cli import arguments
from bpformat.errors import Error


def register_commands(commands: arguments.Commands) -> None:
    arguments.add_command(commands, "warmup", _run_warmup, has_paths=False)


def _run_warmup(options: Namespace) -> None:
    """Compile every kernel into the cache, so that later commands start fast, for example in a container image.

    The cache is in NUMBA_CACHE_DIR if that is set. It is specific to the CPU model.
    """
    from bpformat._utils.kernel_cache import save_errors
    from bpformat.cli.workloads import WORKLOADS

    compileall.compile_dir(Path(__file__).parents[1], quiet=2)  # Not every installer compiles bytecode.
    save_errors.clear()
    with warnings.catch_warnings(action="ignore"), track_progress("Warming up", len(WORKLOADS), "workloads") as advance:
        for run_workload in WORKLOADS:
            with tempfile.TemporaryDirectory() as directory:
                run_workload(Path(directory))
            if save_errors:
                raise Error(
                    f"Cannot write the kernel cache ({save_errors[0]}); set NUMBA_CACHE_DIR to a writable path."
                )
            advance(1)
    print("The kernel cache is complete.", file=sys.stderr)
