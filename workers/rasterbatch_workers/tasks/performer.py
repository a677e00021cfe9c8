"""Doing a job's task on the open rasters of one unit."""

import contextlib
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.bridge import Bridge
from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.geometry.patches import Batching
from rasterbatch_workers.geometry.placement import Placement
from rasterbatch_workers.geometry.placer import Placer
from rasterbatch_workers.memory import ByteBudget
from rasterbatch_workers.messages import NO_WINDOW, Estimate, Job, Product, Recipe, Statistics, Unit
from rasterbatch_workers.pixels import values
from rasterbatch_workers.pixels.scene import Form, Scene, scenes_of
from rasterbatch_workers.readers.datasets import GdalRaster
from rasterbatch_workers.readers.ranges import WAVE_BYTES
from rasterbatch_workers.readers.raster import Grid, Pixels, Raster, Rect
from rasterbatch_workers.storage.local import write_file
from rasterbatch_workers.storage.uris import join, scheme
from rasterbatch_workers.tasks import chips, frames, stats
from rasterbatch_workers.tasks.window import Frame

if TYPE_CHECKING:
    from rasterbatch_workers.tasks.function import OwnRows

# Fetching further ahead than this hides no more latency, and fresh memory is slow to get.
_USEFUL_BYTES_PER_CORE = 2**29
_PATCH_VALUES = 2**20
_WORKING_BYTES_PER_VALUE = 40
_WRITES_IN_FLIGHT = 8
_FORMS: dict[str, Form] = {"stats": "bands", "function": "assets"}


