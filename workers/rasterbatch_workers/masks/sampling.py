"""Finding the pixels of a polygon by converting the pixels to the polygon's CRS.

This is correct for any polygon on any grid, but slower than reprojecting the polygon. Cells that
are wholly inside or outside are classified at once, so the cost is proportional to the length of
the polygon's outline.
"""

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import Flags, Floats
from rasterbatch_workers.core.windows import Rule
from rasterbatch_workers.geometry import antimeridian, shapes
from rasterbatch_workers.geometry.shapes import Geometries
from rasterbatch_workers.masks.mesh import LEAF_SIDE, Mesh, quartered
from rasterbatch_workers.masks.runs import Runs
from rasterbatch_workers.masks.window_masks import clip_rects

_BATCH_PIXELS = 2**13
_BATCH_OUTLINES = 256
# A centre exactly on an edge is moved by this much, so that it falls in just one of two neighbours.
_NUDGE_M = np.array([1e-4, 0.7e-4])
# A cell is flat if its sides bend by less than this share of its size.
_FLATNESS = 0.004
_SMALLEST_SIDE = 1 / 16
# The row and column indexes of the outer points of a 3 x 3 lattice, in ring order.
_RING = ([0, 0, 0, 1, 2, 2, 2, 1], [0, 1, 2, 2, 2, 1, 0, 0])
_AREA_SAMPLES = 2**13
_MAX_OVERSAMPLING = 64
# Multiples of these two numbers, taken modulo 1, fill a square evenly without forming rows.
_SEQUENCE = np.array([0.7548776662466927, 0.5698402909980532])


def polygon_runs(polygons: Geometries, mesh: Mesh, rule: Rule) -> Runs:
    """Return the pixels of a field's polygons as runs that do not overlap.

    Under all-touched, the pixels that only the outline passes through are left to the caller.
    """
    area = _near_grid(polygons, mesh)
    shapely.prepare(area)
    inside, unsure = _classify_cells(area, mesh)
    while len(unsure) and unsure[0, 2] > 1:
        unsure = mesh.split(unsure)
    measure = {
        "centre": _contains_centres,
        "all-touched": _contains_samples,
        "coverage": _coverage_fractions,
    }[rule]
    shares = np.empty(len(unsure), np.float32)
    for batch in shapes.batches(len(unsure), _BATCH_PIXELS):
        shares[batch] = measure(area, unsure[batch], mesh)
    cells = np.concatenate([inside, unsure[shares > 0]]).astype(np.int64)
    runs = Runs.of_rects(clip_rects(cells[:, [0, 1, 2, 2]], mesh.grid))
    if rule == "coverage":
        weights = np.concatenate([np.ones(len(inside), np.float32), shares[shares > 0]])
        runs = runs._replace(weight=weights[runs.owner])
    return runs


def pixels_off_grid(polygons: Geometries, mesh: Mesh) -> float:
    """Return about how many pixels the polygons would have beyond the edges of the grid.

    A place that the grid's CRS cannot hold has no pixels.
    """
    shapely.prepare(polygons)
    areas, bounds = shapely.area(polygons), shapely.bounds(polygons)
    # Points are spread over a polygon's box, so a thin polygon needs more of them.
    sampled = np.minimum(shapely.area(shapely.envelope(polygons)), areas * _MAX_OVERSAMPLING)
    counts = np.ceil(sampled / areas.sum() * _AREA_SAMPLES).astype(np.int64)
    part = np.repeat(np.arange(len(polygons)), counts)
    spread = (np.arange(len(part))[:, None] * _SEQUENCE + 0.5) % 1
    points = bounds[part, :2] + spread * (bounds[part, 2:] - bounds[part, :2])
    inside = shapely.contains_xy(polygons[part], *points.T)
    points, part = points[inside], part[inside]
    weights = areas[part] / np.bincount(part)[part]
    pixels = mesh.to_pixels(points)
    off_grid = ((pixels < 0) | (pixels > mesh.grid[:2])).any(axis=1)
    densities = []
    # The density is pixels per unit of area, measured by a small step. A step across a cut would
    # give a huge density, so step in both directions and take the smaller result.
    for step in np.array([1, -1]) / mesh.conversion.source.unit_m:
        moved = mesh.to_pixels(points[off_grid, None] + step * np.eye(2)) - pixels[off_grid, None]
        (a, b), (c, d) = moved.transpose(1, 2, 0)
        densities.append(np.abs(a * d - b * c) / step**2)
    return float(np.nansum(np.minimum(*densities) * weights[off_grid]))


def _near_grid(polygons: Geometries, mesh: Mesh) -> shapely.Geometry:
    """Return the part of the polygons near the grid, in the longitudes that the mesh uses."""
    area = shapely.union_all(polygons)
    west, _, east, _ = mesh.extent
    if turn := mesh.conversion.source.turn:
        return antimeridian.repeated(area, west, east, turn)
    return area


