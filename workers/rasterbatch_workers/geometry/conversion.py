"""Converting points and geometries between CRSs, and detecting where that is unreliable.

An edge that is straight in its own CRS is a curve in another. Where the conversion is smooth, extra
vertices approximate the curve. They do not help at a pole, at the limit of a projection, or at a
cut: a line along which the map is torn, so that neighbouring places get distant coordinates. A
geometry near one of those is left to the caller.
"""

from dataclasses import dataclass

import numpy as np
import pyproj
import shapely

from rasterbatch_workers.core.arrays import Floats, Ints, group_starts
from rasterbatch_workers.geometry import antimeridian, shapes
from rasterbatch_workers.geometry.shapes import Geometries

EARTH_RADIUS_M = 6_378_137
# PROJ may choose different datum shifts there and back, which differ by hundreds of metres.
_ROUND_TRIP_M = 1000
# Five points in a row give one fourth difference, which is close to zero along a smooth curve and
# at least as large as any jump between two of the points.
SMOOTHNESS_SAMPLES = 5
_GROUPS_ACROSS = (1, 16, 256)
_BATCH_BOXES = 2**14


@dataclass(frozen=True, slots=True)
class Axes:
    """What the coordinates of a CRS measure."""

    unit_m: float
    """The length of one unit; along the equator, if the unit is an angle."""
    turn: float | None
    """The units in a full turn of longitude; None unless the CRS is geographic."""
    map_width: float | None = None
    """The width of a map that repeats sideways, such as Web Mercator; None for any other."""

    def near(self, points: Floats, x: Floats | float) -> Floats:
        """Return the same places, with any longitude within half a turn of `x`."""
        if self.turn is None:
            return points
        return np.stack([antimeridian.nearest(points[..., 0], x, self.turn), points[..., 1]], -1)

    def continuous(self, lattices: Floats) -> Floats:
        """Return the lattices with longitudes unwrapped, so none jumps at the antimeridian."""
        return self.near(lattices, np.fmax.reduce(lattices[..., 0], axis=(1, 2), keepdims=True))

    def distances_m(self, points: Floats, others: Floats) -> Floats:
        """Return roughly how far apart pairs of nearby points are."""
        steps = self.near(others, points[..., 0]) - points
        if self.turn is not None:
            steps[..., 0] *= np.cos(points[..., 1] * 2 * np.pi / self.turn)
        elif self.map_width is not None:
            steps[..., 0] = antimeridian.nearest(steps[..., 0], 0, self.map_width)
        return shapes.lengths(steps) * self.unit_m


