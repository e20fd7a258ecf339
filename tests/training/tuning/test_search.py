import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score, log_loss, make_scorer, roc_auc_score

import bpformat as bp
from bpformat.forest import training
from bpformat.training.tuning import search


@pytest.fixture(scope="module")
def xor_tables():
    """Training and test tables whose label depends on 2 of 30 columns, so most untuned splits are uninformative."""
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 30))).add_prefix("x")
    frame["y"] = np.where((frame["x0"] > 0.5) ^ (frame["x1"] > 0.3), "yes", "no")
    return frame[:700], frame[700:]


@pytest.fixture
def compress(tmp_path):
    names = iter(range(99))
    return lambda table, **options: bp.compress(table, tmp_path / f"{next(names)}", **{"target": "y"} | options)


def test_tuning_beats_defaults_on_test_rows_and_stores_unbiased_score(xor_tables, compress):
    train_table, test_table = xor_tables
    untuned, tuned = compress(train_table, trees=10), compress(train_table, trees=10, tune=True)
    accuracy = (tuned.predict(test_table) == test_table["y"]).mean()
    assert accuracy > (untuned.predict(test_table) == test_table["y"]).mean() + 0.05
    assert tuned.info()["code_bits"] == 80
    assert tuned.info()["tuning"]["score"] == pytest.approx(accuracy, abs=0.04)


def test_defaults_are_kept_without_significant_improvement(xor_tables, compress):
    table = xor_tables[0].assign(y=np.random.default_rng(1).random(700) < 0.5)
    untuned, tuned = compress(table, trees=10), compress(table, trees=10, tune=True)
    assert [tuned.info()[name] for name in ("forest", "k", "metric", "weights")] == ["random", 10, "hamming", "uniform"]
    assert np.array_equal(untuned.codes(), tuned.codes())


def test_explicit_options_are_not_tuned(xor_tables, compress):
    explicit_options = {"forest": "extra", "k": 7, "metric": "ercp", "weights": "distance", "trees": 6, "depth": 5}
    info = compress(xor_tables[0], tune=True, **explicit_options).info()
    assert {name: info[name] for name in explicit_options} == explicit_options


def test_larger_tolerance_gives_fewer_trees(xor_tables, compress):
    strict, loose = (compress(xor_tables[0], trees=20, tolerance=tolerance).info() for tolerance in (0.01, 1))
    assert loose["trees"] == 1
    assert strict["trees"] < 20
    assert strict["tuning"]["score"] >= strict["tuning"]["best_score"] - 0.01


@pytest.mark.parametrize("row_count", [300, 20_000])
def test_tuning_costs_at_most_eleven_times_untuned_training(row_count, compress, monkeypatch):
    costs, train_forest = [], training.train_forest

    def record_cost(features, labels, **options):
        costs.append(len(features) * options["trees"])
        return train_forest(features, labels, **options)

    monkeypatch.setattr(training, "train_forest", record_cost)
    feature_matrix = np.random.default_rng(0).normal(size=(row_count, 3))
    compress(feature_matrix, target=feature_matrix.sum(axis=1), trees=3, tolerance=0.01)
    assert 3 * row_count < sum(costs) <= 11 * 3 * row_count


def test_tuned_bytes_do_not_depend_on_threads(table, tmp_path):
    for threads in (1, 3):
        bp.compress(table, tmp_path / str(threads), target="label", trees=5, tune=True, threads=threads).close()
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()


def test_fitted_forest_is_kept_while_vote_options_are_tuned(xor_tables, compress):
    train_table, test_table = xor_tables
    model = RandomForestClassifier(5, max_depth=6, random_state=0).fit(test_table.drop(columns="y"), test_table["y"])
    untuned, tuned = compress(train_table, forest=model), compress(train_table, forest=model, tune=True)
    assert np.array_equal(untuned.codes(), tuned.codes())
    assert tuned.info()["tuning"]["held_out_rows"] == 700


@pytest.mark.parametrize("scoring", ["roc_auc", "f1", "neg_log_loss", make_scorer(f1_score, pos_label="yes")])
def test_any_scorer_can_be_maximized(scoring, xor_tables, compress):
    report = compress(xor_tables[0], trees=5, tune=True, scoring=scoring, class_weight="balanced").info()["tuning"]
    assert report["score"] > report["default_score"]


def test_small_table_keeps_defaults_with_notice(xor_tables, compress):
    with pytest.warns(bp.Notice, match="Tuning needs at least 30 rows"):
        assert not compress(xor_tables[0][:12], tune=True).info()["tuning"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": "acuracy"}, "closest: 'accuracy'"),
        ({"target": "x0", "scoring": "roc_auc"}, "does not apply to this target"),
        ({"tolerance": -1}, "tolerance must be a number >= 0"),
        ({"target": None}, "needs a target"),
        ({"tolerance": 0.1, "forest": RandomForestClassifier()}, "a fitted forest fixes"),
    ],
)
def test_invalid_tuning_options_raise_input_error(options, message, xor_tables, compress):
    with pytest.raises(bp.InputError, match=message):
        compress(xor_tables[0], trees=2, tune=True, **options)


def test_tuning_selects_a_blend_with_400_bits(xor_tables, compress):
    tuned_xor = compress(xor_tables[0][["x0", "x1", "x2", "y"]], tune=True)
    assert (tuned_xor.info()["predictor"], tuned_xor.info()["code_bits"]) == ("blend", 400)
    assert log_loss(xor_tables[1]["y"], tuned_xor.predict_proba(xor_tables[1])) < 0.1


@pytest.mark.parametrize("options", [{"predictor": "knn"}, {"k": 5}, {"metric": "leaf"}, {"weights": "uniform"}])
def test_vote_option_excludes_the_blend(options, xor_tables, compress):
    assert compress(xor_tables[0], trees=4, tune=True, **options).info()["predictor"] == "knn"


def test_rare_class_is_tuned_by_auc(compress):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(6000, 4))).add_prefix("x")
    table["y"] = rng.random(6000) < 0.15 * (table["x0"] > 1)
    dataset, test_table = compress(table[:3000], trees=8, tune=True), table[3000:]
    assert dataset.info()["tuning"]["scoring"] == "roc_auc"
    assert roc_auc_score(test_table["y"], dataset.predict_proba(test_table)[:, 1]) > 0.88


@pytest.mark.parametrize("options", [{"tune": True}, {"tolerance": 0.05}, {"tune": True, "predictor": "knn"}])
def test_large_sample_keeps_the_validated_forest(options, xor_tables, compress, monkeypatch):
    for name, value in {"_MAX_SEARCH_ROWS": 300, "_MIN_LARGE_SAMPLE_ROWS": 600}.items():
        monkeypatch.setattr(search, name, value)
    dataset = compress(xor_tables[0][["x0", "x1", "y"]], trees=6, **options)
    assert dataset.info()["tuning"]["held_out_rows"] == 700
    assert (dataset.predict(xor_tables[1]) == xor_tables[1]["y"]).mean() > 0.9
