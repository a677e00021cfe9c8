"""Grouping the pixels of many windows into a few reads and a few NumPy reductions.

A patch is a rectangle of the raster that is read in one piece. It lies within neighbouring cells,
where a cell is the rectangle of blocks that `cell_shape` gives.

A batch is a flat array of window pixels, gathered from one or more patches and reduced in one step.
A segment is a consecutive range of a batch whose pixels all belong to one window.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Ints, group_starts, ragged_range
from rasterbatch_workers.core.grid import GeoBox, PixelWindow, cell_shape
from rasterbatch_workers.masks.runs import Runs

_FIRST = np.zeros(1, np.int64)


@dataclass(slots=True)
class Gather:
    """The ranges of one patch's flattened pixels that go into a batch."""

    patch: int
    firsts: Ints | None = None
    """The start of each range, or None to take the whole patch."""
    lengths: Ints | None = None
    cached: Ints | None = None

    def index(self, *, keep: bool) -> Ints | None:
        """Return the flat index of each pixel, or None for the whole patch; `keep` caches it."""
        if self.cached is not None or self.firsts is None or self.lengths is None:
            return self.cached
        index = ragged_range(self.firsts, self.lengths)
        self.cached = index if keep else None
        return index


@dataclass(slots=True)
class Batch:
    """Pixels that are reduced together. `owners` and `starts` have one entry per segment."""

    gathers: list[Gather]
    owners: Ints
    starts: Ints
    weights: tuple[NDArray[np.float32], Ints] | None = None
    """The weight and the length of each run."""

    def segments(self, bands: int, size: int) -> tuple[Ints, Ints, Ints]:
        """Return the group, start and length of each segment in each band.

        The bands have `size` pixels each and lie end to end. A group is one band of one window.
        """
        band = np.arange(bands)[:, None]
        groups, starts = (self.owners * bands + band).ravel(), (self.starts + band * size).ravel()
        return groups, starts, np.concatenate((starts[1:], [bands * size])) - starts


class Batching(NamedTuple):
    """The patches to read for some windows, and the batches in which to reduce their pixels."""

    patches: list[PixelWindow]
    """The rectangles to read, in file order. They cover only cells that a window touches."""
    batches: list[Batch]
    pixels: int


def batch_whole(grid: GeoBox, block_shape: tuple[int, int], max_pixels: int) -> Batching:
    """Return the batching of one window that is the whole grid."""
    height, width = _cell_shape(block_shape, max_pixels)
    width = min(grid.width, width * max(1, max_pixels // (height * width)))
    height *= max(1, max_pixels // (height * width))
    patches = [
        PixelWindow(left, top, width, height).intersection(grid.rect)
        for top in range(0, grid.height, height)
        for left in range(0, grid.width, width)
    ]
    if height < block_shape[0]:
        patches.sort(key=lambda patch: (patch.row_off // block_shape[0], patch.col_off))
    return Batching(patches, [Batch([Gather(n)], _FIRST, _FIRST) for n in range(len(patches))], 0)


def batch_runs(
    runs: Runs, block_shape: tuple[int, int], max_pixels: int, by_patch: bool = False
) -> Batching:
    """Return patches that cover the runs, and the batches that gather the runs from them.

    A patch has at most `max_pixels` pixels, and a batch about a quarter as many. With `by_patch`,
    each patch is one batch instead.
    """
    if not len(runs.row):
        return Batching([], [], 0)
    height, width = _cell_shape(block_shape, max_pixels)
    runs = runs.split_at(width)
    row, col = runs.row // height, runs.start // width
    if height < block_shape[0]:
        patch = _patch_within_block(row, col, block_shape[0] // height)
    else:
        patch = _patch_of(row, col, max(1, max_pixels // (height * width)))
    order = np.lexsort((runs.owner, patch))
    runs, patch = runs.take(order), patch[order]
    firsts = group_starts(patch)
    left, top = np.minimum.reduceat(runs.start, firsts), np.minimum.reduceat(runs.row, firsts)
    widths = np.maximum.reduceat(runs.stop, firsts) - left
    heights = np.maximum.reduceat(runs.row, firsts) + 1 - top
    patches = [PixelWindow(*row) for row in np.column_stack([left, top, widths, heights]).tolist()]

    lengths = runs.stop - runs.start
    flat_starts = (runs.row - top[patch]) * widths[patch] + runs.start - left[patch]
    offsets = np.cumsum(lengths) - lengths
    batches = []
    # A quarter of a patch keeps the float64 copies of a batch in the processor's cache.
    starts = firsts if by_patch else group_starts(offsets // (max_pixels // 4))
    for part in _slices(starts, 0, len(lengths)):
        gathers = [
            Gather(int(patch[piece.start]), flat_starts[piece], lengths[piece])
            for piece in _slices(group_starts(patch[part]), part.start, part.stop)
        ]
        segments = group_starts(runs.owner[part]) + part.start
        weights = None if runs.weight is None else (runs.weight[part], lengths[part])
        batches.append(
            Batch(gathers, runs.owner[segments], offsets[segments] - offsets[part.start], weights)
        )
    return Batching(patches, batches, int(lengths.sum()))


def stripes(
    runs: Runs, block_shape: tuple[int, int], max_pixels: int, most_runs: int
) -> list[tuple[int, int]]:
    """Return ranges of whole rows of blocks, in each of which about `most_runs` are batched."""
    height, width = _cell_shape(block_shape, max_pixels)
    height = max(height, block_shape[0])
    pieces = (runs.stop - 1) // width - runs.start // width + 1
    reached = np.cumsum(np.bincount(runs.row // height, pieces, 1))
    starts = group_starts(reached // max(1, most_runs))
    return [(part.start * height, part.stop * height) for part in _slices(starts, 0, len(reached))]


def _cell_shape(block_shape: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    """Return the shape of a cell. If it is part of a block, it reaches into no other block."""
    height, width = cell_shape(block_shape, max_pixels)
    if height < block_shape[0]:
        dividing = (each for each in range(height, height // 4, -1) if not block_shape[0] % each)
        height = next(dividing, height)
    return height, width


def _patch_within_block(row: Ints, col: Ints, cells_per_block: int) -> Ints:
    """Return each run's patch number, where each block is finished before the next is decoded."""
    block = row // cells_per_block * (int(col.max()) + 1) + col
    return np.unique(block * cells_per_block + row % cells_per_block, return_inverse=True)[1]


def _patch_of(row: Ints, col: Ints, cells_per_patch: int) -> Ints:
    """Return each run's patch number, given the row and column of the run's cell.

    Adjacent cells of one row share a patch, because their blocks are adjacent in the file.
    """
    stride = int(col.max()) + 2
    cells, cell_of_run = np.unique(row * stride + col, return_inverse=True)
    new = (np.diff(cells, prepend=-2) != 1) | (cells % stride % cells_per_patch == 0)
    return (np.cumsum(new) - 1)[cell_of_run]


def _slices(starts: Ints, offset: int, stop: int) -> list[slice]:
    edges = [*(starts + offset).tolist(), stop]
    return [slice(start, end) for start, end in pairwise(edges)]
