"""URLs as path objects, so that code that takes a `Location` works on local files and on objects."""

import errno
import fnmatch
import io
import os
import re
import secrets
from collections.abc import Buffer, Callable, Iterator, Mapping, Sequence, Set, ValuesView
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple, Self

from bpformat._utils.storage import connection
from bpformat._utils.storage.store import FileObjectStore, Response, Store, retry_request
from bpformat.errors import CorruptFileError, InputError
from bpformat.typing import StorageOptions, StrPath

type Location = Path | RemotePath

_HEAD_BYTES = 1 << 13  # Enough for a superblock, and usually for a complete shard list.
_STREAM_BUFFER_BYTES = 1 << 22
_SCHEME = re.compile(r"(?:[a-z0-9]+::)*[a-z][a-z0-9+-]+://", re.IGNORECASE)
# A password may contain a slash, but digits before the first slash are a port.
_PASSWORD = re.compile(r"[^/:@\[]*:(?!:|\d*(?:/|$))[^@]*@(?:[^/]*@)?|[^/]*:[^/]*@")
_USER = re.compile(rf"{_PASSWORD.pattern}|[^/?]*@")

_pickled_paths: dict[str, "RemotePath"] = {}


class ObjectReplacedError(CorruptFileError):
    """An object no longer has the version that was opened."""


class ObjectStatus(NamedTuple):
    st_size: int


def resolve_url[Source](source: Source, storage_options: StorageOptions | None = None) -> Source | Location:
    """Convert a URL to a location that carries `storage_options`. Any other value is returned unchanged."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise InputError(f"storage_options must be a dict, got a {type(storage_options).__name__}.")
    if not isinstance(source, str) or not (scheme := _SCHEME.match(source)):
        return source
    if scheme[0].lower() != "file://":
        return RemotePath(scheme[0].lower() + source[scheme.end() :], storage_options or {})
    try:
        return Path.from_uri(source.replace("?", "%3F").replace("#", "%23"))
    except ValueError:
        raise InputError(f"{source} must have an absolute path, as in file:///data/table.csv.") from None


def resolve_urls(source: Any, storage_options: StorageOptions | None) -> Any:
    """Apply `resolve_url` to a table or a path, or to each item of a collection or an iterator."""
    if storage_options is not None:  # Otherwise `to_location` gives the same result later.
        is_collection = isinstance(source, Sequence | Set | ValuesView) and not isinstance(source, str | bytes)
        if is_collection and any(isinstance(item, str) for item in source):
            return [resolve_url(item, storage_options) for item in source]
        if isinstance(source, Iterator) and not hasattr(source, "read") and not hasattr(source, "__arrow_c_stream__"):
            return (resolve_url(item, storage_options) for item in source)
    return resolve_url(source, storage_options)


def to_location(path: StrPath) -> Location:
    """The equivalent of `Path(path)` for a value that may be a URL."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a path or a URL, got a {type(path).__name__}.")
    path = resolve_url(path)
    return path if isinstance(path, RemotePath) else Path(path)


