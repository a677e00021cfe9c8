"""Converting lines to pixel coordinates, across cuts and up to the limits of a projection."""

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import Flags, Floats
from rasterbatch_workers.geometry import shapes
from rasterbatch_workers.geometry.shapes import Geometries
from rasterbatch_workers.masks.mesh import Mesh

# How far a reprojected edge may stray from its true course.
TOLERANCE_PIXELS = 0.004
# Edges are first cut to this length, so that testing the ends and the midpoint is enough.
_FIRST_EDGE_M = 50_000
_MAX_FIRST_EDGES = 2**16
# This many halvings take an edge from 50 km to less than a millimetre.
_MAX_HALVINGS = 28
# An edge that runs along a cut jumps wherever rounding moves it to the other side. After this many
# jumps, its broken pieces are dropped.
_MAX_BREAKS = 8
# Outside the grid only a line's length matters, so an edge may deviate by this share of its length.
_OFF_GRID_TOLERANCE = 0.05


def trace(lines: Geometries, mesh: Mesh) -> Geometries:
    """Return lines or rings of the fields' CRS as lines in columns and rows.

    A line is broken where it crosses a cut or leaves the domain of either CRS. Edges get more
    vertices only where they come near the grid.
    """
    if not len(lines):
        return lines
    first_length = max(
        _FIRST_EDGE_M / mesh.conversion.source.unit_m,
        shapely.length(lines).sum() / _MAX_FIRST_EDGES,
    )
    edges = shapes.edges(shapely.segmentize(lines, first_length))
    found, origin = [], np.arange(len(edges))
    for _ in range(_MAX_HALVINGS):
        points = np.stack([edges[:, 0], edges.mean(axis=1), edges[:, 1]], axis=1)
        pixels = mesh.to_pixels(points)
        straight, broken = _examine(pixels, mesh)
        found.append(pixels[straight, ::2])
        dropped = broken & (np.bincount(origin, broken)[origin] > _MAX_BREAKS)
        halved = ~straight & ~dropped & np.isfinite(pixels).any(axis=(1, 2))
        edges = np.concatenate([points[halved, :2], points[halved, 1:]])
        origin = np.tile(origin[halved], 2)
        if not len(edges):
            break
    pieces = shapely.multilinestrings(shapely.linestrings(np.concatenate(found)))
    merged = shapely.line_merge(pieces, directed=True)
    # GDAL draws a line from vertex to vertex, so needless vertices would change its pixels.
    return shapes.simple_parts(shapely.simplify(merged, TOLERANCE_PIXELS / 4))


def _examine(pixels: Floats, mesh: Mesh) -> tuple[Flags, Flags]:
    """Return which edges are straight and which are broken, from their start, middle and end.

    An edge is broken if it jumps, which puts its midpoint beside one end, or if one of its points
    could not be converted.
    """
    start, middle, end = pixels.transpose(1, 0, 2)
    errors, lengths = shapes.lengths((start + end) / 2 - middle), shapes.lengths(end - start)
    reach = lengths[:, None] + 1
    off_grid = ((middle < -reach) | (middle > reach + mesh.grid[:2])).any(axis=1)
    allowed = np.maximum(off_grid * lengths * _OFF_GRID_TOLERANCE, TOLERANCE_PIXELS)
    return errors <= allowed, ~(errors <= np.maximum(lengths / 4, allowed))
