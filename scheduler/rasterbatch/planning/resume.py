"""What is left to do, given what an output folder already holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rasterbatch.planning import hashing
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.versions import Listed, WindowDigests, listed, window_set
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags, Ints, group_starts
from rasterbatch_workers.core.windows import Rows, Windows
from rasterbatch_workers.tasks.base import WindowTask

EXTENT = ("west", "south", "east", "north")


@dataclass(frozen=True, slots=True)
class History:
    """What earlier runs finished."""

    entries: pa.Table
    """The ledgers' entries, oldest first."""
    window_sets: Mapping[int, WindowDigests]


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestedWork:
    """What this run wants of each unit."""

    windows: Windows
    digests: WindowDigests | None
    """None for whole rasters and grids, whose windows have no rows."""
    code: int
    """A hash of the revision of the user's function."""
    divisible: bool
    """Whether some of a unit's windows can be computed without the others."""

    @classmethod
    def of(cls, task: WindowTask[Any], windows: Windows) -> "RequestedWork":
        windows, with_attributes = windows.packed(), task.labels == "attributes"
        return cls(
            windows=windows,
            digests=window_set(windows, with_attributes=with_attributes) if windows else None,
            code=hashing.of_text(task.revision()),
            divisible=task.access == "pixels",
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Remaining:
    """The work that earlier runs have left to do."""

    work: WorkList
    rows_to_drop: WorkList
    """Units that changed fields no longer touch: they have rows to drop, but nothing to read."""
    replaces_rows: tuple[bool, ...] = ()
    """For each of `work.subsets`, whether its results supersede earlier rows."""
    skipped: int = 0
    """The number of objects that need not be read again."""
    unchecked: int = 0
    """How many skipped objects have no ETag or modification time that could show a change."""

    @classmethod
    def everything(cls, work: WorkList) -> "Remaining":
        return cls(work=work, rows_to_drop=work.take(slice(0)))


def finished_before(work: WorkList, history: History) -> Flags:
    """Return which units have an entry in the history, whatever its version."""
    return np.isin(work.keys, history.entries["key"].to_numpy())


def remaining(work: WorkList, history: History, requested: RequestedWork) -> Remaining:
    """Return new or changed units, plus the new or changed windows of unchanged units."""
    unit_history = _UnitHistory(history.entries)
    if not len(unit_history.keys) or not len(work):
        return Remaining.everything(work)
    history_row = np.searchsorted(unit_history.keys, work.keys) % len(unit_history.keys)
    now = listed(work)
    current = (unit_history.keys[history_row] == work.keys) & unit_history.unchanged(
        history_row, now, requested.code
    )
    pending, rows_to_drop = ~current, np.zeros(len(work), bool)
    subset, counts = work.subset.copy(), work.window_counts.copy()
    subsets: list[Rows] = []
    replaces_rows: list[bool] = []
    for units in _groups(np.flatnonzero(current), unit_history.signatures[history_row]):
        if requested.digests is None:
            break
        sets = [
            history.window_sets.get(name)
            for name in unit_history.window_sets(history_row[units[0]])
        ]
        uncomputed, supersedes = _uncomputed_windows(
            requested.digests, [each for each in sets if each]
        )
        # If the file of a window set is missing, any window may have earlier rows.
        supersedes |= bool(unit_history.restarted[history_row[units[0]]]) or not all(sets)
        if not uncomputed.any():
            continue
        own_counts = (
            work.pairing.counts(work.sources.take(units), uncomputed)
            if work.pairing
            else np.full(len(units), uncomputed.sum())
        )
        near = (own_counts > 0) & _may_touch(
            work.take(units),
            unit_history.extents(history_row[units]),
            requested.windows,
            uncomputed,
        )
        if requested.divisible:
            subset[units], counts[units] = len(subsets), np.minimum(counts[units], own_counts)
            subsets.append(np.flatnonzero(uncomputed))
            replaces_rows.append(supersedes)
        pending[units] = near if requested.divisible or not supersedes else own_counts > 0
        rows_to_drop[units] = (own_counts > 0) & ~pending[units] & supersedes
    work = replace(work, subset=subset, window_counts=counts, subsets=tuple(subsets))
    unchecked = ~pending & (now.etag == UNKNOWN) & (now.time == UNKNOWN)
    return Remaining(
        work=work.take(pending),
        rows_to_drop=work.take(rows_to_drop),
        replaces_rows=tuple(replaces_rows),
        skipped=work.sources.take(~pending).total,
        unchecked=work.sources.take(unchecked).total,
    )


class _UnitHistory:
    """For each unit, the entries since it was last computed from scratch."""

    def __init__(self, entries: pa.Table) -> None:
        self._order = np.argsort(entries["key"].to_numpy(), kind="stable")
        self._entries = entries
        keys, position = self._column("key"), np.arange(len(self._order))
        firsts = group_starts(keys)
        stops = np.append(firsts[1:], len(keys))[: len(firsts)]
        last_fresh = np.maximum.accumulate(np.where(self._column("fresh"), position, -1))
        usable = last_fresh[stops - 1] >= firsts
        self._starts, self._stops = last_fresh[stops - 1][usable], stops[usable]
        self.keys: Hashes = keys[self._starts]
        self._sets = self._column("windows")
        self.restarted: Flags = self._starts > firsts[usable]
        """Whether rows of an earlier version may remain, for windows not selected since."""
        # Units with equal signatures were computed for the same sequence of window sets.
        self.signatures = (
            self._summed(hashing.mix(position - last_fresh, self._sets)) + self.restarted
        )
        # An object that changed unnoticed between two runs has rows of both versions.
        read = self._column("etag_read")
        self._mixed = self._summed((read != UNKNOWN) & (read != read[last_fresh])) > 0

    def _column(self, name: str) -> np.ndarray:
        return self._entries[name].to_numpy()[self._order]  # type: ignore[no-any-return]

    def _summed(self, values: np.ndarray) -> Hashes:
        before = np.append(UNKNOWN, np.cumsum(values, dtype=np.uint64))
        return before[self._stops] - before[self._starts]  # type: ignore[no-any-return]

    def window_sets(self, history_row: int) -> list[int]:
        return list(self._sets[self._starts[history_row] : self._stops[history_row]].tolist())

    def extents(self, history_rows: Ints) -> NDArray[np.float64]:
        rows = self._entries.select(EXTENT).take(self._order[self._starts[history_rows]])
        return np.column_stack([column.to_numpy() for column in rows.columns])

    def unchanged(self, history_rows: Ints, now: Listed, code: int) -> Flags:
        """Return which units have the same listed version and user code as last time."""

        def recorded(name: str) -> Hashes:
            return np.asarray(self._column(name)[self._starts[history_rows]])

        # A stale manifest still lists the old ETag, so accept either the ETag that was listed or
        # the one that was read.
        same_etag = (now.etag == recorded("etag_listed")) | (now.etag == recorded("etag_read"))
        same_size = (
            (now.size == UNKNOWN)
            | (now.size == recorded("size_listed"))
            | (now.size == recorded("size_read"))
        )
        same_time = (
            (now.time == UNKNOWN)
            | (recorded("time_listed") == UNKNOWN)
            | (now.time == recorded("time_listed"))
        )
        same = np.where(now.etag != UNKNOWN, same_etag, same_size & same_time)
        return same & (recorded("code") == np.uint64(code)) & ~self._mixed[history_rows]


def _groups(units: Ints, signatures: Hashes) -> list[Ints]:
    units = units[np.argsort(signatures[units])]
    return np.split(units, group_starts(signatures[units])[1:]) if len(units) else []


def _uncomputed_windows(wanted: WindowDigests, computed: list[WindowDigests]) -> tuple[Flags, bool]:
    """Return which wanted windows are new or changed, and whether any of them is changed.

    `computed` holds the window sets of earlier runs, oldest first.
    """
    keys = np.concatenate([wanted.keys[:0], *(each.keys for each in reversed(computed))])
    fingerprints = np.concatenate(
        [wanted.keys[:0], *(each.fingerprints for each in reversed(computed))]
    )
    keys, newest = np.unique(keys, return_index=True)
    uncomputed = ~np.isin(wanted.fingerprints, fingerprints[newest])
    return uncomputed, bool(np.isin(wanted.keys[uncomputed], keys).any())


def _may_touch(
    work: WorkList, extents: NDArray[np.float64], windows: Windows, chosen: Flags
) -> Flags:
    """Return which units one of the chosen windows comes near; `extents` are in degrees or NaN."""
    near = np.ones(len(extents), bool)
    if not windows.are_fields or windows.crs is None:
        return near
    from rasterbatch_workers.geometry.field_index import FieldIndex

    index, known = FieldIndex(windows, work.join, chosen), np.isfinite(extents).all(axis=1)
    distinct, firsts, which = np.unique(
        extents[known], axis=0, return_index=True, return_inverse=True
    )
    footprints = repeat(None) if work.footprint is None else work.footprint[known][firsts].tolist()
    rasters = zip(map(tuple, distinct), footprints, strict=False)
    near[known] = np.array([len(index.near(*raster)) > 0 for raster in rasters], bool)[which]
    return near
