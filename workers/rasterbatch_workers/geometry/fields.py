"""Placing fields on a grid: find, reproject, rasterise."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import shapely
from numpy.typing import NDArray

from rasterbatch_workers.errors import InputError, ObjectError, Reason
from rasterbatch_workers.geometry import burning, projection
from rasterbatch_workers.geometry.placement import Placement, clip_rects
from rasterbatch_workers.geometry.projection import BoxIndex, Extent, Geometries
from rasterbatch_workers.geometry.runs import Ints, Runs
from rasterbatch_workers.messages import Rows, WindowTable
from rasterbatch_workers.readers.raster import Grid

# Two ways between the same datums can differ by a few hundred metres.
_DATUM_MARGIN_DEGREES = 0.01
_COMPACT_PIXELS = 2**18
_FIRST_MULTI_TYPE = 4


class Fields:
    """The fields of a job, parsed only where a grid comes near them."""

    def __init__(self, table: WindowTable) -> None:
        assert table.wkb is not None
        assert table.bounds is not None
        self._table, self._wkb, self._bounds = table, table.wkb, table.bounds
        # pyproj looks each transformation up anew in every thread, at tens of milliseconds each.
        self._projector = ThreadPoolExecutor(1, "projection")

    def close(self, *, wait: bool) -> None:
        self._projector.shutdown(wait, cancel_futures=True)

    @functools.cached_property
    def _native_index(self) -> BoxIndex:
        return BoxIndex(self._bounds, degrees=projection.in_degrees(self._table.crs))

    @functools.cached_property
    def _lonlat_index(self) -> BoxIndex | None:
        bounds = projection.lonlat_bounds(self._bounds, self._table.crs or projection.LONLAT)
        return None if bounds is None else BoxIndex(bounds, degrees=True)

    def place(self, uri: str, grid: Grid, rows: Rows | None) -> Placement:
        """Return those of `rows`, or of all fields, that touch the grid."""
        rows, geometries, extent = self._projector.submit(self._project, uri, grid, rows).result()
        placement = _rasterise(geometries, rows, grid, self._table)
        placement.extent = extent
        return placement

    def _project(
        self, uri: str, grid: Grid, rows: Rows | None
    ) -> tuple[Rows, Geometries, Extent | None]:
        """Return the rows near the grid, their geometries in its CRS, and its own extent."""
        source = self._table.crs
        self._check(uri, grid)
        extent = projection.lonlat_extent(grid)
        foreign = source is not None and not projection.same(source, grid.crs)
        if rows is None or len(rows) > 1:
            near = self._near(grid, extent, foreign)
            rows = near if rows is None else np.intersect1d(near, rows, assume_unique=True)
        geometries = shapely.from_wkb(self._wkb[rows])
        if source and grid.crs:
            geometries = projection.reproject(geometries, source, grid.crs)
        return rows, geometries, extent

    def _check(self, uri: str, grid: Grid) -> None:
        source = self._table.crs
        if source is None and grid.crs and not self._table.as_they_stand:
            raise InputError(
                "the fields have no CRS; state it with --fields-crs, "
                "or give --fields-crs raster if they are in each raster's own"
            )
        if grid.transform is None and (source or grid.crs):
            problem = "it has no geotransform, so fields cannot be placed on it"
        elif source and grid.crs is None:
            problem = "it has no CRS; give --fields-crs raster if the fields share its coordinates"
        elif not projection.same(source, grid.crs) and source:
            if projection.transformer(source, grid.crs):
                return
            problem = "there is no transformation from the fields' CRS to its own"
        else:
            return
        raise ObjectError(uri, Reason.UNSUITABLE, problem)

    def _near(self, grid: Grid, extent: Extent | None, foreign: bool) -> Rows:
        if not foreign:
            return self._native_index.query(projection.native_extent(grid))
        if extent is None or self._lonlat_index is None:
            return np.arange(len(self._wkb))
        margins = np.array([-1, -1, 1, 1]) * _DATUM_MARGIN_DEGREES
        return self._lonlat_index.query(tuple(margins + extent))


def describe(grid: Grid) -> str:
    """Return a grid's extent and CRS in words."""
    extent = ", ".join(f"{value:.7g}" for value in projection.native_extent(grid))
    return f"({extent}) in {projection.crs_label(grid.crs)}"


