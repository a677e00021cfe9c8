"""What a task is given: one unit's open rasters, and its share of the worker's resources."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.memory import ByteBudget, too_large
from rasterbatch_workers.core.raster import Raster, Version
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.units import TaskOutput, Unit
from rasterbatch_workers.core.windows import FieldJoin, Rows, Windows
from rasterbatch_workers.masks.cache import WindowMaskCache
from rasterbatch_workers.masks.slicing import RowCost, SliceLimits
from rasterbatch_workers.masks.window_masks import WindowMasks, clip_rects
from rasterbatch_workers.pixels import scaling
from rasterbatch_workers.pixels.layers import scenes_of
from rasterbatch_workers.pixels.proximity import Proximity
from rasterbatch_workers.pixels.scene import GridMode, Scene
from rasterbatch_workers.pixels.selection import BandSelection
from rasterbatch_workers.readers import ranges
from rasterbatch_workers.storage.unit_io import UnitIO
from rasterbatch_workers.tasks.composites import Composite
from rasterbatch_workers.tasks.images import FrameValues
from rasterbatch_workers.tasks.weights_raster import WeightsCache
from rasterbatch_workers.tasks.window import Frame, Window

if TYPE_CHECKING:
    from rasterbatch_workers.readers.gdal_raster import GdalRaster
    from rasterbatch_workers.tasks.period import Period
    from rasterbatch_workers.tasks.period_files import PeriodFiles
    from rasterbatch_workers.tasks.period_reader import PeriodReader

# Prefetching more than this saves no more waiting, and newly allocated memory is slow to touch.
_USEFUL_BYTES_PER_CORE = 2**29
_SLICE_BYTES = 2**29
_SLICE_ROWS_BYTES = 2**24
# What is noted for each window and each scene of a period, and the copies made to list them.
_BYTES_PER_SCENE = 4
_UNSLICED = SliceLimits(2.0**60, 2.0**60)


def _never() -> bool:
    return False


class PixelOptions(NamedTuple):
    """The settings of a task that decide which pixels it gets."""

    band_selection: BandSelection
    grid_mode: GridMode
    margin_m: float
    composite: Composite | None
    size: int | None


class SceneWindows(NamedTuple):
    """A scene, and the windows that touch its grid."""

    scene: Scene
    window_masks: WindowMasks


class Image(NamedTuple):
    """One frame of a window, with its values."""

    window: int
    """The window's row in the job's table."""
    frame: Frame
    values: FrameValues


class Workspace:
    """What all the units of one worker share. Many threads use it at once.

    Of the worker's memory, a fifth is for cached masks, a quarter for the masks and rows of the
    slices in progress, and two fifths for pixels. The rest is for GDAL's cache of blocks.
    """

    def __init__(
        self,
        windows: Windows,
        subsets: Sequence[Rows],
        join: FieldJoin | None,
        options: ReadOptions,
        *,
        with_geometries: bool,
    ) -> None:
        self.windows, self.memory_bytes = windows, options.memory_bytes
        self.mask_cache = WindowMaskCache(
            windows, subsets, join, self.memory_bytes, with_geometries=with_geometries
        )
        useful_bytes = _USEFUL_BYTES_PER_CORE * options.cores
        self.budget = ByteBudget(min(self.memory_bytes * 2 // 5, useful_bytes))
        self.slice_budget = ByteBudget(self.memory_bytes // 4)
        self.slice_limits = SliceLimits(
            min(self.memory_bytes // 8, _SLICE_BYTES), _SLICE_ROWS_BYTES
        )
        self.frame_rows_bytes = min(self.memory_bytes // 32, _SLICE_ROWS_BYTES)
        """The limit for a slice's rows where their size cannot be known in advance."""
        self.weights = WeightsCache(options)
        self.has_room = threading.Event()
        """Cleared while the scheduler has no room for more rows."""
        self.has_room.set()

    def close(self) -> None:
        self.mask_cache.close()


@dataclass(slots=True)
class Progress:
    """How far a slice has come. The worker reads it if the run stops before the task returns."""

    started_at: float = field(default_factory=time.monotonic)
    waited_s: float = 0
    """The time spent waiting for memory."""
    versions: Sequence[Version | None] = ()
    sources: dict[str, str | None] = field(default_factory=dict)
    """The ETags of the task's other inputs, on which the rows of every object depend."""
    placed: TaskOutput[Any] | None = None
    """The output of the whole slice, without rows."""
    narrow: Callable[[TaskOutput[Any]], TaskOutput[Any]] | None = None
    """Set by a task that can end early. It turns `placed` into the output so far."""
    period: "Period | None" = None

    def so_far(self) -> TaskOutput[Any] | None:
        return self.with_scenes(self.narrow(self.placed)) if self.narrow and self.placed else None

    def with_scenes(self, output: TaskOutput[Any]) -> TaskOutput[Any]:
        """Return an output with the scenes that have supplied its windows, if it is a period's."""
        if self.period is None:
            return output
        return output._replace(scenes=self.period.suppliers(output.windows))


