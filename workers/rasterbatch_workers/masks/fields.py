"""Computing the masks of fields on a grid: find the nearby fields, reproject and rasterise."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import Flags, Floats, Ints
from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.packed import PARSED_BYTES
from rasterbatch_workers.core.windows import FieldJoin, Rows, Rule, Windows
from rasterbatch_workers.geometry import antimeridian, lattice, projection
from rasterbatch_workers.geometry.antimeridian import LONLAT, TURN_DEGREES
from rasterbatch_workers.geometry.field_index import FieldIndex
from rasterbatch_workers.geometry.footprints import FieldFootprints
from rasterbatch_workers.geometry.projection import BoxIndex
from rasterbatch_workers.geometry.shapes import Extent, Geometries, diagonals, is_multipart
from rasterbatch_workers.masks import irregular, rasterize
from rasterbatch_workers.masks.mesh import mesh_of
from rasterbatch_workers.masks.runs import Runs
from rasterbatch_workers.masks.slicing import Outlines
from rasterbatch_workers.masks.tracing import TOLERANCE_PIXELS
from rasterbatch_workers.masks.window_masks import WindowMasks, clip_rects

# A multipart field whose bounding box has more pixels than this is split into several frames.
_COMPACT_PIXELS = 2**18
# A field is held as given, in the grid's CRS, and in pixels.
_COPIES_WHILE_PLACED = 3
# Up to this size, the corners of a field's box show where the field lies in another CRS.
_SMALL_FIELD_M = 100_000


@dataclass(frozen=True, slots=True, kw_only=True)
class _Projected:
    """The fields near a grid, after all the steps that need PROJ."""

    rows: Rows
    geometries: Geometries
    """Each of `rows` in the grid's CRS; None where it could not be reprojected as a whole."""
    located: dict[int, irregular.Located]
    """The fields that could not be reprojected as a whole, by row."""


