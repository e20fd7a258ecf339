import numpy as np
import pytest

from bpformat.errors import InputError
from bpformat.forest.importers.dispatch import import_model
from tests.forest.importers.helpers import (
    find_model_leaves,
    make_categorical_frame,
    make_numeric_table,
    sample_near_thresholds,
)

xgboost = pytest.importorskip("xgboost")


def make_regressor(**options):
    return xgboost.XGBRegressor(**{"n_estimators": 4, "n_jobs": 1, **options})


@pytest.mark.parametrize(
    "options",
    [{}, {"booster": "dart"}, {"num_parallel_tree": 2}, {"grow_policy": "lossguide"}, {"tree_method": "exact"}],
)
def test_leaves_match_apply(options):
    feature_matrix, labels = make_numeric_table()
    model = xgboost.XGBClassifier(n_estimators=3, n_jobs=1, **options).fit(feature_matrix, labels)
    imported = import_model(model)
    queries = sample_near_thresholds(imported.forest, feature_matrix)
    assert np.array_equal(find_model_leaves(imported, queries), model.apply(queries).reshape(len(queries), -1))
    assert (imported.names, imported.categories) == (None, {})


def test_multi_output_trees_are_imported():
    feature_matrix, labels = make_numeric_table()
    model = make_regressor(multi_strategy="multi_output_tree").fit(
        feature_matrix, np.column_stack([labels, feature_matrix[:, 2]])
    )
    assert np.array_equal(find_model_leaves(import_model(model), feature_matrix), model.apply(feature_matrix))


def test_pruned_trees_keep_their_node_order():
    feature_matrix, labels = make_numeric_table()
    model = make_regressor(tree_method="exact", gamma=3).fit(feature_matrix, labels)
    for actual, expected in zip(
        find_model_leaves(import_model(model), feature_matrix).T, model.apply(feature_matrix).T, strict=True
    ):
        assert np.array_equal(np.unique(actual, return_inverse=True)[1], np.unique(expected, return_inverse=True)[1])


def test_wrapper_stops_at_the_best_iteration_and_booster_does_not():
    feature_matrix, labels = make_numeric_table()
    model = make_regressor(n_estimators=50, early_stopping_rounds=2, learning_rate=1)
    model.fit(feature_matrix[:300], labels[:300], eval_set=[(feature_matrix[300:], labels[300:])], verbose=False)
    assert import_model(model).forest.tree_count == model.best_iteration + 1
    assert import_model(model.get_booster()).forest.tree_count == model.best_iteration + 3


@pytest.mark.parametrize("one_hot", [1, 100])
def test_categories_keep_their_values(one_hot):
    frame, labels = make_categorical_frame()
    model = make_regressor(enable_categorical=True, max_cat_to_onehot=one_hot).fit(frame, labels)
    imported = import_model(model)
    assert imported.names == list(frame)
    assert imported.categories == {1: list(frame.town.cat.categories), 3: [5, 9, 70]}
    assert np.array_equal(find_model_leaves(imported, frame), model.apply(frame))


def test_category_codes_of_an_array_distinguish_unseen_from_missing():
    codes = np.random.default_rng(0).choice([0, 1, 2, 3, 7, np.nan], (300, 1))
    model = make_regressor(enable_categorical=True, feature_types=["c"]).fit(codes, ~(codes[:, 0] % 2 == 1))
    queries = np.array([0, 1, 2, 3, 5, 7, 8, 1000, -1, np.nan])[:, None]
    assert np.array_equal(find_model_leaves(import_model(model), queries), model.apply(queries))


@pytest.mark.parametrize(
    ("options", "message"), [({"booster": "gblinear"}, "no trees"), ({"missing": 0}, "treats 0 as missing")]
)
def test_unsupported_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        import_model(make_regressor(**options).fit(*make_numeric_table(missing_rate=0)))


def test_unfitted_model_is_rejected():
    with pytest.raises(InputError, match="not fitted"):
        import_model(make_regressor())
    with pytest.raises(InputError, match="empty"):
        import_model(xgboost.Booster())
