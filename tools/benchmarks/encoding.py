"""Encoding, compared with scikit-learn on the same forest."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

import bpformat as bp
from benchmarks import encode_numeric, format_ratio, measure_min_seconds, print_header, print_row

QUERY_COUNT = 100_000
TRAINING_ROW_COUNT = 20_000


def run_benchmark(context):
    print_header("Table", "encode / apply", "ercp / decision_path")
    for name, table in context.iter_tables("covertype", "ijcnn1", "adult", "fashion_mnist_2_4"):
        query_matrix, query_labels = encode_numeric(table.sample(QUERY_COUNT, replace=True, random_state=0))
        model = RandomForestClassifier(50, max_depth=8, random_state=0, n_jobs=context.threads)
        model.fit(query_matrix[:TRAINING_ROW_COUNT], query_labels[:TRAINING_ROW_COUNT])
        stored_matrix, labels = encode_numeric(table)
        path = context.temporary_directory / name
        dataset = bp.compress(stored_matrix, path, target=labels, forest=model, threads=context.threads)
        print_row(name, *map(format_ratio, compare_with_sklearn(model, dataset, query_matrix, stored_matrix)))

    print_header("Table, 100,000 rows", "predict time, DataFrame with text / numeric array")
    for name, table in context.iter_tables("adult", "mushroom"):
        print_row(name, format_ratio(measure_text_overhead(context, table)))


def compare_with_sklearn(model, dataset, query_matrix, stored_matrix):
    """Return the speedups of `encode` and `ercp` over `model`."""
    encode_seconds, apply_seconds = measure_min_seconds(
        lambda: dataset.encode(query_matrix), lambda: model.apply(query_matrix)
    )
    ids = np.arange(min(len(stored_matrix), QUERY_COUNT))
    ercp_seconds, decision_path_seconds = measure_min_seconds(
        lambda: dataset.ercp(ids), lambda: model.decision_path(stored_matrix[: len(ids)])
    )
    return apply_seconds / encode_seconds, decision_path_seconds / ercp_seconds


def measure_text_overhead(context, table):
    """Return the prediction time for a DataFrame with text columns, relative to a numeric array."""
    table = table.astype(dict.fromkeys(table.select_dtypes("category"), "str"))
    queries = table.sample(QUERY_COUNT, replace=True, random_state=0, ignore_index=True)
    stored_matrix, labels = encode_numeric(table)
    query_matrix, _ = encode_numeric(queries)
    options = {"overwrite": True, "threads": context.threads}
    text_dataset = bp.compress(table, context.temporary_directory / "text", target="target", **options)
    numeric_dataset = bp.compress(stored_matrix, context.temporary_directory / "numeric", target=labels, **options)
    text_seconds, numeric_seconds = measure_min_seconds(
        lambda: text_dataset.predict(queries), lambda: numeric_dataset.predict(query_matrix)
    )
    return text_seconds / numeric_seconds
