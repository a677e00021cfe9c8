"""Objects behind plain HTTP(S) URLs."""

import os
from functools import partial
from pathlib import Path
from urllib.request import getproxies

import aiohttp
from yarl import URL

from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import normalise
from rasterbatch_workers.storage import http
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Page, Span
from rasterbatch_workers.storage.http import Request
from rasterbatch_workers.storage.transport import Response, Transport


class WebBackend:
    """A Backend that, like GDAL, follows redirects, uses .netrc, and can keep a login's cookies."""

    def __init__(self) -> None:
        self._transport: Transport | None = None

    async def send(self, request: Request, meter: Meter, *, secret: str | None = None) -> Response:
        """Send one request and return its answer, if that is a success.

        A request with a `secret` in its headers follows no redirect, because aiohttp would pass
        that header on to any host. Nor does a POST, which aiohttp would repeat without its body.
        """
        self._transport = self._transport or Transport(
            aiohttp.CookieJar(unsafe=True), trust_env=_environment_matters()
        )
        url = URL(request.uri.replace(" ", "%20"), encoded=request.uri.isascii())
        sending = partial(
            self._transport.request,
            request.method,
            url,
            request.headers,
            request.data,
            on_redirects=None if secret or request.posts else partial(meter.count, request.kind),
        )
        return await http.exchange(request, sending, meter, [secret])

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body:
        # Azure sends an anonymous reader an ETag without quotes, and then refuses an If-Match with
        # them. So no condition is sent, and the store compares the ETag of each answer instead.
        return http.body_of(uri, span, await self.send(http.read_request(uri, span, None), meter))

    async def stat(self, uri: str, meter: Meter) -> Entry:
        """Ask for one byte, because signed URLs and many servers do not allow HEAD."""
        try:
            response = await self.send(Request("get", uri, {"Range": "bytes=0-0"}), meter)
        except ObjectError as error:
            if error.reason is not Reason.CORRUPT:
                raise
            return Entry(uri, 0, None, None)  # The range was refused, so the object is empty.
        return http.entry_of(uri, response.headers)

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        headers = {"If-Match": f'"{etag}"'} if etag else {}
        if etag == ABSENT:
            headers["If-None-Match"] = "*"
        response = await self.send(Request("put", uri, headers, data), meter)
        return http.plain_etag(response.headers.get("ETag"))

    async def delete(self, uri: str, meter: Meter) -> None:
        await self.send(Request("delete", uri, {}), meter)

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page:
        raise InputError(
            f"{redact(folder)} cannot be listed over HTTP; name its files in a manifest"
        )

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()


def _environment_matters() -> bool:
    """Return whether the environment names a proxy or has a .netrc file.

    aiohttp's search for both costs two thread switches per request, so it is otherwise turned off.
    """
    netrc = Path(normalise(os.environ.get("NETRC", "~/.netrc")))
    return bool(getproxies().keys() - {"no"}) or netrc.is_file()
