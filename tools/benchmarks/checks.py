"""Data checks: label errors, outliers and drift."""

import warnings
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy.stats import ks_2samp
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score
from sklearn.model_selection import KFold, cross_val_predict, train_test_split

import bpformat as bp
from benchmarks import encode_numeric, measure_min_seconds, print_header, print_row, time_call
from benchmarks.decoding import write_without_statistics
from bpformat.query.checks.drift import DriftMonitor
from bpformat.tables.inference.roles import FeatureChunk

IS_SLOW = True
LABEL_TABLES = ("adult", "electricity", "connect_4")
OUTLIER_TABLES = ("adult", "electricity", "california_housing", "diamonds", "covertype", "higgs")
REGRESSION_TABLES = ("california_housing", "diamonds")
FLIP_RATE, FLIP_SEEDS = 0.03, range(3)
OUTLIER_COUNT, TOP_COUNT = 200, 250
MAX_STORED_ROWS, MAX_HELD_OUT_ROWS = 40_000, 10_000
BATCH_SIZES = (1, 10, 100, 1000, MAX_HELD_OUT_ROWS)


def run_benchmark(context):
    report_label_errors(context)
    report_outliers(context)
    report_false_drift(context)
    report_real_drift(replace(context, requested_tables=None))


def compress_table(context, name, table, **options):
    task = "regression" if name in REGRESSION_TABLES else "classification"
    path = context.temporary_directory / name
    return bp.compress(table, path, target="target", task=task, threads=context.threads, overwrite=True, **options)


def compress_both_ways(context, name, table):
    """Return the dataset with its column statistics and, as release 1.0 wrote it, without."""
    dataset, stripped_path = compress_table(context, name, table), context.temporary_directory / f"{name}.stripped"
    stripped_path.unlink(missing_ok=True)
    return dataset, bp.open(
        write_without_statistics(context.temporary_directory / name, stripped_path), threads=context.threads
    )


def split_table(table):
    stored, held_out = train_test_split(table, test_size=0.25, random_state=0)
    return stored[:MAX_STORED_ROWS].reset_index(drop=True), held_out[:MAX_HELD_OUT_ROWS]


def report_label_errors(context):
    print_header(
        "Average precision", "find_label_errors", "Seconds", "Leave-one-out vote", "LightGBM, 5 folds", "Seconds"
    )
    for (name, table), seed in product(context.iter_tables(*LABEL_TABLES), FLIP_SEEDS):
        if name in REGRESSION_TABLES:
            continue
        rng, row_indices = np.random.default_rng(seed), np.arange(len(table))
        labels, classes = pd.factorize(table["target"], sort=True)
        is_flipped = rng.random(len(table)) < FLIP_RATE
        labels = np.where(is_flipped, (labels + rng.integers(1, len(classes), len(table))) % len(classes), labels)
        dataset = compress_table(context, name, table.assign(target=labels))
        seconds, frame = time_call(dataset.find_label_errors)
        features = table.drop(columns="target")
        features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
        model, folds = LGBMClassifier(verbose=-1, n_jobs=context.threads), KFold(5, shuffle=True, random_state=0)
        peer_seconds, peer = time_call(cross_val_predict, model, features, labels, cv=folds, method="predict_proba")
        own_precision = average_precision_score(is_flipped[frame["id"]], frame["score"])
        vote_precision, peer_precision = (
            average_precision_score(is_flipped, -probabilities[row_indices, labels])
            for probabilities in (dataset.predict_proba(), peer)
        )
        print_row(f"{name}, seed {seed}", own_precision, seconds, vote_precision, peer_precision, peer_seconds)


