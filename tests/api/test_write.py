import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

import bpformat as bp
from bpformat.core import metadata
from bpformat.tables import chunks


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.bitpaths"


def encode_decision_paths(model, feature_matrix):
    depth, paths = max(tree.get_depth() for tree in model.estimators_), []
    for tree in model.estimators_:
        visited = tree.decision_path(feature_matrix.astype(np.float32)).tolil().rows
        tree_bits = [np.isin(nodes[1:], tree.tree_.children_right).tolist() or [False] for nodes in visited]
        paths.append([bits + bits[-1:] * (depth - len(bits)) for bits in tree_bits])
    return np.packbits(np.concatenate(paths, axis=1), axis=1)


@pytest.mark.parametrize(("trees", "depth"), [(1, 1), (3, 3), (10, 8), (7, None)])
def test_codes_match_sklearn_decision_paths(path, trees, depth):
    feature_matrix, labels = load_breast_cancer(return_X_y=True)
    model = RandomForestClassifier(trees, max_depth=depth, random_state=0).fit(feature_matrix[::2], labels[::2])
    dataset = bp.compress(feature_matrix, path, target=labels, forest=model)
    np.testing.assert_array_equal(dataset.codes(), encode_decision_paths(model, feature_matrix))
    np.testing.assert_array_equal(dataset.encode(feature_matrix), dataset.codes())
    assert (dataset.ercp() != model.decision_path(feature_matrix)[0]).nnz == 0


@pytest.mark.parametrize(
    ("feature_values", "labels", "queries"),
    [
        ([0, 0.2], [0, 1], [0.1, 0.1000000016, 0.10000001]),
        ([0, 1, np.nan, np.nan], [0, 0, 1, 1], [0, 5, np.nan]),
        ([0, 1, np.nan, np.nan], [0, 1, 0, 0], [0, 5, np.nan]),
    ],
)
def test_reopened_imported_tree_matches_sklearn_apply(path, feature_values, labels, queries):
    model, feature_matrix = DecisionTreeClassifier().fit(np.c_[feature_values], labels), np.c_[queries]
    bp.compress(feature_matrix, path, forest=model).close()
    assert [row.nonzero()[0].max() for row in bp.open(path).ercp().toarray()] == model.apply(feature_matrix).tolist()


