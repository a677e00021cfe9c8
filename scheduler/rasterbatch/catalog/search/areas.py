"""The areas to search: small boxes around the fields, a limited number for each request."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.geometry import antimeridian, projection

Boxes = NDArray[np.float64]
"""Rows of west, south, east, north, in degrees, none of which crosses the antimeridian."""

# About half the side of a Sentinel-2 tile, so that a box reaches few tiles that its fields do not.
_CELL_DEGREES = 0.5
_CELLS_PER_BLOCK = 8
_STEPS_PER_DEGREE = 1000


def boxes_around(fields: Windows) -> Boxes:
    """Return boxes that hold all the fields: one per cell of a grid, with neighbours together."""
    shapes = shapely.from_wkb(fields.wkb) if fields.geometries is None else fields.geometries
    bounds = shapely.bounds(shapely.get_parts(shapes))
    bounds = bounds[np.isfinite(bounds).all(axis=1)]
    moved = projection.lonlat_bounds(bounds, fields.crs) if fields.crs else None
    if moved is None:
        raise InputError(
            "a search needs to know where on Earth the fields are; name their CRS with --fields-crs"
        )
    # The margin also gives an area to a point.
    boxes = _split(moved[~np.isnan(moved).any(axis=1)] + projection.DATUM_MARGINS)
    if not len(boxes):
        raise InputError("no field has a usable outline, so there is no area to search")
    cells = ((boxes[:, :2] + boxes[:, 2:]) / 2 // _CELL_DEGREES).astype(np.int64)
    keys = np.hstack([cells // _CELLS_PER_BLOCK, cells])
    order = np.lexsort(keys.T[::-1])
    firsts = np.flatnonzero(np.append(True, np.diff(keys[order], axis=0).any(axis=1)))
    steps = boxes[order] * _STEPS_PER_DEGREE
    lower = np.floor(np.minimum.reduceat(steps[:, :2], firsts))
    upper = np.ceil(np.maximum.reduceat(steps[:, 2:], firsts))
    return np.asarray(np.hstack([lower, upper]) / _STEPS_PER_DEGREE)


def _split(boxes: Boxes) -> Boxes:
    """Return the boxes cut at the antimeridian, since servers differ on boxes that cross it."""
    turn = antimeridian.TURN_DEGREES
    limits = np.array([180, 90, 180, 90])
    turned = [boxes + np.array([shift, 0, shift, 0]) for shift in (-turn, 0, turn)]
    parts: Boxes = np.vstack(turned).clip(-limits, limits)
    return parts[(parts[:, :2] < parts[:, 2:]).all(axis=1)]


def areas(boxes: Boxes | None, boxes_per_area: int) -> Iterator[dict[str, Any]]:
    """Yield the spatial parameter of each request: `bbox` or `intersects`, and never both."""
    if boxes is None:
        yield {}
        return
    for start in range(0, len(boxes), boxes_per_area):
        some = boxes[start : start + boxes_per_area]
        if len(some) == 1:
            yield {"bbox": some[0].tolist()}
        else:
            # The parts of a valid MultiPolygon do not overlap, and GeoJSON fixes their direction.
            union = shapely.orient_polygons(shapely.union_all(shapely.box(*some.T)))
            yield {"intersects": shapely.geometry.mapping(union)}
