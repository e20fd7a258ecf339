import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat import container
from bpformat.cli import main
from bpformat.shards import write_run
from tests.shards.samples import (
    TASK_OPTIONS,
    assert_equal,
    assert_equal_results,
    make_options,
    make_table,
    split_table,
    write_file_and_shards,
)


@pytest.mark.parametrize("task_name", TASK_OPTIONS)
def test_shard_results_match_single_file(tmp_path, task_name):
    single_file, directory = write_file_and_shards(tmp_path, **TASK_OPTIONS[task_name])
    (directory / "notes.txt").write_text("not a shard")
    assert_equal_results(bp.open(directory), single_file)
    bp.verify(directory)


def test_list_of_shards_keeps_given_order(tmp_path):
    single_file, directory = write_file_and_shards(tmp_path)
    shards = bp.open([directory / "day9.bitpaths", str(directory / "day8.bitpaths")])
    assert shards.labels.tolist() == [*single_file.labels[3:100], *single_file.labels[:3]]
    assert shards.ids.tolist() == list(range(100))


def test_filter_selects_single_row_in_later_shard(tmp_path):
    single_file, directory = write_file_and_shards(tmp_path)
    assert bp.open(directory).kneighbors(make_table(2), where=single_file.ids == 3)[1].tolist() == [[3], [3]]


def test_convert_merges_shards(tmp_path):
    single_file, directory = write_file_and_shards(tmp_path)
    assert_equal_results(bp.convert(directory, tmp_path / "joined.bitpaths"), single_file)
    with pytest.raises(bp.InputError, match="one of the shards"):
        bp.convert(directory, directory / "joined.bitpaths")


def test_categories_are_merged_across_shards(tmp_path):
    partitions = [partition.astype({"label": "category"}) for partition in split_table(make_table(), [100])]
    first = bp.compress(partitions[0], tmp_path / "1.bitpaths", **make_options())
    bp.compress(partitions[1], tmp_path / "2.bitpaths", **make_options(forest=first.forest))
    assert bp.open(tmp_path).precedents(make_table(2))["label"].cat.categories.tolist() == ["no", "yes", "rare"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"forest": None, "seed": 1}, "different schema or forest"),
        ({"forest": None, "trees": 5}, "has trees 5"),
        ({"target": "flag"}, "has targets"),
        ({"keep": ["amount"]}, "has kept"),
        ({"id": None}, "has id None"),
        ({}, r"The id 'k\d+' is in .*1.bitpaths and in .*2.bitpaths"),
    ],
)
def test_incompatible_shards_are_rejected(tmp_path, overrides, message):
    first = bp.compress(make_table()[:100], tmp_path / "1.bitpaths", **make_options(id="key"))
    bp.compress(
        make_table()[99:], tmp_path / "2.bitpaths", **make_options(**{"id": "key", "forest": first.forest} | overrides)
    )
    with pytest.raises(bp.InputError, match=message):
        bp.open(tmp_path)


def test_duplicate_id_is_detected_in_range_that_spans_other_shards(tmp_path):
    forest = bp.compress(make_table(), tmp_path / ".forest", **make_options()).forest
    for index, keys in enumerate([[0, 50, 100], [1, 2, 3], [49, 50, 51]]):
        partition = make_table()[:3].assign(key=keys)
        bp.compress(partition, tmp_path / f"{index}.bitpaths", **make_options(id="key", forest=forest))
    with pytest.raises(bp.InputError, match="The id 50 "):
        bp.open(tmp_path)


def test_empty_or_duplicate_shard_list_is_rejected(tmp_path):
    for source, message in [(tmp_path, "contains no shards"), ([], "empty"), ([tmp_path / "a"] * 2, "twice")]:
        with pytest.raises(bp.InputError, match=message):
            bp.open(source)


def test_corrupt_shard_raises_instead_of_being_skipped(tmp_path):
    _, directory = write_file_and_shards(tmp_path)
    (directory / "day10.bitpaths").write_bytes(bytes(100))
    with pytest.raises(bp.CorruptFileError):
        bp.open(directory)


def test_reader_keeps_shards_until_refresh(tmp_path):
    single_file, directory = write_file_and_shards(tmp_path)
    shards = bp.open(directory)
    pickled = pickle.dumps(shards)
    assert_equal(pickle.loads(pickled).labels, single_file.labels)
    bp.compress(make_table(30), directory / "day12.bitpaths", **make_options(forest=single_file.forest))
    assert len(shards) == 240
    shards.refresh()
    assert shards.ids.tolist() == list(range(270))
    with pytest.raises(bp.InputError, match="changed since"):
        pickle.loads(pickled)


def test_info_on_shards_imports_neither_numba_nor_pandas(tmp_path):
    _, directory = write_file_and_shards(tmp_path)
    script = "import sys, bpformat.cli as c; c.main(sys.argv[1:]); assert not {'numba', 'pandas'} & set(sys.modules)"
    stdout = subprocess.run([sys.executable, "-c", script, "info", directory], check=True, capture_output=True).stdout
    assert b"240, from 4 features" in stdout


