import subprocess
import sys

import numpy as np
import pytest
from sklearn import ensemble, tree
from sklearn.base import clone
from sklearn.linear_model import Ridge

from bpformat.errors import InputError
from bpformat.forest.importers.common import widen_float32_thresholds
from bpformat.forest.importers.dispatch import import_model
from tests.forest.importers.helpers import (
    find_model_leaves,
    make_categorical_frame,
    make_numeric_table,
    sample_near_thresholds,
)

MODELS = [
    tree.DecisionTreeClassifier(),
    tree.ExtraTreeRegressor(max_leaf_nodes=20),
    ensemble.RandomForestClassifier(4),
    ensemble.RandomForestRegressor(4, max_leaf_nodes=20),
    ensemble.ExtraTreesClassifier(4),
    ensemble.ExtraTreesRegressor(4),
    ensemble.RandomTreesEmbedding(4),
    ensemble.GradientBoostingClassifier(n_estimators=3),
    ensemble.GradientBoostingRegressor(n_estimators=50, n_iter_no_change=1, learning_rate=1),
]


def compute_raw_scores(model, imported, table):
    leaves = find_model_leaves(imported, table)
    predictors = [predictor for iteration in model._predictors for predictor in iteration]
    values = np.column_stack([predictor.nodes["value"][leaves[:, tree]] for tree, predictor in enumerate(predictors)])
    return values.reshape(len(leaves), -1, model.n_trees_per_iteration_).sum(axis=1) + model._baseline_prediction


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_leaves_match_apply(model):
    supports_missing = "Boosting" not in type(model).__name__
    feature_matrix, labels = make_numeric_table(missing_rate=0.15 * supports_missing)
    model = clone(model).set_params(random_state=0).fit(feature_matrix, labels)
    imported = import_model(model)
    queries = sample_near_thresholds(imported.forest, feature_matrix, supports_missing)
    assert np.array_equal(find_model_leaves(imported, queries), model.apply(queries).reshape(len(queries), -1))
    assert (imported.names, imported.categories) == (None, {})
    assert imported.forest.depth == imported.forest.level.max()


@pytest.mark.parametrize(
    ("values", "labels"),
    [([0, 0.2], [0, 1]), ([0, 1, np.nan, np.nan], [0, 0, 1, 1]), ([0, 1, np.nan, np.nan], [0, 1, 0, 0]), ([0], [0])],
)
def test_leaves_of_tiny_trees_match_apply(values, labels):
    model = tree.DecisionTreeClassifier(random_state=0).fit(np.array(values)[:, None], labels)
    queries = np.array([*values, 0.1000000016, np.nan, 1e30])[:, None]
    assert np.array_equal(find_model_leaves(import_model(model), queries)[:, 0], model.apply(queries))


def test_widened_threshold_is_the_largest_float64_that_goes_left():
    limits = np.finfo(np.float32)
    edges = [0, limits.max, limits.min, limits.smallest_subnormal, -np.inf, 1e300, -1e300]
    thresholds = np.concatenate([np.random.default_rng(0).normal(size=1000), np.array(edges, np.float64)])
    widened = widen_float32_thresholds(thresholds)
    with np.errstate(over="ignore"):
        assert (widened.astype(np.float32) <= thresholds).all()
        assert (np.nextafter(widened, np.inf).astype(np.float32) > thresholds).all()


def test_imported_leaves_reproduce_histogram_boosting_scores():
    feature_matrix, labels = make_numeric_table()
    model = ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=5).fit(feature_matrix, labels)
    imported = import_model(model)
    queries = np.vstack(
        [sample_near_thresholds(imported.forest, feature_matrix), np.full(4, np.inf), np.full(4, -np.inf)]
    )
    assert np.allclose(
        compute_raw_scores(model, imported, queries), model.decision_function(queries), rtol=0, atol=1e-12
    )


def test_histogram_boosting_keeps_its_categories_and_treats_unseen_ones_as_missing():
    frame, labels = make_categorical_frame()
    model = ensemble.HistGradientBoostingRegressor(max_iter=4, min_samples_leaf=5).fit(frame, labels)
    imported = import_model(model)
    queries = frame.assign(town=frame.town.cat.rename_categories({"town 3": "new"}))
    assert (imported.names, imported.categories[3]) == (list(frame), [5, 9, 70])
    assert len(imported.forest.set_members) > 0
    assert np.allclose(compute_raw_scores(model, imported, queries)[:, 0], model.predict(queries), rtol=0, atol=1e-12)


@pytest.mark.parametrize("model", [*MODELS, ensemble.HistGradientBoostingRegressor()])
def test_unfitted_model_is_rejected(model):
    with pytest.raises(InputError, match="is not fitted"):
        import_model(model)


@pytest.mark.parametrize("model", [Ridge(), ensemble.BaggingRegressor(), ensemble.IsolationForest(), "oak", None])
def test_unsupported_objects_are_rejected(model):
    with pytest.raises(InputError, match=type(model).__name__):
        import_model(model)


def test_tree_deeper_than_the_maximum_depth_is_rejected():
    model = tree.DecisionTreeClassifier().fit(np.arange(200)[:, None], np.arange(200) % 2)
    with pytest.raises(InputError, match="max_depth=64"):
        import_model(model)


def test_importers_load_their_libraries_lazily():
    script = (
        "import sys, bpformat.forest.importers.dispatch; "
        "assert not {'sklearn', 'xgboost', 'lightgbm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
