"""100 million rows in shards, written and searched on a local Dask cluster."""

import statistics
from functools import partial

import numpy as np
import pandas as pd

import bpformat as bp
from benchmarks import find_table, get_peak_memory_bytes, print_header, print_row, time_call

IS_SLOW = True

ROW_COUNT = 100_000_000
ROWS_PER_SHARD = 2_000_000
MAX_NOISE = 0.2  # In standard deviations of the column.
BATCH_QUERY_COUNT = 1000
SINGLE_QUERY_COUNT = 30


def run_benchmark(context, row_count=ROW_COUNT, rows_per_shard=ROWS_PER_SHARD):
    """Run on `context.threads` single-threaded workers."""
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    for name, table in context.iter_tables("electricity"):
        shard_directory = context.temporary_directory / name
        generate_rows = partial(sample_noisy_rows, find_table(context.data_directory, name), table["target"].to_numpy())
        queries = generate_rows(BATCH_QUERY_COUNT, seed=row_count)
        partition_seeds = range(row_count // rows_per_shard)
        frame = dd.from_map(partial(generate_rows, rows_per_shard), partition_seeds, meta=queries[:0])
        # With a memory limit, Dask would count the mapped shards as worker memory and terminate the worker.
        worker_options = {"n_workers": context.threads, "threads_per_worker": 1, "memory_limit": 0}
        with (
            LocalCluster(host="127.0.0.1", dashboard_address=None, **worker_options) as cluster,
            Client(cluster) as client,
        ):
            write_seconds, dataset = time_call(bp.compress, frame, shard_directory, target="target", client=client)
            write_peaks = get_worker_peak_megabytes(client), get_peak_megabytes()
            info = dataset.info()
            codes = dataset.codes(np.arange(min(rows_per_shard, 1_000_000)))
            distinct_fraction = len(np.unique(codes.view(f"V{codes.shape[1]}"))) / len(codes)
            print_header("Table", "Rows", "Shards", "Workers", "Write, s", "GB", "Distinct among the first 1M codes")
            print_row(
                name,
                f"{len(dataset):,}",
                info["shards"],
                context.threads,
                write_seconds,
                info["bytes"] / 1e9,
                f"{distinct_fraction:.1%}",
            )
            print_header("Peak MB while writing: a worker", "The client")
            print_row(*write_peaks)
            print_header(
                "Searched by",
                "Open, s",
                "First query, s",
                "One query, ms",
                f"{BATCH_QUERY_COUNT} queries, s",
                "Predict, s",
            )
            print_row("the workers", *measure_queries(shard_directory, queries, client=client))
            worker_peak = get_worker_peak_megabytes(client)
        print_row("this process", *measure_queries(shard_directory, queries, threads=context.threads))
        print_header("Peak MB while searching, mapped pages included: a worker", "This process")
        print_row(worker_peak, get_peak_megabytes())


def sample_noisy_rows(path, labels, row_count, seed):
    """Sample rows from the numeric columns of a table, and add uniform noise so that few codes are duplicates."""
    features = pd.read_parquet(path).drop(columns="target").select_dtypes("number").astype(np.float32)
    rng = np.random.default_rng(seed)
    row_indices = rng.integers(len(features), size=row_count)
    columns = {}
    for name, column in features.items():
        noise = (rng.random(row_count, np.float32) - 0.5) * np.float32(2 * MAX_NOISE * column.std())
        columns[name] = column.to_numpy()[row_indices] + noise
    columns["target"] = pd.factorize(labels)[0].astype(np.int16)[row_indices]
    return pd.DataFrame(columns, copy=False)


def measure_queries(shard_directory, queries, **open_options):
    open_seconds, dataset = time_call(bp.open, shard_directory, **open_options)
    codes = dataset.encode(queries)
    first_seconds, _ = time_call(dataset.search, codes[0])  # The first query verifies the checksums of all codes.
    single_seconds = statistics.median(time_call(dataset.search, code)[0] for code in codes[1 : 1 + SINGLE_QUERY_COUNT])
    batch_seconds, _ = time_call(dataset.search, codes)
    dataset.predict(queries[:1])
    predict_seconds, _ = time_call(dataset.predict, queries)
    return open_seconds, first_seconds, 1000 * single_seconds, batch_seconds, predict_seconds


def get_peak_megabytes():
    return round(get_peak_memory_bytes() / 1e6)


def get_worker_peak_megabytes(client):
    return max(client.run(get_peak_megabytes).values())