def report_outliers(context):
    print_header(
        f"Corrupted rows in the top {TOP_COUNT}", "Rows", "score_outliers", "Without statistics", "IsolationForest"
    )
    for name, table in context.iter_tables(*OUTLIER_TABLES):
        stored, held_out = split_table(table)
        held_out, corrupted_rows = corrupt_cells(held_out, table)
        scores = [dataset.score_outliers(held_out) for dataset in compress_both_ways(context, name, stored)]
        matrix = np.nan_to_num(encode_numeric(pd.concat([stored, held_out]))[0])
        scores.append(-IsolationForest(random_state=0).fit(matrix[: len(stored)]).score_samples(matrix[len(stored) :]))
        top_rows = (np.argsort(-values, kind="stable")[:TOP_COUNT] for values in scores)
        print_row(name, len(held_out), *(f"{np.isin(corrupted_rows, rows).mean():.1%}" for rows in top_rows))


def corrupt_cells(rows, table):
    """In some rows, multiply by 100 a random numeric cell that then leaves the range of its column in `table`."""
    rng, numbers = np.random.default_rng(0), table.drop(columns="target").select_dtypes("number").astype(float)
    values = rows[numbers.columns].to_numpy(float, copy=True)
    leaves_range = (100 * values < numbers.min().to_numpy()) | (100 * values > numbers.max().to_numpy())
    row_indices = rng.choice(np.flatnonzero(leaves_range.any(axis=1)), OUTLIER_COUNT, replace=False)
    for row in row_indices:
        values[row, rng.choice(np.flatnonzero(leaves_range[row]))] *= 100
    return rows.assign(**dict(zip(numbers.columns, values.T, strict=True))), row_indices


def report_false_drift(context):
    print_header("Random held-out batches with drift", "Batches", "measure_drift", "Without statistics", "KS tests")
    for name, table in context.iter_tables(
        *sorted({path.stem for path in context.data_directory.glob("**/*.parquet")})
    ):
        if "target" not in table:
            continue
        stored, held_out = split_table(table)
        batches = [held_out[:size] for size in BATCH_SIZES]
        counts = [
            sum(bool(dataset.measure_drift(batch)["drifted"].any()) for batch in batches)
            for dataset in compress_both_ways(context, name, stored)
        ]
        print_row(name, len(batches), *counts, sum(bool(find_significant_columns(stored, batch)) for batch in batches))


def find_significant_columns(stored, batch):
    """Apply SciPy's two-sample test at the 5% level to each numeric column of the source, without a correction."""
    names = stored.drop(columns="target").select_dtypes("number").columns[:64]
    with warnings.catch_warnings(action="ignore"):
        return [
            name
            for name in names
            if ks_2samp(stored[name], batch[name], nan_policy="omit", method="asymp").pvalue < 0.05
        ]


def report_real_drift(context):
    for name, table in context.iter_tables("electricity"):
        first, last = table[: len(table) // 3], table[-len(table) // 3 :]
        datasets = compress_both_ways(context, name, first)
        frames = [dataset.measure_drift(last) for dataset in datasets]
        print_header("electricity, last third against first", "Distance", "Without statistics", "SciPy on the source")
        for column in first.drop(columns="target").select_dtypes("number"):
            cells = (
                f"{frame.loc[column, 'distance']:.2f}{' drifted' * int(frame.loc[column, 'drifted'])}"
                for frame in frames
            )
            print_row(column, *cells, f"{ks_2samp(first[column], last[column]).statistic:.2f}")
        print_header("Appended rows", "append, ms", "Its drift check, ms", "The check without statistics, ms")
        for size in 1, 100, 10_000:
            print_row(size, *(1000 * seconds for seconds in time_append(context, name, datasets, last[:size])))


def time_append(context, name, datasets, batch):
    def make_check(dataset):
        chunks = [FeatureChunk(matrix, [], None, []) for matrix in dataset.forest.schema.iter_matrices(batch)]
        return lambda: list(DriftMonitor(dataset._engine.row_reader).observe_chunks(chunks))

    check_seconds = measure_min_seconds(*map(make_check, datasets))
    return measure_min_seconds(lambda: bp.append(context.temporary_directory / name, batch)), *check_seconds
