"""S3 and compatible stores. Reads use the client of s3fs directly, because fsspec does not return the version."""

import errno
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, PartialCredentialsError
from botocore.exceptions import ConnectionError as EndpointError
from fsspec.asyn import sync

from bpformat._utils.storage.store import ANY_VERSION, Response, Store, TransientError
from bpformat.errors import InputError

_UPLOAD_ID_KEY = "bpformat-upload"


class S3Store(Store):
    """The client itself repeats a request that fails before its response starts."""

    has_content_versions = True

    def read(self, url: str, start: int, stop: int) -> Response:
        try:
            with _translate_errors():
                return sync(self._filesystem.loop, self._get_range, self._address(url), start, stop)
        except OSError as error:
            if _get_status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # An empty or shortened object.
                return Response(b"", 0, "")
            raise

    def is_directory(self, url: str) -> bool:
        bucket, key, _ = self._filesystem.split_path(url)
        with suppress(FileNotFoundError), _translate_errors():
            listing = self._filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", MaxKeys=1)
            return not key or bool(listing.get("Contents"))
        return False

    def upload(self, source: Path, url: str, expected_version: str | None) -> None:
        """`expected_version` can be a version only for a small file, because s3fs omits it in a multipart upload."""
        if "VersionId" in self._address(url):
            raise InputError("A version of an object cannot be written; remove '?versionId=' from the URL.")
        upload_id = secrets.token_hex(16)
        metadata = self._filesystem.s3_additional_kwargs.get("Metadata", {}) | {_UPLOAD_ID_KEY: upload_id}
        condition = {"mode": "create"} if expected_version is None else {"IfMatch": expected_version}
        try:
            with _translate_errors():
                self._filesystem.put_file(
                    str(source), url, Metadata=metadata, **({} if expected_version == ANY_VERSION else condition)
                )
        except OSError as error:
            # If the response to a successful upload is lost, the client repeats it and violates its own condition.
            with suppress(OSError), _translate_errors():
                stored_metadata = self._filesystem.call_s3("head_object", **self._address(url))["Metadata"]
                if upload_id in stored_metadata.values():
                    return
            if _get_status(error) == HTTPStatus.PRECONDITION_FAILED:
                raise FileExistsError from None
            if _get_status(error) == HTTPStatus.CONFLICT:  # Another write to the key was in progress.
                raise TransientError(errno.EBUSY, "Another request is writing the object") from None
            raise

    def has_conditional_writes(self, unused_url: str) -> bool:
        """Send a write whose condition is false, because some compatible stores ignore conditions."""
        try:
            with _translate_errors():
                self._filesystem.call_s3("put_object", **self._address(unused_url), Body=b"", IfMatch=f'"{"0" * 32}"')
        except OSError as error:
            if _get_status(error) in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.NOT_FOUND):
                return True
            if _get_status(error) != HTTPStatus.NOT_IMPLEMENTED:
                raise
        else:
            self.remove(unused_url)
        return False

    def _address(self, url: str) -> dict[str, str]:
        bucket, key, version_id = self._filesystem.split_path(url)
        if not key:
            raise FileNotFoundError
        if "?versionId=" in url and not version_id:  # s3fs would drop it, and address the current version.
            raise InputError("A URL with '?versionId=' needs a version id, and version_aware=True in storage_options.")
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version_id} if version_id else {})

    async def _get_range(self, address: dict[str, str], start: int, stop: int) -> Response:
        response = await self._filesystem._call_s3("get_object", **address, Range=f"bytes={start}-{stop - 1}")
        try:
            data = await response["Body"].read()
        except Exception as error:  # aiohttp and botocore have several types for an interrupted body.
            raise TransientError(errno.ECONNRESET, f"The response was interrupted ({error})") from None
        finally:
            response["Body"].close()
        size = response.get("ContentRange", "").rpartition("/")[2] or len(data)
        return Response(data, int(size), response.get("ETag", ""))


def _get_status(error: OSError) -> int | None:
    cause = error.__cause__
    return cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(cause, ClientError) else None


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert the errors that s3fs does not."""
    try:
        yield
    except (NoCredentialsError, PartialCredentialsError) as error:
        raise PermissionError(f"{error}; pass storage_options, with anon=True for a public bucket") from None
    except EndpointError as error:
        raise ConnectionRefusedError(str(error)) from None
    except BotoCoreError as error:
        raise OSError(str(error)) from None
