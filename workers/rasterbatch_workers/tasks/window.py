"""What a user's function is given. Importing this does not load GDAL."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import affine
    import rasterio.crs
    import rasterio.windows
    import shapely


@dataclass(frozen=True, slots=True, kw_only=True)
class Frame:
    """Where one window lies on one raster."""

    uri: str
    id: Any
    """The user's own id; None for a whole raster."""
    part: int
    """The frame's number within its field; above 0 only if the field's parts lie far apart."""
    window: "rasterio.windows.Window"
    transform: "affine.Affine"
    """From the window's own columns and rows to `crs`."""
    crs: "rasterio.crs.CRS | None"
    inside: NDArray[np.bool_]
    """Rows x columns: which pixels belong to the field."""
    geometry: "shapely.Geometry | None"
    """The field in `crs`."""
    attributes: Mapping[str, Any]
    """The field's, or the window's, other columns."""
    metadata: Mapping[str, Any]
    """What the manifest or template says of the object, such as its date.

    Under `per`, it has the period's `date`, and the names of the `scenes` that supplied pixels.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class Window(Frame):
    """A frame with its pixels: physical values as bands x rows x columns.

    A pixel is masked if it is nodata or NaN, lies outside the raster, or fails `where`. Without
    a margin or a size, the pixels outside the field are masked too.
    """

    pixels: np.ma.MaskedArray[Any, Any]
    bands: tuple[str, ...]
    """The names of the bands of `pixels`."""
    assets: Mapping[str, np.ma.MaskedArray[Any, Any]]
    """Each asset of the scene by name, on the same grid. Under `per`, each is composited."""
