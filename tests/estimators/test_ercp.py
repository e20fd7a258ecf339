import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bpformat as bp
from bpformat.core.model import Model
from bpformat.estimators.bitpaths import BitpathsClassifier
from bpformat.estimators.ercp import ERCPEncoder
from bpformat.forest.layers import Layer
from tests.estimators.tables import make_people

pytestmark = pytest.mark.filterwarnings("ignore::bpformat.Notice")

X, PAY, _ = make_people()
X_TEST, PAY_TEST, _ = make_people(100, seed=1)
SMALL_FOREST = {"trees": 6, "depth": 5, "random_state": 0}
IRIS, SPECIES = load_iris(return_X_y=True)


def fit_best_first_forest():
    """Fit a forest whose nodes are not numbered in preorder."""
    return ExtraTreesClassifier(4, max_leaf_nodes=9, random_state=0).fit(IRIS, SPECIES)


def test_default_forest_is_extra_with_labels_and_clustering_without():
    assert ERCPEncoder(**SMALL_FOREST).fit(X, PAY).model_.kind == "extra"
    assert ERCPEncoder(**SMALL_FOREST).fit(X).model_.kind == "clustering"
    assert make_pipeline(ERCPEncoder(**SMALL_FOREST), LogisticRegression()).fit(X, PAY).score(X_TEST, PAY_TEST) > 0.8


@pytest.mark.parametrize("max_leaf_nodes", [None, 9])
def test_matrix_of_imported_forest_equals_decision_path(max_leaf_nodes):
    feature_matrix = np.where(np.random.default_rng(0).random(IRIS.shape) < 0.1, np.nan, IRIS)
    forest = ExtraTreesClassifier(4, max_leaf_nodes=max_leaf_nodes, random_state=0).fit(feature_matrix, SPECIES)
    matrix = ERCPEncoder(forest=forest).fit_transform(feature_matrix)
    assert matrix.format == "csr"
    assert np.array_equal(matrix.toarray(), forest.decision_path(feature_matrix)[0].toarray())


def test_ercp_metric_equals_hamming_distance_between_matrix_rows():
    encoder = ERCPEncoder(**SMALL_FOREST).fit(X, PAY)
    distances, ids = BitpathsClassifier(forest=encoder, metric="ercp").fit(X, PAY).kneighbors(X_TEST, len(X))
    expected = cdist(encoder.transform(X_TEST).toarray(), encoder.transform(X).toarray(), "cityblock")
    assert np.array_equal(distances, np.take_along_axis(expected, ids, axis=1))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("max_share", [1, 0.5])
def test_weights_and_pruning_depend_on_node_sizes(weighted, max_share):
    forest, training_rows = fit_best_first_forest(), IRIS[:100]
    sizes = forest.decision_path(training_rows)[0].toarray().sum(axis=0)
    values = 1 / np.log2(1 + sizes.clip(1)) if weighted else 1
    is_kept = sizes <= max_share * 100
    encoder = ERCPEncoder(forest=forest, weighted=weighted, max_share=max_share).fit(training_rows)
    assert np.allclose(
        encoder.transform(IRIS).toarray(), (forest.decision_path(IRIS)[0].toarray() * values)[:, is_kept]
    )
    all_names = ERCPEncoder(forest=forest).fit(training_rows).get_feature_names_out()
    assert np.array_equal(encoder.get_feature_names_out(), all_names[is_kept])


def test_feature_name_rule_selects_exactly_its_nonzero_rows():
    encoder = ERCPEncoder(forest=fit_best_first_forest()).fit(IRIS)
    frame, names = pd.DataFrame(IRIS, columns=["x0", "x1", "x2", "x3"]), encoder.get_feature_names_out()
    assert names[0] == "tree0_node0: any row"
    assert len(set(names)) == len(names)
    for name, column in zip(names, encoder.transform(IRIS).toarray().T, strict=True):
        rule = name.partition(": ")[2].replace(" (or missing)", "").replace("any row", "x0 > 0")
        assert np.array_equal(frame.eval(rule), column), name


