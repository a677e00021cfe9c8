"""Finding the fields that are near a raster, in longitude and latitude."""

import functools

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.windows import FieldJoin, Rows, Windows
from rasterbatch_workers.geometry import projection
from rasterbatch_workers.geometry.antimeridian import LONLAT
from rasterbatch_workers.geometry.projection import BoxIndex
from rasterbatch_workers.geometry.shapes import Extent

_MARGINS = np.array([-1, -1, 1, 1]) * projection.DATUM_MARGIN_DEGREES


class FieldIndex:
    """Finds fields through the planner's join, or through its own index for other rasters.

    The index is built on first use. `among` has a flag for each field, and restricts the results to
    the flagged fields.
    """

    def __init__(
        self, windows: Windows, join: FieldJoin | None, among: NDArray[np.bool_] | None = None
    ) -> None:
        assert windows.bounds is not None
        self._bounds, self._crs, self._join = windows.bounds, windows.crs or LONLAT, join
        self._among = np.ones(len(windows), bool) if among is None else among

    def near(self, extent: Extent | None, footprint: int | None) -> Rows:
        """Return the sorted rows of all the fields that touch `extent`, and maybe of a few more.

        `footprint` is the raster's row in the join. An unknown extent may touch any field.
        """
        if extent is None:
            return self._rows
        widened = _MARGINS + extent
        rows = self._join.near(footprint, widened) if self._join and footprint is not None else None
        if rows is not None:
            return rows[self._among[rows]]
        return self._rows if self._index is None else self._rows[self._index.query(tuple(widened))]

    @functools.cached_property
    def _rows(self) -> Rows:
        return np.flatnonzero(self._among)

    @functools.cached_property
    def _index(self) -> BoxIndex | None:
        bounds = projection.lonlat_bounds(self._bounds[self._rows], self._crs)
        return None if bounds is None else BoxIndex(bounds, degrees=True)
