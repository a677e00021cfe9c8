"""Cutting a shape into stripes of rows, each with only the vertices that decide its pixels.

GDAL visits every edge of a polygon for every row. The rows are halved again and again, and each
half drops what lies beyond it, so a vertex is handled once for each halving and not for each row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import Flags, Floats, Ints, group_starts
from rasterbatch_workers.geometry.shapes import Geometries, simple_parts

MANY_VERTICES = 2**15
# On fewer rows than this, handing the vertices to GDAL takes longer than visiting them.
_FEWEST_ROWS = 32
# No rule marks a pixel this far from an edge. The fraction keeps cuts away from round coordinates.
_MARGIN_PIXELS = 2.3183


def stripes(
    shapes: Geometries, rows: range, most_rows: int, *, by_area: bool
) -> Iterator[tuple[range, Geometries]]:
    """Yield stripes of `rows` in order, with shapes that have the same pixels there as `shapes`.

    `by_area` says that the covered area of each pixel matters, and not which pixels GDAL marks.
    The polygons must then be valid, since GEOS cannot clip others.
    """
    clipped = (shapely.get_dimensions(shapes) == 2) & by_area
    areas, others = shapes[clipped], shapes[~clipped]
    paths = _Paths.of(simple_parts(shapely.geometrycollections(others)) if len(others) else others)

    def halves(rows: range, areas: Geometries, paths: _Paths) -> Iterator[tuple[range, Geometries]]:
        top, bottom = rows.start - _MARGIN_PIXELS, rows.stop + _MARGIN_PIXELS
        areas, paths = _clipped(areas, top, bottom), paths.between(top, bottom)
        vertices = len(paths.points) + shapely.get_num_coordinates(areas).sum()
        if len(rows) > (min(most_rows, _FEWEST_ROWS) if vertices > MANY_VERTICES else most_rows):
            yield from halves(rows[: len(rows) // 2], areas, paths)
            yield from halves(rows[len(rows) // 2 :], areas, paths)
        elif len(found := np.concatenate([areas[~shapely.is_empty(areas)], paths.shapes()])):
            yield rows, found

    return halves(rows, areas, paths)


def _clipped(areas: Geometries, top: float, bottom: float) -> Geometries:
    """Return the areas between two heights."""
    areas = areas.copy()
    for index in np.flatnonzero(~shapely.is_empty(areas)):
        left, _, right, _ = areas[index].bounds
        areas[index] = shapely.clip_by_rect(areas[index], left - 1, top, right + 1, bottom)
    return areas


@dataclass(frozen=True, slots=True)
class _Paths:
    """Points, lines and rings as one array of vertices.

    Clipping would move the ends of edges, and so the pixels of lines and the outcome of ties.
    Edges are therefore kept whole or left out.
    """

    points: Floats
    path: Ints
    """The path of each vertex, in rising order."""
    pinned: Flags
    """The vertices that stay as long as their path does."""
    part: Ints
    """For each path, the point, line or polygon that it belongs to."""
    dimension: Ints
    """For each path, the dimension of that part."""

    @classmethod
    def of(cls, parts: Geometries) -> Self:
        dimension = shapely.get_dimensions(parts)
        rings, polygon = shapely.get_rings(parts, return_index=True)
        others = np.flatnonzero(dimension < 2)
        part = np.concatenate([polygon, others])
        points, path = shapely.get_coordinates([*rings, *parts[others]], return_index=True)
        return cls(points, path, _pinned(points, path), part, dimension[part])

    def between(self, top: float, bottom: float) -> Self:
        """Return the paths with one edge in place of each stretch above `top` or below `bottom`."""
        if not len(self.points):
            return self
        y = self.points[:, 1]
        side = (y > bottom).astype(np.int8) - (y < top)
        starts = group_starts(self.path)
        reaches = np.minimum.reduceat(side, starts) * np.maximum.reduceat(side, starts) <= 0
        sizes = np.diff(starts, append=len(y))
        kept = (self.pinned | (side == 0)) & np.repeat(reaches, sizes)
        crosses = (side[1:] != side[:-1]) & (self.path[1:] == self.path[:-1])
        kept[1:] |= crosses
        kept[:-1] |= crosses
        # A ring's direction decides whether GDAL marks the pixel centres on a level edge. Where the
        # ring's extreme corner does not show that direction, GDAL goes by the sign of the area.
        ties = (side[1:] == 0) & (y[1:] == y[:-1]) & (y[1:] % 1 == 0.5)
        if ties.any():
            flipped = self._area_signs(kept) != self._area_signs(slice(None))
            tied = self.path[1:][ties]
            kept |= np.isin(self.path, tied[flipped[tied] & (self.dimension[tied] == 2)])
        return replace(
            self, points=self.points[kept], path=self.path[kept], pinned=self.pinned[kept]
        )

    def _area_signs(self, chosen: Flags | slice) -> Floats:
        (x, y), path = self.points[chosen].T, self.path[chosen]
        areas = (x[1:] + x[:-1]) * np.diff(y) * (path[1:] == path[:-1])
        return np.asarray(np.sign(np.bincount(path[1:], areas, len(self.part))))

    def shapes(self) -> Geometries:
        dimension = self.dimension[self.path]
        found = [shapely.points(self.points[dimension == 0])]
        if (chosen := dimension == 1).any():
            _, line = np.unique(self.path[chosen], return_inverse=True)
            found.append(shapely.linestrings(self.points[chosen], indices=line))
        if (chosen := dimension == 2).any():
            paths, ring = np.unique(self.path[chosen], return_inverse=True)
            _, polygon = np.unique(self.part[paths], return_inverse=True)
            rings = shapely.linearrings(self.points[chosen], indices=ring)
            found.append(shapely.polygons(rings, indices=polygon))
        return np.concatenate(found)


def _pinned(points: Floats, path: Ints) -> Flags:
    """Return the ends of each path, and the corners from which GDAL tells a ring's direction.

    That corner is the rightmost of the lowest vertices. The grid decides which way is down.
    """
    pinned = np.zeros(len(points), bool)
    if not len(points):
        return pinned
    starts = group_starts(path)
    sizes = np.diff(starts, append=len(path))
    pinned[starts] = pinned[starts + sizes - 1] = True
    x, y = points.T
    for extreme in (np.minimum, np.maximum):
        level_x = np.where(y == np.repeat(extreme.reduceat(y, starts), sizes), x, -np.inf)
        corner = level_x == np.repeat(np.maximum.reduceat(level_x, starts), sizes)
        pinned |= corner | np.roll(corner, 1) | np.roll(corner, -1)
    return pinned
