"""What an output folder remembers of its units.

An entry describes one unit at one commit. It is stored as one row for each of the unit's objects,
and the columns about the whole unit are read from its first row. The newest entry of a unit counts.

Under `--per`, rows belong to the entries of periods, which have no objects. Each scene then has an
entry without rows in each of its periods.
"""

import functools
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.catalog.model import COLUMNS, Catalog
from rasterbatch.planning import hashing
from rasterbatch.planning.hashing import Hashes
from rasterbatch.planning.worklist import UnitLabels, WorkList
from rasterbatch_workers.core.arrays import Flags, Ints, ragged_range
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.tasks import schemas


class Kind(IntEnum):
    COMPLETE = 0
    PARTIAL = 1
    """Some of the unit's windows are committed. The unit's complete entry still counts as well."""
    REMOVED = 2


LABEL = "label."
"""Begins the names of the columns that a unit's rows carry."""
EXTENT = ("west", "south", "east", "north")
OBJECT_COLUMNS: dict[str, pa.DataType] = {
    # The block index is large, and the ETag and the time of change are kept as digests.
    **{name: kind for name, kind in COLUMNS.items() if name not in ("layout", "etag", "modified")},
    "etag_listed": pa.uint64(),
    "time_listed": pa.uint64(),
    # These two are null where they equal what was listed.
    "etag_read": pa.uint64(),
    "size_read": pa.uint64(),
    "real_path": pa.uint64(),
    # The other objects that supplied pixels, such as the sources of a VRT.
    "sources": COLUMNS["sidecars"],
    # True if the object cannot be read from this row alone, as when its URL had a signature.
    "unreadable": pa.bool_(),
}
UNIT_COLUMNS: dict[str, pa.DataType] = {
    "first": pa.bool_(),
    "key": pa.uint64(),
    "commit": pa.int64(),
    "kind": pa.int8(),
    # Null where the unit is named by its first object.
    "name": pa.string(),
    "coverage": pa.string(),
    "code": pa.uint64(),
    # The ids of the commits that hold rows of the unit.
    "commits": pa.list_(pa.int64()),
    **dict.fromkeys(EXTENT, pa.float64()),
    # True if rows of an earlier version may remain, for windows not asked for since.
    "restarted": pa.bool_(),
    # True if the unit is to be computed from scratch when a run next selects it.
    "stale": pa.bool_(),
    # True if the entry comes from format 1. It has one row, with the sums of the objects' versions.
    "migrated": pa.bool_(),
    # For a partial entry: a digest of what is being computed, and the encoded WindowSet so far.
    "target": pa.uint64(),
    "finished": pa.binary(),
    # For the entry of a period: the encoded WindowSet that is yet to be computed.
    "pending": pa.binary(),
}
EVENT_COLUMNS: dict[str, pa.DataType] = {
    # The entry replaces the rows of these windows and bands that these commits hold.
    "dropped": pa.binary(),
    "dropped_bands": pa.string(),
    "dropped_from": pa.list_(pa.int64()),
    # The key that the unit's rows in `dropped_from` still have, if the unit has been renamed.
    "former_key": pa.uint64(),
    # The windows that no earlier entry had found on a raster.
    "touched": pa.binary(),
}
"""What finalizing has yet to do for an entry. A finalized entry no longer has these columns."""
TYPES = OBJECT_COLUMNS | UNIT_COLUMNS | EVENT_COLUMNS
_REQUIRED = pa.schema({name: TYPES[name] for name in ("first", "key", "commit", "kind", "uri")})


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """Return one table of entries. Each table leaves out the columns that it has no value in."""
    return schemas.concatenate([_REQUIRED.empty_table(), *tables])


