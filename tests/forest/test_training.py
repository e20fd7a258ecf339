import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from bpformat.errors import InputError
from bpformat.forest.encoder import Encoder
from bpformat.forest.training import draw_bag_counts, train_forest
from bpformat.typing import FOREST_KINDS

SUPERVISED_KINDS = ["random", "extra", "boosted"]
FOREST_ATTRIBUTES = ["column", "test", "missing_right", "thresholds", "threshold_offsets"]


def make_sample(row_count=200, column_count=5, missing_rate=0.0, seed=0):
    rng = np.random.default_rng(seed)
    feature_matrix = rng.normal(size=(row_count, column_count))
    labels = (feature_matrix[:, :1] + feature_matrix[:, 1:2] > 0).astype(np.int64)
    feature_matrix[rng.random(feature_matrix.shape) < missing_rate] = np.nan
    return feature_matrix, labels


def train_classifier(feature_matrix, labels, **options):
    return train_forest(feature_matrix, labels, **{"task": "classification", "trees": 5, **options})


def are_equal(first, second):
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in FOREST_ATTRIBUTES)


def score_on_holdout(model, forest, feature_matrix, labels, training_count):
    bits = np.unpackbits(Encoder(forest).encode(feature_matrix), axis=1).astype(np.float32)
    return model.fit(bits[:training_count], labels[:training_count]).score(
        bits[training_count:], labels[training_count:]
    )


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_forest_depends_on_the_seed_and_not_on_threads(kind):
    feature_matrix, labels = make_sample(column_count=40, missing_rate=0.1)
    forest = train_classifier(feature_matrix, labels, kind=kind, threads=1)
    assert are_equal(forest, train_classifier(feature_matrix, labels, kind=kind, threads=3))
    assert not are_equal(forest, train_classifier(feature_matrix, labels, kind=kind, seed=1))


@pytest.mark.parametrize("kind", FOREST_KINDS)
@pytest.mark.parametrize("missing_rate", [0, 0.3])
def test_every_leaf_has_a_training_row_and_no_threshold_is_a_training_value(kind, missing_rate):
    feature_matrix, labels = make_sample(missing_rate=missing_rate)
    feature_matrix[:, 2] = np.sign(feature_matrix[:, 2]) * np.inf
    feature_matrix[:, 3] = feature_matrix[:, 3].round()
    forest = train_classifier(feature_matrix, labels, kind=kind)
    assert np.array_equal(np.unique(Encoder(forest).find_leaves(feature_matrix)), np.flatnonzero(forest.is_leaf))
    for thresholds, values in zip(
        np.split(forest.thresholds, forest.threshold_offsets[1:-1]), feature_matrix.T, strict=True
    ):
        assert not np.isin(thresholds[np.isfinite(thresholds)], values).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", FOREST_KINDS)
