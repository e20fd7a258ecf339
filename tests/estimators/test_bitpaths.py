import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.sparse import csc_array
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import bpformat as bp
from bpformat.estimators.bitpaths import BitpathsClassifier, BitpathsEncoder, BitpathsRegressor
from bpformat.typing import LAYOUTS
from tests.estimators.tables import make_people

pytestmark = pytest.mark.filterwarnings("ignore::bpformat.Notice")

X, PAY, AMOUNT = make_people()
X_TEST, PAY_TEST, AMOUNT_TEST = make_people(100, seed=1)
SMALL_FOREST = {"trees": 9, "depth": 5, "random_state": 3}
IRIS, SPECIES = load_iris(return_X_y=True)


@pytest.fixture(scope="module")
def classifier():
    return BitpathsClassifier(**SMALL_FOREST).fit(X, PAY)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "people.bitpaths"


def test_fit_accepts_text_categories_dates_and_missing_values(classifier):
    assert classifier.score(X_TEST, PAY_TEST) > 0.8
    assert BitpathsRegressor(**SMALL_FOREST).fit(X, AMOUNT).score(X_TEST, AMOUNT_TEST) > 0.7
    assert classifier.feature_names_in_.tolist() == X.columns.tolist()


def test_estimators_match_compress_with_same_seed(classifier, path):
    with bp.compress(X, path, target=PAY, trees=9, depth=5, seed=3) as ds:
        assert np.array_equal(classifier.predict_proba(X_TEST), ds.predict_proba(X_TEST))
        assert np.array_equal(classifier.kneighbors(X_TEST, 4), ds.kneighbors(X_TEST, 4))
        assert np.array_equal(classifier.kneighbors(X_TEST, return_distance=False), ds.kneighbors(X_TEST)[1])
        assert np.array_equal(
            BitpathsEncoder(**SMALL_FOREST, packed=True).fit(X, PAY).transform(X_TEST), ds.encode(X_TEST)
        )
    classifier.save(path.with_name("saved"))
    assert path.with_name("saved").read_bytes() == path.read_bytes()


def test_named_columns_match_by_name_in_every_table_type(classifier, tmp_path):
    X_TEST.to_parquet(tmp_path / "new.parquet")
    expected = classifier.predict(X_TEST)
    for queries in (X_TEST[X_TEST.columns[::-1]].assign(extra=1), pa.table(X_TEST), tmp_path / "new.parquet"):
        assert np.array_equal(classifier.predict(queries), expected)
    assert classifier.predict(X_TEST.iloc[0].to_dict()) == expected[:1]
    with pytest.raises(bp.InputError, match="no column 'age'"):
        classifier.predict(X_TEST.drop(columns="age"))


def test_sparse_list_and_masked_inputs_match_dense_array():
    matrix = np.where(IRIS > 3, IRIS, 0)
    expected = BitpathsEncoder(**SMALL_FOREST).fit_transform(matrix, SPECIES)
    for equivalent in (csc_array(matrix), matrix.tolist()):
        assert np.array_equal(BitpathsEncoder(**SMALL_FOREST).fit_transform(equivalent, SPECIES), expected)
    masked = np.ma.masked_equal(matrix, 0)
    encoder = BitpathsEncoder(**SMALL_FOREST).fit(masked.filled(np.nan), SPECIES)
    assert np.array_equal(encoder.transform(masked), encoder.transform(masked.filled(np.nan)))


def test_numbers_in_mixed_list_stay_numeric():
    model = BitpathsClassifier(**SMALL_FOREST).fit(X[["age", "size"]].to_numpy().tolist(), PAY.tolist()).model_
    assert [column.is_categorical for column in model.schema.features] == [False, True]


@pytest.mark.parametrize("dtype", ["category", "string", object])
def test_pandas_label_dtypes_give_sorted_numpy_classes(dtype, classifier):
    fitted = BitpathsClassifier(**SMALL_FOREST).fit(X, PAY.astype(dtype))
    assert fitted.classes_.tolist() == ["high", "low"]
    assert np.array_equal(fitted.predict(X_TEST), classifier.predict(X_TEST))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (PAY.astype("string").where(X.index != 7), "missing label in row 7"),
        ([None, *PAY[1:]], "missing label in row 0"),
        (AMOUNT.astype(object), "continuous"),
        ("pay", "y must be a 1-D or 2-D array"),
    ],
)
def test_invalid_class_labels_are_rejected(labels, message):
    with pytest.raises(ValueError, match=message):
        BitpathsClassifier(**SMALL_FOREST).fit(X, labels)


