"""Probability trees, compared with pandas and Parquet."""

import bpformat as bp
from benchmarks import measure_min_seconds, print_header, print_row

SAMPLE_ROW_COUNT = 1_000_000


def run_benchmark(context):
    print_header(
        "Table", "Build, s", "Time / groupby", "Sample 1M, s", "Time / DataFrame.sample", "Bytes", "zstd Parquet"
    )
    for name, table in context.iter_tables("income_survey", "mushroom", "connect_4", "military"):
        print_row(name, *measure_exact_tree(table, context.temporary_directory / f"{name}.ptree"))

    print_header("Table", "min_count", "One-column distance", "Two-column distance", "Copies of unique rows")
    for name, table in context.iter_tables("income_survey", "adult"):
        for min_count in (1, 20):
            report = bp.ProbabilityTree.fit(table, min_count=min_count).compare(table)
            print_row(name, min_count, report.one_column.mean(), report.two_column.mean(), f"{report.copied:.1%}")


def measure_exact_tree(table, path):
    tree = bp.ProbabilityTree.fit(table)
    tree.save(path)
    fit_seconds, groupby_seconds = measure_min_seconds(
        lambda: bp.ProbabilityTree.fit(table),
        lambda: table.groupby(list(table), observed=True, dropna=False).size(),
    )
    sample_seconds, pandas_sample_seconds = measure_min_seconds(
        lambda: tree.sample(SAMPLE_ROW_COUNT), lambda: table.sample(SAMPLE_ROW_COUNT, replace=True)
    )
    parquet_size = len(table.to_parquet(compression="zstd"))
    return (
        fit_seconds,
        fit_seconds / groupby_seconds,
        sample_seconds,
        sample_seconds / pandas_sample_seconds,
        f"{path.stat().st_size:,}",
        f"{parquet_size:,}",
    )
