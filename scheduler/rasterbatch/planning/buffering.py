"""Shrinking fields by metres on the ground, whatever their CRS."""

from dataclasses import replace

import numpy as np
import pyproj
import shapely

from rasterbatch.inputs.windows import Windows
from rasterbatch_workers.geometry import projection
from rasterbatch_workers.geometry.projection import Geometries

_TRUE_SCALE = 0.002


def shrunk(windows: Windows, metres: float) -> Windows:
    """Return the fields with their polygons shrunk; one that vanishes is named as a problem."""
    assert windows.geometries is not None
    geometries = windows.geometries.copy()
    solid = np.flatnonzero(shapely.get_dimensions(geometries) == 2)
    geometries[solid] = _shrink(geometries[solid], windows.crs, metres)
    vanished = solid[shapely.is_empty(geometries[solid]) | shapely.is_missing(geometries[solid])]
    geometries[vanished] = None
    problems = dict.fromkeys(
        vanished.tolist(), f"unusable: nothing is left {metres:g} m in from its edge"
    )
    return replace(windows, geometries=geometries, problems=windows.problems | problems)


def _shrink(polygons: Geometries, crs: str | None, metres: float) -> Geometries:
    way = projection.transformer(crs, projection.LONLAT)
    if crs is None or way is None or not len(polygons):
        return np.asarray(shapely.buffer(polygons, -metres))
    longitude, latitude = way.transform(*shapely.bounds(polygons)[:, :2].T)
    with np.errstate(invalid="ignore"):
        zone = np.nan_to_num((longitude + 180) % 360 // 6 + 1).astype(int)
    result = polygons.copy()
    if not projection.in_degrees(crs):
        factors = pyproj.Proj(crs).get_factors(longitude, latitude)
        scales = np.array([factors.meridional_scale, factors.parallel_scale])
        true = (np.abs(scales - 1) < _TRUE_SCALE).all(axis=0)
        unit_m = projection.parse(crs).axis_info[0].unit_conversion_factor
        result[true], zone[true] = shapely.buffer(polygons[true], -metres / unit_m), 0
    # In degrees, or in a projection that stretches as Web Mercator does, go by way of UTM.
    for number in np.unique(zone[zone > 0]).tolist():
        utm, rows = f"EPSG:{32600 + number}", zone == number
        smaller = shapely.buffer(projection.reproject(polygons[rows], crs, utm), -metres)
        result[rows] = projection.reproject(smaller, utm, crs)
    return result
