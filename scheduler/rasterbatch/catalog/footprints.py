"""Converting a manifest's footprints to the catalog's `geometry` column."""

from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from rasterbatch.inputs import geometry
from rasterbatch_workers.geometry import antimeridian
from rasterbatch_workers.geometry.shapes import Geometries, simple_parts


def footprints(shapes: Geometries, crs: Any = antimeridian.LONLAT) -> pa.Array:
    """Return WKB in longitude and latitude, split at the antimeridian.

    An object is skipped unopened if its footprint misses every field, so an unreliable footprint is
    replaced by null.
    """
    shapes = geometry.without_non_finite(shapes)
    shapes[shapely.get_dimensions(shapes) < 2] = None
    if crs == antimeridian.LONLAT:
        shapes, _ = geometry.repaired(_unwrapped(shapes))
    else:
        shapes = _in_degrees(shapes, crs)
    return pa.array(shapely.to_wkb(antimeridian.cut(shapes)), pa.binary())


def _in_degrees(shapes: Geometries, crs: Any) -> Geometries:
    # Importing pyproj takes a while, and most manifests are in degrees already.
    from rasterbatch_workers.geometry import projection

    stated = geometry.parse_crs(crs, "correct the geometry column, or remove it")
    shapes, _ = geometry.repaired(_unwrapped(shapes) if stated.is_geographic else shapes)
    moved = projection.lonlat_footprints(shapes, stated.to_wkt())
    return np.full(len(shapes), None, object) if moved is None else moved


def _unwrapped(shapes: Geometries) -> Geometries:
    """Return the geometries unwrapped across the antimeridian, with None for unreliable ones.

    A geometry is unreliable if its coordinates cannot be degrees, or if an edge could run either
    way round the Earth.
    """
    shapes, doubtful = antimeridian.unwrap(shapes)
    west, south, east, north = shapely.bounds(shapes).T
    doubtful |= (south < -91) | (north > 91) | (west < -720) | (east > 720)
    for row in np.flatnonzero(east - west > 180):
        parts = simple_parts(shapes[row])
        doubtful[row] |= any(len(antimeridian.crossing_lengths(part)) for part in parts)
    shapes[doubtful] = None
    return shapes
