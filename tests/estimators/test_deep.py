import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, load_iris
from sklearn.utils.estimator_checks import parametrize_with_checks

import bpformat as bp
from bpformat import container
from bpformat.api.sources import open_dataset_source
from bpformat.estimators.deep import DeepForestClassifier
from bpformat.forest.encoder import Encoder
from bpformat.tables.inference import profile

IRIS = load_iris(return_X_y=True)
X, Y = load_digits(return_X_y=True)


def fit_classifier(layers, features=X[:600], labels=Y[:600], **options):
    return DeepForestClassifier(layers, **{"random_state": 0} | options).fit(features, labels)


def make_mixed_frame(row_count=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "color": pd.Categorical(rng.choice(["red", "green", "blue", None], row_count)),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**15, size=row_count)),
            "size": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        }
    )
    return frame, pd.Series(np.where((frame.color == "red") ^ (frame.seen > "2020-01-04"), "yes", "no"), name="sold")


@pytest.fixture(scope="module", params=["leaves", "one-hot", "auto"])
def fitted_on_frame(request):
    frame, labels = make_mixed_frame()
    if request.param == "auto":
        fitted = fit_classifier("auto", frame, labels, trees=20, depth=2, random_state=3)
    else:
        fitted = fit_classifier([(12, 5), (9, 4), (7, 3)], frame, labels, one_hot=request.param == "one-hot")
    assert len(fitted.layers_) > 1
    return fitted, frame, labels


@parametrize_with_checks([DeepForestClassifier([(5, 4), (5, 4)]), DeepForestClassifier(trees=5)])
def test_classifier_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("one_hot", [False, True])
def test_layers_of_different_sizes_learn_digits(one_hot):
    fitted = fit_classifier([(40, 5), (30, 12)], one_hot=one_hot)
    assert fitted.layers_ == [(40, 5), (30, 12)]
    assert fitted.oob_scores_.shape == (2,) and 0.8 < fitted.oob_scores_[0] < 1
    assert fitted.score(X[600:], Y[600:]) > 0.75


def test_first_layer_equals_forest_of_compress(tmp_path):
    dataset = bp.compress(X[:600], tmp_path / "dataset.bitpaths", target=Y[:600], trees=9, depth=4)
    assert np.array_equal(fit_classifier([(9, 4)]).model_.encode_matrix(X), dataset.encode(X))


def test_layer_receives_only_leaf_indices_of_previous_layer():
    fitted = fit_classifier([(9, 4), (5, 3)])
    lower, top = fitted.transform(X, layer=0), fitted.model_.forest
    assert lower.shape == (len(X), 9) and lower.dtype == np.int32 and lower.min() == 0 and lower.max() < 16
    leaves_before = np.cumsum(top.is_leaf) - top.is_leaf
    assert np.array_equal(
        fitted.transform(X), leaves_before[Encoder(top).find_leaves(lower)] - leaves_before[top.tree_offsets[:-1]]
    )
    assert np.array_equal(fitted.transform(X, layer=-2), lower)
    with pytest.raises(bp.InputError, match="from -2 to 1, got 2"):
        fitted.transform(X, layer=2)


def test_one_hot_splits_test_single_leaves_and_transform_is_sparse():
    fitted = fit_classifier([(9, 4), (5, 3)], one_hot=True)
    top = fitted.model_.forest
    assert len(top.thresholds) == 0 and (np.diff(top.set_offsets) == 1).all()
    matrix = fitted.transform(X)
    assert matrix.shape == (len(X), top.is_leaf.sum()) == (len(X), len(fitted.get_feature_names_out()))
    assert (matrix[:600].sum(0) > 0).all()
    leaf_indices = fitted.set_params(one_hot=False).transform(X)
    assert np.array_equal((matrix[:50] @ matrix.T).toarray(), (leaf_indices[:50, None] == leaf_indices).sum(2))


@pytest.mark.parametrize("tolerance", [0, 0.1, 1])
def test_smallest_candidate_within_tolerance_is_selected(tolerance):
    sizes = [(trees, depth) for trees in (4, 15) for depth in (1, 5, 12)]
    scores = {size: fit_classifier([size]).oob_scores_[0] for size in sizes}
    expected = min((size for size in sizes if scores[size] >= max(scores.values()) - tolerance), key=np.prod)
    fitted = fit_classifier([([4, 15], [1, 5, 12]), (3, 2)], tolerance=tolerance)
    assert fitted.layers_ == [expected, (3, 2)]
    assert fitted.model_.fingerprint == fit_classifier(fitted.layers_).model_.fingerprint


