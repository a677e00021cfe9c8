"""What S3 and plain URLs share: requests over aiohttp, counted and classified."""

import contextlib
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import aiohttp
from aiohttp.abc import AbstractCookieJar

from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.storage import retry
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Span
from rasterbatch_workers.storage.meter import Kind, Meter

_METHODS = {"list": "GET", "get": "GET", "head": "HEAD", "put": "PUT", "delete": "DELETE"}
_MAX_CONNECTIONS = 512

Reply = tuple[bytes, Mapping[str, str]]
Sending = Callable[[], contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]]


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


class HttpBackend(ABC):
    """Most of a Backend, over one pool of connections."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    @abstractmethod
    async def send(self, request: Request, meter: Meter) -> Reply:
        """Send one request and return the body and headers of a successful answer."""

    async def exchange(self, request: Request, sending: Sending, meter: Meter) -> Reply:
        """Make the call that `sending` begins, on behalf of `request`."""
        meter.charge(request.kind, request.expected_bytes)
        try:
            async with sending() as response:
                if response.history:
                    meter.count(request.kind, len(response.history))
                data = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            meter.count(request.kind, -1)
            raise retry.unreachable(request.uri, str(error)) from None
        except aiohttp.ClientHttpProxyError as error:
            meter.count(request.kind, -1)
            raise retry.unreachable(request.uri, f"the proxy said HTTP {error.status}") from None
        except aiohttp.TooManyRedirects as error:
            meter.count(request.kind, len(error.history) - 1)
            raise ObjectError(request.uri, Reason.DENIED, "it redirects without end") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            # aiohttp's own text can quote the request's headers.
            detail = f"the transfer broke off ({type(error).__name__})"
            raise ObjectError(request.uri, Reason.UNAVAILABLE, detail) from None
        if response.status >= 300:
            text = data.decode(errors="replace")
            raise retry.classify(request.uri, response.status, response.headers, text)
        meter.note(bytes_read=len(data))
        return data, response.headers

    def connect(
        self, cookies: AbstractCookieJar, *, ca_bundle: str | None = None, trust_env: bool = False
    ) -> aiohttp.ClientSession:
        trust = ssl.create_default_context(cafile=ca_bundle) if ca_bundle else True
        self._session = aiohttp.ClientSession(
            # S3 closes connections that idle for 20 s.
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS, keepalive_timeout=12, ssl=trust),
            timeout=aiohttp.ClientTimeout(
                sock_connect=retry.CONNECT_TIMEOUT_S, sock_read=retry.STALL_TIMEOUT_S
            ),
            headers={"User-Agent": "rasterbatch", "Accept-Encoding": "identity"},
            cookie_jar=cookies,
            auto_decompress=False,
            read_bufsize=2**22,
            trust_env=trust_env,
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

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        headers = {"If-Match": f'"{etag}"'} if etag else {}
        if etag == ABSENT:
            headers["If-None-Match"] = "*"
        _, reply = await self.send(Request("put", uri, headers, data=data), meter)
        return plain_etag(reply.get("ETag"))

    async def delete(self, uri: str, meter: Meter) -> None:
        await self.send(Request("delete", uri, {}), meter)

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def entry_of(uri: str, headers: Mapping[str, str]) -> Entry:
    """Return what the headers of an answer say of its object."""
    size, modified = total_size(headers, int(headers.get("Content-Length", 0))), None
    with contextlib.suppress(ValueError):
        modified = parsedate_to_datetime(headers.get("Last-Modified", "")).isoformat()
    return Entry(uri, size, plain_etag(headers.get("ETag")), modified)


def plain_etag(header: str | None) -> str | None:
    """Return an ETag without its quotes."""
    return header.replace('"', "") if header else None


def total_size(headers: Mapping[str, str], body_bytes: int) -> int:
    """Return the size of the whole object that a response is part of."""
    total = headers.get("content-range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else body_bytes