@pytest.mark.parametrize("layout", ["mapped", "archive"])
def test_bytes_do_not_depend_on_threads_or_chunks(table, tmp_path, layout, monkeypatch):
    bp.compress(table, tmp_path / "a", target="label", threads=1, layout=layout)
    monkeypatch.setattr(chunks, "_MAX_CHUNK_ROWS", 77)
    bp.compress(table, tmp_path / "b", target="label", threads=3, layout=layout)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_mapped_archive_round_trip_preserves_bytes(mapped_path, tmp_path):
    assert bp.convert(mapped_path, tmp_path / "archive").info()["layout"] == "archive"
    bp.convert(tmp_path / "archive", tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == mapped_path.read_bytes()
    assert (tmp_path / "archive").stat().st_size < mapped_path.stat().st_size / 4


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_file_and_dataframe_give_same_codes(table, mapped_path, tmp_path, path, suffix):
    source = tmp_path / f"table.{suffix}"
    getattr(table, f"to_{suffix}")(source, index=False)
    np.testing.assert_array_equal(bp.compress(source, path, target="label").codes(), bp.open(mapped_path).codes())
    np.testing.assert_array_equal(bp.open(mapped_path).encode(source), bp.open(mapped_path).codes())


@pytest.mark.parametrize("layout", ["mapped", "archive"])
def test_ids_labels_and_kept_columns_round_trip(table, path, layout, monkeypatch):
    monkeypatch.setattr(metadata, "_MAX_SEGMENT_ROWS", 400)
    kept = pd.DataFrame(
        {
            "note": pd.Series(["=1+1", None, "naïve"] * 500, dtype="string"),
            "when": pd.date_range("2020-01-01", periods=1500, freq="h", tz="Europe/Oslo"),
            "grade": pd.Categorical(["b", "a", None] * 500, ["b", "a"], ordered=True),
            "maybe": pd.array([1, None, 3] * 500, "Int16"),
        }
    )
    keys = 2**64 - 1 - np.arange(1500, dtype=np.uint64)
    source = pd.concat([table, kept], axis=1).assign(key=keys)
    dataset = bp.compress(source, path, target="label", id="key", keep=list(kept), layout=layout)
    pd.testing.assert_frame_equal(dataset.kept, kept.set_axis(dataset.ids).rename_axis("key"))
    assert dataset.ids.dtype == np.uint64
    assert (dataset.ids.tolist(), dataset.labels.tolist()) == (keys.tolist(), table["label"].tolist())
    np.testing.assert_array_equal(dataset.codes(keys[[1400, 3, 700]]), dataset.encode(table.iloc[[1400, 3, 700]]))


@pytest.mark.parametrize(
    "values", [[20180131, 20180132], [2**62, 2**62 + 1], [0, 1e-7], np.array([10**18, 10**18 + 1], "M8[ns]")]
)
def test_adjacent_feature_values_are_separated(path, values):
    source = pd.DataFrame({"x": np.tile(values, 20), "y": ["a", "b"] * 20})
    assert bp.compress(source, path, target="y").predict(source).tolist() == source["y"].tolist()


@pytest.mark.parametrize(("options", "shape"), [({"ratio": 2}, (10, 8)), ({"trees": 3, "depth": 64}, (3, 64))])
def test_forest_has_requested_shape(table, path, options, shape):
    dataset = bp.compress(table, path, target="label", metadata={"units": ["kg"]}, **options)
    assert (dataset.forest.trees, dataset.forest.depth) == shape
    assert dataset.codes().shape == (1500, shape[0] * shape[1] // 8)
    assert dataset.info()["metadata"] == {"units": ["kg"]}


def test_shared_forest_gives_same_codes(new_rows, mapped_path, path):
    first = bp.open(mapped_path)
    second = bp.compress(new_rows[new_rows.columns[::-1]], path, target="label", forest=first.forest)
    assert second.forest.fingerprint == first.forest.fingerprint
    np.testing.assert_array_equal(second.codes(), first.encode(new_rows))


def test_compress_accepts_single_row(path):
    dataset = bp.compress(pd.DataFrame({"x": [1.5], "y": ["only"]}), path, target="y")
    assert dataset.predict({"x": 7}).tolist() == ["only"]
    assert dataset.predict_proba({"x": 7}).tolist() == [[1.0]]


def test_class_weights_apply_to_votes(path):
    source = pd.DataFrame({"x": np.zeros(10), "y": ["a"] * 8 + ["b"] * 2})
    for class_weight, expected in [("balanced", [0.5, 0.5]), ({"b": 16}, [0.2, 0.8])]:
        dataset = bp.compress(source, path, target="y", class_weight=class_weight, overwrite=True)
        np.testing.assert_allclose(dataset.predict_proba({"x": 0})[0], expected)
        np.testing.assert_allclose(dataset.precedents({"x": 0}).groupby("y")["weight"].sum(), expected)


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda table: table[:0], {}, "is empty"),
        (None, {"target": "Label"}, "closest: 'label'"),
        (lambda table: table.assign(label=table["label"].where(table.index != 7)), {}, "label"),
        (None, {"id": "count"}, "has the duplicate id"),
        (None, {"depth": 65}, "depth must be"),
        (None, {"trees": 0}, "trees must be"),
        (None, {"ratio": 2, "trees": 5}, "not both"),
        (None, {"forest": "jungle"}, "forest must be one of .*, got 'jungle'"),
        (None, {"layout": "zip"}, "layout must be one of .*, got 'zip'"),
        (None, {"k": 0}, "k must be"),
        (None, {"class_weight": {"huge": 2}}, "unknown class 'huge'"),
        (None, {"metadata": {"when": object()}}, "metadata must be"),
    ],
)
def test_invalid_input_raises_and_writes_no_file(table, tmp_path, path, transform, options, message):
    with pytest.raises(bp.InputError, match=message):
        bp.compress(transform(table) if transform else table, path, **{"target": "label"} | options)
    assert not list(tmp_path.iterdir())


def test_existing_file_is_replaced_only_with_overwrite(table, path):
    path.write_text("existing")
    with pytest.raises(FileExistsError):
        bp.compress(table, path, target="label")
    assert path.read_text() == "existing"
    assert len(bp.compress(table, path, target="label", overwrite=True)) == len(table)


def test_source_table_is_never_overwritten(table, tmp_path):
    table.to_csv(source := tmp_path / "table.csv", index=False)
    with pytest.raises(bp.InputError, match="is an input and must not be replaced"):
        bp.compress(source, source, target="label", overwrite=True)
    assert len(pd.read_csv(source)) == len(table)
