"""The operations that bpformat needs from a store, and their implementation for any fsspec file system."""

import errno
import io
import os
import secrets
import threading
import time
from collections.abc import Buffer, Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

ANY_VERSION = "*"
"""The expected version of an unconditional upload. None expects that there is no object."""

_MAX_ATTEMPTS = 5
_FIRST_DELAY_SECONDS = 0.1
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "CRC", "mtime", "last_modified", "modify", "created")


class Response(NamedTuple):
    """A byte range of an object, with the size and version of the object that it came from."""

    data: Buffer
    size: int
    version: str
    """Changes when the object is replaced. It is empty if the store reports nothing of the kind."""


class TransientError(OSError):
    """A failure after which the request is repeated."""


def retry_request[Result](request: Callable[[], Result]) -> Result:
    for attempt in range(_MAX_ATTEMPTS - 1):
        with suppress(TransientError):
            return request()
        time.sleep(_FIRST_DELAY_SECONDS * 2**attempt)
    return request()


class Store:
    """Any fsspec file system. Methods take complete URLs, and never answer from fsspec's listing cache."""

    has_content_versions = False
    """Whether a version identifies the content regardless of the URL."""

    def __init__(self, filesystem: "AbstractFileSystem") -> None:
        self._filesystem = filesystem

    def read(self, url: str, start: int, stop: int) -> Response:
        """Read a byte range, which may extend beyond the object. If `start` is 0, more may be returned."""
        # The version is read on both sides, because the data request does not report one.
        while True:
            size, version = self._stat(url)
            data = self._filesystem.cat_file(url, start, min(stop, size)) if start < size else b""
            if self._stat(url) == (size, version):
                return Response(data, size, version)

    def is_directory(self, url: str) -> bool:
        self._filesystem.invalidate_cache()
        return self._filesystem.isdir(url)

    def list_directory(self, url: str) -> dict[str, int | None]:
        """Return the size of each entry by name, or None for a directory."""
        self._filesystem.invalidate_cache()
        directory = self._filesystem._strip_protocol(url).strip("/")
        return {
            path.rpartition("/")[2]: None if entry["type"] == "directory" else entry["size"]
            for entry in self._filesystem.ls(url, detail=True)
            if (path := entry["name"].strip("/")) != directory  # Consoles create an empty object for a directory.
        }

    def upload(self, source: Path, url: str, expected_version: str | None) -> None:
        """Create or replace an object atomically. Raise `FileExistsError` unless it has `expected_version`."""
        filesystem = self._filesystem
        if filesystem.async_impl:  # The cloud stores, whose uploads become visible only when they complete.
            self._require_version(url, expected_version)
            filesystem.put_file(str(source), url, mode="create" if expected_version is None else "overwrite")
            return
        directory = url.rpartition("/")[0]
        temporary_url = f"{directory}/.{secrets.token_hex(8)}.bpformat.tmp"
        try:
            filesystem.put_file(str(source), temporary_url)
            self._require_version(url, expected_version)
            filesystem.mv(temporary_url, url)
        except BaseException:
            with suppress(OSError):
                filesystem.rm_file(temporary_url)
            raise

    def remove(self, url: str) -> None:
        self._filesystem.rm_file(url)

    def has_conditional_writes(self, unused_url: str) -> bool:
        """Return whether `upload` compares the version and writes in one atomic step."""
        return False

    def _require_version(self, url: str, expected_version: str | None) -> None:
        if expected_version != ANY_VERSION:
            try:
                version: str | None = self._stat(url)[1]
            except FileNotFoundError:
                version = None
            if version != expected_version:
                raise FileExistsError

    def _stat(self, url: str) -> tuple[int, str]:
        self._filesystem.invalidate_cache()
        info = self._filesystem.info(url)
        if info["type"] == "directory":
            raise FileNotFoundError
        return info["size"], " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)


class FileObjectStore(Store):
    """A binary file object as a store of one object."""

    def __init__(self, file: IO[bytes]) -> None:
        is_seekable = hasattr(file, "seekable") and file.seekable()
        self._file, self._lock = file if is_seekable else io.BytesIO(file.read()), threading.Lock()

    def read(self, url: str, start: int, stop: int) -> Response:
        with self._lock:
            if self._file.closed:
                raise OSError(errno.EBADF, "The file object must stay open while its dataset is used")
            self._file.seek(0, os.SEEK_END)
            size, data = self._file.tell(), bytearray()
            self._file.seek(start)
            while chunk := self._file.read(stop - start - len(data)):  # An unbuffered file may return less.
                data += chunk
            return Response(bytes(data), size, "")
