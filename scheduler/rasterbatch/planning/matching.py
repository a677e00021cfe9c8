"""Comparing today's units with those that an output folder remembers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.acquisition import DATE_COLUMNS
from rasterbatch.catalog.model import Catalog
from rasterbatch.inputs.columns import find_column, flags
from rasterbatch.planning import hashing, versions
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.history import History
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.tasks.schemas import fitted, widen

VALUE_COLUMNS = ("scale", "offset", "nodata", "band_names")
"""What a catalog says of an object that changes the values of its pixels."""


class Comparison(NamedTuple):
    """Each array has one row per unit."""

    unchanged: Flags
    """Whether the unit has an entry, and nothing that its rows depend on differs from it."""
    outdated: Flags
    """Whether the entry should be written again, because it lacks what the catalog now says."""


def with_remembered_types(units: WorkList, history: History) -> WorkList:
    """Return the units with each label in the type that the folder has for it, where they clash."""
    columns = dict(units.labels.columns)
    for name, earlier in history.units(history.complete[:0]).labels.columns.items():
        if name in columns:
            try:
                columns[name] = fitted(columns[name], earlier.type)
            except (TypeError, pa.ArrowException) as error:
                raise column_conflict(error) from error
    return replace(units, labels=units.labels._replace(columns=columns))


def column_conflict(error: Exception) -> InputError:
    return InputError(
        f"a column of the manifest or the fields does not fit the earlier results ({error}); "
        "give it its former type, or use --overwrite"
    )


def former_entries(
    units: WorkList, history: History, unselected: Ints, *, are_scenes: bool
) -> Ints:
    """Return, for units with no entry of their name, the one of `unselected` that is theirs, or -1.

    A unit is named by its first object. The name changes when an asset arrives late or is moved,
    when a formula needs one more asset, and when a folder is reached through a link. `are_scenes`
    says that a unit is a whole scene, and not one of its assets.
    """
    former = np.full(len(units), -1)
    if not len(units) or not len(unselected):
        return former
    has_scenes = units.catalog.column("scene") is not None
    if not has_scenes and not history.holding("real_path", unselected).any():
        return former
    ours, theirs = units, history.units(unselected)
    found = np.full(len(ours), -1)
    for (our_hashes, our_units), (their_hashes, their_units) in _aliases(ours, theirs, are_scenes):
        match = hashing.positions(our_hashes, their_hashes)
        usable = (match >= 0) & (found[our_units] < 0)
        found[our_units[usable]] = their_units[match[usable]]
    # An entry goes to one unit only.
    _, firsts = np.unique(found, return_index=True)
    firsts = firsts[found[firsts] >= 0]
    former[firsts] = unselected[found[firsts]]
    return former


_Aliases = tuple[Hashes, Ints]
"""Hashes, and the unit that each belongs to."""


def _aliases(ours: WorkList, theirs: WorkList, are_scenes: bool) -> list[tuple[_Aliases, _Aliases]]:
    """Return the ways in which two units can be shown to be the same, the surest first."""
    paths, scenes, names, objects = [], [], [], []
    for units, labels in zip((ours, theirs), _label_digests(ours, theirs), strict=True):
        each, owners = np.arange(len(units)), units.sources.owners()
        catalog = units.catalog.take(units.sources.flat())
        firsts = np.cumsum(units.sources.sizes) - units.sources.sizes
        scene = _values(catalog, "scene")
        assets = _values(catalog, "asset")[firsts]
        located = _both(scene, hashing.of_column(hashing.redact_uris(catalog.objects["uri"])))
        paths.append((_both(_real_paths(catalog)[firsts], labels), each))
        # Daily manifests may use the same scene names, so the date must be the same as well.
        is_dated = _values(catalog, "time")[firsts] != UNKNOWN
        if name := find_column(units.labels.columns, *DATE_COLUMNS):
            is_dated |= flags(units.metadata(slice(None))[name].is_valid())
        dated = np.where(is_dated & (assets != UNKNOWN), scene[firsts], UNKNOWN)
        scenes.append((_both(dated, labels if are_scenes else labels + assets), each))
        names.append((located[firsts], each))
        objects.append((located, owners))
    return [
        (paths[0], paths[1]),
        (names[0], objects[1]),
        (objects[0], names[1]),
        (scenes[0], scenes[1]),
    ]


def compare(
    units: WorkList,
    entries: Ints,
    history: History,
    *,
    assets_may_vary: bool,
    unread_may_change: bool = False,
) -> Comparison:
    """Compare each unit with its entry, which is -1 if it has none.

    `assets_may_vary` says that every band names its own assets, so that others do not affect it.
    `unread_may_change` says that an object whose version was never seen has not affected any row.
    """
    unchanged, outdated = np.zeros((2, len(units)), bool)
    if not (known := entries >= 0).any():
        return Comparison(unchanged, outdated)
    ours, theirs = units.take(known), history.units(entries[known])
    migrated = history.numbers("migrated", entries[known])
    now, owners = ours.catalog.take(ours.sources.flat()), ours.sources.owners()
    rows = counterparts(ours, theirs)
    rows = np.where(migrated[owners], theirs.sources.starts[owners], rows)
    before = theirs.catalog.take(pa.array(rows, mask=rows < 0))
    listed = versions.listed(now)
    if migrated.any():
        listed = versions.Listed(*(_summed(ours, each, migrated) for each in listed))
    moved = ~flags(pc.equal(hashing.redact_uris(now.objects["uri"]), before.objects["uri"]))
    same = same_versions(listed, before)
    if unread_may_change:
        same |= (versions.listed(before).etag | versions.digests(before, "etag_read")) == UNKNOWN
    same &= migrated[owners] | _same_meaning(now, before, moved)
    same = np.where(rows < 0, assets_may_vary, same)
    same_count = assets_may_vary | migrated | (ours.sources.sizes == theirs.sources.sizes)
    # Format 1 kept labels only in the rows, so they are unknown for some migrated units.
    our_labels, their_labels = _label_digests(ours, theirs)
    same_labels = (our_labels == their_labels) | (
        migrated & (their_labels == UNKNOWN) & history.holding("unreadable", entries[known])
    )
    unchanged[known] = ours.sources.reduce(np.logical_and, same) & same_count & same_labels
    outdated[known] = migrated | ours.sources.reduce(np.logical_or, moved & (rows >= 0))
    return Comparison(unchanged & ~history.numbers("stale", entries), outdated)


def counterparts(ours: WorkList, theirs: WorkList) -> Ints:
    """Return, for each of our objects, their row of the same asset in the same unit, or -1."""

    def roles(units: WorkList) -> Hashes:
        assets = _values(units.catalog.take(units.sources.flat()), "asset")
        return hashing.mix(units.sources.owners(), assets)

    rows: Ints = np.append(theirs.sources.flat().astype(np.int64), -1)
    return rows[hashing.positions(roles(ours), roles(theirs))]


def same_versions(now: versions.Listed, before: Catalog) -> Flags:
    """Return which objects have the version that is remembered, as far as the catalog can show."""
    then = versions.listed(before)
    # A stale manifest still lists the old ETag, so accept the ETag that was read as well.
    same_etag = (now.etag == then.etag) | (now.etag == versions.digests(before, "etag_read"))
    same_size = (now.size == then.size) | (now.size == versions.digests(before, "size_read"))
    same_time = (now.time == then.time) | (now.time == UNKNOWN) | (then.time == UNKNOWN)
    return np.where(now.etag != UNKNOWN, same_etag, (same_size | (now.size == UNKNOWN)) & same_time)


def _same_meaning(now: Catalog, before: Catalog, moved: Flags) -> Flags:
    """Return which objects are the same file, with the same scale, offset and nodata."""
    same = ~moved
    if moved.any():
        paths = _real_paths(now)
        same |= (paths != UNKNOWN) & (paths == _real_paths(before))
    for name in VALUE_COLUMNS:
        same &= _values(now, name) == _values(before, name)
    return same


def _summed(units: WorkList, values: Hashes, chosen: Flags) -> Hashes:
    """Return the objects' values, with those of the chosen units replaced by the unit's sum."""
    sources, owners = units.sources, units.sources.owners()
    known = sources.reduce(np.logical_and, values != UNKNOWN)
    sums = np.where(known, sources.reduce(np.add, values), UNKNOWN)
    return np.where(chosen[owners], sums[owners], values)


def _label_digests(ours: WorkList, theirs: WorkList) -> tuple[Hashes, Hashes]:
    """Return a hash of each unit's labels, apart from those that follow from its objects."""
    sides = ours.metadata(slice(None)), theirs.metadata(slice(None))
    digests = np.zeros(len(ours), np.uint64), np.zeros(len(theirs), np.uint64)
    for name in (sides[0].keys() | sides[1].keys()) - {"scene", "asset"}:
        kind = _common_type(*(side[name].type for side in sides if name in side))
        for side, digest in zip(sides, digests, strict=True):
            if name in side:
                values = hashing.of_values(side[name].cast(kind, safe=False))
                digest += _both(values, hashing.of_text(name))
    return digests


def _common_type(*types: pa.DataType) -> pa.DataType:
    return widen(*(pa.schema({"": kind}) for kind in types)).types[0]


def _real_paths(catalog: Catalog) -> Hashes:
    if catalog.column("real_path") is not None:
        return versions.digests(catalog, "real_path")
    return versions.real_paths(catalog.objects["uri"])


def _values(catalog: Catalog, name: str) -> Hashes:
    column = catalog.column(name)
    return np.zeros(len(catalog), np.uint64) if column is None else hashing.of_values(column)


def _both(hashes: Hashes, other: Hashes | int) -> Hashes:
    """Return a hash of two, which is UNKNOWN where the first is."""
    return np.where(hashes == UNKNOWN, UNKNOWN, hashing.mix(hashes, other))
