"""The store of a URL, and the handling of the credentials in its options."""

import errno
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from bpformat._utils.optional import import_extra
from bpformat._utils.storage.store import Store
from bpformat.errors import Error, InputError, MissingExtraError
from bpformat.typing import StorageOptions

HTTP_PROTOCOLS = ("http", "https")
S3_PROTOCOLS = ("s3", "s3a")

_HTTP_OPTIONS = {"auth", "client_kwargs", "cookies", "encoded", "headers", "params", "proxy", "ssl", "timeout"}
_PUBLIC_OPTIONS = {"anon", "endpoint_url", "profile", "region_name", "requester_pays", "version_aware", "account_name"}
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]*=[^\s'\"]*")
_ERROR_CODE_BY_TYPE = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    ConnectionRefusedError: errno.ECONNREFUSED,
    ConnectionError: errno.ECONNRESET,
    TimeoutError: errno.ETIMEDOUT,
    NotImplementedError: errno.ENOTSUP,
}


def select_options(url: str, options: StorageOptions) -> dict[str, Any]:
    """Return the options for `url`, from options that may be keyed by protocol or be meant for another store."""
    from fsspec import available_protocols

    protocol = url.partition(":")[0]
    if "::" in url and protocol not in (*HTTP_PROTOCOLS, *S3_PROTOCOLS):  # fsspec distributes the options over a chain.
        return dict(options)
    if options.keys() <= set(available_protocols()) and all(isinstance(value, Mapping) for value in options.values()):
        return dict(options.get(protocol, {}))
    # The credentials of a bucket must not be sent to a web server that another argument names.
    return {} if protocol in HTTP_PROTOCOLS and not options.keys() <= _HTTP_OPTIONS else dict(options)


def connect_store(url: str, options: StorageOptions) -> Store:
    """Return the store of `url`. fsspec reuses the connections of equal options."""
    fsspec, protocol = import_extra("fsspec", "remote"), url.partition(":")[0]
    if protocol not in fsspec.available_protocols():
        raise InputError(f"The URL protocol {protocol!r} is unknown; expected one of fsspec's, such as s3 or https.")
    options = select_options(url, options)
    if protocol in HTTP_PROTOCOLS:
        import_extra("aiohttp", "remote")
        from bpformat._utils.storage.http import HttpStore

        return HttpStore(fsspec.filesystem(protocol, **options))
    if protocol in S3_PROTOCOLS:
        import_extra("s3fs", "remote")
        from bpformat._utils.storage.s3 import S3Store

        return S3Store(fsspec.filesystem(protocol, **options))
    try:
        scheme, _, path = url.partition("://")
        if "::" in path:  # fsspec would discard the rest of the key, unless the file system wraps another.
            filesystem_class = fsspec.get_filesystem_class(scheme.rpartition("::")[2])
            if not {"fo", "target_protocol"} & inspect.signature(filesystem_class.__init__).parameters.keys():
                raise InputError(f"The path of a {scheme} URL must not contain '::', which fsspec reads as a chain.")
        return Store(fsspec.url_to_fs(url, **options)[0])
    except ImportError as error:
        package = getattr(error.__cause__ or error, "name", None) or protocol
        raise MissingExtraError(f"{protocol} URLs need {package}; run: pip install {package}") from None


def select_public_options(options: StorageOptions) -> dict[str, Any]:
    """Return the options that are known to contain no credentials."""
    selected = {
        name: select_public_options(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if isinstance(value, Mapping) or (name in _PUBLIC_OPTIONS and not _URL_CREDENTIALS.search(str(value)))
    }
    return {name: value for name, value in selected.items() if value != {}}


def sanitize_error(error: Exception, display_url: str, options: StorageOptions) -> Exception:
    """Convert a store's error to the `OSError` subclass that a local file would raise, without credentials."""
    if isinstance(error, Error | MemoryError):
        return error
    codes = (code for error_type, code in _ERROR_CODE_BY_TYPE.items() if isinstance(error, error_type))
    error_code = next(codes, getattr(error, "errno", None) or errno.EIO)
    message = _URL_CREDENTIALS.sub("", getattr(error, "strerror", None) or str(error))
    for secret in sorted(_iter_secrets(options), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
    if isinstance(error, TypeError):
        return InputError(f"storage_options is invalid for {display_url}: {message}.", path=display_url)
    if not message or error_code in (errno.ENOENT, errno.EEXIST):
        message = os.strerror(error_code)
    return OSError(error_code, message.rstrip("."), display_url)


def _iter_secrets(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for name, item in value.items() if name not in _PUBLIC_OPTIONS]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_secrets(item)
    elif isinstance(value, str):
        yield from value.split()
