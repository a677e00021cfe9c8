"""Computing the masks of a job's windows once per grid, however many rasters share the grid."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Flags, Floats
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.memory import too_large
from rasterbatch_workers.core.sized_cache import SizedCache
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.core.windows import NO_WINDOW, FieldJoin, Rows, Windows
from rasterbatch_workers.masks import batches, slicing
from rasterbatch_workers.masks.batches import Batching
from rasterbatch_workers.masks.slicing import Outlines, RowCost, SliceLimits, Slicer
from rasterbatch_workers.masks.window_masks import Tiling, WindowMasks

T = TypeVar("T")
_ENTRY_BYTES = 2048
_WINDOW_BYTES = 80
_INDEX_BYTES = 8
_MOST_CACHE_BYTES = 2**30
# So few windows are not worth measuring, if they would take only a small share of a slice even if
# each were the whole raster.
_FEW_WINDOWS = 64
_SMALL_SHARE = 1 / 16


class Nearby(NamedTuple):
    """The windows of a unit that may touch a grid, and the grid's box in degrees."""

    rows: Rows
    extent: tuple[float, float, float, float] | None = None
    is_subset: bool = False
    """Whether the unit's other grids have windows that this one lacks."""


class Candidates(NamedTuple):
    """The windows that may touch each of a unit's grids, and how they are cut into slices."""

    nearby: list[Nearby]
    slicer: Slicer


