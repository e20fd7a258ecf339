"""Seconds per operation on generated tables of extreme shapes, to expose superlinear scaling."""

import contextlib
import io

import numpy as np
import pandas as pd

import bpformat as bp
from benchmarks import print_header, print_row, time_call
from bpformat.cli import main
from bpformat.tables.io.writers import write_frames

IS_SLOW = True

MAX_QUERY_COUNT = 1000
MAX_CSV_ROWS = 500_000
SHAPES = {
    "10 rows": {"row_count": 10},
    "100,000 rows": {},
    "2M rows": {"row_count": 2_000_000},
    "3 columns": {"column_count": 3},
    "10,000 columns": {"row_count": 2000, "column_count": 10_000},
    "1 tree": {"trees": 1},
    "3,000 trees": {"row_count": 10_000, "trees": 3000},
    "Depth 2": {"depth": 2},
    "Depth 25": {"depth": 25},
    "1,000 classes": {"class_count": 1000},
    "100,000 categories": {"row_count": 500_000, "category_count": 100_000},
}


def run_benchmark(context):
    operation_names = list(time_operations(context, row_count=2000))  # This also compiles the kernels.
    shapes = context.requested_tables or list(SHAPES)
    timings = [time_operations(context, **SHAPES[shape]) for shape in shapes]
    print_header("Operation", *shapes)
    for name in operation_names:
        print_row(name, *(f"{seconds[name]:.3f}" if name in seconds else "" for seconds in timings))


def generate_table(row_count, column_count, class_count, category_count):
    rng = np.random.default_rng(0)
    feature_matrix = rng.standard_normal((row_count, column_count), np.float32).round(2)
    table = pd.DataFrame(feature_matrix, columns=[f"x{index}" for index in range(column_count)])
    signal = feature_matrix[:, 0] + feature_matrix[:, 1] * feature_matrix[:, 2]
    if category_count:
        category_codes = rng.integers(category_count, size=row_count)
        table["shop"] = pd.Categorical.from_codes(category_codes, [f"s{index}" for index in range(category_count)])
        signal += category_codes % 2
    ranks = signal.argsort().argsort()
    return table.assign(target=ranks * class_count // row_count)


def time_operations(context, row_count=100_000, column_count=12, class_count=2, category_count=0, **forest_options):
    """Return the seconds by operation name. Operations that take rows or ids get at most `MAX_QUERY_COUNT`."""
    table = generate_table(row_count, column_count, class_count, category_count)
    queries = table[:MAX_QUERY_COUNT]
    directory = context.temporary_directory
    path = directory / "file"
    options = {"overwrite": True, "threads": context.threads}
    timings = {}

    def record_time(name, function, *arguments, **keywords):
        timings[name], result = time_call(function, *arguments, **keywords)
        return result

    record_time(
        "compress", bp.compress, table, path, target="target", task="classification", **forest_options, **options
    )
    dataset = record_time("open", bp.open, path, threads=context.threads)
    for name in ("predict", "precedents"):
        record_time(name, getattr(dataset, name), queries)
    for name in ("decode", "ercp"):
        record_time(name, getattr(dataset, name), np.arange(len(queries)))
    record_time("explain", dataset.explain, 0)
    record_time("verify", bp.verify, path)
    for layout in ("archive", "hdf5"):
        record_time(f"to {layout}", bp.convert, path, directory / layout, layout=layout, **options)
        record_time(f"from {layout}", bp.convert, directory / layout, directory / "mapped", layout="mapped", **options)
    ids = record_time("append", bp.append, path, queries)
    record_time("delete", bp.delete, path, ids)
    record_time("compact", bp.compact, path)
    tree = record_time("ptree fit", bp.ProbabilityTree.fit, table, bins=8)
    record_time("sample", tree.sample, MAX_QUERY_COUNT, seed=0)
    if row_count <= MAX_CSV_ROWS and not forest_options:
        timings |= time_commands(context, table)
    return timings


def time_commands(context, table):
    """Return the seconds by name of the commands that read or write CSV. They run in this process."""
    source, output, lossy, lossless, tree = (
        context.temporary_directory / name for name in ("source.csv", "output.csv", "lossy", "lossless", "tree")
    )
    timings = {"write CSV": time_call(write_frames, [table], source, overwrite=True)[0]}
    categorical = ["--categorical", "shop"] if "shop" in table else []
    compress = ["compress", source, "--target", "target", "--task", "classification", *categorical]
    commands = {
        "compress CSV": [*compress, "-o", lossy],
        "decode to CSV": ["decode", lossy, "-o", output],
        "lossless CSV": [*compress, "--lossless", "-o", lossless],
        "export to CSV": ["export", lossless, "-o", output],
        "ptree fit CSV": ["ptree", "fit", source, "--bins", 8, "-o", tree],
        "sample to CSV": ["ptree", "sample", tree, "-n", MAX_QUERY_COUNT, "-o", output],
    }
    for name, arguments in commands.items():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            timings[name], status = time_call(main, [*map(str, arguments), "--overwrite"])
        if status:
            raise RuntimeError(errors.getvalue())
    return timings
