"""A raster, or one of its overviews, presented on the grid of `--resolution`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Floats, Ints
from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.raster import Pixels, Raster, RasterMetadata, ReadCost, Version
from rasterbatch_workers.pixels.alignment import EDGE_PIXELS, pixel_mapping
from rasterbatch_workers.pixels.resolution import Resampling
from rasterbatch_workers.pixels.scaling import ScaleOffsetNodata

# A rectangle is read in pieces of about this many source pixels a side, to bound the memory.
_PIECE_SIDE = 512


class _Axis(NamedTuple):
    """Where the new pixels lie along the rows or the columns of the source, in its pixels."""

    start: float
    step: float
    source_size: int

    def nearest(self, first: int, count: int) -> Ints:
        centres = self.start + self.step * np.arange(first + 0.5, first + count)
        found: Ints = np.floor(centres + EDGE_PIXELS).astype(np.int64)
        return found.clip(0, self.source_size - 1)

    def edges(self, first: int, count: int) -> Floats:
        edges = np.round(self.start + self.step * np.arange(first, first + count + 1), 6)
        return edges.clip(0, self.source_size)

    def span(self, first: int, count: int, *, whole: bool) -> tuple[int, int]:
        """Return the first source pixel and their number: under the centres, or the whole."""
        low, high = self.nearest(first, count)[[0, -1]].tolist()
        if whole:
            edges = self.edges(first, count)
            low, high = min(low, math.floor(edges[0])), max(high, math.ceil(edges[-1]) - 1)
        return low, high + 1 - low


class ResampledRaster:
    """A Raster whose pixels depend only on their place, and not on the rectangle that is read."""

    def __init__(self, full: Raster, source: Raster, resampling: Resampling) -> None:
        """`source` is `full` itself or one of its overviews."""
        self._full, self._source, self._resampling = full, source, resampling
        grid, own, read = resampling.grid, full.info.grid, source.info.grid
        to_full, tall, wide = (
            pixel_mapping(own, grid),
            read.height / own.height,
            read.width / own.width,
        )
        self._rows = _Axis(to_full.f * tall, to_full.e * tall, read.height)
        self._cols = _Axis(to_full.c * wide, to_full.a * wide, read.width)
        height, width = (
            min(math.ceil(round(side / axis.step, 6)), max(side, _PIECE_SIDE))
            for side, axis in zip(source.info.block_shape, (self._rows, self._cols), strict=True)
        )
        is_striped = source.info.block_shape[1] == read.width and self._cols.step >= 1
        block_shape = max(1, height), grid.width if is_striped else max(1, width)
        self.info: RasterMetadata = full.info._replace(
            grid=grid, block_shape=block_shape, overviews=()
        )

    @property
    def version(self) -> Version:
        return self._full.version

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        pieces = [piece for rect in rects for piece in self._pieces(rect)]
        return self._source.cost(self._under(pieces, bands), self._with_alpha(bands))

    def read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        pieces = [self._pieces(rect) for rect in rects]
        under = self._under(list(itertools.chain.from_iterable(pieces)), bands)
        stored = zip(under, self._source.read(under, self._with_alpha(bands)), strict=True)
        for rect, own in zip(rects, pieces, strict=True):
            values = np.empty((len(bands), rect.height, rect.width), self.info.dtype)
            mask = np.zeros(values.shape, bool)
            for piece in own:
                index = piece.within(rect)
                self._fill(values[index], mask[index], piece, bands, *next(stored))
            yield Pixels(values, mask if mask.any() else None)

    def _averages(self, bands: Sequence[int]) -> bool:
        return not self._resampling.averaged.isdisjoint(bands)

    def _with_alpha(self, bands: Sequence[int]) -> Sequence[int]:
        alpha = self._resampling.alpha
        return (*bands, alpha) if alpha and alpha not in bands and self._averages(bands) else bands

    def _pieces(self, rect: PixelWindow) -> list[PixelWindow]:
        height, width = (max(1, int(_PIECE_SIDE / axis.step)) for axis in (self._rows, self._cols))
        return [
            PixelWindow(col, row, width, height).intersection(rect)
            for row in range(rect.row_off, rect.row_off + rect.height, height)
            for col in range(rect.col_off, rect.col_off + rect.width, width)
        ]

    def _under(self, pieces: Sequence[PixelWindow], bands: Sequence[int]) -> list[PixelWindow]:
        whole, rects = self._averages(bands), []
        for piece in pieces:
            left, width = self._cols.span(piece.col_off, piece.width, whole=whole)
            top, height = self._rows.span(piece.row_off, piece.height, whole=whole)
            rects.append(PixelWindow(left, top, width, height))
        return rects

    def _fill(
        self,
        values: NDArray[Any],
        mask: NDArray[np.bool_],
        piece: PixelWindow,
        bands: Sequence[int],
        under: PixelWindow,
        stored: Pixels,
    ) -> None:
        rows = self._rows.nearest(piece.row_off, piece.height) - under.row_off
        cols = self._cols.nearest(piece.col_off, piece.width) - under.col_off
        for position, band in enumerate(bands):
            if band in self._resampling.averaged:
                valid = self._valid(stored, bands, position)
                means, mask[position] = self._means(stored.values[position], valid, piece, under)
                values[position] = _as_stored(means, values.dtype, self._nodata(band))
                continue
            values[position] = stored.values[position].take(rows, 0).take(cols, 1)
            if stored.mask is not None:
                mask[position] = stored.mask[position].take(rows, 0).take(cols, 1)

    def _nodata(self, band: int) -> float | None:
        return self._resampling.nodata[band - 1]

    def _valid(self, stored: Pixels, bands: Sequence[int], position: int) -> NDArray[np.bool_]:
        values = stored.values[position]
        band = Pixels(values, None if stored.mask is None else stored.mask[position])
        masked = ScaleOffsetNodata((self._nodata(bands[position]),), (1,), (0,)).mask(band).mask
        valid: NDArray[np.bool_] = ~np.isnan(values)
        if masked is not None:
            valid &= ~masked
        if alpha := self._resampling.alpha:
            valid &= stored.values[self._with_alpha(bands).index(alpha)] != 0
        return valid

    def _means(
        self, values: NDArray[Any], valid: NDArray[np.bool_], piece: PixelWindow, under: PixelWindow
    ) -> tuple[Floats, NDArray[np.bool_]]:
        """Return the means of the valid pixels, weighted by area, and where there are none."""
        rows = self._rows.edges(piece.row_off, piece.height) - under.row_off
        cols = self._cols.edges(piece.col_off, piece.width) - under.col_off
        total, weight = (
            _sums(_sums(each, rows).T, cols).T for each in (np.where(valid, values, 0), valid)
        )
        empty = weight == 0
        return total / np.where(empty, 1, weight), empty


def _sums(values: NDArray[Any], edges: Floats) -> Floats:
    """Return the sums of the rows between each two edges, which may cut through rows."""
    low, high = edges[:-1], edges[1:]
    first, sums = np.floor(low), np.zeros((len(low), values.shape[1]))
    for offset in range(int((np.ceil(high) - first).max())):
        rows = first + offset
        shares = np.minimum(rows + 1, high) - np.maximum(rows, low)
        used = slice(None) if shares.min() > 0 else shares > 0
        sums[used] += values[rows[used].astype(np.int64)] * shares[used, None]
    return sums


def _as_stored(means: Floats, dtype: np.dtype[Any], nodata: float | None) -> NDArray[Any]:
    """Return means in a band's own type. A mean of data never becomes the nodata value."""
    if dtype.kind == "f":
        stored = means.astype(dtype)
        if nodata == 0:
            stored[stored == 0] = np.finfo(dtype).tiny
        elif nodata is not None:
            stored[stored == nodata] *= 1 + 1e-6
        return stored
    rounded = np.floor(means + 0.5)
    if nodata is not None:
        rounded = np.where(rounded == nodata, rounded + np.where(means < nodata, -1, 1), rounded)
    return rounded.astype(dtype)
