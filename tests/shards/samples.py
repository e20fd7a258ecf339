"""Small tables with many ties, and the oracle: one file that holds the same rows."""

import numpy as np
import pandas as pd

import bpformat as bp

FOREST_SHAPE = {"trees": 4, "depth": 3}


def make_table(row_count=240, seed=0):
    """Generate rows with few distinct codes, so that most votes have ties. Only the last rows have class "rare"."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(0, 4, (row_count, 3)), columns=["a", "b", "c"])
    label = np.where(frame["a"] + rng.normal(size=row_count) > 1.2, "yes", "no").astype(object)
    label[-12:] = "rare"
    return frame.assign(
        color=rng.choice(["red", "green", "blue"], row_count),
        label=label,
        flag=rng.random(row_count) < 0.3,
        amount=frame["b"] + rng.integers(0, 5, row_count) / 4,
        key=[f"k{index}" for index in rng.permutation(row_count)],
    )


def make_options(target="label", id=None, keep=(), **overrides):
    used_columns = [*([target] if isinstance(target, str) else target or ()), id, *keep]
    drop = [name for name in ("label", "flag", "amount", "key") if name not in used_columns]
    return {"target": target, "id": id, "keep": keep, "drop": drop, **FOREST_SHAPE, **overrides}


def split_table(frame, boundaries=(3, 100, 170)):
    return [frame[start:stop] for start, stop in zip([0, *boundaries], [*boundaries, None], strict=True)]


def write_file_and_shards(tmp_path, **overrides):
    """Write the same rows as one file and as shards in three layouts, whose names need a natural sort."""
    frame, options, directory = make_table(), make_options(**overrides), tmp_path / "shards"
    single_file = bp.compress(frame, tmp_path / "single.bitpaths", **options)
    directory.mkdir()
    for index, partition in enumerate(split_table(frame), 8):
        layout = {9: "archive", 10: "hdf5"}.get(index, "mapped")
        shard_options = {"forest": single_file.forest, "task": single_file.info()["task"], "layout": layout}
        bp.compress(partition, directory / f"day{index}.bitpaths", **options | shard_options).close()
    return single_file, directory


def assert_equal(actual, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected)
    elif isinstance(expected, list | tuple) or (np.size(expected) and isinstance(np.ravel(expected)[0], np.ndarray)):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_equal(actual_item, expected_item)
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-12, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_equal_results(actual, single_file):
    queries, task = make_table(20, seed=1), single_file.info()["task"]
    mask = np.random.default_rng(2).random(len(single_file)) < 0.3
    mask[:3] = False
    calls = [
        lambda dataset: (
            dataset.ids,
            dataset.labels,
            dataset.classes,
            dataset.kept,
            dataset.codes(),
            dataset.codes(single_file.ids[::-7]),
        ),
        lambda dataset: dataset.kneighbors(queries[:0]),
        lambda dataset: dataset.kneighbors(queries, where=np.zeros(len(single_file), bool)),
        lambda dataset: dataset.kneighbors_graph(k=3, mode="distance").toarray(),
        lambda dataset: dataset.radius_neighbors(queries, 2, where=mask),
    ]
    for query in [{"k": 7}, {"k": 30, "weights": "distance", "where": mask, "metric": "leaf"}, {"k": 1000}]:
        calls.append(
            lambda dataset, query=query: dataset.precedents(queries, ties="first" if query["k"] > 7 else "all", **query)
        )
        if task == "classification":
            calls.append(
                lambda dataset, query=query: (
                    dataset.predict(queries, **query),
                    dataset.predict_proba(queries, **query),
                )
            )
        if task == "regression":
            calls.append(
                lambda dataset, query=query: (
                    dataset.predict(queries, **query),
                    dataset.predict_quantiles(queries, **query),
                )
            )
    assert len(actual) == len(single_file)
    for call in calls:
        assert_equal(call(actual), call(single_file))


TASK_OPTIONS = {
    "balanced classes": {"class_weight": "balanced", "keep": ["amount"]},
    "regression with ids": {"target": "amount", "id": "key"},
    "two targets": {"target": ["label", "flag"]},
    "search only": {"target": None},
}
