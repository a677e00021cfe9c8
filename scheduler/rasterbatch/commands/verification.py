"""Asking the store about finished objects whose changes the catalog cannot show."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs.columns import flags
from rasterbatch.planning.hashing import Hashes
from rasterbatch.planning.history import History
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.steps import file_of
from rasterbatch_workers.storage.store import Store

_HEADS_AT_ONCE = 128


async def verified(store: Store, work: WorkList, chosen: Flags) -> WorkList:
    """Return the work list with current ETags for the chosen units, at one HEAD per object."""
    objects, rows = work.catalog.objects, work.sources.take(chosen).flat()
    known = work.catalog.column("etag")
    etags = np.full(len(objects), None) if known is None else known.to_numpy(zero_copy_only=False)
    etags[rows] = await _etags(store, objects["uri"].take(rows).to_pylist())
    return replace(work, catalog=work.catalog.with_columns(etag=pa.array(etags, pa.string())))


async def with_changed_sources(
    store: Store, work: WorkList, history: History, other_inputs: tuple[str, ...] = ()
) -> Hashes:
    """Return the keys of the units whose other sources, such as a VRT's, have changed.

    The objects of a unit that a run has only begun count as such sources too.
    This costs one HEAD for each source that supplied pixels and is not in the catalog.
    """
    if "sources" not in history.table.column_names:
        return work.keys[:0]
    keys = work.keys[work.window_counts > 0]
    entries = np.append(history.find(keys, history.complete), history.find(keys, history.partial))
    entries = entries[entries >= 0]
    column = history.take(entries)["sources"].combine_chunks()
    sources = column.flatten()
    uris = sources.field("uri").unique()
    etags = np.full(len(uris), None)
    if (listed := work.catalog.column("etag")) is not None:
        etags = listed.take(pc.index_in(uris, work.catalog.objects["uri"])).to_numpy()
    unknown = np.flatnonzero([etag is None for etag in etags])
    # The folder holds no secrets, so a signed URL is taken from the job.
    signed = {redact(uri): uri for uri in other_inputs}
    etags[unknown] = await _etags(store, [signed.get(u, u) for u in uris.take(unknown).to_pylist()])
    now = etags[pc.index_in(sources.field("uri"), uris).to_numpy()]
    # A source whose version was not known may have changed at any time.
    then = sources.field("etag")
    changed = (now != then.to_numpy(zero_copy_only=False)) | flags(then.is_null())
    owners = history.objects.take(entries).owners()[pc.list_parent_indices(column).to_numpy()]
    return np.asarray(history.keys[entries[owners[changed]]])


async def _etags(store: Store, uris: list[str]) -> list[str | None]:
    async def etag_of(uri: str) -> str | None:
        try:
            return (await store.stat(uri)).etag
        except ObjectError as error:
            # This matches no stored ETag, so the unit is read again and its failure is reported.
            return error.reason.value

    # The steps of one file share its version.
    files = dict.fromkeys(map(file_of, uris))
    etags = await concurrently(map(etag_of, files), at_once=_HEADS_AT_ONCE)
    files.update(zip(list(files), etags, strict=True))
    return [files[file_of(uri)] for uri in uris]
