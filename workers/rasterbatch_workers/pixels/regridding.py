"""Reading chosen pixels of a target lattice from a raster on any grid, by nearest neighbour.

Each pixel is looked up by its own centre, so its value does not depend on what else is read.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Flags, Floats, Ints
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.geometry import lattice, projection
from rasterbatch_workers.pixels.alignment import EDGE_PIXELS
from rasterbatch_workers.pixels.scaling import union_masks

_SAMPLES = 9
_FAR = 2.0**40
_IDENTITY = (1, 0, 0, 0, 1, 0)
_NOWHERE = PixelWindow(0, 0, 0, 0)


class PixelSet(NamedTuple):
    """Some pixels of a rectangle, in order. The rectangle may reach past the edges of its grid."""

    rect: PixelWindow
    flat: Ints | None = None
    """The position of each pixel in the flattened rectangle; None for all of them."""

    @property
    def size(self) -> int:
        return self.rect.area if self.flat is None else len(self.flat)

    def rows_and_cols(self) -> tuple[Ints, Ints]:
        flat = np.arange(self.rect.area) if self.flat is None else self.flat
        rows = flat // self.rect.width
        return rows + self.rect.row_off, flat - rows * self.rect.width + self.rect.col_off

    def flat_in(self, outer: PixelWindow) -> Ints:
        """Return the position of each pixel in another flattened rectangle, which holds them."""
        rect, flat = self.rect, np.arange(self.rect.area) if self.flat is None else self.flat
        moved = flat // rect.width
        moved *= outer.width - rect.width
        moved += flat
        moved += (rect.row_off - outer.row_off) * outer.width + rect.col_off - outer.col_off
        return moved

    def subset(self, chosen: Ints) -> "PixelSet":
        """Return the pixels at some positions, at least one, within their smallest rectangle."""
        some = PixelSet(self.rect, chosen if self.flat is None else self.flat[chosen])
        rect = _around(*some.rows_and_cols())
        return PixelSet(rect, some.flat_in(rect))


class Lookup(NamedTuple):
    """Where the pixels of a PixelSet are within a rectangle of a raster."""

    source: PixelWindow
    axes: tuple[Ints, Ints] | None
    """The rows and columns that form the target's rectangle; None if `flat` refers to `source`."""
    flat: Ints | None
    off: Flags | None
    """Which pixels lie off the raster; None if none do."""

    def take(self, pixels: Pixels) -> Pixels:
        """Return bands x pixels, masked off the raster, given the image of `source`."""
        values = self._take(pixels.values)
        mask = None if pixels.mask is None else self._take(pixels.mask)
        off = None if self.off is None else np.broadcast_to(self.off, values.shape)
        return Pixels(values, union_masks(mask, off))

    def _take(self, image: NDArray[Any]) -> NDArray[Any]:
        if self.axes:
            image = image.take(self.axes[1], axis=2).take(self.axes[0], axis=1)
        image = np.ascontiguousarray(image).reshape(len(image), -1)
        return image if self.flat is None else image.take(self.flat, axis=1)


