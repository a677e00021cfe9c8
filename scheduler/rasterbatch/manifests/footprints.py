"""The footprints that a manifest gives, in the catalog's form."""

from typing import Any

import numpy as np
import pyarrow as pa
import shapely
import shapely.affinity

from rasterbatch.inputs import geometry
from rasterbatch.inputs.geometry import Geometries

# A straight edge in a projection is a curve in degrees.
_SEGMENTS_PER_OUTLINE = 32


def footprints(shapes: Geometries, crs: Any = geometry.LON_LAT) -> pa.Array:
    """Return WKB in longitude and latitude, split at the antimeridian.

    A footprint decides that an object is never opened, so one that is in doubt becomes null.
    """
    shapes = _in_degrees(geometry.without_non_finite(shapes), crs)
    shapes = geometry.unwrapped(geometry.without_non_finite(shapes))
    shapes[_doubtful(shapes)] = None
    shapes, _ = geometry.repaired(shapes)
    west, _, east, _ = shapely.bounds(shapes).T
    for row in np.flatnonzero((west < -180) | (east > 180)):
        shapes[row] = _split(shapes[row])
    return pa.array(shapely.to_wkb(shapes), pa.binary())


def _in_degrees(shapes: Geometries, crs: Any) -> Geometries:
    if crs == geometry.LON_LAT:
        return shapes
    import pyproj

    stated = geometry.parse_crs(crs, "correct the geometry column, or remove it")
    if stated.is_projected:
        lengths = np.nan_to_num(shapely.length(shapes)) / _SEGMENTS_PER_OUTLINE
        shapes = shapely.segmentize(shapes, np.where(lengths > 0, lengths, np.inf))
    try:
        transformer = pyproj.Transformer.from_crs(stated, geometry.LON_LAT, always_xy=True)
    except pyproj.exceptions.ProjError:
        return np.full(len(shapes), None, object)  # Not on Earth.
    moved: Geometries = shapely.transform(shapes, transformer.transform, interleaved=False)
    return moved


def _doubtful(shapes: Geometries) -> list[int]:
    """Return the rows that are no area in degrees, or whose edge could run either way round."""
    west, south, east, north = shapely.bounds(shapes).T
    no_area = shapely.get_dimensions(shapes) < 2
    rows: list[int] = np.flatnonzero(no_area | (south < -91) | (north > 91)).tolist()
    for row in np.flatnonzero(east - west > 180):
        for part in shapely.get_parts(shapes[row]):
            steps = np.abs(np.diff(shapely.get_coordinates(part)[:, 0]))
            if ((steps > 180) & (steps < 360)).any():
                rows.append(int(row))
    return rows


def _split(shape: Any) -> Any:
    pieces = [
        shapely.affinity.translate(shape & shapely.box(turn - 180, -91, turn + 180, 91), -turn)
        for turn in (-360, 0, 360)
    ]
    return shapely.union_all(pieces)