def test_compress_merges_multiple_tables_into_one_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "days").mkdir()
    for index, partition in enumerate(split_table(make_table()), 8):
        partition[["a", "b", "label"]].to_csv(f"days/{index}.csv", index=False)
    assert main(["compress", "days", "-t", "label", "--trees", "2"]) == 0
    assert bp.open("days.bitpaths").labels.tolist() == make_table()["label"].tolist()
    assert len(bp.compress("days", "again.bitpaths", target="label", trees=2)) == 240
    assert main(["compress", "days/8.csv", "days/9.csv", "-t", "label", "-o", "days/9.csv", "--overwrite"]) == 1
    assert len(pd.read_csv("days/9.csv")) == 97


def copy_shards(run, source):
    paths = [run.get_shard_path(index, "mapped") for index in range(4)]
    for index, path in enumerate(paths, 8):
        shutil.copy(source / f"day{index}.bitpaths", path)
    return paths


@pytest.fixture
def committed_directory(tmp_path):
    _, source = write_file_and_shards(tmp_path)
    with write_run.begin_write_run(tmp_path / "committed", False) as run:
        run.commit(copy_shards(run, source), "")
    return run.directory


def test_uncommitted_directory_is_rejected_and_can_be_rewritten(tmp_path):
    _, source = write_file_and_shards(tmp_path)
    copy_shards(write_run.WriteRun(tmp_path / "out", False), source)
    with pytest.raises(bp.CorruptFileError, match="partly written"):
        bp.open(tmp_path / "out")
    with write_run.begin_write_run(tmp_path / "out", False) as run:
        run.commit(copy_shards(run, source), "")
    assert (len(bp.open(run.directory)), len(list(run.directory.iterdir()))) == (240, 5)


@pytest.mark.parametrize(
    ("missing_pattern", "message"), [("part-00002*", "lacks 1 of its 4"), ("shards.list", "partly copied")]
)
def test_partial_copy_is_rejected(committed_directory, missing_pattern, message):
    next(committed_directory.glob(missing_pattern)).unlink()
    with pytest.raises(bp.CorruptFileError, match=message):
        bp.open(committed_directory)


def test_corrupt_manifest_is_rejected(committed_directory):
    data = bytearray((committed_directory / "shards.list").read_bytes())
    data[-5] ^= 1
    (committed_directory / "shards.list").write_bytes(data)
    with pytest.raises(bp.CorruptFileError):
        bp.open(committed_directory)


def test_manifest_with_unknown_layout_requires_upgrade(committed_directory):
    with container.create_container(committed_directory / "shards.list", overwrite=True, growable=True) as writer:
        writer.commit({"layout": "nested shards"})
    with pytest.raises(bp.UnsupportedVersionError, match="upgrade"):
        bp.open(committed_directory)


def test_opening_manifest_suggests_its_directory(committed_directory):
    with pytest.raises(bp.InputError, match="open the directory"):
        bp.open(committed_directory / "shards.list")


def test_readers_see_old_shards_until_commit(committed_directory, tmp_path):
    before = bp.open(committed_directory)
    with write_run.begin_write_run(committed_directory, True) as run:
        paths = copy_shards(run, tmp_path / "shards")
        assert len(bp.open(committed_directory)) == 240
        run.commit(paths[:2], "")
    assert (len(bp.open(committed_directory)), len(before.codes())) == (100, 240)


def test_only_later_of_two_writers_commits(committed_directory, tmp_path):
    earlier, later = write_run.WriteRun(committed_directory, True), write_run.WriteRun(committed_directory, True)
    paths = copy_shards(later, tmp_path / "shards")
    with pytest.raises(bp.InputError, match="Another compress"):
        earlier.commit(copy_shards(earlier, tmp_path / "shards"), "")
    earlier.remove_obsolete_files()
    later.commit(paths[:1], "")
    assert len(bp.open(committed_directory)) == 3


def test_added_files_follow_manifest_shards_and_are_never_overwritten(committed_directory, tmp_path):
    shutil.copy(tmp_path / "shards/day8.bitpaths", committed_directory / "added.bitpaths")
    shards = bp.open(committed_directory)
    np.testing.assert_array_equal(shards.codes([240, 241, 242]), shards.codes([0, 1, 2]))
    with pytest.raises(bp.InputError, match=r"added\.bitpaths"):
        write_run.validate_output_directory(committed_directory, overwrite=True)


def test_shards_support_append_and_delete(committed_directory, tmp_path):
    paths = sorted(committed_directory.glob("part-*"))
    bp.append(paths[-1], make_table(20, seed=3))
    bp.delete(paths[3], [0, 5])
    bp.delete(paths[0], [0, 1, 2])
    bp.append(tmp_path / "single.bitpaths", make_table(20, seed=3))
    bp.delete(tmp_path / "single.bitpaths", [0, 1, 2, 170, 175])
    assert_equal_results(bp.open(committed_directory), bp.open(tmp_path / "single.bitpaths"))