def test_auto_keeps_layer_that_improves_accuracy():
    features = np.random.default_rng(0).normal(size=(2000, 3))
    labels = (features > -0.3).all(1)  # No tree of depth 1 can represent this.
    fitted, single = (
        fit_classifier(layers, features[:1000], labels[:1000], trees=20, depth=1) for layers in ("auto", [(20, 1)])
    )
    layer_count = len(fitted.layers_)
    assert layer_count > 1 and (np.diff(fitted.held_out_scores_[:layer_count]) > 0).all()
    assert fitted.score(features[1000:], labels[1000:]) > single.score(features[1000:], labels[1000:]) + 0.1


def test_auto_drops_layer_that_does_not_improve_accuracy():
    fitted = fit_classifier("auto", *IRIS, trees=30)
    assert len(fitted.layers_) == 1 and len(fitted.held_out_scores_) == 2


def test_probabilities_equal_priors_for_constant_features():
    features, labels = np.zeros((600, 1)), np.repeat(["b", "a"], [500, 100])
    by_name = {"b": 1, "a": 3}
    for priors, expected in [
        (None, 1 / 6),
        ("uniform", 0.5),
        ([3, 1], 0.75),
        (by_name, 0.75),
        (pd.Series(by_name), 0.75),
    ]:
        fitted = fit_classifier([(9, 2), (30, 2)], features, labels, priors=priors)
        assert fitted.priors_[0] == pytest.approx(expected)
        assert fitted.predict_proba(features[:1])[0, 0] == pytest.approx(expected, abs=0.02)


def test_warm_start_matches_cold_start():
    frame, labels = make_mixed_frame()
    warm = fit_classifier([(9, 4)], frame, labels, warm_start=True)
    first_layer_columns = warm.model_.forest.column
    cold = fit_classifier([(9, 4), (5, 3)], frame, labels)
    warm.set_params(layers=cold.layers).fit(frame, labels)
    assert warm.model_.layers[0].forest.column is first_layer_columns
    assert warm.model_.fingerprint == cold.model_.fingerprint and np.array_equal(warm.oob_scores_, cold.oob_scores_)
    with pytest.raises(bp.InputError, match="only adds"):
        warm.set_params(layers=[(8, 4), (5, 3), (2, 2)]).fit(frame, labels)


def test_all_rows_are_used_beyond_profile_sample_limit(monkeypatch):
    expected = fit_classifier([(5, 6)])
    monkeypatch.setattr(profile, "MAX_SAMPLE_CELLS", 1)
    assert fit_classifier([(5, 6)]).model_.fingerprint == expected.model_.fingerprint


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"layers": layers}
            for layers in ("deep", [], None, (5, 3), [(5,)], [(0, 3)], [(5, 65)], [(5, [])], [(2.5, 1)])
        ),
        *({"priors": priors} for priors in ("equal", [1, 1], [1, 1, 0], {0: 1, 1: 1, 5: 1}, [1, 1, np.nan])),
        {"tolerance": -1},
        {"trees": 0},
    ],
)
def test_invalid_parameter_error_names_parameter(options):
    with pytest.raises(bp.InputError, match=next(iter(options))[:5]):
        DeepForestClassifier(**options).fit(*IRIS)


def test_columns_match_by_name_and_labels_keep_their_type(fitted_on_frame):
    fitted, frame, labels = fitted_on_frame
    assert fitted.classes_.tolist() == ["no", "yes"] and fitted.score(frame, labels) > 0.85
    assert np.array_equal(fitted.predict_proba(frame[frame.columns[::-1]]), fitted.predict_proba(frame))
    assert fitted.predict_proba(frame[:0]).shape == (0, 2)


