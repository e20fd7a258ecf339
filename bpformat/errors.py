"""The exceptions and the warning that bpformat raises."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path


class Error(Exception):
    """Base class of every exception that bpformat defines.

    Parameters
    ----------
    reason : str
        The cause of the error.
    path : str or path-like, optional
        The file that the error concerns.

    Attributes
    ----------
    reason : str
        The cause of the error.
    path : str or None
        The file that the error concerns, if known.

    Examples
    --------
    >>> import bpformat as bp
    >>> try:
    ...     bp.compress({"x": [1, 2]}, "example.bitpaths", target="y")
    ... except bp.Error as error:
    ...     print(type(error).__name__)
    InputError
    """

    def __init__(self, reason: str, *, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path = None if path is None else os.fspath(path)


class InputError(Error, ValueError):
    """A table, model or option is invalid.

    Parameters
    ----------
    reason : str
        The cause of the error.
    path : str or path-like, optional
        The file that the error concerns.

    Examples
    --------
    >>> import bpformat as bp
    >>> bp.compress({"x": [1, 2]}, "example.bitpaths", k=0)
    Traceback (most recent call last):
    bpformat.errors.InputError: k must be an integer >= 1, got 0.
    """


class CorruptFileError(Error):
    """A file is corrupt or incomplete, or was not written by bpformat.

    Parameters
    ----------
    reason : str
        The rule of the format that the file violates.
    path : str or path-like, optional
        The file.
    summary : str, default "is corrupt"
        The predicate of the message, which reads ``{path} {summary}: {reason}.``

    Examples
    --------
    >>> import bpformat as bp
    >>> open("empty.bitpaths", "wb").close()
    >>> try:
    ...     bp.open("empty.bitpaths")
    ... except bp.CorruptFileError as error:
    ...     print(error.path)
    empty.bitpaths
    """

    def __init__(self, reason: str, *, path: str | os.PathLike[str] | None = None, summary: str = "is corrupt") -> None:
        super().__init__(reason, path=path)
        self._summary = summary

    def __str__(self) -> str:
        return f"{self.path or 'The file'} {self._summary}: {self.reason}."


class UnsupportedVersionError(Error):
    """A file uses a format version or a feature that needs a newer bpformat.

    Parameters
    ----------
    reason : str
        The cause of the error.
    path : str or path-like, optional
        The file that the error concerns.

    Examples
    --------
    >>> import bpformat as bp
    >>> print(bp.UnsupportedVersionError("container version 2, expected at most 1", path="new.bitpaths"))
    new.bitpaths is not supported: container version 2, expected at most 1; upgrade bpformat.
    """

    def __str__(self) -> str:
        return f"{self.path or 'The file'} is not supported: {self.reason}; upgrade bpformat."


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed. The message gives the install command.

    Parameters
    ----------
    reason : str
        The cause of the error.
    path : str or path-like, optional
        The file that the error concerns.

    Examples
    --------
    >>> import bpformat as bp
    >>> issubclass(bp.MissingExtraError, ImportError)
    True
    """


class Notice(UserWarning):
    """A warning about a result, such as a column that was excluded from the features.

    Examples
    --------
    >>> import bpformat as bp
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=bp.Notice):
    ...     bp.compress({"x": range(5), "note": list("abcde")}, "example.bitpaths")  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    bpformat.errors.Notice: column 'note' is free text
    """


def check_integrity(condition: object, reason: str) -> None:
    """Raise `CorruptFileError` unless `condition` is true. `attribute_corruption_to` adds the path."""
    if not condition:
        raise CorruptFileError(reason)


@contextlib.contextmanager
def attribute_corruption_to(path: str | os.PathLike[str]) -> Iterator[None]:
    """Set `path` on any `CorruptFileError` from the block that has none."""
    try:
        yield
    except RecursionError:  # msgpack nests more deeply than Python can compare or print.
        raise CorruptFileError("a record is nested too deeply", path=path) from None
    except CorruptFileError as error:
        error.path = error.path or os.fspath(path)
        raise


@contextlib.contextmanager
def parse_as(component: str) -> Iterator[None]:
    """Convert the errors caused by a missing key or an ill-typed value in a stored record to `CorruptFileError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CorruptFileError(f"malformed {component} ({error!s:.200})") from None


def emit_notice(message: str) -> None:
    """Issue a `Notice` that points at the caller's line: the first frame outside bpformat and its wrappers."""
    packages = [sys.modules[name].__file__ for name in ("bpformat", "sklearn", "joblib") if name in sys.modules]
    directories = [f"{Path(file).parent}{os.sep}" for file in packages if file]
    warnings.warn(message, Notice, skip_file_prefixes=(*directories, contextlib.__file__, functools.__file__))