class RemotePath(os.PathLike[str]):
    """An object or a directory in a store, with the methods of `Path` that bpformat uses.

    `str`, `repr` and `os.fspath` omit the credentials. Like `os.DirEntry`, an instance retains what it first learns:
    all its reads come from one version of the object. `absolute` returns an instance that has learned nothing.
    """

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url, self.options = url, dict(options)
        scheme, separator, path = url.partition("://")
        is_http = scheme in connection.HTTP_PROTOCOLS
        user = (_USER if is_http else _PASSWORD).match(path)
        if user and scheme in connection.S3_PROTOCOLS:
            raise InputError("An S3 URL must not contain credentials; pass them in storage_options.")
        # The tail, which is a query or the rest of an fsspec chain, may contain credentials too.
        path, tail = path[user.end() if user else 0 :], list[str]()
        if scheme not in connection.S3_PROTOCOLS:  # S3 wraps no other file system, so "::" is part of the key.
            path, *tail = re.split("([?#])" if is_http else "(::)", path, maxsplit=1)
        self._scheme, self._user, self._tail = scheme + separator, user[0] if user else "", "".join(tail)
        self.has_trailing_slash = path.endswith("/")
        self._names = tuple(path.rstrip("/").split("/")) if path else ()
        self._is_from_listing = False
        self._size_in_listing: int | None = None
        self._connection: tuple[int, Store] | None = None

    def __fspath__(self) -> str:
        return self._scheme + "/".join(self._names)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and (self.parts, self._tail) == (other.parts, other._tail)

    def __hash__(self) -> int:
        return hash(self.parts)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """Include the credentials, which Dask workers need."""
        return type(self), (self._url, self.options)

    def __truediv__(self, name: str) -> "RemotePath":
        return self._with_names(*self._names, name)

    @property
    def parts(self) -> tuple[str, ...]:
        return self._scheme, *self._names

    @property
    def name(self) -> str:
        return self._names[-1] if self._names else ""

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parents(self) -> list["RemotePath"]:
        return [self._with_names(*self._names[:count]) for count in reversed(range(len(self._names)))]

    @property
    def parent(self) -> "RemotePath":
        return self._with_names(*self._names[:-1])

    @property
    def is_read_only(self) -> bool:
        return self._scheme.removesuffix("://") in connection.HTTP_PROTOCOLS

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_stem(self, stem: str) -> "RemotePath":
        return self.with_name(stem + self.suffix)

    def absolute(self) -> "RemotePath":
        return RemotePath(self._url, self.options)

    resolve = absolute

    def is_file(self) -> bool:
        return self._size_in_listing is not None if self._is_from_listing else self._head is not None

    def is_dir(self) -> bool:
        return not self.is_file() and (self._is_from_listing or self._is_directory)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> ObjectStatus:
        return ObjectStatus(self.read_head().size if self._size_in_listing is None else self._size_in_listing)

    def iterdir(self) -> Iterator["RemotePath"]:
        for name, size in self._request(lambda store, url: store.list_directory(url)).items():
            child = self / name
            child._is_from_listing, child._size_in_listing = True, size
            yield child

    def glob(self, pattern: Sequence[str]) -> Iterator["RemotePath"]:
        """Yield the paths that match a pattern, which is given as its parts."""
        if not pattern:
            yield self
        elif self.is_dir():
            if pattern[0] == "**":
                yield from self.glob(pattern[1:])
            for child in self.iterdir():
                if fnmatch.fnmatchcase(child.name, pattern[0]):
                    yield from child.glob(pattern if pattern[0] == "**" else pattern[1:])

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(self.open_raw(), _STREAM_BUFFER_BYTES)

    def open_raw(self) -> "RemoteStream":
        """Return a file for which each read is one request."""
        return RemoteStream(self, self.read_head().size, self.read_range)

    def read_bytes(self) -> bytes:
        return self.open_raw().readall()

    def unlink(self) -> None:
        self._request(lambda store, url: store.remove(url))

    def read_head(self) -> Response:
        """Return the size, the version and the first bytes of the object."""
        if self._head is None:
            error_code = errno.EISDIR if self._is_directory else errno.ENOENT
            raise OSError(error_code, os.strerror(error_code), str(self))
        return self._head

    def read_range(self, start: int, stop: int) -> memoryview:
        """Read a range within the version that `read_head` describes."""
        head = self.read_head()
        if stop <= len(head_data := memoryview(head.data)) or start >= stop:
            return head_data[start:stop]
        response = self._read_if_exists(start, stop)
        if response is None or (response.size, response.version) != (head.size, head.version):
            raise ObjectReplacedError(
                "call refresh() or open it again", path=self, summary="was replaced or removed while it was open"
            )
        if len(data := memoryview(response.data)[: stop - start]) != stop - start:
            raise OSError(errno.EIO, f"The store returned {len(data)} bytes, expected {stop - start}", str(self))
        return data

    def get_content_scope(self) -> str:
        """Return the string, free of credentials, within which equal versions imply equal content."""
        return "" if self._request(lambda store, _: store.has_content_versions) else str(self)

    def upload(self, source: Path, expected_version: str | None) -> None:
        """See `Store.upload`."""
        try:
            self._request(lambda store, url: store.upload(source, url, expected_version))
        finally:
            vars(self).pop("_head", None)

    def has_conditional_writes(self) -> bool:
        """Return whether concurrent uploads to this directory can be serialized by their expected versions."""
        probe = self / f".{secrets.token_hex(8)}.bpformat.tmp"
        return probe._request(lambda store, url: store.has_conditional_writes(url))

    def hide_credentials(self) -> object:
        """Return an object that unpickles as this path, with the credentials only in this process and its forks."""
        _pickled_paths[self._pickle_token] = self.absolute()
        url = str(self) + "/" * self.has_trailing_slash
        return _PickledPath(self._pickle_token, url, connection.select_public_options(self.options))

    @cached_property
    def _pickle_token(self) -> str:
        return secrets.token_hex(16)

    @cached_property
    def _head(self) -> Response | None:
        return None if self.has_trailing_slash else self._read_if_exists(0, _HEAD_BYTES)

    @cached_property
    def _is_directory(self) -> bool:
        # An HTTP server has no listings, so there only a trailing slash marks a directory.
        if self.is_read_only:
            return self.has_trailing_slash
        return self._request(lambda store, url: store.is_directory(url))

    def _with_names(self, *names: str) -> "RemotePath":
        return RemotePath(self._scheme + self._user + "/".join(names) + self._tail, self.options)

    def _read_if_exists(self, start: int, stop: int) -> Response | None:
        try:
            return self._request(lambda store, url: store.read(url, start, stop))
        except FileNotFoundError:
            return None

    def _connect(self) -> Store:
        if self._connection is None or self._connection[0] != os.getpid():  # A connection does not survive a fork.
            self._connection = os.getpid(), connection.connect_store(self._url, self.options)
        return self._connection[1]

    def _request[Result](self, operation: Callable[[Store, str], Result]) -> Result:
        path = "/".join(self._names)
        url = self._url if self.is_read_only else self._scheme.rpartition("::")[2] + self._user + path
        try:
            return retry_request(lambda: operation(self._connect(), url))
        except Exception as error:  # Each store has its own exception types, and any of them may quote credentials.
            sanitized = connection.sanitize_error(error, str(self), {**self.options, "": self._user[:-1].split(":")})
        raise sanitized  # Outside the handler, so that the original is not its context.


