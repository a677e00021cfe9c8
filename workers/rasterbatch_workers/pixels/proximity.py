"""Finding the pixels that lie within a distance of others, for `near()`.

The pixels within a distance of one pixel form an ellipse, called the kernel here. It is the same
all over a grid whose map units are true to the ground, and otherwise varies from place to place.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rasterbatch_workers.core.arrays import Flags, Floats, Ints
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox, PixelWindow

MAX_REACH_PIXELS = 2000
# Map units count as true if they are off by less than this share, as in UTM and national grids.
# Six pixels of 10 m are then exactly 60 m, as users expect.
_TRUE_SCALE_TOLERANCE = 0.02
# A centre at exactly the given distance is within it, despite floating-point error.
_DISTANCE_TOLERANCE = 1e-9
_CELL_PIXELS = 64
_STEP_PIXELS = 0.25
_CYLINDRICAL = (
    "Mercator",
    "Popular Visualisation",
    "Equidistant Cylindrical",
    "Lambert Cylindrical",
)


class Reach(NamedTuple):
    """How many columns and rows a distance spans."""

    cols: int
    rows: int

    def around(self, rect: PixelWindow) -> PixelWindow:
        """Return the rectangle widened on every side. It may reach past the grid."""
        return PixelWindow(
            rect.col_off - self.cols,
            rect.row_off - self.rows,
            rect.width + 2 * self.cols,
            rect.height + 2 * self.rows,
        )


class Proximity:
    """Distances on the ground between the pixels of one grid."""

    def __init__(self, uri: str, grid: GeoBox, user: str = "near()") -> None:
        """Raises ObjectError, which names the `user`, if the grid has no georeferencing."""
        if grid.transform is None or grid.crs is None:
            detail = f"{user} measures metres, but the raster has no CRS or no geotransform"
            raise ObjectError(uri, Reason.UNSUITABLE, detail)
        self._uri, self._grid, self._cell_shape = uri, grid, _cell_shape(grid)

    @property
    def pixel_size_m(self) -> tuple[float, float]:
        """The width and height of a pixel on the ground, at the middle of the grid."""
        return _pixel_size_m(self._grid)

    def reach(self, rect: PixelWindow, metres: float) -> Reach:
        """Return how far around `rect` pixels can be within the distance of one of its pixels."""
        return self._reach(self._cells(rect)[1], metres)

    def widened(self, rects: Ints, metres: float) -> Ints:
        """Return rectangles widened on each side by a distance, rounded up to whole pixels."""
        steps = _map_steps(self._grid)[None]
        if self._cell_shape is not None:
            steps = _ground_steps(self._grid, rects[:, :2] + rects[:, 2:] / 2)
        pixels = np.linalg.norm(np.linalg.inv(steps), axis=2) * metres
        added = np.ceil(pixels * (1 - _DISTANCE_TOLERANCE)).clip(max=2**24).astype(np.int64)
        return np.asarray(rects + np.hstack([-added, 2 * added]))

    def within(
        self, passes: Flags, covered: PixelWindow, rect: PixelWindow, metres: float
    ) -> Flags:
        """Return which pixels of `rect` are within the distance of a pixel that passes.

        `passes` has the shape of `covered`, and no pixel outside it passes.
        """
        found = np.zeros((rect.height, rect.width), bool)
        if not passes.any():
            return found
        cells, steps = self._cells(rect)
        reach = self._reach(steps, metres)
        wide = reach.around(rect)
        shared = wide.intersection(covered)
        # A stretch of a row holds a passing pixel if the running counts at its ends differ. The
        # counts may wrap around, because no stretch is 65,536 pixels long.
        counts = np.zeros((wide.height, wide.width + 1), np.uint16)
        counts[:, 1:][shared.within(wide)] = passes[shared.within(covered)]
        np.cumsum(counts, axis=1, out=counts)
        for cell, kernel in _joined(cells, _kernels(steps, metres, reach.rows)):
            part, (_, rows, cols) = found[cell.within(rect)], cell.within(wide)
            for down, (start, stop) in enumerate(kernel.tolist(), -reach.rows):
                if start < stop:
                    shifted = counts[rows.start + down : rows.stop + down]
                    part |= (
                        shifted[:, cols.start + start : cols.stop + start]
                        != shifted[:, cols.start + stop : cols.stop + stop]
                    )
        return found

    def _cells(self, rect: PixelWindow) -> tuple[list[PixelWindow], Floats]:
        """Return the parts of `rect` that each have one kernel, and their `_ground_steps`.

        Cells are fixed on the grid, so a pixel's kernel does not depend on the rectangle.
        """
        if self._cell_shape is None:
            return [rect], _map_steps(self._grid)[None]
        height, width = self._cell_shape
        cells = [
            PixelWindow(left, top, width, height)
            for left in range(rect.col_off // width * width, rect.col_off + rect.width, width)
            for top in range(rect.row_off // height * height, rect.row_off + rect.height, height)
        ]
        centres = np.array(cells)[:, :2] + (width / 2, height / 2)
        return [cell.intersection(rect) for cell in cells], _ground_steps(self._grid, centres)

    def _reach(self, steps: Floats, metres: float) -> Reach:
        pixels_per_metre = np.linalg.norm(np.linalg.inv(steps), axis=2).max(axis=0)
        cols, rows = np.floor(pixels_per_metre * metres * (1 + 2 * _DISTANCE_TOLERANCE))
        if max(cols, rows) > MAX_REACH_PIXELS:
            detail = (
                f"the {metres:g} m of near() are {max(cols, rows):,.0f} of its pixels, and at most "
                f"{MAX_REACH_PIXELS:,} are allowed; give a shorter distance"
            )
            raise ObjectError(self._uri, Reason.UNSUITABLE, detail)
        return Reach(int(cols), int(rows))


def _kernels(steps: Floats, metres: float, rows: int) -> Ints:
    """Return the start and stop column of each cell's kernel, in each row from -`rows` on."""
    across, down = steps[:, :, 0, None], steps[:, :, 1, None] * np.arange(-rows, rows + 1)
    # Solve |across * column + down| = metres for the column.
    squared = (across**2).sum(axis=1)
    middle = -(across * down).sum(axis=1) / squared
    limit = (metres * (1 + _DISTANCE_TOLERANCE)) ** 2
    spare = middle**2 + (limit - (down**2).sum(axis=1)) / squared
    half = np.sqrt(np.maximum(spare, 0))
    ends = np.stack([np.ceil(middle - half), np.floor(middle + half) + 1], axis=2)
    return np.where((spare >= 0)[:, :, None], ends, 0).astype(np.int64)


