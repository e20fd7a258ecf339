"""Updates to a directory of shards, and to single shards of it."""

import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bpformat as bp
from bpformat import container
from bpformat.cli import main
from tests.api.update_samples import make_table, write_file
from tests.shards import samples

TABLE = make_table(400, serial=np.arange(400))


def write_directory(tmp_path, table=TABLE, last_layout="mapped", **options):
    (directory := tmp_path / "days").mkdir()
    write_file(directory / "day1.bitpaths", table[:100], keep="serial", **options)
    write_file(directory / "day2.bitpaths", table[100:], keep="serial", layout=last_layout, **options)
    return directory


def read_serials(path):
    bp.verify(path)
    with bp.open(path) as dataset:
        assert len(set(dataset.ids.tolist())) == len(dataset)
        return dict(zip(dataset.ids.tolist(), dataset.kept["serial"].tolist(), strict=True))


def make_serials(excluded=()):
    return {serial: serial for serial in range(400) if serial not in excluded}


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5"])
def test_updates_take_directory_and_its_ids(tmp_path, layout):
    directory = write_directory(tmp_path, last_layout=layout)
    bp.delete(directory, [150, 3, 399])
    assert bp.append(directory, make_table(2, serial=[-1, -2])).tolist() == [400, 401]
    expected = make_serials([150, 3, 399]) | {400: -1, 401: -2}
    assert read_serials(directory) == expected
    with pytest.raises(bp.InputError, match="has no id 150"):
        bp.delete(directory, [0, 150])
    bp.compact(directory)
    assert read_serials(directory) == expected
    assert "deleted" not in bp.open(directory).info()["parts"]


def test_commands_take_directory(tmp_path, capsys):
    directory = write_directory(tmp_path)
    make_table(1, serial=7).to_csv(tmp_path / "new.csv", index=False)
    for command, *arguments in ["delete", "150"], ["append", str(tmp_path / "new.csv")], ["compact"]:
        assert main([command, str(directory), *arguments]) == 0
    assert "ids 400 to 400" in capsys.readouterr().err
    assert read_serials(directory) == make_serials([150]) | {400: 7}


def test_append_to_first_shard_renumbers_no_row(tmp_path):
    directory = write_directory(tmp_path)
    bp.compact(directory)
    assert bp.append(directory / "day1.bitpaths", make_table(2, serial=[-1, -2])).tolist() == [400, 401]
    assert bp.append(directory, make_table(1, serial=-3)).tolist() == [402]
    expected = make_serials() | {400: -1, 401: -2, 402: -3}
    assert read_serials(directory) == expected
    np.testing.assert_array_equal(bp.open(directory).codes([150]), bp.open(directory).encode(TABLE[150:151]))
    bp.convert(directory, tmp_path / "all.bitpaths").close()
    assert list(read_serials(tmp_path / "all.bitpaths").items()) == list(expected.items())


def test_adding_or_removing_file_renumbers_no_row(tmp_path):
    directory = write_directory(tmp_path)
    bp.compact(directory)
    shutil.copy(write_file(tmp_path / "day0.bitpaths", make_table(1, serial=-1), keep="serial"), directory)
    (directory / "day2.bitpaths").unlink()
    assert read_serials(directory) == make_serials(range(100, 400)) | {400: -1}


@pytest.mark.parametrize("name", ["", "day1.bitpaths", "day2.bitpaths"])
def test_types_are_promoted_across_shards(tmp_path, name):
    directory = write_directory(tmp_path)
    bp.compact(directory)
    bp.append(directory / name, make_table(1, serial=2.5))
    assert read_serials(directory) == make_serials() | {400: 2.5}


def test_promotion_that_would_round_another_shard_is_rejected(tmp_path):
    directory = write_directory(tmp_path, TABLE.assign(serial=[2**60 + 1, *range(399)]))
    with pytest.raises(bp.InputError, match="beyond 2"):
        bp.append(directory, make_table(1, serial=2.5))
    assert read_serials(directory)[0] == 2**60 + 1


