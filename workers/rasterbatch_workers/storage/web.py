"""Objects behind plain HTTP(S) URLs."""

import os
from functools import partial
from pathlib import Path
from urllib.request import getproxies

import aiohttp
from yarl import URL

from rasterbatch_workers.errors import InputError, ObjectError, Reason
from rasterbatch_workers.storage.backend import Entry, Page
from rasterbatch_workers.storage.http import HttpBackend, Request, entry_of
from rasterbatch_workers.storage.meter import Meter
from rasterbatch_workers.storage.redaction import redact
from rasterbatch_workers.storage.transport import Response, Transport
from rasterbatch_workers.storage.uris import normalise


class WebBackend(HttpBackend):
    """A Backend that, like GDAL, follows redirects, uses .netrc, and can keep a login's cookies."""

    async def send(self, request: Request, meter: Meter) -> Response:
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
            on_redirects=partial(meter.count, request.kind),
        )
        return await self.exchange(request, sending, meter)

    async def stat(self, uri: str, meter: Meter) -> Entry:
        """Ask for one byte, since a signed URL, and many a server, allows no HEAD."""
        try:
            response = await self.send(Request("get", uri, {"Range": "bytes=0-0"}), meter)
        except ObjectError as error:
            if error.reason is not Reason.CORRUPT:
                raise
            return Entry(uri, 0, None, None)  # It has no first byte.
        return entry_of(uri, response.headers)

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page:
        raise InputError(
            f"{redact(folder)} cannot be listed over HTTP; name its files in a manifest"
        )


def _environment_matters() -> bool:
    """aiohttp's search for proxies and logins costs two thread switches per request."""
    netrc = Path(normalise(os.environ.get("NETRC", "~/.netrc")))
    return bool(getproxies().keys() - {"no"}) or netrc.is_file()
