"""Reading an asset on the grid of another, by nearest neighbour."""

from collections.abc import Iterator, Sequence

import numpy as np
from affine import Affine

from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels, Raster
from rasterbatch_workers.pixels.scaling import union_masks

# A centre exactly on a pixel's edge goes to the next pixel, despite floating-point error.
EDGE_PIXELS = 1e-7


def pixel_area(grid: GeoBox) -> float:
    a, b, _, d, e, _ = grid.transform or (1, 0, 0, 0, 1, 0)
    return abs(a * e - b * d)


def pixels_per_pixel(grid: GeoBox, target: GeoBox) -> int:
    """Return about how many pixels of `grid` are read for each one of `target`; at least one."""
    if grid.transform == target.transform:
        return 1
    return max(1, round(pixel_area(grid) / pixel_area(target)))


def check_alignable(uri: str, grid: GeoBox, target: GeoBox) -> None:
    """Raise ObjectError unless `grid` can be resampled to `target` without reprojection."""
    if grid == target:
        return
    if grid.transform is None or target.transform is None:
        raise ObjectError(uri, Reason.UNSUITABLE, "the scene's assets lack a common geotransform")
    if grid.crs != target.crs:
        from rasterbatch_workers.geometry import projection

        if not projection.same(grid.crs, target.crs):
            raise ObjectError(uri, Reason.UNSUITABLE, "the scene's assets are in different CRSs")


def read_aligned(
    raster: Raster, target: GeoBox, rects: Sequence[PixelWindow], bands: Sequence[int]
) -> Iterator[Pixels]:
    """Yield the stored values under each rectangle of `target`, masked outside the raster."""
    grid = raster.info.grid
    if grid[:3] == target[:3]:
        yield from raster.read(rects, bands)
        return
    mapping, sources = pixel_mapping(grid, target), source_rects(grid, target, rects)
    for rect, source, (values, mask) in zip(
        rects, sources, raster.read(sources, bands), strict=True
    ):
        rows, cols = _nearest(np.arange(rect.height), np.arange(rect.width), rect, mapping)
        off = (rows < 0) | (rows >= grid.height) | (cols < 0) | (cols >= grid.width)
        rows = np.clip(rows - source.row_off, 0, source.height - 1)
        index = rows * source.width + np.clip(cols - source.col_off, 0, source.width - 1)
        values = values.reshape(len(bands), -1).take(index, axis=1)
        if mask is not None:
            mask = mask.reshape(len(bands), -1).take(index, axis=1)
        yield Pixels(
            values, union_masks(mask, np.broadcast_to(off, values.shape) if off.any() else None)
        )


def source_rects(
    grid: GeoBox, target: GeoBox, rects: Sequence[PixelWindow]
) -> Sequence[PixelWindow]:
    """Return the rectangle of `grid` under each rectangle of `target`."""
    if grid[:3] == target[:3]:
        return rects
    mapping = pixel_mapping(grid, target)
    return [_source_rect(rect, mapping, grid) for rect in rects]


def pixel_mapping(grid: GeoBox, target: GeoBox) -> Affine:
    """Return the transform from the pixels of `target` to those of `grid`."""
    source, wanted = (
        np.array([*(each.transform or ()), 0, 0, 1]).reshape(3, 3) for each in (grid, target)
    )
    return Affine(*np.linalg.solve(source, wanted)[:2].ravel().tolist())


def _nearest(rows: Ints, cols: Ints, rect: PixelWindow, mapping: Affine) -> tuple[Ints, Ints]:
    """Return the source rows and columns, shaped to broadcast against each other."""
    y, x = rows[:, None] + rect.row_off + 0.5, cols[None, :] + rect.col_off + 0.5
    col = mapping.a * x + mapping.c + (mapping.b * y if mapping.b else 0)
    row = mapping.e * y + mapping.f + (mapping.d * x if mapping.d else 0)
    row, col = np.floor(row + EDGE_PIXELS), np.floor(col + EDGE_PIXELS)
    return row.astype(np.int64), col.astype(np.int64)


def _source_rect(rect: PixelWindow, mapping: Affine, grid: GeoBox) -> PixelWindow:
    rows, cols = _nearest(
        np.array([0, rect.height - 1]), np.array([0, rect.width - 1]), rect, mapping
    )
    rows, cols = np.clip(rows, 0, grid.height - 1), np.clip(cols, 0, grid.width - 1)
    left, top = int(cols.min()), int(rows.min())
    return PixelWindow(left, top, int(cols.max()) + 1 - left, int(rows.max()) + 1 - top)