def _joined(cells: list[PixelWindow], kernels: Ints) -> Iterator[tuple[PixelWindow, Ints]]:
    """Yield the cells with their kernels, joining cells below each other whose kernels agree."""
    runs = itertools.groupby(range(len(cells)), lambda n: (cells[n].col_off, kernels[n].tobytes()))
    for _, run in runs:
        numbers = list(run)
        height = sum(cells[number].height for number in numbers)
        yield cells[numbers[0]]._replace(height=height), kernels[numbers[0]]


@functools.lru_cache(maxsize=256)
def _cell_shape(grid: GeoBox) -> tuple[int, int] | None:
    """Return the height and width over which one kernel holds; None if map units are true."""
    from rasterbatch_workers.geometry import projection

    assert grid.crs is not None
    crs = projection.parse(grid.crs)
    if crs.geodetic_crs is None or not projection.has_inverse(grid.crs):
        return None
    method = crs.coordinate_operation.method_name if crs.coordinate_operation else ""
    if crs.is_geographic or method.startswith(_CYLINDRICAL):
        steps = _map_steps(grid)
        north_up = steps[0, 1] == steps[1, 0] == 0
        return (1, grid.width) if north_up else (_CELL_PIXELS, _CELL_PIXELS)
    samples = np.array(list(itertools.product((0, 0.5, 1), repeat=2))) * (grid.width, grid.height)
    scales = np.linalg.svdvals(_ground_steps(grid, samples) @ np.linalg.inv(_map_steps(grid)))
    is_true = np.abs(scales - 1).max() < _TRUE_SCALE_TOLERANCE
    return None if is_true else (_CELL_PIXELS, _CELL_PIXELS)


@functools.lru_cache(maxsize=256)
def _pixel_size_m(grid: GeoBox) -> tuple[float, float]:
    from rasterbatch_workers.geometry import projection

    sizes = np.linalg.norm(_map_steps(grid), axis=0)
    if _cell_shape(grid) is not None:
        crs = projection.parse(grid.crs)
        if crs.is_geographic and crs.ellipsoid:
            unit_m = crs.axis_info[0].unit_conversion_factor * crs.ellipsoid.semi_major_metre
            sizes *= unit_m / projection.axes(grid.crs).unit_m
        middle = np.array([[grid.width, grid.height]]) / 2
        scales = np.linalg.norm(_ground_steps(grid, middle)[0], axis=0) / sizes
        # The map's scale is rounded to steps, so that neighbouring tiles get the same size.
        step = math.log1p(_TRUE_SCALE_TOLERANCE)
        sizes *= np.exp(np.round(np.log(scales) / step) * step)
    return float(sizes[0]), float(sizes[1])


def _map_steps(grid: GeoBox) -> Floats:
    """Return the matrix that turns a step in columns and rows into metres on the map."""
    from rasterbatch_workers.geometry import projection

    return np.reshape(grid.transform or (), (2, 3))[:, :2] * projection.axes(grid.crs).unit_m


def _ground_steps(grid: GeoBox, points: Floats) -> Floats:
    """Return, at each point, the matrix that turns a step in pixels into metres east and north.

    Off the Earth, the map's own units are used.
    """
    from rasterbatch_workers.geometry import projection

    geodetic = projection.parse(grid.crs).geodetic_crs
    assert geodetic is not None
    conversion, ellipsoid = projection.conversion(grid.crs, geodetic.to_wkt()), geodetic.get_geod()
    if conversion is None or ellipsoid is None:
        return np.broadcast_to(_map_steps(grid), (len(points), 2, 2))
    moves = np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]]) * _STEP_PIXELS
    on_map = projection.from_pixels((moves[:, None] + points).reshape(-1, 2), grid)
    degrees = np.degrees(geodetic.axis_info[0].unit_conversion_factor)
    lon, lat = np.multiply(conversion.transformer.transform(*on_map.T), degrees)
    count = len(points)
    azimuths, _, lengths = ellipsoid.inv(
        np.tile(lon[:count], 4), np.tile(lat[:count], 4), lon[count:], lat[count:]
    )
    with np.errstate(invalid="ignore"):
        angles = np.radians(azimuths)
        moved = (np.array([np.sin(angles), np.cos(angles)]) * lengths).reshape(2, 4, count)
        steps = (moved[:, :2] - moved[:, 2:]).transpose(2, 0, 1) / (2 * _STEP_PIXELS)
        known = np.abs(np.linalg.det(steps)) > 0
    return np.where(known[:, None, None], steps, _map_steps(grid))
