"""Joining fields to footprints, so that an object that no field touches is never opened."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from numpy.typing import NDArray

from rasterbatch.planning.pairing import Pairing
from rasterbatch_workers.core.arrays import Floats, Ints, ragged_range
from rasterbatch_workers.core.packed import PackedGeometries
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


def in_lonlat(fields: PackedGeometries, crs: str | None) -> PackedGeometries | None:
    """Return the fields in longitude and latitude, or None if their CRS cannot be converted.

    A field whose exact outline in degrees is uncertain is replaced by a box that contains it.
    """
    if crs is None or projection.conversion(crs, antimeridian.LONLAT) is None:
        return None
    return PackedGeometries.of(_in_lonlat(batch, crs) for _, batch in fields.batches())


def _in_lonlat(geometries: Geometries, crs: str) -> Geometries:
    moved = projection.lonlat_geometries(geometries, crs, projection.FIELD_TOLERANCE_DEGREES)
    assert moved is not None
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


def fields_to_footprints(footprints: pa.ChunkedArray, fields: PackedGeometries) -> Joined:
    """Join fields to footprints, looking up each distinct footprint only once."""
    shapes, shape_of = _distinct(footprints)
    probes = shapely.bounds(shapes[:: max(1, len(shapes) // _PROBES)])
    pairs = sum(_overlapping(fields.bounds, box) for box in probes) * len(shapes) / len(probes)
    stride = int(pairs // MAX_EXACT_PAIRS) + 1
    if stride == 1:
        counts, kept = _join_exactly(fields, shapes)
    else:
        counts, kept = _estimate_counts(fields, shapes, stride), None
    counts[shapely.is_missing(shapes)] = len(fields)
    return Joined(counts[shape_of], kept, shape_of.astype(np.int32, copy=False))


def _overlapping(bounds: Floats, box: Floats) -> int:
    west, south, east, north = bounds.T
    overlaps = (west <= box[2]) & (south <= box[3]) & (east >= box[0]) & (north >= box[1])
    return int(np.count_nonzero(overlaps))


def _estimate_counts(fields: PackedGeometries, shapes: Geometries, stride: int) -> Ints:
    """Return how many fields touch each shape, judging by one field in `stride`."""
    # Shuffle first, because files often list fields in a regular pattern, which would bias a
    # sample taken at a fixed stride.
    sample = np.random.default_rng(0).permutation(len(fields))[::stride]
    counts = np.zeros(len(shapes), np.int64)
    for _, batch in fields.batches(sample):
        counts += _touching(shapely.STRtree(batch), shapes) * stride
    for _, batch in fields.batches():
        if not len(unsure := np.flatnonzero(counts == 0)):
            break
        tree = shapely.STRtree(batch)
        touched, _ = tree.query_nearest(shapes[unsure], _TOUCHING_DEGREES, all_matches=False)
        counts[unsure[touched]] = 1
    return counts


def _join_exactly(fields: PackedGeometries, shapes: Geometries) -> tuple[Ints, FieldJoin | None]:
    """Return how many fields touch each shape, and those near its box unless they are too many."""
    keeps = len(shapes) <= _MAX_KEPT_FOOTPRINTS
    boxes = _widened_boxes(shapes if keeps else shapes[:0])
    outlines, counts = shapely.box(*boxes.T), np.zeros(len(shapes), np.int64)
    owners, rows = [], []
    found = 0
    for first, batch in fields.batches():
        tree = shapely.STRtree(batch)
        counts += _touching(tree, shapes)
        for start in range(0, len(boxes), _BOXES_AT_ONCE):
            if keeps := keeps and found <= MAX_EXACT_PAIRS:
                owner, row = tree.query(outlines[start : start + _BOXES_AT_ONCE])
                owners.append((owner + start).astype(np.int32))
                rows.append((row + first).astype(np.int32))
                found += len(row)
    if not keeps or found > MAX_EXACT_PAIRS:
        return counts, None
    owner = np.concatenate(owners)
    near = np.concatenate(rows)[np.argsort(owner, kind="stable")]
    return counts, FieldJoin(boxes, Ragged.of_sizes(near, np.bincount(owner, minlength=len(boxes))))


def _widened_boxes(shapes: Geometries) -> Floats:
    bounds = shapely.bounds(shapes)
    margins = (bounds[:, 2:] - bounds[:, :2]) * _BOX_MARGIN + 2 * projection.DATUM_MARGIN_DEGREES
    boxes: Floats = bounds + np.hstack([-margins, margins])
    # The fields end at the antimeridian, so a box past it would miss those on the other side.
    boxes[:, [0, 2]] = boxes[:, [0, 2]].clip(-180, 180)
    return boxes


def count_paired(
    footprints: pa.ChunkedArray, fields: PackedGeometries, pairing: Pairing, rows: Ints
) -> Ints:
    """Return how many of its paired fields touch each footprint; `rows` are catalog rows."""
    shapes, shape_of = _distinct(footprints)
    group = pairing.of_object[rows]
    starts, sizes = pairing.edges[group], np.diff(pairing.edges)[group]
    unit = np.repeat(np.arange(len(rows)), sizes)
    shape = shapes[shape_of[unit]]
    paired, field = np.unique(pairing.rows[ragged_range(starts, sizes)], return_inverse=True)
    by_field, touch = np.argsort(field), np.zeros(len(unit), bool)
    sorted_fields = field[by_field]
    for first, batch in fields.batches(paired):
        pairs = by_field[slice(*np.searchsorted(sorted_fields, (first, first + len(batch))))]
        touch[pairs] = shapely.intersects(shape[pairs], batch[field[pairs] - first])
    return np.bincount(unit[touch | shapely.is_missing(shape)], minlength=len(rows))


def extent_of(footprints: pa.ChunkedArray) -> NDArray[np.float64]:
    return shapely.total_bounds(_distinct(footprints)[0])  # type: ignore[no-any-return]


def _touching(tree: shapely.STRtree, shapes: Geometries) -> Ints:
    return np.bincount(tree.query(shapes, "intersects")[0], minlength=len(shapes))


def _distinct(footprints: pa.ChunkedArray) -> tuple[Geometries, Ints]:
    encoded = pc.dictionary_encode(footprints, null_encoding="encode").combine_chunks()
    shapes = shapely.from_wkb(encoded.dictionary.to_numpy(zero_copy_only=False))
    return shapes, encoded.indices.to_numpy()
