"""`update_rows` and `append(replace=True)` on a file and on a directory, against a DataFrame as the oracle."""

import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bpformat as bp
from bpformat.cli import main
from bpformat.container import Snapshot
from bpformat.core import metadata
from bpformat.layouts.mapped import segment, update
from tests.api.update_samples import make_table, read_state, write_file
from tests.shards import samples

pytestmark = pytest.mark.filterwarnings("ignore::bpformat.Notice")


def write_dataset(tmp_path, table, layouts, **options):
    """Write one file if `layouts` is empty, and otherwise a directory with one shard in each layout."""
    if not layouts:
        return write_file(tmp_path / "t.bitpaths", table, **options)
    (directory := tmp_path / "shards").mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(table)), len(layouts))):
        write_file(directory / f"{index}.bitpaths", table.iloc[rows], layout=layouts[index], **options)
    return directory


def get_class_counts(path):
    with bp.open(path) as dataset:
        return next(column for column in dataset.info()["columns"] if column["role"] == "target")["class_counts"]


def read_reader_flags(path):
    with Snapshot(path) as snapshot:
        return snapshot.superblock.commit.reader_flags


@pytest.mark.parametrize("layouts", [(), ("mapped", "mapped", "archive")], ids=["file", "directory"])
@pytest.mark.parametrize("id", [None, "key"])
def test_random_updates_match_fresh_file(tmp_path, monkeypatch, layouts, id):
    monkeypatch.setattr(metadata, "_MAX_SEGMENT_ROWS", 50)
    monkeypatch.setattr(segment, "_MIN_LOOKUP_ROWS", 4)
    monkeypatch.setattr(update, "_MAX_SPACE_AMPLIFICATION", 3)
    rng = np.random.default_rng(0)

    def make_rows(keys):
        size = len(keys)
        labels, notes = rng.choice(["yes", "no", "other"], size), rng.choice(["", "x", "long text", None], size)
        numbers = rng.integers(0, rng.choice([100, 10**6]), size) / rng.choice([1, 1, 4])
        rows = make_table(size, rng.integers(99), y=labels, note=pd.array(notes, "str"), number=numbers)
        return rows.assign(key=keys).set_axis(keys)

    oracle = make_rows(np.arange(120)).assign(number=np.arange(120, dtype="int8"))
    options = {"id": id, "keep": ["note", "number"], "drop": [] if id else ["key"], "lossless": True}
    path = write_dataset(tmp_path, oracle, layouts, **options)
    for step in range(9):
        keys = rng.choice(oracle.index, rng.choice([1, 2, 9, 70]), replace=False)
        if step % 5 == 4:
            bp.delete(path, keys[:3])
            oracle = oracle.drop(keys[:3])
        elif id and step % 3 == 2:
            rows = make_rows([*keys, 1000 + step])
            assert bp.append(path, rows, replace=True).tolist() == rows.key.tolist()
            oracle = pd.concat([oracle.drop(keys), rows])
        else:
            names = list(rng.choice(["y", "note", "number"], rng.integers(1, 4), replace=False))
            rows = make_rows(keys)[names]
            bp.update_rows(path, rows.assign(**{id or "id": keys}))
            oracle = oracle.astype({"number": float})
            oracle.loc[keys, names] = rows
        bp.verify(path)
        with bp.open(path) as dataset:
            assert dataset.ids.tolist() == oracle.index.tolist()
            expected = oracle.drop(columns=options["drop"]).reset_index(drop=True)
            pd.testing.assert_frame_equal(dataset.to_pandas().reset_index(drop=True), expected, check_dtype=False)
        assert get_class_counts(path) == [list(item) for item in sorted(oracle.y.value_counts().items())]
    fresh, queries = (
        bp.open(write_file(tmp_path / "fresh", oracle, **options | {"id": "key", "drop": []})),
        make_table(30),
    )
    for _ in range(2):
        with bp.open(path) as dataset:
            samples.assert_equal(dataset.predict_proba(queries), fresh.predict_proba(queries))
            samples.assert_equal(dataset.kneighbors(queries), fresh.kneighbors(queries))
        bp.compact(path)
    assert not list(tmp_path.glob("*/*.staged"))


