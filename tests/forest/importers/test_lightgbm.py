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

lightgbm = pytest.importorskip("lightgbm")

OPTIONS = {"n_estimators": 4, "n_jobs": 1, "verbose": -1, "min_child_samples": 5, "min_data_per_group": 5}


def make_regressor(**options):
    return lightgbm.LGBMRegressor(**{**OPTIONS, **options})


def assert_same_leaves(model, table):
    imported = import_model(model)
    split_counts = np.diff(imported.forest.tree_offsets) // 2
    assert np.array_equal(find_model_leaves(imported, table) - split_counts, model.predict(table, pred_leaf=True))


@pytest.mark.parametrize(
    "options", [{}, {"use_missing": False}, {"boosting_type": "dart"}, {"linear_tree": True}, {"min_split_gain": 1e9}]
)
def test_leaves_match_pred_leaf(options):
    feature_matrix, labels = make_numeric_table()
    feature_matrix[:30, 2], feature_matrix[30:60, 2], labels[:60] = np.inf, -np.inf, 1
    booster = lightgbm.LGBMClassifier(**OPTIONS, **options).fit(feature_matrix, labels).booster_
    imported = import_model(booster)
    assert_same_leaves(booster, sample_near_thresholds(imported.forest, feature_matrix))
    assert (imported.names, imported.categories) == (None, {})


def test_early_stopping_keeps_the_trees_up_to_the_best_iteration():
    feature_matrix, labels = make_numeric_table()
    training, validation = (
        lightgbm.Dataset(feature_matrix[:300], labels[:300]),
        lightgbm.Dataset(feature_matrix[300:], labels[300:]),
    )
    options = {"learning_rate": 1, "early_stopping_round": 2, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(options, training, valid_sets=[validation], keep_training_booster=True)
    assert import_model(booster).forest.tree_count == booster.best_iteration < booster.num_trees()
    assert_same_leaves(booster, feature_matrix)


@pytest.mark.parametrize("ordered", [False, True])
def test_categories_keep_their_values_and_unseen_ones_are_missing(ordered):
    frame, labels = make_categorical_frame()
    frame["floor"] = frame.floor.cat.set_categories([70, 9, 5], ordered=ordered)
    model = make_regressor().fit(frame, labels)
    imported = import_model(model)
    assert imported.names == list(frame)
    assert imported.categories == {1: list(frame.town.cat.categories), 3: [70, 9, 5]}
    assert_same_leaves(model, frame.assign(town=frame.town.cat.rename_categories({"town 3": "new"})))


def test_category_codes_of_an_array_become_the_categories():
    codes = np.random.default_rng(0).choice([0, 1, 2, 33, 700, np.nan], (300, 1))
    booster = make_regressor().fit(codes, codes[:, 0] % 2 == 1, categorical_feature=[0]).booster_
    assert import_model(booster).categories == {0: [0, 1, 2, 33, 700]}
    assert_same_leaves(booster, np.array([0, 1, 2, 5, 33, 700, 1000, -1, np.nan])[:, None])


def test_ambiguous_categorical_columns_are_rejected():
    frame, labels = make_categorical_frame()
    frame = frame.assign(floor=frame.floor.cat.as_ordered(), age=frame.age % 3)
    with pytest.raises(InputError, match="category dtype"):
        import_model(make_regressor().fit(frame, labels))


def test_zero_as_missing_is_rejected():
    with pytest.raises(InputError, match="zero_as_missing"):
        import_model(make_regressor(zero_as_missing=True).fit(*make_numeric_table()))


def test_unfitted_model_is_rejected():
    with pytest.raises(InputError, match="not fitted"):
        import_model(make_regressor())
