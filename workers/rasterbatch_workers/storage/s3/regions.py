"""Finding the region of each bucket, which only the scheduler does."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.uris import in_directory_bucket, split_bucket
from rasterbatch_workers.storage.retry import Rejected, WrongRegion
from rasterbatch_workers.storage.s3.access import AccessResolver, S3Access

T = TypeVar("T")
Attempt = Callable[[S3Access], Awaitable[T]]
RegionLookup = Callable[[str, Meter, S3Access], Awaitable[str]]
"""Asks the store for the region of the bucket that holds a URI."""


class Regions:
    """Learns each bucket's region from the requests that the scheduler sends anyway."""

    def __init__(self, resolver: AccessResolver, look_up: RegionLookup) -> None:
        self._resolver, self._look_up = resolver, look_up
        self._confirmed: set[str] = set()
        self._first_answers: dict[str, asyncio.Event] = {}
        self._correcting = asyncio.Lock()

    async def attempt(self, uri: str, meter: Meter, attempt: Attempt[T]) -> T:
        """Make an attempt, and make it again if the store says that the bucket is elsewhere."""
        bucket = split_bucket(uri)[0]
        # Other requests wait for a bucket's first, so that at most one goes to a wrong region.
        if bucket in self._first_answers:
            await self._first_answers[bucket].wait()
        answered = self._first_answers.setdefault(bucket, asyncio.Event())
        try:
            used = await self._resolver(bucket)
            try:
                return await self._observed(bucket, attempt, used)
            except WrongRegion as error:
                await self.correct(error, used, meter)
                if (corrected := await self._resolver(bucket)).region == used.region:
                    raise
        finally:
            answered.set()
        return await self._observed(bucket, attempt, corrected)

    async def confirm(self, uri: str, meter: Meter) -> None:
        """Make sure of a bucket's region before the workers get the bucket, for at most one HEAD.

        After a redirect, GDAL keeps the new host with the old region for the rest of the process,
        so GDAL must not be the first to ask.
        """
        bucket = split_bucket(uri)[0]
        access = await self._resolver(bucket)
        # Most stores other than AWS have a single region, and asking them would be a waste.
        has_regions = ".amazonaws.com" in access.endpoint or bool(self._resolver.moved)
        # The host name of a directory bucket exists only in the right region.
        if has_regions and bucket not in self._confirmed and not in_directory_bucket(uri):
            await self._place(bucket, await self._look_up(uri, meter, access), access)

    async def correct(self, error: ObjectError, used: S3Access, meter: Meter) -> None:
        """Correct the keys or the region of `used`, after the store has refused them."""
        bucket = split_bucket(error.uri)[0]
        if error.reason is Reason.EXPIRED_CREDENTIALS:
            self._resolver.expire(used.keys)
            return
        async with self._correcting:
            # A bucket moves only once, so two regions that name each other cause no endless loop.
            if bucket not in self._resolver.moved:
                region = error.region
                if not region:
                    # If the lookup is refused too, the first error is the one that explains why.
                    with contextlib.suppress(Rejected):
                        region = await self._look_up(error.uri, meter, used)
                await self._place(bucket, region or used.region, used)

    async def _place(self, bucket: str, region: str, used: S3Access) -> None:
        self._confirmed.add(bucket)
        if region != used.region:
            await self._resolver.move(bucket, region)

    async def _observed(self, bucket: str, attempt: Attempt[T], access: S3Access) -> T:
        """Make an attempt, and record what its outcome shows about the region and the keys."""
        try:
            result = await attempt(access)
        except ObjectError as error:
            if error.reason is Reason.EXPIRED_CREDENTIALS:
                self._resolver.expire(access.keys)
            # Only the bucket's own region says that a key is missing or forbidden.
            elif error.means_absent and error.region in ("", access.region):
                self._confirmed.add(bucket)
            raise
        self._confirmed.add(bucket)
        return result
