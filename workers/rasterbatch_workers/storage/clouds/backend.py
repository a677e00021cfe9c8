"""What the backends of Google Cloud Storage and Azure share.

gcsfs and adlfs find the endpoint and the credentials, but do not send the requests. Both libraries
retry by themselves in ways that cannot be counted, and neither offers a read that is pinned to a
version and also reports the size of the object.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping

from aiohttp import DummyCookieJar
from yarl import URL

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.storage import http
from rasterbatch_workers.storage.backend import Page
from rasterbatch_workers.storage.clouds.access import Authorizer
from rasterbatch_workers.storage.clouds.blobs import signatures_in
from rasterbatch_workers.storage.http import Request
from rasterbatch_workers.storage.transport import Response, Transport


class CloudBackend(ABC):
    """Part of a Backend whose requests are authorised by a token or a shared access signature."""

    def __init__(self, authorizer: Authorizer) -> None:
        self.authorizer = authorizer
        self._transport = Transport(DummyCookieJar())
        self._proxy_for = functools.cache(http.proxy_for)

    @abstractmethod
    async def list_page(
        self, prefix: str, meter: Meter, *, token: str | None, delimited: bool
    ) -> Page:
        """Return one page of the URIs that start with `prefix`, for one request."""

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page:
        return await self.list_page(folder, meter, token=token, delimited=True)

    async def close(self) -> None:
        await self._transport.close()
        await self.authorizer.close()

    async def _send(self, request: Request, method: str, target: str, meter: Meter) -> Response:
        """Send a request for `target`, which is an encoded path and query under the endpoint."""
        access = await self.authorizer.access(request.uri, meter)
        if access.sas:
            target += ("&" if "?" in target else "?") + access.sas
        url = URL(access.endpoint + target, encoded=True)
        headers = dict(request.headers)
        if access.token:
            headers["Authorization"] = f"Bearer {access.token}"
        if access.billing_project:
            headers["x-goog-user-project"] = access.billing_project
        proxy = self._proxy_for(url.scheme, url.raw_authority)
        sending = functools.partial(
            self._transport.request, method, url, headers, request.data, proxy=proxy
        )
        secrets = access.token, *signatures_in(access.sas)
        try:
            return await http.exchange(request, sending, meter, secrets)
        except ObjectError as error:
            raise self.authorizer.explain(error, access) from None


def present(parameters: Mapping[str, str | None]) -> dict[str, str]:
    """Return the query parameters that have a value."""
    return {name: value for name, value in parameters.items() if value}


def broken_answer(uri: str, error: Exception) -> ObjectError:
    """Return the error for a successful answer whose body cannot be understood."""
    return ObjectError(uri, Reason.UNAVAILABLE, f"the answer is broken ({type(error).__name__})")
