"""A read-only memory map that detects in-place changes to its file, before they cause SIGBUS or wrong results."""

import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path

from bpformat._utils.storage import RemoteStream
from bpformat._utils.storage.mapped_object import MappedObject
from bpformat.errors import CorruptFileError, InputError

# A descriptor follows a renamed file. Further files are checked by path, so that any number of shards can be open.
_MAX_DESCRIPTORS = 64

_descriptors: set[int] = set()


def map_file(file: FileIO | RemoteStream, size: int = 0) -> "MappedFile | MappedObject":
    return MappedObject(file.name, size) if isinstance(file, RemoteStream) else MappedFile(file, size)


class MappedFile:
    """The first `size` bytes of a file, or all of them."""

    def __init__(self, file: FileIO, size: int = 0) -> None:
        self.path = Path(str(file.name))
        self._status = os.fstat(file.fileno())
        self.inode = self._status.st_dev, self._status.st_ino
        if sys.platform == "win32":
            memory_map = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        else:
            memory_map = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, trackfd=False)
        self._memory_map: mmap.mmap | None = memory_map
        self.size = len(memory_map)
        self._stat_target: int | str = str(self.path.absolute())
        if len(_descriptors) < _MAX_DESCRIPTORS:
            self._stat_target = os.dup(file.fileno())
            _descriptors.add(self._stat_target)
        self._finalizer = weakref.finalize(self, _close_descriptor, self._stat_target)

    def declare_ranges(self, offsets: Iterable[int]) -> None:
        """Do nothing, because the entire file is mapped."""

    def discard_cache(self) -> None:
        """Do nothing, because the map shows the file itself."""

    def view(self, start: int, stop: int) -> memoryview:
        return memoryview(self.open_stream())[start:stop]

    def iter_views(self, start: int, stop: int) -> Iterator[memoryview]:
        yield self.view(start, stop)

    def open_stream(self) -> mmap.mmap:
        if (memory_map := self._memory_map) is None:
            raise InputError(f"{self.path} has been closed; open it again.", path=self.path)
        return memory_map

    def require_unmodified(self, is_intact: Callable[[bool], bool]) -> None:
        """Raise if the mapped bytes have changed. This costs one `stat` call unless the file's status has changed.

        Appends, renames and `touch` change the status too, so `is_intact(may_be_edited)` then examines the bytes. Its
        argument is true if the file was written but kept its size, which only a complete verification can decide.
        """
        if self._memory_map is None:
            return
        try:
            status, previous = os.stat(self._stat_target), self._status  # noqa: PTH116, because it may be a descriptor
        except OSError:  # The path no longer leads to the file.
            return
        is_resized, is_written = status.st_size != previous.st_size, status.st_mtime_ns != previous.st_mtime_ns
        has_changed = is_resized or is_written or status.st_ctime_ns != previous.st_ctime_ns
        if not has_changed or not os.path.samestat(status, previous):
            return
        if status.st_size < self.size or not is_intact(is_written and not is_resized):
            raise CorruptFileError(
                "call refresh() or open it again, and replace an open file only by renaming another over it",
                path=self.path,
                summary="was modified in place while it was open",
            )
        self._status = status

    def release_pages(self) -> None:
        """Drop the mapped pages from the resident set. Views stay valid: the pages are faulted in again on access."""
        if (memory_map := self._memory_map) is not None and sys.platform != "win32":
            memory_map.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        """Release the file. It is unmapped when the last view of it is freed."""
        self._memory_map = None
        self._finalizer()


def _close_descriptor(stat_target: int | str) -> None:
    if isinstance(stat_target, int):
        _descriptors.discard(stat_target)
        os.close(stat_target)
