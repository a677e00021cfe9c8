"""S3 and the stores that speak its protocol: which client makes each call, with which access."""

from functools import partial
from typing import TYPE_CHECKING, TypeVar

from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.uris import in_directory_bucket, split_bucket
from rasterbatch_workers.storage.backend import Body, Entry, Page, Span
from rasterbatch_workers.storage.s3.access import AccessResolver, AccessSource, S3Access
from rasterbatch_workers.storage.s3.regions import Attempt, Regions
from rasterbatch_workers.storage.s3.signed_http import S3Http

if TYPE_CHECKING:
    from rasterbatch_workers.storage.s3.client import S3Client

T = TypeVar("T")


class S3Backend:
    """A Backend. Ranges and the pages of a large listing go over aiohttp, and the rest by s3fs."""

    def __init__(self, source: AccessSource) -> None:
        self._source = source
        self._http = S3Http()
        self._built_client: S3Client | None = None
        self._latest: dict[str, S3Access] = {}
        self.regions = (
            Regions(source, self._region_of) if isinstance(source, AccessResolver) else None
        )
        """This is None in a worker, because only the scheduler corrects a wrong region."""

    @property
    def _client(self) -> "S3Client":
        # Most workers only read ranges, and so never wait for the import of s3fs and aiobotocore.
        if self._built_client is None:
            from rasterbatch_workers.storage.s3.client import S3Client

            self._built_client = S3Client(self._http)
        return self._built_client

    async def access(self, uri: str) -> S3Access:
        """Return the current access to the bucket of `uri`."""
        bucket = split_bucket(uri)[0]
        access = self._latest[bucket] = await self._source(bucket)
        return access

    def latest_access(self, uri: str) -> S3Access:
        """Return what `access` last found for the bucket of `uri`; safe on any thread."""
        return self._latest[split_bucket(uri)[0]]

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body:
        # A directory bucket is signed for with a session, which only the client can create.
        if span is None or in_directory_bucket(uri):
            attempt = partial(self._client.read, uri, span, etag, meter)
        else:
            attempt = partial(self._http.read, uri, span, etag, meter)
        return await self._attempt(uri, meter, attempt)

    async def stat(self, uri: str, meter: Meter) -> Entry:
        return await self._attempt(uri, meter, partial(self._client.stat, uri, meter))

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        return await self._attempt(uri, meter, partial(self._client.write, uri, data, etag, meter))

    async def delete(self, uri: str, meter: Meter) -> None:
        await self._attempt(uri, meter, partial(self._client.delete, uri, meter))

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page:
        attempt = partial(self._client.list_page, folder, token, meter, delimited=True)
        return await self._attempt(folder, meter, attempt)

    async def descendants(self, folder: str, meter: Meter) -> list[Entry]:
        entries: list[Entry] = []
        token = None
        while True:
            attempt = partial(self._client.list_page, folder, token, meter, delimited=False)
            page = await self._attempt(folder, meter, attempt)
            entries += page.entries
            if not (token := page.token):
                return entries

    async def list_page(
        self,
        prefix: str,
        meter: Meter,
        *,
        start_after: str | None = None,
        token: str | None = None,
        delimited: bool = False,
    ) -> Page:
        attempt = partial(
            self._http.list_page,
            prefix,
            meter,
            start_after=start_after,
            token=token,
            delimited=delimited,
        )
        return await self._attempt(prefix, meter, attempt)

    async def close(self) -> None:
        if self._built_client:
            await self._built_client.close()
        await self._http.close()

    async def _attempt(self, uri: str, meter: Meter, attempt: Attempt[T]) -> T:
        if self.regions:
            return await self.regions.attempt(uri, meter, attempt)
        return await attempt(await self.access(uri))

    async def _region_of(self, uri: str, meter: Meter, access: S3Access) -> str:
        return await self._client.region_of(uri, meter, access)
