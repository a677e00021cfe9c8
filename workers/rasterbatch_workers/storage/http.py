"""Objects behind plain HTTP(S) URLs; also the transport of the S3 backend."""

import ssl
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.request import getproxies

import aiohttp
from yarl import URL

from rasterbatch_workers.errors import InputError, ObjectError, Reason
from rasterbatch_workers.storage import retry
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Page, Span
from rasterbatch_workers.storage.meter import Kind, Meter
from rasterbatch_workers.storage.uris import redact

_METHODS = {"list": "GET", "get": "GET", "head": "HEAD", "put": "PUT", "delete": "DELETE"}
_MAX_CONNECTIONS = 512


class Request(NamedTuple):
    kind: Kind
    uri: str
    headers: dict[str, str]
    query: str = ""
    data: bytes | None = None
    expected_bytes: int = 0

    @property
    def method(self) -> str:
        return _METHODS[self.kind]


class HttpBackend:
    """A Backend that speaks HTTP through one pool of connections."""

    follows_redirects = True

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self.ca_bundle: str | None = None

    async def send(self, request: Request, meter: Meter) -> tuple[bytes, Mapping[str, str]]:
        """Send one request and return the body and headers of a successful answer."""
        url = URL(request.uri.replace(" ", "%20"), encoded=request.uri.isascii())
        return await self.exchange(request, url, request.headers, meter)

    async def exchange(
        self, request: Request, url: URL, headers: Mapping[str, str], meter: Meter
    ) -> tuple[bytes, Mapping[str, str]]:
        session = self._session or self._connect()
        meter.charge(request.kind, request.expected_bytes)
        try:
            async with session.request(
                request.method,
                url,
                headers=headers,
                data=request.data,
                allow_redirects=self.follows_redirects,
                proxy=self.proxy(url),
            ) as response:
                if response.history:
                    meter.count(request.kind, len(response.history))
                data = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            meter.count(request.kind, -1)
            raise retry.unreachable(request.uri, str(error)) from None
        except aiohttp.ClientHttpProxyError as error:
            meter.count(request.kind, -1)
            raise retry.unreachable(request.uri, f"the proxy said HTTP {error.status}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            # aiohttp's own text can quote the request's headers.
            detail = f"the transfer broke off ({type(error).__name__})"
            raise ObjectError(request.uri, Reason.UNAVAILABLE, detail) from None
        if response.status >= 300:
            text = data.decode(errors="replace")
            raise retry.classify(request.uri, response.status, response.headers, text)
        meter.note(bytes_read=len(data))
        return data, response.headers

    def proxy(self, url: URL) -> str | None:
        """Return None, since a redirect may need another: aiohttp looks each hop's up."""
        return None

    def _connect(self) -> aiohttp.ClientSession:
        trust = ssl.create_default_context(cafile=self.ca_bundle) if self.ca_bundle else True
        self._session = aiohttp.ClientSession(
            # S3 closes connections that idle for 20 s.
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS, keepalive_timeout=12, ssl=trust),
            timeout=aiohttp.ClientTimeout(
                sock_connect=retry.CONNECT_TIMEOUT_S, sock_read=retry.STALL_TIMEOUT_S
            ),
            headers={"User-Agent": "rasterbatch", "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=2**22,
            # Looking proxies up costs a thread switch per request.
            trust_env=self.follows_redirects and bool(getproxies().keys() - {"no"}),
        )
        # aiohttp would silently repeat a request on a dropped connection, uncounted.
        self._session._retry_connection = False
        return self._session

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body:
        headers = {"If-Match": f'"{etag}"'} if etag and not etag.startswith("W/") else {}
        if span:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        expected = span.stop - span.start if span else 0
        data, reply = await self.send(Request("get", uri, headers, expected_bytes=expected), meter)
        size = total_size(reply, len(data))
        if span and "Content-Range" not in reply:
            data = data[span.start : span.stop]  # The server ignored the range.
        if span and len(data) != min(span.stop, size) - span.start:
            raise ObjectError(
                uri, Reason.UNAVAILABLE, "the answer did not hold the range asked for"
            )
        return Body(data, size, plain_etag(reply.get("ETag")))

    async def stat(self, uri: str, meter: Meter) -> Entry:
        _, reply = await self.send(Request("head", uri, {}), meter)
        length, time = reply.get("Content-Length"), reply.get("Last-Modified")
        modified = parsedate_to_datetime(time).isoformat() if time else None
        return Entry(uri, int(length) if length else None, plain_etag(reply.get("ETag")), modified)

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        headers = {"If-Match": f'"{etag}"'} if etag else {}
        if etag == ABSENT:
            headers["If-None-Match"] = "*"
        _, reply = await self.send(Request("put", uri, headers, data=data), meter)
        return plain_etag(reply.get("ETag"))

    async def delete(self, uri: str, meter: Meter) -> None:
        await self.send(Request("delete", uri, {}), meter)

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page:
        raise InputError(
            f"{redact(folder)} cannot be listed over HTTP; name its files in a manifest"
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def plain_etag(header: str | None) -> str | None:
    """Return an ETag without its quotes."""
    return header.replace('"', "") if header else None


def total_size(headers: Mapping[str, str], body_bytes: int) -> int:
    """Return the size of the whole object that a response is part of."""
    total = headers.get("content-range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else body_bytes
