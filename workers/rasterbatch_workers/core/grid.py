"""Where pixels lie: the grid of a raster, and rectangles on it."""

from typing import Any, NamedTuple

_MIN_CELL_SIDE = 64


class PixelWindow(NamedTuple):
    """A rectangle of pixels."""

    col_off: int
    row_off: int
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height

    def intersection(self, other: "PixelWindow") -> "PixelWindow":
        """Return the overlap, which has no area where there is none."""
        left, top = max(self.col_off, other.col_off), max(self.row_off, other.row_off)
        right = min(self.col_off + self.width, other.col_off + other.width)
        bottom = min(self.row_off + self.height, other.row_off + other.height)
        return PixelWindow(left, top, max(0, right - left), max(0, bottom - top))

    def within(self, outer: "PixelWindow") -> tuple[Any, slice, slice]:
        """Return the index of this rectangle in an array that covers `outer`."""
        row, col = self.row_off - outer.row_off, self.col_off - outer.col_off
        return ..., slice(row, row + self.height), slice(col, col + self.width)


class GeoBox(NamedTuple):
    """The size and georeferencing of a raster."""

    width: int
    height: int
    transform: tuple[float, ...] | None
    """a, b, c, d, e, f as in `Affine`; None without georeferencing."""
    crs: str | None
    """WKT; None where there is none, or where the job has no use for it."""

    @property
    def rect(self) -> PixelWindow:
        return PixelWindow(0, 0, self.width, self.height)


def cell_shape(block_shape: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    """Return the height and width of a cell, the piece of a raster that is handled at once.

    Small blocks are grouped until a cell is at least 64 pixels on each side, to limit Python
    overhead. A cell never exceeds `max_pixels`, so it may be only part of a very large block.
    """
    height, width = block_shape
    width = min(width * -(-_MIN_CELL_SIDE // width), max_pixels)
    fitting = max_pixels // width
    if height > fitting:
        return fitting, width
    return height * min(-(-_MIN_CELL_SIDE // height), fitting // height), width
