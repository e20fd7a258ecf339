"""Compression to a file, compared with LightGBM's fit alone in random-forest mode at the same shape."""

import math

import lightgbm
import pandas as pd

import bpformat as bp
from benchmarks import encode_numeric, format_ratio, measure_min_seconds, print_header, print_row

TABLES = ("adult", "higgs", "fashion_mnist_2_4", "higgs_10k", "scene", "titanic", "breast_cancer")


def run_benchmark(context):
    print_header("Table", "Rows", "bpformat, s", "LightGBM, s", "Speedup", "LightGBM, all columns", "Speedup")
    for name, table in context.iter_tables(*TABLES):
        seconds, *peer_seconds = measure_compression(context, table)
        print_row(
            name,
            f"{len(table):,}",
            seconds,
            *(cell for peer in peer_seconds for cell in (peer, format_ratio(peer / seconds))),
        )


def measure_compression(context, table):
    """LightGBM evaluates either as many columns at each split as we do, or its default of all columns."""
    feature_matrix, labels = encode_numeric(table)
    labels, column_count = pd.factorize(labels)[0], feature_matrix.shape[1]
    path = context.temporary_directory / "file"

    def fit_lightgbm(column_fraction):
        lightgbm.LGBMClassifier(
            boosting_type="rf",
            n_estimators=50,
            max_depth=8,
            num_leaves=256,
            min_child_samples=1,
            subsample=0.632,
            subsample_freq=1,
            feature_fraction_bynode=column_fraction,
            n_jobs=context.threads,
            verbose=-1,
        ).fit(feature_matrix, labels)

    return measure_min_seconds(
        lambda: bp.compress(table, path, target="target", overwrite=True, threads=context.threads).close(),
        lambda: fit_lightgbm(math.isqrt(column_count) / column_count),
        lambda: fit_lightgbm(1.0),
        repeats=2,
    )
