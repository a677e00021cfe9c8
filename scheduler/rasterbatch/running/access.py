"""Keeping the workers' access to S3 current: each bucket's address and region, and the keys."""

import contextlib
import time
from collections.abc import Iterable
from functools import partial

from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.messages import Unit
from rasterbatch_workers.storage.access import S3Access, SharedAccess
from rasterbatch_workers.storage.retry import WrongRegion
from rasterbatch_workers.storage.store import Store
from rasterbatch_workers.storage.uris import split_bucket

_REFRESH_S = 0.25


class WorkerAccess:
    """The access to the buckets that units have needed so far. Its requests go to `store`."""

    def __init__(self, store: Store, written_folder: str | None) -> None:
        self._store = store
        self._wanted: set[str] = set()
        self._refreshed_at = 0.0
        self.shared = SharedAccess()
        """A new object after each change."""
        self._covers([written_folder or ""])

    def covers(self, unit: Unit) -> bool:
        """Return whether `shared` has each bucket of `unit`, and take note of the others."""
        return self._covers(
            uri for asset in unit.assets for uri in (asset.uri, *(asset.sidecars or ()))
        )

    def _covers(self, uris: Iterable[str]) -> bool:
        for uri in uris:
            if uri.startswith("s3://") and split_bucket(uri)[0] not in self.shared.buckets:
                self._wanted.add(split_bucket(uri)[0])
        return not self._wanted

    async def typical(self, work: WorkList) -> S3Access:
        """Return the access that stands for a run in its record: that to its first object."""
        uri = work.names(slice(1))[0].as_py()
        if uri.startswith("s3://"):
            return await self._settled(uri)
        return await self._store.connections.source(None)

    async def _settled(self, uri: str) -> S3Access:
        """Return the access to the bucket of `uri`, once its region is as sure as it can be."""
        s3 = self._store.connections.s3
        assert s3.regions
        # If the store does not answer, the objects will fail and say why.
        with contextlib.suppress(ObjectError):
            await self._store.retrying(partial(s3.regions.settle, uri, self._store.meter))
        return await s3.access(uri)

    async def refresh(self) -> None:
        """Bring `shared` up to date with renewed keys, corrected regions and wanted buckets."""
        if not self._wanted and time.monotonic() - self._refreshed_at < _REFRESH_S:
            return
        self._refreshed_at = time.monotonic()
        connections = self._store.connections
        buckets = {
            bucket: await connections.s3.access(f"s3://{bucket}/") for bucket in self.shared.buckets
        }
        for bucket in sorted(self._wanted):
            buckets[bucket] = await self._settled(f"s3://{bucket}/")
        self._wanted.clear()
        if buckets != self.shared.buckets:
            self.shared = SharedAccess(buckets)

    @staticmethod
    def may_correct(error: ObjectError) -> bool:
        """Return whether other keys or another region could avoid a unit's failure."""
        outdated = isinstance(error, WrongRegion) or error.reason is Reason.EXPIRED_CREDENTIALS
        return outdated and error.uri.startswith("s3://")

    async def correct(self, error: ObjectError, used: SharedAccess) -> None:
        """Learn from the failure of a unit that was sent with the access `used`."""
        regions = self._store.connections.s3.regions
        assert regions
        access = used.buckets[split_bucket(error.uri)[0]]
        self._refreshed_at = 0.0
        with contextlib.suppress(ObjectError):
            await self._store.retrying(partial(regions.correct, error, access, self._store.meter))

    def has_changed(self, uri: str, used: SharedAccess) -> bool:
        """Return whether the bucket of `uri` now has another access than it had in `used`."""
        bucket = split_bucket(uri)[0]
        return self.shared.buckets[bucket] != used.buckets[bucket]
