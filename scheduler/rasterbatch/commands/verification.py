"""Asking the store for the current version of objects that a manifest cannot vouch for."""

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
    """Return the work list with the chosen units' ETags fresh from the store, for a HEAD each."""
    objects, rows = work.catalog.objects, work.sources.take(chosen).flat()

    async def etag_of(uri: str) -> str | None:
        try:
            return (await store.stat(uri)).etag
        except ObjectError as error:
            return error.reason.value  # No version matches it, so the unit is tried and reported.

    known = work.catalog.column("etag")
    etags = np.full(len(objects), None) if known is None else known.to_numpy(zero_copy_only=False)
    etags[rows] = await concurrently(
        map(etag_of, objects["uri"].take(rows).to_pylist()), at_once=_HEADS_AT_ONCE
    )
    return replace(work, catalog=work.catalog.with_columns(etag=pa.array(etags, pa.string())))