def with_columns(table: pa.Table, **values: Any) -> pa.Table:
    """Return entries with columns added or replaced, leaving out any that is entirely null."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, value in values.items():
        if isinstance(value, pa.Array | pa.ChunkedArray):
            columns[name] = value.cast(TYPES.get(name, value.type))
        elif isinstance(value, np.ndarray):
            columns[name] = pa.array(value, TYPES[name])
        else:
            columns[name] = pa.repeat(pa.scalar(value, TYPES[name]), len(table))
    return pa.table(
        {
            name: column
            for name, column in columns.items()
            if column.null_count < len(column) or name in _REQUIRED.names
        }
    )


class History:
    """A table of entries. An entry's number is its position among them."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table.combine_chunks()
        starts = np.flatnonzero(table["first"].to_numpy())
        self.objects = Ragged.of_sizes(np.arange(len(table)), np.diff(starts, append=len(table)))
        """The rows of each entry."""
        self.keys: Hashes = self.numbers("key")
        self._kinds: Ints = self.numbers("kind")

    def __len__(self) -> int:
        return len(self.objects)

    def column(self, name: str, entries: Ints | None = None) -> pa.ChunkedArray:
        """Return a column about whole units. The entry -1 gives null."""
        firsts = self.objects.starts
        rows = (
            pa.array(firsts)
            if entries is None
            else pc.take(firsts, pa.array(entries, mask=entries < 0))
        )
        if name not in self.table.column_names:
            return pa.chunked_array([pa.nulls(len(rows), TYPES[name])])
        return self.table[name].take(rows)

    def numbers(self, name: str, entries: Ints | None = None) -> NDArray[Any]:
        """Return a column of numbers or flags, with zero or false for null."""
        column = self.column(name, entries)
        return np.asarray(column.fill_null(pa.scalar(0).cast(column.type)).to_numpy())

    def extents(self, entries: Ints) -> NDArray[np.float64]:
        """Return the rasters' boxes in degrees, with NaN where they are unknown."""
        return np.column_stack([self.column(name, entries).to_numpy() for name in EXTENT])

    @functools.cached_property
    def newest(self) -> Ints:
        """The newest entry of each key."""
        return self._newest_of(np.arange(len(self)))

    @functools.cached_property
    def complete(self) -> Ints:
        """The entries of the units that have been completed, and not removed since."""
        newest = self._newest_of(np.flatnonzero(self._kinds != Kind.PARTIAL))
        return newest[self._kinds[newest] == Kind.COMPLETE]

    @functools.cached_property
    def partial(self) -> Ints:
        """The entries of the units that a run began, and did not complete."""
        return np.asarray(self.newest[self._kinds[self.newest] == Kind.PARTIAL])

    def find(self, keys: Hashes, among: Ints) -> Ints:
        """Return the entry with each key, or -1."""
        entries: Ints = np.append(among, -1)
        return entries[hashing.positions(keys, self.keys[among])]

    def take(self, entries: Ints) -> pa.Table:
        return self.table.take(self.objects.take(entries).flat())

    def current(self, *, with_removals: bool) -> pa.Table:
        """Return the entries that still count, without their events.

        A removal is needed for as long as another ledger may hold an older entry of its unit.
        """
        not_partial = self._newest_of(np.flatnonzero(self._kinds != Kind.PARTIAL))
        kept = np.union1d(not_partial if with_removals else self.complete, self.partial)
        table = self.table if len(kept) == len(self) else self.take(kept)
        return with_columns(table, **dict.fromkeys(EVENT_COLUMNS))

    def units(self, entries: Ints) -> WorkList:
        """Return the units of some entries, as discovery and grouping once gave them."""
        table, sizes = self.take(entries), self.objects.sizes[entries]
        labels = {
            name.removeprefix(LABEL): table[name]
            for name in table.column_names
            if name.startswith(LABEL)
        }
        names = pc.coalesce(*(table[n] for n in ("name", "uri") if n in table.column_names))
        objects = table.select([name for name in table.column_names if name in OBJECT_COLUMNS])
        return WorkList.of(
            Catalog(objects, {}),
            Ragged.of_sizes(np.arange(len(table)), sizes),
            UnitLabels(names, labels),
            self.keys[entries],
        )

    def holding(self, name: str, entries: Ints) -> Flags:
        """Return which entries have a value in a column for any of their objects."""
        if name not in self.table.column_names or not len(entries):
            return np.zeros(len(entries), bool)
        objects = self.objects.take(entries)
        rows = ragged_range(objects.starts.astype(np.int64), objects.sizes.astype(np.int64))
        return objects.reduce(np.logical_or, self.table[name].is_valid().to_numpy()[rows])

    def _newest_of(self, entries: Ints) -> Ints:
        # The sort is stable, so that of two entries in one commit the later one counts.
        order = entries[np.lexsort((self.numbers("commit", entries), self.keys[entries]))]
        keys = self.keys[order]
        return np.sort(order[np.append(keys[1:] != keys[:-1], True)[: len(order)]])
