"""Finding the fields that are near a raster, in longitude and latitude."""

import functools

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.windows import FieldJoin, Rows, Windows
from rasterbatch_workers.geometry import projection
from rasterbatch_workers.geometry.antimeridian import LONLAT
from rasterbatch_workers.geometry.projection import BoxIndex
from rasterbatch_workers.geometry.shapes import Extent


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
        if (joined := self.from_join(extent, footprint)) is not None:
            return joined
        if extent is None or self._index is None:
            return self._rows
        return self._rows[self._index.query(tuple(projection.DATUM_MARGINS + extent))]

    def from_join(self, extent: Extent | None, footprint: int | None) -> Rows | None:
        """Return what `near` would, or None if the planner's join does not cover the raster."""
        if self._join is None or footprint is None or extent is None:
            return None
        rows = self._join.near(footprint, projection.DATUM_MARGINS + extent)
        return None if rows is None else rows[self._among[rows]]

    @functools.cached_property
    def _rows(self) -> Rows:
        return np.flatnonzero(self._among)

    @functools.cached_property
    def _index(self) -> BoxIndex | None:
        bounds = projection.lonlat_bounds(self._bounds[self._rows], self._crs)
        return None if bounds is None else BoxIndex(bounds, degrees=True)
