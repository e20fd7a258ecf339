"""Wall time of commands in a new process, with an empty and a full kernel cache."""

import compileall
import os
import tempfile
from pathlib import Path

from sklearn.datasets import load_digits

import bpformat as bp
from benchmarks import print_header, print_row, run_script

COMMAND_SCRIPT = "import sys; from bpformat.cli import main; sys.stderr = sys.stdout; sys.exit(main())"
UNIT_SCRIPT = "import sklearn.ensemble"
COLD_REPEATS = 2
WARM_REPEATS = 5


def run_benchmark(context):
    compileall.compile_dir(Path(bp.__file__).parent, quiet=2)  # As pip does, and did for the unit's modules.
    directory = context.temporary_directory
    table_path, query_path = directory / "table.csv", directory / "queries.csv"
    table = load_digits(as_frame=True).frame.astype(int)
    table[100:].to_csv(table_path, index=False)
    table[:100].to_csv(query_path, index=False)
    for layout in ("mapped", "archive"):
        bp.compress(table_path, directory / layout, target="target", layout=layout).close()
    compress = ["compress", table_path, "-t", "target", "-o", directory / "output", "--overwrite"]
    commands = {
        "demo": ["demo"],
        "compress": compress,
        "compress --lossless --layout archive": [*compress, "--lossless", "--layout", "archive"],
        "predict": ["predict", directory / "mapped", query_path],
        "predict, on an archive": ["predict", directory / "archive", query_path],
    }
    print(f"The table has {len(table) - 100:,} rows and the query 100. The unit is `python -c '{UNIT_SCRIPT}'`.")
    print_header("Command", "Unit, s", "Cold, s", "Cold, units", "Warm, s", "Warm, units")
    for name, arguments in commands.items():
        unit, cold, warm = time_command(arguments, directory)
        print_row(f"`{name}`", unit, cold, cold / unit, warm, warm / unit)


def time_command(arguments, directory):
    """Return the minimum seconds of the unit, and of the command with an empty and with a full kernel cache."""
    unit_times, cold_times, warm_times = [], [], []
    for repeat in range(COLD_REPEATS + WARM_REPEATS):
        if repeat < COLD_REPEATS:
            environment = os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=directory)}
        unit_times.append(run_script(UNIT_SCRIPT)[0])
        seconds, _ = run_script(COMMAND_SCRIPT, *arguments, environment=environment)
        (cold_times if repeat < COLD_REPEATS else warm_times).append(seconds)
    return min(unit_times), min(cold_times), min(warm_times)
