"""Computing the masks of a job's windows once per grid, however many rasters share the grid."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.core.windows import FieldJoin, Rows, Windows
from rasterbatch_workers.masks import batches
from rasterbatch_workers.masks.batches import Batching
from rasterbatch_workers.masks.window_masks import WindowMasks

_ENTRY_BYTES = 4096
_GEOMETRY_BYTES = 600
_INDEX_BYTES = 8


class WindowMaskCache:
    """A least-recently-used cache of WindowMasks within `memory_bytes`, shared by threads."""

    def __init__(
        self, windows: Windows, subsets: Sequence[Rows], join: FieldJoin | None, memory_bytes: int
    ) -> None:
        self._windows, self._subsets, self._memory_bytes = windows, subsets, memory_bytes
        # Masks are computed under the lock: threads mostly need the same grid, and would otherwise
        # repeat each other's work.
        self._lock = threading.Lock()
        self._masks: OrderedDict[Hashable, tuple[WindowMasks, int]] = OrderedDict()
        self._used_bytes = 0
        if windows.are_fields:
            from rasterbatch_workers.masks.fields import Fields

            self._fields = Fields(windows, join)

    def close(self) -> None:
        if self._windows.are_fields:
            # If the lock is still held, its thread's unit was abandoned, so do not wait for it.
            self._fields.close(wait=not self._lock.locked())

    def place(self, uri: str, grid: GeoBox, unit: Unit) -> WindowMasks:
        """Return the masks of a unit's windows on one of the unit's grids."""
        windows = unit.windows
        shape = grid if self._windows.are_fields else grid[:2]
        key = shape, windows.tobytes() if isinstance(windows, np.ndarray) else windows
        with self._lock:
            if key in self._masks:
                self._masks.move_to_end(key)
                return self._masks[key][0]
            rows = self._subsets[windows] if isinstance(windows, int) else windows
            window_masks = self._place(uri, grid, rows, unit.footprint)
            size_bytes = self._size_bytes(window_masks)
            self._masks[key] = window_masks, size_bytes
            self._used_bytes += size_bytes
            while self._used_bytes > self._memory_bytes and len(self._masks) > 1:
                self._used_bytes -= self._masks.popitem(last=False)[1][1]
            return window_masks

    def batching(
        self, window_masks: WindowMasks, grid: GeoBox, block_shape: tuple[int, int], max_pixels: int
    ) -> Batching:
        """Return the patches and batches for the masks, computing them on first use."""
        key = block_shape, max_pixels
        with self._lock:
            if key not in window_masks.batching:
                window_masks.batching[key] = self._batch(
                    window_masks, grid, block_shape, max_pixels
                )
            return window_masks.batching[key]

    def _batch(
        self, window_masks: WindowMasks, grid: GeoBox, block_shape: tuple[int, int], max_pixels: int
    ) -> Batching:
        if self._windows.are_whole_rasters:
            return batches.batch_whole(grid, block_shape, max_pixels)
        return batches.batch_runs(window_masks.pixels(grid), block_shape, max_pixels)

    def keeps_index(self, pixels: float) -> bool:
        """Return whether an index of this many pixels is small enough to cache for reuse."""
        return pixels * _INDEX_BYTES <= self._memory_bytes / 4

    def _place(
        self, uri: str, grid: GeoBox, rows: Rows | None, footprint: int | None
    ) -> WindowMasks:
        windows = self._windows
        if windows.are_fields:
            return self._fields.place(uri, grid, rows, footprint)
        if windows.rects is not None:
            rows = np.arange(len(windows)) if rows is None else rows
            return WindowMasks.of_rects(windows.rects[rows], rows, grid)
        return WindowMasks.tiling(*windows.grid, grid) if windows.grid else WindowMasks.whole(grid)

    def _size_bytes(self, window_masks: WindowMasks) -> int:
        if self._windows.are_whole_rasters:
            return _ENTRY_BYTES
        runs = window_masks.runs
        pixels = float((runs.stop - runs.start).sum() if runs else window_masks.sizes.sum())
        run_bytes = 2 * runs.nbytes if runs else 16 * int(window_masks.frames[:, 3].sum())
        index_bytes = int(pixels) * _INDEX_BYTES if self.keeps_index(pixels) else 0
        return _ENTRY_BYTES + run_bytes + index_bytes + _GEOMETRY_BYTES * len(window_masks.windows)
