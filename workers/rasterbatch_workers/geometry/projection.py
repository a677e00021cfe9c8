"""Coordinate reference systems, and where grids and fields lie in longitude and latitude.

The bounds and footprints computed here decide whether an object is opened at all. They may
therefore be larger than the true extent, but never smaller.
"""

import functools
import math
from dataclasses import replace

import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Floats
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.geometry import antimeridian, shapes
from rasterbatch_workers.geometry.antimeridian import LONLAT, TURN_DEGREES
from rasterbatch_workers.geometry.conversion import EARTH_RADIUS_M, Axes, Conversion
from rasterbatch_workers.geometry.shapes import Extent, Geometries

# Two transformations between the same datums can differ by a few hundred metres.
DATUM_MARGIN_DEGREES = 0.01
# This is about a metre. Every footprint that is computed here has a wider margin.
FIELD_TOLERANCE_DEGREES = 1e-5
_FOOTPRINT_MARGIN_DEGREES = 3 * FIELD_TOLERANCE_DEGREES
# These tolerances are fractions of the diagonal of a footprint and of a box, respectively.
_FOOTPRINT_TOLERANCE = 5e-4
_BOX_TOLERANCE = 0.01
# The all-touched rule can include a pixel for a field that only borders on the grid.
_MARGIN_PIXELS = 0.25
_WORLD = (-180.0, -90.0, 180.0, 90.0)
_OUTWARD = np.array([-1, -1, 1, 1])
DATUM_MARGINS = _OUTWARD * DATUM_MARGIN_DEGREES
"""Adding this to a box in degrees widens the box by that margin on every side."""
_BOX_SAMPLES = 17
_BATCH_POINTS = 2**18


@functools.lru_cache(maxsize=1024)
def parse(crs: str) -> pyproj.CRS:
    return pyproj.CRS(crs)


@functools.lru_cache(maxsize=1024)
def same(one: str | None, other: str | None) -> bool:
    """Return whether two CRSs are equivalent, ignoring axis order. None equals only None."""
    if one is None or other is None or one == other:
        return one == other
    return parse(one).equals(parse(other), ignore_axis_order=True)


@functools.lru_cache(maxsize=1024)
def crs_name(crs: str | None) -> str | None:
    """Return a code such as EPSG:32633 where the CRS has one, else its WKT."""
    authority = parse(crs).to_authority(min_confidence=90) if crs else None
    return ":".join(authority) if authority else crs


def crs_label(crs: str | None) -> str:
    """Return a CRS in a few words, for messages."""
    if crs is None:
        return "no CRS"
    code = crs_name(crs)
    return parse(crs).name if code == crs and "[" in crs else f"{code} ({parse(crs).name})"


@functools.lru_cache(maxsize=1024)
def axes(crs: str | None) -> Axes:
    """Return the units of a CRS. An unknown CRS is taken to be planar and in metres."""
    if crs is None or not parse(crs).axis_info:
        return Axes(unit_m=1, turn=None)
    factor = parse(crs).axis_info[0].unit_conversion_factor
    if not parse(crs).is_geographic:
        return Axes(unit_m=factor, turn=None)
    # The factor is in radians, and WKT gives it to only some fifteen digits.
    return Axes(unit_m=factor * EARTH_RADIUS_M, turn=round(2 * math.pi / factor, 6))


@functools.lru_cache(maxsize=1024)
def conversion(source: str | None, target: str | None) -> Conversion | None:
    """Return the conversion between two CRSs, or None if either is missing or PROJ has none."""
    if source is None or target is None or (transformer := _transformer(source, target)) is None:
        return None
    both = (replace(axes(crs), map_width=_map_width(crs)) for crs in (source, target))
    return Conversion(transformer, *both)


@functools.lru_cache(maxsize=1024)
def _transformer(source: str, target: str) -> pyproj.Transformer | None:
    try:
        return pyproj.Transformer.from_crs(parse(source), parse(target), always_xy=True)
    except pyproj.exceptions.ProjError:
        return None


@functools.lru_cache(maxsize=1024)
def has_inverse(crs: str) -> bool:
    """Return whether PROJ can undo the projection of a CRS; for a few world maps it cannot."""
    system = parse(crs)
    while system.is_bound or system.is_compound:
        system = system.sub_crs_list[0] if system.is_compound else system.source_crs or system
    if not system.is_projected or system.geodetic_crs is None:
        return True
    # A transformer between datums reports no inverse until it has chosen an operation.
    converter = conversion(system.geodetic_crs.to_wkt(), system.to_wkt())
    return converter is not None and converter.transformer.has_inverse