class WindowMaskCache:
    """A least-recently-used cache of slicers and masks, shared by threads."""

    def __init__(
        self,
        windows: Windows,
        subsets: Sequence[Rows],
        join: FieldJoin | None,
        memory_bytes: int,
        *,
        with_geometries: bool,
    ) -> None:
        """The cache takes a fifth of `memory_bytes`, which is all that the worker has."""
        self._windows, self._subsets, self._memory_bytes = windows, subsets, memory_bytes
        self._cache_bytes = min(memory_bytes // 5, _MOST_CACHE_BYTES)
        self._with_geometries = with_geometries
        # Masks are computed under the lock: threads mostly need the same grid, and would otherwise
        # repeat each other's work.
        self._lock = threading.Lock()
        # The newest slicer and the newest masks stay, however large they are.
        self._entries = SizedCache[Any](self._cache_bytes, least=2)
        if windows.are_fields:
            from rasterbatch_workers.masks.fields import Fields

            self._fields = Fields(windows, join)

    def close(self) -> None:
        if self._windows.are_fields:
            # If the lock is still held, its thread's unit was abandoned, so do not wait for it.
            self._fields.close(wait=not self._lock.locked())

    def _cached(self, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """Return the value for `key`. `make` gives a missing one, and its size."""
        with self._lock:
            if key not in self._entries:
                made, size_bytes = make()
                self._entries.put(key, made, _ENTRY_BYTES + size_bytes)
            return cast("T", self._entries.get(key))

    def _shape(self, grid: GeoBox) -> Hashable:
        return grid if self._windows.are_fields else grid[:2]

    def candidates(
        self,
        unit: Unit,
        grids: Sequence[tuple[GeoBox, tuple[int, int]]],
        cost: RowCost,
        limits: SliceLimits,
    ) -> Candidates:
        """Return the windows of a unit that has these grids, each with the shape of its blocks."""

        def make() -> tuple[Candidates, int]:
            nearby = [self._nearby(unit, grid) for grid, _ in grids]
            rows = reduce(np.union1d, [each.rows for each in nearby])
            nearby = [each._replace(is_subset=len(each.rows) < len(rows)) for each in nearby]
            grid, block_shape = max(grids, key=lambda each: each[0].rect.area)
            share = float(slicing.share_of(grid.width, grid.height, 0, cost, limits))
            if len(rows) <= _FEW_WINDOWS and share * len(rows) < _SMALL_SHARE:
                slicer = Slicer(rows, np.full(len(rows), share), limits)
            else:
                slicer = Slicer.of(
                    rows, partial(self._outline, grid), grid, block_shape, cost, limits
                )
            return Candidates(nearby, slicer), slicer.nbytes + rows.nbytes * (len(grids) + 1)

        windows = unit.windows.tobytes() if isinstance(unit.windows, np.ndarray) else unit.windows
        shapes = tuple([(self._shape(grid), block_shape) for grid, block_shape in grids])
        return self._cached((shapes, windows, cost, limits), make)

    def _nearby(self, unit: Unit, grid: GeoBox) -> Nearby:
        windows = self._windows
        rows = self._subsets[unit.windows] if isinstance(unit.windows, int) else unit.windows
        if windows.are_fields:
            return Nearby(*self._fields.near(unit.name, grid, rows, unit.footprint))
        if windows.rects is not None:
            rows = np.arange(len(windows)) if rows is None else rows
            return Nearby(WindowMasks.of_rects(windows.rects[rows], rows, grid).windows)
        if not windows.grid:
            return Nearby(np.array([NO_WINDOW]))
        count = Tiling(*windows.grid, grid).squares
        if (needed := count * slicing.ORDER_BYTES_PER_WINDOW) > self._memory_bytes:
            what = f"a --grid of {count:,} squares"
            raise too_large(unit.name, what, needed, self._memory_bytes)
        return Nearby(np.arange(count))

    def _rects(self, grid: GeoBox, rows: Rows) -> Rows:
        if self._windows.rects is not None:
            return self._windows.rects[rows]
        if self._windows.grid:
            return Tiling(*self._windows.grid, grid).rects(rows)
        return np.tile(grid.rect, (len(rows), 1))

    def _outline(self, grid: GeoBox, rows: Rows) -> Outlines:
        if self._windows.are_fields:
            return self._fields.outline(grid, rows)
        rects = self._rects(grid, rows).astype(np.float64)
        return Outlines(np.hstack([rects[:, :2], rects[:, :2] + rects[:, 2:]]))

    def place(self, grid: GeoBox, rows: Rows, nearby: Nearby) -> WindowMasks:
        """Return the masks of those of `rows` that touch the grid."""

        def make() -> tuple[WindowMasks, int]:
            near = rows
            if nearby.is_subset:
                near = rows[np.isin(rows, nearby.rows)]
            if not self._windows.are_fields:
                window_masks = WindowMasks.of_rects(self._rects(grid, near), near, grid)
                return window_masks, self._size_bytes(window_masks)
            window_masks = self._fields.place(grid, near, nearby.extent)
            if self._with_geometries:
                geometry_bytes = int(self._fields.parsed_bytes(window_masks.windows).sum())
            else:
                window_masks.geometries, geometry_bytes = None, 0
            return window_masks, self._size_bytes(window_masks) + geometry_bytes

        return self._cached((self._shape(grid), rows.tobytes()), make)

    def check(self, uri: str, grid: GeoBox) -> None:
        """Raise an error that names the object if fields cannot be placed on its grid."""

        def make() -> tuple[None, int]:
            self._fields.check(uri, grid)
            return None, 0

        self._cached(("checked", grid), make)

    def boxes(self, uri: str, grid: GeoBox, rows: Rows) -> Floats:
        """Return a box in pixels around each field, on or off the grid; NaN if it has no place."""
        self.check(uri, grid)
        return self._of_rows(("boxes", grid), rows, partial(self._fields.boxes, grid))

    def footprint_box(self, footprint: bytes, grid: GeoBox) -> Floats:
        """Return a box in pixels around a footprint, which is WKB in degrees."""
        box = partial(self._fields.footprint_box, footprint, grid)
        return self._cached(("box", footprint, grid), lambda: (box(), len(footprint)))

    def reached(self, footprint: bytes, rows: Rows, reach_m: float) -> Flags:
        """Return which fields a footprint reaches."""
        test = partial(self._fields.reached, footprint, reach_m)
        return self._of_rows(("reached", footprint, reach_m), rows, test)

    def held(self, footprint: bytes, rows: Rows, reach_m: float) -> Flags:
        """Return which fields lie wholly within a footprint."""
        return self._of_rows(
            ("held", footprint), rows, partial(self._fields.held, footprint, reach_m)
        )

    def longitudes(self, rows: Rows, reach_m: float) -> Floats:
        """Return the longitude at which the local day of each field is taken."""
        return self._of_rows("longitudes", rows, partial(self._fields.longitudes, reach_m))

    def _of_rows(
        self, key: Hashable, rows: Rows, make: Callable[[Rows], NDArray[Any]]
    ) -> NDArray[Any]:
        return self._cached(
            (key, rows.tobytes()), lambda: (made := make(rows), made.nbytes + rows.nbytes)
        )

    def batchings(
        self,
        window_masks: WindowMasks,
        grid: GeoBox,
        block_shape: tuple[int, int],
        max_pixels: int,
        *,
        by_patch: bool = False,
    ) -> Iterator[Batching]:
        """Yield the patches and batches for the masks, from the top of the grid down.

        There is usually one Batching, which is kept for reuse. Wide windows are cut into so many
        runs that they get one for each stripe of the grid instead.
        """
        key = block_shape, max_pixels, by_patch
        with self._lock:
            if key not in window_masks.batching:
                if self._windows.are_whole_rasters:
                    window_masks.batching[key] = batches.batch_whole(grid, block_shape, max_pixels)
                else:
                    runs = window_masks.pixels(grid)
                    most_runs = self._cache_bytes // 2 // slicing.RUN_BYTES
                    stripes = batches.stripes(runs, block_shape, max_pixels, most_runs)
                    if len(stripes) == 1:
                        window_masks.batching[key] = batches.batch_runs(runs, *key)
        if key in window_masks.batching:
            yield window_masks.batching[key]
        else:
            for top, bottom in stripes:
                stripe = runs.take((runs.row >= top) & (runs.row < bottom))
                yield batches.batch_runs(stripe, *key)

    def keeps_index(self, pixels: float) -> bool:
        """Return whether an index of this many pixels is small enough to cache for reuse."""
        return pixels * _INDEX_BYTES <= self._cache_bytes / 4

    def _size_bytes(self, window_masks: WindowMasks) -> int:
        if self._windows.are_whole_rasters:
            return _ENTRY_BYTES
        runs = window_masks.runs
        pixels = float((runs.stop - runs.start).sum() if runs else window_masks.sizes.sum())
        run_bytes = 2 * runs.nbytes if runs else 32 * int(window_masks.frames[:, 3].sum())
        index_bytes = int(pixels) * _INDEX_BYTES if self.keeps_index(pixels) else 0
        # A run is cut at the edge of each block that it crosses.
        cut_bytes = min(int(pixels) // 16, self._cache_bytes // 8)
        return run_bytes + cut_bytes + index_bytes + _WINDOW_BYTES * len(window_masks.windows)
