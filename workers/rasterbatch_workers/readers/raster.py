"""What tasks know of a raster, whichever reader serves it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Rect(NamedTuple):
    """A rectangle of pixels."""

    col_off: int
    row_off: int
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height

    def meet(self, other: "Rect") -> "Rect":
        """Return the overlap, which has no area where there is none."""
        left, top = max(self.col_off, other.col_off), max(self.row_off, other.row_off)
        right = min(self.col_off + self.width, other.col_off + other.width)
        bottom = min(self.row_off + self.height, other.row_off + other.height)
        return Rect(left, top, max(0, right - left), max(0, bottom - top))

    def within(self, outer: "Rect") -> tuple[Any, slice, slice]:
        """Return the index of this rectangle in an array that covers `outer`."""
        row, col = self.row_off - outer.row_off, self.col_off - outer.col_off
        return ..., slice(row, row + self.height), slice(col, col + self.width)


class Grid(NamedTuple):
    """Where the pixels lie."""

    width: int
    height: int
    transform: tuple[float, ...] | None
    """a, b, c, d, e, f as in `Affine`; None without georeferencing."""
    crs: str | None
    """WKT; None where there is none, or where the job has no use for it."""

    @property
    def rect(self) -> Rect:
        return Rect(0, 0, self.width, self.height)


class Info(NamedTuple):
    """What GDAL says of a raster. The tuples have one value per band."""

    grid: Grid
    dtype: str
    block_shape: tuple[int, int]
    nodata: tuple[float | None, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    alpha: int | None
    """The band, counted from 1, whose zeros hide the others."""
    has_mask: bool
    """Whether something other than nodata and alpha hides pixels."""

    @property
    def bands(self) -> int:
        return len(self.nodata)


class Pixels(NamedTuple):
    """Values with the band as first axis. They may be shared, so never write to them."""

    values: NDArray[Any]
    hidden: NDArray[np.bool_] | None = None
    """True where a value is not data, in the shape of `values`; None where all are data."""


class Version(NamedTuple):
    """The version of an object that was read."""

    size: int
    etag: str | None
    sidecar_etags: tuple[str | None, ...] = ()


class ReadCost(NamedTuple):
    """What a read would ask of a remote store."""

    requests: int
    size_bytes: int


class Raster(Protocol):
    """One version of one object, for use on one thread."""

    info: Info
    version: Version

    def read(self, rects: Sequence[Rect], bands: Sequence[int]) -> Iterator[Pixels]:
        """Yield the stored values of each rectangle in turn; all must lie within the raster.

        Only a mask band sets `hidden`: nodata and alpha are left to the caller.
        """
        ...

    def cost(self, rects: Sequence[Rect], bands: Sequence[int]) -> ReadCost:
        """Return what `read` would fetch, without fetching any pixels."""
        ...