class Fields:
    """The fields of a job, parsed only where a grid comes near them."""

    def __init__(self, windows: Windows, join: FieldJoin | None = None) -> None:
        assert windows.geometries is not None
        self._windows, self._geometries = windows, windows.geometries
        self._bounds = windows.geometries.bounds
        self._lonlat_index = FieldIndex(windows, join)
        # pyproj rebuilds each transformation in every thread that uses it, which takes tens of
        # milliseconds. All reprojection therefore runs on one thread.
        self._projector = ThreadPoolExecutor(1, "projection")
        self._footprints = functools.cache(functools.partial(FieldFootprints, windows))

    def close(self, *, wait: bool) -> None:
        self._projector.shutdown(wait, cancel_futures=True)

    @functools.cached_property
    def _native_index(self) -> BoxIndex:
        return BoxIndex(self._bounds, degrees=projection.axes(self._windows.crs).turn is not None)

    def near(
        self, uri: str, grid: GeoBox, rows: Rows | None, footprint: int | None = None
    ) -> tuple[Rows, Extent | None]:
        """Return the fields that may touch the grid, among `rows` or all, and its box in degrees.

        `footprint` is the raster's row in the planner's join.
        """

        def find() -> tuple[Rows, Extent | None]:
            self._check(uri, grid)
            extent = projection.lonlat_extent(grid)
            if rows is not None and len(rows) <= 1:
                return rows, extent
            near = self._near(grid, extent, self._crs_differs(grid), footprint)
            return near if rows is None else np.intersect1d(near, rows, assume_unique=True), extent

        return self._projector.submit(find).result()

    def outline(self, grid: GeoBox, rows: Rows) -> Outlines:
        """Return roughly where some fields lie on the grid, judging by their corners."""

        def convert(points: Floats) -> Floats:
            source, target = self._windows.crs, grid.crs
            if self._crs_differs(grid) and (conversion := projection.conversion(source, target)):
                points = conversion.unchecked(points)
            if turn := projection.period(grid):
                west, _, east, _ = projection.native_extent(grid)
                shift = np.round(((west + east) / 2 - points[:, :1, 0]) / turn) * turn
                points[..., 0] += shift
            return projection.to_pixels(points, grid)

        corners = self._bounds[rows][:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        pixels = self._projector.submit(convert, corners).result()
        boxes = np.hstack([pixels.min(axis=1), pixels.max(axis=1)])
        return Outlines(boxes, _COPIES_WHILE_PLACED * self.parsed_bytes(rows))

    def check(self, uri: str, grid: GeoBox) -> None:
        """Raise an error that names the object if fields cannot be placed on its grid."""
        self._projector.submit(self._check, uri, grid).result()

    def boxes(self, grid: GeoBox, rows: Rows) -> Floats:
        """Return a box in pixels that holds each field, on or off the grid."""

        def find() -> Floats:
            crs, bounds = self._windows.crs, self._bounds[rows]
            large = diagonals(bounds) * projection.axes(crs or grid.crs).unit_m > _SMALL_FIELD_M
            boxes = lattice.boxes_of_bounds(bounds, crs, grid)
            boxes[large] = lattice.boxes_of_shapes(self._geometries[rows[large]], crs, grid)
            return boxes

        return self._projector.submit(find).result()

    def footprint_box(self, footprint: bytes, grid: GeoBox) -> Floats:
        outline = shapely.from_wkb([footprint])
        boxes = self._projector.submit(lattice.boxes_of_shapes, outline, LONLAT, grid).result()
        return np.asarray(boxes[0])

    def reached(self, footprint: bytes, reach_m: float, rows: Rows) -> Flags:
        return np.isin(rows, self._related(reach_m).reached(shapely.from_wkb(footprint), rows))

    def held(self, footprint: bytes, reach_m: float, rows: Rows) -> Flags:
        held = self._related(reach_m).held
        return self._projector.submit(held, shapely.from_wkb(footprint), rows).result()

    def longitudes(self, reach_m: float, rows: Rows) -> Floats:
        return self._related(reach_m).longitudes(rows)

    def _related(self, reach_m: float) -> FieldFootprints:
        return self._projector.submit(self._footprints, reach_m).result()

    def parsed_bytes(self, rows: Rows) -> Floats:
        return PARSED_BYTES + 2.0 * self._geometries.wkb.sizes(rows)

    def place(self, grid: GeoBox, rows: Rows, extent: Extent | None) -> WindowMasks:
        """Return the masks of those of `rows` that touch the grid, whose box is `extent`."""
        projected = self._projector.submit(self._project, grid, rows).result()
        rule = self._windows.rule
        all_masks = [_rasterise(projected.geometries, projected.rows, grid, rule)]
        for row, located in projected.located.items():
            if pixels := irregular.rasterize_located(located, grid, rule):
                all_masks.append(_irregular_masks(pixels, row, grid))
        window_masks = _joined(all_masks)
        window_masks.extent = extent
        return window_masks

    def _crs_differs(self, grid: GeoBox) -> bool:
        return self._windows.crs is not None and not projection.same(self._windows.crs, grid.crs)

    def _project(self, grid: GeoBox, rows: Rows) -> _Projected:
        source, crs_differs = self._windows.crs, self._crs_differs(grid)
        geometries = given = self._geometries[rows]
        located = {}
        if source and crs_differs and (conversion := projection.conversion(source, grid.crs)):
            geometries = conversion.reproject(given, TOLERANCE_PIXELS * projection.pixel_size(grid))
            left = np.flatnonzero(shapely.is_missing(geometries) & ~shapely.is_missing(given))
            if len(left):
                mesh = mesh_of(grid, source)
                given[left] = projection.wrap_to_map(given[left], source)
                for index in left[mesh.may_touch(given[left])]:
                    located[rows[index]] = irregular.locate(given[index], mesh, self._windows.rule)
        return _Projected(rows=rows, geometries=geometries, located=located)

    def _check(self, uri: str, grid: GeoBox) -> None:
        source = self._windows.crs
        if source is None and grid.crs and not self._windows.use_raster_crs:
            raise InputError(
                "the fields have no CRS; state it with --fields-crs, "
                "or give --fields-crs raster if they are in each raster's own"
            )
        if grid.transform is None and (source or grid.crs):
            problem = "it has no geotransform, so fields cannot be placed on it"
        elif source and grid.crs is None:
            problem = "it has no CRS; give --fields-crs raster if the fields share its coordinates"
        elif not projection.same(source, grid.crs) and source:
            invertible = all(projection.has_inverse(crs) for crs in (source, grid.crs) if crs)
            if invertible and projection.conversion(source, grid.crs):
                return
            problem = "there is no transformation from the fields' CRS to its own and back"
        else:
            return
        raise ObjectError(uri, Reason.UNSUITABLE, problem)

    def _near(
        self, grid: GeoBox, extent: Extent | None, crs_differs: bool, footprint: int | None
    ) -> Rows:
        if (joined := self._lonlat_index.from_join(extent, footprint)) is not None:
            return joined
        # The index of the fields' own coordinates wraps only longitudes in degrees.
        if not crs_differs and projection.period(grid) in (None, TURN_DEGREES):
            return self._native_index.query(projection.native_extent(grid))
        return self._lonlat_index.near(extent, None)


def describe(grid: GeoBox) -> str:
    """Return a grid's extent and CRS in words."""
    extent = ", ".join(f"{value:.7g}" for value in projection.native_extent(grid))
    return f"({extent}) in {projection.crs_label(grid.crs)}"


def _rasterise(geometries: Geometries, rows: Rows, grid: GeoBox, rule: Rule) -> WindowMasks:
    """Return the masks of geometries that are already in the grid's CRS."""
    geometries, owner = _in_grid_longitudes(geometries, grid)
    shapes = shapely.transform(geometries, lambda points: projection.to_pixels(points, grid))
    touching = np.flatnonzero(rasterize.touch(shapes, grid))
    touching = touching[np.argsort(owner[touching], kind="stable")]
    touched, first, owner, copies = np.unique(
        owner[touching], return_index=True, return_inverse=True, return_counts=True
    )
    shapes, origin = _split_far_parts(shapes[touching])
    owner = owner[origin]
    runs, sizes = rasterize.burn(shapes, grid, rule)
    frames, frame_owner, runs = _visible_frames(shapes, owner, runs, grid)
    return WindowMasks(
        windows=rows[touched],
        sizes=np.bincount(owner, sizes, len(touched)) / copies,
        frames=frames,
        frame_owner=frame_owner,
        runs=runs,
        geometries=geometries[touching[first]],
    )


def _in_grid_longitudes(geometries: Geometries, grid: GeoBox) -> tuple[Geometries, Ints]:
    """Return the geometries shifted into the grid's longitudes, and each copy's input index.

    A geographic grid may count longitude from 0 to 360, and a field may extend past 180. A geometry
    is copied once for each multiple of 360 degrees at which it may intersect the grid. The same
    goes for the width of a map such as Web Mercator, on a grid that reaches past the map's edge.
    """
    turn = projection.period(grid)
    grid_west, _, grid_east, _ = projection.native_extent(grid, margin_pixels=0)
    west, _, east, _ = shapely.bounds(geometries).T
    # A grid may be labelled as geographic by mistake, and span thousands of turns.
    if turn is None or grid_east - grid_west > 3 * turn or np.isnan(west).all():
        return geometries, np.arange(len(geometries))
    # Two copies of a field that circles the Earth would both count the pixels along their seam, so
    # the copies of such a field are merged into one geometry.
    circling = np.flatnonzero(east - west > max(turn / 2, turn - 2 * projection.pixel_size(grid)))
    middle, half = (grid_west + grid_east) / 2, max(turn, grid_east - grid_west) / 2
    copies = [
        np.array([antimeridian.repeated(each, middle - half, middle + half, turn)], object)
        for each in geometries[circling]
    ]
    origins = [circling]
    span = float(np.nanmin(west)), float(np.nanmax(east))
    for shift in antimeridian.shifts(span, (grid_west, grid_east), turn):
        overlaps = (west + shift <= grid_east) & (east + shift >= grid_west)
        overlaps[circling] = False
        copies.append(
            antimeridian.shifted(geometries[overlaps], shift) if shift else geometries[overlaps]
        )
        origins.append(np.flatnonzero(overlaps))
    return np.concatenate([geometries[:0], *copies]), np.concatenate(origins)


def _irregular_masks(pixels: irregular.FieldPixels, row: int, grid: GeoBox) -> WindowMasks:
    """Return the masks of one irregular field, whose pixels are already known."""
    shape = _as_one_geometry(pixels.parts)
    clusters, owner = _split_far_parts(np.array([shape]))
    runs = pixels.runs
    if len(clusters) > 1:
        centres = shapely.points(runs.start + 0.5, runs.row + 0.5)
        parts, cluster = shapely.get_parts(clusters, return_index=True)
        runs = runs._replace(owner=cluster[shapely.STRtree(parts).nearest(centres)])
        runs = runs.take(np.argsort(runs.owner, kind="stable"))
    frames, frame_owner, runs = _visible_frames(clusters, owner, runs, grid)
    return WindowMasks(
        windows=np.array([row]),
        sizes=np.array([pixels.size]),
        frames=frames,
        frame_owner=frame_owner,
        runs=runs,
        geometries=shapely.transform([shape], lambda points: projection.from_pixels(points, grid)),
    )


def _as_one_geometry(parts: Geometries) -> shapely.Geometry:
    """Return points, lines and polygons as one geometry of the simplest type that holds them."""
    if len(parts) == 1:
        return parts[0]
    dimensions = np.unique(shapely.get_dimensions(parts))
    if len(dimensions) > 1:
        return shapely.geometrycollections(parts)
    return (shapely.multipoints, shapely.multilinestrings, shapely.multipolygons)[dimensions[0]](
        parts
    )


def _joined(all_masks: list[WindowMasks]) -> WindowMasks:
    """Merge the masks of different fields into one WindowMasks, sorted by field row."""
    if len(all_masks) == 1:
        return all_masks[0]
    owners, all_runs, geometries = [], [], []
    window_count = frame_count = 0
    for each in all_masks:
        assert each.runs is not None
        assert each.geometries is not None
        owners.append(each.frame_owner + window_count)
        geometries.append(each.geometries)
        if len(each.runs.row):  # A set without runs has no weights to join.
            all_runs.append(each.runs._replace(owner=each.runs.owner + frame_count))
        window_count, frame_count = window_count + len(each.windows), frame_count + len(each.frames)
    windows = np.concatenate([each.windows for each in all_masks])
    window_order = np.argsort(windows)
    frame_owner = np.argsort(window_order)[np.concatenate(owners)]
    frame_order = np.argsort(frame_owner, kind="stable")
    runs = Runs.join(all_runs)
    runs = runs._replace(owner=np.argsort(frame_order)[runs.owner])
    return WindowMasks(
        windows=windows[window_order],
        sizes=np.concatenate([each.sizes for each in all_masks])[window_order],
        frames=np.concatenate([each.frames for each in all_masks])[frame_order],
        frame_owner=frame_owner[frame_order],
        runs=runs.take(np.argsort(runs.owner, kind="stable")),
        geometries=np.concatenate(geometries)[window_order],
    )


def _visible_frames(
    shapes: Geometries, owner: Ints, runs: Runs, grid: GeoBox
) -> tuple[Ints, Ints, Runs]:
    """Return the frames that overlap the grid, their windows, and the runs renumbered to match."""
    frames = _frames(shapes, runs, grid)
    visible = (frames[:, 2:] > 0).all(axis=1)
    return frames[visible], owner[visible], runs._replace(owner=np.cumsum(visible)[runs.owner] - 1)


def _frames(shapes: Geometries, runs: Runs, grid: GeoBox) -> Ints:
    """Return the rectangle of the grid that holds each shape and its runs."""
    boxes = rasterize.pixel_boxes(shapes)
    # GDAL's all-touched rule can include a pixel that a shape only borders on.
    np.minimum.at(boxes[:, 0], runs.owner, runs.start)
    np.minimum.at(boxes[:, 1], runs.owner, runs.row)
    np.maximum.at(boxes[:, 2], runs.owner, runs.stop)
    np.maximum.at(boxes[:, 3], runs.owner, runs.row + 1)
    return clip_rects(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), grid)