def test_tuning_matches_compress_and_does_not_modify_parameters(path):
    tuned = BitpathsRegressor(**SMALL_FOREST, metric="leaf", tune=True).fit(X, AMOUNT)
    ds = bp.compress(X, path, target=AMOUNT, trees=9, depth=5, seed=3, metric="leaf", tune=True)
    assert (tuned.k, tuned.k_, tuned.metric_) == (None, ds.info()["k"], "leaf")
    assert tuned.tuning_ == ds.info()["tuning"] != {}
    assert np.array_equal(tuned.predict(X_TEST), ds.predict(X_TEST))


def test_multiple_outputs_are_predicted_and_saved_by_name(path):
    fitted = BitpathsClassifier(**SMALL_FOREST, k=1).fit(X, pd.DataFrame({"pay": PAY, "size": X["size"].cat.codes}))
    assert [classes.tolist() for classes in fitted.classes_] == [["high", "low"], [0, 1, 2]]
    assert [probabilities.shape for probabilities in fitted.predict_proba(X_TEST)] == [(100, 2), (100, 3)]
    assert (fitted.predict(X)[:, 0] == PAY).mean() > 0.95
    fitted.save(path)
    assert bp.open(path).info()["targets"] == ["pay", "size"]
    predictions = BitpathsRegressor(**SMALL_FOREST).fit(X, np.c_[AMOUNT, -AMOUNT]).predict(X_TEST)
    assert np.allclose(predictions[:, 0], -predictions[:, 1])


def test_regressor_predicts_quantiles_of_neighbor_labels():
    fitted = BitpathsRegressor(**SMALL_FOREST).fit(X, AMOUNT)
    low, high = fitted.predict_quantiles(X_TEST, [0, 1]).T
    assert ((low - 1e-9 <= fitted.predict(X_TEST)) & (fitted.predict(X_TEST) <= high + 1e-9)).all()


def test_sklearn_hamming_distances_on_encoder_output_match_kneighbors(classifier):
    pipeline = make_pipeline(BitpathsEncoder(**SMALL_FOREST), KNeighborsClassifier(10, metric="hamming")).fit(X, PAY)
    bits = pipeline[0].transform(X_TEST)
    assert bits.shape == (100, 45)
    assert np.allclose(pipeline[1].kneighbors(bits)[0] * 45, classifier.kneighbors(X_TEST)[0])


def test_encoder_supports_pandas_output_in_pipeline():
    pipeline = make_pipeline(BitpathsEncoder(**SMALL_FOREST), LogisticRegression()).set_output(transform="pandas")
    assert pipeline.fit(X, PAY).score(X_TEST, PAY_TEST) > 0.8
    assert pipeline[-1].feature_names_in_[[0, 6]].tolist() == ["tree0_bit0", "tree1_bit1"]
    packed = clone(pipeline[0]).set_params(packed=True).fit(X).transform(X_TEST[5:])
    assert packed.index.equals(X_TEST.index[5:])
    assert packed.columns[-1] == "byte5"


def test_encoder_clusters_without_labels_and_ignores_unused_labels():
    unsupervised = BitpathsEncoder(**SMALL_FOREST).fit(X).model_
    assert unsupervised.kind == "clustering"
    assert (
        BitpathsEncoder(**SMALL_FOREST, forest="clustering").fit(X, X.age).model_.fingerprint
        == unsupervised.fingerprint
    )


def test_parallel_grid_search_preserves_fitted_forest():
    forest = RandomForestClassifier(5, max_depth=3, random_state=0).fit(IRIS, SPECIES)
    grid = {"k": np.array([1, 90]), "metric": ["hamming", "leaf"]}
    serial, parallel = (
        GridSearchCV(BitpathsClassifier(forest=forest), grid, cv=3, n_jobs=n_jobs, error_score="raise").fit(
            IRIS, SPECIES
        )
        for n_jobs in (1, 2)
    )
    assert np.array_equal(serial.cv_results_["mean_test_score"], parallel.cv_results_["mean_test_score"])
    assert parallel.best_estimator_.model_.kind == "imported"
    frozen = {"forest": [FrozenEstimator(forest)]}
    assert GridSearchCV(BitpathsClassifier(), frozen, cv=2, error_score="raise").fit(IRIS, SPECIES).best_score_ > 0.9


def test_fitted_estimator_is_accepted_as_forest(classifier, path):
    regressor = clone(BitpathsRegressor(forest=classifier)).fit(X_TEST, AMOUNT_TEST)
    assert regressor.model_.fingerprint == classifier.model_.fingerprint
    assert bp.compress(X_TEST, path, forest=regressor).forest.fingerprint == classifier.model_.fingerprint


