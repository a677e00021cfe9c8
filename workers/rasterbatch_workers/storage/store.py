"""Reading and writing on any store: routing by URI, retries and counts."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Self, TypeVar, cast

from rasterbatch_workers.core.errors import ObjectError, Reason, overwritten
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.uris import in_directory_bucket, is_azure, is_cloud, is_web, scheme
from rasterbatch_workers.storage import retry
from rasterbatch_workers.storage.backend import Backend, Body, Entry, Page, Span
from rasterbatch_workers.storage.clouds.access import Authorizer, CloudOptions
from rasterbatch_workers.storage.clouds.planetary_hrefs import is_planetary_href
from rasterbatch_workers.storage.local import LocalBackend
from rasterbatch_workers.storage.s3.access import AccessResolver, AccessSource

if TYPE_CHECKING:
    from rasterbatch_workers.storage.clouds.backend import CloudBackend
    from rasterbatch_workers.storage.filesystems import FsspecBackend
    from rasterbatch_workers.storage.http import Request
    from rasterbatch_workers.storage.s3.backend import S3Backend
    from rasterbatch_workers.storage.web import WebBackend

T = TypeVar("T")
_CLOUD_BACKENDS = ("gs", "az", "planetary-computer")


def lists_in_order(uri: str) -> bool:
    """Return whether `Store.list_page` can start after a given key under `uri`."""
    # Directory buckets list in no order, and cannot start after a given key.
    return uri.startswith("s3://") and not in_directory_bucket(uri)


def lists_flat(uri: str) -> bool:
    """Return whether `Store.descendants` serves `uri`, in one request per page of keys."""
    return scheme(uri) in ("s3", "gs", "az", "abfs", "abfss", "oss") and not lists_in_order(uri)


class Connections:
    """The backends of one event loop, each imported and built when first needed."""

    def __init__(self, source: AccessSource, clouds: CloudOptions | None = None) -> None:
        """Without `clouds`, GCS and Azure follow the options that `source` has for S3."""
        if clouds is None and isinstance(source, AccessResolver):
            given = source.options
            clouds = CloudOptions(anonymous=given.anonymous, requester_pays=given.requester_pays)
        self.clouds = clouds or CloudOptions()
        self.source = source
        self._backends: dict[str, Backend] = {}
        self.reached = False
        """Whether any remote store has returned data yet."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for backend in self._backends.values():
            await backend.close()

    @property
    def s3(self) -> "S3Backend":
        return cast("S3Backend", self.backend("s3://"))

    def backend(self, uri: str) -> Backend:
        name = self._backend_name(uri)
        if name not in self._backends:
            self._backends[name] = self._build(name)
        return self._backends[name]

    def authorizer(self, uri: str) -> Authorizer | None:
        """Return the Authorizer for a URI on GCS, Azure or Planetary Computer, or else None."""
        if self._backend_name(uri) not in _CLOUD_BACKENDS:
            return None
        return cast("CloudBackend", self.backend(uri)).authorizer

    def gdal_may_have_login(self, uri: str) -> bool:
        """Return whether GDAL may be able to read an object that was denied to our own client."""
        authorizer = self.authorizer(uri)
        if authorizer and scheme(uri) == "gs":
            return authorizer.latest(uri).gdal_signs
        return is_web(uri) and not authorizer

    def _backend_name(self, uri: str) -> str:
        name = scheme(uri)
        if name == "https" and is_planetary_href(uri, self.clouds.planetary_accounts):
            return "planetary-computer"
        return "az" if is_azure(uri) else name

    def _build(self, name: str) -> Backend:
        if not name:
            return LocalBackend()
        if name == "s3":
            from rasterbatch_workers.storage.s3.backend import S3Backend

            return S3Backend(self.source)
        if name in ("http", "https"):
            from rasterbatch_workers.storage.web import WebBackend

            return WebBackend()
        if name == "gs":
            from rasterbatch_workers.storage.clouds.gcs import GcsBackend

            return GcsBackend(self.clouds)
        if name == "az":
            from rasterbatch_workers.storage.clouds.azure import AzureBackend
            from rasterbatch_workers.storage.clouds.azure_accounts import AzureAuthorizer

            return AzureBackend(AzureAuthorizer(self.clouds))
        if name == "planetary-computer":
            from rasterbatch_workers.storage.clouds.planetary_computer import PlanetaryBackend

            return PlanetaryBackend()
        from rasterbatch_workers.storage.filesystems import FsspecBackend

        return FsspecBackend()


