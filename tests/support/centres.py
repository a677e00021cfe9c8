"""The oracle for reprojection: points of the grid are moved into the field's CRS."""

import functools

import numpy as np
import pyproj
import shapely


@functools.cache
def transformer(source, target):
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@functools.cache
def turn_of(crs):
    """The units in a full turn of longitude, or None for a projected CRS."""
    system = pyproj.CRS(crs)
    if not system.is_geographic:
        return None
    return round(2 * np.pi / system.axis_info[0].unit_conversion_factor)


def period_of(crs):
    """The distance in x after which a grid shows the same places again, or None."""
    repeating_maps = dict.fromkeys(["EPSG:3857", "EPSG:3832", "EPSG:4087"], 2 * np.pi * 6_378_137)
    return repeating_maps.get(crs) or turn_of(crs)


def ground(grid, crs, col, row):
    """Columns and rows in `crs`. A point that does not find its way back is off the Earth: NaN."""
    a, b, c, d, e, f = grid.transform
    x, y = a * col + b * row + c, d * col + e * row + f
    way = transformer(grid.crs, crs)
    moved = way.transform(x, y)
    back_x, back_y = way.transform(*moved, direction="INVERSE")
    with np.errstate(invalid="ignore"):
        dx = back_x - x
        if turn := period_of(grid.crs):
            dx = (dx + turn / 2) % turn - turn / 2
        return np.where(np.hypot(dx, back_y - y) < np.hypot(a, d) / 2, moved, np.nan)


def holds(field, crs, x, y):
    """Which points of `crs` lie in the field, at any turn of longitude."""
    shapely.prepare(field)
    turn = turn_of(crs)
    known, held = np.isfinite(x), np.zeros(x.shape, bool)
    for shift in (-turn, 0, turn) if turn else (0,):
        held[known] |= shapely.intersects_xy(field, x[known] + shift, y[known])
    return held
