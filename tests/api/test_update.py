import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat.api.update import append, compact, delete
from bpformat.container import Snapshot
from bpformat.container.superblock import GROWABLE
from bpformat.core import metadata
from bpformat.layouts.registry import open_dataset_file
from bpformat.typing import LAYOUTS
from tests.api.update_samples import fit_forest, make_table, read_state, write_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.bitpaths"


def assert_rejected(path, message, operation, *arguments, **options):
    before = path.read_bytes()
    with pytest.raises(bp.InputError, match=message):
        operation(path, *arguments, **options)
    assert path.read_bytes() == before


def test_deleted_automatic_id_is_not_reused(path):
    write_file(path, make_table(3))
    delete(path, 0)
    assert append(path, make_table(1)).tolist() == [3]
    assert read_state(path)[0] == [1, 2, 3]
    delete(path, [3])
    compact(path)
    assert append(path, make_table(1)).tolist() == [4]


def test_gap_in_automatic_ids_adds_few_bytes(path):
    size = write_file(path, make_table(5000)).stat().st_size
    delete(path, [10, 4000])
    compact(path)
    assert path.stat().st_size < size + 200


def test_reader_keeps_snapshot_until_refresh(path):
    with bp.open(write_file(path, make_table(50))) as dataset:
        append(path, make_table(5, y="maybe"))
        delete(path, [0, 1])
        compact(path)
        assert (len(dataset), dataset.classes.tolist(), dataset.kneighbors(make_table(50)[:1], 50)[1].min()) == (
            50,
            ["no", "yes"],
            0,
        )
        dataset.refresh()
        assert (len(dataset), dataset.classes.tolist()) == (53, ["maybe", "no", "yes"])


def test_empty_update_leaves_file_unchanged(path):
    before = write_file(path, make_table(20)).read_bytes()
    assert append(path, make_table(0)).tolist() == []
    delete(path, [])
    assert path.read_bytes() == before


def test_file_with_all_rows_deleted_supports_open_and_append(path):
    delete(write_file(path, make_table(20)), range(20))
    for _ in range(2):
        assert read_state(path) == ([], [], b"")
        assert bp.open(path).kneighbors(make_table(2))[1].shape == (2, 0)
        compact(path)
    append(path, make_table(2, y="new"))
    assert bp.open(path).predict(make_table(1)).tolist() == ["new"]


@pytest.mark.parametrize(
    "keys",
    [
        np.arange(3000) * 7 - 900,
        np.arange(3000, dtype=np.uint64) + np.uint64(2**63),
        np.arange(3000) / 4,
        np.array([f"ké{n}" for n in range(3000)], object),
        pd.date_range("2020-01-01", periods=3000, freq="s", tz="UTC"),
    ],
    ids=["int", "uint64", "float", "text", "time"],
)
def test_existing_duplicate_and_unknown_ids_are_rejected(path, keys):
    frame = make_table(3000, key=keys)
    write_file(path, frame[:2900], id="key")
    assert list(append(path, frame[2900:2950])) == list(keys[2900:2950])
    for existing_index in (0, 1500, 2899, 2920):
        assert_rejected(path, "already has the id", append, frame.iloc[[2960, existing_index]])
    assert_rejected(path, "has the duplicate id", append, frame.iloc[[2960, 2961, 2960]])
    assert_rejected(path, "has no id", delete, keys[[5, 2960]])
    delete(path, keys[[5]])
    assert_rejected(path, "has no id", delete, keys[[5]])
    append(path, frame[5:6])
    assert read_state(path)[0][-1] == bp.open(path).ids[-1:].tolist()[0] == keys[5:6].tolist()[0]


def test_invalid_input_leaves_file_unchanged(path):
    write_file(path, make_table(20, y=np.arange(20) / 3))
    assert_rejected(path, "boolean mask", delete, np.arange(20) < 3)
    assert_rejected(path, "must contain int64", delete, [1.5])
    assert_rejected(path, "missing", delete, [1, None])
    assert_rejected(path, "flat list", delete, [[1, 2]])
    assert_rejected(path, "has no id -1", delete, [-1])
    assert_rejected(path, "no column 'y'", append, make_table(2).drop(columns="y"))
    assert_rejected(path, "missing label", append, make_table(2, y=[1, np.nan]))
    assert_rejected(path, "infinite", append, [make_table(2, y=1.0), make_table(2, y=np.inf)])


def test_immutable_layouts_are_rejected_with_conversion_hint(path, tmp_path):
    write_file(path, make_table(20))
    for layout in set(LAYOUTS) - {"mapped"}:
        bp.convert(path, converted_path := tmp_path / layout, layout=layout).close()
        for operation, *arguments in (append, make_table(1)), (delete, [0]), (compact,):
            assert_rejected(converted_path, "convert it to the mapped layout", operation, *arguments)