def test_pruning_unused_time_bin_edges_preserves_predictions(fitted_on_frame, monkeypatch):
    fitted, frame, labels = fitted_on_frame
    monkeypatch.setattr(type(fitted.model_), "prune_schema", lambda model: model)
    unpruned = DeepForestClassifier(**fitted.get_params()).fit(frame, labels)
    assert len(fitted.model_.schema.features[1].bin_edges) < len(unpruned.model_.schema.features[1].bin_edges) / 2
    assert np.array_equal(fitted.predict_proba(frame), unpruned.predict_proba(frame))


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5", "ercp"])
def test_compressed_file_stores_all_layers_and_encodes_raw_rows(fitted_on_frame, layout, tmp_path):
    fitted, frame, labels = fitted_on_frame
    bp.compress(frame, tmp_path / "file", target=labels, forest=fitted, layout=layout).close()
    bp.verify(tmp_path / "file")
    with bp.open(tmp_path / "file") as ds:
        assert ds.forest.fingerprint == fitted.model_.fingerprint
        assert ds.info()["layers"] == [list(size) for size in fitted.layers_[:-1]]
        assert np.array_equal(ds.encode(frame), ds.codes())
        assert (ds.predict(frame) == labels).mean() > 0.85


def test_fingerprint_depends_on_lower_layers():
    one, other = (fit_classifier([(9, 4), (5, 3)], random_state=seed).model_ for seed in (0, 1))
    assert type(one)(one.schema, one.forest, one.kind, other.layers).fingerprint != one.fingerprint


def test_save_and_load_preserve_predictions_and_bytes(fitted_on_frame, tmp_path):
    fitted, frame, labels = fitted_on_frame
    fitted.save(tmp_path / "first")
    loaded = DeepForestClassifier.load(tmp_path / "first")
    assert np.array_equal(loaded.predict_proba(frame), fitted.predict_proba(frame))
    assert np.array_equal(loaded.predict(frame), fitted.predict(frame))
    assert np.array_equal(loaded.oob_scores_, fitted.oob_scores_) and loaded.layers_ == fitted.layers_
    assert loaded.feature_names_in_.tolist() == list(frame)
    loaded.set_params(n_jobs=2).fit(frame, labels).save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    with pytest.raises(FileExistsError):
        fitted.save(tmp_path / "first")


@pytest.fixture
def saved_path(tmp_path):
    fit_classifier([(3, 2), (2, 2)], *IRIS).save(tmp_path / "saved")
    return tmp_path / "saved"


def test_wrong_loader_error_names_correct_loader(saved_path, tmp_path):
    with pytest.raises(bp.InputError, match=r"use DeepForestClassifier\.load"):
        bp.open(saved_path)
    bp.compress(IRIS[0], tmp_path / "table", target=IRIS[1], trees=2)
    with pytest.raises(bp.InputError, match=r"use bpformat\.open"):
        DeepForestClassifier.load(tmp_path / "table")


def test_info_describes_saved_classifier(saved_path):
    command = [sys.executable, "-m", "bpformat", "info", saved_path]
    assert json.loads(subprocess.check_output([*command, "--json"]))["layers"] == [[3, 2], [2, 2]]
    assert b"deep forest classifier" in subprocess.check_output(command)


def test_corrupt_byte_is_detected(saved_path):
    original = saved_path.read_bytes()
    for offset in range(0, len(original), 7):
        saved_path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        with pytest.raises((bp.CorruptFileError, bp.UnsupportedVersionError)):
            open_dataset_source(saved_path).verify_checksums()


@pytest.mark.parametrize(
    "make_overrides",
    [
        lambda manifest, add_record: {"classes": add_record([0, 1])},
        lambda manifest, add_record: {"classes": add_record([2, 1, 0])},
        lambda manifest, add_record: {"classes": add_record(["a", "b", "c"])},
        lambda manifest, add_record: {"extras": manifest["layers"][0]["extras"]},
        lambda manifest, add_record: {"training": add_record(3)},
        lambda manifest, add_record: {"layers": []},
        lambda manifest, add_record: {"layers": 3},
    ],
)
def test_inconsistent_sections_raise_corrupt_file_error(saved_path, tmp_path, make_overrides):
    def copy_sections(value):
        if isinstance(value, dict):
            return {key: copy_sections(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(copy_sections, value))
        return writer.add_section(snapshot.read(value)) if isinstance(value, container.Section) else value

    with (
        container.Snapshot(saved_path) as snapshot,
        container.create_container(tmp_path / "inconsistent", growable=False) as writer,
    ):
        manifest = copy_sections(snapshot.manifest)
        writer.commit(
            manifest | make_overrides(manifest, lambda record: writer.add_section(container.pack_record(record)))
        )
    open_dataset_source(saved_path).verify_rows()
    with pytest.raises(bp.CorruptFileError):
        open_dataset_source(tmp_path / "inconsistent").verify_rows()
    with pytest.raises(bp.CorruptFileError):
        DeepForestClassifier.load(tmp_path / "inconsistent")
