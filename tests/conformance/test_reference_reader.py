import ast
import contextlib
import functools
import shutil
import sys
from pathlib import Path

import pytest

import bpformat as bp
from spec import reference_reader
from tests.conformance.golden_files import (
    DATASETS,
    ERRORS,
    GOLDEN,
    METRICS,
    WEIGHTS,
    assert_predictions_equal,
    assert_rows_equal,
    get_vote,
    with_tolerance,
)

CONTAINER_FILES = [name for name in DATASETS if name.endswith(".bitpaths") or (GOLDEN / name).is_dir()]
read_cached = functools.cache(reference_reader.read)


def bits_to_hex(code):
    return (int(code, 2) << -len(code) % 8).to_bytes((len(code) + 7) // 8).hex()


@pytest.mark.parametrize("name", CONTAINER_FILES)
def test_decodes_expected_rows(name):
    rows = read_cached(GOLDEN / name).rows
    assert_rows_equal([[row.id, bits_to_hex(row.code), *row.labels, *row.kept] for row in rows], DATASETS[name])


@pytest.mark.parametrize("name", CONTAINER_FILES)
def test_gives_expected_query_results(name, monkeypatch):
    dataset, task = read_cached(GOLDEN / name), DATASETS[name]["task"]
    rank_rows = functools.cache(dataset.rank_rows)  # Each ranking is used for several kinds of result.
    monkeypatch.setattr(type(dataset), "rank_rows", staticmethod(rank_rows))
    target_classes = [
        sorted(set(labels) - {None}) for labels in zip(*(row.labels for row in dataset.rows), strict=True)
    ]
    for query in DATASETS[name]["queries"]:
        code = dataset.encode(query["row"])
        assert bits_to_hex(code) == query["code"]
        assert_predictions_equal(dataset.predict(code), get_vote(query), task)
        for metric in METRICS:
            expected = query[metric]
            expected_neighbors = list(zip(expected["distances"], expected["ids"], strict=True))
            assert dataset.neighbours(code, metric=metric) == expected_neighbors
            for weights in WEIGHTS:
                assert_predictions_equal(dataset.predict(code, metric=metric, weights=weights), expected[weights], task)
                if task == "classification":
                    distributions = dataset.compute_probabilities(code, metric=metric, weights=weights)
                    for actual, classes, vote in zip(distributions, target_classes, expected[weights], strict=True):
                        assert [float(actual.get(label, 0)) for label in classes] == with_tolerance(vote["shares"])


@pytest.mark.parametrize("name", [name for name in ERRORS if name.endswith(".bitpaths")])
def test_rejects_invalid_file(name):
    pattern = "upgrade" if ERRORS[name] == "UnsupportedVersionError" else None
    with pytest.raises(getattr(reference_reader, ERRORS[name]), match=pattern):
        read_cached(GOLDEN / name)


@pytest.mark.parametrize("name", ["tiny.bitpaths", "tiny.archive.bitpaths"])
def test_detects_bit_flip_at_any_offset(name, tmp_path):
    data, path, accepted_offsets = (GOLDEN / name).read_bytes(), tmp_path / name, []
    # The zeros between the commit records are only sampled.
    offsets = [offset for offset in range(len(data)) if not 60 < offset < 4090 or offset % 97 == 0]
    for offset in offsets:
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :])
        with contextlib.suppress(reference_reader.CorruptFileError, reference_reader.UnsupportedVersionError):
            reference_reader.read(path)
            accepted_offsets.append(offset)
    assert accepted_offsets == []


@pytest.mark.parametrize("layout", ["mapped", "archive"])
def test_matches_library_on_newly_trained_file(table, new_rows, tmp_path, layout):
    queries, path = new_rows[:10], tmp_path / "new.bitpaths"
    with bp.compress(table[:150], path, target="label", trees=6, depth=5, layout=layout) as ds:
        reference, (distances, ids) = read_cached(path), ds.kneighbors(queries)
        assert [bits_to_hex(row.code) for row in reference.rows] == [code.tobytes().hex() for code in ds.codes()]
        codes = list(map(reference.encode, queries.astype({"day": "int64"}).to_dict("records")))
        assert [reference.predict(code)[0] for code in codes] == ds.predict(queries).tolist()
    for code, expected_distances, expected_ids in zip(codes, distances, ids, strict=True):
        assert reference.neighbours(code) == list(zip(expected_distances, expected_ids, strict=True))


def test_matches_library_on_updated_shards_with_id_column_and_blend(table, new_rows, tmp_path):
    table, queries = table[:90].assign(key=range(900, 0, -10)), new_rows[:10]
    options = {"target": "label", "id": "key", "keep": "serial"}
    with bp.compress(
        table[:60].assign(serial=1), tmp_path / "a.bitpaths", trees=4, predictor="blend", **options
    ) as first:
        shutil.copy(tmp_path / "a.bitpaths", tmp_path / "b.bitpaths")  # Shards must have the same blend.
        ids = first.ids
    bp.delete(tmp_path / "a.bitpaths", ids[30:])
    bp.delete(tmp_path / "b.bitpaths", ids[:30])
    bp.append(tmp_path, table[60:].assign(serial=0.5))  # Promotes `serial` in the last shard only.
    reference = reference_reader.read(tmp_path)
    codes = map(reference.encode, queries.astype({"day": "int64"}).to_dict("records"))
    with bp.open(tmp_path) as dataset:
        assert [row.id for row in reference.rows] == dataset.ids.tolist()
        assert repr([row.kept[0] for row in reference.rows]) == repr(dataset.kept["serial"].tolist())
        for code, expected in zip(codes, dataset.predict_proba(queries), strict=True):
            [probabilities] = reference.compute_probabilities(code)
            assert [probabilities[label] for label in dataset.classes] == pytest.approx(expected, abs=1e-5)


def test_imports_only_standard_library_and_msgpack():
    sources = Path(reference_reader.__file__).parent.rglob("*.py")
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"msgpack"}
