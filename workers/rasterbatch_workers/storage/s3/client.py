"""S3 through s3fs and aiobotocore's client: whole files, HEADs, writes and folders.

The two libraries build, address and sign each request, and parse its answer. The bytes travel over
our own aiohttp session, because aiobotocore's session repeats a request after a dropped connection
without reporting it. A failed request raises ObjectError before either library sees the answer,
so neither retries it or follows it to another region.
"""

import asyncio
import base64
import contextlib
import hashlib
import io
import os
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

from aiobotocore.awsrequest import AioAWSResponse
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from botocore.parsers import ResponseParserError
from s3fs import S3FileSystem
from yarl import URL

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.meter import Kind, Meter
from rasterbatch_workers.core.uris import in_directory_bucket, split_bucket
from rasterbatch_workers.storage import http
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Page, Span
from rasterbatch_workers.storage.retry import Rejected, WrongRegion
from rasterbatch_workers.storage.s3 import addressing
from rasterbatch_workers.storage.s3.access import S3Access
from rasterbatch_workers.storage.s3.signed_http import S3Http
from rasterbatch_workers.storage.transport import Response

# An S3Access says all that a client needs. The AWS settings of the machine that a worker runs on
# may differ from the scheduler's, so the client reads none of them.
_NO_LOCAL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "profile": (None, None, None, None),
    "config_file": (None, None, os.devnull, None),
    "credentials_file": (None, None, os.devnull, None),
    "defaults_mode": (None, None, "legacy", None),
}
# s3fs splits larger writes into parts, and a write in parts could not carry our conditions.
_MAX_PUT_BYTES = 5 * 2**30
_ENCRYPTION_REMEDY = "if the policy demands an encryption header, set --server-side-encryption"


@dataclass(slots=True)
class _Call:
    """The state of one call of the client, for the handler that sends the call's requests."""

    uri: str
    access: S3Access
    meter: Meter
    expected_bytes: int
    filesystem: Any
    client: Any
    response: Response = field(init=False)
    """The latest answer, since s3fs passes on no headers."""


_current_call: ContextVar[_Call] = ContextVar("current_call")


class _FileSystem(S3FileSystem):  # type: ignore[misc]
    cachable = False
    retries = 1

    def split_path(self, path: str) -> tuple[str, str, None]:
        """Return the bucket and the key as stored; s3fs would cut a key at `?versionId=`."""
        return *split_bucket(path), None


class _Received:
    """An answer in memory, with the parts of aiohttp's response that aiobotocore reads it by."""

    def __init__(self, response: Response) -> None:
        self._file = io.BytesIO(response.data)
        self.raw_headers = [
            (name.encode(), value.encode(errors="replace"))
            for name, value in response.headers.items()
        ]
        self.content = self

    async def read(self, size_bytes: int = -1) -> bytes:
        return self._file.read(size_bytes)

    def close(self) -> None:
        self._file.close()


