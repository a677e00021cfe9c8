"""Wrapping longitudes, which repeat after every full turn around the Earth."""

import math

import numpy as np
import shapely
from numpy.typing import NDArray

from rasterbatch_workers.geometry.shapes import Flags, Floats, Geometries, simple_parts

LONLAT = "EPSG:4326"
TURN_DEGREES = 360.0
# A part this small is meant the short way round, since the alternative is a thin band that
# stops just short of circling the Earth.
_SMALL_DEGREES = 10
# An edge longer than this is too coarse to be one step of an outline that crosses the antimeridian.
_REGION_DEGREES = 30


def nearest(longitudes: Floats, reference: Floats | float, turn: float = TURN_DEGREES) -> Floats:
    """Return the longitudes moved by whole turns to within half a turn of `reference`."""
    return np.asarray(longitudes - turn * np.floor((longitudes - reference) / turn + 0.5))


def shifts(given: tuple[float, float], wanted: tuple[float, float], turn: float) -> list[float]:
    """Return the multiples of `turn` that make one range of longitudes meet another."""
    first, last = (wanted[0] - given[1]) / turn, (wanted[1] - given[0]) / turn
    return [count * turn for count in range(math.ceil(first), math.floor(last) + 1)]


def shifted(geometries: Geometries, shift: float) -> Geometries:
    """Return the geometries moved east by `shift`."""
    move = np.array([shift, 0])
    return np.asarray(shapely.transform(geometries, lambda points: points + move))


def repeated(
    geometry: shapely.Geometry, west: float, east: float, turn: float = TURN_DEGREES
) -> shapely.Geometry:
    """Return all that lies between two longitudes of a geometry that repeats after every turn."""
    parts = simple_parts(shapely.make_valid(geometry))
    window = shapely.box(west, -turn, east, turn)
    pieces: list[shapely.Geometry] = []
    for shift in shifts(geometry.bounds[::2], (west, east), turn):
        clipped = shapely.intersection(shifted(parts, shift), window)
        # A polygon that only borders on the window leaves a line, which is no part of the field.
        pieces += list(clipped[shapely.get_dimensions(clipped) == shapely.get_dimensions(parts)])
    return shapely.union_all(pieces)


def cut(geometries: Geometries) -> Geometries:
    """Return geometries in degrees with every part between -180 and 180."""
    west, _, east, _ = shapely.bounds(geometries).T
    result = geometries.copy()
    for row in np.flatnonzero((west < -180) | (east > 180)):
        result[row] = repeated(geometries[row], -180, 180)
    return result


def unwrap(geometries: Geometries) -> tuple[Geometries, Flags]:
    """Return geometries in degrees in which a part from 179.9 to -179.9 runs on to 180.1.

    The flags mark the geometries that could be meant either way round the Earth. Those are
    returned as they were written.
    """
    west, _, east, _ = shapely.bounds(geometries).T
    result, ambiguous = geometries.copy(), np.zeros(len(geometries), bool)
    for row in np.flatnonzero(east - west > 180):
        parts = simple_parts(geometries[row])
        readings = [_intended(part) for part in parts]
        if any(reading is None for reading in readings):
            ambiguous[row] = True
        elif any(reading is not part for reading, part in zip(readings, parts, strict=True)):
            result[row] = shapely.set_coordinates(result[row], shapely.get_coordinates(readings))
    return result, ambiguous


def crossing_lengths(part: shapely.Geometry) -> Floats:
    """Return the degrees of longitude, the short way round, of the edges that span over 180.

    An edge from -180 to 180 is left out, since the short way round would give it no length.
    """
    lines = shapely.get_rings(part) if isinstance(part, shapely.Polygon) else part
    points, line = shapely.get_coordinates(lines, return_index=True)
    spans: NDArray[np.float64] = np.abs(np.diff(points[:, 0]))[np.diff(line) == 0]
    return TURN_DEGREES - spans[(spans > 180) & (spans < TURN_DEGREES - 1e-6)]


def _intended(part: shapely.Geometry) -> shapely.Geometry | None:
    """Return a point, line or polygon as its author meant it, or None where that is unknown."""
    west, _, east, _ = part.bounds
    if east - west <= 180:
        return part
    points = shapely.get_coordinates(part)
    points[points[:, 0] < east - 180, 0] += TURN_DEGREES
    short_way = shapely.transform(part, lambda _: points)
    width, height = np.ptp(points, axis=0)
    # A box from -180 to 180 is left with no width, give or take rounding.
    size = max(width, height) if width > 1e-6 else math.inf
    lengths = crossing_lengths(part)
    longest = lengths.max(initial=0)
    if size <= _SMALL_DEGREES:
        return short_way
    if isinstance(part, shapely.Polygon) and part.is_valid and part.equals(part.envelope):
        # A box that is written from west to east runs counterclockwise. A clockwise box has
        # either its sides swapped in order to cross the antimeridian, or comes from a shapefile.
        return part if part.exterior.is_ccw or not len(lengths) else None
    if size <= _REGION_DEGREES and longest <= _SMALL_DEGREES:
        return short_way
    if longest > _REGION_DEGREES:
        return part
    # Edges that are taken the wrong way round usually cross the rest of the outline.
    if not part.is_valid and short_way.is_valid and _is_continuous(short_way):
        return short_way
    return None if len(lengths) else part


def _is_continuous(part: shapely.Geometry) -> bool:
    """Return whether every edge is short, which is not so for a ring around a pole."""
    longitudes = shapely.get_coordinates(shapely.get_exterior_ring(part))[:, 0]
    return bool((np.abs(np.diff(longitudes)) <= 3 * _REGION_DEGREES).all())