def test_append_accepts_label_array_or_renamed_target(path):
    write_file(path, make_table(5))
    append(path, make_table(2).drop(columns="y").to_numpy(), target=["p", "q"])
    append(path, make_table(1, y="r").rename(columns={"y": "z"}), target="z")
    append(path, make_table(1, y="s").iloc[0].to_dict())
    assert read_state(path)[1][5:] == list("pqrs")


@pytest.mark.parametrize(
    ("stored_dtype", "task", "new_labels", "promoted_dtype"),
    [
        ("int8", "classification", [5, 300], "int16"),
        ("int8", "classification", [5.0, 6.0], "int8"),
        ("uint8", "classification", [-1, 2], "int16"),
        ("uint32", "classification", [2**63, 2], "uint64"),
        ("int64", "regression", [2.5, 1], "float64"),
        ("float32", "regression", [0.1, 1], "float64"),
        ("float32", "regression", [0.5, 1], "float32"),
    ],
)
def test_column_is_promoted_to_narrowest_sufficient_type(path, stored_dtype, task, new_labels, promoted_dtype):
    old_labels = (np.arange(2000) % 3).astype(stored_dtype)
    write_file(path, make_table(2000, y=old_labels), task=task)
    append(path, make_table(2, y=np.array(new_labels, promoted_dtype if promoted_dtype == "uint64" else None)))
    for _ in range(2):
        assert read_state(path)[1] == [*old_labels.tolist(), *new_labels]
        assert bp.open(path).labels.dtype == promoted_dtype
        compact(path)


def test_ids_and_kept_columns_are_promoted_during_csv_append(path, tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "_MAX_SEGMENT_ROWS", 4)
    write_file(path, make_table(6, key=np.arange(6, dtype="int8"), n=np.int8(1)), id="key", keep="n")
    make_table(9, key=range(6, 15), n=2).to_csv(tmp_path / "a.csv", index=False)
    make_table(2, key=[70_000, 15], n=[0.5, None]).to_csv(tmp_path / "b.csv", index=False)
    assert_rejected(path, "already has the id 3", append, make_table(2, key=[70_000, 3], n=1))
    append(path, [tmp_path / "a.csv", tmp_path / "b.csv"])
    assert read_state(path)[0] == [*range(15), 70_000, 15]
    np.testing.assert_array_equal(bp.open(path).kept.n, [1] * 6 + [2] * 9 + [0.5, np.nan])


def test_type_promotion_rejects_lossy_conversion(path):
    write_file(path, make_table(4, y=[0, 1, 0, 1], n=2**53 + 1), keep="n")
    assert_rejected(path, r"beyond 2\*\*53", append, make_table(1, y=0, n=0.5))
    assert_rejected(path, "must contain int64", append, make_table(1, y=0.5, n=1))
    assert_rejected(path, "no wider type", append, make_table(1, y=np.uint64(2**63), n=1))


def test_append_adds_new_categories(path):
    size = pd.Categorical(["S", "L"], ["S", "M", "L"], ordered=True)
    write_file(path, make_table(2, y=pd.Categorical(["b", "a"]), size=size), keep="size")
    with pytest.warns(bp.Notice, match="sort last"):
        append(path, make_table(1, y="c", size="XL"))
    actual = bp.open(path).precedents(make_table(1), 1, where=np.array([True, False, False]))
    assert (list(actual.y.cat.categories), list(actual["size"].cat.categories)) == (list("abc"), ["S", "M", "L", "XL"])


def test_compact_erases_deleted_row(path):
    frame = make_table(300, key=[f"key-{n}-end" for n in range(300)], note="plain")
    frame.loc[7, ["a", "b", "c", "d", "y", "note"]] = [9, -9, 9, -9, "rare-class", "private-note"]
    frame = frame.astype({"y": "category", "note": "category"})
    write_file(path, frame, id="key", keep="note", class_weight={"rare-class": 3, "no": 2}, forest=fit_forest(20, 6))
    code = bp.open(path).codes(["key-7-end"])[0]

    def find_remnants():
        data = path.read_bytes() + repr(Snapshot(path).manifest).encode()
        file_bytes = np.frombuffer(data, np.uint8)  # A stored code's bytes are 64 apart.
        strided = np.lib.stride_tricks.sliding_window_view(file_bytes, 64 * (len(code) - 1) + 1)[:, ::64]
        return [(strided == code).all(1).any(), *(marker in data for marker in (b"key-7-", b"rare-class", b"private-"))]

    delete(path, "key-7-end")
    assert all(find_remnants())
    compact(path)
    assert not any(find_remnants())
    assert bp.open(path).info()["class_weight"] == [["no", 2]]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("id", [None, "key"])
