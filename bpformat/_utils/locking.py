"""Exclusive locks between threads and processes. They end with their process, even if it has forked."""

import errno
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from bpformat.errors import InputError
from bpformat.typing import StrPath

_UNSUPPORTED_ERRORS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

_locked_descriptors: set[int] = set()
_thread_locks: set[tuple[int, Path]] = set()  # The thread id and the path of each writer lock that is held.

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, blocking: bool) -> None:
        while True:
            try:
                return msvcrt.locking(descriptor, msvcrt.LK_LOCK if blocking else msvcrt.LK_NBLCK, 1)
            except OSError as error:
                if error.errno != errno.EDEADLOCK:  # EDEADLOCK signals the 10-second timeout.
                    raise

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    def _lock_destination(path: Path) -> AbstractContextManager[None]:
        # Windows cannot replace an open file, so the lock is on a separate one.
        return hold_lock_file(path.with_name(f".{path.name[:200]}.lock"))

else:
    import fcntl

    def _lock(descriptor: int, blocking: bool) -> None:
        # The lock belongs to the open file description, so it also excludes other threads.
        fcntl.flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def _lock_destination(path: Path) -> AbstractContextManager[None]:
        # NFS locks only files that are open for writing, but a read-only file can be replaced too.
        return _lock_path(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)

    def _detach_inherited_locks() -> None:
        """Close a forked child's references to the locks. The descriptor numbers stay valid for their owners."""
        for descriptor in _locked_descriptors:
            null_descriptor = os.open(os.devnull, os.O_RDONLY)
            os.dup2(null_descriptor, descriptor, inheritable=False)
            os.close(null_descriptor)
        _locked_descriptors.clear()
        _thread_locks.clear()

    os.register_at_fork(after_in_child=_detach_inherited_locks)


@contextmanager
def lock_exclusive(descriptor: int, *, blocking: bool = True) -> Iterator[None]:
    """Lock an open file. It must not be memory-mapped, because a forked child's map would retain the lock."""
    _locked_descriptors.add(descriptor)
    try:
        _lock(descriptor, blocking)
        try:
            yield
        finally:
            if descriptor in _locked_descriptors:
                _unlock(descriptor)
    finally:
        _locked_descriptors.discard(descriptor)


@contextmanager
def lock_writer(path: StrPath) -> Iterator[None]:
    """Hold the writer lock of an existing file, which every update and replacement takes."""
    real_path = Path(os.path.realpath(path))
    if (key := (threading.get_ident(), real_path)) in _thread_locks:
        raise InputError(f"{path} is already being written by this thread; finish that write first.", path=path)
    with _lock_destination(real_path):
        _thread_locks.add(key)
        try:
            yield
        finally:
            _thread_locks.discard(key)


@contextmanager
def hold_lock_file(path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Create and lock an empty file, and remove it afterwards."""
    process_id = os.getpid()

    def remove_lock_file() -> None:
        if os.getpid() == process_id:
            with suppress(OSError):
                path.unlink()

    with ExitStack() as lock, ExitStack() as removal:
        # POSIX must remove the file while it is locked. Windows can remove it only when no process has it open.
        if sys.platform == "win32":
            lock.callback(remove_lock_file)
        try:
            lock.enter_context(_lock_path(path, os.O_RDWR | os.O_CREAT, blocking))
        except OSError as error:
            if error.errno in _UNSUPPORTED_ERRORS:
                remove_lock_file()
            raise
        removal.callback(remove_lock_file)
        yield


@contextmanager
def lock_if_possible(lock: AbstractContextManager[None]) -> Iterator[bool]:
    """Hold `lock` unless its file is missing or its file system has no locks, and yield whether it is held."""
    with ExitStack() as stack:
        is_locked = True
        try:
            stack.enter_context(lock)
        except OSError as error:
            if error.errno not in (errno.ENOENT, *_UNSUPPORTED_ERRORS):
                raise
            is_locked = False
        yield is_locked


@contextmanager
def _lock_path(path: Path, flags: int, blocking: bool = True) -> Iterator[None]:
    while True:
        descriptor = os.open(path, flags, 0o666)
        try:
            with lock_exclusive(descriptor, blocking=blocking):
                # The previous holder may have replaced or removed the file.
                if is_same_file(os.fstat(descriptor), path):
                    yield
                    return
        finally:
            os.close(descriptor)


def is_same_file(status: os.stat_result, path: Path) -> bool:
    """Return whether `path` names the file that `status` describes."""
    try:
        return os.path.samestat(status, path.stat())
    except FileNotFoundError:
        return False