def test_bytes_written_do_not_depend_on_row_count(tmp_path):
    growth = []
    for row_count in 5_000, 50_000:
        path = write_file(tmp_path / str(row_count), make_table(row_count, key=np.arange(row_count)), id="key")
        size = path.stat().st_size
        bp.update_rows(path, {"key": [7], "y": ["yes"]})
        bp.append(path, make_table(1, key=9), replace=True)
        growth.append(path.stat().st_size - size)
    assert 0 < growth[1] < 1.2 * growth[0] < 10_000


def test_old_reader_is_stopped_until_compact_erases_old_values(tmp_path):
    path = write_file(tmp_path / "t", make_table(3000, note=["secret"] + ["x"] * 2999), keep="note")
    reader = bp.open(path)
    bp.update_rows(path, {"id": [0], "note": ["public"]})
    assert reader.kept.note[0] == "secret" and bp.open(path).kept.note[0] == "public"
    assert read_reader_flags(path) == 2
    bp.append(path, make_table(1, note="x"))
    assert read_reader_flags(path) == 2
    reader.close()
    bp.compact(path)
    assert read_reader_flags(path) == 0 and b"secret" not in path.read_bytes()
    assert bp.open(path).kept.note[0] == "public"


@pytest.mark.parametrize("layouts", [(), ("mapped", "mapped"), ("hdf5", "archive")], ids=str)
def test_pending_labels_vote_once_they_are_set(tmp_path, layouts):
    """In the directories, only the later shard has missing labels."""
    table = make_table(60, y=["no"] * 55 + [None] * 5)
    path = write_dataset(tmp_path, table, layouts, missing_labels="keep", task="classification")
    with bp.open(path) as dataset:
        assert dataset.classes.tolist() == ["no"] and dataset.predict_proba(table[55:], k=60).tolist() == [[1]] * 5
        assert pd.isna(dataset.labels).tolist() == table.y.isna().tolist()
        assert sorted(dataset.kneighbors(table[:1], k=60)[1][0]) == list(range(60))
    assert pd.isna(bp.convert(path, tmp_path / "copy").labels).sum() == 5
    with pytest.warns(bp.Notice, match="new class 'yes'"):
        bp.update_rows(path, {"id": range(55, 60), "y": ["yes"] * 5})
    np.testing.assert_allclose(bp.open(path).predict_proba(table[:1], k=60), [[55 / 60, 5 / 60]])
    with pytest.raises(bp.InputError, match="missing"):
        bp.update_rows(path, {"id": [0], "y": [None]})
    bp.update_rows(path, {"id": [0], "y": [None]}, missing_labels="keep")
    bp.verify(path)
    assert get_class_counts(path) == [["no", 54], ["yes", 5]]


def test_label_takes_stored_form_and_ids_may_be_index(tmp_path):
    path = write_file(tmp_path / "t", make_table(4, y=["café", "tea"] * 2))
    bp.update_rows(path, pd.DataFrame({"y": unicodedata.normalize("NFD", "café")}, pd.Index([1], name="id")))
    assert read_state(path)[1] == ["café", "café", "café", "tea"]


def test_stored_column_named_id_is_not_mistaken_for_automatic_ids(tmp_path):
    path = write_file(tmp_path / "t", make_table(3, y="no", id=[2, 1, 0]), keep="id")
    with pytest.raises(bp.InputError, match="no column 'id_'"):
        bp.update_rows(path, {"id": [0], "y": ["yes"]})
    bp.update_rows(path, bp.open(path).to_pandas(ids=[0], with_ids=True).assign(y="yes"))
    assert read_state(path)[1] == ["yes", "no", "no"]


def test_shard_takes_its_own_ids(tmp_path):
    directory = write_dataset(tmp_path, make_table(4, y="no"), ["mapped"] * 2)
    bp.compact(directory)
    bp.update_rows(directory / "1.bitpaths", {"id": [0], "y": ["yes"]})
    assert read_state(directory)[1] == ["no", "no", "yes", "no"]


