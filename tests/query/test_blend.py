import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss

import bpformat as bp
from bpformat.cli import main
from spec import reference_reader

FEATURES = ["x", "z", "shop"]
OPTIONS = {"forest": "boosted", "trees": 6, "depth": 4, "predictor": "blend"}


def make_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x, z, shop = rng.normal(size=row_count).round(1), rng.integers(6, size=row_count), rng.integers(5, size=row_count)
    amount = x + shop % 2 + rng.normal(size=row_count) / 2
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "shop": np.array(list("abcde"))[shop],
            "grade": np.array(["low", "mid", "high"])[np.digitize(amount, [0, 1])],
            "flag": amount + z / 3 > 1,
            "amount": 1000 + 50 * amount,
            "cost": z - amount,
        }
    )


def compress(path, table, target="grade", **options):
    return bp.compress(table[[*FEATURES, *np.atleast_1d(target)]], path, target=target, **OPTIONS | options)


QUERIES = make_table(4, seed=1)[FEATURES]


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("grade", {}),
        ("grade", {"class_weight": "balanced", "forest": "random"}),
        (["grade", "flag"], {}),
        ("amount", {}),
        (["amount", "cost"], {"forest": "extra"}),
    ],
)
def test_predictions_equal_those_of_the_reference_reader_after_updates(target, options, tmp_path):
    table, path = make_table(90), tmp_path / "blend.bitpaths"
    compress(path, table[:60], target, **options).close()
    appended = table[60:].assign(grade=lambda rows: rows["grade"].mask(rows["x"] > 0.5, "new"))
    appended = appended.astype({"flag": object})[[*FEATURES, *np.atleast_1d(target)]]
    appended.iloc[0, -1] = None
    bp.append(path, appended, missing_labels="keep")
    bp.delete(path, np.flatnonzero(table["grade"][:60] == "mid"))
    reference = reference_reader.read(path)
    codes = [reference.encode(row) for row in QUERIES.to_dict("records")]
    with bp.open(path) as ds:
        if ds.classes is None:
            expected = np.squeeze([reference.predict(code) for code in codes])
            assert ds.predict(QUERIES) == pytest.approx(expected, rel=1e-9)
            return
        actual = ds.predict_proba(QUERIES)
        for index, probabilities in enumerate(actual if isinstance(actual, list) else [actual]):
            expected = [sorted(reference.compute_probabilities(code)[index].items()) for code in codes]
            assert probabilities == pytest.approx(np.array(expected, object)[..., 1].astype(float), rel=1e-9)


def test_blend_has_a_much_lower_log_loss_than_the_vote(tmp_path):
    test_table = make_table(1000, seed=2)
    with compress(tmp_path / "blend", make_table(600)) as ds:
        blend, vote = (ds.predict_proba(test_table, predictor=predictor) for predictor in (None, "knn"))
    assert blend.min() > 0 and blend.sum(axis=1) == pytest.approx(1)
    assert log_loss(test_table["grade"], blend) < 0.7 < log_loss(test_table["grade"], vote)


@pytest.fixture(scope="module")
def blend_path(tmp_path_factory):
    compress(path := tmp_path_factory.mktemp("blend") / "blend.bitpaths", make_table(200)).close()
    return path


@pytest.mark.parametrize(
    "options", [{"k": 10}, {"metric": "hamming"}, {"weights": "uniform"}, {"where": np.ones(200, bool)}]
)
def test_vote_option_selects_the_vote_and_conflicts_with_the_blend(blend_path, options):
    with bp.open(blend_path) as ds:
        vote = ds.predict_proba(QUERIES, predictor="knn")
        assert np.array_equal(ds.predict_proba(QUERIES, **options), vote)
        assert not np.allclose(ds.predict_proba(QUERIES), vote)
        with pytest.raises(bp.InputError, match='predictor="blend"'):
            ds.predict(QUERIES, predictor="blend", **options)


def test_precedents_explain_the_vote(blend_path):
    with bp.open(blend_path) as ds:
        weights = ds.precedents(QUERIES, ties="all").pivot_table("weight", "row", "grade", "sum", fill_value=0)
        assert weights.reindex(columns=ds.classes, fill_value=0).to_numpy() == pytest.approx(
            ds.predict_proba(QUERIES, predictor="knn")
        )


@pytest.mark.parametrize("layout", ["archive", "hdf5", "ercp"])
def test_blend_survives_conversion(blend_path, layout, tmp_path):
    with bp.open(blend_path) as ds, bp.convert(blend_path, tmp_path / "converted", layout=layout) as converted:
        assert converted.info()["predictor"] == "blend"
        assert converted.predict_proba(QUERIES) == pytest.approx(ds.predict_proba(QUERIES))


