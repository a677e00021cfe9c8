"""A quadtree of a grid's pixels, which records where each cell lies in the CRS of the fields.

A cell is a square of pixels, stored as (column, row, side). Its side is a power of two.
"""

import functools

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import Flags, Floats
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.geometry import antimeridian, projection, shapes
from rasterbatch_workers.geometry.conversion import SMOOTHNESS_SAMPLES, Conversion
from rasterbatch_workers.geometry.shapes import Extent, Geometries

# The pixels of a cell of this side are examined one by one.
LEAF_SIDE = 4
_FIRST_CELLS_ACROSS = 32
_JUMP_PIXELS = 0.02
# The edge of a world map belongs to both of its sides, so samples stay just within the grid.
_INSET_PIXELS = 1e-6
_BATCH_CELLS = 2**12
_QUARTERS = np.array([[0, 0, 1], [1, 0, 1], [0, 1, 1], [1, 1, 1]]) / 2


def quartered(cells: Floats) -> Floats:
    """Return the four quarters of each cell, one cell after another."""
    corners = cells * (1, 1, 0)
    return np.asarray(corners[:, None] + cells[:, None, 2:] * _QUARTERS).reshape(-1, 3)


class Mesh:
    """Covers the part of a grid that is on the Earth with cells.

    A cell is smooth if the conversion to the fields' CRS is continuous across it, so that a few
    samples show where all its pixels lie. A cell that contains a cut, a pole or the edge of the
    Earth is split down to `LEAF_SIDE`. The cost is therefore proportional to the length of those
    lines, not to the area of the grid.
    """

    def __init__(self, grid: GeoBox, conversion: Conversion) -> None:
        self.grid, self.conversion = grid, conversion
        self._size = np.array([grid.width, grid.height], np.float64)
        self._middle_x = float(projection.from_pixels(self._size / 2, grid)[0])
        self._slack_m = projection.pixel_size(grid) * conversion.target.unit_m / 2
        smooth, rough = self._divide()
        # These samples are half a pixel apart, so every pixel's centre is among them.
        rough_boxes = self._boxes(rough, samples=2 * LEAF_SIDE + 1, margin=0.5)
        self._cells = np.concatenate([smooth, rough])
        self._tree = shapely.STRtree(np.concatenate([self.boxes(smooth), rough_boxes]))

    def to_source(self, pixels: Floats) -> Floats:
        """Return columns and rows in the fields' CRS; NaN for a place off the Earth."""
        points = projection.from_pixels(pixels, self.grid)
        return self.conversion.source.near(
            self.conversion.backward(points, slack_m=self._slack_m), 0
        )

    def to_pixels(self, points: Floats) -> Floats:
        """Return points of the fields' CRS as columns and rows; NaN where conversion fails."""
        moved = self.conversion.forward(points)
        if period := projection.period(self.grid):
            moved[..., 0] = antimeridian.nearest(moved[..., 0], self._middle_x, period)
        return projection.to_pixels(moved, self.grid)

    def sample(self, cells: Floats, samples: int) -> Floats:
        """Return a lattice of points across each cell, in the fields' CRS."""
        return self._sample(np.hstack([cells[:, :2], cells[:, :2] + cells[:, 2:]]), samples)

    def boxes(self, cells: Floats) -> Geometries:
        """Return a box in the fields' CRS around each smooth cell."""
        return self._boxes(cells, samples=3, margin=0.125)

    def split(self, cells: Floats) -> Floats:
        """Return those quarters of the cells that lie on the grid."""
        quarters = quartered(cells)
        return quarters[(quarters[:, :2] < self._size).all(axis=1)]

    @functools.cached_property
    def extent(self) -> Extent:
        """The box in the fields' CRS that holds every sample of the grid."""
        west, south, east, north = shapely.total_bounds(self._tree.geometries).tolist()
        turn = self.conversion.source.turn
        if turn is not None and max(-west, east) >= turn / 2:
            west, east = -turn, turn
        return west, south, east, north

    def cells_near(self, geometry: shapely.Geometry) -> Floats:
        """Return the cells whose bounding boxes intersect a geometry."""
        return np.asarray(self._cells[np.sort(self._tree.query(geometry, "intersects"))])

    def may_touch(self, geometries: Geometries) -> Flags:
        """Return which geometries come near a cell, going by their bounding boxes."""
        near = np.zeros(len(geometries), bool)
        if not len(self._cells):
            return near
        boxes, turn = shapely.envelope(geometries), self.conversion.source.turn
        span = tuple(shapely.total_bounds(boxes)[::2])
        for shift in antimeridian.shifts(span, self.extent[::2], turn) if turn else [0.0]:
            moved = antimeridian.shifted(boxes, shift)
            for batch in shapes.batches(len(boxes), _BATCH_CELLS // 16):
                near[batch][self._tree.query(moved[batch])[0]] = True
        return near

    def _sample(self, rects: Floats, samples: int) -> Floats:
        pixels = shapes.lattice(rects, samples).clip(_INSET_PIXELS, self._size - _INSET_PIXELS)
        return self.conversion.source.continuous(self.to_source(pixels))

    def _boxes(self, cells: Floats, *, samples: int, margin: float) -> Geometries:
        bounds = np.empty((len(cells), 4))
        for batch in shapes.batches(len(cells), _BATCH_CELLS):
            bounds[batch] = shapes.boxes_around(self.sample(cells[batch], samples), margin)
        # A box without an area is an invalid polygon.
        least = 1e-3 / self.conversion.source.unit_m
        return np.asarray(shapely.box(*(bounds[:, :2] - least).T, *(bounds[:, 2:] + least).T))

    def _divide(self) -> tuple[Floats, Floats]:
        """Return the smooth cells, and the cells of the smallest side that are not smooth."""
        side = max(LEAF_SIDE, 2 ** np.ceil(np.log2(self._size.max() / _FIRST_CELLS_ACROSS)))
        col, row = np.meshgrid(*(np.arange(0, length, side) for length in self._size))
        cells = np.column_stack([col.ravel(), row.ravel(), np.full(col.size, side)])
        found = []
        while True:
            smooth, on_earth = np.empty((2, len(cells)), bool)
            for batch in shapes.batches(len(cells), _BATCH_CELLS):
                smooth[batch], on_earth[batch] = self._examine(cells[batch])
            found.append(cells[smooth])
            cells = cells[on_earth & ~smooth]
            if not len(cells) or cells[0, 2] <= LEAF_SIDE:
                return np.concatenate(found), cells
            cells = self.split(cells)

    def _examine(self, cells: Floats) -> tuple[Flags, Flags]:
        """Return which cells are smooth, and which may hold a part of the Earth."""
        # The samples extend past the cell. Otherwise the curved edge of the Earth could enter the
        # cell between two samples and go unnoticed.
        spans = np.minimum(2 * cells[:, 2:], self._size)
        corners = np.clip(cells[:, :2] - cells[:, 2:] / 2, 0, self._size - spans)
        points = self._sample(np.hstack([corners, corners + spans]), SMOOTHNESS_SAMPLES)
        step_pixels = spans.max(axis=1, keepdims=True) / (SMOOTHNESS_SAMPLES - 1)
        allowed = _JUMP_PIXELS * shapes.differences(points, 1) / step_pixels
        smooth = (shapes.differences(points, 4) <= allowed).all(axis=1)
        return smooth, np.isfinite(points).any(axis=(1, 2, 3))


@functools.lru_cache(maxsize=4)
def mesh_of(grid: GeoBox, crs: str) -> Mesh:
    """Return the mesh of a grid for fields in `crs`, which objects on the same grid share."""
    conversion = projection.conversion(crs, grid.crs)
    assert conversion is not None
    return Mesh(grid, conversion)
