"""Sending signed requests to S3. Ranged GETs and listing pages bypass aiobotocore's client.

That client spends several times as much CPU on a request as aiohttp does. So ranges of pixels and
pages of a listing go straight to the address that botocore resolved, signed by botocore's signer.
"""

import functools
import time
from collections.abc import Mapping
from urllib.parse import quote, urlencode

from aiohttp import DummyCookieJar
from yarl import URL

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.uris import split_bucket
from rasterbatch_workers.storage import http
from rasterbatch_workers.storage.backend import Body, Page, Span
from rasterbatch_workers.storage.http import Request
from rasterbatch_workers.storage.s3.access import S3Access
from rasterbatch_workers.storage.s3.pages import parse_page
from rasterbatch_workers.storage.transport import Response, Transport

PAGE_KEYS = 1000


class S3Http:
    """One pool of connections to S3. Each method makes a single attempt."""

    def __init__(self) -> None:
        self._transport: Transport | None = None
        self._proxy_for = functools.cache(http.proxy_for)

    async def send(self, request: Request, url: URL, access: S3Access, meter: Meter) -> Response:
        """Send a request whose headers are signed already, and return its answer if it succeeds."""
        self._transport = self._transport or Transport(DummyCookieJar(), ca_bundle=access.ca_bundle)
        sending = functools.partial(
            self._transport.request,
            request.method,
            url,
            request.headers,
            request.data,
            proxy=self._proxy_for(url.scheme, url.raw_authority),
        )
        return await http.exchange(request, sending, meter, access.secrets)

    async def read(
        self, uri: str, span: Span, etag: str | None, meter: Meter, access: S3Access
    ) -> Body:
        url, signature = _signed_object(uri, access, int(time.time()))
        request = http.read_request(uri, span, etag)
        request.headers.update(signature)
        return http.body_of(uri, span, await self.send(request, url, access, meter))

    async def list_page(
        self,
        prefix: str,
        meter: Meter,
        access: S3Access,
        *,
        start_after: str | None,
        token: str | None,
        delimited: bool,
    ) -> Page:
        query = {"list-type": "2", "encoding-type": "url", "max-keys": str(PAGE_KEYS)}
        if token:
            query["continuation-token"] = token
        elif start_after and (after := split_bucket(start_after)[1]):
            query["start-after"] = after
        if delimited:
            query["delimiter"] = "/"
        page = await self._page(prefix, query, meter, access)
        has_several = len(page.entries) + len(page.folders) > 1
        if page.may_end_early and has_several and page.entries == sorted(page.entries):
            # A shorter page comes with a token, and a listing continued by tokens is complete.
            shorter = await self._page(prefix, query | {"max-keys": "1"}, meter, access)
            return shorter if shorter.token else page
        return page

    async def _page(
        self, prefix: str, query: dict[str, str], meter: Meter, access: S3Access
    ) -> Page:
        bucket, key = split_bucket(prefix)
        path = "/" if access.virtual_hosting else ""
        target = f"{path}?{urlencode(query | {'prefix': key}, quote_via=quote)}"
        url, headers = _signed(bucket, target, access)
        response = await self.send(Request("list", prefix, dict(headers)), url, access, meter)
        try:
            page = parse_page(response.data, f"s3://{bucket}/")
        except ValueError as error:
            # S3 can send status 200 and then fail part of the way through the page.
            raise ObjectError(prefix, Reason.UNAVAILABLE, f"broken listing: {error}") from error
        # Asked to start inside `a/`, MinIO (seen in RELEASE.2025-01-20) first walks siblings such
        # as `a-b/`. If the siblings fill a page, MinIO answers that the listing ends there. A proxy
        # can hide that a store is MinIO, so such a last page is trusted only from AWS.
        if "start-after" in query and not page.token:
            is_aws = response.headers.get("Server") == "AmazonS3"
            return Page(page.entries, page.folders, None, may_end_early=not is_aws)
        return page

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()


@functools.lru_cache(maxsize=4)
def _signed_object(uri: str, access: S3Access, _second: int) -> tuple[URL, Mapping[str, str]]:
    """Return the URL of an object, and the headers that authorise any GET of it.

    Range and If-Match are left unsigned, as with a presigned URL, so that the ranges that are
    asked for within one second share a signature.
    """
    bucket, key = split_bucket(uri)
    return _signed(bucket, "/" + quote(key, safe="/~"), access)


def _signed(bucket: str, target: str, access: S3Access) -> tuple[URL, Mapping[str, str]]:
    """Return the URL and the headers of a GET of `target`, an encoded path and query."""
    if access.virtual_hosting:
        url = access.endpoint.replace("://", f"://{bucket}.", 1) + target
    else:
        url = f"{access.endpoint}/{bucket}{target}"
    parsed = URL(url, encoded=True)
    # Without this header, the signer spends a fifth of its time on finding the host in the URL.
    headers = {"Host": parsed.host_port_subcomponent or ""}
    if access.requester_pays:
        headers["x-amz-request-payer"] = "requester"
    if access.keys:
        # Reading a public bucket needs none of botocore, which takes 0.1 s to import.
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest("GET", url, headers)
        S3SigV4Auth(access.keys, "s3", access.region).add_auth(request)
        headers = dict(request.headers.items())
    return parsed, headers