def _split_far_parts(shapes: Geometries) -> tuple[Geometries, Ints]:
    """Split scattered multipart shapes into clusters; return all shapes and their input indexes."""
    left, top, right, bottom = shapely.bounds(shapes).T
    wide = (right - left + 1) * (bottom - top + 1) > _COMPACT_PIXELS
    scattered = np.flatnonzero(wide & is_multipart(shapes))
    if not len(scattered):
        return shapes, np.arange(len(shapes))
    pieces = [[shape] for shape in shapes]
    for index in scattered:
        parts = shapely.get_parts(shapes[index])
        # Parts that could cover the same pixel stay together, so that it counts once.
        boxes = shapely.box(*(rasterize.pixel_boxes(parts) + np.array([-1, -1, 1, 1])).T)
        clusters = shapely.get_parts(shapely.union_all(boxes))
        cluster, part = shapely.STRtree(shapely.centroid(boxes)).query(clusters, "intersects")
        pieces[index] = list(shapely.geometrycollections(parts[part], indices=cluster))
        for number, piece in enumerate(pieces[index]):
            if len(piece.geoms) == 1:
                pieces[index][number] = piece.geoms[0]
    origin = np.repeat(np.arange(len(shapes)), [len(piece) for piece in pieces])
    return np.array([shape for piece in pieces for shape in piece], object), origin
