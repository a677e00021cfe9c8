"""The order in which scenes are preferred."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from rasterbatch.planning import hashing
from rasterbatch.planning.periods.placements import of_scenes, times_of
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.geometry.shapes import Geometries


class Preference(NamedTuple):
    """Two ranks for each scene, where lower is better. Holding a field whole comes before both."""

    in_pass: Ints
    as_home: Ints
    """For giving its grid to a field."""

    @classmethod
    def of(cls, scenes: WorkList) -> "Preference":
        shapes = np.full(len(scenes), None)
        if not scenes.pairing:
            shapes = shapely.from_wkb(of_scenes(scenes, "geometry").to_numpy())
        tiles = _tiles(scenes, shapes)
        processed = of_scenes(scenes, "processed").cast(pa.int64()).fill_null(-(2**62)).to_numpy()
        # A fixed order of tiles gives a field the same tile on every date, whichever dates are
        # known. Of two ids, the later usually belongs to the later processing.
        names, by_tile = names_of(scenes), order_of(tiles)
        by_id = -order_of(names), -order_of(_with_numbers_padded(names))
        in_pass = np.argsort(np.lexsort((*by_id, -processed, by_tile)))
        # Of a tile's days, that with the largest footprint leaves the fewest fields for another.
        days = times_of(scenes).astype("datetime64[D]").view(np.int64)
        _, alike = np.unique(hashing.mix(days, hashing.of_column(tiles)), return_inverse=True)
        areas, largest = np.nan_to_num(shapely.area(shapes)), np.zeros(len(scenes))
        np.maximum.at(largest, alike, areas * tiles.is_valid().to_numpy())
        as_home = np.argsort(np.lexsort((in_pass, days, -largest[alike], by_tile)))
        return cls(in_pass, as_home)


def names_of(scenes: WorkList) -> pa.ChunkedArray:
    """Return each scene's id, or else the URI of its object."""
    names = scenes.names()
    return pc.coalesce(scenes.metadata(slice(None)).get("scene", names), names)


def order_of(texts: pa.ChunkedArray) -> Ints:
    """Return numbers that sort as the texts do, with null last."""
    return np.asarray(pc.rank(texts.combine_chunks(), tiebreaker="dense").to_numpy(), np.int64)


def _with_numbers_padded(names: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the names such that a version 10 sorts after a version 9."""
    padded = pc.replace_substring_regex(names, r"(\d+)", r"000\1")
    return pc.replace_substring_regex(padded, r"0*(\d{4,})", r"\1")


def _tiles(scenes: WorkList, shapes: Geometries) -> pa.ChunkedArray:
    """Return each scene's tile, or else its box where the footprint is that of the whole raster."""
    tiles = of_scenes(scenes, "tile")
    if not tiles.null_count or scenes.pairing:
        return tiles
    boxes = [" ".join(f"{side:+09.4f}" for side in box) for box in shapely.bounds(shapes).tolist()]
    is_whole_raster = of_scenes(scenes, "crs").is_valid()
    return pc.coalesce(tiles, pc.if_else(is_whole_raster, pa.array(boxes, pa.string()), None))
