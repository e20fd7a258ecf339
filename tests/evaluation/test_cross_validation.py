import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, metrics
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import bpformat as bp
from bpformat.evaluation import evaluate, score_by_size

FOLDS = KFold(3, shuffle=True, random_state=0)


@pytest.mark.parametrize("options", [{}, {"tune": True}, {"class_weight": "balanced", "forest": "boosted", "k": 3}])
def test_bitpaths_scores_and_sizes_match_compressed_files(options, table, tmp_path):
    table, options = table[:450], {"target": "label", "trees": 6, **options}
    result, scores = evaluate(table, folds=FOLDS, methods="bitpaths", **options).loc["bitpaths"], []
    for index, (training, test) in enumerate(FOLDS.split(table)):
        dataset, test_table = bp.compress(table.iloc[training], tmp_path / str(index), **options), table.iloc[test]
        auc = metrics.roc_auc_score(test_table["label"], dataset.predict_proba(test_table).round(12), multi_class="ovr")
        scores.append([(dataset.predict(test_table) == test_table["label"]).mean(), auc])
    assert result[["score", "auc"]].tolist() == pytest.approx(np.mean(scores, axis=0))
    for layout in ("mapped", "archive"):
        assert (
            result[f"{layout}_bytes"] == bp.compress(table, tmp_path / layout, layout=layout, **options).info()["bytes"]
        )


def test_uncompressed_methods_match_sklearn_scores():
    feature_matrix, labels = datasets.load_breast_cancer(return_X_y=True)
    feature_matrix = feature_matrix[:, :8]
    result = evaluate(feature_matrix, target=labels, folds=FOLDS, trees=5, scoring="f1", sizes=False)
    references = {
        "baseline": DummyClassifier(),
        "knn": make_pipeline(MinMaxScaler(), KNeighborsClassifier(10)),
        "forest": RandomForestClassifier(5, max_depth=8, random_state=0),
    }
    assert result.index.tolist() == [*references, "ercp", "bitpaths", "boosting", "decoded"]
    for name, reference in references.items():
        assert result["score"][name] == pytest.approx(
            cross_val_score(reference, feature_matrix, labels, cv=FOLDS, scoring="f1").mean()
        )


def test_groups_prevent_leakage_across_folds():
    rng = np.random.default_rng(0)
    people = pd.DataFrame(rng.normal(size=(100, 4))).add_prefix("x").assign(y=rng.random(100) < 0.5)
    visits = pd.concat([people.rename_axis("person").reset_index()] * 10)
    options = {"target": "y", "folds": 4, "trees": 8, "sizes": False, "methods": "bitpaths"}
    assert evaluate(visits, **options)["score"].item() > 0.85
    by_name = evaluate(visits, groups="person", **options)["score"].item()
    assert by_name == evaluate(visits, groups=visits["person"], drop="person", **options)["score"].item() < 0.65


def test_multiple_regression_targets_are_scored_by_mean_r2():
    feature_matrix = np.random.default_rng(0).normal(size=(400, 3))
    result = evaluate(
        feature_matrix, target=feature_matrix[:, :2] * 2 + feature_matrix[:, 2:], folds=2, trees=10, sizes=False
    )
    assert result.attrs["scoring"] == "r2"
    assert result["score"]["baseline"] <= 0 < 0.6 < result["score"].drop("baseline").min()


def test_stream_with_singleton_class_and_infinities_is_evaluated(table):
    irregular = table.assign(
        label=["singleton", *table["label"][1:]], size=table["size"].replace(table["size"].max(), np.inf)
    )
    result = evaluate(iter([irregular[:700], irregular[700:]]), target="label", folds=3, trees=5, sizes=False)
    assert (result["auc"].drop("baseline") > 0.8).all()
    assert (result["tested"] == len(table)).all()


def test_fitted_forest_sets_shape_of_other_methods(table, mapped_path):
    with bp.open(mapped_path) as dataset:
        result = evaluate(
            table[:300], target="label", folds=2, forest=dataset.forest, methods=["ercp", "bitpaths"], sizes=False
        )
    assert result["bits"]["ercp"] == result["bits"]["bitpaths"] == 400


def test_score_by_size_matches_evaluate_at_each_ratio(table):
    curve = score_by_size(table, target="label", folds=2, ratios=[2, 10])
    options = {"target": "label", "folds": 2, "methods": "bitpaths", "sizes": False}
    assert curve.index.tolist() == [2, 10]
    assert curve["score"].tolist() == pytest.approx(
        [evaluate(table, ratio=ratio, **options)["score"].item() for ratio in (10, 2)], abs=0.01
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2 to the number of rows, 1500"),
        ({"groups": "flag"}, "number of groups, 2"),
        ({"groups": [1, 2]}, "each of the 1500 rows"),
        ({"folds": [([0, 1], [1, 2])]}, "disjoint training and test rows"),
        ({"folds": "ten"}, "a count, a splitter"),
        ({"methods": ["svm"]}, "must be one or more of"),
        ({"tres": 3}, "Unknown option 'tres'"),
        ({"target": None}, "needs a target"),
    ],
)
def test_invalid_options_raise_descriptive_errors(options, message, table):
    with pytest.raises(bp.InputError, match=message):
        evaluate(table, **{"target": "label"} | options)
