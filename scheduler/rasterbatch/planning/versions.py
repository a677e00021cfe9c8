"""Digests that show whether a unit's objects, or a window, have changed since an earlier run."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import Catalog
from rasterbatch.inputs.columns import flags
from rasterbatch.planning import hashing
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.core.windows import Windows


class Listed(NamedTuple):
    """Each object's version according to a catalog, with UNKNOWN for what the catalog lacks."""

    etag: Hashes
    size: Hashes
    time: Hashes


def listed(catalog: Catalog) -> Listed:
    """Return the listed versions. Sidecars count, except overviews.

    The rows that an output folder remembers hold `etag_listed` and `time_listed` as digests.
    """
    etags, sizes, times = (
        digests(catalog, name) for name in ("etag_listed", "size", "time_listed")
    )
    if (column := catalog.column("etag")) is not None:
        own = hashing.of_column(column)
        if (sidecars := catalog.column("sidecars")) is not None:
            files, owner = pc.list_flatten(sidecars), pc.list_parent_indices(sidecars).to_numpy()
            overviews = pc.ends_with(pc.struct_field(files, "uri"), ".ovr", ignore_case=True)
            counted = ~overviews.to_numpy(zero_copy_only=False) & (own[owner] != UNKNOWN)
            np.add.at(
                own, owner[counted], hashing.of_column(pc.struct_field(files, "etag"))[counted]
            )
        etags = np.where(own != UNKNOWN, own, etags)
    # Listings and inventories disagree on fractions of a second.
    seconds = digests(catalog, "modified") // np.uint64(1000)
    return Listed(etags, sizes, np.where(seconds != UNKNOWN, seconds, times))


def digests(catalog: Catalog, name: str) -> Hashes:
    """Return a column of whole numbers, times or flags, with UNKNOWN for null."""
    if (column := catalog.column(name)) is None:
        return np.zeros(len(catalog), np.uint64)
    numbers = column.cast(pa.int64()) if column.type != pa.uint64() else column
    return np.asarray(numbers.fill_null(0).to_numpy().astype(np.uint64))


def digest_of_version(version: Version) -> int:
    """Return what `listed` would give as the ETag of an object that was read in this version."""
    return sum(map(hashing.of_text, (version.etag, *version.sidecar_etags))) % 2**64


def real_paths(uris: pa.ChunkedArray) -> Hashes:
    """Return the hash of each local path with the links to folders resolved; UNKNOWN for a URL.

    A link to a file is not resolved, because it gives the file a name and often a date of its own.
    """
    hashes = np.zeros(len(uris), np.uint64)
    if (is_local := flags(pc.starts_with(uris, "/"))).any():
        parts = pc.split_pattern(uris.filter(is_local), "/", max_splits=1, reverse=True)
        folders = pc.dictionary_encode(pc.list_element(parts, 0)).combine_chunks()
        real = pa.array(os.path.realpath(each + "/") for each in folders.dictionary.to_pylist())
        of_folders = hashing.of_column(real)[folders.indices.to_numpy()]
        hashes[is_local] = hashing.mix(hashing.of_column(pc.list_element(parts, 1)), of_folders)
    return hashes


class WindowDigests(NamedTuple):
    """Two hashes per window: a key that identifies it, and a fingerprint that shows a change.

    Windows that share a key are replaced together, so they share a fingerprint too.
    """

    keys: Hashes
    """The hash of the id, and also of the URI if every window has one."""
    fingerprints: Hashes
    """The hash of the key and of everything about the window that the results depend on."""
    objects: Hashes
    """The hash of the URI if every window has one, and otherwise UNKNOWN."""


def keyed_by_uri(windows: Windows) -> bool:
    return windows.uris is not None and not windows.uris.null_count


def window_keys(ids: pa.Array | pa.ChunkedArray, uris: pa.Array | pa.ChunkedArray | None) -> Hashes:
    salt = 0 if uris is None else hashing.mix(hashing.of_column(hashing.redact_uris(uris)))
    return hashing.mix(hashing.of_column(ids), salt)


def keys_of_rows(rows: pa.Table, named: WorkList | None) -> Hashes:
    """Return the keys that the window of each result may have, as rows x candidates.

    `named` is the folder's units if windows are keyed by URI, and None otherwise. A row has the URI
    of its scene's first asset, but its window may have named any asset of the scene.
    """
    uris = [None if named is None else rows["uri"]]
    if named is not None and named.most_sources > 1:
        unit, sources = pc.index_in(rows["uri"], named.names()), named.sources
        for position in range(named.most_sources):
            objects = sources.values[sources.starts + np.minimum(position, sources.sizes - 1)]
            uris.append(named.catalog.objects["uri"].take(pc.take(objects, unit)))
    return np.column_stack([window_keys(rows["id"], each) for each in uris])


def window_set(
    windows: Windows, kept: Mapping[str, pa.ChunkedArray], *, with_attributes: bool
) -> WindowDigests:
    """Return the digests of `windows`."""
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
    for name, column in kept.items():
        content = content + hashing.mix(hashing.of_values(column), hashing.of_text(name))
    distinct, group = np.unique(keys, return_inverse=True)
    summed = np.zeros(len(distinct), np.uint64)
    np.add.at(summed, group, content)
    objects = np.zeros(len(keys), np.uint64)
    if keyed_by_uri(windows):
        objects = hashing.of_column(hashing.redact_uris(windows.uris))
    return WindowDigests(keys, hashing.mix(keys, summed[group]), objects)


def _crs_digest(crs: str | None) -> int:
    from rasterbatch_workers.geometry import projection
    from rasterbatch_workers.geometry.antimeridian import LONLAT

    # The WKT of one CRS differs between file formats and between releases of PROJ.
    return hashing.of_text("lonlat" if projection.same(crs, LONLAT) else projection.crs_name(crs))
