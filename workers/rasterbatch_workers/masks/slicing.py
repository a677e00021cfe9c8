"""Cutting a unit's windows into slices that each fit a limit on memory.

The windows are put in the order of the raster's blocks and cut into sections. The cuts do not
depend on what is finished, so that all the rasters on one grid can share each section's masks.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rasterbatch_workers.core.arrays import Floats
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.windows import Rows

ORDER_BYTES_PER_WINDOW = 64
"""What it takes to order the windows of a unit, and to list the finished ones."""
RUN_BYTES = 200
"""What one run of pixels takes while its masks and batches are made."""
_WINDOW_BYTES = 300
# Rows are held by the task, by the message to the scheduler, and there.
_ROW_COPIES = 4
_WINDOWS_AT_ONCE = 2**15


class RowCost(NamedTuple):
    """The size of the rows that a task makes of one window."""

    fixed_bytes: int
    value_bytes: int = 0
    """What each distinct pixel value adds."""
    most_values: float = math.inf


class SliceLimits(NamedTuple):
    """How large a slice may be."""

    total_bytes: float
    rows_bytes: float


class Outlines(NamedTuple):
    """Roughly where some windows lie on a grid."""

    boxes: Floats
    """Rows of left, top, right and bottom in pixels; NaN where that is not known."""
    geometry_bytes: Floats | float = 0


class Slice(NamedTuple):
    """Some windows of a unit. Not all of them need touch the raster."""

    rows: Rows
    size_bytes: int
    more: bool


class Slicer:
    """The sections of a unit's windows. Threads share it."""

    def __init__(self, rows: Rows, shares: Floats, limits: SliceLimits) -> None:
        """`rows` are in the order of reading, and `shares` say how much of a slice each takes."""
        self._rows, self._shares, self._limits = rows, shares, limits
        reached, starts = np.cumsum(shares), [0]
        while starts[-1] < len(rows):
            limit = reached[starts[-1]] - shares[starts[-1]] + 1
            starts.append(max(starts[-1] + 1, int(np.searchsorted(reached, limit, "right"))))
        self._edges = starts
        self._outside = np.zeros(len(rows), bool)

    @classmethod
    def of(
        cls,
        rows: Rows,
        outline: Callable[[Rows], Outlines],
        grid: GeoBox,
        block_shape: tuple[int, int],
        cost: RowCost,
        limits: SliceLimits,
    ) -> "Slicer":
        blocks, shares = np.empty(len(rows), np.int64), np.empty(len(rows))
        for start in range(0, len(rows), _WINDOWS_AT_ONCE):
            part = slice(start, start + _WINDOWS_AT_ONCE)
            boxes, geometry_bytes = outline(rows[part])
            whole = np.array([0, 0, grid.width, grid.height])
            boxes = np.where(np.isfinite(boxes), boxes, whole).clip(0, np.tile(whole[2:], 2))
            width, height = (boxes[:, 2:] - boxes[:, :2] + 1).T
            col, row = (boxes[:, :2] // block_shape[::-1]).astype(np.int64).T
            blocks[part] = row * (grid.width + 1) + col
            shares[part] = share_of(width, height, geometry_bytes, cost, limits)
        order = np.argsort(blocks, kind="stable")
        return cls(rows[order], shares[order], limits)

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes + self._shares.nbytes + self._outside.nbytes

    def slices(self, finished: Rows | None) -> Iterator[Slice]:
        """Yield the slices that are left.

        Asking for another slice says that no window of the one before touches the raster.
        """
        if finished is None and len(self._edges) <= 2:
            yield self._slice(slice(None), more=False)
            return
        done = np.isin(self._rows, () if finished is None else finished)
        wanted = ~(done | self._outside)
        chosen: list[Rows] = []
        share = 0.0
        for start, stop in zip(self._edges, self._edges[1:], strict=False):
            if not wanted[start:stop].any():
                continue
            left = np.arange(start, stop)
            left = left[wanted[start:stop]] if done[start:stop].any() else left
            if chosen and share + self._shares[left].sum() > 1:
                yield self._slice(np.concatenate(chosen), more=True)
                chosen, share = [], 0.0
            chosen.append(left)
            share += self._shares[left].sum()
        yield self._slice(np.concatenate(chosen) if chosen else slice(0), more=False)

    def note_outside(self, rows: Rows, touching: Rows) -> None:
        """Remember the windows among `rows` that miss the raster, which never become finished."""
        if len(touching) < len(rows) and len(self._edges) > 2:
            self._outside |= np.isin(self._rows, np.setdiff1d(rows, touching, assume_unique=True))

    def _slice(self, positions: Rows | slice, *, more: bool) -> Slice:
        size_bytes = self._shares[positions].sum() * self._limits.total_bytes
        return Slice(np.sort(self._rows[positions]), int(size_bytes), more)


def share_of(
    width: Floats | int,
    height: Floats | int,
    geometry_bytes: Floats | float,
    cost: RowCost,
    limits: SliceLimits,
) -> Floats:
    """Return the share of a slice that windows of these sizes take, by the tighter limit."""
    rows_bytes = cost.fixed_bytes + cost.value_bytes * np.minimum(width * height, cost.most_values)
    total_bytes = _WINDOW_BYTES + geometry_bytes + RUN_BYTES * height + _ROW_COPIES * rows_bytes
    return np.asarray(np.maximum(total_bytes / limits.total_bytes, rows_bytes / limits.rows_bytes))