class FileObjectPath(RemotePath):
    """An open binary file, presented as an object."""

    def __init__(self, file: IO[bytes] | FileObjectStore) -> None:
        super().__init__("<file object>", {})
        if not isinstance(file, FileObjectStore) and (getattr(file, "closed", False) or file.read(0) != b""):
            raise InputError("The file object must be open in binary mode; open it with the mode 'rb'.")
        self._store = file if isinstance(file, FileObjectStore) else FileObjectStore(file)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        raise InputError("A dataset from a file object cannot be sent to another process; open a path or a URL.")

    def absolute(self) -> "FileObjectPath":
        return FileObjectPath(self._store)

    def hide_credentials(self) -> object:
        return self

    def _connect(self) -> Store:
        return self._store


class _PickledPath(NamedTuple):
    token: str
    url: str
    public_options: StorageOptions

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., RemotePath], tuple[object, ...]]:
        return _restore_path, tuple(self)


def _restore_path(token: str, url: str, public_options: StorageOptions) -> RemotePath:
    return _pickled_paths[token].absolute() if token in _pickled_paths else RemotePath(url, public_options)


class RemoteStream(io.RawIOBase):
    """A seekable, unbuffered file on a function that reads ranges. A read is never short before the end."""

    def __init__(self, path: RemotePath, size: int, read_range: Callable[[int, int], Buffer]) -> None:
        self.name, self._size, self._read_range, self._offset = path, size, read_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (offset := offset + (0, self._offset, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._offset = offset
        return offset

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        if length := max(0, min(len(target), self._size - self._offset)):
            target[:length] = self._read_range(self._offset, self._offset + length)
            self._offset += length
        return length

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._offset)) or b""
