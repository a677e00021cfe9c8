"""Moving geometries between coordinate systems, across the antimeridian too."""

import functools
from typing import Any

import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray

from rasterbatch_workers.readers.raster import Grid

LONLAT = "OGC:CRS84"
Geometries = NDArray[np.object_]
Floats = NDArray[np.float64]
Extent = tuple[float, float, float, float]
_EDGE_POINTS = 16
# Covers the curve of an edge between two of its points.
_MARGIN_PIXELS = 0.25
_CHUNK = 2**16
# In a projection's units, less than the width of a world map anywhere but at its poles.
_TORN_WIDTH = 1e6


@functools.lru_cache(maxsize=1024)
def parse(crs: str) -> pyproj.CRS:
    return pyproj.CRS(crs)


@functools.lru_cache(maxsize=1024)
def same(one: str | None, other: str | None) -> bool:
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
def in_degrees(crs: str | None) -> bool:
    return crs is not None and parse(crs).is_geographic


@functools.lru_cache(maxsize=1024)
def transformer(source: str | None, target: str | None) -> pyproj.Transformer | None:
    """Return the way from one CRS to another, or None where there is none."""
    if source is None or target is None:
        return None
    try:
        return pyproj.Transformer.from_crs(parse(source), parse(target), always_xy=True)
    except pyproj.exceptions.ProjError:
        return None


def reproject(geometries: Geometries, source: str, target: str) -> Geometries:
    """Return the geometries in `target`, vertex by vertex; None for any that it cannot hold.

    In degrees, one that crosses the antimeridian runs on past 180 instead of around the world.
    """
    way = transformer(source, target)
    if way is None or same(source, target):
        return geometries
    if in_degrees(source) and not in_degrees(target):
        geometries = cut_at_antimeridian(geometries)
    moved: Geometries = shapely.transform(geometries, way.transform, interleaved=False)
    bounds = shapely.bounds(moved)
    finite = np.isfinite(bounds).all(axis=1)
    moved[~finite] = None
    if in_degrees(target):
        with np.errstate(invalid="ignore"):
            wrapped = finite & (bounds[:, 2] - bounds[:, 0] > 350)
            if in_degrees(source):
                wrapped &= np.ptp(shapely.bounds(geometries)[:, ::2], axis=1) < 180
        moved[wrapped] = shapely.transform(
            moved[wrapped], lambda x, y: (x % 360, y), interleaved=False
        )
    else:
        wide = np.flatnonzero(finite)[np.ptp(bounds[finite, ::2], axis=1) > _TORN_WIDTH]
        torn = [index for index in wide if _is_torn(geometries[index], way)]
        if torn and transformer(source, LONLAT):
            moved[torn] = _on_world_map(reproject(geometries[torn], source, LONLAT), target)
    return moved


def _is_torn(geometry: shapely.Geometry, way: pyproj.Transformer) -> bool:
    """Return whether an edge jumps across the map, so that its middle lands beside one end."""
    points = shapely.get_coordinates(geometry)
    ends, _ = way.transform(*points.T)
    middles, _ = way.transform(*(points[:-1] + points[1:]).T / 2)
    widths = np.abs(np.diff(ends))
    nearest = np.minimum(np.abs(middles - ends[:-1]), np.abs(middles - ends[1:]))
    return bool(((widths > _TORN_WIDTH) & (nearest < widths / 10)).any())


def _on_world_map(lonlat: Geometries, crs: str) -> Geometries:
    """Return geometries in `crs`, cut at the meridian opposite its central one."""
    system: Any = parse(crs)
    while system.is_bound or system.is_compound:
        system = system.sub_crs_list[0] if system.is_compound else system.source_crs
    parameters = system.coordinate_operation.params if system.coordinate_operation else []
    centre = next((each.value for each in parameters if each.name.startswith("Longitude")), 0)
    way = transformer(LONLAT, crs)
    assert way

    def project(x: Floats, y: Floats) -> tuple[Floats, Floats]:
        # PROJ may put a point of that meridian itself on either edge.
        return way.transform(x.clip(-180 + 1e-9, 180 - 1e-9) + centre, y)

    cut = cut_at_antimeridian(shifted(lonlat, -centre))
    return np.asarray(shapely.transform(cut, project, interleaved=False))


def cut_at_antimeridian(geometries: Geometries) -> Geometries:
    """Return geometries in degrees with every part between -180 and 180."""
    bounds = shapely.bounds(geometries)
    beyond = np.flatnonzero((bounds[:, 0] < -180) | (bounds[:, 2] > 180))
    cut = geometries.copy()
    for index in beyond:
        geometry = shapely.make_valid(cut[index : index + 1])
        copies = np.concatenate([shifted(geometry, turn) for turn in (-360, 0, 360)])
        parts = shapely.get_parts(shapely.intersection(copies, shapely.box(-180, -91, 180, 91)))
        same_kind = shapely.get_dimensions(parts) == shapely.get_dimensions(geometry)
        cut[index] = shapely.union_all(parts[same_kind & ~shapely.is_empty(parts)])
    return cut


def shifted(geometries: Geometries, degrees: float) -> Geometries:
    move = np.array([degrees, 0])
    return np.asarray(shapely.transform(geometries, lambda points: points + move))


