"""The size-bounded cache of downloaded ranges. Entries are immutable and appear by a rename, so it needs no locks."""

import errno
import mmap
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Buffer, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

_DEFAULT_MAX_BYTES = 10 << 30
_CHECKSUM_BYTES = 4
_MIN_ENTRY_BYTES = 1 << 12  # A file system block.
_SCANS_PER_CAPACITY = 16

_unscanned_allowance: dict[tuple[Path, int], int] = {}
"""The bytes that this process may add before it measures the directory again."""


def load_entry(name: str | None, length: int, download: Callable[[], Iterable[Buffer]]) -> mmap.mmap:
    """Map an entry, which starts with the `length` bytes of `download()`. A map outlives the eviction of its entry.

    Data that has no `name`, or that the cache cannot hold, goes to an anonymous temporary file.
    """
    max_bytes = _read_max_bytes()
    if name and length + _MIN_ENTRY_BYTES <= max_bytes and (directory := _open_directory()):
        if memory_map := _map_entry(directory / name, length):
            return memory_map
        _reserve_space(directory, max(length + _CHECKSUM_BYTES, _MIN_ENTRY_BYTES), max_bytes)
        with tempfile.NamedTemporaryFile(dir=directory, suffix=".tmp", delete_on_close=False) as file:
            _write_entry(file, download())
            file.close()
            with suppress(OSError):  # Another process may have evicted the file, or on Windows mapped the entry.
                Path(file.name).replace(directory / name)
        if memory_map := _map_entry(directory / name, length):
            return memory_map
    with tempfile.TemporaryFile() as anonymous_file:
        _write_entry(anonymous_file, download())
        return _map_file(anonymous_file)


def remove_entries(name_prefix: str) -> None:
    if directory := _open_directory():
        for path in directory.glob(f"{name_prefix}*"):
            with suppress(OSError):
                path.unlink()


def _read_max_bytes() -> int:
    text = os.environ.get("BPFORMAT_CACHE_BYTES") or str(_DEFAULT_MAX_BYTES)
    if not text.isdecimal():
        raise OSError(errno.EINVAL, f"BPFORMAT_CACHE_BYTES must be an integer >= 0, got {text!r}")
    return int(text)


def _open_directory() -> Path | None:
    """Create the cache directory. Return None unless it is writable, and accessible only to this user."""
    root = os.environ.get("BPFORMAT_CACHE_DIR")
    try:
        directory = Path(root or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bpformat"), "ranges")
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.lstat()
    except OSError, RuntimeError:  # RuntimeError: the user has no home directory.
        return None
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077):
        return None
    return directory if os.access(directory, os.W_OK) else None


def _write_entry(file: IO[bytes], chunks: Iterable[Buffer]) -> None:
    # The checksum replaces a sync: an entry that a power failure left incomplete is downloaded again.
    checksum = 0
    for chunk in chunks:
        file.write(chunk)
        checksum = zlib.crc32(chunk, checksum)
    file.write(checksum.to_bytes(_CHECKSUM_BYTES))
    file.flush()


def _map_entry(path: Path, length: int) -> mmap.mmap | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == length + _CHECKSUM_BYTES:
            memory_map = _map_file(file)
            if zlib.crc32(memoryview(memory_map)[:length]) == int.from_bytes(memory_map[length:]):
                with suppress(OSError):
                    os.utime(path)
                return memory_map
    return None


def _map_file(file: IO[bytes]) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)


def _reserve_space(directory: Path, size: int, max_bytes: int) -> None:
    """Remove the least recently used files, including those of killed processes, until `size` more bytes fit."""
    allowance = _unscanned_allowance.get((directory, max_bytes), 0)
    if allowance < size:
        allowance, files = max(size, max_bytes // _SCANS_PER_CAPACITY), []
        for path in directory.iterdir():
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, max(status.st_size, _MIN_ENTRY_BYTES), path))
        excess = sum(file_size for _, file_size, _ in files) + allowance - max_bytes
        for _, file_size, path in sorted(files):
            if excess <= 0:
                break
            with suppress(OSError):
                path.unlink()
                excess -= file_size
    _unscanned_allowance[directory, max_bytes] = allowance - size
