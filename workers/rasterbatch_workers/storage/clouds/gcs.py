"""Google Cloud Storage through its JSON API, with the endpoint and credentials of gcsfs.

The version of an object is its generation. The ETag would not do, because the JSON API and the
XML API, which GDAL uses, give different ETags for one object.
"""

import asyncio
import contextlib
import gzip
import json
import math
import os
import zlib
from collections.abc import Iterator
from datetime import UTC
from typing import Any
from urllib.parse import quote, urlencode

from rasterbatch_workers.core.errors import InputError, ObjectError, Reason, overwritten
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.uris import split_bucket
from rasterbatch_workers.storage import http
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Page, Span
from rasterbatch_workers.storage.clouds.access import (
    Authorizer,
    CloudAccess,
    CloudOptions,
    is_switched_on,
    missing_extra,
)
from rasterbatch_workers.storage.clouds.backend import CloudBackend, broken_answer, present
from rasterbatch_workers.storage.error_documents import without_secrets
from rasterbatch_workers.storage.http import Request
from rasterbatch_workers.storage.transport import Response

_OBJECT_FIELDS = "name,size,generation,updated"
_PAGE_FIELDS = f"nextPageToken,prefixes,items({_OBJECT_FIELDS})"
_GDAL_CREDENTIALS = (
    "GS_SECRET_ACCESS_KEY",
    "GS_OAUTH2_REFRESH_TOKEN",
    "GS_OAUTH2_PRIVATE_KEY",
    "GS_OAUTH2_PRIVATE_KEY_FILE",
    "CPL_GS_CREDENTIALS_FILE",
)


class GcsBackend(CloudBackend):
    """A Backend for gs:// URIs, in which each call is one request."""

    def __init__(self, options: CloudOptions) -> None:
        super().__init__(GoogleAuthorizer(options))

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body:
        if etag and not etag.isdigit():
            raise overwritten(uri)  # An index may hold an ETag, which matches no generation.
        query = urlencode(present({"alt": "media", "ifGenerationMatch": etag}))
        request = http.read_request(uri, span, None)
        response = await self._send(request, "GET", f"/download{_path(uri)}?{query}", meter)
        if response.headers.get("Content-Encoding") == "gzip":
            response = await asyncio.to_thread(_decompressed, uri, response)
        return http.body_of(uri, span, response)

    async def stat(self, uri: str, meter: Meter) -> Entry:
        # This GET is counted as a HEAD, since it does the same and has the same price.
        target = f"{_path(uri)}?fields={_OBJECT_FIELDS}"
        response = await self._send(Request("head", uri, {}), "GET", target, meter)
        with _parsing(uri):
            return _entry(uri, json.loads(response.data))

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        bucket, key = split_bucket(uri)
        generation = "0" if etag == ABSENT else etag
        query = present({"uploadType": "media", "name": key, "ifGenerationMatch": generation})
        target = f"/upload{_objects_path(bucket)}?{urlencode(query, quote_via=quote)}"
        request = Request("put", uri, {"Content-Type": "application/octet-stream"}, data)
        response = await self._send(request, "POST", target, meter)
        with _parsing(uri):
            return str(json.loads(response.data)["generation"])

    async def delete(self, uri: str, meter: Meter) -> None:
        await self._send(Request("delete", uri, {}), "DELETE", _path(uri), meter)

    async def list_page(
        self, prefix: str, meter: Meter, *, token: str | None, delimited: bool
    ) -> Page:
        bucket, key = split_bucket(prefix)
        delimiter = "/" if delimited else None
        query = {"prefix": key, "delimiter": delimiter, "pageToken": token, "fields": _PAGE_FIELDS}
        target = f"{_objects_path(bucket)}?{urlencode(present(query), quote_via=quote)}"
        response = await self._send(Request("list", prefix, {}), "GET", target, meter)
        with _parsing(prefix):
            page, root = json.loads(response.data), f"gs://{bucket}/"
            entries = [_entry(root + item["name"], item) for item in page.get("items") or ()]
            folders = [root + name for name in page.get("prefixes") or ()]
            return Page(entries, folders, page.get("nextPageToken") or None)


