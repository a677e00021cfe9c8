"""Arrays of geometries, points and boxes.

A point is x and y along the last axis of an array. A box is west, south, east and north.
"""

import numpy as np
import shapely
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Flags, Floats

Geometries = NDArray[np.object_]
Extent = tuple[float, float, float, float]


def is_multipart(geometries: Geometries) -> Flags:
    return np.asarray(shapely.get_type_id(geometries) >= shapely.GeometryType.MULTIPOINT)


def simple_parts(geometry: shapely.Geometry) -> Geometries:
    """Return the points, lines and polygons of a geometry in order, without the empty ones."""
    parts = shapely.get_parts(geometry)
    while is_multipart(parts).any():
        parts = shapely.get_parts(parts)
    return np.asarray(parts[~shapely.is_empty(parts)])


def edges(lines: Geometries) -> Floats:
    """Return the two ends of every edge of some lines or rings, as edges x 2 x 2."""
    points, line = shapely.get_coordinates(lines, return_index=True)
    return np.asarray(np.stack([points[:-1], points[1:]], axis=1)[np.diff(line) == 0])


def lengths(vectors: Floats) -> Floats:
    return np.asarray(np.hypot(vectors[..., 0], vectors[..., 1]))


def diagonals(boxes: Floats) -> Floats:
    return lengths(boxes[:, 2:] - boxes[:, :2])


def lattice(boxes: Floats, side: int) -> Floats:
    """Return evenly spaced points from corner to corner of each box, as boxes x side x side x 2."""
    along = np.linspace(boxes[:, :2], boxes[:, 2:], side, axis=1)
    return np.stack(np.broadcast_arrays(along[:, None, :, 0], along[:, :, None, 1]), axis=-1)


def differences(lattices: Floats, order: int) -> Floats:
    """Return each lattice's largest finite difference of the given order, for x and for y.

    The result is NaN for a lattice that holds a NaN.
    """
    along = [np.abs(np.diff(lattices, order, axis)).max(axis=(1, 2)) for axis in (1, 2)]
    return np.asarray(np.maximum(*along))


def boxes_around(lattices: Floats, margin: float) -> Floats:
    """Return the box of each lattice's points, with margins that are a share of its size."""
    low, high = np.fmin.reduce(lattices, axis=(1, 2)), np.fmax.reduce(lattices, axis=(1, 2))
    return np.hstack([low - (high - low) * margin, high + (high - low) * margin])


def batches(count: int, size: int) -> list[slice]:
    """Return slices that cover `count` items, so that work on them can stay within memory."""
    return [slice(start, start + size) for start in range(0, count, size)]
