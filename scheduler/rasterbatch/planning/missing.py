"""Which windows and bands a unit lacks, and whether those windows come near its raster."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch.planning import hashing
from rasterbatch.planning.coverage import Coverage
from rasterbatch.planning.requested import RequestedWork
from rasterbatch.planning.window_log import EVERY_WINDOW, NO_WINDOWS, WindowLog, WindowSet
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.windows import FieldJoin, Windows

Extent = tuple[float, float, float, float]
_ANY_EPOCH = 1


class Gap(NamedTuple):
    """Bands that lack the same windows."""

    bands: tuple[str, ...]
    windows: WindowSet


def windows_of(gaps: Iterable[Gap]) -> WindowSet:
    return functools.reduce(WindowSet.union, (gap.windows for gap in gaps), NO_WINDOWS)


class WindowState:
    """A run's windows together with the folder's log, which already includes them."""

    def __init__(self, requested: RequestedWork, log: WindowLog) -> None:
        self.requested, self.log, self._digests = requested, log, requested.digests

    @property
    def epoch(self) -> int:
        return self.log.epoch if self._digests else _ANY_EPOCH

    @functools.cached_property
    def present(self) -> WindowSet:
        return WindowSet(self.log.present) if self._digests else EVERY_WINDOW

    @functools.cached_property
    def numbers(self) -> Ints:
        """The number in the log of each of the run's windows."""
        return self.log.numbers(self._digests.keys) if self._digests else np.zeros(0, np.int64)

    @property
    def removed_count(self) -> int:
        """How many windows have rows, but were not given to this run."""
        return int((self.log.touched & ~self.log.present).sum())

    def set_of(self, rows: Ints) -> WindowSet:
        """Return the set of some of the run's windows, or of some squares of its grid."""
        return WindowSet.of(self.numbers[rows] if self._digests else rows)

    def rows_of(self, windows: WindowSet) -> Ints:
        return np.flatnonzero(windows.contains(self.numbers) if self._digests else windows.flags)

    @functools.cached_property
    def with_shared_ids(self) -> WindowSet:
        """The windows that have several rows, and so cannot be shown to be partly finished."""
        return WindowSet(np.bincount(self.numbers) > 1)

    def gaps(self, coverage: Coverage, bands: tuple[str, ...], *, only_redrawn: bool) -> list[Gap]:
        """Return what a unit with this coverage lacks."""
        if not self._digests:
            done = () if coverage.is_empty else coverage.among(bands)
            lacking = tuple(band for band in bands if band not in done)
            return [Gap(lacking, EVERY_WINDOW)] if lacking and not only_redrawn else []
        gaps: dict[bytes, Gap] = {}
        for band in bands:
            numbers = coverage.missing(band, self.log)
            if len(numbers := numbers[self.log.redrawn[numbers]] if only_redrawn else numbers):
                gap = gaps.setdefault(numbers.tobytes(), Gap((), WindowSet.of(numbers)))
                gaps[numbers.tobytes()] = gap._replace(bands=(*gap.bands, band))
        return list(gaps.values())


class Nearness:
    """Tells which rasters some of the `candidates` come near, without opening any."""

    def __init__(
        self,
        state: WindowState,
        windows: Windows,
        candidates: WindowSet,
        join: FieldJoin | None = None,
    ) -> None:
        self._state, self._index = state, None
        self._near: dict[tuple[Extent, int | None], Ints] = {}
        if windows.are_fields and windows.crs is not None and not candidates.is_empty:
            from rasterbatch_workers.geometry.field_index import FieldIndex

            self._index = FieldIndex(windows, join, candidates.contains(state.numbers))

    def of_extents(
        self,
        extents: NDArray[np.float64],
        windows: WindowSet,
        footprints: NDArray[np.int32] | None = None,
    ) -> Flags:
        """Return which boxes one of the windows comes near. A box of NaN is near every window.

        `footprints` is each raster's row in the join.
        """
        near, known = np.ones(len(extents), bool), np.flatnonzero(np.isfinite(extents).all(axis=1))
        if self._index is None or not len(known):
            return near
        digests = functools.reduce(hashing.mix, extents[known].T.copy().view(np.uint64))
        _, firsts, which = np.unique(digests, return_index=True, return_inverse=True)
        rasters = [
            (tuple(extents[row].tolist()), None if footprints is None else int(footprints[row]))
            for row in known[firsts]
        ]
        for raster in set(rasters) - self._near.keys():
            self._near[raster] = self._state.numbers[self._index.near(*raster)]
        near[known] = np.array([windows.contains(self._near[r]).any() for r in rasters])[which]
        return near

    def of_units(self, units: WorkList, extents: NDArray[np.float64], windows: WindowSet) -> Flags:
        """As `of_extents`, but a window that is paired with an object counts only for that one."""
        near = np.ones(len(units), bool)
        if units.pairing:
            near = units.pairing.counts(units.sources, windows.contains(self._state.numbers)) > 0
        footprints = None if units.footprint is None else units.footprint[near]
        near[near] = self.of_extents(extents[near], windows, footprints)
        return near
