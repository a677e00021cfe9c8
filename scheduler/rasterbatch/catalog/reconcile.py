"""Comparing a manifest with a listing, and bringing it up to date."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.catalog.manifests.keys import repeats
from rasterbatch.catalog.manifests.manifest import missing_assets
from rasterbatch.catalog.model import COLUMNS, PROPERTY_PREFIX, Catalog
from rasterbatch.inputs.columns import flags
from rasterbatch_workers.core.arrays import Flags

_FROM_STORE = frozenset({"uri", "size", "etag", "modified", "sidecars"})
_FROM_CONTENT = frozenset({"geometry", "crs", "layout"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Differences:
    """Sorted URIs on which a manifest and a listing differ. Truthy if there are any."""

    only_in_listing: pa.Array
    only_in_manifest: pa.Array
    changed: pa.Array

    def __bool__(self) -> bool:
        return any(map(len, (self.only_in_listing, self.only_in_manifest, self.changed)))


def compare(manifest: Catalog, listing: Catalog) -> Differences:
    """Return how a listing differs from a manifest; an unknown value never counts as a change."""
    manifest = manifest.filter(~(missing_assets(manifest) | _repeated_in_scenes(manifest)))
    rows = _rows_in(manifest, listing)
    unlisted = np.ones(len(manifest), bool)
    unlisted[rows.drop_null().to_numpy()] = False
    changed = flags(pc.invert(_same_version(manifest, listing, rows)))
    changed |= _sidecars_differ(manifest, listing, rows)
    return Differences(
        only_in_listing=_sorted_uris(listing, flags(rows.is_null())),
        only_in_manifest=_sorted_uris(manifest, unlisted),
        changed=_sorted_uris(listing, changed),
    )


def refresh(previous: Catalog, current: Catalog) -> Catalog:
    """Return the objects of `current`, with the metadata from `previous` that is still valid.

    Footprints, CRSs and layouts are kept only where the object is known to be unchanged.
    """
    rows = _rows_in(previous, current)
    if current.column("scene") is None and (repeated := _repeated_in_scenes(previous)).any():
        current_rows = _rows_in(current, previous.filter(repeated))
        repeated_rows = pa.array(
            np.flatnonzero(repeated)[flags(current_rows.is_valid())], rows.type
        )
        rows = pa.chunked_array([*rows.chunks, repeated_rows])
        current = current.take(np.append(np.arange(len(current)), current_rows.drop_null()))
    unchanged = flags(_same_version(previous, current, rows))
    unchanged &= ~_sidecars_differ(previous, current, rows)
    unchanged_rows = pc.if_else(unchanged, rows, None)
    objects = {name: current.objects[name] for name in current.objects.column_names}
    # A property's type can differ between two catalogs, so the current ones are taken whole.
    replaced = {PROPERTY_PREFIX + name for name in current.properties}
    for name in set(previous.objects.column_names) - _FROM_STORE - replaced:
        known = previous.objects[name].take(unchanged_rows if name in _FROM_CONTENT else rows)
        objects[name] = pc.coalesce(objects[name], known) if name in objects else known
    extra_columns = {name: column.take(rows) for name, column in previous.extra_columns.items()}
    ordered = {name: objects[name] for name in (*COLUMNS, *sorted(objects)) if name in objects}
    return Catalog(pa.table(ordered), extra_columns | current.extra_columns)


def _repeated_in_scenes(catalog: Catalog) -> Flags:
    """Return which rows repeat an earlier row's URI because several scenes share the object."""
    if catalog.column("scene") is None:
        return np.zeros(len(catalog), bool)
    return repeats(catalog.objects["uri"])


def _rows_in(old: Catalog, new: Catalog) -> pa.ChunkedArray:
    """Return the row in `old` of each object of `new`, or null."""
    return pc.index_in(new.objects["uri"], old.objects["uri"])


def _same_version(old: Catalog, new: Catalog, rows: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return whether each object is unchanged, or null if the catalogs cannot be compared.

    The first of ETag, size and modification time that both catalogs have decides.
    """
    comparisons = [pa.chunked_array([pa.nulls(len(new), pa.bool_())])]
    for name in ("etag", "size", "modified"):
        before, after = old.column(name), new.column(name)
        if before is None or after is None:
            continue
        # Some stores give milliseconds in listings, but whole seconds in other responses.
        if name == "modified":
            before, after = (pc.floor_temporal(side, 1, "second") for side in (before, after))
        comparisons.append(pc.equal(before.take(rows), after))
    return pc.coalesce(*comparisons)


def _sidecars_differ(old: Catalog, new: Catalog, rows: pa.ChunkedArray) -> Flags:
    before, after = old.column("sidecars"), new.column("sidecars")
    if before is None or after is None:
        return np.zeros(len(new), bool)
    before, after = before.take(rows).combine_chunks(), after.combine_chunks()
    counts = pc.list_value_length(before), pc.list_value_length(after)
    differ = flags(pc.not_equal(*counts))
    comparable = np.flatnonzero(flags(pc.equal(*counts)))
    (owners, was), (_, now) = (_sorted_sidecars(side.take(comparable)) for side in (before, after))
    for field in ("uri", "etag"):
        unequal = flags(pc.not_equal(was[field], now[field]))
        differ[comparable[owners[unequal]]] = True
    return differ


def _sorted_sidecars(sidecars: pa.ListArray) -> tuple[NDArray[np.int64], pa.Table]:
    """Return each sidecar's parent row and a table of the sidecars, sorted by row and URI."""
    flat = pa.Table.from_struct_array(sidecars.flatten())
    flat = flat.append_column("row", pc.list_parent_indices(sidecars))
    ordered = flat.sort_by([("row", "ascending"), ("uri", "ascending")])
    return ordered["row"].to_numpy(), ordered


def _sorted_uris(catalog: Catalog, chosen: Flags) -> pa.Array:
    return catalog.objects["uri"].filter(chosen).combine_chunks().sort()