@dataclass(frozen=True, slots=True)
class Conversion:
    """A transformation from a source CRS to a target CRS, and its inverse."""

    transformer: pyproj.Transformer
    source: Axes
    target: Axes

    def unchecked(self, points: Floats, direction: str = "FORWARD") -> Floats:
        """Return what PROJ makes of the points, with NaN where PROJ reports an error."""
        x, y = points.reshape(-1, 2).T
        x, y = self.transformer.transform(x, y, direction=direction)
        moved = np.column_stack([x, y])
        moved[~(np.isfinite(x) & np.isfinite(y))] = np.nan
        return moved.reshape(points.shape)

    def forward(self, points: Floats) -> Floats:
        """Convert points from source to target; NaN for any outside the domain of either CRS.

        Outside its domain a projection often gives the coordinates of some other place instead of
        an error, so each point is checked by converting it back.
        """
        moved = self.unchecked(points)
        errors_m = self.source.distances_m(points, self.unchecked(moved, "INVERSE"))
        return np.where((errors_m <= _ROUND_TRIP_M)[..., None], moved, np.nan)

    def backward(self, points: Floats, *, slack_m: float) -> Floats:
        """Convert points from target to source, allowing a round-trip error of `slack_m`.

        The allowance is never less than that of `forward`.
        """
        moved = self.unchecked(points, "INVERSE")
        errors_m = self.target.distances_m(points, self.unchecked(moved))
        return np.where((errors_m <= max(slack_m, _ROUND_TRIP_M))[..., None], moved, np.nan)

    def reproject(self, geometries: Geometries, tolerance: Floats | float) -> Geometries:
        """Return geometries in the target CRS, or None for any where conversion is not smooth.

        Edges get the vertices that keep them within `tolerance`, in the target's units, of their
        true course. Longitudes run on past the antimeridian instead of around the world.
        """
        boxes = shapely.bounds(geometries)
        limits = self.edge_limits(boxes, tolerance)
        result: Geometries = np.where(limits > 0, geometries, np.array(None))
        long = (limits > 0) & (limits < shapes.diagonals(boxes))
        result[long] = shapely.segmentize(result[long], limits[long])
        points, owner = shapely.get_coordinates(result, return_index=True)
        moved = self.unchecked(points)
        if self.target.turn is not None:
            firsts = group_starts(owner)
            first_x = np.repeat(moved[firsts, 0], np.diff(firsts, append=len(owner)))
            moved = self.target.near(moved, first_x)
        lost = owner[np.isnan(moved[:, 0])]
        if len(lost):
            result[lost], moved = None, moved[~np.isin(owner, lost)]
        shapely.set_coordinates(result, moved)
        # Two edges that are closer together than the tolerance may now cross.
        crossed = np.flatnonzero(long)[~shapely.is_valid(result[long])]
        result[crossed] = shapely.make_valid(
            result[crossed], method="structure", keep_collapsed=False
        )
        return result

    def edge_limits(self, boxes: Floats, tolerance: Floats | float) -> Floats:
        """Return how long an edge in each box may be and still stay straight within `tolerance`.

        The limit is 0 where the conversion is not smooth. Neighbouring boxes are first examined
        together, so that any number of small fields costs only a few points.
        """
        tolerances = np.broadcast_to(tolerance, len(boxes))
        limits, diagonals = np.zeros(len(boxes)), shapes.diagonals(boxes)
        pending = np.flatnonzero(np.isfinite(diagonals))
        for across in _GROUPS_ACROSS:
            if len(pending) <= across:
                break
            groups, group = _grouped(boxes[pending], across)
            found = _limits(self._distortion(groups)[group], tolerances[pending])
            resolved = found > diagonals[pending]
            limits[pending[resolved]] = found[resolved]
            pending = pending[~resolved]
        limits[pending] = _limits(self._distortion(boxes[pending]), tolerances[pending])
        return limits

    def _distortion(self, boxes: Floats) -> Floats:
        """Return the largest jump and the largest second derivative in each box, or NaN."""
        result = np.empty((len(boxes), 2))
        for batch in shapes.batches(len(boxes), _BATCH_BOXES):
            # A derivative needs some width to be measured across.
            sizes = boxes[batch, 2:] - boxes[batch, :2]
            least = np.maximum(sizes.max(axis=1, keepdims=True) / 8, 1 / self.source.unit_m)
            padding = np.maximum(least - sizes, 0) / 2
            given = shapes.lattice(
                boxes[batch] + np.hstack([-padding, padding]), SMOOTHNESS_SAMPLES
            )
            moved = self.target.continuous(self.forward(given))
            dx, dy = np.maximum(sizes, least).T / (SMOOTHNESS_SAMPLES - 1)
            seconds = (
                np.diff(moved, 2, 2),
                np.diff(moved, 2, 1),
                np.diff(np.diff(moved, 1, 1), 1, 2),
            )
            xx, yy, xy = (shapes.lengths(second).max(axis=(1, 2)) for second in seconds)
            jumps = shapes.lengths(shapes.differences(moved, 4))
            if self.target.turn is not None:
                # Near half a turn, a longitude could be unwrapped to the wrong side.
                jumps[np.ptp(moved[..., 0], axis=(1, 2)) > 0.45 * self.target.turn] = np.nan
            curvatures = np.maximum(xx / dx / dx, yy / dy / dy) + xy / dx / dy
            result[batch] = np.column_stack([jumps, curvatures])
        return result


def _limits(distortion: Floats, tolerances: Floats) -> Floats:
    jumps, curvatures = distortion.T
    # A chord of length L strays by at most curvature * L**2 / 8. Half of the tolerance is held
    # back, because the curvature was only sampled.
    limits = np.sqrt(4 * tolerances / np.maximum(curvatures, 1e-100))
    return np.asarray(np.where(jumps <= tolerances, limits, 0))


def _grouped(boxes: Floats, across: int) -> tuple[Floats, Ints]:
    """Return the boxes around at most `across` x `across` groups, and the group of each box."""
    corners = boxes[:, :2] - boxes[:, :2].min(axis=0)
    col, row = (corners / max(corners.max(), 1e-100) * (across - 0.5)).astype(np.int64).T
    key = row * across + col
    used = np.bincount(key) > 0
    group = (np.cumsum(used) - 1)[key]
    sides = np.repeat([[np.inf], [np.inf], [-np.inf], [-np.inf]], used.sum(), axis=1)
    for side, extreme in enumerate((np.minimum, np.minimum, np.maximum, np.maximum)):
        extreme.at(sides[side], group, boxes[:, side])
    return sides.T, group
