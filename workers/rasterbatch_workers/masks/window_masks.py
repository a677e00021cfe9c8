"""The pixels that each of a job's windows covers on one grid.

A frame is the rectangle of pixels around a window. A window has one frame, unless it is a multipart
field whose parts lie far apart; then each cluster of parts has its own frame.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Ints, ragged_range
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.windows import Rows
from rasterbatch_workers.masks.batches import Batching
from rasterbatch_workers.masks.runs import Runs


@dataclass(slots=True, kw_only=True)
class WindowMasks:
    """The windows that touch a grid, with their frames and the pixels that they cover."""

    windows: Rows
    sizes: NDArray[np.float64]
    """The pixel count of each whole window, including any part outside the grid."""
    frames: Ints
    """Rows of col_off, row_off, width, height."""
    frame_owner: Ints
    """The position in `windows` of each frame, ascending."""
    runs: Runs | None = None
    """The covered pixels, sorted by owner, which is a frame. None if windows fill their frames."""
    geometries: NDArray[np.object_] | None = None
    """Each window in the grid's CRS."""
    extent: tuple[float, float, float, float] | None = None
    has_margin: bool = False
    """Whether the frames have been widened, so that tasks see the pixels outside the fields."""
    batching: dict[tuple[tuple[int, int], int, bool], Batching] = field(default_factory=dict)
    """Batchings by block shape and patch size, stored here to be evicted with the masks."""

    @classmethod
    def of_rects(cls, rects: Ints, rows: Rows, grid: GeoBox) -> "WindowMasks":
        """Return the masks of the rectangles that touch the grid; `rows` gives their windows."""
        corner = rects[:, :2]
        touching = ((corner < grid[:2]) & (corner + rects[:, 2:] > 0)).all(axis=1)
        rects = rects[touching]
        return cls(
            windows=rows[touching],
            sizes=rects[:, 2].astype(np.float64) * rects[:, 3],
            frames=rects,
            frame_owner=np.arange(len(rects)),
        )

    def pixel_counts(self, grid: GeoBox) -> Ints:
        """Return how many pixels of the grid each window has, however little of them it covers."""
        if self.runs is None:
            owner, counts = self.frame_owner, clip_rects(self.frames, grid)[:, 2:].prod(axis=1)
        else:
            owner, counts = self.frame_owner[self.runs.owner], self.runs.stop - self.runs.start
        return np.bincount(owner, counts, len(self.windows)).astype(np.int64)

    def pixels(self, grid: GeoBox) -> Runs:
        """Return the runs on the grid, owned by position in `windows`."""
        runs = self.runs or Runs.of_rects(clip_rects(self.frames, grid))
        return runs._replace(owner=self.frame_owner[runs.owner])

    def inside(self, frame: int) -> NDArray[np.bool_] | None:
        """Return which pixels of a frame belong to its window, or None if all do."""
        if self.runs is None:
            return None
        rect = PixelWindow(*self.frames[frame].tolist())
        runs = self.runs.take(slice(*np.searchsorted(self.runs.owner, (frame, frame + 1))))
        # A frame of a fixed size may be smaller than its window.
        rows = runs.row - rect.row_off
        start, stop = (
            (each - rect.col_off).clip(0, rect.width) for each in (runs.start, runs.stop)
        )
        lengths = (stop - start) * ((rows >= 0) & (rows < rect.height))
        inside = np.zeros(rect.area, bool)
        inside[ragged_range(rows * rect.width + start, lengths)] = True
        return inside.reshape(rect.height, rect.width)

    def centred(self, size: int, grid: GeoBox) -> Ints:
        """Return a square around the middle of each frame, which may reach past the grid."""
        corners, sides = self.frames[:, :2].copy(), self.frames[:, 2:].copy()
        if self.geometries is not None:
            import shapely

            from rasterbatch_workers.geometry.projection import to_pixels
            from rasterbatch_workers.masks.rasterize import pixel_boxes

            # A frame ends at the grid's edge, but its field may go on. A rounding error can also
            # make it a pixel wider than its field.
            at_edge = ((corners <= 0) | (corners + sides >= grid[:2])).any(axis=1)
            is_area = shapely.get_dimensions(self.geometries[self.frame_owner]) == 2
            cut = (at_edge | is_area) & (np.bincount(self.frame_owner)[self.frame_owner] == 1)
            fields = self.geometries[self.frame_owner[cut]]
            boxes = pixel_boxes(shapely.transform(fields, lambda xy: to_pixels(xy, grid).round(6)))
            corners[cut], sides[cut] = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
        return np.hstack([corners + (sides - size) // 2, np.full_like(sides, size)])

    def visible(self, frame: int) -> Ints | None:
        """Return the positions in a flattened frame of the pixels that tasks see; None for all."""
        inside = None if self.has_margin else self.inside(frame)
        return None if inside is None else np.flatnonzero(inside)

    def visible_counts(self) -> Ints:
        """Return how many pixels of each frame tasks see."""
        if self.runs is None or self.has_margin:
            return np.asarray(self.frames[:, 2:].prod(axis=1))
        lengths = self.runs.stop - self.runs.start
        return np.bincount(self.runs.owner, lengths, len(self.frames)).astype(np.int64)

    def rects(self, order: list[int], grid: GeoBox) -> list[PixelWindow]:
        """Return the part on the grid of each frame in `order`, or else the nearest pixels."""
        rects = clip_rects(self.frames[order], grid)
        rects = np.hstack(
            [np.minimum(rects[:, :2], np.subtract(grid[:2], 1)), rects[:, 2:].clip(1)]
        )
        return [PixelWindow(*row) for row in rects.tolist()]

    def in_block_order(self, block_shape: tuple[int, int]) -> list[int]:
        """Return the frames in the order in which their first blocks are stored."""
        left, top = self.frames[:, 0] // block_shape[1], self.frames[:, 1] // block_shape[0]
        return list(np.lexsort((left, top)).tolist())


class Tiling(NamedTuple):
    """Squares that cover a grid, numbered row by row."""

    size: int
    overlap: int
    grid: GeoBox

    @property
    def squares(self) -> int:
        return self._along(self.grid.width) * self._along(self.grid.height)

    def rects(self, numbers: Rows) -> Ints:
        row, col = np.divmod(numbers, self._along(self.grid.width))
        step = self.size - self.overlap
        return np.column_stack([col * step, row * step, np.full((len(numbers), 2), self.size)])

    def _along(self, length: int) -> int:
        return -(-max(1, length - self.overlap) // (self.size - self.overlap))


def clip_rects(rects: Ints, grid: GeoBox) -> Ints:
    """Return the part of each rectangle that lies on the grid."""
    corner = np.maximum(rects[:, :2], 0)
    far_corner = np.minimum(rects[:, :2] + rects[:, 2:], (grid.width, grid.height))
    return np.hstack([corner, np.maximum(far_corner - corner, 0)])
