"""Object storage through fsspec, which is imported only when a URL is accessed."""

from bpformat._utils.storage.paths import (
    Location,
    ObjectReplacedError,
    RemotePath,
    RemoteStream,
    resolve_url,
    resolve_urls,
    to_location,
)

__all__ = [
    "Location",
    "ObjectReplacedError",
    "RemotePath",
    "RemoteStream",
    "resolve_url",
    "resolve_urls",
    "to_location",
]