def make_category_set_case():
    frame = X[["age", "height"]].assign(job=X.job.astype("category"))
    options = {"n_estimators": 1, "min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1, "verbose": -1}
    amounts = X.age / 30 + X.job.isin(["cook", "pilot"]) + 2 * (X.job == "pilot") * (X.age > 50)
    return frame, {"forest": lightgbm.LGBMRegressor(**options, max_cat_to_onehot=1, n_jobs=1).fit(frame, amounts)}


@pytest.mark.parametrize(
    "make_case", [lambda: (X, {"trees": 1, "depth": 7, "random_state": 0}), make_category_set_case]
)
def test_leaf_feature_name_matches_explain(make_case, tmp_path):
    frame, options = make_case()
    encoder = ERCPEncoder(**options).fit(frame, PAY)
    ds, names = bp.compress(frame, tmp_path / "one", forest=encoder), encoder.get_feature_names_out()
    matrix = encoder.transform(frame[:25])
    for row in range(25):
        path_conditions = [
            set(name.partition(": ")[2].replace(" (or missing)", "").split(" and "))
            for name in names[matrix[[row]].indices]
        ]
        assert set(ds.explain(row).replace(" (or missing)", "").split("\nand ")) in path_conditions
    assert any("'pilot'" in name for name in names)


def test_deep_forest_feature_names_have_no_rule(tmp_path):
    model = ERCPEncoder(4, 3, random_state=0).fit(IRIS, SPECIES).model_
    deep = Model(model.schema, model.forest, model.kind, (Layer(model.forest),))
    ERCPEncoder(forest=deep).fit(IRIS).save(tmp_path / "deep")
    loaded = ERCPEncoder.load(tmp_path / "deep")
    assert loaded.get_feature_names_out()[1] == "tree0_node1"
    assert loaded.forest.fingerprint == deep.fingerprint


def test_feature_names_propagate_through_pipeline_of_arrays():
    frame = pd.DataFrame(IRIS, columns=["a", "b", "c", "d"])
    names = make_pipeline(StandardScaler(), ERCPEncoder(**SMALL_FOREST)).fit(frame, SPECIES).get_feature_names_out()
    assert names[1].split()[1] in frame.columns


@pytest.mark.parametrize(("options", "row_count"), [({}, 0), ({"weighted": True, "max_share": 0.6}, len(X))])
def test_saved_encoder_round_trips_and_stores_rows_only_for_node_sizes(options, row_count, tmp_path):
    encoder = ERCPEncoder(**SMALL_FOREST, **options).fit(X, PAY)
    encoder.save(tmp_path / "encoder")
    bp.verify(tmp_path / "encoder")
    loaded = ERCPEncoder.load(tmp_path / "encoder")
    assert len(bp.open(tmp_path / "encoder")) == row_count
    assert np.array_equal(loaded.transform(X_TEST).toarray(), encoder.transform(X_TEST).toarray())
    assert np.array_equal(loaded.get_feature_names_out(), encoder.get_feature_names_out())


def test_encoder_loaded_from_compressed_file_matches_dataset_ercp(tmp_path):
    ds = bp.compress(X, tmp_path / "people", target=PAY, trees=4)
    unfiltered = ds.ercp().toarray()
    assert np.array_equal(ERCPEncoder.load(tmp_path / "people").transform(X).toarray(), unfiltered)
    pruned = ERCPEncoder.load(tmp_path / "people", max_share=0.5).transform(X)
    assert np.array_equal(pruned.toarray(), unfiltered[:, unfiltered.mean(axis=0) <= 0.5])


@pytest.mark.parametrize("max_share", [0, 1.5, "half", 1e-9])
def test_invalid_or_too_small_max_share_is_rejected(max_share):
    with pytest.raises(bp.InputError, match="max_share"):
        ERCPEncoder(**SMALL_FOREST, max_share=max_share).fit(X, PAY)


def test_weighted_load_rejects_file_without_rows(tmp_path):
    ERCPEncoder(**SMALL_FOREST).fit(X).save(tmp_path / "no_rows")
    with pytest.raises(bp.InputError, match="the file has none"):
        ERCPEncoder.load(tmp_path / "no_rows", weighted=True)
