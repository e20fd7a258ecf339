"""Runs of each feature on tiny tables, which together compile every signature of every kernel."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import bpformat as bp
from bpformat.core.model import Model
from bpformat.forest.bitsliced_encoder import BLOCK_ROWS
from bpformat.forest.structure import LEAF, Forest
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.integers import code_words
from bpformat.probability.backoff import BackoffDistribution
from bpformat.probability.contexts import MAX_PARENTS, AllowedEntries
from bpformat.probability.fitting import fit_tree
from bpformat.tables.arrays import from_numpy, from_strings
from bpformat.tables.schema import Schema
from bpformat.typing import LAYOUTS, METRICS

_ROW_COUNT = BLOCK_ROWS + 1
_LARGE_ROW_COUNT = 4096
_QUERY_COUNT = 20


def compile_without_training(directory: Path) -> None:
    """Compile about half of the demo's kernels, while its own process compiles those that train a forest."""
    table = _create_table()[:_QUERY_COUNT].select(["x", "class"])
    code_words(ArithmeticCoder(), np.ones(1, np.int64))
    with bp.compress(table, directory / "stump", target="class", forest=_create_stump()) as dataset:
        dataset.predict(table)


def _create_stump() -> Model:
    """Return one split at a rounding boundary of float32, like those of a model that was trained on float32."""
    nodes = np.array([0, LEAF, LEAF], np.int32), np.zeros(3, np.int32), np.zeros(3, bool)
    return Model(Schema.from_names(["x"]), Forest(1, *nodes, np.array([1 + 2**-24]), np.arange(2)), "imported")


def _create_table() -> pa.Table:
    x, y = np.random.default_rng(0).normal(size=(2, _ROW_COUNT)).round(2)
    numbers = {
        "x": x,
        "y": y,
        "value": np.exp(x + y).round(2),
        "size": np.exp(3 + x).round(),
        "day": np.arange(_ROW_COUNT) % 7,
    }
    texts = {"key": np.arange(_ROW_COUNT), "class": np.digitize(x + y, [-1, 1])}
    arrays = {name: from_numpy(values) for name, values in numbers.items()}
    arrays |= {name: from_strings([f"{name} {value}" for value in values]) for name, values in texts.items()}
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def _compress(table: pa.Table, path: Path, target: str = "class", **options: Any) -> bp.Dataset:
    options = {"id": "key", "keep": "day", "drop": list({"class", "value"} - {target}), "trees": 3, **options}
    return bp.compress(table, path, target=target, overwrite=True, **options)


def _run_queries(dataset: bp.Dataset, table: pa.Table) -> None:
    for metric in METRICS:
        for queries in (table[:_QUERY_COUNT], table[:1].to_pylist()[0]):
            dataset.predict(queries, metric=metric)
            dataset.predict(queries, metric=metric, where="day>0")
            dataset.predict(queries, metric=metric, before="day")
            dataset.precedents(queries, metric=metric)
            dataset.search(dataset.encode(queries), metric=metric)
    dataset.precedents(table[:_QUERY_COUNT], match_on="day", ties="all", with_conditions=True)
    dataset.radius_neighbors(table[:_QUERY_COUNT], 1)
    dataset.predict()


def _query_each_layout(directory: Path) -> None:
    table = _create_table()
    for target in ("class", "value"):
        _compress(table, directory / "source", target).close()
        for layout in LAYOUTS if target == "class" else LAYOUTS[:2]:
            with bp.convert(directory / "source", directory / f"{target}.{layout}", layout=layout) as dataset:
                _run_queries(dataset, table)
                dataset.decode()
                dataset.ercp()
                if target == "value":
                    dataset.predict_quantiles(table[:_QUERY_COUNT])
            bp.verify(directory / f"{target}.{layout}")


def _vary_forests(directory: Path) -> None:
    """Kernels are specialized to the dtype of the features and to dtypes that depend on the forest."""
    table = _create_table()
    with _compress(table[:_QUERY_COUNT], directory / "file", trees=512, depth=32, forest="extra") as dataset:
        _run_queries(dataset, table)  # The distances of such long codes exceed 16 bits.
    with _compress(table, directory / "file", trees=50) as dataset:
        for dtype, row_count in itertools.product((np.float32, np.float64), (20 * BLOCK_ROWS, _QUERY_COUNT)):
            dataset.forest.encode_matrix(np.ones((row_count, len(dataset.forest.schema.features)), dtype))
    matrix = np.random.default_rng(0).normal(size=(_LARGE_ROW_COUNT, 8))
    with bp.compress(matrix, directory / "large") as dataset:
        dataset.kneighbors(matrix[:_QUERY_COUNT])  # Only a large index has bit planes.
    _create_stump().encode_matrix(np.ones((1 << 22, 1)))
    bp.compress(np.random.default_rng(0).normal(size=(_QUERY_COUNT, 300)), directory / "wide", trees=1).close()


def _tune_and_check(directory: Path) -> None:
    table = _create_table()
    for target in ("class", "value"):
        for options in ({"tune": True}, {"predictor": "blend"}, {"lossless": True, "layout": "archive"}):
            with _compress(table, directory / "file", target, **options) as dataset:
                dataset.predict(table)
                dataset.predict(table[:1])
                dataset.measure_drift(table)
                dataset.score_outliers(table)
                dataset.find_label_errors()
                dataset.decode()


def _update_file(directory: Path) -> None:
    table, path = _create_table(), directory / "file"
    _compress(table[_QUERY_COUNT:], path).close()
    ids = bp.append(path, table[:_QUERY_COUNT])
    bp.update_rows(path, table[:1].select(["key", "class"]))
    bp.delete(path, ids[:1])
    with bp.Dataset(path) as dataset:
        _run_queries(dataset, table)
    bp.compact(path)


def _fit_probability_trees(directory: Path) -> None:
    table = _create_table().select(["x", "day", "class"])
    for min_count in (1, 5):
        bp.ProbabilityTree.fit(table, min_count=min_count).save(directory / "tree", overwrite=True)
        for tree in (bp.ProbabilityTree.fit(table, min_count=min_count), bp.ProbabilityTree.load(directory / "tree")):
            tree.sample(_QUERY_COUNT, seed=0, given={"class": "class 0"})
            tree.sample(_QUERY_COUNT, seed=0)
    tree.compare(table[:100], holdout=table[100:200])
    # Only a large tree screens its parent columns, or samples by rejection.
    wide_table = np.random.default_rng(0).integers(2, size=(_ROW_COUNT, MAX_PARENTS + 2))
    distribution = fit_tree(wide_table, None, None, 5).distribution
    assert isinstance(distribution, BackoffDistribution)
    AllowedEntries(distribution.context_trees[0], None).draw_codes(np.zeros((1, 1), np.int32), 0, np.zeros(1))


def _fit_estimators(directory: Path) -> None:
    table = _create_table()
    features, labels = table.select(["x", "y"]).to_pandas(), table["class"].to_numpy()
    bp.DeepForestClassifier().fit(features[:100], labels[:100]).predict(features)
    bp.ERCPEncoder().fit(features, labels).transform(features)


WORKLOADS = (_query_each_layout, _vary_forests, _tune_and_check, _update_file, _fit_probability_trees, _fit_estimators)