def test_command_line_and_estimator_give_the_same_probabilities(blend_path, tmp_path):
    QUERIES.to_csv(tmp_path / "queries.csv", index=False)
    estimator = bp.BitpathsClassifier.load(blend_path)
    estimator.save(tmp_path / "saved")
    with bp.open(blend_path) as ds, bp.open(tmp_path / "saved") as saved:
        for predictor in "blend", "knn":
            output, expected = tmp_path / f"{predictor}.csv", ds.predict_proba(QUERIES, predictor=predictor)
            arguments = [blend_path, tmp_path / "queries.csv", "--proba", "-o", output]
            assert main(["predict", *map(str, arguments), *(["--predictor", "knn"] * (predictor == "knn"))]) == 0
            assert pd.read_csv(output).iloc[:, -3:].to_numpy() == pytest.approx(expected)
            assert estimator.set_params(predictor=predictor).predict_proba(QUERIES) == pytest.approx(expected)
        assert saved.predict_proba(QUERIES) == pytest.approx(ds.predict_proba(QUERIES))


def test_appended_rows_overrule_scores_that_were_certain(tmp_path):
    table, path = pd.DataFrame({"x": np.arange(400) % 20, "y": np.arange(400) % 20 < 10}), tmp_path / "blend"
    bp.compress(table, path, target="y", **OPTIONS).close()
    bp.append(path, {"x": [0] * 4000, "y": [False] * 4000})
    with bp.open(path) as ds:
        assert ds.predict({"x": [0, 19]}).tolist() == [False, False]


def test_class_without_scores_is_predicted_and_compact_erases_a_deleted_class(tmp_path):
    table, path = make_table(200), tmp_path / "blend"
    compress(path, table).close()
    bp.append(path, pd.concat([QUERIES[:1].assign(grade="new")] * 50))
    bp.delete(path, np.flatnonzero(table["grade"] == "mid"))
    with bp.open(path) as ds:
        expected = ds.predict_proba(QUERIES)
        assert ds.predict(QUERIES[:1]).tolist() == ["new"]
    bp.compact(path)
    assert reference_reader.read(path).blend.classes == [["high", "low"]]
    with bp.open(path) as ds:
        assert ds.predict_proba(QUERIES) == pytest.approx(expected)


def test_fitted_forest_gets_leaf_scores(tmp_path):
    table, test_table = make_table(300)[["x", "z", "flag"]], make_table(500, seed=3)
    model = RandomForestClassifier(8, max_depth=3, random_state=0).fit(table[["x", "z"]], table["flag"])
    with bp.compress(table, tmp_path / "blend", target="flag", forest=model, predictor="blend") as ds:
        assert log_loss(test_table["flag"], ds.predict_proba(test_table)) < 0.5


@pytest.mark.parametrize("labels", [np.ones(40), np.arange(40) * 1e-200, np.arange(40) * 1e200])
def test_regression_works_at_any_scale(labels, tmp_path):
    with bp.compress(
        np.arange(40.0)[:, None], tmp_path / "blend", target=labels, task="regression", tune=True, **OPTIONS
    ) as ds:
        assert ds.predict(np.array([[20.0]])) == pytest.approx(labels[20], rel=0.1, abs=0)


def test_invalid_requests_raise_input_error(tmp_path):
    table = make_table(600)
    with pytest.raises(bp.InputError, match="pass target="):
        bp.compress(table, tmp_path / "none", predictor="blend")
    with pytest.raises(bp.InputError, match="at most 256 classes"):
        compress(tmp_path / "many", table.assign(grade=(table.index % 300).astype(str)))
    with compress(tmp_path / "vote", table, predictor=None) as ds:
        with pytest.raises(bp.InputError, match="has no blend"):
            ds.predict(QUERIES, predictor="blend")
        with pytest.raises(bp.InputError, match="predictor must be one of"):
            ds.predict(QUERIES, predictor="forest")


def test_compress_does_not_import_scikit_learn(tmp_path):
    script = (
        "import sys, bpformat as bp\n"
        "table = {'x': [index % 17 for index in range(99)], 'y': ['a', 'b', 'c'] * 33}\n"
        "for name, options in enumerate([{}, {'forest': 'extra'}, {'forest': 'clustering'}, {'tune': True}]):\n"
        "    bp.compress(table, str(name), target='y', trees=2, **options)\n"
        "print('sklearn' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout == "False\n"