@functools.lru_cache(maxsize=1024)
def _world_edges(crs: str) -> tuple[float, float] | None:
    """Return the x of both edges of a map that repeats sideways, as Web Mercator does, or None."""
    if axes(crs).turn is not None or (transformer := _transformer(crs, LONLAT)) is None:
        return None
    converter = Conversion(transformer, axes(crs), axes(LONLAT))
    longitudes = np.arange(-179.5, 180)
    x, x_further_north = (
        converter.unchecked(np.column_stack([longitudes, np.full(360, latitude)]), "INVERSE")[:, 0]
        for latitude in (0, 60)
    )
    steps = np.diff(np.sort(x))
    if not (np.allclose(x, x_further_north) and np.allclose(steps, steps[0])):
        return None
    # The central meridian may lie anywhere between two samples, so the edges are approximate.
    middle, half = float(x.mean()), float(steps.mean()) * 180
    return middle - half, middle + half


def _map_width(crs: str) -> float | None:
    edges = _world_edges(crs)
    return None if edges is None else edges[1] - edges[0]


def repeat_width(crs: str | None) -> float | None:
    """Return the distance in x after which places repeat, or None if they never do."""
    return None if crs is None else axes(crs).turn or _map_width(crs)


def period(grid: GeoBox) -> float | None:
    """Return the distance in x after which places repeat, if that can matter on this grid.

    It matters for longitudes, and for a grid that reaches an edge of a map such as Web Mercator,
    as a raster of Fiji does.
    """
    if grid.crs is None or (edges := _world_edges(grid.crs)) is None:
        return axes(grid.crs).turn
    west, _, east, _ = native_extent(grid)
    width = edges[1] - edges[0]
    degree = width / TURN_DEGREES
    return width if west < edges[0] + degree or east > edges[1] - degree else None


def wrap_to_map(geometries: Geometries, crs: str) -> Geometries:
    """Return the geometries with any part beyond one edge of the map wrapped to the other edge.

    In a web map, a field drawn across the antimeridian extends past the edge of the map.
    """
    if (edges := _world_edges(crs)) is None:
        return geometries
    width = edges[1] - edges[0]
    degree = width / TURN_DEGREES
    west, _, east, _ = shapely.bounds(geometries).T
    result = geometries.copy()
    outside = (west < edges[0] + degree) | (east > edges[1] - degree)
    for row in np.flatnonzero(outside & (east - west < 3 * width)):
        result[row] = antimeridian.repeated(
            result[row], edges[0] - degree, edges[1] + degree, width
        )
    return result


def to_pixels(points: Floats, grid: GeoBox) -> Floats:
    """Return points of the grid's CRS in columns and rows."""
    a, b, c, d, e, f = grid.transform or (1, 0, 0, 0, 1, 0)
    x, y = points[..., 0] - c, points[..., 1] - f
    if b == d == 0:
        # This is exact for round numbers, so an edge on pixel centres stays on them.
        return np.stack([x / a, y / e], axis=-1)
    determinant = a * e - b * d
    return np.stack([(e * x - b * y) / determinant, (a * y - d * x) / determinant], axis=-1)


def from_pixels(points: Floats, grid: GeoBox) -> Floats:
    """Return columns and rows as points of the grid's CRS."""
    a, b, c, d, e, f = grid.transform or (1, 0, 0, 0, 1, 0)
    col, row = points[..., 0], points[..., 1]
    return np.stack([a * col + b * row + c, d * col + e * row + f], axis=-1)


def pixel_size(grid: GeoBox) -> float:
    """Return the shortest distance across a pixel, in the units of the grid's CRS."""
    a, b, _, d, e, _ = grid.transform or (1, 0, 0, 0, 1, 0)
    return abs(a * e - b * d) / max(math.hypot(a, d), math.hypot(b, e), 1e-300)


def _corners(grid: GeoBox, margin_pixels: float) -> Floats:
    near, right, bottom = -margin_pixels, grid.width + margin_pixels, grid.height + margin_pixels
    corners = np.array([(near, near), (right, near), (right, bottom), (near, bottom)])
    return from_pixels(corners, grid)


def native_extent(grid: GeoBox, *, margin_pixels: float = _MARGIN_PIXELS) -> Extent:
    """Return a box around a grid, in its own CRS."""
    points = _corners(grid, margin_pixels)
    return (*points.min(axis=0).tolist(), *points.max(axis=0).tolist())


def lonlat_extent(grid: GeoBox) -> Extent | None:
    """Return a box in degrees around a grid, or None if it cannot be located on Earth."""
    if grid.transform is None or grid.crs is None:
        return None
    bounds = lonlat_bounds(np.array([native_extent(grid)]), grid.crs)
    return None if bounds is None else tuple(bounds[0].tolist())


def footprint(grid: GeoBox) -> shapely.Geometry | None:
    """Return a polygon in degrees that holds a grid; None where the grid has no place on Earth."""
    if grid.transform is None or grid.crs is None:
        return None
    covers = lonlat_footprints(
        np.array([shapely.Polygon(_corners(grid, _MARGIN_PIXELS))]), grid.crs
    )
    return None if covers is None else antimeridian.cut(covers)[0]