def _decompressed(uri: str, response: Response) -> Response:
    """Return the answer that GCS gives for a gzipped object that is not marked `no-transform`."""
    if http.total_size(response.headers, len(response.data)) != len(response.data):
        detail = "it is stored with gzip, so it cannot be read in parts; upload it without gzip"
        raise ObjectError(uri, Reason.UNSUITABLE, detail)
    try:
        data = gzip.decompress(response.data)
    except (OSError, EOFError, zlib.error) as error:
        detail = "its Content-Encoding is gzip, but its bytes are not; upload it again"
        raise ObjectError(uri, Reason.CORRUPT, detail) from error
    return Response(200, {"x-goog-generation": response.headers.get("x-goog-generation", "")}, data)


def _objects_path(bucket: str) -> str:
    return f"/storage/v1/b/{quote(bucket, safe='')}/o"


def _path(uri: str) -> str:
    bucket, key = split_bucket(uri)
    if not key:
        raise ObjectError(uri, Reason.MISSING, "this is a bucket, not an object")
    return f"{_objects_path(bucket)}/{quote(key, safe='')}"


def _entry(uri: str, resource: dict[str, Any]) -> Entry:
    return Entry(uri, int(resource["size"]), str(resource["generation"]), resource.get("updated"))


@contextlib.contextmanager
def _parsing(uri: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise broken_answer(uri, error) from error


class GoogleAuthorizer(Authorizer):
    """Takes access tokens from the credentials that gcsfs finds. One token serves every bucket."""

    def __init__(self, options: CloudOptions) -> None:
        super().__init__()
        self._options = options
        self._filesystem: Any = None

    def _scope(self, uri: str) -> str:
        return "gs"

    async def _fetch(self, uri: str, meter: Meter) -> CloudAccess:
        is_first = self._filesystem is None
        try:
            return await asyncio.to_thread(self._current_access)
        except InputError:
            raise
        except Exception as error:  # gcsfs and google-auth have no common base for their errors.
            cause = without_secrets(str(error.__cause__ or error))
            detail = (
                f"cannot get a token for Google Cloud Storage: {cause}; "
                "run `gcloud auth application-default login`, or use --anonymous for public data"
            )
            if is_first:
                raise InputError(detail) from None
            raise ObjectError(uri, Reason.EXPIRED_CREDENTIALS, detail) from None

    def _current_access(self) -> CloudAccess:
        filesystem = self._filesystem or self._connect()
        headers: dict[str, str] = {}
        filesystem.credentials.apply(headers)  # This call refreshes a token that is near expiry.
        self._filesystem, credentials = filesystem, filesystem.credentials.credentials
        expiry = credentials and credentials.expiry
        is_unsigned = credentials is None and not self._options.anonymous
        return CloudAccess(
            endpoint=filesystem.base.removesuffix("/storage/v1/").rstrip("/"),
            token=headers.get("authorization", "").removeprefix("Bearer "),
            billing_project=self._billing_project(headers) if credentials else "",
            gdal_signs=is_unsigned and _gdal_has_credentials(),
            expires_at=expiry.replace(tzinfo=UTC).timestamp() if expiry else math.inf,
        )

    def _connect(self) -> Any:
        try:
            # The default class of gcsfs also opens gRPC channels, which nothing here needs.
            from gcsfs.core import GCSFileSystem
        except ImportError as error:
            raise missing_extra("gs://", "gcs") from error
        chosen = {"token": "anon"} if self._options.anonymous else {}
        return GCSFileSystem(skip_instance_cache=True, **chosen)

    def _billing_project(self, headers: dict[str, str]) -> str:
        # gcsfs takes either a flag or the name of a project as `requester_pays`.
        configured = self._filesystem.requester_pays
        named = configured if isinstance(configured, str) else os.environ.get("GS_USER_PROJECT")
        project = named or headers.get("x-goog-user-project", "")
        if not project and (configured or self._options.requester_pays):
            return str(self._filesystem.project or "")
        return project


def _gdal_has_credentials() -> bool:
    """Return whether GDAL has been given credentials of a kind that gcsfs does not read."""
    return not is_switched_on("GS_NO_SIGN_REQUEST") and any(map(os.getenv, _GDAL_CREDENTIALS))
