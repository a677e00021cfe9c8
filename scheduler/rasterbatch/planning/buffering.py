"""Shrinking fields by metres on the ground, whatever their CRS."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyproj
import shapely

from rasterbatch_workers.core.arrays import Flags, Floats, group_starts
from rasterbatch_workers.core.packed import PackedGeometries
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.geometry import antimeridian, projection, shapes
from rasterbatch_workers.geometry.conversion import Conversion
from rasterbatch_workers.geometry.shapes import Geometries

_SCALE_TOLERANCE = 0.002
# Across a polygon up to this size, the scale of a projection hardly changes.
_SMALL_M = 200_000
# The outline of a larger polygon is buffered in pieces of about this size.
_PIECE_M = 10_000
_MAX_PIECES = 2**16
# A reprojected edge may be off by this fraction of the buffer distance, or by _LEAST_TOLERANCE_M if
# that is more.
_TOLERANCE = 0.002
_LEAST_TOLERANCE_M = 0.02


def shrunk(windows: Windows, metres: float) -> Windows:
    """Return the fields with their polygons buffered inward by `metres`.

    A polygon that vanishes, or that cannot be measured on the ground, is listed in `problems`.
    """
    assert windows.geometries is not None
    fields, problems = windows.geometries, dict(windows.problems)

    def batches() -> Iterator[Geometries]:
        for first, geometries in fields.batches():
            found = _shrink_in_place(geometries, windows.crs, metres)
            problems.update({first + row: problem for row, problem in found.items()})
            yield geometries

    return replace(windows, geometries=PackedGeometries.of(batches()), problems=problems)


def _shrink_in_place(geometries: Geometries, crs: str | None, metres: float) -> dict[int, str]:
    """Shrink the polygons among the geometries, and return the problems by row."""
    polygon_rows = np.flatnonzero(shapely.get_dimensions(geometries) == 2)
    geometries[polygon_rows] = _shrink(geometries[polygon_rows], crs, metres)
    problems = dict.fromkeys(
        polygon_rows[shapely.is_missing(geometries[polygon_rows])].tolist(),
        f"unusable: {metres:g} m cannot be measured in from its edge, which comes too near a pole "
        "or the limit of its CRS; give the field in a projection that suits its place",
    )
    vanished = polygon_rows[shapely.is_empty(geometries[polygon_rows])]
    geometries[vanished] = None
    problems |= dict.fromkeys(
        vanished.tolist(), f"unusable: nothing is left {metres:g} m in from its edge"
    )
    return problems


def _shrink(polygons: Geometries, crs: str | None, metres: float) -> Geometries:
    """Return the polygons shrunk, with None for any that cannot be measured on the ground."""
    to_lonlat = projection.conversion(crs, antimeridian.LONLAT)
    if crs is None or to_lonlat is None or not len(polygons):
        return np.asarray(shapely.buffer(polygons, -metres))
    bounds = shapely.bounds(polygons)
    small = shapes.diagonals(bounds) * to_lonlat.source.unit_m <= _SMALL_M
    true_scale = small & _has_true_scale(to_lonlat.unchecked(bounds[:, :2]), crs)
    result: Geometries = np.full(len(polygons), None, object)
    result[true_scale] = shapely.buffer(polygons[true_scale], -metres / to_lonlat.source.unit_m)
    # Where the CRS is in degrees, or distorts distances as Web Mercator does, buffer in UTM.
    result[small & ~true_scale] = _buffer_in_utm(
        polygons[small & ~true_scale], crs, to_lonlat, -metres
    )
    for row in np.flatnonzero(shapely.is_missing(result)):
        result[row] = _without_border(polygons[row], crs, to_lonlat, metres)
    return result


def _has_true_scale(lonlat: Floats, crs: str) -> Flags:
    if projection.axes(crs).turn is not None:
        return np.zeros(len(lonlat), bool)
    factors = pyproj.Proj(crs).get_factors(*lonlat.T)
    scales = np.array([factors.meridional_scale, factors.parallel_scale])
    return np.asarray((np.abs(scales - 1) < _SCALE_TOLERANCE).all(axis=0))


def _buffer_in_utm(
    geometries: Geometries, crs: str, to_lonlat: Conversion, metres: float
) -> Geometries:
    """Return small geometries buffered in their UTM zones; None where that cannot be done."""
    longitudes = to_lonlat.unchecked(shapely.bounds(geometries)[:, :2])[:, 0]
    zones = np.nan_to_num((antimeridian.nearest(longitudes, 0) + 180) // 6 + 1).astype(int)
    tolerance_m = max(_LEAST_TOLERANCE_M, abs(metres) * _TOLERANCE)
    result: Geometries = np.full(len(geometries), None, object)
    for zone in np.unique(zones[zones > 0]).tolist():
        utm, rows = f"EPSG:{32600 + zone}", np.flatnonzero(zones == zone)
        to_utm, from_utm = projection.conversion(crs, utm), projection.conversion(utm, crs)
        if to_utm and from_utm:
            buffered = shapely.buffer(to_utm.reproject(geometries[rows], tolerance_m), metres)
            moved = from_utm.reproject(buffered, tolerance_m / to_lonlat.source.unit_m)
            result[rows] = np.where(shapely.is_empty(buffered), buffered, moved)
    return result


def _without_border(
    polygon: shapely.Geometry, crs: str, to_lonlat: Conversion, metres: float
) -> shapely.Geometry | None:
    """Return a polygon of any size less all that lies within `metres` of its outline, or None."""
    parts = shapes.simple_parts(polygon)
    area = shapely.union_all(parts[shapely.get_dimensions(parts) == 2])
    piece_length, turn = _PIECE_M / to_lonlat.source.unit_m, to_lonlat.source.turn
    if area.length > piece_length * _MAX_PIECES:
        return None
    pieces = _pieces(_outline(area, turn), piece_length)
    strips = _buffer_in_utm(pieces, crs, to_lonlat, metres)
    if shapely.is_missing(strips).any():
        return None
    border = shapely.union_all(shapely.make_valid(strips))
    if turn is not None and not border.is_empty:
        border = antimeridian.repeated(border, area.bounds[0], area.bounds[2], turn)
    return shapely.difference(area, border)


def _outline(area: shapely.Geometry, turn: float | None) -> shapely.Geometry:
    """Return the outline, without the artificial edges along a pole or the antimeridian."""
    if turn is None:
        return area.boundary
    west, _, east, _ = area.bounds
    joined = antimeridian.repeated(area, west - 1, east + 1, turn)
    # A tiny margin leaves out the poles, and keeps the westernmost and easternmost edges.
    margin, pole = turn * 1e-12, turn / 4
    window = shapely.box(west - margin, margin - pole, east + margin, pole - margin)
    return shapely.intersection(joined.boundary, window)


def _pieces(outline: shapely.Geometry, length: float) -> Geometries:
    """Return an outline as lines that are each at most about `length` long."""
    edges = shapes.edges(shapely.segmentize(shapes.simple_parts(outline), length / 2))
    if not len(edges):
        return np.empty(0, object)
    stretch = np.cumsum(shapes.lengths(edges[:, 1] - edges[:, 0])) // (length / 2)
    line = np.cumsum(np.append(False, (edges[1:, 0] != edges[:-1, 1]).any(axis=1)))
    pieces = np.split(edges, group_starts(line, stretch)[1:])
    return np.array([shapely.LineString([*each[:, 0], each[-1, 1]]) for each in pieces], object)
