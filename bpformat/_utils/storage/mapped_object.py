"""The counterpart of `MappedFile` for an object: ranges are downloaded into the cache when they are first read."""

import bisect
import hashlib
import itertools
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

from bpformat._utils.garbage_collection import pause_garbage_collection
from bpformat._utils.parallel import map_parallel
from bpformat._utils.storage import cache
from bpformat._utils.storage.paths import RemotePath, RemoteStream
from bpformat.errors import InputError

_REQUEST_BYTES = 1 << 24
_DOWNLOAD_THREADS = 4
_RECENT_EXTENTS = 8
# Small ranges are downloaded together, up to a fraction of the object within these limits.
_MERGED_FRACTION, _MIN_MERGED_BYTES, _MAX_MERGED_BYTES = 1 / 256, 1 << 14, 1 << 18
_BLOCK_BYTES = 1 << 18

_streams = weakref.WeakSet[RemoteStream]()


def guard_stream_reads() -> AbstractContextManager[None]:
    """Guard a call into a library that holds a global lock while it reads from `MappedObject.open_stream`.

    The read waits for fsspec's thread. A collection there could finalize an object of that library, and deadlock.
    """
    return pause_garbage_collection() if _streams else nullcontext()


class MappedObject:
    """The first `size` bytes of one version of an object, or all of them.

    An extent is the unit of downloading and caching. Extents depend only on the content, so every reader shares them.
    """

    def __init__(self, path: RemotePath, size: int = 0) -> None:
        head = path.read_head()
        self.path, self.size = path, size or head.size
        # The first bytes of a container include the checksums of its manifest and of its entire body.
        digest = hashlib.sha256(repr((path.get_content_scope(), head.version, head.size)).encode())
        digest.update(memoryview(head.data)[:_BLOCK_BYTES])
        self._content_key = digest.hexdigest()[:40] if head.version else None
        self.inode = -1, int.from_bytes(digest.digest()[:8])
        self._extent_offsets: list[int] = []
        self._mapped_extents = weakref.WeakValueDictionary[tuple[int, int], mmap.mmap]()
        self._recent_extents = deque[mmap.mmap](maxlen=_RECENT_EXTENTS)
        self._is_closed = False

    def declare_ranges(self, offsets: Iterable[int]) -> None:
        """Form the extents from the ranges between increasing `offsets`. No view may span an offset afterwards."""
        max_bytes = min(max(self.size * _MERGED_FRACTION, _MIN_MERGED_BYTES), _MAX_MERGED_BYTES)
        extent_offsets = [0]
        for start, stop in itertools.pairwise([*offsets, self.size]):
            if stop - extent_offsets[-1] > max_bytes and extent_offsets[-1] < start < stop:
                extent_offsets.append(start)
        self._extent_offsets = [*extent_offsets, self.size]

    def view(self, start: int, stop: int) -> memoryview:
        if self._is_closed:
            raise InputError(f"{self.path} has been closed; open it again.", path=self.path)
        if start == stop or stop <= len(memoryview(self.path.read_head().data)):
            return self.path.read_range(start, stop)
        index = bisect.bisect_right(self._extent_offsets, start)
        extent_start, extent_stop = self._extent_offsets[index - 1 : index + 1] or (start, stop)
        return memoryview(self._map_extent(extent_start, extent_stop))[start - extent_start : stop - extent_start]

    def iter_views(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yield a range that may span extents."""
        offsets = self._extent_offsets
        inner_offsets = offsets[bisect.bisect_right(offsets, start) : bisect.bisect_left(offsets, stop)]
        return itertools.starmap(self.view, itertools.pairwise([start, *inner_offsets, stop]))

    def open_stream(self) -> RemoteStream:
        """Return a file whose reads may span extents. Until `declare_ranges`, these are small and end-aligned."""
        self._extent_offsets = [0, *reversed(range(self.size, 0, -_BLOCK_BYTES))]
        stream = RemoteStream(self.path, self.size, lambda start, stop: b"".join(self.iter_views(start, stop)))
        _streams.add(stream)
        return stream

    def discard_cache(self) -> None:
        """Make later views come from the store."""
        self._mapped_extents.clear()
        if self._content_key:
            cache.remove_entries(self._content_key)

    def require_unmodified(self, is_intact: Callable[[bool], bool]) -> None:
        """Do nothing, because every download checks the version."""

    def release_pages(self) -> None:
        self._recent_extents.clear()

    def close(self) -> None:
        self._is_closed = True
        self.release_pages()

    def _map_extent(self, start: int, stop: int) -> mmap.mmap:
        def read_chunk(offset: int) -> memoryview:
            return self.path.read_range(offset, min(offset + _REQUEST_BYTES, stop))

        if (memory_map := self._mapped_extents.get((start, stop))) is None:
            try:
                memory_map = self._mapped_extents[start, stop] = cache.load_entry(
                    self._content_key and f"{self._content_key}-{start}-{stop}",
                    stop - start,
                    lambda: map_parallel(read_chunk, range(start, stop, _REQUEST_BYTES), _DOWNLOAD_THREADS),
                )
            except OSError as error:  # Such as a full disk. The filename tells callers that the object is not corrupt.
                error.filename = error.filename or str(self.path)
                raise
            self._recent_extents.append(memory_map)
        return memory_map
