"""The `demo` command: round trips on a table that scikit-learn bundles."""

import gzip
import importlib.util
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bpformat._utils.garbage_collection import pause_garbage_collection
from bpformat._utils.parallel import resolve_thread_count
from bpformat.cli import arguments
from bpformat.cli.formatting import format_size
from bpformat.errors import Error

_PIXEL_COUNT = 64
_COMPILE_SCRIPT = """
import gc, pathlib, sys
gc.disable()
from bpformat.cli.workloads import compile_without_training
compile_without_training(pathlib.Path(sys.argv[1]))
"""


def register_commands(commands: arguments.Commands) -> None:
    arguments.add_command(commands, "demo", _run_demo, has_paths=False)


def _run_demo(options: Namespace) -> None:
    """Compress a table of handwritten digits, losslessly and not, restore it, and predict held-out rows."""
    with (
        tempfile.TemporaryDirectory() as directory,
        _compile_in_background(directory) as wait_for_kernels,
        pause_garbage_collection(),
    ):
        _run_round_trips(Path(directory), wait_for_kernels)


def _run_round_trips(directory: Path, wait_for_kernels: Callable[[], object]) -> None:
    import numpy as np
    from pyarrow.csv import read_csv

    import bpformat as bp
    from bpformat.tables.arrays import get_values, to_arrow

    csv_path, test_path = _write_digits(directory)
    table, test_table = read_csv(csv_path), read_csv(test_path)
    print(f"Handwritten digits: {len(table):,} rows to store and {len(test_table)} held out, of 64 pixels each.\n")
    print(f"{'CSV':<18}{format_size(csv_path.stat().st_size):>9}", flush=True)

    paths = {label: directory / label for label in ("lossless archive", "lossy, mapped")}
    bp.compress(csv_path, paths["lossless archive"], target="digit", lossless=True, layout="archive").close()
    with bp.Dataset(paths["lossless archive"]) as dataset:
        if not dataset.to_arrow().equals(table):
            raise Error("The table that was restored from the lossless archive differs from the CSV file.")

    wait_for_kernels()  # Otherwise this process would compile the search kernels a second time.
    bp.convert(paths["lossless archive"], paths["lossy, mapped"], layout="mapped", lossless=False).close()
    for label, path in paths.items():
        with bp.Dataset(path) as dataset:
            accuracy = np.mean(np.asarray(dataset.predict(test_table)) == get_values(to_arrow(test_table["digit"])))
        print(f"{label:<18}{format_size(path.stat().st_size):>9}   accuracy on held-out rows {accuracy:.1%}")

    print(f"\nRestored from the lossless archive: all {len(table) * table.num_columns:,} cells equal the CSV file's.")
    print("The mapped layout is the fastest to query, and an archive without --lossless is the smallest.")
    print("A lossy file stores only codes and labels. It is not anonymous: codes often identify small integers.")


def _write_digits(directory: Path) -> tuple[Path, Path]:
    """Write three quarters of the rows to one CSV file and the rest to another, without importing scikit-learn."""
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    lines = gzip.decompress(Path(package.origin).with_name("datasets").joinpath("data/digits.csv.gz").read_bytes())
    rows = lines.decode().splitlines()
    header = ",".join([*(f"pixel_{index}" for index in range(_PIXEL_COUNT)), "digit"])
    paths = directory / "train.csv", directory / "test.csv"
    for path, is_test in zip(paths, (False, True), strict=True):
        selected_rows = [row for index, row in enumerate(rows) if (index % 4 == 0) == is_test]
        path.write_text("\n".join([header, *selected_rows, ""]))
    return paths


@contextmanager
def _compile_in_background(directory: str) -> Iterator[Callable[[], object]]:
    """Fill the kernel cache from a second process, because numba compiles only one function at a time."""
    if resolve_thread_count(None) == 1:
        yield lambda: None
        return
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _COMPILE_SCRIPT, directory], stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process.wait
        finally:
            process.kill()
