"""Which fields each scene may supply pixels to, and the units that follow from that."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from rasterbatch.job import Job
from rasterbatch.planning import hashing
from rasterbatch.planning.mosaics import Mosaics, SceneTable
from rasterbatch.planning.pairing import Pairing
from rasterbatch.planning.periods import placements
from rasterbatch.planning.periods.placements import EAST, OWN_LABELS, WEST, of_scenes
from rasterbatch.planning.worklist import UnitLabels, WorkList
from rasterbatch_workers.core.arrays import Flags, Floats, Ints, group_starts, ragged_range
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.windows import Rows, Windows
from rasterbatch_workers.geometry import projection
from rasterbatch_workers.geometry.antimeridian import LONLAT
from rasterbatch_workers.geometry.footprints import FieldFootprints

_CACHED_PAIRS = 2**22
# Searching an index of all fields is quicker than testing more of them than this.
_FEW_FIELDS = 256
_NO_ROWS = np.zeros(0, np.int64)


class Pairs(NamedTuple):
    scenes: Ints
    windows: Rows
    whole: Flags
    """Whether the scene's footprint holds the whole field."""


class Reach:
    """Finds the fields of scenes, by their footprints or by the ids that pair them."""

    def __init__(self, job: Job, windows: Windows) -> None:
        if windows.crs is None or projection.conversion(windows.crs, LONLAT) is None:
            raise InputError(
                "--per compares fields with scenes on the Earth, so the fields need a CRS there; "
                "state it with --fields-crs"
            )
        self._windows, self._fields = windows, FieldFootprints(windows, job.task.reach_m)
        self._cache: OrderedDict[bytes, tuple[Rows, Flags]] = OrderedDict()
        self._cached_pairs = 0

    def longitudes(self, scenes: WorkList) -> Floats:
        """Return the west and east between which the fields of each scene can lie."""
        if (pairing := Pairing.of(scenes.catalog, self._windows)) is None:
            return placements.longitudes_of(of_scenes(scenes, "geometry"))
        own = pairing.edges[pairing.of_object[scenes.sources.firsts]].clip(
            max=len(pairing.rows) - 1
        )
        return np.repeat(
            np.nan_to_num(self._fields.longitudes(pairing.rows[own]))[:, None], 2, axis=1
        )

    def pairing(self, scenes: WorkList) -> Pairing | None:
        return Pairing.of(scenes.catalog, self._windows)

    def pairs(self, scenes: WorkList, chosen: Ints, among: Flags | None = None) -> Pairs:
        """Return the pairs of the chosen placements and the fields, or those `among` them."""
        found = (
            self._paired(scenes, chosen) if scenes.pairing else self._reached(scenes, chosen, among)
        )
        west, east = (placements.label(scenes.take(found.scenes), side) for side in (WEST, EAST))
        keep = np.ones(len(west), bool) if among is None else among[found.windows]
        if (divided := np.isfinite(west) | np.isfinite(east)).any():
            longitudes = self._fields.longitudes(found.windows[divided])
            keep[divided] &= (west[divided] <= longitudes) & (longitudes < east[divided])
        return Pairs(found.scenes[keep], found.windows[keep], found.whole[keep])

    def _paired(self, scenes: WorkList, chosen: Ints) -> Pairs:
        assert scenes.pairing
        edges, groups = (
            scenes.pairing.edges,
            scenes.pairing.of_object[scenes.sources.firsts[chosen]],
        )
        sizes = edges[groups + 1] - edges[groups]
        windows = scenes.pairing.rows[ragged_range(edges[groups], sizes)]
        return Pairs(np.repeat(chosen, sizes), windows, np.ones(len(windows), bool))

    def _reached(self, scenes: WorkList, chosen: Ints, among: Flags | None) -> Pairs:
        few = np.flatnonzero(among) if among is not None and among.sum() <= _FEW_FIELDS else None
        footprints = of_scenes(scenes.take(chosen), "geometry").to_pylist()
        found = [self._of_footprint(footprint, few) for footprint in footprints]
        return Pairs(
            np.repeat(chosen, [len(rows) for rows, _ in found]),
            np.concatenate([_NO_ROWS, *(rows for rows, _ in found)]),
            np.concatenate([np.zeros(0, bool), *(whole for _, whole in found)]),
        )

    def _of_footprint(self, footprint: bytes, few: Rows | None) -> tuple[Rows, Flags]:
        key = footprint + (b"" if few is None else few.tobytes() + b"few")
        if key not in self._cache:
            shape = shapely.from_wkb(footprint)
            rows = self._fields.reached(shape, few)
            self._cache[key] = rows, self._fields.held(shape, rows) if len(rows) else rows > 0
            self._cached_pairs += len(rows) + len(key)
            while self._cached_pairs > _CACHED_PAIRS and len(self._cache) > 1:
                oldest, (dropped, _) = self._cache.popitem(last=False)
                self._cached_pairs -= len(dropped) + len(oldest)
        return self._cache[key]


class Groups(NamedTuple):
    """The units of one period."""

    homes: Ints
    scenes: Ragged
    windows: Ragged


