"""Which fields each scene may supply pixels to."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely

from rasterbatch.job import Job
from rasterbatch.planning.pairing import Pairing
from rasterbatch.planning.periods import placements
from rasterbatch.planning.periods.placements import EAST, WEST, of_scenes
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import (
    Flags,
    Floats,
    Ints,
    positions_by_value,
    ragged_range,
)
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.sized_cache import SizedCache
from rasterbatch_workers.core.windows import Rows, Windows
from rasterbatch_workers.geometry import projection
from rasterbatch_workers.geometry.antimeridian import LONLAT
from rasterbatch_workers.geometry.footprints import FieldFootprints

_CACHED_PAIRS = 2**22
# Searching an index of all fields is quicker than testing more of them than this.
_FEW_FIELDS = 256
# Only some scenes are measured, each at its middle, so `--size` allows for larger pixels elsewhere.
_PIXEL_SLACK = 1.25
_LEAST_PIXEL_M = 32


class Pairs(NamedTuple):
    scenes: Ints
    windows: Rows
    whole: Flags
    """Whether the scene's footprint holds the whole field."""


class Reach:
    """Finds the fields of scenes, by their footprints or by the ids that pair them."""

    def __init__(self, job: Job, windows: Windows, pixel_m: float = 0) -> None:
        """`pixel_m` is the width of the coarsest pixels that the scenes are known to have."""
        if windows.crs is None or projection.conversion(windows.crs, LONLAT) is None:
            raise InputError(
                "--per compares fields with scenes on the Earth, so the fields need a CRS there; "
                "state it with --fields-crs"
            )
        self.metres = job.task.reach_m(max(pixel_m * _PIXEL_SLACK, _LEAST_PIXEL_M))
        self._windows, self._fields = windows, FieldFootprints(windows, self.metres)
        self._cache = SizedCache[tuple[Rows, Flags]](_CACHED_PAIRS)

    def longitudes(self, scenes: WorkList) -> Floats:
        """Return the west and east between which the fields of each scene can lie."""
        if (pairing := Pairing.of(scenes.catalog, self._windows)) is None:
            return placements.longitudes_of(of_scenes(scenes, "geometry"))
        groups = pairing.of_object[scenes.sources.firsts]
        fields = pairing.rows[pairing.edges[groups].clip(max=len(pairing.rows) - 1)]
        return np.tile(np.nan_to_num(self._fields.longitudes(fields))[:, None], 2)

    def paired(self, scenes: WorkList) -> WorkList:
        """Return the scenes with their `pairing`, which `pairs` needs."""
        return replace(scenes, pairing=Pairing.of(scenes.catalog, self._windows))

    def pairs(self, scenes: WorkList, chosen: Ints, among: Flags | None = None) -> Iterator[Pairs]:
        """Yield the pairs of the chosen placements and the fields, or the fields `among` them.

        They come a day at a time, since those of a year and a country would not fit in memory.
        """
        days = placements.times_of(scenes.take(chosen)).astype("datetime64[D]").view(np.int64)
        few = np.flatnonzero(among) if among is not None and among.sum() <= _FEW_FIELDS else None
        for rows in positions_by_value(days).values():
            own = scenes.take(chosen[rows])
            found = _by_id(own) if scenes.pairing else self._by_footprint(own, few)
            keep = np.ones(len(found.windows), bool) if among is None else among[found.windows]
            west, east = (placements.label(own, side) for side in (WEST, EAST))
            if np.isfinite(west).any() or np.isfinite(east).any():
                longitudes = self._fields.longitudes(found.windows)
                keep &= (west[found.scenes] <= longitudes) & (longitudes < east[found.scenes])
            yield Pairs(chosen[rows][found.scenes[keep]], found.windows[keep], found.whole[keep])

    def _by_footprint(self, scenes: WorkList, few: Rows | None) -> Pairs:
        found = [
            self._of_footprint(each, few) for each in of_scenes(scenes, "geometry").to_pylist()
        ]
        return Pairs(
            np.repeat(np.arange(len(scenes)), [len(rows) for rows, _ in found]),
            np.concatenate([rows for rows, _ in found]),
            np.concatenate([whole for _, whole in found]),
        )

    def _of_footprint(self, footprint: bytes, few: Rows | None) -> tuple[Rows, Flags]:
        key = footprint + (b"" if few is None else few.tobytes() + b"few")
        if (found := self._cache.get(key)) is None:
            shape = shapely.from_wkb(footprint)
            rows = self._fields.reached(shape, few)
            found = rows, self._fields.held(shape, rows) if len(rows) else rows > 0
            self._cache.put(key, found, len(rows) + len(key))
        return found


def _by_id(scenes: WorkList) -> Pairs:
    assert scenes.pairing
    edges, groups = scenes.pairing.edges, scenes.pairing.of_object[scenes.sources.firsts]
    sizes = edges[groups + 1] - edges[groups]
    windows = scenes.pairing.rows[ragged_range(edges[groups], sizes)]
    return Pairs(np.repeat(np.arange(len(scenes)), sizes), windows, np.ones(len(windows), bool))