@pytest.mark.parametrize(
    ("row_count", "task", "make_labels"),
    [
        (60, "classification", lambda rng: np.zeros((60, 1), int)),
        (60, "classification", lambda rng: np.arange(60)[:, None]),
        (2000, "classification", lambda rng: np.arange(2000)[:, None] % 1000),
        (60, "classification", lambda rng: rng.integers(3, size=(60, 1000))),
        (60, "classification", lambda rng: rng.integers(3, size=(60, 2))),
        (60, "regression", lambda rng: rng.normal(size=(60, 1000))),
        (60, "regression", lambda rng: np.ones((60, 1))),
        (2, "classification", lambda rng: np.array([[0], [1]])),
        (1, "regression", lambda rng: np.ones((1, 1))),
    ],
)
def test_forest_has_the_requested_size_for_any_labels(kind, row_count, task, make_labels):
    forest = train_forest(
        make_sample(row_count)[0], make_labels(np.random.default_rng(0)), task=task, kind=kind, trees=3, depth=4
    )
    assert (forest.tree_count, forest.depth, forest.column_count) == (3, 4, 5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", FOREST_KINDS)
@pytest.mark.parametrize("values", [[], [np.nan], [7.0], [np.inf], [np.nan, 7.0]])
def test_uninformative_columns_give_trees_without_splits(kind, values):
    forest = train_classifier(np.tile(values, (40, 1)), np.arange(40)[:, None] % 2, kind=kind, depth=64)
    assert (forest.node_count, forest.tree_count, forest.depth, forest.column_count) == (5, 5, 64, len(values))


@pytest.mark.parametrize("kind", FOREST_KINDS)
@pytest.mark.parametrize(
    "pair",
    [(20180131, 20180132), (0, 1e-7), (1, np.nextafter(1, 2)), (-np.inf, np.inf), (1e308, np.inf), (-np.inf, 0)],
)
def test_any_two_distinct_values_are_separated(kind, pair):
    labels = np.arange(40)[:, None] % 2
    feature_matrix = np.array(pair, float)[labels]
    leaves = Encoder(train_classifier(feature_matrix, labels, kind=kind)).find_leaves(feature_matrix[:2])
    assert (leaves[0] != leaves[1]).all()


@pytest.mark.parametrize("kind", SUPERVISED_KINDS)
@pytest.mark.parametrize("present_value", [1.0, np.inf, -np.inf])
def test_missingness_can_determine_the_label(kind, present_value):
    labels = np.arange(40)[:, None] % 2
    feature_matrix = np.array([present_value, np.nan])[labels]
    leaves = Encoder(train_classifier(feature_matrix, labels, kind=kind, trees=20)).find_leaves(feature_matrix[:2])
    assert (leaves[0] != leaves[1]).any()


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_missing_value_unseen_in_training_follows_the_median(kind):
    feature_matrix, labels = make_sample(row_count=201)
    encoder = Encoder(train_classifier(feature_matrix, labels, kind=kind))
    is_missing = np.random.default_rng(0).random(feature_matrix.shape) < 0.5
    imputed = np.where(is_missing, np.median(feature_matrix, axis=0), feature_matrix)
    assert np.array_equal(
        encoder.find_leaves(np.where(is_missing, np.nan, feature_matrix)), encoder.find_leaves(imputed)
    )


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_codes_of_digits_predict_their_class(kind):
    feature_matrix, labels = load_digits(return_X_y=True)
    forest = train_classifier(feature_matrix[:1000], labels[:1000, None], kind=kind, trees=30)
    assert (
        score_on_holdout(KNeighborsClassifier(), forest, feature_matrix, labels, 1000) > 0.84
    )  # Seeds give 0.85 to 0.93.


@pytest.mark.parametrize("kind", SUPERVISED_KINDS)
@pytest.mark.parametrize(("scale", "output_count"), [(1e-200, 1), (1e200, 1), (1, 100)])
def test_regression_works_at_any_scale_and_width(kind, scale, output_count):
    feature_matrix, _ = make_sample(row_count=500)
    target = feature_matrix[:, 0] + feature_matrix[:, 1]
    labels = target[:, None] * np.arange(1, output_count + 1) * scale
    forest = train_forest(feature_matrix[:400], labels[:400], task="regression", kind=kind, trees=20)
    assert score_on_holdout(KNeighborsRegressor(), forest, feature_matrix, target, 400) > 0.8


@pytest.mark.parametrize("kind", SUPERVISED_KINDS)
def test_zero_weight_rows_do_not_affect_the_forest(kind):
    feature_matrix, labels = make_sample()
    weights = np.arange(200) % 2
    flipped = np.where(weights[:, None] == 0, 1 - labels, labels)
    assert are_equal(
        *(train_classifier(feature_matrix, variant, kind=kind, weights=weights) for variant in (labels, flipped))
    )


def test_tree_ignores_the_labels_of_its_out_of_bag_rows():
    feature_matrix, labels = make_sample()
    out_of_bag = draw_bag_counts(200, seed=4, tree=2) == 0
    flipped = np.where(out_of_bag[:, None], 1 - labels, labels)
    forests = [train_classifier(feature_matrix, variant, seed=4) for variant in (labels, flipped)]
    first, second = (forest.column[forest.tree_offsets[2] : forest.tree_offsets[3]] for forest in forests)
    assert 50 < out_of_bag.sum() < 100
    assert np.array_equal(first, second)
    assert not are_equal(*forests)


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_min_leaf_bounds_the_size_of_leaves(kind):
    feature_matrix, labels = make_sample()
    leaves = Encoder(train_classifier(feature_matrix, labels, kind=kind, min_leaf=30)).find_leaves(feature_matrix)
    assert np.unique(leaves, return_counts=True)[1].min() >= 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "oak"}, "forest must be one of .*, got 'oak'"),
        ({"trees": 0}, "trees must be"),
        ({"depth": 65}, "depth must be"),
        ({"depth": 2.5}, "depth must be"),
        ({"seed": -1}, "seed must be"),
        ({"task": "ranking"}, "task must be"),
        ({"learning_rate": 0.1}, "hyperparameter of forest='random' .*, got 'learning_rate'"),
        ({"max_features": 2}, "max_features must be"),
        ({"weights": np.zeros(200)}, "not all zero"),
        ({"labels": None}, "needs labels"),
        ({"labels": np.zeros((3, 1))}, r"labels must have 200 rows .* got shape \(3, 1\)"),
        ({"labels": np.full((200, 1), np.nan)}, "200 labels are missing"),
        ({"feature_matrix": np.zeros((0, 5))}, "rows, got 0"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    feature_matrix, labels = make_sample()
    with pytest.raises(InputError, match=message):
        train_classifier(**{"feature_matrix": feature_matrix, "labels": labels, **options})
