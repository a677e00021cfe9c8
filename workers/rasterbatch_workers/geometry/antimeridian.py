"""Wrapping longitudes, which repeat after every full turn around the Earth.

A turn is one full circle of longitude in the units of the CRS, usually 360 degrees. An edge from
179 to -179 can be read the short way round (2 degrees) or the long way round (358 degrees).
"""

import math

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import Flags, Floats
from rasterbatch_workers.geometry.shapes import Geometries, edges, simple_parts

LONLAT = "EPSG:4326"
TURN_DEGREES = 360.0
# A part this small is meant the short way round, since the alternative is a thin band that
# stops just short of circling the Earth.
_SMALL_DEGREES = 5
# For a box written from west to east: if it is at most the first size when read the short way
# round, it is read that way. Above the second size it is read as written. Between, it is ambiguous.
_PLAIN_BOX_DEGREES = (1, 10)
# An edge longer than this is too coarse to be one step of an outline that crosses the antimeridian.
_STEP_DEGREES = 30


def nearest(longitudes: Floats, reference: Floats | float, turn: float = TURN_DEGREES) -> Floats:
    """Return the longitudes moved by whole turns to within half a turn of `reference`."""
    return np.asarray(longitudes - turn * np.floor((longitudes - reference) / turn + 0.5))


def shifts(given: tuple[float, float], wanted: tuple[float, float], turn: float) -> list[float]:
    """Return the multiples of `turn` that shift the range `given` to overlap `wanted`."""
    first, last = (wanted[0] - given[1]) / turn, (wanted[1] - given[0]) / turn
    return [count * turn for count in range(math.ceil(first), math.floor(last) + 1)]


def shifted(geometries: Geometries, shift: float) -> Geometries:
    """Return the geometries moved east by `shift`."""
    move = np.array([shift, 0])
    return np.asarray(shapely.transform(geometries, lambda points: points + move))


def repeated(
    geometry: shapely.Geometry, west: float, east: float, turn: float = TURN_DEGREES
) -> shapely.Geometry:
    """Repeat a geometry at every turn, and return the part between `west` and `east`."""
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
    """Return geometries in degrees in which a part from 179.9 to -179.9 continues to 180.1.

    The flags mark the geometries that could be meant either way round the Earth. Those are returned
    as they were written.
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
    spans = _spans(part)
    return TURN_DEGREES - spans[(spans > 180) & (spans < TURN_DEGREES - 1e-6)]


def _spans(part: shapely.Geometry) -> Floats:
    """Return the degrees of longitude that each edge spans as it is written."""
    ends = edges(shapely.get_rings(part) if isinstance(part, shapely.Polygon) else part)
    return np.asarray(np.abs(ends[:, 1, 0] - ends[:, 0, 0]))


def _intended(part: shapely.Geometry) -> shapely.Geometry | None:
    """Return a point, line or polygon as its author meant it, or None where that is unknown."""
    west, _, east, _ = part.bounds
    if east - west <= 180:
        return part
    points = shapely.get_coordinates(part)
    points[points[:, 0] < east - 180, 0] += TURN_DEGREES
    width, height = np.ptp(points, axis=0)
    if width < 1e-6:  # A box from -180 to 180 has no width the short way round.
        return part
    short_way, size = shapely.transform(part, lambda _: points), max(width, height)
    crossings, spans = crossing_lengths(part), _spans(part)
    is_box = isinstance(part, shapely.Polygon) and part.is_valid and part.equals(part.envelope)
    if is_box and len(crossings):
        # A box that is written from west to east runs counterclockwise. A clockwise box either has
        # its sides swapped in order to cross the antimeridian, or comes from a shapefile.
        short, long = _PLAIN_BOX_DEGREES if part.exterior.is_ccw else (_SMALL_DEGREES, math.inf)
        return short_way if size <= short else part if size > long else None
    if size <= _STEP_DEGREES and crossings.max(initial=0) <= _SMALL_DEGREES:
        return short_way
    if ((spans > 3 * _STEP_DEGREES) & (spans < TURN_DEGREES - _STEP_DEGREES)).any():
        return part  # An author who draws one very long edge on purpose means the others too.
    # Edges that are taken the wrong way round usually cross the rest of the outline, or leave its
    # holes outside. A ring around a pole keeps one long edge whichever way it is read.
    if _spans(short_way).max() <= 180 and part.is_valid != short_way.is_valid:
        return part if part.is_valid else short_way
    return None if len(crossings) else part
