import io
import os
from pathlib import Path

import h5py
import pytest

from bpformat._utils.atomic_write import atomic_write
from bpformat.errors import InputError
from tests.container.simulated_disk import SimulatedDisk


def write_atomically(path, data=b"new", overwrite=False):
    with atomic_write(path, overwrite=overwrite) as file:
        file.write(data)


@pytest.mark.parametrize("by_name", [True, False])
def test_h5py_can_write_to_temporary_file(tmp_path, by_name):
    with atomic_write(tmp_path / "f", overwrite=False) as file, h5py.File(file.name if by_name else file, "w") as hdf5:
        hdf5["x"] = [1, 2]
        assert list(tmp_path.glob("*.tmp")) == [Path(file.name)]
    with h5py.File(tmp_path / "f") as hdf5:
        assert hdf5["x"][:].tolist() == [1, 2]


def test_caller_may_close_file(tmp_path):
    with atomic_write(str(tmp_path / "f"), overwrite=False) as file, io.TextIOWrapper(file, "utf-8") as text:
        text.write("text")
    assert (tmp_path / "f").read_bytes() == b"text"


def test_existing_destination_is_rejected_before_block_runs(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    (tmp_path / "dangling").symlink_to("nowhere")
    for name in "f", "dangling":
        with pytest.raises(FileExistsError, match=name), atomic_write(tmp_path / name, overwrite=False):
            pytest.fail("The block must not run.")


@pytest.mark.parametrize("hard_links", [True, False])
def test_concurrently_created_destination_is_not_replaced(tmp_path, hard_links):
    path = tmp_path / "f"
    with (
        SimulatedDisk(tmp_path, hard_links=hard_links),
        pytest.raises(FileExistsError) as error,
        atomic_write(path, overwrite=False),
    ):
        write_atomically(path, b"first")
    assert error.value.filename == str(path)
    assert path.read_bytes() == b"first"
    assert list(tmp_path.iterdir()) == [path]


def test_missing_directory_error_names_destination(tmp_path):
    with pytest.raises(FileNotFoundError) as error:
        write_atomically(tmp_path / "absent" / "f")
    assert error.value.filename == str(tmp_path / "absent" / "f")


def test_error_preserves_old_file_and_removes_temporary_file(tmp_path):
    write_atomically(tmp_path / "f", b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "f", overwrite=True) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_overwrite_follows_symlinks_and_never_widens_permissions(tmp_path):
    path, link = tmp_path / "f", tmp_path / "link"
    write_atomically(path, b"old")
    path.chmod(0o440)
    link.symlink_to("f")
    with atomic_write(link, overwrite=True) as file:
        assert Path(file.name).stat().st_mode & 0o077 == 0
        file.write(b"new")
    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o440)


@pytest.mark.parametrize("overwrite", [True, False])
def test_new_file_permissions_follow_umask(tmp_path, overwrite):
    original_umask = os.umask(0o027)
    try:
        write_atomically(tmp_path / "f", overwrite=overwrite)
    finally:
        os.umask(original_umask)
    assert (tmp_path / "f").stat().st_mode & 0o777 == 0o640


def test_directories_and_pipes_are_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe"):
        write_atomically(tmp_path / "pipe", overwrite=True)
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path, overwrite=True)


def test_maximum_length_name_works_as_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_atomically("x" * 255)
    assert (tmp_path / ("x" * 255)).read_bytes() == b"new"
