"""Which scenes of a period each field uses, and in which order.

Nothing here depends on a unit's other fields, so a run for some fields equals a run for all.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.periods import Times
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.core.windows import Rows
from rasterbatch_workers.masks.cache import Nearby, WindowMaskCache
from rasterbatch_workers.masks.window_masks import WindowMasks

_REACHED, _HELD = 1, 2


class SceneChoice:
    """The scenes of some fields. A field is known by its position in `rows`."""

    def __init__(
        self,
        unit: Unit,
        rows: Rows,
        mask_cache: WindowMaskCache,
        reach_m: float,
        grid_of: Callable[[int], GeoBox | None],
    ) -> None:
        """`grid_of` opens a scene, and gives None if it is left out."""
        self._unit, self.rows, self._mask_cache, self._grid_of = unit, rows, mask_cache, grid_of
        numbers = itertools.groupby(range(len(unit.scenes)), lambda n: unit.scenes[n].overflight)
        self.passes = [np.array(list(scenes)) for _, scenes in numbers]
        """The scenes of each pass, in the order of time."""
        self._fits = np.zeros((len(unit.scenes), len(rows)), np.uint8)
        self._supplied = np.zeros(self._fits.shape, bool)
        for scenes in self.passes:
            for number in scenes.tolist():
                self._fits[number] = self._reached(number, reach_m)
            has_choice = self._fits[scenes].sum(axis=0) > 1
            for number in scenes.tolist():
                if len(asked := np.flatnonzero(has_choice & (self._fits[number] > 0))):
                    self._fits[number, asked[self._held(number, rows[asked], reach_m)]] = _HELD

    def _reached(self, number: int, reach_m: float) -> Flags:
        scene, reached = self._unit.scenes[number], np.ones(len(self.rows), bool)
        if scene.footprint is not None:
            reached = self._mask_cache.reached(scene.footprint, self.rows, reach_m)
        if any(map(math.isfinite, scene.longitudes)):
            west, east = scene.longitudes
            longitudes = self._mask_cache.longitudes(self.rows, reach_m)
            reached = reached & (west <= longitudes) & (longitudes < east)
        return reached

    def _held(self, number: int, rows: Rows, reach_m: float) -> Flags:
        if (footprint := self._unit.scenes[number].footprint) is not None:
            return self._mask_cache.held(footprint, rows, reach_m)
        masks = self._masks_on(number, rows)
        if masks is None or masks.runs is None:
            return np.zeros(len(rows), bool)
        owners = masks.frame_owner[masks.runs.owner]
        on_raster = masks.runs._replace(owner=owners).sizes(len(masks.windows))
        return np.isin(rows, masks.windows[on_raster >= masks.sizes * (1 - 1e-9)])

    def _masks_on(self, number: int, rows: Rows) -> WindowMasks | None:
        if (grid := self._grid_of(number)) is None:
            return None
        self._mask_cache.check(self._unit.assets[self._unit.scenes[number].assets[0]].uri, grid)
        return self._mask_cache.place(grid, rows, Nearby(rows))

    def on_a_raster(self, home: int, within_home: Flags) -> Rows:
        """Return the fields that lie on a raster of one of their scenes.

        A scene is opened only for a field that misses its better scenes, and so needs it anyway.
        """
        found = within_home & (self._fits[home] > 0)
        tries = [(home, _REACHED), *itertools.product(range(len(self._fits)), [_HELD])]
        tries += itertools.product(range(len(self._fits)), [_REACHED])
        for number, least in tries:
            asked = np.flatnonzero(~found & (self._fits[number] >= least))
            if len(asked) and (masks := self._masks_on(number, self.rows[asked])):
                found[asked] = np.isin(self.rows[asked], masks.windows)
        return self.rows[found]

    def orders(self, scenes: Ints, fields: Ints) -> tuple[Ints, list[list[int]]]:
        """Return the distinct orders that fields have for one pass, and the order of each field."""
        fits = self._fits[scenes[0] : scenes[-1] + 1, fields]
        order_of = np.zeros(len(fields), np.int64)
        for fit in fits:
            _, examples, order_of = np.unique(order_of * 3 + fit, True, True)
        return order_of, [
            [*scenes[fit == _HELD].tolist(), *scenes[fit == _REACHED].tolist()]
            for fit in fits[:, examples].T
        ]

    def times(self, rows: Rows) -> Times:
        """Return the time of each field's earliest scene in each pass; NaT if there is none."""
        stated = [scene.time and scene.time.replace(tzinfo=None) for scene in self._unit.scenes]
        times, fields = np.array(stated, "datetime64[us]"), np.searchsorted(self.rows, rows)
        own = np.where(self._fits[:, fields] > 0, times[:, None], np.datetime64("NaT", "us"))
        return np.asarray(np.fmin.reduceat(own, [scenes[0] for scenes in self.passes]))

    def note_supplied(self, number: int, fields: Ints) -> None:
        self._supplied[number, fields] = True

    def suppliers(self, rows: Rows) -> Ragged:
        """Return the scenes that have supplied data to each of some fields."""
        fields = np.searchsorted(self.rows, rows)
        return self._listed(self._supplied[:, fields], fields)

    def names(self, row: int, scenes: set[int]) -> list[str]:
        """Return the names of some scenes of a field, in the order of `suppliers`."""
        numbers: Sequence[int] = list(scenes)
        if len(scenes) > 1:
            chosen = np.isin(np.arange(len(self._fits)), numbers)[:, None]
            numbers = self._listed(chosen, np.searchsorted(self.rows, [row]))[0].tolist()
        return [self._unit.scenes[number].name for number in numbers]

    def _listed(self, chosen: Flags, fields: Ints) -> Ragged:
        """Return each field's chosen scenes by pass, with the best of each pass first."""
        places = np.zeros(chosen.shape, np.int32)
        for scenes in self.passes:
            part = slice(scenes[0], scenes[-1] + 1)
            places[part] = 2 * scenes[:, None] + 1
            best = scenes[0] + (self._fits[part, fields] * chosen[part]).argmax(axis=0)
            places[best, np.arange(len(fields))] = 2 * scenes[0]
        owners, numbers = np.nonzero(chosen.T)
        order = np.lexsort((places[numbers, owners], owners))
        return Ragged.of_sizes(numbers[order], chosen.sum(axis=0))