class S3Client:
    """Single attempts at the calls of a Backend, each with the access to its bucket."""

    def __init__(self, s3_http: S3Http) -> None:
        self._http = s3_http
        self._session = addressing.new_session(session_vars=_NO_LOCAL_SETTINGS)
        self._session.register("before-send.s3", self._send)
        self._filesystems: dict[S3Access, Any] = {}
        self._building = asyncio.Lock()
        self._clients = contextlib.AsyncExitStack()
        self._quotes_etags = True

    async def read(
        self, uri: str, span: Span | None, etag: str | None, meter: Meter, access: S3Access
    ) -> Body:
        request = http.read_request(uri, span, etag)
        async with self._call(uri, meter, access, request.expected_bytes) as call:
            if request.headers:
                # s3fs cannot make a read conditional. The client calls If-Match IfMatch.
                named = {name.replace("-", ""): text for name, text in request.headers.items()}
                answer = await call.client.get_object(**_object(uri, access), **named)
                data = await answer["Body"].read()
            else:
                # In fsspec, a leading underscore marks the asynchronous form of a public method.
                data = await call.filesystem._cat_file(uri)
        return http.body_of(uri, span, call.response._replace(data=data))

    async def stat(self, uri: str, meter: Meter, access: S3Access) -> Entry:
        try:
            # s3fs's `info` would follow the HEAD of a missing key with a LIST.
            async with self._call(uri, meter, access) as call:
                await call.client.head_object(**_object(uri, access))
        except Rejected as error:
            # The answer to a HEAD has no body, so a wrong region and an expired token can both be
            # a bare 400. The same request as a GET fails with the store's explanation.
            if not isinstance(error, WrongRegion) or error.region in ("", access.region):
                await self.read(uri, Span(0, 1), None, meter, access)
            raise
        return http.entry_of(uri, call.response.headers)

    async def region_of(self, uri: str, meter: Meter, access: S3Access) -> str:
        """Return the region of the bucket that holds `uri`, for one HEAD.

        S3 names the region even when it refuses the request, so this needs no permission.
        """
        try:
            async with self._call(uri, meter, access) as call:
                await call.client.head_bucket(Bucket=split_bucket(uri)[0])
        except ObjectError as error:
            if error.region or error.reason in (Reason.DENIED, Reason.MISSING):
                return error.region or access.region
            raise
        return access.region

    async def write(
        self, uri: str, data: bytes, etag: str | None, meter: Meter, access: S3Access
    ) -> str | None:
        if not etag:
            condition = {"IfNoneMatch": "*"} if etag == ABSENT else {}
            return await self._put(uri, data, condition, meter, access)
        if self._quotes_etags:
            try:
                return await self._put(uri, data, {"IfMatch": f'"{etag}"'}, meter, access)
            except ObjectError as error:
                # Some releases of Ceph, and DigitalOcean Spaces, match only an ETag without quotes.
                # Such a store refuses the write although the object still has the expected ETag.
                changed = error.reason is Reason.CHANGED
                if not changed or (await self.stat(uri, meter, access)).etag != etag:
                    raise
        written = await self._put(uri, data, {"IfMatch": etag}, meter, access)
        self._quotes_etags = False
        return written

    async def _put(
        self, uri: str, data: bytes, condition: dict[str, str], meter: Meter, access: S3Access
    ) -> str | None:
        parameters = condition | _encryption(access) | _payer(access)
        # A bucket with Object Lock demands a checksum. MD5 is the only one that every other store
        # knows, and only directory buckets refuse it.
        if not in_directory_bucket(uri):
            digest = hashlib.md5(data, usedforsecurity=False).digest()
            parameters["ContentMD5"] = base64.b64encode(digest).decode()
        try:
            async with self._call(uri, meter, access) as call:
                await call.filesystem._pipe_file(uri, data, chunksize=_MAX_PUT_BYTES, **parameters)
        except ObjectError as error:
            if error.reason is Reason.DENIED and not isinstance(error, Rejected):
                detail = f"{error.detail}; {_ENCRYPTION_REMEDY}"
                raise ObjectError(uri, error.reason, detail) from None
            raise
        return http.plain_etag(call.response.headers.get("ETag"))

    async def delete(self, uri: str, meter: Meter, access: S3Access) -> None:
        async with self._call(uri, meter, access) as call:
            await call.client.delete_object(**_object(uri, access))

    async def list_page(
        self, folder: str, token: str | None, meter: Meter, access: S3Access, *, delimited: bool
    ) -> Page:
        parameters = _object(folder, access)
        parameters["Prefix"] = parameters.pop("Key")
        parameters |= {"Delimiter": "/"} if delimited else {}
        parameters |= {"ContinuationToken": token} if token else {}
        async with self._call(folder, meter, access) as call:
            answer = await call.client.list_objects_v2(**parameters)
        token = answer.get("NextContinuationToken")
        if answer.get("IsTruncated", True) and not token:
            raise ObjectError(folder, Reason.UNAVAILABLE, "broken listing: the page is cut short")
        root = f"s3://{parameters['Bucket']}/"
        return Page(
            sorted(_entry(root, item) for item in answer.get("Contents", ())),
            sorted(root + item["Prefix"] for item in answer.get("CommonPrefixes", ())),
            token if answer.get("IsTruncated", True) else None,
        )

    async def close(self) -> None:
        await self._clients.aclose()

    @contextlib.asynccontextmanager
    async def _call(
        self, uri: str, meter: Meter, access: S3Access, expected_bytes: int = 0
    ) -> AsyncIterator[_Call]:
        """Yield a filesystem and its client, whose every request is charged to `meter`."""
        filesystem = self._filesystems.get(access) or await self._build(access)
        call = _Call(uri, access, meter, expected_bytes, filesystem, await filesystem.get_s3())
        previous = _current_call.set(call)
        try:
            yield call
        except ParamValidationError as error:
            raise ObjectError(uri, Reason.UNSUITABLE, "it names no object") from error
        except (BotoCoreError, ClientError, ResponseParserError, OSError) as error:
            # The libraries' own text can quote the request's headers.
            detail = f"the answer cannot be read ({type(error).__name__})"
            raise ObjectError(uri, Reason.UNAVAILABLE, detail) from None
        finally:
            _current_call.reset(previous)

    async def _build(self, access: S3Access) -> Any:
        async with self._building:
            if access not in self._filesystems:
                filesystem = _filesystem(self._session, access)
                self._clients.push_async_callback((await filesystem.set_session()).close)
                self._filesystems[access] = filesystem
        return self._filesystems[access]

    async def _send(self, request: Any, event_name: str, **_: object) -> Any:
        """Send a request that botocore has signed, and return the answer in botocore's form."""
        call = _current_call.get()
        is_listing = event_name.endswith(".ListObjectsV2")
        kind = cast("Kind", "list" if is_listing else request.method.lower())
        headers = {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            # Waiting for "100 Continue" would cost each write a round trip.
            if name != "Expect"
        }
        data = request.body.read() if hasattr(request.body, "read") else request.body
        call.response = response = await self._http.send(
            http.Request(kind, call.uri, headers, data or None, call.expected_bytes),
            URL(request.url, encoded=True),
            call.access,
            call.meter,
        )
        received = {name.lower(): value for name, value in response.headers.items()}
        return AioAWSResponse(request.url, response.status, received, _Received(response))