@pytest.mark.parametrize("layouts", [(), ("mapped", "mapped")], ids=["file", "directory"])
def test_invalid_table_changes_nothing(tmp_path, layouts):
    table = make_table(8, y=0.5, number=2**60 + 1)
    path = write_dataset(tmp_path, table, layouts, keep="number", lossless=["a"], task="regression")
    bp.delete(path, [3])
    before = read_state(path)
    for columns, message in [
        ({"id": [0, 3, 99, -1], "y": [1] * 4}, "no id 3 .and 2 more., so nothing was updated"),
        ({"id": [0, 0], "y": [1, 2]}, "'id'"),
        ({"id": [0, None], "y": [1, 2]}, "missing"),
        ({"id": [0.5], "y": [1]}, "int64"),
        ({"y": [1]}, "no column 'id'"),
        ({"id": [0]}, "no column to set.*'y', 'number'"),
        ({"id": [0], "y": [1], "z": [1]}, "unknown column 'z'"),
        ({"id": [0], "a": [1], "b": [1]}, "feature 'a', 'b'"),
        ({"id": [0], "y": [np.inf]}, "infinite"),
        ({"id": [0], "y": ["text"]}, "'y'"),
        ({"id": [0], "y": [1], "number": [0.5]}, "beyond 2"),
    ]:
        with pytest.raises(bp.InputError, match=message):
            bp.update_rows(path, columns)
    with pytest.raises(bp.InputError, match="automatic ids"):
        bp.append(path, table, replace=True)
    bp.update_rows(path, {"id": [], "y": []})
    assert read_state(path) == before


def test_replaced_large_integer_still_blocks_promotion(tmp_path):
    path = write_file(tmp_path / "t", make_table(3000, number=[2**60 + 1] + [0] * 2999), keep="number")
    bp.update_rows(path, {"id": [0], "number": [1]})
    with pytest.raises(bp.InputError, match="beyond 2"):
        bp.update_rows(path, {"id": [1], "number": [0.5]})
    bp.compact(path)
    bp.update_rows(path, {"id": [1], "number": [0.5]})
    assert bp.open(path).kept.number[:3].tolist() == [1, 0.5, 0]


def test_upsert_rejects_repeated_id_and_promotes_id_type(tmp_path):
    path = write_file(tmp_path / "t", make_table(3, y="no", key=np.int8([1, 2, 3])), id="key")
    with pytest.raises(bp.InputError, match="'key'"):
        bp.append(path, make_table(2, key=1), replace=True)
    bp.append(path, make_table(2, y="yes", key=[257, 2]), replace=True)
    assert read_state(path)[:2] == ([1, 3, 257, 2], ["no", "no", "yes", "yes"])


def test_commands_update_and_replace_rows(tmp_path):
    path = write_file(tmp_path / "t", make_table(3, y="no", key=["007", "7", "x"]), id="key")
    (tmp_path / "labels.csv").write_text("key,y\n007,yes\n")
    make_table(1, y="maybe", key="7").to_csv(tmp_path / "rows.csv", index=False)
    assert main(["update-rows", str(path), str(tmp_path / "labels.csv")]) == 0
    assert main(["append", str(path), str(tmp_path / "rows.csv"), "--replace"]) == 0
    assert read_state(path)[:2] == (["007", "x", "7"], ["yes", "no", "maybe"])


@pytest.mark.parametrize("layouts", [(), ("mapped", "archive")], ids=["file", "directory"])
def test_lossless_dataset_rejects_columns_that_it_would_lose(tmp_path, layouts):
    table = make_table(6, secret="x")
    path = write_dataset(tmp_path, table, layouts, lossless=True, drop="secret")
    with pytest.raises(bp.InputError, match="no column 'extra', 'other', so"):
        bp.append(path, table.assign(extra=1, other=2))
    with pytest.raises(bp.InputError, match="index would be lost"):
        bp.append(path, table.rename_axis("serial"))
    assert bp.append(path, table[:1].rename(columns={"y": "z"}), target="z").tolist() == [6]
    partly_lossless = write_file(tmp_path / "partly", table, lossless=["a"])
    assert bp.append(partly_lossless, table[:1].assign(extra=1)).tolist() == [6]


def test_exact_columns_of_each_type_are_updated(tmp_path):
    table = make_table(
        3,
        y=pd.Categorical(["p", "q", "p"]),
        flag=True,
        time=pd.date_range("2020", periods=3, tz="Europe/Paris"),
        price=Decimal("1.25"),
        number=0.5,
    )
    path = write_file(tmp_path / "t", table, target=["y", "flag"], lossless=True)
    changes = pa.table(
        {
            "id": [2, 0],
            "y": ["new", None],
            "time": table.time[:2],
            "price": [Decimal("2.50"), None],
            "number": [-0.0, np.nan],
        }
    )
    bp.update_rows(path, changes)
    bp.verify(path)
    actual = bp.open(path).to_arrow(changes.column_names[1:], ids=[2, 0], with_ids=True)
    assert repr(actual.to_pylist()) == repr(changes.to_pylist()) and pa.types.is_dictionary(actual["y"].type)
