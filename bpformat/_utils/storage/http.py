"""HTTP servers, which are read-only. fsspec's own methods report a denied URL as missing, and omit the version."""

import errno
import mmap
import tempfile
from http import HTTPStatus

import aiohttp
from fsspec.asyn import sync

from bpformat._utils.storage.store import Response, Store, TransientError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
_ERROR_CODE_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class HttpStore(Store):
    """Only GET is used, because a presigned URL permits one method."""

    def read(self, url: str, start: int, stop: int) -> Response:
        try:
            return sync(self._filesystem.loop, self._get_range, url, start, stop)
        except aiohttp.ClientConnectorError as error:
            raise ConnectionRefusedError(str(error)) from None
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError) as error:
            raise TransientError(errno.ECONNRESET, f"The response was interrupted ({error})") from None

    def list_directory(self, url: str) -> dict[str, int | None]:
        return {}

    async def _get_range(self, url: str, start: int, stop: int) -> Response:
        filesystem = self._filesystem
        # A server may declare a .gz file as gzip-encoded, but ranges refer to the stored bytes.
        options = {"timeout": _TIMEOUT, "auto_decompress": False} | filesystem.kwargs
        headers = {**options.pop("headers", {}), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        session = await filesystem.set_session()
        async with session.get(filesystem.encode_url(url), headers=headers, **options) as response:
            version = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                size = response.headers["Content-Range"].rpartition("/")[2]
                return Response(await response.read(), int(size), version)
            if response.status == HTTPStatus.OK:  # The server ignores ranges.
                body = await _download_body(response)
                return Response(body[start:stop] if start else body, len(body), version)
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return Response(b"", 0, "")
            error_type = TransientError if response.status in _TRANSIENT_STATUSES else OSError
            error_code = _ERROR_CODE_BY_STATUS.get(response.status, errno.EIO)
            raise error_type(error_code, f"HTTP status {response.status} {response.reason}")


async def _download_body(response: aiohttp.ClientResponse) -> memoryview:
    with tempfile.TemporaryFile() as file:
        async for chunk in response.content.iter_any():
            file.write(chunk)
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"")