def _filesystem(session: Any, access: S3Access) -> Any:
    keys = access.keys
    return _FileSystem(
        session=session,
        asynchronous=True,
        anon=keys is None,
        key=keys and keys.access_key,
        secret=keys and keys.secret_key,
        token=keys and keys.token,
        endpoint_url=access.endpoint,
        requester_pays=access.requester_pays,
        use_listings_cache=False,
        # Otherwise s3fs sends a HEAD before each read, to decide whether to read in parts.
        max_concurrency=1,
        client_kwargs={"region_name": access.region},
        config_kwargs={
            "s3": {"addressing_style": "virtual" if access.virtual_hosting else "path"},
            "retries": {"total_max_attempts": 1},
            # Many stores other than AWS refuse the checksums that botocore sends by default.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        },
    )


def _object(uri: str, access: S3Access) -> dict[str, str]:
    """Return the parameters by which the client names an object."""
    bucket, key = split_bucket(uri)
    return {"Bucket": bucket, "Key": key, **_payer(access)}


def _payer(access: S3Access) -> dict[str, str]:
    return {"RequestPayer": "requester"} if access.requester_pays else {}


def _encryption(access: S3Access) -> dict[str, str]:
    wanted = access.server_side_encryption
    if wanted and wanted.startswith("arn:"):
        return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": wanted}
    return {"ServerSideEncryption": wanted} if wanted else {}


def _entry(bucket_uri: str, item: dict[str, Any]) -> Entry:
    modified = item["LastModified"].isoformat() if "LastModified" in item else None
    etag = http.plain_etag(item.get("ETag"))
    return Entry(bucket_uri + item["Key"], item.get("Size"), etag, modified)
