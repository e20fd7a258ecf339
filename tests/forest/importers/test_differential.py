"""An imported model gives each row the leaves that its library gives for the same input object."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import ensemble
from sklearn.datasets import dump_svmlight_file

import bpformat as bp

xgboost, lightgbm = pytest.importorskip("xgboost"), pytest.importorskip("lightgbm")
pytestmark = pytest.mark.filterwarnings("ignore::bpformat.Notice")

ROW_COUNT = 300
MODELS = {
    "xgboost": lambda: xgboost.XGBRegressor(n_estimators=4, n_jobs=1, enable_categorical=True),
    "lightgbm": lambda: lightgbm.LGBMRegressor(
        n_estimators=4, n_jobs=1, verbose=-1, min_child_samples=3, min_data_per_group=3
    ),
    "random": lambda: ensemble.RandomForestRegressor(4, max_depth=6, random_state=0, categorical_features="from_dtype"),
    "extra": lambda: ensemble.ExtraTreesRegressor(4, max_depth=6, random_state=0, categorical_features="from_dtype"),
}


def make_input(kind, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(ROW_COUNT, 5))
    labels = values.sum(axis=1) + rng.normal(size=ROW_COUNT)
    if kind == "sparse":
        matrix = sparse.csr_matrix((values > 0).astype(float))
        matrix.data[::7] = 0  # Stored zeros differ from absent entries.
        return matrix, labels
    if kind == "integer":
        return (values * 300).astype(np.int64) + 1_700_000_000, labels
    if kind == "missing":
        return np.where(rng.random(values.shape) < 0.2, np.nan, values), labels
    if kind == "dense":
        return values, labels
    frame = pd.DataFrame(values, columns=list("abcde"))
    if kind == "frame":
        return frame.assign(a=(frame.a * 300).astype(np.int64) + 1_700_000_000, b=frame.b > 0), labels
    towns = pd.Categorical.from_codes(rng.integers(-1, 5, ROW_COUNT), ["Liège", "?", "東京", "NA", "Ghent"])
    grades = pd.Categorical.from_codes(rng.integers(0, 3, ROW_COUNT), [30, 10, 20], ordered=True)
    frame = frame.assign(a=grades, b=rng.integers(0, 3, ROW_COUNT), c=towns)
    return frame, labels + 3 * (towns.codes % 3) + 2 * grades.codes + 2 * (frame.b.to_numpy() == 1)


def assert_same_leaves(model, table, codes, dataset):
    """Check, for each tree, that rows have equal paths if and only if the library gives them one leaf."""
    leaves = model.predict(table, pred_leaf=True) if hasattr(model, "booster_") else model.apply(table)
    trees, depth = dataset.forest.trees, dataset.forest.depth
    paths = np.unpackbits(codes, axis=1)[:, : trees * depth].reshape(-1, trees, depth)
    for tree in range(trees):
        path_indices, _ = pd.factorize(np.array([path.tobytes().hex() for path in paths[:, tree]]))
        assert np.array_equal(path_indices, pd.factorize(leaves[:, tree])[0])


@pytest.mark.parametrize("kind", ["dense", "sparse", "frame", "integer", "categorical", "missing"])
@pytest.mark.parametrize("library", MODELS)
def test_leaves_match_the_library(library, kind, tmp_path):
    (table, labels), (queries, _) = make_input(kind), make_input(kind, seed=1)
    model = MODELS[library]().fit(table, labels)
    bp.compress(table, tmp_path / "t.bitpaths", target=labels, forest=model).close()
    dataset = bp.open(tmp_path / "t.bitpaths")
    assert_same_leaves(model, table, dataset.codes(), dataset)
    assert_same_leaves(model, queries, codes := dataset.encode(queries), dataset)
    assert np.array_equal([dataset.encode(queries[index : index + 1])[0] for index in range(20)], codes[:20])
    stream = bp.compress(iter([table[:100], table[100:]]), tmp_path / "s.bitpaths", target=labels, forest=model)
    assert np.array_equal(stream.codes(), dataset.codes())


@pytest.mark.parametrize("is_csv", [False, True])
@pytest.mark.parametrize("declared", [["b"], ["b", "c"], "auto"])
def test_lightgbm_categorical_feature_may_name_other_columns(declared, is_csv, tmp_path):
    frame, labels = make_input("categorical")
    model = MODELS["lightgbm"]().fit(frame, labels, categorical_feature=declared)
    frame.to_csv(tmp_path / "t.csv", index=False)
    dataset = bp.compress(tmp_path / "t.csv" if is_csv else frame, tmp_path / "t.bitpaths", forest=model)
    assert_same_leaves(model, frame, dataset.codes(), dataset)


def test_lightgbm_init_model_keeps_its_categories(tmp_path):
    codes = np.random.default_rng(0).integers(0, 8, (ROW_COUNT, 2)).astype(float)
    labels = (codes % 3).sum(axis=1)
    first = MODELS["lightgbm"]().fit(codes, labels, categorical_feature=[0, 1])
    model = MODELS["lightgbm"]().fit(codes % [3, 1], labels, categorical_feature=[0, 1], init_model=first)
    dataset = bp.compress(codes, tmp_path / "t.bitpaths", forest=model)
    assert_same_leaves(model, codes, dataset.codes(), dataset)


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("library", ["xgboost", None])
def test_libsvm_query_may_omit_the_last_feature(library, zero_based, tmp_path):
    matrix, labels = make_input("sparse")
    forest = MODELS[library]().fit(matrix, labels) if library else "random"
    dataset = bp.compress(matrix, tmp_path / "t.bitpaths", target=labels, forest=forest)
    queries = sparse.csr_matrix(matrix.toarray() * [1, 1, 1, 1, 0])
    dump_svmlight_file(queries, labels, str(tmp_path / "q.libsvm"), zero_based=zero_based)
    assert np.array_equal(dataset.encode(tmp_path / "q.libsvm"), dataset.encode(queries))
