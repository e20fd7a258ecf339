"""File system operations. Every modification goes through `disk`, so that tests can simulate crashes."""

import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader, FileIO
from pathlib import Path

from bpformat._utils.storage import Location, RemotePath, RemoteStream, resolve_url, to_location
from bpformat.errors import CorruptFileError, InputError
from bpformat.typing import StrPath

if sys.platform == "darwin":
    import fcntl

type RawFile = FileIO | RemoteStream


class Disk:
    """The real disk. File contents are durable after `sync`, and directory entries after `sync_directory`."""

    def write(self, file: FileIO, offset: int, data: bytes | memoryview) -> None:
        file.seek(offset)
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[file.write(remaining) :]

    def resize(self, file: FileIO, size: int) -> None:
        file.truncate(size)

    def sync(self, file: FileIO) -> None:
        if sys.platform == "darwin":  # On macOS, fsync does not flush the drive's cache.
            try:
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                    raise
        os.fsync(file)

    def create(self, path: Path, mode: int) -> None:
        path.touch(mode, exist_ok=False)

    def link(self, source: Path, path: Path) -> None:
        os.link(source, path)

    def replace(self, source: Path, path: Path) -> None:
        source.replace(path)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def sync_directory(self, directory: Path) -> None:
        try:
            with open_directory(directory) as descriptor:
                os.fsync(descriptor)
        except OSError as error:
            # Unsupported on Windows, on directories without read permission, and on some network file systems.
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
                raise


disk = Disk()


@contextmanager
def open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_for_reading(path: StrPath) -> RawFile:
    """Open a file or an object. The `name` of the result is its path."""
    path = resolve_url(path)
    return path.open_raw() if isinstance(path, RemotePath) else open_existing(path, "r")


def get_reader_source(path: Location) -> Path | BufferedReader:
    """Return the argument for a library that takes a path or a file. An object's file needs no closing."""
    return path.open("rb") if isinstance(path, RemotePath) else path


def open_existing(path: StrPath, mode: str) -> FileIO:
    """Open an existing local file. Reject a pipe or a device, because opening one can block."""
    file_mode = Path(path).stat().st_mode
    if not stat.S_ISREG(file_mode) and not stat.S_ISDIR(file_mode):
        raise CorruptFileError("copy it to a regular file first", path=path, summary="is a pipe or a device")
    return FileIO(os.fspath(path), mode)


def make_os_error(error_code: int, path: StrPath) -> OSError:
    """Build the `OSError` subclass that corresponds to `error_code`, with `path` as its filename."""
    return OSError(error_code, os.strerror(error_code), os.fspath(path))


def require_not_an_input(output_path: StrPath | None, input_paths: Iterable[StrPath]) -> None:
    """Raise `InputError` if writing `output_path` would replace one of the files being read."""
    if output_path is None:
        return
    if isinstance(output := to_location(output_path), RemotePath):
        is_input = output in map(to_location, input_paths)
    else:
        inputs = (path for path in map(to_location, input_paths) if isinstance(path, Path))
        is_input = output.is_file() and any(path.is_file() and path.samefile(output) for path in inputs)
    if is_input:
        raise InputError(f"{output_path} is an input and must not be replaced; choose another path.", path=output_path)
