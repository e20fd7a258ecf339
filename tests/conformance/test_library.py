"""bpformat's own reader against the golden files."""

import itertools
import shutil

import h5py
import pyarrow as pa
import pytest

import bpformat as bp
from tests.conformance.arrow_conversion import build_table, cast_exactly, to_arrow_type, to_cells
from tests.conformance.golden_files import (
    DATASETS,
    ERRORS,
    EXPECTED,
    GOLDEN,
    METRICS,
    WEIGHTS,
    assert_predictions_equal,
    assert_rows_equal,
    get_vote,
    with_tolerance,
)


def split_targets(values, types):
    """Return the cells of each target. One target is a vector; several are a matrix, possibly of dtype object."""
    if len(types) < 2:
        return [to_cells(values, field_type) for field_type in types.values()]
    return [
        to_cells(pa.array(column.tolist(), to_arrow_type(*field_type), from_pandas=True), field_type)
        for column, field_type in zip(values.T, types.values(), strict=True)
    ]


def read_kept_cells(ds, expected):
    if "source_types" not in expected:
        frame = ds.kept
        assert list(frame) == list(expected["kept"])
        return [to_cells(frame[name], field_type) for name, field_type in expected["kept"].items()]
    table, types = ds.to_arrow(), expected["kept"] | expected["exact_features"]
    assert {name: str(table[name].type) for name in expected["source_types"]} == expected["source_types"]
    return [
        to_cells(cast_exactly(table[name].combine_chunks(), to_arrow_type(*field_type)), field_type)
        for name, field_type in types.items()
    ]


def assert_stored_rows_equal(ds, expected):
    labels, kept = split_targets(ds.labels, expected["targets"]), read_kept_cells(ds, expected)
    columns = to_cells(ds.ids, expected["id"]), [code.tobytes().hex() for code in ds.codes()], *labels, *kept
    assert_rows_equal(map(list, zip(*columns, strict=True)), expected)


@pytest.mark.parametrize("name", DATASETS)
def test_golden_file_has_expected_content(name):
    bp.verify(GOLDEN / name)
    with bp.open(GOLDEN / name) as ds:
        assert_stored_rows_equal(ds, DATASETS[name])


@pytest.mark.parametrize("name", DATASETS)
def test_golden_file_gives_expected_query_results(name):
    expected = DATASETS[name]
    queries, task, targets = expected["queries"], expected["task"], expected["targets"]
    table = build_table([query["row"] for query in queries], expected["features"])

    def check_predictions(actual, metric=None, weights=None):
        if task == "regression":
            columns = actual.reshape(len(queries), -1).T.tolist()
        else:
            columns = split_targets(actual, targets)
        for query, *predictions in zip(queries, *columns, strict=True):
            assert_predictions_equal(predictions, get_vote(query, metric, weights), task)

    def check_probabilities(actual, metric=None, weights=None):
        for target_index, probabilities in enumerate(actual if len(targets) > 1 else [actual]):
            votes = [get_vote(query, metric, weights)[target_index] for query in queries]
            assert probabilities.tolist() == [with_tolerance(vote["shares"]) for vote in votes]

    with bp.open(GOLDEN / name) as ds:
        assert [code.tobytes().hex() for code in ds.encode(table)] == [query["code"] for query in queries]
        if task:
            check_predictions(ds.predict(table))
        if task == "classification" and "blend" in queries[0]:
            check_probabilities(ds.predict_proba(table))
        for metric in METRICS:
            for key, actual in zip(("distances", "ids"), ds.kneighbors(table, metric=metric), strict=True):
                assert actual.tolist() == [query[metric][key] for query in queries]
            for weights in WEIGHTS if task else ():
                check_predictions(ds.predict(table, metric=metric, weights=weights), metric, weights)
                if task == "classification":
                    check_probabilities(ds.predict_proba(table, metric=metric, weights=weights), metric, weights)


def test_ercp_file_has_expected_matrix():
    path = GOLDEN / "imported.ercp.h5"
    with bp.open(path) as ds, h5py.File(path) as file:
        assert ds.ercp().tolil().rows.tolist() == EXPECTED["imported"]["ercp"]
        indices, offsets = file["ercp/indices"][:].tolist(), file["ercp/indptr"][:]
    assert [indices[start:end] for start, end in itertools.pairwise(offsets)] == EXPECTED["imported"]["ercp"]


def test_stored_id_lookup_finds_stored_ids(tmp_path):
    expected, path = EXPECTED["keyed"], shutil.copy(GOLDEN / "keyed.bitpaths", tmp_path)
    for row_id, *_ in expected["rows"][:8]:  # One id per call, because any match makes the writer read all ids.
        bp.delete(path, [row_id])
    with bp.open(path) as ds:
        assert_stored_rows_equal(ds, expected | {"rows": expected["rows"][8:]})


def test_saved_deep_forest_gives_expected_predictions():
    expected = EXPECTED["classifier"]
    bp.verify(GOLDEN / expected["classifier"])
    forest, queries = bp.DeepForestClassifier.load(GOLDEN / expected["classifier"]), expected["queries"]
    frame = build_table([query["row"] for query in queries], expected["features"]).to_pandas()
    assert forest.classes_.tolist() == expected["classes"]
    assert forest.predict(frame).tolist() == [query["prediction"] for query in queries]
    assert forest.predict_proba(frame).tolist() == [with_tolerance(query["shares"]) for query in queries]


@pytest.mark.parametrize("case", ["exact", "generalising"])
def test_probability_tree_has_expected_probabilities(case):
    expected = EXPECTED[case]
    tree = bp.open(GOLDEN / expected["ptree"])
    assert (list(tree.columns), tree.rows) == (list(expected["columns"]), expected["rows"])
    assert tree.min_count == expected["min_count"]
    for record, probability in expected["records"]:
        assert tree.probability(dict(zip(tree.columns, record, strict=True))) == with_tolerance(probability)


@pytest.mark.parametrize("name", ERRORS)
def test_invalid_file_raises_expected_error(name):
    is_unsupported = ERRORS[name] == "UnsupportedVersionError"
    for function in [bp.verify, bp.open] if is_unsupported else [bp.verify]:
        with pytest.raises(getattr(bp, ERRORS[name]), match="upgrade" if is_unsupported else None):
            function(GOLDEN / name)
