"""Atomic file creation: write a temporary file in the destination's directory, then rename it.

For an object, the temporary file is in the system's temporary directory, and one upload replaces the rename.
"""

import errno
import os
import re
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from bpformat._utils import filesystem
from bpformat._utils.filesystem import make_os_error
from bpformat._utils.locking import hold_lock_file, lock_exclusive, lock_if_possible, lock_writer
from bpformat._utils.storage import RemotePath, resolve_url, to_location
from bpformat._utils.storage.store import ANY_VERSION
from bpformat._utils.termination import remove_on_termination
from bpformat.errors import Error, InputError
from bpformat.typing import StrPath

_TEMPORARY_NAME = re.compile(r"(\..*\.[0-9a-f]{16}\.bpformat)\.(?:tmp|lock)", re.DOTALL)


@contextmanager
def atomic_write(path: StrPath, *, overwrite: bool) -> Iterator[BinaryIO]:
    """Yield an empty binary file, and durably rename it to `path` unless the block raises.

    The caller may write through the file object or to the path in its `name` attribute.
    """
    with stage_file(path, overwrite=overwrite) as temporary_file, temporary_file.path.open("r+b") as file:
        yield file


@contextmanager
def stage_file(path: StrPath, *, overwrite: bool, hold_lock: bool = False) -> Iterator["TemporaryFile"]:
    """Yield an empty temporary file, and durably rename it to `path` unless the block raises.

    With `hold_lock`, the writer lock of `path` is held throughout the block rather than only for the rename.
    """
    hold_lock = hold_lock and isinstance(to_location(path), Path)
    with (
        open_temporary_file(path, overwrite=overwrite) as temporary_file,
        lock_if_possible(lock_writer(path)) if hold_lock else nullcontext(False) as is_locked,
    ):
        yield temporary_file
        if temporary_file is not path:
            temporary_file.commit(is_locked=is_locked)


@contextmanager
def reject_if_unreadable(path: StrPath) -> Iterator[None]:
    """Report an error from reading a staged file as a failure to write its destination."""
    try:
        yield
    except Error as error:
        path = path.requested_path if isinstance(path, TemporaryFile) else path
        raise InputError(
            f"{path} was not written, because the new file would be unreadable: {error.reason}.", path=path
        ) from error


@contextmanager
def open_temporary_file(path: StrPath, *, overwrite: bool) -> Iterator["TemporaryFile"]:
    """Yield an empty temporary file for the destination `path`, and remove it on exit unless it was committed.

    If `path` is a `TemporaryFile`, it is yielded itself, so that its owner can check the result before committing it.
    """
    if isinstance(path, TemporaryFile):
        yield path
        return
    path, process_id = resolve_url(path), os.getpid()
    temporary_file = _PendingUpload(path, overwrite) if isinstance(path, RemotePath) else TemporaryFile(path, overwrite)
    remove_abandoned_files(temporary_file.path.parent)
    lock_path = temporary_file.path.with_suffix(".lock")
    with remove_on_termination(temporary_file.path, lock_path), ExitStack() as stack:
        try:
            with _attribute_errors_to(path):
                # The lock marks the file as in use. It is on a separate file, because SMB and Windows enforce locks.
                stack.enter_context(lock_if_possible(hold_lock_file(lock_path)))
                temporary_file.create()
            yield temporary_file
        finally:
            if os.getpid() == process_id:  # A forked child may unwind its parent's stack.
                with suppress(OSError):
                    filesystem.disk.remove(temporary_file.path)


def remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files whose writer was killed, and whose lock is therefore free."""
    with suppress(OSError):
        matches = filter(None, map(_TEMPORARY_NAME.fullmatch, os.listdir(directory)))  # noqa: PTH208, for speed
        for stem in {match[1] for match in matches}:
            with suppress(OSError), hold_lock_file(directory / f"{stem}.lock", blocking=False):
                filesystem.disk.remove(directory / f"{stem}.tmp")


class TemporaryFile(os.PathLike[str]):
    """A temporary file that `commit` atomically renames to its destination."""

    def __init__(self, path: StrPath, overwrite: bool) -> None:
        self.requested_path = path
        self._overwrite = overwrite
        self._replaced_status = _stat_destination(path, overwrite)
        self._destination = Path(os.path.realpath(path))
        self.path = self._destination.with_name(_make_temporary_name(self._destination.name))

    def __fspath__(self) -> str:
        return str(self.path)

    def create(self) -> None:
        # The replaced file may be private, so allow only the owner until `commit` copies its permissions.
        filesystem.disk.create(self.path, 0o600 if self._replaced_status else 0o666)

    def commit(self, *, is_locked: bool = False) -> None:
        """Rename the file, under the destination's writer lock. With `is_locked`, the caller already holds it."""
        with _attribute_errors_to(self.requested_path):
            with FileIO(self.path, "r+") as file:
                if self._replaced_status:
                    _copy_permissions(self._replaced_status, self.path)
                filesystem.disk.sync(file)
            if self._overwrite:
                with nullcontext() if is_locked else lock_if_possible(lock_writer(self._destination)):
                    filesystem.disk.replace(self.path, self._destination)
            else:
                _rename_exclusive(self.path, self._destination)
            try:
                filesystem.disk.sync_directory(self._destination.parent)
            except OSError:
                if not self._overwrite:
                    filesystem.disk.remove(self._destination)
                raise


class _PendingUpload(TemporaryFile):
    """A temporary file that `commit` uploads."""

    def __init__(self, path: RemotePath, overwrite: bool) -> None:
        if path.is_read_only:
            raise make_os_error(errno.EROFS, path)
        if path.has_trailing_slash:
            raise make_os_error(errno.EISDIR, path)
        with suppress(PermissionError):  # A writer may lack the permission to read. The upload has its own condition.
            if (current := path.absolute()).is_dir() or (not overwrite and current.is_file()):
                raise make_os_error(errno.EISDIR if overwrite else errno.EEXIST, path)
        self.requested_path = self._object = path
        self._overwrite = overwrite
        self.path = Path(tempfile.gettempdir(), _make_temporary_name("upload"))

    def create(self) -> None:
        filesystem.disk.create(self.path, 0o600)

    def commit(self, *, is_locked: bool = False) -> None:
        self._object.upload(self.path, ANY_VERSION if self._overwrite else None)


def _make_temporary_name(name: str) -> str:
    # Truncate the name, so that the suffix cannot exceed the file name limit.
    return f".{name[:40]}.{secrets.token_hex(8)}.bpformat.tmp"


@contextmanager
def _attribute_errors_to(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise make_os_error(error.errno or errno.EIO, path) from None


def _stat_destination(path: StrPath, overwrite: bool) -> os.stat_result | None:
    """Return the status of the file at `path`, or None if there is none. Raise if it must not be replaced."""
    if Path(path).is_dir():
        raise make_os_error(errno.EISDIR if overwrite else errno.EEXIST, path)
    if not overwrite and os.path.lexists(path):
        raise make_os_error(errno.EEXIST, path)
    try:
        status = Path(path).stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a pipe or a device and cannot be replaced; pass a regular file path.", path=path)
    return status


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    # Only root can change the owner, and some file systems support neither owners nor modes.
    if sys.platform != "win32":
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):
                os.chown(path, owner, group)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(status.st_mode))


def _rename_exclusive(source: Path, path: Path) -> None:
    if sys.platform == "win32":
        source.rename(path)  # On Windows, rename fails if the destination exists.
        return
    try:
        filesystem.disk.link(source, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        # Hard links are unsupported. Reserving the name with O_EXCL would leave an empty file after a crash.
        with (
            filesystem.open_directory(path.parent) as directory_descriptor,
            lock_exclusive(directory_descriptor),
        ):
            if os.path.lexists(path):
                raise make_os_error(errno.EEXIST, path) from None
            filesystem.disk.replace(source, path)
    else:
        with suppress(OSError):
            filesystem.disk.remove(source)


def require_writable(path: StrPath, *, overwrite: bool) -> None:
    """Raise the error of an unwritable destination now, rather than after a long computation."""
    with open_temporary_file(path, overwrite=overwrite):
        pass
