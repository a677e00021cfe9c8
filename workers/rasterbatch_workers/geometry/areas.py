"""The area of pixels on the ellipsoid, in square metres, whatever the grid's CRS."""

import functools
import math

import numpy as np
import pyproj

from rasterbatch_workers.core.arrays import Floats
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.geometry import projection
from rasterbatch_workers.geometry.conversion import EARTH_RADIUS_M

# Over this distance, the scale of an ordinary projection is linear to a few parts in a million.
_SAMPLE_SPACING_M = 10_000
_MOST_STEP_PIXELS = 512
# Interpolation is off by an eighth of the second difference, which is held to this share.
_MOST_BEND = 1e-4
_DERIVATIVE_M = 100
_POINTS_AT_ONCE = 2**14


class PixelAreas:
    """The areas of one grid's pixels. A pixel that lies off the Earth has none."""

    def __init__(self, uri: str, grid: GeoBox) -> None:
        """Raises ObjectError if the grid has no place on an ellipsoid."""
        found = _geodetic(grid.crs) if grid.crs and grid.transform else None
        conversion = found and projection.conversion(grid.crs, found[0])
        if not found or not conversion or not grid.transform:
            detail = (
                "it lacks a geotransform or a CRS on the Earth, so its pixels have no ground "
                "area; give it both, or count pixels with --stats histogram"
            )
            raise ObjectError(uri, Reason.UNSUITABLE, detail)
        self._grid, self._conversion, (geodetic, self._ellipsoid) = grid, conversion, found
        self._radians = 2 * math.pi / (conversion.target.turn or 360)
        self._pixel_m = projection.pixel_size(grid) * conversion.source.unit_m
        self._transform = grid.transform
        self._is_lonlat = projection.same(grid.crs, geodetic) and not any(grid.transform[1:4:2])

    def of(self, rect: PixelWindow) -> Floats:
        """Return rows x columns of areas, or one column if all the columns are alike."""
        rows = np.arange(rect.row_off, rect.row_off + rect.height, dtype=np.float64)
        if self._is_lonlat:
            return self._between_parallels(np.append(rows, rows[-1] + 1))[:, None]
        cols = np.arange(rect.col_off, rect.col_off + rect.width, dtype=np.float64)
        step = min(int(_SAMPLE_SPACING_M / self._pixel_m), _MOST_STEP_PIXELS)
        while step > 1:
            nodes = [np.arange(e[0] // step - 1, e[-1] // step + 2) * step for e in (rows, cols)]
            samples = self._measured(*nodes)
            bend = np.max([np.abs(np.diff(samples, 2, axis)).max() for axis in (0, 1)])
            if bend <= _MOST_BEND * samples.min():
                across = _interpolated(samples.T, (cols - nodes[1][0]) / step).T
                return _interpolated(np.ascontiguousarray(across), (rows - nodes[0][0]) / step)
            step //= 8
        return np.nan_to_num(self._measured(rows, cols))

    def _between_parallels(self, edges: Floats) -> Floats:
        width, _, _, _, height, top = self._transform
        sine = np.sin(np.clip((top + height * edges) * self._radians, -math.pi / 2, math.pi / 2))
        e = math.sqrt(self._ellipsoid.es)
        from_equator = sine / (1 - (e * sine) ** 2) + (np.arctanh(e * sine) / e if e else sine)
        scale = self._ellipsoid.b**2 / 2 * width * self._radians
        return np.asarray(np.abs(np.diff(from_equator) * scale))

    def _measured(self, rows: Floats, cols: Floats) -> Floats:
        """Return the areas at some rows and columns, or NaN, by Gauss's quadrature."""
        order = 1 if self._pixel_m <= _SAMPLE_SPACING_M else 3
        places, shares = np.polynomial.legendre.leggauss(order)
        areas = np.zeros((len(rows), len(cols)))
        step = max(1, _POINTS_AT_ONCE // len(cols))
        for start in range(0, len(rows), step):
            centres = np.stack(np.meshgrid(cols, rows[start : start + step]), axis=-1) + 0.5
            for i, j in np.ndindex(order, order):
                density = self._density(centres + places[[i, j]] / 2)
                areas[start : start + step] += density * shares[i] * shares[j] / 4
        return areas

    def _density(self, points: Floats) -> Floats:
        """Return square metres per pixel. Points in space have no trouble at poles or at 180°."""
        steps = np.eye(2) * _DERIVATIVE_M / self._pixel_m
        right, down = (self._in_space(points + e) - self._in_space(points - e) for e in steps)
        return np.asarray(np.linalg.norm(np.cross(right, down), axis=-1) / (2 * steps[0, 0]) ** 2)

    def _in_space(self, points: Floats) -> Floats:
        lonlat = self._conversion.unchecked(projection.from_pixels(points, self._grid))
        lon, lat = np.moveaxis(lonlat * self._radians, -1, 0)
        radius = self._ellipsoid.a / np.sqrt(1 - self._ellipsoid.es * np.sin(lat) ** 2)
        flat, up = radius * np.cos(lat), radius * (1 - self._ellipsoid.es) * np.sin(lat)
        return np.stack([flat * np.cos(lon), flat * np.sin(lon), up], axis=-1)


@functools.lru_cache(maxsize=1024)
def _geodetic(crs: str) -> tuple[str, pyproj.Geod] | None:
    """Return the longitudes and latitudes that a CRS is based on, and their ellipsoid."""
    base = projection.parse(crs).geodetic_crs
    if base is not None and base.is_derived:  # A rotated pole.
        base = base.source_crs
    if base is None or not base.is_geographic or (ellipsoid := base.get_geod()) is None:
        return None
    # Products on a sphere of the Earth's size, such as MODIS, still use the latitudes of WGS 84.
    if not ellipsoid.es and math.isclose(ellipsoid.a, EARTH_RADIUS_M, rel_tol=0.01):
        ellipsoid = pyproj.Geod(ellps="WGS84")
    return base.to_wkt(), ellipsoid


def _interpolated(samples: Floats, places: Floats) -> Floats:
    """Return the rows at fractional places among the rows of `samples`."""
    whole = places.astype(np.int64)
    result: Floats = np.diff(samples, axis=0)[whole]
    result *= (places - whole)[:, None]
    result += samples[whole]
    return result
