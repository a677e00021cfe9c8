"""What the object stores and plain URLs share: requests over aiohttp, counted and classified."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.request import getproxies, proxy_bypass

import aiohttp

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.meter import Kind, Meter
from rasterbatch_workers.storage import retry
from rasterbatch_workers.storage.backend import Body, Entry, Span
from rasterbatch_workers.storage.clouds import errors
from rasterbatch_workers.storage.transport import Response

_METHODS = {"list": "GET", "get": "GET", "head": "HEAD", "put": "PUT", "delete": "DELETE"}
_RANGE_START = re.compile(r"\D*(\d+)")


class Request(NamedTuple):
    kind: Kind
    uri: str
    headers: dict[str, str]
    data: bytes | None = None
    expected_bytes: int = 0
    posts: bool = False
    """Whether this is a query that is sent as a POST, although it only reads."""

    @property
    def method(self) -> str:
        return "POST" if self.posts else _METHODS[self.kind]


async def exchange(
    request: Request,
    sending: Callable[[], Awaitable[Response]],
    meter: Meter,
    secrets: Iterable[str | None] = (),
) -> Response:
    """Charge `request` to `meter`, send it by calling `sending`, and return a successful answer.

    Any failure raises an ObjectError, whose text holds none of `secrets`.
    """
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
        raise retry.Rejected(request.uri, Reason.DENIED, "it redirects without end") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        # aiohttp's own text can quote the request's headers.
        detail = f"the transfer broke off ({type(error).__name__})"
        raise ObjectError(request.uri, Reason.UNAVAILABLE, detail) from None
    if not 200 <= response.status < 300:
        text = response.data.decode(errors="replace")
        raise classify(request.uri, response.status, response.headers, text, secrets)
    meter.note(bytes_read=len(response.data))
    return response


def classify(
    uri: str, status: int, headers: Mapping[str, str], body: str, secrets: Iterable[str | None]
) -> ObjectError:
    """Return the error that a failed answer of any store stands for, with none of `secrets`."""
    answer = uri, status, headers, body, tuple(secrets)
    return errors.classify(*answer) or retry.classify(*answer)


def read_request(uri: str, span: Span | None, etag: str | None) -> Request:
    """Return a GET for an object or a span, which succeeds only if the object still has `etag`."""
    headers = {"If-Match": f'"{etag}"'} if etag and not etag.startswith("W/") else {}
    if span:
        headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
    return Request("get", uri, headers, expected_bytes=span.stop - span.start if span else 0)


def body_of(uri: str, span: Span | None, response: Response) -> Body:
    """Return the bytes of `span`, or raise ObjectError if the answer holds other bytes."""
    data, headers = response.data, response.headers
    size = total_size(headers, len(data))
    start = _RANGE_START.match(headers.get("Content-Range", ""))
    if span and not start:
        data = data[span.start : span.stop]  # The server ignored the range.
    if span and (
        len(data) != min(span.stop, size) - span.start or (start and int(start[1]) != span.start)
    ):
        raise ObjectError(uri, Reason.UNAVAILABLE, "the answer did not hold the range asked for")
    return Body(data, size, version_of(uri, headers))


def entry_of(uri: str, headers: Mapping[str, str]) -> Entry:
    """Return an object's size, ETag and time of modification from the headers of an answer."""
    size, modified = total_size(headers, int(headers.get("Content-Length", 0))), None
    with contextlib.suppress(ValueError):
        modified = parsedate_to_datetime(headers.get("Last-Modified", "")).isoformat()
    return Entry(uri, size, plain_etag(headers.get("ETag")), modified)


def version_of(uri: str, headers: Mapping[str, str]) -> str | None:
    """Return the version that an answer names: the generation on GCS, and else the ETag."""
    if uri.startswith("gs://"):
        return headers.get("x-goog-generation")
    return plain_etag(headers.get("etag"))


def proxy_for(scheme: str, authority: str) -> str | None:
    """Return the proxy that the environment names for a host.

    aiohttp's own search would also add a login from .netrc, which a signed request cannot carry.
    """
    proxy = None if proxy_bypass(authority) else getproxies().get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def plain_etag(header: str | None) -> str | None:
    """Return an ETag without its quotes."""
    return header.replace('"', "") if header else None


def total_size(headers: Mapping[str, str], body_bytes: int) -> int:
    """Return the size of the whole object that a response is part of."""
    total = headers.get("content-range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else body_bytes