class OpenUnit(NamedTuple):
    """A unit whose rasters are open. It belongs to one thread."""

    unit: Unit
    rasters: Sequence[Raster]
    unit_io: UnitIO
    workspace: Workspace
    progress: Progress
    held: contextlib.ExitStack
    """What is released when the slice ends."""
    period_files: "PeriodFiles | None" = None
    """Under `--per`, this opens objects as they are needed, and `rasters` is empty."""

    @property
    def gdal_raster(self) -> "GdalRaster":
        """The unit's one raster, for a task whose `access` is not "pixels"."""
        from rasterbatch_workers.readers.gdal_raster import GdalRaster

        (raster,) = self.rasters
        assert isinstance(raster, GdalRaster)
        return raster

    def place(
        self,
        options: PixelOptions,
        row_cost: Callable[[Sequence[Scene]], RowCost | None],
    ) -> tuple[list[SceneWindows], TaskOutput[Any]]:
        """Return the scenes that the next slice touches, and a TaskOutput that lists its windows.

        This waits for the memory that the slice needs. Without a cost, all windows are one slice.
        """
        workspace, mask_cache = self.workspace, self.workspace.mask_cache
        scenes, period = self._scenes(options), self.progress.period
        if not scenes:
            return [], TaskOutput(np.empty(0, np.int64), None)
        cost, grids = row_cost(scenes), [(each.grid, each.block_shape) for each in scenes]
        limits = workspace.slice_limits if cost else _UNSLICED
        cost = cost or RowCost(0)
        # Rounding lets periods with different numbers of scenes share their slices and masks.
        noted_bytes = _BYTES_PER_SCENE * 64 * -(-len(self.unit.scenes) // 64)
        cost = cost._replace(fixed_bytes=cost.fixed_bytes + noted_bytes)
        nearby, slicer = mask_cache.candidates(self.unit, grids, cost, limits)
        reservation = self.held.enter_context(contextlib.ExitStack())
        for rows, size_bytes, more in slicer.slices(self.unit.finished):
            reservation.close()
            self._reserve(reservation, workspace.slice_budget, size_bytes)
            wanted = period.choose(rows) if period else rows
            masks = [
                mask_cache.place(s.grid, wanted, n) for s, n in zip(scenes, nearby, strict=True)
            ]
            output = _empty_output(masks)._replace(more=more)
            if not period:  # Other periods share the slicer, and have other rasters.
                slicer.note_outside(rows, output.windows)
            if len(output.windows):
                break
        if not len(output.windows) and self.unit.finished is None:
            output = output._replace(grid=self._describe(self._own_grid(scenes[0])))
        self.progress.placed = output
        return [
            SceneWindows(scene, self._reframed(scene, each, options))
            for scene, each in zip(scenes, masks, strict=True)
            if len(each.windows)
        ], output

    def _scenes(self, options: PixelOptions) -> list[Scene]:
        if self.period_files is None:
            return scenes_of(self.unit, self.rasters, options.band_selection, options.grid_mode)
        from rasterbatch_workers.tasks.period import Period

        period = Period(self.unit, self.period_files, self.unit_io, self.workspace, options)
        self.progress.period = period
        return period.scenes

    def _own_grid(self, scene: Scene) -> GeoBox:
        period = self.progress.period
        return period.home_grid(scene) if period else scene.grid

    def _reframed(
        self, scene: Scene, window_masks: WindowMasks, options: PixelOptions
    ) -> WindowMasks:
        """Return the masks with the frames that `--size` or `--margin` asks for."""
        metres, period = options.margin_m, self.progress.period
        if options.size:
            frames = window_masks.centred(options.size, scene.grid)
            if period:
                period.check_reach(scene, window_masks.frames, frames)
        elif not metres:
            return window_masks
        elif period:
            frames = period.widened(scene, window_masks.frames, metres)
        else:
            proximity = Proximity(scene.uri, scene.grid, "--margin")
            frames = clip_rects(proximity.widened(window_masks.frames, metres), scene.grid)
        return replace(window_masks, frames=frames, has_margin=True)

    def period_reader(self, placed: SceneWindows) -> "PeriodReader | None":
        """Return what reads the composite of a period, or None if the unit is a single scene."""
        return self.progress.period.reader(placed) if self.progress.period else None

    def _reserve(self, stack: contextlib.ExitStack, budget: ByteBudget, size_bytes: int) -> None:
        """Wait for memory, and for the scheduler to have room for the rows that will follow."""
        asked_at = time.monotonic()
        stack.enter_context(budget.reserve(size_bytes))
        if not self.workspace.has_room.is_set():
            self.workspace.has_room.wait()
        self.progress.waited_s += time.monotonic() - asked_at
        self.unit_io.check()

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
        self._refuse_huge_blocks(scene)
        block = scene.block_shape[0] * scene.block_shape[1]
        fetched_ahead = 3 * ranges.PREFETCH_BYTES * len(scene.layers)
        needed = min(fetched_ahead, pixels_read * scene.bytes_per_pixel)
        needed += (2 * block + 2 * pixels_held) * scene.bytes_per_pixel
        needed += scene.near_bytes(pixels_read, pixels_held)
        with contextlib.ExitStack() as reservation:
            self._reserve(reservation, self.workspace.budget, needed + working_bytes)
            yield

    def _refuse_huge_blocks(self, scene: Scene) -> None:
        needed = 0
        for layer in scene.layers:
            info = layer.raster.info
            block = min(info.block_shape[0], info.grid.height) * info.block_shape[1]
            # A block is held as it is stored, and decoded.
            needed += 2 * block * len(layer.bands) * np.dtype(info.dtype).itemsize
        if needed > self.workspace.memory_bytes:
            what = "decoding one block of its bands"
            raise too_large(scene.uri, what, needed, self.workspace.memory_bytes)

    def frames(self, placed: SceneWindows) -> Iterator[tuple[int, Frame]]:
        """Yield each (window row, frame) of a single scene, in the order of the raster's blocks."""
        from rasterbatch_workers.tasks.frames import Frames

        scene, window_masks = placed
        frames = Frames(scene.uri, scene.grid, window_masks, self.workspace.windows)
        for number in window_masks.in_block_order(scene.block_shape):
            yield frames.row(number), frames.frame(number, self.unit.metadata or {})

    @contextlib.contextmanager
    def windows(
        self, placed: SceneWindows, has_enough: Callable[[], bool] = _never
    ) -> Iterator[Iterator[tuple[int, Window]]]:
        """Yield an iterator of each window's row and its masked pixels, as a user's function gets.

        A field whose parts lie far apart comes once for each `part`.
        """
        from rasterbatch_workers.tasks.frames import with_pixels

        with self.images(placed, has_enough) as images:
            yield ((row, with_pixels(frame, placed.scene, values)) for row, frame, values in images)

    @contextlib.contextmanager
    def images(
        self, placed: SceneWindows, has_enough: Callable[[], bool] = _never
    ) -> Iterator[Iterator[Image]]:
        """Reserve memory for a scene's frames, and yield an iterator that reads them in turn.

        Once `has_enough` returns True, only the windows that have been begun are completed.
        """
        reader = self.period_reader(placed)
        with self.reading_frames(placed, reader):
            yield self._read_until(placed, reader, has_enough)

    def reading_frames(
        self, placed: SceneWindows, reader: "PeriodReader | None", kept_bytes: int = 0
    ) -> contextlib.AbstractContextManager[None]:
        """Reserve the memory to read a scene's frames, and `kept_bytes` for the task."""
        scene, window_masks = placed
        areas = window_masks.frames[:, 2].astype(np.float64) * window_masks.frames[:, 3]
        largest = int(areas.max(initial=0))
        needed = largest * (2 * scene.bytes_per_pixel + 16 * scene.depth)
        if needed > self.workspace.memory_bytes:
            what = f"a window of {largest:,} pixels, which --grid would divide,"
            raise too_large(scene.uri, what, needed, self.workspace.memory_bytes)
        block = scene.block_shape[0] * scene.block_shape[1]
        touched = min(int(areas.sum()) + 4 * block * len(areas), scene.grid.rect.area)
        tallest = int(window_masks.frames[:, 3].max(initial=0))
        # A block stays in memory until the last frame that overlaps it is read. Frames are read
        # from the top down, so the blocks held span at most one frame plus one block in height.
        held = min(touched, (tallest + scene.block_shape[0]) * scene.grid.width)
        if reader:
            needed += reader.working_bytes(float(areas.sum()), largest)
        needed += kept_bytes
        return self.reading(scene, pixels_read=touched, pixels_held=held, working_bytes=needed)

    def _read_until(
        self, placed: SceneWindows, reader: "PeriodReader | None", has_enough: Callable[[], bool]
    ) -> Iterator[Image]:
        from rasterbatch_workers.tasks import frames as framing

        (scene, masks), metadata = placed, self.unit.metadata or {}
        frames = framing.Frames(scene.uri, self._own_grid(scene), masks, self.workspace.windows)
        if reader and self.progress.period:
            read = partial(framing.of_period, frames, self.progress.period, reader, metadata)
        else:
            read = partial(framing.of_scene, frames, scene, metadata)
        order, done = masks.in_block_order(scene.block_shape), np.zeros(len(masks.frames), bool)
        for number, frame, values in read(order):
            self.unit_io.check()
            if has_enough():
                break
            yield Image(frames.row(number), frame, values)
            done[number] = True
        begun = ~done & np.isin(masks.frame_owner, masks.frame_owner[done])
        for number, frame, values in read([n for n in order if begun[n]]) if begun.any() else ():
            self.unit_io.check()
            yield Image(frames.row(number), frame, values)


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