def outline(grid: Grid) -> Floats:
    """Return points around a grid, in its own coordinates."""
    a, b, c, d, e, f = grid.transform or (1, 0, 0, 0, 1, 0)
    along = np.arange(4 * _EDGE_POINTS) / _EDGE_POINTS
    right, bottom, near = grid.width + _MARGIN_PIXELS, grid.height + _MARGIN_PIXELS, -_MARGIN_PIXELS
    col = np.interp(along, range(5), [near, right, right, near, near])
    row = np.interp(along, range(5), [near, near, bottom, bottom, near])
    return np.column_stack([a * col + b * row + c, d * col + e * row + f])


def native_extent(grid: Grid) -> Extent:
    points = outline(grid)
    return (*points.min(axis=0).tolist(), *points.max(axis=0).tolist())


def lonlat_extent(grid: Grid) -> Extent | None:
    """Return a box around a grid, with east past 180 if it crosses; None where it has no place."""
    way = transformer(grid.crs, LONLAT) if grid.transform else None
    if way is None:
        return None
    if not np.isfinite(way.transform(*outline(grid).T)).all():
        return -180, -90, 180, 90  # A full disc or a world map: its corners lie in space.
    west, south, east, north = way.transform_bounds(*native_extent(grid), densify_pts=_EDGE_POINTS)
    if west > east:
        east += 360
    # Longitudes wrap, so a grid that spans the world can look like a sliver; its centre shows it.
    centre, _ = way.transform(*outline(grid).mean(axis=0))
    if (centre - west) % 360 > east - west:
        west, east = -180, 180
    return west, south, east, north


def footprint(grid: Grid) -> shapely.Geometry | None:
    """Return the ground that a grid covers, in longitude and latitude, or None."""
    extent = lonlat_extent(grid)
    way = transformer(grid.crs, LONLAT)
    if extent is None or way is None:
        return None
    west, _, east, _ = extent
    shape = shapely.box(*extent)
    if east - west < 90:
        x, y = way.transform(*outline(grid).T)
        shape = shapely.Polygon(np.column_stack([(x - west + 90) % 360 + west - 90, y]))
    return cut_at_antimeridian(np.array([shape]))[0]


def lonlat_bounds(bounds: Floats, crs: str) -> Floats | None:
    """Return boxes in degrees that hold the given boxes; None where the CRS is not on Earth."""
    way = transformer(crs, LONLAT)
    if way is None or same(crs, LONLAT):
        return None if way is None else bounds
    result = np.empty_like(bounds)
    for start in range(0, len(bounds), _CHUNK):
        boxes = bounds[start : start + _CHUNK]
        x, y = way.transform(boxes[:, [0, 2, 2, 0]], boxes[:, [1, 1, 3, 3]])
        with np.errstate(invalid="ignore"):
            x = np.where((np.ptp(x, axis=1) > 350)[:, None], x % 360, x)
            # Edges bow outward by a share that grows with their length.
            size = np.maximum(np.ptp(x, axis=1), np.ptp(y, axis=1))
            margin = size * np.minimum(1, size / 50)
            lows = [x.min(axis=1) - margin, y.min(axis=1) - margin]
            highs = [x.max(axis=1) + margin, y.max(axis=1) + margin]
        result[start : start + _CHUNK] = np.column_stack(lows + highs)
    # A box whose corners have no place on Earth may still hold a field that has.
    result[np.isfinite(bounds[:, 0]) & ~np.isfinite(result).all(axis=1)] = -180, -90, 180, 90
    return result


def to_pixels(geometries: Geometries, grid: Grid) -> Geometries:
    """Return geometries of the grid's CRS in columns and rows."""
    a, b, c, d, e, f = grid.transform or (1, 0, 0, 0, 1, 0)

    def convert(x: Floats, y: Floats) -> tuple[Floats, Floats]:
        x, y = x - c, y - f
        if b == d == 0:
            return x / a, y / e  # Exact for round numbers, so edges on pixel centres stay there.
        determinant = a * e - b * d
        return (e * x - b * y) / determinant, (a * y - d * x) / determinant

    return np.asarray(shapely.transform(geometries, convert, interleaved=False))


class BoxIndex:
    """Finds the boxes that meet an extent, in a fraction of the memory of a tree of geometries."""

    def __init__(self, bounds: Floats, *, degrees: bool) -> None:
        usable = np.flatnonzero(np.isfinite(bounds).all(axis=1))
        self._rows = usable[np.argsort(bounds[usable, 0])]
        self._west, self._south, self._east, self._north = bounds[self._rows].T.copy()
        self._reach = np.maximum.accumulate(self._east)
        self._turns = (-360, 0, 360) if degrees else (0,)

    def query(self, extent: Extent) -> NDArray[np.int64]:
        """Return the sorted rows whose boxes meet `extent`."""
        west, south, east, north = extent
        found = []
        for turn in self._turns:
            part = slice(
                np.searchsorted(self._reach, west + turn),
                np.searchsorted(self._west, east + turn, "right"),
            )
            meets = (self._east[part] >= west + turn) & (self._south[part] <= north)
            found.append(self._rows[part][meets & (self._north[part] >= south)])
        rows = np.sort(np.concatenate(found))
        return rows[np.diff(rows, prepend=-1) > 0]