class Performer:
    """One per worker; `perform` is called from many threads at once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        memory_bytes = job.reading.memory_bytes
        self._placer = Placer(job.windows, memory_bytes // 4)
        self._budget = ByteBudget(
            min(memory_bytes // 2, _USEFUL_BYTES_PER_CORE * job.reading.cores)
        )

    def close(self) -> None:
        self._placer.close()

    def perform(self, unit: Unit, rasters: Sequence[Raster], bridge: Bridge) -> Product:
        job = self._job
        # A function that reads for itself gets stored numbers, so no scale can be in doubt.
        recipe = Recipe(raw=True) if job.task == "dataset" else job.recipe
        scenes = scenes_of(unit.assets, rasters, recipe, _FORMS.get(job.task, "image"))
        placements = [self._placer.place(each.uri, each.grid, unit.windows) for each in scenes]
        product = _touched(placements)
        if not len(product.windows):
            return product._replace(grid=self._describe(scenes[0].grid))
        placed = [pair for pair in zip(scenes, placements, strict=True) if len(pair[1].windows)]
        rows, has_data = self._rows(unit, placed, bridge)
        empty = len(has_data) - int(np.count_nonzero(has_data))
        return product._replace(rows=rows, results=len(has_data), results_without_data=empty)

    def _rows(
        self, unit: Unit, placed: list[tuple[Scene, Placement]], bridge: Bridge
    ) -> tuple[Any, Sequence[bool] | NDArray[Any]]:
        """Return what the task makes, and whether each of its results had a valid pixel.

        Only statistics can have more than one scene.
        """
        task, (scene, placement) = self._job.task, placed[0]
        if self._job.estimate:
            from rasterbatch_workers.tasks import survey

            estimates = [survey.estimate(*pair, self._rects(*pair)) for pair in placed]
            return Estimate(*map(sum, zip(*estimates, strict=True))), ()
        if task == "dataset":
            raster = scene.layers[0].raster
            assert isinstance(raster, GdalRaster)
            return self._call_with_dataset(unit, raster, placement), ()
        for layer in (layer for each, _ in placed for layer in each.layers):
            described = values.describe(layer.asset.name, layer.calibration)
            bridge.notes["values", layer.asset.uri] = described
        if task == "stats":
            tables = [self._summarise(*pair, bridge) for pair in placed]
            # The first statistic is always the count.
            return tables, np.concatenate([table.numbers[:, 0] for table in tables])
        if self._job.stream:
            self._stream(unit, scene, placement, bridge)
            return None, ()
        return (self._write_chips if task == "chips" else self._call)(
            unit, scene, placement, bridge
        )

    def _rects(self, scene: Scene, placement: Placement) -> list[Rect]:
        """Return the rectangles that the task reads, in their order."""
        if self._job.task == "stats":
            return self._batching(scene, placement).patches
        return placement.rects(placement.in_block_order(scene.block_shape), scene.grid)

    def _describe(self, grid: Grid) -> str:
        if self._job.windows.wkb is None:
            return f"{grid.width} x {grid.height} pixels"
        from rasterbatch_workers.geometry.fields import describe

        return describe(grid)

    def _batching(self, scene: Scene, placement: Placement) -> Batching:
        max_pixels = max(2**14, _PATCH_VALUES // scene.depth)
        return self._placer.batching(placement, scene.grid, scene.block_shape, max_pixels)

    def _reading_bytes(self, scene: Scene, pixels_read: int, pixels_held: int) -> int:
        """Return an upper estimate of the memory that reading takes."""
        block = scene.block_shape[0] * scene.block_shape[1]
        ahead = min(3 * WAVE_BYTES * len(scene.layers), pixels_read * scene.bytes_per_pixel)
        return ahead + (2 * block + 2 * pixels_held) * scene.bytes_per_pixel

    def _summarise(self, scene: Scene, placement: Placement, bridge: Bridge) -> Statistics:
        names, batching = self._job.statistics, self._batching(scene, placement)
        areas = [patch.area for patch in batching.patches] or [0]
        block = scene.block_shape[0] * scene.block_shape[1]
        pixels = batching.pixels or sum(areas)
        needed = self._reading_bytes(scene, sum(areas) + block * len(areas), max(areas))
        needed += min(pixels * scene.depth, _PATCH_VALUES) * _WORKING_BYTES_PER_VALUE
        if stats.needs_distribution(names):
            needed += pixels * len(scene.names) * stats.MERGE_BYTES_PER_VALUE
        keep_index = self._placer.keeps_index(batching.pixels)
        with self._budget.reserve(needed), bridge.computing(), np.errstate(all="ignore"):
            summary = stats.Summary(scene, placement, names, self._job.reading.memory_bytes // 2)
            for batch, output in stats.gathered(scene, batching, keep_index=keep_index):
                summary.add(batch, output)
            return summary.result()

    @contextlib.contextmanager
    def _images(
        self, unit: Unit, scene: Scene, placement: Placement
    ) -> Iterator[Iterator[tuple[tuple[int, Frame], list[Pixels]]]]:
        """Reserve memory for a unit's frames, and yield an iterator over them and their pixels."""
        areas = placement.frames[:, 2].astype(np.float64) * placement.frames[:, 3]
        largest = int(areas.max(initial=0))
        needed = largest * (2 * scene.bytes_per_pixel + 16 * scene.depth)
        if needed > self._job.reading.memory_bytes:
            detail = f"a window of {largest:,} pixels is too large; use --grid, or raise --memory"
            raise ObjectError(scene.uri, Reason.TOO_LARGE, detail)
        block = scene.block_shape[0] * scene.block_shape[1]
        touched = min(int(areas.sum()) + 4 * block * len(areas), scene.grid.rect.area)
        tallest = int(placement.frames[:, 3].max(initial=0))
        # Blocks are held until the last frame that overlaps them, at most a band of rows later.
        held = min(touched, (tallest + scene.block_shape[0]) * scene.grid.width)
        order = placement.in_block_order(scene.block_shape)
        with self._budget.reserve(needed + self._reading_bytes(scene, touched, held)):
            described = self._frames(unit, scene.grid, placement, order)
            yield zip(described, frames.read_frames(scene, placement, order), strict=True)

    def _frames(
        self, unit: Unit, grid: Grid, placement: Placement, order: list[int]
    ) -> Iterator[tuple[int, Frame]]:
        labels, metadata = self._job.windows.labels, unit.metadata or {}
        return frames.frames_of(unit.assets[0].uri, grid, placement, order, labels, metadata)

    def _stream(self, unit: Unit, scene: Scene, placement: Placement, bridge: Bridge) -> None:
        assert self._job.stream
        version = [layer.raster.version for layer in scene.layers]
        with self._images(unit, scene, placement) as images:
            for position, ((_, frame), stored) in enumerate(images):
                bridge.check()
                window = frames.with_pixels(frame, scene, stored)
                self._job.stream((unit.number, position), version, window)

    def _call(
        self, unit: Unit, scene: Scene, placement: Placement, bridge: Bridge
    ) -> tuple["OwnRows | None", list[bool]]:
        from rasterbatch_workers.tasks.function import RowCollector

        rows, function = RowCollector(scene.uri), self._job.function
        assert function
        has_data = []
        with self._images(unit, scene, placement) as images:
            for (row, frame), stored in images:
                bridge.check()
                about = "" if frame.id is None else f"window {frame.id!r}: "
                window = frames.with_pixels(frame, scene, stored)
                has_data.append(not window.pixels.mask.all())
                rows.add(row, rows.call(function, window, about=about))
        return rows.batch(), has_data

    def _call_with_dataset(
        self, unit: Unit, raster: GdalRaster, placement: Placement
    ) -> "OwnRows | None":
        from rasterbatch_workers.tasks.function import RowCollector

        rows, function = RowCollector(unit.assets[0].uri), self._job.function
        assert function
        order = placement.in_block_order(raster.info.block_shape)
        described = list(self._frames(unit, raster.info.grid, placement, order))
        row_of = {frame.id: row for row, frame in described}
        windows = [frame for _, frame in described]
        for result in raster.lend(lambda dataset: rows.call(function, dataset, windows)):
            if result.get("id") is not None and result["id"] not in row_of:
                detail = f"a row has the id {result['id']!r}, which none of its windows has"
                raise ObjectError(unit.assets[0].uri, Reason.TASK_ERROR, detail)
            rows.add(row_of.get(result.get("id"), NO_WINDOW), [result])
        return rows.batch()

    def _write_chips(
        self, unit: Unit, scene: Scene, placement: Placement, bridge: Bridge
    ) -> tuple["OwnRows | None", list[bool]]:
        from rasterbatch_workers.tasks.function import RowCollector

        rows, folder = RowCollector(scene.uri), self._job.chips_folder
        repeats: Counter[Any] = Counter()
        has_data = []
        writes: deque[Future[Any]] = deque()
        with self._images(unit, scene, placement) as images, bridge.computing():
            for (row, frame), stored in images:
                data, valid = chips.encode(frame, scene, stored)
                uri = join(folder or "", chips.chip_name(frame, repeats[frame.id]))
                repeats[frame.id] += 1
                has_data.append(valid > 0)
                if folder and not scheme(folder):
                    bridge.check()
                    write_file(Path(uri), data, durable=False)  # Syncing costs more than the chip.
                elif folder:
                    writes.append(bridge.start(partial(bridge.store.write, uri, data)))
                while len(writes) > (0 if len(data) > WAVE_BYTES // 8 else _WRITES_IN_FLIGHT):
                    bridge.result(writes.popleft())
                whole = placement.sizes[np.searchsorted(placement.windows, row)]
                counts = {"count": valid, "valid_fraction": min(1.0, valid / max(whole, 1))}
                rows.add(row, [{"chip": uri, "size": len(data), **frame.window.todict(), **counts}])
        for write in writes:
            write.result()
        return rows.batch(), has_data


def _touched(placements: Sequence[Placement]) -> Product:
    """Return a product without rows, for the windows that touch any of a unit's grids."""
    first, *others = placements
    windows, extent = first.windows, first.extent
    for other in others:
        windows = np.union1d(windows, other.windows)
        if extent is None or other.extent is None:
            extent = None
        else:
            (west, south), (east, north) = (
                np.fmin(extent, other.extent)[:2],
                np.fmax(extent, other.extent)[2:],
            )
            extent = west, south, east, north
    without_pixels = max(len(each.sizes) - np.count_nonzero(each.sizes) for each in placements)
    return Product(windows, None, extent, without_pixels=int(without_pixels))
