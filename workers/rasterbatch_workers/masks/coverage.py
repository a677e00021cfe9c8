"""The exact share of each pixel that polygons cover, found from their outlines alone.

An outline is cut into segments that each lie in one pixel. A segment adds its signed height to
every pixel on its right, and the matching share to its own. The work therefore grows with the
length of the outlines, where exactextract's list of cells grows with their area.
"""

import numpy as np
import shapely
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Floats, Ints, ragged_range
from rasterbatch_workers.geometry.shapes import Geometries

# Heights that are multiples of this add up without rounding on a canvas of up to 8,192 rows, so a
# pixel that no outline crosses gets exactly 0 or 1.
_HEIGHT_STEP = 2.0**-40
# A smaller share is only rounding, as where an edge passes through the corner of a pixel.
_LEAST_SHARE = 1e-15


def coverage(polygons: Geometries, size: tuple[int, int]) -> NDArray[np.float32]:
    """Return the covered share of each pixel, for valid polygons in pixels that do not overlap."""
    height, width = size
    tops, bottoms, signs = _edges(polygons)
    edge, x, y = _cuts(tops, bottoms, width, height)
    starts = np.flatnonzero((edge[1:] == edge[:-1]) & (y[1:] > y[:-1]))
    rises = (y[starts + 1] - y[starts]) * signs[edge[starts]]
    columns, offsets = np.divmod((x[starts] + x[starts + 1]) / 2, 1)
    # A spare column takes the segments beyond the right side, which bring each row back to 0.
    cells, cell_of = np.unique(
        y[starts].astype(np.int64) * (width + 1) + columns.astype(np.int64), return_inverse=True
    )
    to_the_right = np.cumsum(np.bincount(cell_of, rises, len(cells)))
    own = to_the_right - np.bincount(cell_of, rises * offsets, len(cells))
    shares = np.append(0, np.column_stack([own, to_the_right]))
    shares = np.where(shares < _LEAST_SHARE, 0, np.minimum(shares, 1)).astype(np.float32)
    borders = np.column_stack([cells, cells + 1]).ravel()
    lengths = np.diff(borders, prepend=0, append=height * (width + 1))
    return np.repeat(shares, lengths).reshape(height, width + 1)[:, :width]


def _edges(polygons: Geometries) -> tuple[Floats, Floats, Floats]:
    """Return each sloping edge's upper and lower end, and +1 if the inside is on its right."""
    rings, owners = shapely.get_rings(polygons, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points[:, 1] = _stepped(points[:, 1])
    at = np.flatnonzero((ring[1:] == ring[:-1]) & (points[1:, 1] != points[:-1, 1]))
    first, second, ring = points[at], points[at + 1], ring[at]
    rises = second[:, 1] - first[:, 1]
    areas = np.bincount(ring, rises * (first[:, 0] + second[:, 0]), len(rings))
    is_hole = np.diff(owners, prepend=-1) == 0
    signs = np.sign(rises) * np.sign(np.where(is_hole, areas, -areas))[ring]
    down = rises[:, None] > 0
    return np.where(down, first, second), np.where(down, second, first), signs


def _cuts(tops: Floats, bottoms: Floats, width: int, height: int) -> tuple[Ints, Floats, Floats]:
    """Return the edges' ends and their crossings of pixel borders, each edge from the top down."""
    (x0, y0), (x1, y1) = tops.T, bottoms.T
    by_row, rows = _whole_numbers(y0, y1, height)
    by_column, columns = _whole_numbers(np.minimum(x0, x1), np.maximum(x0, x1), width)
    slopes, every = (x1 - x0) / (y1 - y0), np.arange(len(tops))
    at_rows = x0[by_row] + (rows - y0[by_row]) * slopes[by_row]
    at_columns = _stepped(y0[by_column] + (columns - x0[by_column]) / slopes[by_column])
    edge = np.concatenate([every, every, by_row, by_column])
    x = np.concatenate([x0, x1, at_rows, columns]).clip(0, width)
    y = np.concatenate([y0, y1, rows, at_columns]).clip(y0[edge], y1[edge]).clip(0, height)
    order = np.lexsort((x * np.sign(slopes)[edge], y, edge))
    return edge[order], x[order], y[order]


def _whole_numbers(low: Floats, high: Floats, most: int) -> tuple[Ints, Ints]:
    """Return the position and value of each number from 0 to `most` that is inside a range."""
    firsts = (np.floor(low) + 1).clip(0, most + 1).astype(np.int64)
    counts = np.maximum(np.ceil(high).clip(0, most + 1).astype(np.int64) - firsts, 0)
    return np.repeat(np.arange(len(low)), counts), ragged_range(firsts, counts)


def _stepped(heights: Floats) -> Floats:
    return np.asarray(np.round(heights / _HEIGHT_STEP) * _HEIGHT_STEP)
