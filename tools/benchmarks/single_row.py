"""Queries of one row, compared with `Booster.predict` of a default LightGBM model: 100 trees of 31 leaves."""

import functools

import lightgbm
import numpy as np
import pandas as pd

import bpformat as bp
from benchmarks import encode_numeric, measure_min_seconds, print_header, print_row

TABLES = ("titanic", "higgs_10k", "fashion_mnist_2_4", "california_housing", "electricity", "adult")
QUERY_COUNT = 100


def run_benchmark(context):
    columns = "Array", "LightGBM", "Dict", "DataFrame", "LightGBM", "precedents", "Array, blend"
    print_header("Table, µs per call", "Rows", *columns)
    for name, table in context.iter_tables(*TABLES):
        table = table.astype(dict.fromkeys(table.select_dtypes("str"), "category")).sample(frac=1, random_state=0)
        print_row(name, f"{len(table):,}", *(f"{1e6 * seconds:,.0f}" for seconds in measure_table(context, table)))


def measure_table(context, table):
    """Return the seconds per call. The arrays have ordinal codes for text, and have their own file and model."""
    matrix, labels = encode_numeric(table)
    frame, labels = table.drop(columns="target"), labels[QUERY_COUNT:]
    arrays = np.split(matrix[:QUERY_COUNT], QUERY_COUNT)
    frames = [frame[index : index + 1] for index in range(QUERY_COUNT)]

    def compress(name, features, **options):
        path = context.temporary_directory / name
        return bp.compress(features, path, target=labels, overwrite=True, threads=context.threads, **options)

    array_dataset, frame_dataset = compress("array", matrix[QUERY_COUNT:]), compress("frame", frame[QUERY_COUNT:])
    blend_dataset = compress("blend", matrix[QUERY_COUNT:], forest="boosted", predictor="blend")
    is_regression = array_dataset.classes is None
    array_model, frame_model = (train_lightgbm(rows[QUERY_COUNT:], labels, is_regression) for rows in (matrix, frame))
    calls = [
        (array_dataset.predict, arrays),
        (array_model.predict, arrays),
        (functools.partial(array_model.predict, num_threads=1), arrays),
        (frame_dataset.predict, frame[:QUERY_COUNT].to_dict("records")),
        (frame_dataset.predict, frames),
        (functools.partial(frame_model.predict, num_threads=1), frames),
        (array_dataset.precedents, arrays),
        (blend_dataset.predict, arrays),
    ]
    loops = [lambda function=function, rows=rows: list(map(function, rows)) for function, rows in calls]
    seconds = np.array(measure_min_seconds(*loops, repeats=10)) / QUERY_COUNT
    return seconds[0], min(seconds[1:3]), *seconds[3:]  # LightGBM gets the faster of its default threads and one.


def train_lightgbm(features, labels, is_regression):
    classes, distinct_labels = pd.factorize(labels)
    options = {"objective": "regression" if is_regression else "binary", "verbose": -1}
    if not is_regression and len(distinct_labels) > 2:
        options |= {"objective": "multiclass", "num_class": len(distinct_labels)}
    return lightgbm.train(options, lightgbm.Dataset(features, labels if is_regression else classes))