def _rasterise(geometries: Geometries, rows: Rows, grid: Grid, table: WindowTable) -> Placement:
    owner = np.arange(len(rows))
    if projection.in_degrees(grid.crs):
        # The grid may count longitude from 0 to 360, or the field may run on past 180.
        turned = [projection.shifted(geometries, turn) for turn in (-360, 360)]
        geometries, owner = np.concatenate([geometries, *turned]), np.tile(owner, 3)
    shapes = projection.to_pixels(geometries, grid)
    touching = np.flatnonzero(_touch(shapes, grid))
    touching = touching[np.argsort(owner[touching], kind="stable")]
    touched, first, owner, copies = np.unique(
        owner[touching], return_index=True, return_inverse=True, return_counts=True
    )
    shapes, origin = _split_far_parts(shapes[touching])
    owner = owner[origin]
    runs, sizes = burning.burn(shapes, grid, table.rule)
    frames = _frames(shapes, runs, grid)
    visible = (frames[:, 2:] > 0).all(axis=1)
    return Placement(
        windows=rows[touched],
        sizes=np.bincount(owner, sizes, len(touched)) / copies,
        frames=frames[visible],
        frame_owner=owner[visible],
        runs=runs._replace(owner=np.cumsum(visible)[runs.owner] - 1),
        geometries=geometries[touching[first]],
    )


def _frames(shapes: Geometries, runs: Runs, grid: Grid) -> Ints:
    """Return the rectangle of the grid that holds each shape and its runs."""
    boxes = burning.pixel_boxes(shapes)
    # GDAL's all-touched rule can claim a pixel that a shape only borders on.
    np.minimum.at(boxes[:, 0], runs.owner, runs.start)
    np.minimum.at(boxes[:, 1], runs.owner, runs.row)
    np.maximum.at(boxes[:, 2], runs.owner, runs.stop)
    np.maximum.at(boxes[:, 3], runs.owner, runs.row + 1)
    return clip_rects(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), grid)


def _touch(shapes: Geometries, grid: Grid) -> NDArray[np.bool_]:
    """Return which shapes, given in pixels, reach into the grid."""
    left, top, right, bottom = shapely.bounds(shapes).T
    inside = (left >= 0) & (top >= 0) & (right < grid.width) & (bottom < grid.height)
    unsure = ~inside & (right >= 0) & (bottom >= 0) & (left < grid.width) & (top < grid.height)
    if unsure.any():
        edge, box = shapes[unsure], shapely.box(0, 0, grid.width, grid.height)
        # Rounding in a reprojection must not make a neighbour's shared edge count.
        core = shapely.box(1e-6, 1e-6, grid.width - 1e-6, grid.height - 1e-6)
        inside[unsure] = shapely.intersects(
            edge, np.where(shapely.get_dimensions(edge) == 2, core, box)
        )
    return np.asarray(inside)


def _split_far_parts(shapes: Geometries) -> tuple[Geometries, Ints]:
    """Return the shapes with scattered ones broken into clusters, and where each came from."""
    left, top, right, bottom = shapely.bounds(shapes).T
    wide = (right - left + 1) * (bottom - top + 1) > _COMPACT_PIXELS
    scattered = np.flatnonzero(wide & (shapely.get_type_id(shapes) >= _FIRST_MULTI_TYPE))
    if not len(scattered):
        return shapes, np.arange(len(shapes))
    pieces = [[shape] for shape in shapes]
    for index in scattered:
        parts = shapely.get_parts(shapes[index])
        # Parts that could claim the same pixel stay together, so that it counts once.
        boxes = shapely.box(*(burning.pixel_boxes(parts) + np.array([-1, -1, 1, 1])).T)
        clusters = shapely.get_parts(shapely.union_all(boxes))
        cluster, part = shapely.STRtree(shapely.centroid(boxes)).query(clusters, "intersects")
        pieces[index] = list(shapely.geometrycollections(parts[part], indices=cluster))
        for number, piece in enumerate(pieces[index]):
            if len(piece.geoms) == 1:
                pieces[index][number] = piece.geoms[0]
    origin = np.repeat(np.arange(len(shapes)), [len(piece) for piece in pieces])
    return np.array([shape for piece in pieces for shape in piece], object), origin
