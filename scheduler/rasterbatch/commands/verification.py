"""Fetching current ETags from the store, for objects whose manifest entry may be stale."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.storage.store import Store

_HEADS_AT_ONCE = 128


async def verified(store: Store, work: WorkList, chosen: Flags) -> WorkList:
    """Return the work list with current ETags for the chosen units, at one HEAD per object."""
    objects, rows = work.catalog.objects, work.sources.take(chosen).flat()

    async def etag_of(uri: str) -> str | None:
        try:
            return (await store.stat(uri)).etag
        except ObjectError as error:
            # This matches no stored ETag, so the unit is read again and its failure is reported.
            return error.reason.value

    known = work.catalog.column("etag")
    etags = np.full(len(objects), None) if known is None else known.to_numpy(zero_copy_only=False)
    etags[rows] = await concurrently(
        map(etag_of, objects["uri"].take(rows).to_pylist()), at_once=_HEADS_AT_ONCE
    )
    return replace(work, catalog=work.catalog.with_columns(etag=pa.array(etags, pa.string())))
