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
    """The revision of the user's function."""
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
    work: WorkList
    rows_to_drop: WorkList
    """Units that redrawn fields have moved away from: rows to drop, but nothing to read."""
    replaces_rows: tuple[bool, ...] = ()
    """For each subset, whether it outdates rows."""
    skipped: int = 0
    unchecked: int = 0

    @classmethod
    def everything(cls, work: WorkList) -> "Remaining":
        return cls(work=work, rows_to_drop=work.take(slice(0)))


def finished_before(work: WorkList, history: History) -> Flags:
    return np.isin(work.keys, history.entries["key"].to_numpy())


def remaining(work: WorkList, history: History, requested: RequestedWork) -> Remaining:
    """Return the units that are new or changed, and of the others the windows that are."""
    pasts = _UnitHistory(history.entries)
    if not len(pasts.keys) or not len(work):
        return Remaining.everything(work)
    past = np.searchsorted(pasts.keys, work.keys) % len(pasts.keys)
    now = listed(work)
    current = (pasts.keys[past] == work.keys) & pasts.unchanged(past, now, requested.code)
    pending, rows_to_drop = ~current, np.zeros(len(work), bool)
    subset, counts = work.subset.copy(), work.window_counts.copy()
    subsets: list[Rows] = []
    replaces_rows: list[bool] = []
    for units in _groups(np.flatnonzero(current), pasts.signatures[past]):
        if requested.digests is None:
            break
        sets = [history.window_sets.get(name) for name in pasts.window_sets(past[units[0]])]
        lacking, outdates = _lacking(requested.digests, [each for each in sets if each])
        # A set whose file is gone may have left rows of any window.
        outdates |= bool(pasts.restarted[past[units[0]]]) or not all(sets)
        if not lacking.any():
            continue
        own = (
            work.pairing.counts(work.sources.take(units), lacking)
            if work.pairing
            else np.full(len(units), lacking.sum())
        )
        near = (own > 0) & _may_touch(
            work.take(units), pasts.extents(past[units]), requested.windows, lacking
        )
        if requested.divisible:
            subset[units], counts[units] = len(subsets), np.minimum(counts[units], own)
            subsets.append(np.flatnonzero(lacking))
            replaces_rows.append(outdates)
        pending[units] = near if requested.divisible or not outdates else own > 0
        rows_to_drop[units] = (own > 0) & ~pending[units] & outdates
    work = replace(work, subset=subset, window_counts=counts, subsets=tuple(subsets))
    blind = ~pending & (now.etag == UNKNOWN) & (now.time == UNKNOWN)
    return Remaining(
        work=work.take(pending),
        rows_to_drop=work.take(rows_to_drop),
        replaces_rows=tuple(replaces_rows),
        skipped=work.sources.take(~pending).total,
        unchecked=work.sources.take(blind).total,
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

    def window_sets(self, past: int) -> list[int]:
        return list(self._sets[self._starts[past] : self._stops[past]].tolist())

    def extents(self, pasts: Ints) -> NDArray[np.float64]:
        rows = self._entries.select(EXTENT).take(self._order[self._starts[pasts]])
        return np.column_stack([column.to_numpy() for column in rows.columns])

    def unchanged(self, pasts: Ints, now: Listed, code: int) -> Flags:
        """Return which units are as they were, as far as discovery can tell."""

        def then(name: str) -> Hashes:
            return np.asarray(self._column(name)[self._starts[pasts]])

        # A stale manifest goes on naming the version that it named last time.
        same_etag = (now.etag == then("etag_listed")) | (now.etag == then("etag_read"))
        same_size = (
            (now.size == UNKNOWN)
            | (now.size == then("size_listed"))
            | (now.size == then("size_read"))
        )
        same_time = (
            (now.time == UNKNOWN)
            | (then("time_listed") == UNKNOWN)
            | (now.time == then("time_listed"))
        )
        same = np.where(now.etag != UNKNOWN, same_etag, same_size & same_time)
        return same & (then("code") == np.uint64(code)) & ~self._mixed[pasts]


def _groups(units: Ints, signatures: Hashes) -> list[Ints]:
    units = units[np.argsort(signatures[units])]
    return np.split(units, group_starts(signatures[units])[1:]) if len(units) else []


def _lacking(wanted: WindowDigests, computed: list[WindowDigests]) -> tuple[Flags, bool]:
    """Return which windows the sets, oldest first, do not cover, and whether any is redrawn."""
    keys = np.concatenate([wanted.keys[:0], *(each.keys for each in reversed(computed))])
    prints = np.concatenate([wanted.keys[:0], *(each.fingerprints for each in reversed(computed))])
    keys, newest = np.unique(keys, return_index=True)
    lacking = ~np.isin(wanted.fingerprints, prints[newest])
    return lacking, bool(np.isin(wanted.keys[lacking], keys).any())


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
