"""What tasks know of a raster, whichever reader serves it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.grid import GeoBox, PixelWindow


class RasterMetadata(NamedTuple):
    """What GDAL says of a raster. The tuples have one value per band."""

    grid: GeoBox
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
    mask: NDArray[np.bool_] | None = None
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

    info: RasterMetadata
    version: Version

    def read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        """Yield the stored values of each rectangle in turn; all must lie within the raster.

        Only a mask band sets `mask`: nodata and alpha are left to the caller.
        """
        ...

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        """Return what `read` would fetch, without fetching any pixels."""
        ...
