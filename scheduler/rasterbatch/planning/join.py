"""Joining fields to footprints, so that an object that no field touches is never opened."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from numpy.typing import NDArray

from rasterbatch.planning.pairing import Pairing
from rasterbatch_workers.core.arrays import Ints, ragged_range
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.windows import FieldJoin
from rasterbatch_workers.geometry import antimeridian, projection
from rasterbatch_workers.geometry.conversion import EARTH_RADIUS_M
from rasterbatch_workers.geometry.shapes import Geometries

# Past this many pairs of footprint and field, windows are counted on a sample of the fields.
MAX_EXACT_PAIRS = 5_000_000
_PROBES = 100
# The whole join is sent to every worker. With more footprints than this, it is cheaper for each
# worker to search the fields itself.
_MAX_KEPT_FOOTPRINTS = 100_000
_BOXES_AT_ONCE = 1024
# A catalog's footprint often lies a little inside its raster, so each footprint's box is widened by
# this fraction of its size.
_BOX_MARGIN = 0.02
_TOUCHING_DEGREES = 1e-12


def in_lonlat(geometries: Geometries, crs: str | None) -> Geometries | None:
    """Return the fields in longitude and latitude, or None if their CRS cannot be converted.

    A field whose exact outline in degrees is uncertain is replaced by a box that contains it.
    """
    if crs is None:
        return None
    moved = projection.lonlat_geometries(geometries, crs, projection.FIELD_TOLERANCE_DEGREES)
    if moved is None:
        return None
    ellipsoid = projection.parse(crs).ellipsoid
    if ellipsoid and ellipsoid.semi_major_metre != EARTH_RADIUS_M:
        # Workers transform from an older datum straight to the raster's, not through WGS 84, so
        # their positions can differ slightly from these. Allow a margin.
        moved = shapely.box(*(shapely.bounds(moved) + projection.DATUM_MARGINS).T)
    return antimeridian.cut(moved)


class Joined(NamedTuple):
    """The result of joining fields to a column of footprints."""

    counts: Ints
    """How many fields touch each footprint, or the number of fields for a null footprint.

    Counts may be estimated from a sample, but a count of zero is always exact.
    """
    join: FieldJoin | None
    """None where it would be too large to keep."""
    footprints: NDArray[np.int32]
    """The row of each footprint in `join`."""


def fields_to_footprints(footprints: pa.ChunkedArray, fields: Geometries) -> Joined:
    """Join fields to footprints, looking up each distinct footprint only once."""
    shapes, shape_of = _distinct(footprints)
    tree = shapely.STRtree(fields)
    probes = shapes[:: max(1, len(shapes) // _PROBES)]
    pairs = sum(len(tree.query(probe)) for probe in probes) * len(shapes) / len(probes)
    stride = int(pairs // MAX_EXACT_PAIRS) + 1
    if stride == 1:
        counts, kept = _touching(tree, shapes), _near_boxes(tree, shapes)
    else:
        # Shuffle first, because files often list fields in a regular pattern, which would bias a
        # sample taken at a fixed stride.
        sample = np.random.default_rng(0).permutation(fields)[::stride]
        counts, kept = _touching(shapely.STRtree(sample), shapes) * stride, None
        unsure = np.flatnonzero(counts == 0)
        touched, _ = tree.query_nearest(shapes[unsure], _TOUCHING_DEGREES, all_matches=False)
        counts[unsure[touched]] = 1
    counts[shapely.is_missing(shapes)] = len(fields)
    return Joined(counts[shape_of], kept, shape_of.astype(np.int32, copy=False))


def _near_boxes(tree: shapely.STRtree, shapes: Geometries) -> FieldJoin | None:
    """Return the fields near the box of each footprint, or None if there are too many."""
    if len(shapes) > _MAX_KEPT_FOOTPRINTS:
        return None
    bounds = shapely.bounds(shapes)
    margins = (bounds[:, 2:] - bounds[:, :2]) * _BOX_MARGIN + 2 * projection.DATUM_MARGIN_DEGREES
    boxes = bounds + np.hstack([-margins, margins])
    # The fields end at the antimeridian, so a box past it would miss those on the other side.
    boxes[:, [0, 2]] = boxes[:, [0, 2]].clip(-180, 180)
    owners, rows = [], []
    found = 0
    for start in range(0, len(boxes), _BOXES_AT_ONCE):
        owner, row = tree.query(shapely.box(*boxes[start : start + _BOXES_AT_ONCE].T))
        owners.append((owner + start).astype(np.int32))
        rows.append(row.astype(np.int32))
        if (found := found + len(row)) > MAX_EXACT_PAIRS:
            return None
    sizes = np.bincount(np.concatenate(owners), minlength=len(boxes))
    return FieldJoin(boxes, Ragged.of_sizes(np.concatenate(rows), sizes))


def count_paired(
    footprints: pa.ChunkedArray, fields: Geometries, pairing: Pairing, rows: Ints
) -> Ints:
    """Return how many of its paired fields touch each footprint; `rows` are catalog rows."""
    shapes, shape_of = _distinct(footprints)
    group = pairing.of_object[rows]
    starts, sizes = pairing.edges[group], np.diff(pairing.edges)[group]
    unit = np.repeat(np.arange(len(rows)), sizes)
    shape = shapes[shape_of[unit]]
    touch = shapely.intersects(shape, fields[pairing.rows[ragged_range(starts, sizes)]])
    return np.bincount(unit[touch | shapely.is_missing(shape)], minlength=len(rows))


def extent_of(footprints: pa.ChunkedArray) -> NDArray[np.float64]:
    return shapely.total_bounds(_distinct(footprints)[0])  # type: ignore[no-any-return]


def _touching(tree: shapely.STRtree, shapes: Geometries) -> Ints:
    return np.bincount(tree.query(shapes, "intersects")[0], minlength=len(shapes))


def _distinct(footprints: pa.ChunkedArray) -> tuple[Geometries, Ints]:
    encoded = pc.dictionary_encode(footprints, null_encoding="encode").combine_chunks()
    shapes = shapely.from_wkb(encoded.dictionary.to_numpy(zero_copy_only=False))
    return shapes, encoded.indices.to_numpy()
