"""Rasterising fields that cannot be reprojected as a whole.

Such a field contains a pole, crosses a cut (see `geometry.conversion`), reaches past the limit of a
projection, or is so large that its edges would need a great many vertices.
"""

from dataclasses import dataclass

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import group_starts
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.windows import Rule
from rasterbatch_workers.geometry import shapes
from rasterbatch_workers.geometry.shapes import Geometries
from rasterbatch_workers.masks import rasterize, sampling, tracing
from rasterbatch_workers.masks.mesh import Mesh
from rasterbatch_workers.masks.runs import Runs


@dataclass(frozen=True, slots=True, kw_only=True)
class Located:
    """Where the parts of a field lie on a grid, in columns and rows."""

    interior: Runs
    """The pixels of the polygons, as `sampling.polygon_runs` gives them."""
    rings: Geometries
    """The outlines of the polygons, as lines."""
    lines_and_points: Geometries
    pixels_off_grid: float
    """An estimate of how many pixels the polygons have outside the grid."""


@dataclass(frozen=True, slots=True, kw_only=True)
class FieldPixels:
    """The pixels of a field that touches a grid."""

    runs: Runs
    size: float
    """The pixels of the whole field, on the grid or off it."""
    parts: Geometries
    """In columns and rows: the outlines of the polygons' pixels, and the lines and points."""


def locate(geometry: shapely.Geometry, mesh: Mesh, rule: Rule) -> Located:
    """Return where a field lies on a grid. This is the half of the work that needs PROJ."""
    parts = shapes.simple_parts(geometry)
    points, lines, polygons = (parts[shapely.get_dimensions(parts) == each] for each in range(3))
    pixels = mesh.to_pixels(shapely.get_coordinates(points))
    points = shapely.points(pixels[np.isfinite(pixels[:, 0])])
    return Located(
        interior=sampling.polygon_runs(polygons, mesh, rule) if len(polygons) else Runs.join([]),
        rings=tracing.trace(shapely.get_rings(polygons), mesh),
        lines_and_points=np.concatenate([tracing.trace(lines, mesh), points]),
        pixels_off_grid=sampling.pixels_off_grid(polygons, mesh) if len(polygons) else 0,
    )


def rasterize_located(located: Located, grid: GeoBox, rule: Rule) -> FieldPixels | None:
    """Return the pixels of a field, or None if the field does not touch the grid."""
    rings = located.rings[shapely.intersects(located.rings, rasterize.inset_box(grid))]
    polygon_runs = _union([located.interior], rule)
    framed = polygon_runs
    # A polygon that contains no pixel centre still gets a frame, as it would if it had been
    # reprojected. The frame comes from the pixels that its outline touches.
    if rule == "all-touched" or not len(polygon_runs.row):
        touched, _ = _burn_together(rings, grid, "all-touched")
        framed = _union([polygon_runs, touched], "all-touched")
        polygon_runs = framed if rule == "all-touched" else polygon_runs
    others = located.lines_and_points
    if not len(framed.row) and not rasterize.touch(others, grid).any():
        return None
    drawn, drawn_off_grid = _burn_together(others, grid, rule)
    runs = _union([polygon_runs, drawn], rule)
    return FieldPixels(
        runs=runs,
        size=float(runs.sizes(1)[0]) + located.pixels_off_grid + drawn_off_grid,
        parts=np.concatenate([_outlines(framed), others]),
    )


def _burn_together(parts: Geometries, grid: GeoBox, rule: Rule) -> tuple[Runs, float]:
    """Return the runs of lines and points, which may overlap, and their pixels off the grid."""
    runs, sizes = rasterize.burn(parts, grid, rule)
    return runs, max(0.0, float(sizes.sum() - runs.sizes(len(parts)).sum()))


def _union(sets: list[Runs], rule: Rule) -> Runs:
    """Return sorted runs of owner 0 that hold each pixel once, with the largest of its weights."""
    runs = Runs.join([each._replace(weight=None) for each in sets])
    if rule != "coverage":
        return _merged(runs)
    weights = np.concatenate(
        [np.ones(len(s.row), np.float32) if s.weight is None else s.weight for s in sets]
    )
    full = _merged(runs.take(weights >= 1))
    # Only polygons have partly covered pixels, and those runs are one pixel long.
    partial = runs._replace(owner=runs.owner * 0, weight=weights).take(weights < 1)
    stride = int(runs.stop.max(initial=0)) + 1
    places = partial.row * stride + partial.start
    begun = np.searchsorted(full.row * stride + full.start, places, "right")
    ended = np.searchsorted(full.row * stride + full.stop, places, "right")
    full = full._replace(weight=np.ones(len(full.row), np.float32))
    runs = Runs.join([full, partial.take(begun == ended)])
    return runs.take(np.lexsort((runs.start, runs.row)))


def _merged(runs: Runs) -> Runs:
    """Return sorted runs of owner 0 in which runs that overlap or abut have become one."""
    stride = int(runs.stop.max(initial=0)) + 1
    starts, stops = np.sort(runs.row * stride + runs.start), np.sort(runs.row * stride + runs.stop)
    begins, ends = np.ones((2, len(starts)), bool)
    begins[1:] = ends[:-1] = starts[1:] > stops[:-1]
    row, start = np.divmod(starts[begins], stride)
    return Runs(np.zeros_like(row), row, start, stops[ends] - row * stride)


def _outlines(runs: Runs) -> Geometries:
    """Return polygons that cover exactly the pixels of the runs."""
    runs = _merged(runs)
    if not len(runs.row):
        return np.empty(0, object)
    runs = runs.take(np.lexsort((runs.row, runs.stop, runs.start)))
    # Equal runs in consecutive rows make one box, which leaves far fewer boxes to unite.
    firsts = group_starts(runs.start, runs.stop, runs.row - np.arange(len(runs.row)))
    heights, runs = np.diff(firsts, append=len(runs.row)), runs.take(firsts)
    boxes = shapely.box(runs.start, runs.row, runs.stop, runs.row + heights)
    return shapes.simple_parts(shapely.union_all(boxes))
