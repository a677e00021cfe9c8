"""Digests that show whether a unit's objects, or a window, have changed since an earlier run."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rasterbatch.planning import hashing
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.windows import Windows

EVERY_WINDOW = 0
"""The name of the window set of a job with no table of windows: whole rasters or a grid."""


class Listed(NamedTuple):
    """Each unit's version from discovery, summed over its files; UNKNOWN if a file lacks it."""

    etag: Hashes
    size: Hashes
    time: Hashes


def listed(work: WorkList) -> Listed:
    """Return each unit's version according to the catalog. Sidecars count, except overviews."""
    catalog = work.catalog
    etags, sizes, times = (np.zeros(len(catalog), np.uint64) for _ in range(3))
    if (column := catalog.column("etag")) is not None:
        etags = hashing.of_column(column)
        if (sidecars := catalog.column("sidecars")) is not None:
            files, owner = pc.list_flatten(sidecars), pc.list_parent_indices(sidecars).to_numpy()
            overviews = pc.ends_with(pc.struct_field(files, "uri"), ".ovr", ignore_case=True)
            counted = ~overviews.to_numpy(zero_copy_only=False) & (etags[owner] != UNKNOWN)
            np.add.at(
                etags, owner[counted], hashing.of_column(pc.struct_field(files, "etag"))[counted]
            )
    if (column := catalog.column("size")) is not None:
        sizes = column.fill_null(0).to_numpy().astype(np.uint64)
    if (column := catalog.column("modified")) is not None:
        # Listings and inventories disagree on fractions of a second.
        times = (column.cast(pa.int64()).fill_null(0).to_numpy() // 1000).astype(np.uint64)
    sources, rows = work.sources, work.sources.flat()

    def summed(values: Hashes) -> Hashes:
        known = sources.reduce(np.logical_and, values[rows] != UNKNOWN)
        return np.where(known, sources.reduce(np.add, values[rows]), UNKNOWN)

    return Listed(summed(etags), summed(sizes), summed(times))


def digest_of_etags(etags: Iterable[str | None]) -> int:
    """Return what `listed` would give for a unit whose files have these ETags."""
    return sum(map(hashing.of_text, etags)) % 2**64


class WindowDigests(NamedTuple):
    """Two hashes per window: a key that identifies it, and a fingerprint that shows a change.

    Windows that share a key are replaced together, so they share a fingerprint too.
    """

    keys: Hashes
    """The hash of the id, and also of the URI if every window has one."""
    fingerprints: Hashes
    """The hash of the key and of everything about the window that the results depend on."""

    @property
    def name(self) -> int:
        return xxhash.xxh3_64_intdigest(np.sort(self.fingerprints).tobytes()) or 1

    def take(self, rows: np.ndarray) -> "WindowDigests":
        return WindowDigests(self.keys[rows], self.fingerprints[rows])


def keyed_by_uri(windows: Windows) -> bool:
    return windows.uris is not None and not windows.uris.null_count


def window_keys(ids: pa.Array | pa.ChunkedArray, uris: pa.Array | pa.ChunkedArray | None) -> Hashes:
    salt = 0 if uris is None else hashing.mix(hashing.of_column(hashing.redact_uris(uris)))
    return hashing.mix(hashing.of_column(ids), salt)


def keys_of_rows(rows: pa.Table, named: WorkList | None) -> Hashes:
    """Return the keys that the window of each result may have, as rows x candidates.

    `named` is the work list if windows are keyed by URI, and None otherwise. A row has the URI of
    its scene's first asset, but its window may have named any asset of the scene.
    """
    uris = [None if named is None else rows["uri"]]
    if named is not None and named.most_sources > 1:
        unit, sources = pc.index_in(rows["uri"], named.names()), named.sources
        for position in range(named.most_sources):
            objects = sources.values[sources.starts + np.minimum(position, sources.sizes - 1)]
            uris.append(named.catalog.objects["uri"].take(pc.take(objects, unit)))
    return np.column_stack([window_keys(rows["id"], each) for each in uris])


def window_set(windows: Windows, *, with_attributes: bool) -> WindowDigests:
    """Return the digests of `windows`, which must come from `Windows.packed`."""
    keys = window_keys(windows.ids, windows.uris if keyed_by_uri(windows) else None)
    if windows.rects is not None:
        content = window_keys(windows.ids, windows.uris)
        for column in windows.rects.T:
            content = hashing.mix(column, content)
    else:
        content = hashing.mix(
            hashing.of_column(pa.array(windows.wkb, pa.binary())), _crs_digest(windows.crs)
        )
    if with_attributes and windows.attributes:
        rows = pa.table(dict(sorted(windows.attributes.items()))).to_pylist()
        content = hashing.mix(hashing.of_column(pa.array(map(repr, rows), pa.string())), content)
    distinct, group = np.unique(keys, return_inverse=True)
    summed = np.zeros(len(distinct), np.uint64)
    np.add.at(summed, group, content)
    return WindowDigests(keys, hashing.mix(keys, summed[group]))


def _crs_digest(crs: str | None) -> int:
    from rasterbatch_workers.geometry import projection
    from rasterbatch_workers.geometry.antimeridian import LONLAT

    # The WKT of one CRS differs between file formats and between releases of PROJ.
    return hashing.of_text("lonlat" if projection.same(crs, LONLAT) else projection.crs_name(crs))
