"""What a run has seen of its objects, and the rows that entries hold for them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import Catalog
from rasterbatch.inputs.columns import flags
from rasterbatch.planning import hashing, matching, versions
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.history import OBJECT_COLUMNS, History, with_columns
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.tasks import schemas

Sources = Mapping[str, str | None]
"""The ETag of each other object that supplied pixels, by its URI."""


class ReadObjects:
    """The versions in which workers have read the rows of a catalog."""

    def __init__(self, catalog: Catalog, history: History) -> None:
        self._history = history
        self._etags, self._sizes = np.zeros((2, len(catalog)), np.uint64)
        self._sources: dict[int, Sources] = {}

    def note(self, row: int, version: Version) -> bool:
        """Note the version of an object; return False if this run has read another one."""
        etag = versions.digest_of_version(version)
        is_consistent = int(self._etags[row]) in (0, etag)
        self._etags[row], self._sizes[row] = etag, version.size
        if version.sources:
            self._sources[row] = {**self._sources.get(row, {}), **dict(version.sources)}
        return is_consistent

    def has_version(self, row: int) -> bool:
        return bool(self._etags[row] or self._sizes[row])

    def has_sources(self, rows: Sequence[int]) -> bool:
        return not self._sources.keys().isdisjoint(rows)

    def rows_of(self, units: WorkList, earlier: Ints) -> tuple[pa.Table, Flags]:
        """Return the units' objects with their `owner`, and which units have rows of two versions.

        `earlier` is the entry that each unit continues, or -1.
        """
        rows, owners = units.sources.flat(), units.sources.owners()
        catalog, etags, sizes = units.catalog.take(rows), self._etags[rows], self._sizes[rows]
        sources = list(map(self._sources.get, rows.tolist()))
        mixed, continued = np.zeros(len(units), bool), earlier >= 0
        if not continued.any():
            return _described(catalog, owners, etags, sizes, sources), mixed
        theirs, at = self._history.units(earlier[continued]), np.full(len(rows), -1)
        at[continued[owners]] = matching.counterparts(units.take(continued), theirs)
        before = theirs.catalog.take(pa.array(at, mask=at < 0))
        listed = versions.listed(before)
        old_etags = _or_else(versions.digests(before, "etag_read"), listed.etag)
        old_sizes = _or_else(versions.digests(before, "size_read"), listed.size)
        # An object that changed unnoticed between two runs has rows of both versions.
        mixed[owners[(etags != UNKNOWN) & (old_etags != UNKNOWN) & (etags != old_etags)]] = True
        if (old_sources := before.column("sources")) is not None:
            sources = [
                {**{each["uri"]: each["etag"] for each in old or ()}, **(new or {})}
                for old, new in zip(old_sources.to_pylist(), sources, strict=True)
            ]
        ours = _described(
            catalog, owners, _or_else(etags, old_etags), _or_else(sizes, old_sizes), sources
        )
        others = _other_assets(theirs, at, np.flatnonzero(continued))
        return schemas.concatenate([ours, others]).sort_by("owner") if len(others) else ours, mixed


def _described(
    catalog: Catalog, owners: Ints, etags: Hashes, sizes: Hashes, sources: Sequence[Sources | None]
) -> pa.Table:
    """Return what the folder remembers of some objects, which leaves out every secret."""
    given = catalog.objects.select([n for n in catalog.objects.column_names if n in OBJECT_COLUMNS])
    public = {
        name: hashing.redact_uris(given[name])
        for name in ("uri", "scene", "sidecars")
        if name in given.column_names
    }
    unreadable = versions.digests(catalog, "unreadable").astype(bool)
    unreadable |= ~flags(pc.equal(public["uri"], given["uri"]))
    listed = versions.listed(catalog)
    used = [
        [{"uri": uri, "etag": etag} for uri, etag in each.items()] if each else None
        for each in sources
    ]
    return with_columns(
        given,
        **public,
        etag_listed=unless(listed.etag, UNKNOWN),
        time_listed=unless(listed.time, UNKNOWN),
        etag_read=unless(_or_else(etags, listed.etag), listed.etag),
        size_read=unless(_or_else(sizes, listed.size), listed.size),
        real_path=unless(versions.real_paths(public["uri"]), UNKNOWN),
        sources=pa.array(used, OBJECT_COLUMNS["sources"]),
        unreadable=unless(unreadable, False),
        owner=pa.array(owners),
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


def unless(values: Hashes | Flags, usual: Hashes | np.uint64 | bool) -> pa.Array:
    """Return the values, with null for those that are as usual, which takes no space."""
    return pa.array(values, mask=values == usual)