class Store:
    """Reads and writes any full URI, and charges every attempt to one meter.

    Calls raise ObjectError once the retry policy gives up, and BudgetSpent at the meter's limit.
    """

    def __init__(
        self,
        connections: Connections,
        meter: Meter,
        on_failure: Callable[[ObjectError], None] | None = None,
    ) -> None:
        self.connections = connections
        self.meter = meter
        self._on_failure = on_failure

    def backoff_s(self, error: ObjectError, attempts: int) -> float:
        """Count a failed attempt and return the wait before the next, or raise `error`."""
        if self._on_failure:
            self._on_failure(error)
        delay_s = retry.delay_s(error, attempts, reached_before=self.connections.reached)
        throttled = error.reason is Reason.THROTTLED
        self.meter.note(retries=delay_s is not None, throttles=throttled)
        if delay_s is None:
            raise error
        return delay_s

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `attempt`, which is made as often as the retry policy allows."""
        for attempts in itertools.count(1):
            try:
                result = await attempt()
            except ObjectError as error:
                await asyncio.sleep(self.backoff_s(error, attempts))
            else:
                self.connections.reached |= self.meter.usage.bytes_read > 0
                return result
        raise AssertionError("unreachable")

    async def authorize(self, uri: str) -> None:
        """Make sure that `Connections.authorizer` has a current token for GDAL to read `uri`."""
        if authorizer := self.connections.authorizer(uri):
            await self.retrying(partial(authorizer.access, uri, self.meter))

    async def read(self, uri: str, span: Span | None = None, *, etag: str | None = None) -> Body:
        """Return an object, or the part of `span` that it has, in one GET.

        With `etag`, any other version is an ObjectError with the reason `changed`.
        """
        backend = self.connections.backend(uri)
        body = await self.retrying(lambda: backend.read(uri, span, etag, self.meter))
        if etag and body.etag and body.etag != etag:
            raise overwritten(uri)
        return body

    async def ask(self, request: "Request") -> bytes:
        """Return the answer of a web API to a request that changes nothing, and can be repeated."""
        backend = cast("WebBackend", self.connections.backend("http://"))
        return (await self.retrying(lambda: backend.send(request, self.meter))).data

    async def stat(self, uri: str) -> Entry:
        """Return an object's size and version, in one request."""
        backend = self.connections.backend(uri)
        return await self.retrying(lambda: backend.stat(uri, self.meter))

    async def write(self, uri: str, data: bytes, *, etag: str | None = None) -> str | None:
        """Write an object atomically and return its ETag.

        With `etag`, or ABSENT, write only over that version; otherwise the reason is `changed`.
        """
        backend = self.connections.backend(uri)
        return await self.retrying(lambda: backend.write(uri, data, etag, self.meter))

    async def delete(self, uri: str) -> None:
        """Remove an object if it exists."""
        backend = self.connections.backend(uri)
        await unless_missing(self.retrying(lambda: backend.delete(uri, self.meter)))

    async def children(self, folder: str) -> Page:
        """Return a folder's own objects and subfolders, on any store. A missing folder is empty."""
        folder = folder.removesuffix("/") + "/"
        backend = self.connections.backend(folder)
        entries: list[Entry] = []
        folders: list[str] = []
        token: str | None = None

        def next_page() -> Awaitable[Page]:
            return backend.children(folder, token, self.meter)

        while page := await unless_missing(self.retrying(next_page)):
            entries += page.entries
            folders += page.folders
            if not (token := page.token):
                break
        if token:
            raise ObjectError(folder, Reason.UNAVAILABLE, "a later page of its listing is missing")
        return Page(entries, folders, None)

    async def descendants(self, folder: str) -> list[Entry]:
        """Return the objects at every depth under a folder, which ends in "/"."""
        if is_cloud(folder):
            page = await self.list_page(folder)
            entries = page.entries
            while page.token:
                page = await self.list_page(folder, token=page.token)
                entries += page.entries
            return entries
        backend = cast("FsspecBackend | S3Backend", self.connections.backend(folder))
        found = self.retrying(lambda: backend.descendants(folder, self.meter))
        return await unless_missing(found) or []

    async def list_page(
        self,
        prefix: str,
        *,
        start_after: str | None = None,
        token: str | None = None,
        delimited: bool = False,
    ) -> Page:
        """Return one page of the URIs that start with `prefix` and sort after `start_after`.

        GCS and Azure are listed from the start of the prefix, so they take no `start_after`.
        """
        if is_cloud(prefix):
            assert not start_after
            cloud = cast("CloudBackend", self.connections.backend(prefix))
            return await self.retrying(
                partial(cloud.list_page, prefix, self.meter, token=token, delimited=delimited)
            )
        return await self.retrying(
            lambda: self.connections.s3.list_page(
                prefix, self.meter, start_after=start_after, token=token, delimited=delimited
            )
        )


async def unless_missing(call: Awaitable[T]) -> T | None:
    """Return the result of a store call, or None where its object does not exist."""
    try:
        return await call
    except ObjectError as error:
        if error.reason is Reason.MISSING:
            return None
        raise
