"""Filling some pixels of one pass from its scenes in turn, until no gap is left."""

import functools
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.pixels import band_names
from rasterbatch_workers.pixels.proximity import Proximity
from rasterbatch_workers.pixels.regridding import PixelSet
from rasterbatch_workers.pixels.scaling import Mask, union_masks
from rasterbatch_workers.pixels.scene import Layer, Scene

# The distance from one pixel to another is measured at the first, so the way back may be longer.
_WAY_BACK = 1.01


class Level(IntEnum):
    """How much a scene has at a pixel. The best of the scenes with the highest level gives it."""

    OFF_RASTER = 0
    NO_DATA = 1
    SOME_BANDS = 2
    ALL_BANDS = 3


class Surroundings(NamedTuple):
    """How far `near()` looks, and how that is measured on the target's lattice."""

    proximity: Proximity
    metres: float

    def around(self, rect: PixelWindow) -> PixelWindow:
        return self.proximity.reach(rect, self.metres).around(rect)


class Share(NamedTuple):
    """What one scene gives to the wanted pixels. A later share replaces an earlier one."""

    number: int
    scene: Scene
    positions: Ints | None
    """Which of the wanted pixels it gives; None for all."""
    stored: list[Pixels]


class Filling:
    """The state of some wanted pixels, and of those around them that `near()` tests."""

    def __init__(self, wanted: PixelSet, surroundings: Surroundings | None) -> None:
        self._wanted, self._surroundings = wanted, surroundings
        self._domain = PixelSet(surroundings.around(wanted.rect)) if surroundings else wanted
        self._own = wanted.flat_in(self._domain.rect) if surroundings else None
        """The positions of the wanted pixels in the domain, unless the two are the same."""
        self._levels: NDArray[np.uint8] | None = None
        """For each pixel of the domain; None if the first scene had all bands everywhere."""
        self._gaps: Ints = np.empty(0, np.int64)
        self._tests: list[Flags] = []
        self._shares: list[Share] = []
        self.missing: PixelSet | None = self._domain
        """The pixels to read from the next scene; None if there is no gap."""

    def add(self, number: int, scene: Scene, stored: list[Pixels], off: Flags | None) -> None:
        """Take the next scene's stored values of the `missing` pixels."""
        levels = _levels(scene, stored, off)
        if self._shares:
            self._fill(Share(number, scene, None, stored), levels)
        else:
            self._levels, self._tests = levels, scene.near_tests(stored)
            self._shares.append(Share(number, scene, None, _taken(stored, self._own)))
            if levels is not None:
                self._gaps = np.flatnonzero((levels < Level.ALL_BANDS) & self._matters())
        self.missing = self._domain.subset(self._gaps) if len(self._gaps) else None

    def _fill(self, share: Share, levels: NDArray[np.uint8] | None) -> None:
        assert self._levels is not None
        levels = np.full(len(self._gaps), Level.ALL_BANDS, np.uint8) if levels is None else levels
        better = np.flatnonzero(levels > self._levels[self._gaps])
        filled, stored = self._gaps[better], _taken(share.stored, better)
        self._levels[filled] = levels[better]
        self._gaps = self._gaps[levels < Level.ALL_BANDS]
        for tests, passes in zip(self._tests, share.scene.near_tests(stored), strict=True):
            tests[filled] = passes
        if self._own is not None:
            # Fields may overlap, so a pixel of the domain can be wanted several times.
            origins = np.full(self._domain.size, -1)
            origins[filled] = np.arange(len(filled))
            origins = origins[self._own]
            filled = np.flatnonzero(origins >= 0)
            stored = _taken(stored, origins[filled])
        if len(filled):
            self._shares.append(share._replace(positions=filled, stored=stored))

    def _matters(self) -> Flags | bool:
        """Return which pixels of the domain can affect a wanted pixel."""
        if self._surroundings is None:
            return True
        (proximity, metres), rect = self._surroundings, self._domain.rect
        wanted = np.zeros(rect.area, bool)
        wanted[self._own] = True
        image = wanted.reshape(rect.height, rect.width)
        return proximity.within(image, rect, rect, metres * _WAY_BACK).ravel()

    @property
    def levels(self) -> NDArray[np.uint8] | None:
        """The level of each wanted pixel; None if all have all bands."""
        if self._levels is None or self._own is None:
            return self._levels
        return self._levels[self._own]

    def shares(self) -> Iterator[Share]:
        """Yield each scene's share, with the result of each `near()` after its layers."""
        nears = []
        if self._surroundings and self._shares:
            (rect, flat), wide = self._wanted, self._domain.rect
            for tests, near in zip(self._tests, self._shares[0].scene.nears, strict=True):
                image = tests.reshape(wide.height, wide.width)
                found = self._surroundings.proximity.within(image, wide, rect, near.metres).ravel()
                nears.append(Pixels((found if flat is None else found.take(flat))[None]))
        for share in self._shares:
            yield share._replace(stored=[*share.stored, *_taken(nears, share.positions)])

    def suppliers(self) -> Iterator[tuple[int, Flags | None]]:
        """Yield each scene's number, and which wanted pixels have its data; None for all."""
        if (levels := self.levels) is None:
            yield from ((share.number, None) for share in self._shares)
            return
        unclaimed = levels >= Level.SOME_BANDS
        for share in reversed(self._shares):
            own = unclaimed.copy()
            if share.positions is not None:
                unclaimed[share.positions] = False
                own &= ~unclaimed
            yield share.number, own


def _taken(layers: Sequence[Pixels], positions: Ints | None) -> list[Pixels]:
    if positions is None:
        return list(layers)
    return [
        Pixels(values.take(positions, 1), None if mask is None else mask.take(positions, 1))
        for values, mask in layers
    ]


def _levels(scene: Scene, stored: Sequence[Pixels], off: Flags | None) -> NDArray[np.uint8] | None:
    """Return the level of each pixel, or None if all have all bands."""
    lacking = [_lacking(*pair) for pair in zip(scene.layers, stored, strict=True)]
    partial = functools.reduce(
        union_masks, (None if mask is None else mask.any(axis=0) for mask in lacking), off
    )
    if partial is None or not partial.any():
        return None
    empty = partial.copy()
    for mask, is_measured in zip(lacking, scene.measured, strict=True):
        if is_measured:
            empty &= False if mask is None else mask.all(axis=0)
    levels = np.uint8(Level.ALL_BANDS) - partial.view(np.uint8) - empty.view(np.uint8)
    if off is not None:
        levels[off] = Level.OFF_RASTER
    return levels


def _lacking(layer: Layer, stored: Pixels) -> Mask | None:
    """Return where each band of a layer, other than alpha, has no data."""
    asset = layer.asset
    kind = next(iter(band_names.of_asset(asset.name, asset.uri, asset.band_names)), None)
    if kind == "udm2":  # Its 0 means cloud, and is often declared as nodata.
        return stored.mask
    values, mask = layer.scaling.mask(stored)
    mask = union_masks(mask, _fill(kind, values))
    if mask is not None and layer.alpha in layer.bands and len(layer.bands) > 1:
        return np.delete(mask, layer.bands.index(layer.alpha), axis=0)
    return mask


def _fill(kind: str | None, values: NDArray[Any]) -> Mask | None:
    """Return which values are NaN, or are the fill value of a known mask."""
    found: Mask
    if values.dtype.kind == "f":
        found = np.isnan(values)
    elif kind == "scl":
        found = values == 0
    elif kind == "qa_pixel":
        found = values & 1 == 1
    elif kind == "hls_fmask":
        found = values == 255
    else:
        return None
    return found if found.any() else None