def test_id_of_another_shard_is_rejected(tmp_path):
    directory = write_directory(tmp_path, TABLE.assign(key=np.arange(400, dtype="int16")), "archive", id="key")
    for path, key in (directory, 5), (directory / "day1.bitpaths", 150):
        with pytest.raises(bp.InputError, match=f"already has the id {key}"):
            bp.append(path, make_table(1, serial=0, key=key))
    with pytest.raises(bp.InputError, match=r"day3\.bitpaths was not written.*The id 5 "):
        write_file(directory / "day3.bitpaths", make_table(1, serial=0, key=5), keep="serial", id="key")
    bp.append(directory / "day1.bitpaths", make_table(1, serial=-1, key=2**40))
    assert read_serials(directory) == make_serials() | {2**40: -1}


@pytest.mark.parametrize("name", ["day1.h5", "copy.h5"])
def test_converted_copy_never_counts_twice(tmp_path, name):
    directory = write_directory(tmp_path)
    bp.convert(directory / "day1.bitpaths", directory / name).close()
    with pytest.raises(bp.InputError, match="count twice"):
        bp.open(directory)
    (directory / name).unlink()
    bp.compact(directory)
    with pytest.raises(bp.InputError, match="count twice"):
        bp.convert(directory / "day1.bitpaths", directory / name)
    bp.convert(directory / "day1.bitpaths", directory / "day1.bitpaths", overwrite=True).close()
    assert read_serials(directory) == make_serials()


def test_interrupted_delete_is_atomic_and_is_finished_by_next_update(tmp_path, monkeypatch):
    single_file, directory = samples.write_file_and_shards(tmp_path)
    ids = [1, 50, 120, 200]

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("bpformat.shards.update.open_shard_file", interrupt)  # After the first shard, which is mapped.
        bp.delete(directory, ids)
    bp.verify(directory)
    bp.delete(tmp_path / "single.bitpaths", ids)
    single_file.refresh()
    samples.assert_equal_results(bp.open(directory), single_file)
    assert bp.convert(directory, tmp_path / "all.bitpaths").ids.tolist() == single_file.ids.tolist()
    bp.delete(directory, [])
    assert [len(bp.open(directory / f"day{index}.bitpaths")) for index in range(8, 12)] == [2, 96, 69, 69]


def test_concurrent_writers_get_distinct_ids(tmp_path):
    directory = write_directory(tmp_path)
    bp.compact(directory)
    paths = [directory, directory / "day1.bitpaths", directory / "day2.bitpaths"] * 4
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda path: bp.append(path, make_table(1, serial=-1), threads=1), paths))
    assert read_serials(directory) == make_serials() | dict.fromkeys(range(400, 412), -1)


def test_label_takes_form_of_earlier_shard(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    directory = write_directory(tmp_path, TABLE.assign(y=["café"] * 100 + [decomposed, "tea"] * 150))
    bp.append(directory, make_table(1, serial=0, y=decomposed))
    assert bp.open(directory).classes.tolist() == ["café", "tea"]
    assert bp.convert(directory, tmp_path / "all.bitpaths").classes.tolist() == ["café", "tea"]


@pytest.mark.parametrize(
    "entries",
    [
        {"staged": {"day1.bitpaths": "../a"}},
        {"staged": []},
        {"id_offsets": [0]},
        {"id_offsets": [0, -1]},
        {"next_id": None},
        {"shards": ["../a", "b"]},
        {"erased": [[9, 9]]},
    ],
    ids=str,
)
def test_malformed_manifest_is_rejected(tmp_path, entries):
    directory = write_directory(tmp_path)
    bp.compact(directory)
    with container.begin_transaction(directory / "shards.list") as transaction:
        transaction.commit(transaction.snapshot.manifest | entries)
    with pytest.raises(bp.CorruptFileError):
        bp.verify(directory)
