"""Rasterising many geometries, overlapping or not, in few calls to GDAL.

Each geometry is moved by whole pixels to a cell of its own on a shared canvas. That leaves its
pixels as they are, and no geometry can overwrite another's.

To burn a geometry is GDAL's term for rasterising it.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.features import rasterize
from rasterio.io import DatasetWriter

from rasterbatch_workers.core.arrays import Flags, Ints, group_starts
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.windows import Rule
from rasterbatch_workers.geometry.shapes import Geometries, simple_parts
from rasterbatch_workers.masks.coverage import coverage
from rasterbatch_workers.masks.runs import Runs
from rasterbatch_workers.masks.stripes import MANY_VERTICES, stripes

_CANVAS_PIXELS = 2**22
_LARGEST_CELL = 1024
_FAR = 2**40


def pixel_boxes(shapes: Geometries) -> Ints:
    """Return left, top, right, bottom of the pixels that each shape can cover under any rule."""
    bounds = np.clip(shapely.bounds(shapes), -_FAR, _FAR)
    boxes = np.hstack([np.floor(bounds[:, :2]), np.floor(bounds[:, 2:]) + 1]).astype(np.int64)
    # A polygon that ends exactly on a pixel's edge does not cover the pixel beyond that edge.
    mixed = shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
    is_polygon = (shapely.get_dimensions(shapes) == 2) & ~mixed
    boxes[:, 2:] -= is_polygon[:, None] & (bounds[:, 2:] == np.floor(bounds[:, 2:]))
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
    return boxes


def inset_box(grid: GeoBox) -> shapely.Polygon:
    """Return the box, in pixels, that a polygon must reach into in order to touch the grid."""
    # The box is slightly inset, so that a polygon that only shares an edge with the grid does not
    # come to touch the grid through rounding in a reprojection.
    return shapely.box(1e-6, 1e-6, grid.width - 1e-6, grid.height - 1e-6)


def touch(shapes: Geometries, grid: GeoBox) -> Flags:
    """Return which shapes, given in pixels, reach into the grid."""
    left, top, right, bottom = shapely.bounds(shapes).T
    inside = (left >= 0) & (top >= 0) & (right < grid.width) & (bottom < grid.height)
    unsure = ~inside & (right >= 0) & (bottom >= 0) & (left < grid.width) & (top < grid.height)
    if unsure.any():
        edge, box = shapes[unsure], shapely.box(0, 0, grid.width, grid.height)
        inside[unsure] = shapely.intersects(
            edge, np.where(shapely.get_dimensions(edge) == 2, inset_box(grid), box)
        )
    return np.asarray(inside)


def burn(shapes: Geometries, grid: GeoBox, rule: Rule) -> tuple[Runs, NDArray[np.float64]]:
    """Rasterise shapes that are in pixel coordinates; return their runs and pixel counts.

    The runs are clipped to the grid, but the counts include pixels outside the grid.
    """
    a, b, _, d, e, _ = grid.transform or (1, 0, 0, 0, 1, 0)
    # GDAL breaks ties by winding direction, so the canvas must be mirrored as the grid is.
    y_sign = -1 if a * e - b * d < 0 else 1
    boxes = pixel_boxes(shapes)
    boxes += [-1, -1, 1, 1]
    large = ((boxes[:, 2:] - boxes[:, :2]) > _LARGEST_CELL).any(axis=1)
    alone = large | (shapely.get_num_coordinates(shapes) > MANY_VERTICES)
    parts = list(_burn_small(shapes, boxes, np.flatnonzero(~alone), rule, y_sign))
    beyond = np.zeros(len(shapes))
    for index in np.flatnonzero(alone).tolist():
        left, top, right, bottom = boxes[index].tolist()
        rect = PixelWindow(left, top, right - left, bottom - top)
        if large[index]:
            rect = rect.intersection(grid.rect)
            beyond[index] = _pixels_beyond(shapes[index], grid)
        parts += _burn_large(shapes[index], index, rect, rule, y_sign)
    runs = Runs.join(parts)
    sizes = runs.sizes(len(shapes)) + beyond
    runs = runs.clip(grid.width, grid.height)
    return runs.take(np.argsort(runs.owner, kind="stable")), sizes


def _pixels_beyond(shape: shapely.Geometry, grid: GeoBox) -> int:
    """Return about how many pixels a shape has off the grid, without rasterising them."""
    by_dimension = shapely.get_num_coordinates, shapely.length, shapely.area
    measure = by_dimension[shapely.get_dimensions(shape)]
    on_grid = shapely.clip_by_rect(shape, 0, 0, grid.width, grid.height)
    return round(float(measure(shape) - measure(on_grid)))


def _burn_small(
    shapes: Geometries, boxes: Ints, chosen: Ints, rule: Rule, y_sign: int
) -> Iterator[Runs]:
    """Yield the runs of small shapes, rasterising many on each canvas.

    The shapes' boxes are packed side by side in rows (shelves), tallest first.
    """
    if not len(chosen):
        return
    chosen = chosen[np.argsort(boxes[chosen, 1] - boxes[chosen, 3], kind="stable")]
    width, height = (boxes[chosen, 2:] - boxes[chosen, :2]).T
    shelf, x = np.divmod(np.cumsum(width) - width, 2 * _LARGEST_CELL)
    shelf_heights = height[group_starts(shelf)]
    y = (np.cumsum(shelf_heights) - shelf_heights)[shelf]
    firsts = group_starts(y // (_CANVAS_PIXELS // (2 * _LARGEST_CELL)))
    for first, stop in zip(firsts, [*firsts[1:], len(chosen)], strict=True):
        page = slice(first, stop)
        owners, left, top = chosen[page], x[page], y[page] - y[first]
        moves = np.column_stack([left, top]) - boxes[owners, :2]
        size = int((top + height[page]).max()), int((left + width[page]).max())
        row, start, end, weight = _runs_of(_canvas(shapes[owners], moves, size, rule, y_sign))
        shelf_top = top[np.searchsorted(top, row, "right") - 1]
        cell = np.searchsorted(top * size[1] + left, shelf_top * size[1] + start, "right") - 1
        dx, dy = moves[cell].T
        yield Runs(owners[cell], row - dy, start - dx, end - dx, weight)


def _burn_large(
    shape: shapely.Geometry, owner: int, rect: PixelWindow, rule: Rule, y_sign: int
) -> Iterator[Runs]:
    if not rect.area:
        return
    shapes = _dissolved(np.array([shape])) if rule == "coverage" else np.array([shape])
    rows = range(rect.row_off, rect.row_off + rect.height)
    most_rows = min(max(1, _CANVAS_PIXELS // rect.width), _LARGEST_CELL)
    for stripe, pieces in stripes(shapes, rows, most_rows, by_area=rule == "coverage"):
        # GDAL cuts edges at the border of the canvas, so a border inside `rect` gets a spare row.
        top, bottom = max(stripe.start - 1, rows.start), min(stripe.stop + 1, rows.stop)
        moves = np.tile([-rect.col_off, -top], (len(pieces), 1))
        canvas = _canvas(pieces, moves, (bottom - top, rect.width), rule, y_sign)
        row, start, end, weight = _runs_of(canvas[stripe.start - top : stripe.stop - top])
        left = rect.col_off
        yield Runs(np.full(len(row), owner), row + stripe.start, start + left, end + left, weight)


def _canvas(
    shapes: Geometries, moves: Ints, size: tuple[int, int], rule: Rule, y_sign: int
) -> NDArray[Any]:
    move = np.repeat(moves, shapely.get_num_coordinates(shapes), axis=0)
    shapes = shapely.transform(shapes, lambda points: points + move)
    if rule == "coverage":
        shapes = shapely.get_parts(_dissolved(shapes))
        is_polygon = shapely.get_dimensions(shapes) == 2
        canvas = coverage(shapes[is_polygon], size)
        if is_polygon.all():
            return canvas
        return np.maximum(canvas, _centres(shapes[~is_polygon], size, False, y_sign))
    return _centres(shapes, size, rule == "all-touched", y_sign)


def _dissolved(shapes: Geometries) -> Geometries:
    """Return the shapes with each collection split into one valid area, lines and points.

    Coverage would count twice where polygons overlap, and subtract where an outline crosses itself.
    """
    collected = shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
    collected |= ~shapely.is_valid(shapes)
    pieces = list(shapes[~collected])
    for collection in shapes[collected]:
        parts = simple_parts(collection)
        is_polygon = shapely.get_dimensions(parts) == 2
        valid = simple_parts(shapely.geometrycollections([*shapely.make_valid(parts[is_polygon])]))
        area = shapely.union_all(valid[shapely.get_dimensions(valid) == 2])
        pieces += [area, *parts[~is_polygon]]
    return np.array([piece for piece in pieces if not piece.is_empty], object)


def _centres(
    shapes: Geometries, size: tuple[int, int], all_touched: bool, y_sign: int
) -> NDArray[np.uint8]:
    # rasterio warns of an identity transform; doubling is exact in floating point.
    transform = Affine(2, 0, 0, 0, 2 * y_sign, 0)
    scaled = shapely.transform(shapes, lambda points: points * (2, 2 * y_sign))
    mappings = json.loads(f"[{','.join(shapely.to_geojson(scaled))}]")
    profile = {"height": size[0], "width": size[1], "count": 1, "dtype": "uint8"}
    # Given an array, rasterio would enter a new Env: that builds a boto3 session wherever AWS
    # keys are in the environment, and clears this thread's own keys on leaving.
    with DatasetWriter("canvas", "w+", driver="MEM", transform=transform, **profile) as canvas:
        rasterize(mappings, dst_path=canvas, dtype="uint8", all_touched=all_touched)
        return np.asarray(canvas.read(1))


def _runs_of(canvas: NDArray[Any]) -> tuple[Ints, Ints, Ints, NDArray[np.float32] | None]:
    """Return row, start, stop and weight of each stretch of equal values other than zero."""
    new = np.ones(canvas.shape, bool)
    np.not_equal(canvas[:, 1:], canvas[:, :-1], out=new[:, 1:])
    firsts = np.flatnonzero(new)
    lengths = np.diff(firsts, append=canvas.size)
    values = canvas.ravel()[firsts]
    kept = values > 0
    row, start = np.divmod(firsts[kept], canvas.shape[1])
    return row, start, start + lengths[kept], values[kept] if canvas.dtype.kind == "f" else None
