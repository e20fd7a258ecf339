import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bpformat.errors import InputError, Notice
from bpformat.tables import chunks
from bpformat.tables.inference import column_types
from bpformat.tables.inference.conformance import iter_conformed_chunks
from bpformat.tables.inference.profile import profile_table
from bpformat.tables.io import text
from bpformat.tables.schema import Schema


def summarize_profile(table, **options):
    with profile_table(table, **options) as profile:
        feature_chunks = list(profile.iter_chunks(profile.schema, None))
        return {
            "schema": profile.schema.to_record(),
            "sample": np.nan_to_num(profile.build_sample_matrix(), nan=-9).tolist(),
            "sample_labels": [labels.to_pylist() for labels in profile.sample_labels],
            "feature_matrix": np.nan_to_num(
                np.concatenate([chunk.feature_matrix for chunk in feature_chunks]), nan=-9
            ).tolist(),
            "labels": [label for chunk in feature_chunks for label in chunk.labels[0].to_pylist()],
        }


@pytest.fixture
def late_values_frame():
    """A table whose last row has the only fraction, non-numeric code, unambiguous date and rare class."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "amount": [*map(str, rng.integers(0, 999, 1999)), "1.6"],
            "code": [*rng.choice(["01", "1.50", "NA"], 1999), "x"],
            "when": [*[""] * 1500, *["01/02/2024"] * 499, "25/02/2024"],
            "label": [*rng.choice(["a", "b"], 1999), "rare"],
        }
    )


def test_values_in_late_rows_give_the_same_result_for_any_chunk_size(late_values_frame, tmp_path, monkeypatch):
    late_values_frame.to_csv(tmp_path / "t.csv", index=False)
    options = {"target": "label", "sample_rows": 100, "spool_directory": tmp_path}
    expected = summarize_profile(tmp_path / "t.csv", **options)
    monkeypatch.setattr(text, "_FIRST_BLOCK_CHARACTERS", 900)
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 5000)
    monkeypatch.setattr(column_types, "_MAX_IN_MEMORY_SPOOL_BYTES", 1)
    assert summarize_profile(tmp_path / "t.csv", **options, threads=2) == expected
    assert summarize_profile(iter([tmp_path / "t.csv"]), **options) == expected
    assert expected["schema"]["kinds"][1]["categories"] == ["01", "1.50", "NA", "x"]
    assert (expected["feature_matrix"][-1][0], expected["sample_labels"][0][-1], expected["labels"]) == (
        1.6,
        "rare",
        list(late_values_frame.label),
    )
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


def test_frame_file_and_stream_give_the_same_result(late_values_frame, tmp_path, monkeypatch):
    frame = late_values_frame.drop(columns="when").astype({"amount": float})
    frame.to_parquet(tmp_path / "t.parquet")
    expected = summarize_profile(frame, target="label", sample_rows=100)
    monkeypatch.setattr(chunks, "_MAX_CHUNK_ROWS", 333)
    frames = (frame[:900].astype({"amount": int}), frame[900:900], frame[900:])
    for table in (frame, tmp_path / "t.parquet", iter(frames)):
        assert summarize_profile(table, target="label", sample_rows=100) == expected


def test_sample_is_drawn_from_the_entire_table():
    with profile_table(np.arange(10_000.0)[:, None], sample_rows=500) as profile:
        assert np.histogram(profile.build_sample_matrix(), 5, (0, 10_000))[0].min() > 60


@pytest.mark.filterwarnings("ignore::bpformat.errors.Notice")
@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (["a", "b"] * 300, "classification"),
        ([True] * 600, "classification"),
        (np.arange(600) % 7 + 1, "classification"),
        (np.arange(600) % 100, "classification"),
        (np.arange(600) % 2 * 2.0 - 1, "classification"),
        (np.arange(600) / 7, "regression"),
        (np.arange(600) % 150 * 13 + 326, "regression"),
        (np.arange(1200).reshape(600, 2) / 7, "regression"),
    ],
)
def test_task_is_inferred_from_the_labels(labels, task):
    with profile_table(np.zeros((600, 1)), target=labels) as profile:
        assert profile.task == task


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "lable"}, "closest: 'label'"),
        ({"target": "incomplete"}, "missing label in row 1 "),
        ({"id": "incomplete"}, "missing id"),
        ({"id": "label"}, "duplicate id 'a'"),
        ({"id": "age"}, "duplicate id 20"),
        ({"target": "age"}, "classes or quantities"),
        ({"target": "price"}, "not all numeric"),
        ({"target": "label", "task": "regression"}, "needs numbers"),
        ({"target": "label", "task": "guess"}, "task must be"),
        ({"task": "regression"}, "needs a target"),
        ({"target": np.zeros(5)}, "5 labels for 200 rows"),
        ({"target": "label", "keep": ["label"]}, "named twice"),
        ({"target": "label", "drop": ["incomplete", "age", "price"]}, "no feature column"),
    ],
)
def test_invalid_options_raise_a_specific_error(options, message):
    frame = pd.DataFrame({"label": ["a", "b"] * 100, "incomplete": [1, None] * 100, "age": np.arange(200) % 40 + 20})
    with pytest.raises(InputError, match=message):
        summarize_profile(frame.assign(price="$" + frame.age.astype(str)), **options)


@pytest.mark.parametrize("table", [pd.DataFrame({"a": []}), np.zeros((3, 0)), [], iter([pd.DataFrame({"a": []})])])
def test_empty_table_is_rejected(table):
    with pytest.raises(InputError, match="empty"):
        summarize_profile(table)


def test_duplicate_column_names_are_rejected():
    with pytest.raises(InputError, match="more than one column named 'a'"):
        summarize_profile(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_schema_excludes_personal_free_text():
    names = [f"Person {index}" for index in range(100)]
    frame = pd.DataFrame({"name": pd.Categorical(names), "remark": pd.Categorical(["none"] * 85 + names[:15])})
    with pytest.warns(Notice, match="nearly unique: 'name'"), profile_table(frame) as profile:
        assert profile.schema.names == ["remark"]
        assert "Person" not in repr(profile.schema.to_record())


@pytest.mark.parametrize("labels", [np.arange(300) // 100, np.arange(300) / 7])
def test_target_leakage_is_reported_only_for_a_leaking_feature(labels, recwarn):
    frame = pd.DataFrame(
        {"constant": 1, "informative": labels + np.random.default_rng(0).normal(size=300) * labels.std()}
    )
    summarize_profile(frame, target=labels)
    assert not recwarn
    with pytest.warns(Notice, match="'leak' almost determines"):
        summarize_profile(frame.assign(leak=-labels), target=labels)


def test_passed_schema_determines_the_feature_types_of_a_file(tmp_path):
    (tmp_path / "t.csv").write_text("y,code,size\na,007,1\nb,7,2\n")
    result = summarize_profile(
        tmp_path / "t.csv", target="y", schema=Schema.from_names(["size", "code"], {1: ["7", "007"]})
    )
    assert (result["feature_matrix"], result["sample"]) == ([[1, 1], [2, 0]], [])


def test_schema_of_an_array_model_adopts_the_table_names():
    result = summarize_profile(pd.DataFrame({"a": [1], "y": ["x"], "b": [2]}), target="y", schema=Schema.from_names(2))
    assert (result["feature_matrix"], result["schema"]["names"]) == ([[1, 2]], ["a", "b"])


def test_appended_rows_are_cast_to_the_stored_types(tmp_path):
    frame = pd.DataFrame({"x": [1, 2], "y": np.array([0, 1], np.int8), "key": ["a", "b"], "note": [0.5, 1]})
    with profile_table(frame, target="y", id="key", keep=["note"]) as profile:
        dataset_fields = {"schema": profile.schema, "targets": profile.targets, "id": profile.id, "kept": profile.kept}
    (tmp_path / "t.csv").write_text("note;key;y;x\n0,25;007;1;1,5\n")
    [chunk] = iter_conformed_chunks(tmp_path / "t.csv", **dataset_fields)
    assert (chunk.feature_matrix.tolist(), chunk.ids.to_pylist(), chunk.kept[0].to_pylist()) == (
        [[1.5]],
        ["007"],
        [0.25],
    )
    assert chunk.labels == [pa.array([1], pa.int8())]
    with pytest.raises(InputError, match="missing label"):
        list(iter_conformed_chunks(frame, **dataset_fields, target=np.array([1, np.nan])))
