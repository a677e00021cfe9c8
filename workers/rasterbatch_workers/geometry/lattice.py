"""Places on a grid's lattice: its columns and rows, continued past its edges."""

import math
from typing import NamedTuple

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import Floats
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.geometry import antimeridian, projection, shapes
from rasterbatch_workers.geometry.shapes import Geometries

_EDGE_PIECES = 64
_SPARE_PIXELS = 2
_SPARE_SHARE = 0.01
# Towards a pole, some projections give coordinates without bound.
_FARTHEST_PIXELS = 2**24


class Extension(NamedTuple):
    """A grid that has been continued past its edges."""

    grid: GeoBox
    left: int
    top: int
    """How many columns and rows were added before the first."""


def near_grid(x: Floats, grid: GeoBox) -> Floats:
    """Return x in the grid's CRS, moved by whole turns of the Earth to lie nearest the grid."""
    turn = projection.repeat_width(grid.crs)
    if turn is None:
        return x
    west, _, east, _ = projection.native_extent(grid)
    # A grid may be labelled as geographic by mistake, and span thousands of turns.
    return x if east - west > 3 * turn else antimeridian.nearest(x, (west + east) / 2, turn)


def positions(points: Floats, crs: str | None, grid: GeoBox, *, checked: bool) -> Floats:
    """Return points as columns and rows, or NaN. Without `crs`, they are in the grid's CRS.

    Points that may lie outside the domain of the grid's CRS must be `checked`, which is slower.
    """
    if crs and not projection.same(crs, grid.crs):
        if (conversion := projection.conversion(crs, grid.crs)) is None:
            return np.full(points.shape, np.nan)
        points = conversion.forward(points) if checked else conversion.unchecked(points)
    moved = np.stack([near_grid(points[..., 0], grid), points[..., 1]], axis=-1)
    return projection.to_pixels(moved, grid)


def boxes_of_bounds(bounds: Floats, crs: str | None, grid: GeoBox) -> Floats:
    """Return left, top, right and bottom in pixels, around boxes too small to bend much."""
    corners = positions(shapes.lattice(bounds, 2), crs, grid, checked=True)
    return _with_spare(shapes.boxes_around(corners, _SPARE_SHARE))


def boxes_of_shapes(geometries: Geometries, crs: str | None, grid: GeoBox) -> Floats:
    """Return left, top, right and bottom in pixels, around shapes of any size."""
    boxes = np.empty((len(geometries), 4))
    for number, geometry in enumerate(geometries):
        step = math.hypot(*np.ptp(np.reshape(geometry.bounds, (2, 2)), axis=0)) / _EDGE_PIECES
        points = shapely.get_coordinates(shapely.segmentize(geometry, step or 1))
        found = positions(points, crs, grid, checked=True)
        boxes[number] = shapes.boxes_around(found[None, None], _SPARE_SHARE)
    return _with_spare(boxes)


def _with_spare(boxes: Floats) -> Floats:
    return boxes + _SPARE_PIXELS * np.array([-1, -1, 1, 1])


def columns_per_turn(grid: GeoBox) -> int | None:
    """Return after how many columns places repeat, or None if they do not."""
    turn = projection.repeat_width(grid.crs)
    if turn is None or grid.transform is None or not grid.transform[0]:
        return None
    return round(turn / abs(grid.transform[0]))


def extended(grid: GeoBox, boxes: Floats, block_shape: tuple[int, int]) -> Extension:
    """Return the grid with whole blocks added until it holds the boxes, but no place twice."""
    boxes = boxes[np.isfinite(boxes).all(axis=1)]
    before, after = -boxes[:, :2], boxes[:, 2:] - grid[:2]
    beyond = np.hstack([before, after]).max(axis=0, initial=0).clip(max=_FARTHEST_PIXELS)
    steps = np.tile(block_shape[::-1], 2)
    left, top, right, bottom = (np.ceil(beyond / steps) * steps).astype(np.int64).tolist()
    if turn := columns_per_turn(grid):
        spare = max(0, turn - grid.width)
        if left + right > spare:
            left = min(left, spare // 2)
            right = spare - left
    a, b, c, d, e, f = grid.transform or (1, 0, 0, 0, 1, 0)
    transform = a, b, c - a * left - b * top, d, e, f - d * left - e * top
    width, height = left + grid.width + right, top + grid.height + bottom
    return Extension(GeoBox(width, height, transform, grid.crs), left, top)
