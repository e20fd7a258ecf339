"""Queries with per-row filters, compared with unfiltered queries on the same file."""

import time
from functools import partial

import numpy as np

import bpformat as bp
from benchmarks import measure_min_seconds, print_header, print_row

QUERY_COUNT = 1000
SINGLE_QUERY_COUNT = 100
FILTERS = {
    "`match_on` (10 values), `before`": {"match_on": "region", "before": "opened"},
    "`match_on` (20,000 values), `before`": {"match_on": "account", "before": "opened"},
    "`before`": {"before": "opened"},
    "`where` (10% of rows)": {"where": "region=3"},
}


def run_benchmark(context):
    print_header("Table", "Filter", "First call, ms", f"{QUERY_COUNT} queries, ms", "Of unfiltered", "One query, ms")
    for name, table in context.iter_tables("adult", "covertype"):
        rng, row_count = np.random.default_rng(0), len(table)
        table = table.sample(frac=1, random_state=0).assign(
            region=rng.integers(0, 10, row_count),
            account=rng.integers(0, 20_000, row_count),
            opened=rng.permutation(row_count),
        )
        queries, path = table[:QUERY_COUNT], context.temporary_directory / "filtered.bitpaths"
        options = {"target": "target", "keep": ["region", "account", "opened"], "threads": context.threads}
        with bp.compress(table[QUERY_COUNT:], path, overwrite=True, **options) as dataset:
            dataset.predict(queries[:1], before="region")  # Load the kernels before timing.
            for description, filters in {"None": {}, **FILTERS}.items():
                print_row(name, description, *measure_filter(dataset, queries, filters))


def measure_filter(dataset, queries, filters):
    predict, rows = partial(dataset.predict, **filters), queries[:SINGLE_QUERY_COUNT].to_dict("records")
    start = time.perf_counter()
    predict(rows[0])
    first_seconds = time.perf_counter() - start
    batch_seconds, unfiltered_seconds, single_seconds = measure_min_seconds(
        lambda: predict(queries), lambda: dataset.predict(queries), lambda: list(map(predict, rows))
    )
    ratio = f"{batch_seconds / unfiltered_seconds:.1f}x"
    return 1000 * first_seconds, 1000 * batch_seconds, ratio, 1000 * single_seconds / len(rows)
