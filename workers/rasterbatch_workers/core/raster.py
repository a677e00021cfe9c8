"""What tasks know of a raster, whichever reader serves it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.grid import GeoBox, PixelWindow


class RasterMetadata(NamedTuple):
    """A raster's metadata as GDAL reports it. Nodata, scales and offsets are per band."""

    grid: GeoBox
    dtype: str
    block_shape: tuple[int, int]
    nodata: tuple[float | None, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    alpha: int | None
    """The alpha band, counted from 1. Where it is zero, the other bands are masked."""
    has_mask: bool
    """Whether GDAL's mask band is needed, because nodata and alpha do not describe the mask."""
    descriptions: tuple[str | None, ...] = ()
    """The name that the file gives each band; empty if it names none."""
    palette: tuple[tuple[int, ...], ...] = ()
    """The red, green, blue and alpha of each value of the first band."""
    control_points: tuple[tuple[float, ...], ...] = ()
    """The column, row, x, y and z of each ground control point of a raster with no transform."""
    control_crs: str | None = None
    overviews: tuple[tuple[int, bool], ...] | None = None
    """For each overview, how many times coarser it is and whether it may have blended values.

    None where the reader does not tell, as with an index that has none of the last five fields.
    """

    @property
    def bands(self) -> int:
        return len(self.nodata)


class Pixels(NamedTuple):
    """Values with the band as first axis. They may be shared, so never write to them."""

    values: NDArray[Any]
    mask: NDArray[np.bool_] | None = None
    """True where a value is not data, in the shape of `values`; None where all are data."""


class Version(NamedTuple):
    """The version of an object that was read."""

    size: int
    etag: str | None
    sidecar_etags: tuple[str | None, ...] = ()
    sources: tuple[tuple[str, str | None], ...] = ()
    """The URI and ETag of each other object that supplied pixels, such as the sources of a VRT."""


class ReadCost(NamedTuple):
    """The requests and bytes that a read would fetch from a remote store."""

    requests: int
    size_bytes: int


class Raster(Protocol):
    """One version of one object, for use on one thread."""

    info: RasterMetadata

    @property
    def version(self) -> Version:
        """The version that was read. Its `sources` are complete only after the last read."""
        ...

    def read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        """Yield the stored values of each rectangle in turn; all must lie within the raster.

        Only a mask band sets `mask`: nodata and alpha are left to the caller.
        """
        ...

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        """Return what `read` would fetch, without fetching any pixels."""
        ...
