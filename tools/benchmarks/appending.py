"""A file after many small appends, compared with its compacted copy."""

import shutil
import time

import bpformat as bp
from benchmarks import format_ratio, measure_min_seconds, print_header, print_row

APPEND_COUNT = 1000
ROWS_PER_APPEND = 10
QUERY_COUNT = 1000


def run_benchmark(context):
    print_header("Table", "Initial rows", "Append, ms", "Size", "One query", f"{QUERY_COUNT} queries")
    for name, table in context.iter_tables("adult", "covertype"):
        table = table.sample(frac=1, random_state=0)
        for initial_row_count in (1000, len(table)):
            print_row(name, f"{initial_row_count:,}", *measure_appends(context, table, initial_row_count))


def measure_appends(context, table, initial_row_count):
    """Return the mean milliseconds per append, then the size and search times relative to the compacted copy."""
    threads = context.threads
    appended_path = context.temporary_directory / "appended.bitpaths"
    compacted_path = context.temporary_directory / "compacted.bitpaths"
    bp.compress(table[:initial_row_count], appended_path, target="target", overwrite=True, threads=threads).close()
    batches = [table.sample(ROWS_PER_APPEND, random_state=seed) for seed in range(APPEND_COUNT)]
    append = bp.append  # Resolve the lazy import before timing.
    start = time.perf_counter()
    for batch in batches:
        append(appended_path, batch, threads=threads)
    seconds_per_append = (time.perf_counter() - start) / APPEND_COUNT

    bp.compact(shutil.copy(appended_path, compacted_path), threads=threads)
    with bp.open(appended_path, threads=threads) as appended, bp.open(compacted_path, threads=threads) as compacted:
        codes = compacted.encode(table[-QUERY_COUNT:])
        single_seconds = measure_min_seconds(
            lambda: [appended.search(code) for code in codes], lambda: [compacted.search(code) for code in codes]
        )
        batch_seconds = measure_min_seconds(lambda: appended.search(codes), lambda: compacted.search(codes))
    size_ratio = appended_path.stat().st_size / compacted_path.stat().st_size
    return (
        1000 * seconds_per_append,
        f"{size_ratio:.2f}x",
        format_ratio(single_seconds[0] / single_seconds[1]),
        format_ratio(batch_seconds[0] / batch_seconds[1]),
    )