def _classify_cells(area: shapely.Geometry, mesh: Mesh) -> tuple[Floats, Floats]:
    """Return the cells wholly inside the area, and the leaf cells that may be partly inside."""
    cells = mesh.cells_near(area)
    inside, unsure = [cells[:0]], [cells[:0]]
    while len(cells):
        leaves = cells[:, 2] <= LEAF_SIDE
        unsure.append(cells[leaves])
        cells = cells[~leaves]
        within, crossed = _relate(area, mesh.boxes(cells))
        inside.append(cells[within])
        cells = mesh.split(cells[crossed])
    return np.concatenate(inside), np.concatenate(unsure)


def _relate(area: shapely.Geometry, boxes: Geometries) -> tuple[Flags, Flags]:
    """Return which boxes lie within the area, and which ones its outline passes through."""
    within = shapely.contains_properly(area, boxes)
    return within, shapely.intersects(area, boxes) & ~within


def _contains(area: shapely.Geometry, points: Floats, mesh: Mesh) -> Flags:
    """Return which points of the fields' CRS lie in the area. A NaN lies in none."""
    axes = mesh.conversion.source
    nudge = _NUDGE_M / axes.unit_m
    x, y = np.moveaxis(points + nudge, -1, 0)
    if axes.turn is not None:
        y = np.minimum(y, axes.turn / 4 - nudge[1])
    known = np.isfinite(x)
    contained = np.zeros(x.shape, bool)
    contained[known] = shapely.intersects_xy(area, x[known], y[known])
    return contained


def _contains_centres(area: shapely.Geometry, cells: Floats, mesh: Mesh) -> Flags:
    return _contains(area, mesh.to_source(cells[:, :2] + cells[:, 2:] / 2), mesh)


def _contains_samples(area: shapely.Geometry, pixels: Floats, mesh: Mesh) -> Flags:
    """Return which pixels have their centre in the area.

    Where a pixel's centre is off the Earth, any of 5 x 5 points across the pixel counts instead.
    """
    centres = mesh.to_source(pixels[:, :2] + 0.5)
    contained, off_earth = _contains(area, centres, mesh), np.isnan(centres[:, 0])
    contained[off_earth] = _contains(area, mesh.sample(pixels[off_earth], 5), mesh).any(axis=(1, 2))
    return contained


def _coverage_fractions(area: shapely.Geometry, pixels: Floats, mesh: Mesh) -> Floats:
    """Return the fraction of each pixel that the area covers.

    A flat cell, whose sides stay nearly straight, has the same fraction covered in either CRS. Any
    other cell is split in four, and a cell of the smallest size counts if its centre is covered.
    """
    shares = np.zeros(len(pixels))
    cells, pixel = pixels, np.arange(len(pixels))
    while len(cells):
        points, side = mesh.sample(cells, 3), cells[0, 2]
        known = np.isfinite(points[..., 0])
        whole = known.all(axis=(1, 2))
        bounds = shapes.boxes_around(points, 0.25)
        within, crossed = np.zeros((2, len(cells)), bool)
        within[whole], crossed[whole] = _relate(area, shapely.box(*bounds[whole].T))
        bends = shapes.differences(points, 2)
        flat = crossed & (bends <= _FLATNESS * (bounds[:, 2:] - bounds[:, :2])).all(axis=1)
        covered = within.astype(np.float64)
        covered[flat] = _overlaps(area, shapely.polygons(points[flat][:, *_RING]))
        undecided = (crossed & ~flat) | (known.any(axis=(1, 2)) & ~whole)
        if side <= _SMALLEST_SIDE:
            covered[undecided] = _contains(area, points[undecided, 1, 1], mesh)
            undecided[:] = False
        shares += np.bincount(pixel, covered * side**2, len(pixels))
        cells, pixel = quartered(cells[undecided]), pixel[undecided].repeat(4)
    return shares


def _overlaps(area: shapely.Geometry, outlines: Geometries) -> Floats:
    """Return the share of each outline's own area that `area` covers."""
    within, crossed = _relate(area, outlines)
    shares = within.astype(np.float64)
    chosen = np.flatnonzero(crossed & shapely.is_valid(outlines))
    for batch in shapes.batches(len(chosen), _BATCH_OUTLINES):
        some = outlines[chosen[batch]]
        # The cost of an intersection grows with the area's vertices. The outlines of a batch lie
        # close together, so first clip the area to their bounds.
        nearby = shapely.intersection(area, shapely.box(*shapely.total_bounds(some)))
        shares[chosen[batch]] = shapely.area(shapely.intersection(nearby, some)) / shapely.area(
            some
        )
    return shares