class Regridding:
    """The mapping from a target's lattice to the grid of one raster."""

    def __init__(self, uri: str, grid: GeoBox, target: GeoBox) -> None:
        """Raises ObjectError if the two cannot be related."""
        self._grid, self._target = grid, target
        same_crs = projection.same(grid.crs, target.crs)
        is_placed = grid.transform is not None or target.transform is None
        if not is_placed or not (same_crs or projection.conversion(target.crs, grid.crs)):
            detail = "it lacks a geotransform, or a CRS that relates it to the other scenes"
            raise ObjectError(uri, Reason.UNSUITABLE, detail)
        rotations = (each.transform[1:4:2] for each in (grid, target) if each.transform)
        self._is_separable = same_crs and not any(map(any, rotations))
        """Whether a column depends only on the target's column, and a row only on its row."""

    def source_rect(self, rect: PixelWindow) -> PixelWindow:
        """Return the part of the raster under a rectangle of the target, which may have no area."""
        return self._under(rect).intersection(self._grid.rect)

    def holds(self, rect: PixelWindow) -> bool:
        """Return whether a rectangle of the target lies wholly on the raster."""
        under = self._under(rect)
        return under.area > 0 and under.intersection(self._grid.rect) == under

    def lookup(self, wanted: PixelSet, source: PixelWindow) -> Lookup:
        """Return where the pixels are, given their `source_rect`.

        Where a projection bends sharply, the answer may refer to another rectangle than `source`.
        """
        if self._is_separable:
            return self._lookup_axes(wanted, source)
        rows, cols = wanted.rows_and_cols()
        cols, rows = _containing(self._positions(np.stack([cols, rows], axis=-1) + 0.5)).T
        on = (rows >= 0) & (rows < self._grid.height) & (cols >= 0) & (cols < self._grid.width)
        flat = np.zeros(len(on), np.int64)
        if on.any():
            rows, cols = rows[on], cols[on]
            needed = _around(rows, cols)
            source = source if needed.intersection(source) == needed else needed
            flat[on] = (rows - source.row_off) * source.width + (cols - source.col_off)
        return Lookup(source, None, flat, None if on.all() else ~on)

    def _lookup_axes(self, wanted: PixelSet, source: PixelWindow) -> Lookup:
        rows, cols = self._axes(wanted.rect)
        rows, cols = rows - source.row_off, cols - source.col_off
        if (
            (len(rows), len(cols)) == (source.height, source.width)
            and _counts(rows)
            and _counts(cols)
        ):
            return Lookup(source, None, wanted.flat, None)
        kept = rows.clip(0, source.height - 1), cols.clip(0, source.width - 1)
        off_rows, off_cols = rows != kept[0], cols != kept[1]
        if not (off_rows.any() or off_cols.any()):
            return Lookup(source, kept, wanted.flat, None)
        off = (off_rows[:, None] | off_cols).ravel()
        off = off if wanted.flat is None else off.take(wanted.flat)
        return Lookup(source, kept, wanted.flat, off if off.any() else None)

    def _axes(self, rect: PixelWindow) -> tuple[Ints, Ints]:
        """Return the raster's row under each row of a rectangle, and its column under each one."""
        a, _, c, _, e, f = self._target.transform or _IDENTITY
        own_a, _, own_c, _, own_e, own_f = self._grid.transform or _IDENTITY
        y = e * np.arange(rect.row_off + 0.5, rect.row_off + rect.height) + f
        x = a * np.arange(rect.col_off + 0.5, rect.col_off + rect.width) + c
        x = lattice.near_grid(x, self._grid)
        return _containing((y - own_f) / own_e), _containing((x - own_c) / own_a)

    def _positions(self, centres: Floats) -> Floats:
        points = projection.from_pixels(centres, self._target)
        return lattice.positions(points, self._target.crs, self._grid, checked=False)

    def _under(self, rect: PixelWindow) -> PixelWindow:
        if self._is_separable:
            return _around(*self._axes(rect))
        cols = np.linspace(0.5, rect.width - 0.5, _SAMPLES) + rect.col_off
        rows = np.linspace(0.5, rect.height - 0.5, _SAMPLES) + rect.row_off
        samples = self._positions(np.stack(np.meshgrid(cols, rows), axis=-1))
        if np.isnan(samples).all():
            return _NOWHERE
        # Between samples, a line strays from them by less than their second difference.
        bends = [np.nan_to_num(np.abs(np.diff(samples, 2, axis))).max((0, 1)) for axis in (0, 1)]
        spare = np.maximum(*bends) + 1
        ends = [np.nanmin(samples, (0, 1)) - spare, np.nanmax(samples, (0, 1)) + spare]
        cols, rows = np.floor(np.clip(ends, -1, _FAR)).astype(np.int64).T
        return _around(rows, cols)


def _counts(numbers: Ints) -> bool:
    """Return whether the numbers are 0, 1, 2 and so on."""
    return bool((numbers == np.arange(len(numbers))).all())


def _containing(positions: Floats) -> Ints:
    """Return the column or row at each position, and -1 for any before the first or for NaN."""
    return np.floor(np.minimum(np.fmax(positions + EDGE_PIXELS, -1), _FAR)).astype(np.int64)


def _around(rows: Ints, cols: Ints) -> PixelWindow:
    left, top = int(cols.min()), int(rows.min())
    return PixelWindow(left, top, int(cols.max()) + 1 - left, int(rows.max()) + 1 - top)
