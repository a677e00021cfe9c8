"""Making the entries that record what a run has done to each unit."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.catalog.model import Catalog
from rasterbatch.inputs.columns import flags
from rasterbatch.planning import hashing, matching, versions
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.history import (
    EVENT_COLUMNS,
    EXTENT,
    LABEL,
    OBJECT_COLUMNS,
    TYPES,
    Kind,
    with_columns,
)
from rasterbatch.planning.updates import Updates
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.core.redaction import redact


class EntryBuilder:
    """Collects what the workers have seen of the units of `updates`, and makes their entries."""

    def __init__(self, updates: Updates) -> None:
        self._updates, self._history = updates, updates.history
        self._fresh = self._of_changes("fresh", np.arange(len(updates.units))).astype(bool)
        self._etags, self._sizes = np.zeros((2, len(updates.units.catalog)), np.uint64)
        self._sources: dict[int, dict[str, str | None]] = {}
        self._commits: dict[int, list[int]] = {}
        self.extents = np.full((len(updates.units), 4), np.nan)
        self.stale = np.zeros(len(updates.units), bool)
        """Which units are to be computed from scratch next time, whatever their change says."""

    def note_versions(self, rows: Sequence[int], read: Sequence[Version | None]) -> bool:
        """Note the versions of some catalog rows; return False if this run has read other ones."""
        consistent = True
        for row, version in zip(rows, read, strict=True):
            if version is not None:
                etag = versions.digest_of_version(version)
                consistent &= int(self._etags[row]) in (0, etag)
                self._etags[row], self._sizes[row] = etag, version.size
                if version.sources:
                    self._sources.setdefault(row, {}).update(version.sources)
        return consistent

    def has_version(self, row: int) -> bool:
        return bool(self._etags[row] or self._sizes[row])

    def note_commit(self, number: int, commit_id: int) -> None:
        self._commits.setdefault(number, []).append(commit_id)

    def complete(self, numbers: Ints, dropped: Mapping[int, bytes | None]) -> pa.Table:
        """Return the entries of finished units. `dropped` overrides that of a unit's change."""
        updates, history = self._updates, self._history
        units, earlier, fresh = (
            updates.units.take(numbers),
            updates.earlier[numbers],
            self._fresh[numbers],
        )
        objects, mixed = self._objects(units, np.where(fresh, -1, earlier))
        owners = objects["owner"].to_numpy()
        extents = self._extents(numbers, units)
        about = {
            **self._about(numbers, dropped),
            "kind": np.full(len(numbers), Kind.COMPLETE),
            "coverage": pa.array(self._of_changes("coverage", numbers), pa.string()),
            "code": self._codes(numbers),
            "restarted": np.where(
                fresh, self._had_rows(numbers), history.numbers("restarted", earlier)
            ),
            "stale": mixed
            | self.stale[numbers]
            | self._of_changes("stale", numbers).astype(bool)
            | (~fresh & history.numbers("stale", earlier)),
            "migrated": updates.recalled[numbers] & history.numbers("migrated", earlier) & ~fresh,
            **{
                name: pa.array(each, mask=np.isnan(each))
                for name, each in zip(EXTENT, extents.T, strict=True)
            },
            **{LABEL + name: column for name, column in units.metadata(slice(None)).items()},
        }
        for name in ("restarted", "stale", "migrated"):
            about[name] = pa.array(about[name], mask=~about[name])
        names = units.names().take(owners)
        first = np.diff(owners, prepend=-1) > 0
        in_first_rows = pa.array(owners, mask=~first)
        own_name = flags(pc.equal(names, objects["uri"])) | ~first
        return with_columns(
            objects.drop_columns("owner"),
            first=first,
            commit=0,
            name=pc.if_else(own_name, None, names),
            **{name: pc.take(column, in_first_rows) for name, column in about.items()},
        )

    def partial(
        self, number: int, finished: bytes, dropped: bytes | None, etags: Sequence[str | None]
    ) -> pa.Table:
        """Return the entry of a unit that has committed only the windows in `finished`.

        `etags` are those of its objects, which the next run checks before it goes on.
        """
        numbers, units = np.array([number]), self._updates.units
        rows = units.sources[number].tolist()
        uris = units.catalog.objects["uri"].take(rows).to_pylist()
        read = [
            {"uri": uri, "etag": etag}
            for uri, etag in zip(uris, etags, strict=True)
            if uri == redact(uri)
        ]
        # The sources of a VRT differ from slice to slice, so such a unit starts again.
        can_resume = self._sources.keys().isdisjoint(rows)
        return with_columns(
            pa.table({"uri": units.names(numbers)}),
            **self._about(numbers, {number: dropped}),
            first=True,
            commit=0,
            kind=Kind.PARTIAL,
            target=self._updates.target(number) if can_resume else None,
            finished=finished,
            sources=pa.array([read], OBJECT_COLUMNS["sources"]),
        )

    def _about(self, numbers: Ints, dropped: Mapping[int, bytes | None]) -> dict[str, Any]:
        """Return the columns that complete and partial entries both have."""
        before = self._earlier_commits(numbers)
        commits = [
            [*(earlier or ()), *self._commits.get(number, ())] or None
            for number, earlier in zip(numbers.tolist(), before, strict=True)
        ]
        sets = [
            dropped.get(number, own) if earlier else None
            for number, earlier, own in zip(
                numbers.tolist(), before, self._of_changes("dropped", numbers), strict=True
            )
        ]
        about = {
            "key": self._updates.units.keys[numbers],
            "commits": pa.array(commits, TYPES["commits"]),
        }
        if any(sets):
            bands = self._of_changes("bands", numbers)
            events = {
                "dropped": sets,
                "dropped_bands": [
                    each and names and json.dumps(names)
                    for each, names in zip(sets, bands, strict=True)
                ],
                "dropped_from": [each and ids for each, ids in zip(sets, before, strict=True)],
            }
            about |= {
                name: pa.array(values, EVENT_COLUMNS[name]) for name, values in events.items()
            }
        return about

    def forget(self, numbers: Ints) -> None:
        """Release what was collected for units whose complete entries have been made."""
        for number in numbers.tolist():
            self._commits.pop(number, None)

    def _of_changes(self, name: str, numbers: Ints) -> NDArray[Any]:
        values = np.empty(len(self._updates.changes), object)
        for position, change in enumerate(self._updates.changes):
            values[position] = getattr(change, name)
        return values[self._updates.change[numbers]]

    def _earlier_commits(self, numbers: Ints) -> list[list[int] | None]:
        earlier, begun = self._updates.earlier[numbers], self._updates.begun[numbers]
        return list(
            self._history.column("commits", np.where(begun >= 0, begun, earlier)).to_pylist()
        )

    def _resumed(self, numbers: Ints) -> Flags:
        updates = self._updates
        return np.isin(updates.units.keys[numbers], np.array(list(updates.resumed), np.uint64))

    def _had_rows(self, numbers: Ints) -> Flags:
        """Return which units have rows from before the computation that this run completes."""
        updates, has_rows = self._updates, self._history.column
        resumed = self._resumed(numbers)
        from_complete = flags(has_rows("commits", updates.earlier[numbers]).is_valid())
        return from_complete | ((updates.begun[numbers] >= 0) & ~resumed)

    def _codes(self, numbers: Ints) -> pa.Array:
        updates = self._updates
        kept = updates.recalled[numbers] & ~self._fresh[numbers]
        codes = np.where(
            kept, self._history.numbers("code", updates.earlier[numbers]), np.uint64(updates.code)
        )
        return _unless(codes, UNKNOWN)

    def _extents(self, numbers: Ints, units: WorkList) -> NDArray[np.float64]:
        """Return each unit's box: the raster's if it has been opened, or else its footprint's."""
        known = self._history.extents(
            np.where(self._fresh[numbers], -1, self._updates.earlier[numbers])
        )
        extents = np.where(np.isnan(self.extents[numbers]), known, self.extents[numbers])
        footprints = units.catalog.column("geometry")
        if footprints is not None and (unknown := np.isnan(extents[:, 0])).any():
            import shapely

            shapes = footprints.take(units.sources.firsts[unknown]).to_numpy()
            extents[unknown] = shapely.bounds(shapely.from_wkb(shapes))
        return extents

    def _objects(self, units: WorkList, earlier: Ints) -> tuple[pa.Table, Flags]:
        """Return the units' objects with their `owner`, and which units have rows of two versions.

        `earlier` is the entry that each unit continues, or -1.
        """
        rows, owners = units.sources.flat(), units.sources.owners()
        catalog, etags, sizes = units.catalog.take(rows), self._etags[rows], self._sizes[rows]
        sources = list(map(self._sources.get, rows.tolist()))
        mixed, others = np.zeros(len(units), bool), None
        if (continued := earlier >= 0).any():
            theirs = self._history.units(earlier[continued])
            at = np.full(len(rows), -1)
            at[continued[owners]] = matching.counterparts(units.take(continued), theirs)
            before = theirs.catalog.take(pa.array(at, mask=at < 0))
            listed = versions.listed(before)
            old_etags = _or_else(versions.digests(before, "etag_read"), listed.etag)
            # An object that changed unnoticed between two runs has rows of both versions.
            mixed[owners[(etags != UNKNOWN) & (old_etags != UNKNOWN) & (etags != old_etags)]] = True
            etags = _or_else(etags, old_etags)
            sizes = _or_else(sizes, _or_else(versions.digests(before, "size_read"), listed.size))
            if (old_sources := before.column("sources")) is not None:
                sources = [
                    {each["uri"]: each["etag"] for each in old or ()} | (new or {})
                    for old, new in zip(old_sources.to_pylist(), sources, strict=True)
                ]
            others = _other_assets(theirs, at, np.flatnonzero(continued))
        table = _described(catalog, etags, sizes, sources).append_column("owner", pa.array(owners))
        if others is not None and len(others):
            table = pa.concat_tables([table, others], promote_options="permissive").sort_by("owner")
        return table, mixed


