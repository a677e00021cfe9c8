"""Giving the pixels of a scene their ground areas and their weights.

Weights that are no finer than the scene are looked up at the centre of each of its pixels. Finer
ones are selected by each window on their own grid, and summed by the pixel of the scene that they
lie in. Those sums hold for every date on that grid.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rasterbatch_workers.core.arrays import Floats, Ints, group_starts
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.geometry import lattice, projection
from rasterbatch_workers.geometry.areas import PixelAreas
from rasterbatch_workers.masks import batches, slicing
from rasterbatch_workers.masks.batches import Batch, Batching
from rasterbatch_workers.masks.runs import Runs
from rasterbatch_workers.masks.window_masks import WindowMasks, clip_rects
from rasterbatch_workers.pixels.regridding import PixelSet, Regridding
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows
from rasterbatch_workers.tasks.weights_raster import WeightsRaster

# Grids whose pixels differ only by rounding count as equally fine.
_FINER_BELOW = 0.999
_BYTES_PER_SUM = 32
_PIXEL = np.array([[0, 0], [1, 0], [0, 1]])


class Weighting:
    """The areas and weights of one scene's pixels."""

    def __init__(
        self, unit: OpenUnit, placed: SceneWindows, weights: str | None, *, with_areas: bool
    ) -> None:
        self._unit, (self._scene, self._masks) = unit, placed
        grid, period = self._scene.grid, unit.progress.period
        self._by_area = weights == "area"
        self._areas = PixelAreas(self._scene.uri, grid) if with_areas or self._by_area else None
        self._raster: WeightsRaster | None = None
        self.is_finer = False
        """Whether the weights come from `fine_batchings`, and not from `of`."""
        if weights and not self._by_area:
            self._raster = raster = WeightsRaster(weights, unit)
            self._to_weights = Regridding(weights, raster.grid, grid)
            own = period.home_grid(self._scene) if period else grid
            self.is_finer = raster.kept(("finer", own), lambda: (_is_finer(raster.grid, own), 0))

    def of(
        self, batching: Batching, batch: Batch, *, keep_index: bool
    ) -> tuple[Floats | None, Floats | None]:
        """Return the area and the weight of each pixel of a batch, where they are wanted."""
        areas = None
        if self._areas:
            areas = _of_batch(self._areas_of, batching, batch, keep_index)
        if self._raster and not self.is_finer:
            return areas, _of_batch(self._weights_of, batching, batch, keep_index)
        return areas, areas if self._by_area else None

    def _areas_of(self, pixels: PixelSet) -> Floats:
        assert self._areas
        image = np.broadcast_to(self._areas.of(pixels.rect), pixels.rect[:1:-1]).ravel()
        return image if pixels.flat is None else image.take(pixels.flat)

    def _weights_of(self, pixels: PixelSet) -> Floats:
        assert self._raster
        if not (source := self._to_weights.source_rect(pixels.rect)).area:
            return np.full(pixels.size, np.nan)
        lookup = self._to_weights.lookup(pixels, source)
        values, off = lookup.take(Pixels(self._raster.read(lookup.source)[None]))
        return np.asarray(values[0] if off is None else np.where(off[0], np.nan, values[0]))

    def fine_batchings(self, max_pixels: int) -> Iterable[Batching]:
        """Return batches of the scene's pixels, each weighted by the finer weights within it."""
        raster, masks, scene = self._raster, self._masks, self._scene
        assert raster

        def make() -> tuple[tuple[list[Batching] | None], int]:
            made, size_bytes = [], 0
            for batching in self._fine_batchings(max_pixels):
                made.append(batching)
                size_bytes += batching.pixels * _BYTES_PER_SUM
                if size_bytes > raster.cache.limit_bytes // 2:
                    return (None,), 0
            return (made,), size_bytes + masks.windows.nbytes

        key = scene.grid, scene.block_shape, max_pixels, masks.windows.tobytes()
        (kept,) = raster.kept(key, make)
        return self._fine_batchings(max_pixels) if kept is None else kept

    def _fine_batchings(self, max_pixels: int) -> Iterator[Batching]:
        waiting: list[tuple[Ints, Ints, Floats]] = []

        def batched() -> Batching:
            owners, places, weights = map(np.concatenate, zip(*waiting, strict=True))
            waiting.clear()
            rows, cols = np.divmod(places, self._scene.grid.width)
            runs = Runs(owner=owners, row=rows, start=cols, stop=cols + 1, weight=weights)
            by_patch = bool(self._unit.unit.scenes)
            return batches.batch_runs(runs, self._scene.block_shape, max_pixels, by_patch)

        held = 0
        for sums in self._fine_sums(max_pixels):
            waiting.append(sums)
            if (held := held + len(sums[0])) > max_pixels // 4:
                held = 0
                yield batched()
        if held:
            yield batched()

    def _fine_sums(self, max_pixels: int) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Yield windows, flat positions on the scene's grid, and the weight that each pair has."""
        raster, grid = self._raster, self._scene.grid
        assert raster
        to_scene = Regridding(raster.uri, grid, raster.grid)

        def weights_of(pixels: PixelSet) -> Floats:
            image = raster.read(pixels.rect).ravel()
            return image if pixels.flat is None else image.take(pixels.flat)

        for batching in self._on_weights_grid(max_pixels):
            for batch in batching.batches:
                self._unit.unit_io.check()
                weights = _of_batch(weights_of, batching, batch, False)
                places = _of_batch(
                    lambda each: _places(to_scene, each, grid), batching, batch, False
                )
                if batch.weights:
                    weights *= np.repeat(*batch.weights)
                owners = np.repeat(batch.owners, np.diff(batch.starts, append=len(weights)))
                places[np.isnan(weights)] = -1
                owners, places, weights = _summed(owners, places, weights)
                kept = np.flatnonzero((places >= 0) & self._holds(owners, places))
                kept = kept[np.lexsort((places[kept], owners[kept]))]
                if len(kept):
                    yield _summed(owners[kept], places[kept], weights[kept])

    def _holds(self, owners: Ints, places: Ints) -> Any:
        """Return which pixels lie in their windows, since rectangles were widened to find them."""
        if self._unit.workspace.windows.are_fields:
            return True
        frames = self._masks.frames[owners]
        within = np.column_stack(np.divmod(places, self._scene.grid.width)[::-1]) - frames[:, :2]
        return ((within >= 0) & (within < frames[:, 2:])).all(axis=1)

    def _on_weights_grid(self, max_pixels: int) -> Iterator[Batching]:
        assert self._raster
        block_shape = self._raster.block_shape
        for runs in self._runs_on_weights_grid():
            most_runs = max_pixels // 16
            for top, bottom in batches.stripes(runs, block_shape, max_pixels, most_runs):
                stripe = runs.take((runs.row >= top) & (runs.row < bottom))
                yield batches.batch_runs(stripe, block_shape, max_pixels)

    def _runs_on_weights_grid(self) -> Iterator[Runs]:
        """Yield the windows' pixels of the weights, owned by position in the scene's windows."""
        assert self._raster
        workspace, windows, grid = self._unit.workspace, self._masks.windows, self._raster.grid
        if not workspace.windows.are_fields:
            widened = clip_rects(self._masks.frames, self._scene.grid) + np.array([-1, -1, 2, 2])
            rects = [self._to_weights.source_rect(PixelWindow(*each)) for each in widened.tolist()]
            yield Runs.of_rects(np.array(rects) * np.array([[each.area > 0] for each in rects]))
            return
        unit = self._unit.unit._replace(name=self._raster.uri, windows=windows, footprint=None)
        (nearby,), slicer = workspace.mask_cache.candidates(
            unit, [(grid, self._raster.block_shape)], slicing.RowCost(0), workspace.slice_limits
        )
        order = np.argsort(windows)
        for rows, _, _ in slicer.slices(None):
            masks: WindowMasks = workspace.mask_cache.place(grid, rows, nearby)
            if len(masks.windows):
                runs, own = (
                    masks.pixels(grid),
                    np.searchsorted(windows, masks.windows, sorter=order),
                )
                yield runs._replace(owner=order[own][runs.owner])


