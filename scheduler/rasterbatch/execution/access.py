"""Keeping the workers' access to S3 current: each bucket's address and region, and the keys."""

import contextlib
import time
from collections.abc import Iterable
from functools import partial

from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.uris import split_bucket
from rasterbatch_workers.storage.s3.access import S3Access, SharedAccess
from rasterbatch_workers.storage.store import Store

_REFRESH_S = 0.25


class WorkerAccess:
    """Tracks the endpoint, region and credentials of each bucket that units have needed."""

    def __init__(self, store: Store, uris: Iterable[str | None]) -> None:
        """`uris` are the places that every unit uses, such as the folder that it writes to."""
        self._store = store
        self._common = {split_bucket(uri)[0] for uri in uris if uri and uri.startswith("s3://")}
        self._refreshed_at = 0.0
        self.shared = SharedAccess()
        """The access to send to workers. Each change replaces the object, so `is` detects one."""

    async def typical(self, work: WorkList) -> S3Access | None:
        """Return the S3 access for the run record: the first object's, or None without S3."""
        if not self._common and not work.has_scheme("s3"):
            return None
        uri = work.names(slice(1))[0].as_py()
        if uri.startswith("s3://"):
            return await self._with_region_confirmed(uri)
        return await self._store.connections.source(None)

    async def _with_region_confirmed(self, uri: str) -> S3Access:
        """Return the access to the bucket of `uri`, after trying to confirm the bucket's region."""
        s3 = self._store.connections.s3
        assert s3.regions
        # If the store does not answer, reading each object will fail and report the cause.
        with contextlib.suppress(ObjectError):
            await self._store.retrying(partial(s3.regions.confirm, uri, self._store.meter))
        return await s3.access(uri)

    async def refresh(self, wanted_buckets: set[str]) -> None:
        """Bring `shared` up to date with renewed keys, corrected regions and wanted buckets."""
        wanted = (wanted_buckets | self._common) - self.shared.buckets.keys()
        if not wanted and time.monotonic() - self._refreshed_at < _REFRESH_S:
            return
        self._refreshed_at = time.monotonic()
        connections = self._store.connections
        buckets = {
            bucket: await connections.s3.access(f"s3://{bucket}/") for bucket in self.shared.buckets
        }
        for bucket in sorted(wanted):
            buckets[bucket] = await self._with_region_confirmed(f"s3://{bucket}/")
        if buckets != self.shared.buckets:
            self.shared = SharedAccess(buckets)

    async def correct(self, error: ObjectError, used: SharedAccess) -> None:
        """Update the bucket's region after a unit that was sent with the access `used` failed."""
        regions = self._store.connections.s3.regions
        assert regions
        access = used.buckets[split_bucket(error.uri)[0]]
        self._refreshed_at = 0.0
        with contextlib.suppress(ObjectError):
            await self._store.retrying(partial(regions.correct, error, access, self._store.meter))