def lonlat_footprints(polygons: Geometries, crs: str) -> Geometries | None:
    """Return polygons in degrees that hold the given ones; None where the CRS is not on Earth."""
    if same(crs, LONLAT):
        return polygons
    tolerances = _diagonals_degrees(shapely.bounds(polygons), crs) * _FOOTPRINT_TOLERANCE
    if (moved := lonlat_geometries(polygons, crs, tolerances)) is None:
        return None
    margins = np.nan_to_num(tolerances) + _FOOTPRINT_MARGIN_DEGREES
    return np.asarray(shapely.buffer(moved, margins, join_style="mitre"))


def lonlat_geometries(
    geometries: Geometries, crs: str, tolerance_degrees: Floats | float
) -> Geometries | None:
    """Return geometries in degrees, which may run past 180; None where the CRS is not on Earth.

    A geometry that cannot be reprojected within the tolerance is replaced by a box that holds it.
    """
    converter = conversion(crs, LONLAT)
    if converter is None or same(crs, LONLAT):
        return None if converter is None else geometries
    moved = converter.reproject(geometries, tolerance_degrees)
    failed = np.flatnonzero(shapely.is_missing(moved))
    failed = failed[np.isfinite(shapely.bounds(geometries[failed])[:, 0])]
    moved[failed] = shapely.box(*_sampled_bounds(shapely.bounds(geometries[failed]), converter).T)
    return moved


def lonlat_bounds(bounds: Floats, crs: str) -> Floats | None:
    """Return boxes in degrees that hold the given boxes; None where the CRS is not on Earth.

    A box that crosses the antimeridian runs on past 180.
    """
    converter = conversion(crs, LONLAT)
    if converter is None or same(crs, LONLAT):
        return None if converter is None else bounds
    tolerances = _diagonals_degrees(bounds, crs) * _BOX_TOLERANCE + FIELD_TOLERANCE_DEGREES
    straight = converter.edge_limits(bounds, tolerances) > shapes.diagonals(bounds)
    result = np.full_like(bounds, np.nan)
    for batch in shapes.batches(len(bounds), _BATCH_POINTS // 4):
        corners = converter.target.continuous(converter.unchecked(shapes.lattice(bounds[batch], 2)))
        result[batch] = shapes.boxes_around(corners, 0) + tolerances[batch, None] * _OUTWARD
    curved = ~straight & np.isfinite(bounds).all(axis=1)
    result[curved] = _sampled_bounds(bounds[curved], converter)
    return result


def _diagonals_degrees(bounds: Floats, crs: str) -> Floats:
    return shapes.diagonals(bounds) * (axes(crs).unit_m / axes(LONLAT).unit_m)


def _sampled_bounds(bounds: Floats, converter: Conversion) -> Floats:
    """Return boxes in degrees around boxes of any size, from points all over each of them."""
    result = np.empty_like(bounds)
    for batch in shapes.batches(len(bounds), _BATCH_POINTS // _BOX_SAMPLES**2):
        points = converter.target.continuous(
            converter.forward(shapes.lattice(bounds[batch], _BOX_SAMPLES))
        )
        # No place in a box is further from a sample than the samples are from each other.
        steps = shapes.differences(points, 1)
        result[batch] = shapes.boxes_around(points, 0) + np.hstack([-steps, steps])
    west, south, east, north = result.T
    all_longitudes = (south <= -90) | (north >= 90) | (east - west >= TURN_DEGREES)
    result[all_longitudes, ::2] = -180, 180
    result[:, 1::2] = result[:, 1::2].clip(-90, 90)
    # A box that lies partly off the Earth, such as a full disc, may reach anywhere.
    result[np.isnan(result).any(axis=1)] = _WORLD
    return result


class BoxIndex:
    """Finds the boxes that intersect an extent, using far less memory than an STRtree."""

    def __init__(self, bounds: Floats, *, degrees: bool) -> None:
        usable = np.flatnonzero(np.isfinite(bounds).all(axis=1))
        self._rows = usable[np.argsort(bounds[usable, 0])]
        self._west, self._south, self._east, self._north = bounds[self._rows].T.copy()
        self._reach = np.maximum.accumulate(self._east)
        self._degrees = degrees

    def query(self, extent: Extent) -> NDArray[np.int64]:
        """Return the sorted rows whose boxes intersect `extent`."""
        west, south, east, north = extent
        shifts = [0.0]
        # A grid may be labelled as geographic by mistake, and span thousands of turns.
        if self._degrees and len(self._rows) and east - west < 3 * TURN_DEGREES:
            shifts = antimeridian.shifts(
                (west, east), (self._west[0], self._reach[-1]), TURN_DEGREES
            )
        found = [self._rows[:0]]
        for shift in shifts:
            part = slice(
                np.searchsorted(self._reach, west + shift),
                np.searchsorted(self._west, east + shift, "right"),
            )
            overlaps = (self._east[part] >= west + shift) & (self._south[part] <= north)
            found.append(self._rows[part][overlaps & (self._north[part] >= south)])
        rows = np.sort(np.concatenate(found))
        return rows[np.diff(rows, prepend=-1) > 0]
