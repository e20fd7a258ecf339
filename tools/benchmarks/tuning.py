"""The time of tuning, relative to an untuned compression."""

from functools import partial

import bpformat as bp
from benchmarks import format_ratio, measure_min_seconds, print_header, print_row

TABLES = ("tic_tac_toe", "scene", "fashion_mnist_2_4", "adult", "diamonds", "covertype")


def run_benchmark(context):
    print_header("Table", "Untuned, s", "tune=True", "tolerance=0.005", "Bits within the tolerance")
    for name, table in context.iter_tables(*TABLES):
        path = context.temporary_directory / f"{name}.bitpaths"
        compress = partial(compress_table, table, path, context.threads)
        untuned_seconds, *tuned_seconds = measure_min_seconds(
            compress, partial(compress, tune=True), partial(compress, tolerance=0.005), repeats=1
        )
        slowdowns = [format_ratio(seconds / untuned_seconds) for seconds in tuned_seconds]
        with bp.open(path) as dataset:  # The call with a tolerance wrote it last.
            print_row(name, untuned_seconds, *slowdowns, dataset.info()["code_bits"])


def compress_table(table, path, threads, **options):
    bp.compress(table, path, target="target", overwrite=True, threads=threads, **options).close()
