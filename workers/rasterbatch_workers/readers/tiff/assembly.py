"""Assembling rectangles from the cells of a regular grid, each cell loaded once."""

from collections.abc import Iterator, Sequence

import numpy as np

from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.raster import Pixels

Cell = tuple[int, int]


class BlockAssembler:
    """Works out which cells some rectangles need, and builds the rectangles from those cells.

    A cell is held in memory only until the last rectangle that needs it has been built.
    """

    def __init__(self, rects: Sequence[PixelWindow], cell_shape: tuple[int, int]) -> None:
        self.rects, self._cell_shape = rects, cell_shape
        self._last_use: dict[Cell, int] = {}
        self.rows: dict[Cell, range] = {}
        """The needed rows of each cell, relative to the cell. Cells are in order of first use."""
        height = cell_shape[0]
        for number, rect in enumerate(rects):
            for cell in self._cells(rect):
                start = max(0, rect.row_off - cell[0] * height)
                stop = min(height, rect.row_off + rect.height - cell[0] * height)
                if known := self.rows.get(cell):
                    start, stop = min(start, known.start), max(stop, known.stop)
                self.rows[cell], self._last_use[cell] = range(start, stop), number

    def _cells(self, rect: PixelWindow) -> list[Cell]:
        height, width = self._cell_shape
        rows = range(rect.row_off // height, (rect.row_off + rect.height - 1) // height + 1)
        cols = range(rect.col_off // width, (rect.col_off + rect.width - 1) // width + 1)
        return [(row, col) for row in rows for col in cols]

    def assemble(self, loaded: Iterator[Pixels]) -> Iterator[Pixels]:
        """Yield each rectangle, given the wanted rows of each cell in the order of `rows`."""
        height, width = self._cell_shape
        held: dict[Cell, tuple[PixelWindow, Pixels]] = {}
        for number, rect in enumerate(self.rects):
            parts = []
            for cell in self._cells(rect):
                if cell not in held:
                    rows = self.rows[cell]
                    place = PixelWindow(
                        cell[1] * width, cell[0] * height + rows.start, width, len(rows)
                    )
                    held[cell] = place, next(loaded)
                parts.append(held.pop(cell) if self._last_use[cell] == number else held[cell])
            yield _join(rect, parts)


def _join(rect: PixelWindow, parts: list[tuple[PixelWindow, Pixels]]) -> Pixels:
    place, (values, mask) = parts[0]
    if len(parts) == 1:
        index = rect.within(place)
        return Pixels(values[index], None if mask is None else mask[index])
    shape = (len(values), rect.height, rect.width)
    joined = Pixels(np.empty(shape, values.dtype), None if mask is None else np.empty(shape, bool))
    for place, part in parts:
        shared = rect.intersection(place)
        for target, source in zip(joined, part, strict=True):
            if target is not None and source is not None:
                target[shared.within(rect)] = source[shared.within(place)]
    return joined