@pytest.mark.parametrize("estimator", [BitpathsEncoder, bp.DeepForestClassifier])
def test_compress_rejects_unfitted_bpformat_estimator(estimator, tmp_path):
    with pytest.raises(bp.InputError, match="is not fitted"):
        bp.compress(X_TEST, tmp_path / "file", forest=estimator())


def test_unfitted_forest_error_suggests_frozen_estimator():
    for forest in (RandomForestClassifier(), BitpathsEncoder()):
        with pytest.raises(bp.InputError, match=r"not fitted.*FrozenEstimator"):
            BitpathsClassifier(forest=forest).fit(IRIS, SPECIES)


def test_pickle_round_trip_after_query_preserves_predictions(classifier):
    queried = pickle.loads(pickle.dumps(classifier)).set_params(metric="ercp")
    expected = queried.predict_proba(X_TEST)
    assert np.array_equal(pickle.loads(pickle.dumps(queried)).predict_proba(X_TEST), expected)


def test_random_state_and_n_jobs_follow_sklearn_conventions():
    def fit_fingerprint(**options):
        return BitpathsEncoder(3, 3, **options).fit(X, PAY).model_.fingerprint

    assert fit_fingerprint(random_state=1) == fit_fingerprint(random_state=np.int64(1), n_jobs=-1)
    assert fit_fingerprint(random_state=np.random.RandomState(1)) == fit_fingerprint(
        random_state=np.random.RandomState(1)
    )
    assert fit_fingerprint() != fit_fingerprint()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_saved_classifier_is_dataset_file_with_current_parameters(layout, path):
    fitted = BitpathsClassifier(**SMALL_FOREST, class_weight={"high": 3.0}).fit(X, PAY)
    fitted.set_params(k=np.int64(3), metric="leaf", weights="distance").save(path, layout=layout)
    with bp.open(path) as ds:
        assert np.array_equal(ds.predict_proba(X_TEST), fitted.predict_proba(X_TEST))
    with pytest.raises(FileExistsError):
        fitted.save(path)
    loaded = BitpathsClassifier.load(path)
    path.write_bytes(b"")
    assert np.array_equal(loaded.predict_proba(X_TEST), fitted.predict_proba(X_TEST))
    assert loaded.get_params() == fitted.get_params() | {"forest": "random", "random_state": None}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_saved_encoder_stores_forest_and_parameters_but_no_rows(layout, path):
    encoder = BitpathsEncoder(**SMALL_FOREST, packed=True).fit(X, PAY)
    encoder.save(path, layout=layout)
    bp.verify(path)
    assert len(bp.open(path)) == 0
    assert np.array_equal(BitpathsEncoder.load(path).transform(X_TEST), encoder.transform(X_TEST))
    assert BitpathsEncoder.load(path, packed=False).transform(X_TEST).shape == (100, 45)


def test_compressed_file_round_trips_through_estimator_of_its_task(path):
    table = X.assign(amount=AMOUNT, key=[f"p{row}" for row in X.index], note="kept")
    ds = bp.compress(table, path, target="amount", id="key", keep="note", trees=4, k=3, metadata={"unit": "kg"})
    loaded = BitpathsRegressor.load(path)
    assert np.array_equal(loaded.predict(X_TEST), ds.predict(X_TEST))
    assert np.array_equal(loaded.kneighbors(X_TEST)[1], ds.kneighbors(X_TEST)[1])
    assert loaded.feature_names_in_.tolist() == X.columns.tolist()
    loaded.save(path.with_name("resaved"))
    assert path.with_name("resaved").read_bytes() == path.read_bytes()
    assert np.array_equal(BitpathsEncoder.load(path, packed=True).transform(X_TEST), ds.encode(X_TEST))
    with pytest.raises(bp.InputError, match="load it as a BitpathsRegressor"):
        BitpathsClassifier.load(path)


def test_file_with_unnamed_columns_predicts_arrays_without_target_column(path):
    ds = bp.compress(np.c_[SPECIES, IRIS], path, target=0, trees=4)
    assert np.array_equal(BitpathsClassifier.load(path).predict(IRIS), ds.predict(IRIS))


def test_failed_fit_leaves_estimator_unfitted(path):
    fitted = BitpathsClassifier(**SMALL_FOREST).fit(X, PAY)
    with pytest.raises(bp.InputError, match="300 labels for 150 rows"):
        fitted.fit(IRIS, PAY)
    for operation in (lambda: fitted.predict(IRIS), lambda: fitted.save(path)):
        with pytest.raises(NotFittedError):
            operation()
