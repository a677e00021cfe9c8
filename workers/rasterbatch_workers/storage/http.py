"""What S3 and plain URLs share: requests over aiohttp, counted and classified."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import aiohttp

from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.storage import retry
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Span
from rasterbatch_workers.storage.meter import Kind, Meter
from rasterbatch_workers.storage.transport import Response, Transport

_METHODS = {"list": "GET", "get": "GET", "head": "HEAD", "put": "PUT", "delete": "DELETE"}
_RANGE_START = re.compile(r"\D*(\d+)")

Sending = Callable[[], Awaitable[Response]]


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
        self._transport: Transport | None = None

    @abstractmethod
    async def send(self, request: Request, meter: Meter) -> Response:
        """Send one request and return its answer, if that is a success."""

    async def exchange(self, request: Request, sending: Sending, meter: Meter) -> Response:
        """Make the call that `sending` begins, on behalf of `request`."""
        meter.charge(request.kind, request.expected_bytes)
        try:
            response = await sending()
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
        if not 200 <= response.status < 300:
            text = response.data.decode(errors="replace")
            raise retry.classify(request.uri, response.status, response.headers, text)
        meter.note(bytes_read=len(response.data))
        return response

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body:
        headers = {"If-Match": f'"{etag}"'} if etag and not etag.startswith("W/") else {}
        if span:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        expected = span.stop - span.start if span else 0
        request = Request("get", uri, headers, expected_bytes=expected)
        response = await self.send(request, meter)
        data, reply = response.data, response.headers
        size = total_size(reply, len(data))
        start = _RANGE_START.match(reply.get("Content-Range", ""))
        if span and not start:
            data = data[span.start : span.stop]  # The server ignored the range.
        if span and (
            len(data) != min(span.stop, size) - span.start
            or (start and int(start[1]) != span.start)
        ):
            raise ObjectError(
                uri, Reason.UNAVAILABLE, "the answer did not hold the range asked for"
            )
        return Body(data, size, plain_etag(reply.get("ETag")))

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        headers = {"If-Match": f'"{etag}"'} if etag else {}
        if etag == ABSENT:
            headers["If-None-Match"] = "*"
        response = await self.send(Request("put", uri, headers, data=data), meter)
        return plain_etag(response.headers.get("ETag"))

    async def delete(self, uri: str, meter: Meter) -> None:
        await self.send(Request("delete", uri, {}), meter)

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()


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
