"""What a task is given: one unit's open rasters, and its share of the worker's resources."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.memory import ByteBudget
from rasterbatch_workers.core.raster import Pixels, Raster
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.units import TaskOutput, Unit
from rasterbatch_workers.core.windows import FieldJoin, Rows, Windows
from rasterbatch_workers.masks.cache import WindowMaskCache
from rasterbatch_workers.masks.window_masks import WindowMasks
from rasterbatch_workers.pixels import scaling
from rasterbatch_workers.pixels.scene import GridMode, Scene, scenes_of
from rasterbatch_workers.pixels.selection import BandSelection
from rasterbatch_workers.readers import ranges
from rasterbatch_workers.storage.unit_io import UnitIO
from rasterbatch_workers.tasks.window import Frame, Window

if TYPE_CHECKING:
    from rasterbatch_workers.readers.gdal_raster import GdalRaster

# Prefetching more than this saves no more waiting, and newly allocated memory is slow to touch.
_USEFUL_BYTES_PER_CORE = 2**29


class SceneWindows(NamedTuple):
    """A scene, and the windows that touch its grid."""

    scene: Scene
    window_masks: WindowMasks


class Image(NamedTuple):
    """One frame of a window, with the stored values of each of the scene's layers."""

    window: int
    """The window's row in the job's table."""
    frame: Frame
    stored: list[Pixels]


class Workspace:
    """What all the units of one worker share. Many threads use it at once."""

    def __init__(
        self,
        windows: Windows,
        subsets: Sequence[Rows],
        join: FieldJoin | None,
        options: ReadOptions,
    ) -> None:
        self.windows, self.memory_bytes = windows, options.memory_bytes
        self.mask_cache = WindowMaskCache(windows, subsets, join, self.memory_bytes // 4)
        useful_bytes = _USEFUL_BYTES_PER_CORE * options.cores
        self.budget = ByteBudget(min(self.memory_bytes // 2, useful_bytes))

    def close(self) -> None:
        self.mask_cache.close()


class OpenUnit(NamedTuple):
    """A unit whose rasters are open. It belongs to one thread."""

    unit: Unit
    rasters: Sequence[Raster]
    unit_io: UnitIO
    workspace: Workspace

    @property
    def gdal_raster(self) -> "GdalRaster":
        """The unit's one raster, for a task whose `access` is not "pixels"."""
        from rasterbatch_workers.readers.gdal_raster import GdalRaster

        (raster,) = self.rasters
        assert isinstance(raster, GdalRaster)
        return raster

    def place(
        self, band_selection: BandSelection, grid_mode: GridMode
    ) -> tuple[list[SceneWindows], TaskOutput[Any]]:
        """Return the scenes that windows touch, and a TaskOutput that lists those windows."""
        mask_cache = self.workspace.mask_cache
        scenes = scenes_of(self.unit, self.rasters, band_selection, grid_mode)
        placed = [
            SceneWindows(each, mask_cache.place(each.uri, each.grid, self.unit)) for each in scenes
        ]
        output = _empty_output([each.window_masks for each in placed])
        if not len(output.windows):
            output = output._replace(grid=self._describe(scenes[0].grid))
        return [each for each in placed if len(each.window_masks.windows)], output

    def _describe(self, grid: GeoBox) -> str:
        if not self.workspace.windows.are_fields:
            return f"{grid.width} x {grid.height} pixels"
        from rasterbatch_workers.masks.fields import describe

        return describe(grid)

    @contextlib.contextmanager
    def reading(
        self, scene: Scene, *, pixels_read: int, pixels_held: int, working_bytes: int
    ) -> Iterator[None]:
        """Wait for the memory to read a scene, and note for the record how its values are scaled.

        `pixels_held` is how many are decoded at one time; `working_bytes` is the task's own need.
        """
        for layer in scene.layers:
            described = scaling.describe(layer.asset.name, layer.scaling)
            self.unit_io.notes["values", layer.asset.uri] = described
        block = scene.block_shape[0] * scene.block_shape[1]
        fetched_ahead = 3 * ranges.PREFETCH_BYTES * len(scene.layers)
        needed = min(fetched_ahead, pixels_read * scene.bytes_per_pixel)
        needed += (2 * block + 2 * pixels_held) * scene.bytes_per_pixel
        needed += scene.near_bytes(pixels_read, pixels_held)
        with self.workspace.budget.reserve(needed + working_bytes):
            yield

    def frames(self, placed: SceneWindows) -> Iterator[tuple[int, Frame]]:
        """Yield (window row, frame) pairs, in the order of the raster's blocks."""
        from rasterbatch_workers.tasks.frames import frames_of

        scene, window_masks = placed
        order, windows = window_masks.in_block_order(scene.block_shape), self.workspace.windows
        return frames_of(
            scene.uri, scene.grid, window_masks, order, windows, self.unit.metadata or {}
        )

    @contextlib.contextmanager
    def windows(self, placed: SceneWindows) -> Iterator[Iterator[tuple[int, Window]]]:
        """Yield an iterator of each window's row and its masked pixels, as a user's function gets.

        A field whose parts lie far apart comes once for each `part`.
        """
        from rasterbatch_workers.tasks.frames import with_pixels

        with self.images(placed) as images:
            yield ((row, with_pixels(frame, placed.scene, stored)) for row, frame, stored in images)

    @contextlib.contextmanager
    def images(self, placed: SceneWindows) -> Iterator[Iterator[Image]]:
        """Reserve memory for a scene's frames, and yield an iterator that reads them in turn."""
        from rasterbatch_workers.tasks.frames import read_frames

        scene, window_masks = placed
        areas = window_masks.frames[:, 2].astype(np.float64) * window_masks.frames[:, 3]
        largest = int(areas.max(initial=0))
        needed = largest * (2 * scene.bytes_per_pixel + 16 * scene.depth)
        if needed > self.workspace.memory_bytes:
            detail = f"a window of {largest:,} pixels is too large; use --grid, or raise --memory"
            raise ObjectError(scene.uri, Reason.TOO_LARGE, detail)
        block = scene.block_shape[0] * scene.block_shape[1]
        touched = min(int(areas.sum()) + 4 * block * len(areas), scene.grid.rect.area)
        tallest = int(window_masks.frames[:, 3].max(initial=0))
        # A block stays in memory until the last frame that overlaps it is read. Frames are read
        # from the top down, so the blocks held span at most one frame plus one block in height.
        held = min(touched, (tallest + scene.block_shape[0]) * scene.grid.width)

        def read() -> Iterator[Image]:
            pixels = read_frames(
                scene, window_masks, window_masks.in_block_order(scene.block_shape)
            )
            for (window, frame), stored in zip(self.frames(placed), pixels, strict=True):
                self.unit_io.check()
                yield Image(window, frame, stored)

        with self.reading(scene, pixels_read=touched, pixels_held=held, working_bytes=needed):
            yield read()


def _empty_output(all_masks: Sequence[WindowMasks]) -> TaskOutput[Any]:
    """Return a TaskOutput without rows, for the windows that touch any of a unit's grids."""
    first, *others = all_masks
    windows, extent = first.windows, first.extent
    for other in others:
        windows = np.union1d(windows, other.windows)
        if extent is None or other.extent is None:
            extent = None
        else:
            west, south = np.fmin(extent, other.extent)[:2]
            east, north = np.fmax(extent, other.extent)[2:]
            extent = west, south, east, north
    without_pixels = max(len(each.sizes) - np.count_nonzero(each.sizes) for each in all_masks)
    return TaskOutput(windows, None, extent, without_pixels=int(without_pixels))