@pytest.mark.parametrize("segment_rows", [1100, 1 << 21])
def test_compact_and_compress_write_same_bytes(path, tmp_path, monkeypatch, id, segment_rows):
    monkeypatch.setattr(metadata, "_MAX_SEGMENT_ROWS", segment_rows)
    frame = make_table(3000, key=np.arange(3000)[::-1], y=lambda frame: (frame.a + frame.c > 0).astype("int8"))
    write_file(path, frame[:1500], id=id)
    for start, stop in (1500, 1501), (1501, 1600), (1600, 2900), (2900, 3000):
        append(path, frame[start:stop])
    if id:
        delete(path, frame.key[1200:1210])
        frame = frame.drop(range(1200, 1210))
    compact(path)
    with open_dataset_file(path) as file:  # Column summaries describe the table that a file was created from.
        columns = file.open_row_source().metadata.columns
    monkeypatch.setattr("bpformat.training.pipeline.summarize_columns", lambda *_: columns)
    compressed_path = write_file(tmp_path / "fresh", frame, id=id)
    assert path.read_bytes()[GROWABLE.body_start :] == compressed_path.read_bytes()[GROWABLE.body_start :]


@pytest.mark.parametrize("metric", ["hamming", "leaf", "ercp"])
def test_updated_file_matches_compacted_copy(path, tmp_path, metric):
    write_file(path, make_table(9000))
    append(path, make_table(700, 1))
    append(path, make_table(20, 2, y="new"))
    delete(path, [3, 9001, 9719])
    compact(shutil.copy(path, tmp_path / "copy"))
    assert len(Snapshot(path).manifest["segments"]) == 3
    updated, copy, frame = bp.open(path), bp.open(tmp_path / "copy"), make_table(20, 2)
    for where in None, copy.ids > 8990:
        actual, expected = (
            dataset.precedents(frame, ties="all", metric=metric, where=where) for dataset in (updated, copy)
        )
        pd.testing.assert_frame_equal(actual, expected)
    np.testing.assert_allclose(updated.predict_proba(frame, metric=metric), copy.predict_proba(frame, metric=metric))
    assert updated.kneighbors(frame, metric=metric, recall=0.9)[1].shape == (20, 10)


def test_source_bytes_is_none_after_appending_iterator(path):
    append(write_file(path, make_table(10)), iter([make_table(2), make_table(2)]))
    assert bp.open(path).info()["source_bytes"] is None


def test_rewrite_preserves_permissions_and_symlinks(path, tmp_path):
    write_file(path, make_table(10)).chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    compact(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_concurrent_writers_are_serialized(path):
    write_file(path, make_table(10))
    with ThreadPoolExecutor(3) as pool:
        appended_ids = list(pool.map(lambda n: append(path, make_table(3, y=f"w{n}"), threads=1), range(24)))
    ids, labels, _ = read_state(path)
    assert ids == list(range(82))
    assert all([labels[id] for id in new_ids] == [f"w{n}"] * 3 for n, new_ids in enumerate(appended_ids))


def test_small_updates_to_large_file_do_little_io(path, monkeypatch):
    write_file(path, make_table(60_000, key=np.random.default_rng(0).permutation(60_000)), id="key")
    delete(path, range(5000))
    append(path, make_table(5, key=range(-5, 0)))  # Later appends find their classes in this small segment.
    size, sections_read, original_read = path.stat().st_size, [], Snapshot.read

    def record_read(snapshot, section):
        sections_read.append(section)
        return original_read(snapshot, section)

    monkeypatch.setattr(Snapshot, "read", record_read)
    append(path, make_table(5, key=range(60_000, 60_005)))
    assert max(section.length for section in sections_read) < 5000
    delete(path, [5000])
    assert 0 < path.stat().st_size - size < 3000


def test_repeated_appends_bound_segment_count_and_amplification(path, tmp_path):
    write_file(path, make_table(1))
    records, bytes_written, before = make_table(3000).to_dict("records"), 0, path.stat()
    for step in range(375):
        append(path, records[8 * step : 8 * step + 8], threads=1)
        after = path.stat()
        bytes_written += after.st_size - (before.st_size if after.st_ino == before.st_ino else 0)
        before = after
        if step % 17 == 0:
            compact(copy := shutil.copy(path, tmp_path / "copy"))
            assert after.st_size <= 1.5 * copy.stat().st_size
            assert len(Snapshot(path).manifest["segments"]) <= 3
    assert len(read_state(path)[0]) == 3001
    assert bytes_written < 375 * 6000  # Rewriting the file each time would write over four times as much.
