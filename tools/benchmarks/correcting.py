"""The cost of correcting a few rows, by the size of the file."""

import time

import numpy as np

import bpformat as bp
from benchmarks import print_header, print_row

CALL_COUNT = 100
ROWS_PER_CALL = 10


def run_benchmark(context):
    print_header("Table", "Rows", "update_rows, ms", "append(replace=True), ms")
    for name, table in context.iter_tables("adult", "covertype"):
        table = table.sample(frac=1, random_state=0).assign(key=np.arange(len(table)))
        for rows in (table[: len(table) // 10], table):
            print_row(name, f"{len(rows):,}", *measure_corrections(context, rows))


def measure_corrections(context, table):
    """Return the mean milliseconds per call of each function, including any compaction."""
    path, threads = context.temporary_directory / "corrected.bitpaths", context.threads
    bp.compress(table, path, target="target", id="key", overwrite=True, threads=threads).close()
    batches = [table.sample(ROWS_PER_CALL, random_state=seed) for seed in range(CALL_COUNT)]
    milliseconds = []
    for correct in (
        lambda batch: bp.update_rows(path, batch[["key", "target"]], threads=threads),
        lambda batch: bp.append(path, batch, replace=True, threads=threads),
    ):
        correct(batches[0])  # Resolves the lazy imports.
        start = time.perf_counter()
        for batch in batches:
            correct(batch)
        milliseconds.append(1000 * (time.perf_counter() - start) / CALL_COUNT)
    return milliseconds