def _described(
    catalog: Catalog,
    etags: Hashes,
    sizes: Hashes,
    sources: Sequence[Mapping[str, str | None] | None],
) -> pa.Table:
    """Return what the folder remembers of some objects, which leaves out every secret."""
    given = catalog.objects.select([n for n in catalog.objects.column_names if n in OBJECT_COLUMNS])
    public = {
        name: hashing.redact_uris(given[name])
        for name in ("uri", "scene", "sidecars")
        if name in given.column_names
    }
    unreadable = ~flags(pc.equal(public["uri"], given["uri"])) | versions.digests(
        catalog, "unreadable"
    ).astype(bool)
    listed = versions.listed(catalog)
    used = [
        [{"uri": uri, "etag": etag} for uri, etag in each.items()] if each else None
        for each in sources
    ]
    return with_columns(
        given,
        **public,
        etag_listed=_unless(listed.etag, UNKNOWN),
        time_listed=_unless(listed.time, UNKNOWN),
        etag_read=_unless(_or_else(etags, listed.etag), listed.etag),
        size_read=_unless(_or_else(sizes, listed.size), listed.size),
        real_path=_unless(versions.real_paths(public["uri"]), UNKNOWN),
        sources=pa.array(used, OBJECT_COLUMNS["sources"]),
        unreadable=pa.array(unreadable, mask=~unreadable),
    )


def _other_assets(theirs: WorkList, matched: Ints, owners: Ints) -> pa.Table:
    """Return the remembered assets that today's formulas do not use, but earlier ones did."""
    objects = theirs.catalog.objects.append_column(
        "owner", pa.array(owners[theirs.sources.owners()])
    )
    if theirs.catalog.column("asset") is None:
        return objects.slice(0, 0)
    unmatched = ~np.isin(np.arange(len(objects)), matched)
    return objects.filter(unmatched & flags(objects["asset"].is_valid()))


def _or_else(values: Hashes, fallback: Hashes) -> Hashes:
    return np.where(values != UNKNOWN, values, fallback)


def _unless(values: Hashes, usual: Hashes | np.uint64) -> pa.Array:
    """Return the values, with null for those that are as usual, which takes no space."""
    return pa.array(values, mask=values == usual)