class Chooser:
    """Orders the placements from best to worst, and groups fields by the scene that suits them."""

    def __init__(self, scenes: WorkList, optional: Flags) -> None:
        self._scenes, self._optional = scenes, optional
        self._times = placements.times_of(scenes)
        self._footprints = np.full(len(scenes), None)
        shapes = np.full(len(scenes), None)
        if not scenes.pairing:
            self._footprints = of_scenes(scenes, "geometry").to_numpy()
            shapes = shapely.from_wkb(self._footprints)
        tiles = _tiles(scenes, shapes)
        self._names = pc.coalesce(
            scenes.metadata(slice(None)).get("scene", scenes.names()), scenes.names()
        )
        processed = of_scenes(scenes, "processed").cast(pa.int64()).fill_null(-(2**62)).to_numpy()
        # A fixed order of tiles gives a field the same tile on every date, whichever dates are
        # known. Of two ids, the later usually belongs to the later processing.
        self._ranks = _ranks(np.lexsort((-_order_of(self._names), -processed, _order_of(tiles))))
        # The grid is that of the day with the largest footprint, so that few fields need another.
        days = self._times.astype("datetime64[D]").view(np.int64)
        _, alike = np.unique(hashing.mix(days, hashing.of_column(tiles)), return_inverse=True)
        areas = np.zeros(len(scenes))
        np.maximum.at(
            areas, alike, np.nan_to_num(shapely.area(shapes)) * tiles.is_valid().to_numpy()
        )
        self._home_ranks = _ranks(np.lexsort((self._ranks, days, -areas[alike], _order_of(tiles))))

    def groups(self, pairs: Pairs) -> Groups:
        """Return a unit for each scene that is the best of the period for some field."""
        order = np.lexsort((self._home_ranks[pairs.scenes], ~pairs.whole, pairs.windows))
        scenes, windows = pairs.scenes[order], pairs.windows[order]
        firsts = group_starts(windows)
        homes, unit_of_window = np.unique(scenes[firsts], return_inverse=True)
        unit_of_pair = np.repeat(unit_of_window, np.diff(firsts, append=len(windows)))
        unit, scene = np.divmod(
            np.unique(unit_of_pair * len(self._scenes) + scenes), len(self._scenes)
        )
        by_unit = windows[firsts][np.argsort(unit_of_window, kind="stable")]
        return Groups(
            homes,
            Ragged.of_sizes(scene, np.bincount(unit, minlength=len(homes))),
            Ragged.of_sizes(by_unit, np.bincount(unit_of_window, minlength=len(homes))),
        )

    def work(self, groups: Sequence[Groups]) -> WorkList:
        """Return the units of all the groups, one after another."""
        scenes = self._scenes
        homes = np.concatenate([_NO_ROWS, *(each.homes for each in groups)])
        members, windows = (
            _joined([getattr(each, name) for each in groups]) for name in ("scenes", "windows")
        )
        objects = scenes.sources.take(members.values)
        owners = members.owners()
        sizes = np.bincount(owners, objects.sizes, len(homes))
        counted_by = np.full(len(scenes), -1)
        counted_by[members.values], counted_by[homes] = owners, np.arange(len(homes))
        used = counted_by >= 0
        kept = {
            n: c
            for n, c in scenes.metadata(slice(None)).items()
            if n not in (*OWN_LABELS, "scene", "date")
        }
        table = SceneTable(
            names=self._names.combine_chunks(),
            asset_counts=scenes.sources.sizes,
            times=self._times,
            platforms=_order_of(pc.replace_substring(of_scenes(scenes, "platform"), "_", "-")),
            ranks=self._ranks,
            footprints=self._footprints,
            longitudes=np.column_stack([placements.label(scenes, side) for side in (WEST, EAST)]),
            optional=self._optional,
            kept=kept,
        )
        dates = placements.dates_of(placements.period_of(scenes)[homes])
        columns = {"date": pa.chunked_array([dates])} | {n: c.take(homes) for n, c in kept.items()}
        return WorkList(
            catalog=scenes.catalog,
            sources=Ragged.of_sizes(objects.flat(), sizes),
            labels=UnitLabels(scenes.names(homes), columns),
            label=np.arange(len(homes), dtype=np.int32),
            keys=scenes.keys[homes],
            prefix_groups=np.zeros(len(homes), np.uint8),
            window_counts=windows.sizes.astype(np.int64),
            scope=np.zeros(len(homes), np.int32),
            prefix_names=[""],
            mosaics=Mosaics(
                table=table,
                scenes=members,
                windows=windows,
                object_counts=np.bincount(
                    counted_by[used], scenes.sources.sizes[used], len(homes)
                ).astype(np.int64),
            ),
        )


def _tiles(scenes: WorkList, shapes: np.ndarray) -> pa.ChunkedArray:
    """Return each scene's tile, or else its box where the footprint is that of the whole raster."""
    tiles = of_scenes(scenes, "tile")
    if not tiles.null_count or scenes.pairing:
        return tiles
    boxes = pa.array(
        [
            f"{w:+09.4f} {s:+08.4f} {e:+09.4f} {n:+08.4f}"
            for w, s, e, n in shapely.bounds(shapes).tolist()
        ],
        pa.string(),
    )
    return pc.coalesce(tiles, pc.if_else(of_scenes(scenes, "crs").is_valid(), boxes, None))


def _order_of(texts: pa.ChunkedArray) -> Ints:
    """Return numbers that sort as the texts do, with null last."""
    return np.asarray(pc.rank(texts.combine_chunks(), tiebreaker="dense").to_numpy(), np.int64)


def _ranks(order: Ints) -> Ints:
    return np.argsort(order)


def _joined(parts: Sequence[Ragged]) -> Ragged:
    nothing = np.zeros(0, np.int32)
    return Ragged.of_sizes(
        np.concatenate([nothing, *(each.values for each in parts)]),
        np.concatenate([nothing, *(each.sizes for each in parts)]),
    )
