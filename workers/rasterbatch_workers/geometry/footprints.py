"""Which fields a scene's footprint reaches, and which it holds whole.

Under `--per`, the planner and the workers must agree on both, whichever other fields and scenes
they are looking at. Otherwise a daily run and a clean run would choose different scenes.
"""

import functools

import numpy as np
import shapely

from rasterbatch_workers.core.arrays import Flags, Floats
from rasterbatch_workers.core.windows import Rows, Windows
from rasterbatch_workers.geometry import antimeridian, projection
from rasterbatch_workers.geometry.antimeridian import TURN_DEGREES
from rasterbatch_workers.geometry.projection import BoxIndex

_METRES_PER_DEGREE = 110_000
# A catalogue's footprint is simplified, and often lies a few pixels inside the raster's data.
_FOOTPRINT_ERROR_M = 60
_BOXES_AT_ONCE = 2**16
_INNER_SHARES = (0.99, 0.9, 0.7)


class FieldFootprints:
    """Relates footprints, which are shapes in degrees cut at the antimeridian, to the fields."""

    def __init__(self, windows: Windows, reach_m: float) -> None:
        """`reach_m` is how far around a field the task reads. The fields need a CRS on Earth."""
        assert windows.geometries is not None
        assert windows.crs is not None
        self._geometries, self._crs = windows.geometries, windows.crs
        boxes = projection.lonlat_bounds(windows.geometries.bounds, windows.crs)
        assert boxes is not None
        turns = np.floor((boxes[:, 0] + 180) / TURN_DEGREES) * TURN_DEGREES
        self._boxes: Floats = boxes - turns[:, None] * (1, 0, 1, 0)
        self._reach_degrees = (reach_m + _FOOTPRINT_ERROR_M) / _METRES_PER_DEGREE

    def longitudes(self, rows: Rows) -> Floats:
        """Return the longitude from -180 to 180 at which the local day of each field is taken."""
        middles = self._boxes[rows, ::2].mean(axis=1)
        return np.asarray((middles + 180) % TURN_DEGREES - 180)

    def reached(self, footprint: shapely.Geometry, rows: Rows | None = None) -> Rows:
        """Return the sorted fields, of `rows` or of all, whose surroundings touch a footprint."""
        if rows is None:
            parts = shapely.bounds(shapely.get_parts(footprint)).tolist()
            rows = np.unique(
                np.concatenate([np.zeros(0, np.int64), *map(self._index.query, parts)])
            )
        boxes = self._widened(self._boxes[rows])
        touches = _within(boxes, _inner_box(footprint))
        touches[~touches] = _test(shapely.intersects, _repeated(footprint, boxes), boxes[~touches])
        return rows[touches]

    def held(self, footprint: shapely.Geometry, rows: Rows) -> Flags:
        """Return which of some fields lie wholly within a footprint."""
        boxes = self._boxes[rows]
        holds = _within(boxes, _inner_box(footprint))
        holds[~holds] = _test(shapely.covers, _repeated(footprint, boxes), boxes[~holds])
        unsure = np.flatnonzero(~holds)
        for first, fields in self._geometries.batches(rows[unsure]):
            moved = projection.lonlat_geometries(
                fields, self._crs, projection.FIELD_TOLERANCE_DEGREES
            )
            assert moved is not None
            holds[unsure[first : first + len(fields)]] = shapely.covers(
                footprint, antimeridian.cut(moved)
            )
        return holds

    @functools.cached_property
    def _index(self) -> BoxIndex:
        return BoxIndex(self._widened(self._boxes), degrees=True)

    def _widened(self, boxes: Floats) -> Floats:
        latitudes = np.abs(boxes[:, 1::2]).max(axis=1, initial=0) + self._reach_degrees
        across = self._reach_degrees / np.cos(np.radians(latitudes.clip(0, 89.9)))
        margins = np.column_stack([across, np.full(len(boxes), self._reach_degrees)])
        return boxes + np.hstack([-margins, margins])


def _repeated(footprint: shapely.Geometry, boxes: Floats) -> shapely.Geometry:
    """Return a prepared footprint, with its copies beyond the antimeridian if a box lies there."""
    if (boxes[:, 0] < -180).any() or (boxes[:, 2] > 180).any():
        footprint = antimeridian.repeated(footprint, -TURN_DEGREES, 2 * TURN_DEGREES)
    shapely.prepare(footprint)
    return footprint


def _inner_box(footprint: shapely.Geometry) -> Floats:
    """Return a large box within a footprint, or one of NaN. Most fields then need no other test."""
    bounds = shapely.bounds(footprint)
    middle = np.tile((bounds[:2] + bounds[2:]) / 2, 2)
    boxes = middle + np.outer(_INNER_SHARES, bounds - middle)
    inside = boxes[shapely.covers(footprint, shapely.box(*boxes.T))]
    return np.asarray(inside[0]) if len(inside) else np.full(4, np.nan)


def _within(boxes: Floats, outer: Floats) -> Flags:
    return np.asarray(((boxes[:, :2] >= outer[:2]) & (boxes[:, 2:] <= outer[2:])).all(axis=1))


def _test(predicate: np.ufunc, footprint: shapely.Geometry, boxes: Floats) -> Flags:
    batches = np.split(boxes, range(_BOXES_AT_ONCE, len(boxes), _BOXES_AT_ONCE))
    return np.concatenate([predicate(footprint, shapely.box(*each.T)) for each in batches])
