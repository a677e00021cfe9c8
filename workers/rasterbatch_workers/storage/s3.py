"""S3 over aiohttp, aiobotocore's transport, without the CPU that its client costs per request."""

import time
from functools import cache, lru_cache, partial
from urllib.parse import quote, urlencode
from urllib.request import getproxies, proxy_bypass

from aiohttp import DummyCookieJar
from yarl import URL

from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.storage import minio
from rasterbatch_workers.storage.access import AccessSource, Keys, S3Access
from rasterbatch_workers.storage.backend import Entry, Page
from rasterbatch_workers.storage.http import HttpBackend, Request, entry_of
from rasterbatch_workers.storage.meter import Meter
from rasterbatch_workers.storage.retry import WrongRegion
from rasterbatch_workers.storage.s3_pages import parse_page
from rasterbatch_workers.storage.signing import signed
from rasterbatch_workers.storage.transport import Response, Transport
from rasterbatch_workers.storage.uris import split_bucket


class S3Backend(HttpBackend):
    """A Backend for S3 and the stores that speak its protocol."""

    _latest: S3Access

    def __init__(self, source: AccessSource) -> None:
        super().__init__()
        self._source = source
        self._regions: dict[str, str] = {}
        self._expired: Keys | None = None
        self._is_minio = False
        self._proxies = cache(_proxy)

    async def access(self, uri: str) -> S3Access:
        """Return the access to the bucket of `uri`, with what earlier failures taught."""
        expired, self._expired = self._expired, None
        self._latest = await self._source(expired)
        return self.latest_access(uri)

    def latest_access(self, uri: str) -> S3Access:
        """Return what `access` last found; safe on any thread."""
        region = self._regions.get(split_bucket(uri)[0]) if self._regions else None
        return self._latest.in_region(region) if region else self._latest

    def learn(self, error: ObjectError, used: S3Access) -> None:
        """Take note of a failure that the next attempt can avoid."""
        if isinstance(error, WrongRegion):
            self._regions[split_bucket(error.uri)[0]] = error.detail
        elif error.reason is Reason.EXPIRED_CREDENTIALS:
            self._expired = used.keys

    async def send(self, request: Request, meter: Meter) -> Response:
        access = await self.access(request.uri)
        self._transport = self._transport or Transport(DummyCookieJar(), ca_bundle=access.ca_bundle)
        if request.kind == "get":
            url, headers = _addressed_get(request.uri, access, int(time.time()))
            headers = headers | request.headers
        else:
            url, headers = _addressed(request, access)
        proxy = self._proxies(url.scheme, url.raw_authority)
        if request.method == "GET" and not proxy:
            sending = partial(self._transport.plain_get, url, headers)
        else:
            sending = partial(
                self._transport.request, request.method, url, headers, request.data, proxy=proxy
            )
        try:
            return await self.exchange(request, sending, meter)
        except ObjectError as error:
            self.learn(error, access)
            raise

    async def stat(self, uri: str, meter: Meter) -> Entry:
        response = await self.send(Request("head", uri, {}), meter)
        return entry_of(uri, response.headers)

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page:
        return await self.list_page(folder, meter, token=token, delimited=True)

    async def list_page(
        self,
        prefix: str,
        meter: Meter,
        *,
        start_after: str | None = None,
        token: str | None = None,
        delimited: bool = False,
    ) -> Page:
        bucket, key = split_bucket(prefix)
        query = {"list-type": "2", "encoding-type": "url", "prefix": key}
        if token:
            query["continuation-token"] = token
        elif start_after and (after := split_bucket(start_after)[1]):
            query["start-after"] = after
        if delimited:
            query["delimiter"] = "/"
        request = Request("list", prefix, {}, urlencode(query, quote_via=quote))
        response = await self.send(request, meter)
        try:
            page = parse_page(response.data.decode(), f"s3://{bucket}/")
        except ValueError as error:
            # S3 can send status 200 and then fail part of the way through the page.
            raise ObjectError(prefix, Reason.UNAVAILABLE, f"broken listing: {error}") from error
        self._is_minio = self._is_minio or minio.is_minio(response.headers, page.token)
        if self._is_minio and "start-after" in query and not page.token:
            resume = minio.token_after(query["start-after"])
            return await self.list_page(prefix, meter, token=resume, delimited=delimited)
        return page


def _proxy(scheme: str, authority: str) -> str | None:
    """aiohttp's own search would also add a login from .netrc, which a signature rules out."""
    proxy = None if proxy_bypass(authority) else getproxies().get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _addressed(request: Request, access: S3Access) -> tuple[URL, dict[str, str]]:
    """Return the URL of a request, and its headers with their signature."""
    bucket, key = split_bucket(request.uri)
    path = "" if request.kind == "list" else quote(key, safe="/~")
    if access.hosts_virtually(bucket):
        url = access.endpoint.replace("://", f"://{bucket}.", 1) + "/" + path
    else:
        url = f"{access.endpoint}/{quote(bucket, safe='')}" + (f"/{path}" if path else "")
    url += f"?{request.query}" if request.query else ""
    headers = request.headers
    if access.requester_pays:
        headers = headers | {"x-amz-request-payer": "requester"}
    if access.keys:
        headers = signed(request.method, url, headers, request.data, access.keys, access.region)
    return URL(url, encoded=True), headers


@lru_cache(maxsize=4)
def _addressed_get(uri: str, access: S3Access, _second: int) -> tuple[URL, dict[str, str]]:
    """Range and If-Match go unsigned, as with a presigned URL, so ranges can share a signature."""
    return _addressed(Request("get", uri, {}), access)
