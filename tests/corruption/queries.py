"""Queries on a file through the public API. Each query runs even if the previous one was rejected."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa

import bpformat as bp
from bpformat.api.read import open_dataset_source, read_info
from tests.corruption.samples import QUERY_ROWS

METRICS = ("hamming", "leaf", "ercp")
OUTPUT_LAYOUTS = ("mapped", "archive", "hdf5")
REJECTED = "rejected"


def run_queries(kind, path, allowed_errors, all_queries=True, output_layouts=OUTPUT_LAYOUTS):
    """Map each query's name to a comparable result, or to REJECTED if it raised one of `allowed_errors`.

    If `all_queries` is false, run only the queries that read the file, not those that compute from the data read.
    """
    results = {}

    def record_result(name, query, *arguments):
        try:
            results[name] = _to_comparable(query(*arguments))
        except allowed_errors:
            results[name] = REJECTED

    try:
        instance = bp.DeepForestClassifier.load(path, n_jobs=1) if kind == "classifier" else bp.open(path, threads=1)
    except allowed_errors:
        results["open"] = REJECTED
    else:
        read_queries, compute_queries = _QUERIES_BY_CLASS[type(instance).__name__]
        for name, query in (read_queries | compute_queries if all_queries else read_queries).items():
            record_result(name, query, instance)
    if all_queries or "open" not in results:
        record_result("verify", _verify_classifier if kind == "classifier" else bp.verify, path)
    if all_queries:
        record_result("info", lambda: json.dumps(read_info(path)))
        if "open" not in results and isinstance(instance, bp.Dataset):
            for layout in output_layouts:
                record_result(f"convert to {layout}", _convert_and_read, path, layout)
    return results


def _verify_classifier(path):
    source = open_dataset_source(path)
    source.verify_checksums()
    source.verify_rows()


def _convert_and_read(path, layout):
    path.with_name("converted").unlink(missing_ok=True)
    with bp.convert(path, path.with_name("converted"), layout=layout, threads=1) as ds:
        return ds.codes(), ds.ids, ds.labels


def _make_search_query(metric):
    return lambda ds: ds.search(np.full(ds.forest.forest.code_bytes, 0xA5, np.uint8), 999, metric=metric)


def _predict_distribution(ds):
    return ds.predict_quantiles(QUERY_ROWS) if ds.classes is None else ds.predict_proba(QUERY_ROWS)


def _skip_if_stacked(query):
    return lambda ds: None if ds.forest.layers else query(ds)


_QUERIES_BY_CLASS = {
    "Dataset": (
        {
            "forest": lambda ds: (ds.forest.fingerprint, ds._state.file.description),
            "codes": lambda ds: ds.codes(),
            "ids": lambda ds: ds.ids,
            "labels": lambda ds: ds.labels,
            "kept": lambda ds: ds.kept,
            "arrow": lambda ds: ds.to_arrow(),
            "hamming": _make_search_query("hamming"),
        },
        {
            **{metric: _make_search_query(metric) for metric in METRICS[1:]},
            "predict": lambda ds: ds.predict(QUERY_ROWS, weights="distance"),
            "default": lambda ds: ds.predict(QUERY_ROWS),
            "distribution": _predict_distribution,
            "precedents": lambda ds: ds.precedents(QUERY_ROWS, ties="all", metric="leaf"),
            "radius": lambda ds: ds.radius_neighbors(QUERY_ROWS, 4, metric="ercp"),
            "filtered": lambda ds: ds.kneighbors(QUERY_ROWS, where=np.arange(len(ds.ids)) % 2 == 0, recall=0.9),
            "graph": lambda ds: ds.kneighbors_graph(k=2).indices,
            "pandas": lambda ds: ds.to_pandas(),
            "arrow by id": lambda ds: ds.to_arrow(ids=ds.ids[:2]),
            "by id": lambda ds: ds.codes(ds.ids[:2]),
            "decode": _skip_if_stacked(lambda ds: ds.decode()),
            "bounds": _skip_if_stacked(lambda ds: ds.bounds(ds.ids[:2])),
            "explain": _skip_if_stacked(lambda ds: [ds.explain(row_id) for row_id in ds.ids[:1]]),
            "matrix": lambda ds: ds.ercp().indices,
        },
    ),
    "DeepForestClassifier": (
        {"proba": lambda model: (model.predict_proba(QUERY_ROWS), model.classes_, model.get_params())},
        {"predict": lambda model: model.predict(QUERY_ROWS), "transform": lambda model: model.transform(QUERY_ROWS)},
    ),
    "ProbabilityTree": (
        {"sample": lambda tree: tree.sample(20, seed=0)},
        {
            "given": lambda tree: tree.sample(5, seed=0, given={"flag": True}),
            "probability": lambda tree: (tree.probability({"color": "red"}), tree.count({"flag": False})),
            "range": lambda tree: tree.sample(5, seed=0, given={"count": slice(2, None)}),
            "intervals": lambda tree: tree.sample(5, seed=0, intervals=True),
            "greedy": lambda tree: tree.oracle(tree.max_record()[0]),
            "mode": lambda tree: tree.mode(),
            "text": str,
        },
    ),
}


def _to_comparable(value):
    if isinstance(value, pa.Table):
        value.validate(full=True)
        return [value.schema, *(batch.serialize().to_pybytes() for batch in value.to_batches())]
    if isinstance(value, pd.DataFrame):
        return [(name, str(column.dtype), _to_comparable(column.to_numpy())) for name, column in value.items()]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, tuple | np.ndarray):
        return list(map(_to_comparable, value))
    if isinstance(value, pd.Timestamp):  # pandas cannot print one with a zone past the year 9999.
        return str(value.asm8), str(value.tz)
    return repr(value)