def _of_batch(
    values_of: Callable[[PixelSet], Any], batching: Batching, batch: Batch, keep_index: bool
) -> Any:
    sets = (PixelSet(batching.patches[e.patch], e.index(keep=keep_index)) for e in batch.gathers)
    return np.concatenate([values_of(each) for each in sets])


def _places(regridding: Regridding, pixels: PixelSet, grid: GeoBox) -> Ints:
    """Return the flat position on `grid` of the centre of each pixel, or -1 if it lies off it."""
    _, axes, places, off = regridding.lookup(pixels, grid.rect)
    if axes:
        image = (axes[0][:, None] * grid.width + axes[1]).ravel()
        places = image if places is None else image.take(places)
    places = np.arange(pixels.size) if places is None else places
    return places if off is None else np.where(off, -1, places)


def _summed(owners: Ints, places: Ints, weights: Floats) -> tuple[Ints, Ints, Floats]:
    """Join neighbouring entries that have the same window and pixel."""
    firsts = group_starts(owners, places)
    return owners[firsts], places[firsts], np.add.reduceat(weights, firsts)


def _is_finer(weights: GeoBox, grid: GeoBox) -> bool:
    """Compare the pixels of two grids at the centre of one, where that lies on the other."""

    def measure(one: GeoBox, other: GeoBox) -> tuple[bool, float]:
        points = projection.from_pixels(_PIXEL + np.divide(one[:2], 2), one)
        corner, *ends = lattice.positions(points, one.crs, other, checked=True)
        (a, b), (c, d) = np.array(ends) - corner
        return bool(((corner >= 0) & (corner <= other[:2])).all()), abs(a * d - b * c)

    (weights_inside, share), (grid_inside, count) = measure(weights, grid), measure(grid, weights)
    if np.isfinite(count) and (grid_inside or not weights_inside):
        return bool(count * _FINER_BELOW > 1)
    return bool(share < _FINER_BELOW)
