"""The `stats` task: a row of statistics for each window and band."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from rasterbatch_workers.core.arrays import Floats, Ints, ragged_range
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.raster import Pixels, ReadCost
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.masks.batches import Batch, Batching
from rasterbatch_workers.masks.slicing import RowCost
from rasterbatch_workers.pixels.scaling import Mask
from rasterbatch_workers.pixels.scene import Scene
from rasterbatch_workers.tasks import ranking, statistic_names, summary
from rasterbatch_workers.tasks.base import Columns, TaskOptions, WindowTask
from rasterbatch_workers.tasks.distributions import Histograms
from rasterbatch_workers.tasks.summary import Statistics, Summary
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows

if TYPE_CHECKING:
    import pyarrow as pa

    from rasterbatch_workers.tasks.period_reader import PeriodReader
    from rasterbatch_workers.tasks.weighting import Weighting

_PATCH_VALUES = 2**20
_WORKING_BYTES_PER_VALUE = 40
# What a row takes in a table beside its numbers, roughly.
_ROW_BYTES = 100
_HISTOGRAM_ENTRY_BYTES = 16
_MOST_RANKED_VALUES = 2**22


@dataclass(frozen=True, kw_only=True)
class StatisticsTask(WindowTask[list[Statistics]]):
    """Gives one `Statistics` for each grid of a unit. Workers need no Arrow for it."""

    statistics: tuple[str, ...]
    weighted: bool
    """Whether pixels count by their covered share, so that counts are not whole numbers."""
    weights: str | None = None
    """A raster's URI, or "area"."""

    name: ClassVar = "stats"
    grid_mode: ClassVar = "bands"
    labels: ClassVar = "none"
    cpu_bound: ClassVar = True

    @classmethod
    def from_options(cls, options: TaskOptions) -> Self:
        default = (*statistic_names.DEFAULT, *(["weighted_mean"] if options.weights else []))
        try:
            names = statistic_names.columns(options.statistics or default)
        except InputError as error:
            raise InputError(f"--stats: {error}") from error
        weighted = [name for name in names if name in statistic_names.WEIGHTED]
        if weighted and not options.weights:
            raise InputError(f"--stats {weighted[0]} needs --weights: a raster, or the word area")
        if options.weights and not weighted:
            raise InputError("--weights needs weighted_mean or weighted_sum among --stats")
        return cls(
            weights=options.weights,
            band_selection=options.band_selection,
            statistics=names,
            weighted=options.rule == "coverage",
        )

    @property
    def needs_crs(self) -> bool:
        # Assets are put on one grid only if their CRSs agree.
        selection = self.band_selection
        return bool(selection.formulas or selection.where or self.weights or self._has_areas)

    @property
    def _has_areas(self) -> bool:
        return any(name in statistic_names.AREAS for name in self.statistics)

    @property
    def other_inputs(self) -> tuple[str, ...]:
        return (self.weights,) if self.weights and self.weights != "area" else ()

    @property
    def columns(self) -> tuple[str, ...]:
        return "band", *self.statistics

    def identity(self) -> dict[str, Any]:
        own = {"stats": list(self.statistics), "bands": sorted(self.band_selection.bands)}
        return super().identity() | own | {"weights": self.weights and redact(self.weights)}

    def compute(
        self, unit: OpenUnit, placed: Sequence[SceneWindows]
    ) -> tuple[list[Statistics], Floats]:
        tables = [self._summarise(unit, each) for each in placed]
        return tables, np.concatenate([table.numbers[:, 0] for table in tables])

    def cost(self, unit: OpenUnit, placed: SceneWindows) -> ReadCost:
        batchings = _batchings(unit, placed)
        if reader := unit.period_reader(placed):
            pieces = (reader.pieces_of_patches(each, keep_index=False) for each in batchings)
            return ReadCost(*map(sum, zip(*map(reader.cost, pieces), strict=True)))
        return placed.scene.cost([patch for batching in batchings for patch in batching.patches])

    def row_cost(self, scenes: Sequence[Scene]) -> RowCost:
        bands = sum(len(scene.names) for scene in scenes)
        fixed_bytes = bands * (_ROW_BYTES + 8 * len(self.statistics))
        if not (lists := len(statistic_names.LISTS.keys() & self.statistics)):
            return RowCost(fixed_bytes)
        most_values = math.inf
        if not self.band_selection.formulas and not self.composite:
            types = (layer.raster.info.dtype for scene in scenes for layer in scene.layers)
            most_values = 256.0 ** max(np.dtype(each).itemsize for each in types)
        return RowCost(fixed_bytes, lists * bands * _HISTOGRAM_ENTRY_BYTES, most_values)

    def _summarise(self, unit: OpenUnit, placed: SceneWindows) -> Statistics:
        (scene, window_masks), workspace = placed, unit.workspace
        batchings = _batchings(unit, placed)
        first = next(batchings)
        striped = not any(first is each for each in window_masks.batching.values())
        areas = [patch.area for patch in first.patches] or [0]
        block = scene.block_shape[0] * scene.block_shape[1]
        pixels = scene.grid.rect.area if striped else first.pixels or sum(areas)
        working_bytes = min(pixels * scene.depth, _patch_values(unit)) * _WORKING_BYTES_PER_VALUE
        weighting = self._weighting(unit, placed)
        if weighting:
            working_bytes += _patch_values(unit) * _WORKING_BYTES_PER_VALUE
        rankings: list[ranking.Ranking | None] = [None, None]
        by_class = ["histogram"] * ("class_area" in self.statistics)
        for number, names in enumerate([summary.ranked(self.statistics), by_class]):
            if not names:
                continue
            most = min(workspace.memory_bytes // 5 // ranking.BYTES_PER_VALUE, _MOST_RANKED_VALUES)
            # Only windows that reach below the row of blocks being read keep their values waiting.
            tall = int(window_masks.frames[:, 3].max(initial=0)) * scene.grid.width
            waiting = min(pixels, 2 * tall + _patch_values(unit)) * len(scene.names)
            working_bytes += min(waiting, most) * ranking.BYTES_PER_VALUE
            groups = len(window_masks.windows) * len(scene.names)
            ranks = ranking.Ranking(scene.uri, names, groups, most, workspace.memory_bytes)
            rankings[number] = unit.held.enter_context(contextlib.closing(ranks))
        if reader := unit.period_reader(placed):
            working_bytes += reader.working_bytes(pixels, max(areas))
        reading = unit.reading(
            scene,
            pixels_read=pixels if striped else sum(areas) + block * len(areas),
            pixels_held=max(areas),
            working_bytes=working_bytes,
        )
        keep_index = not striped and workspace.mask_cache.keeps_index(first.pixels)
        with reading, unit.unit_io.computing(), np.errstate(all="ignore"):
            totals = Summary(window_masks, scene.grid, scene.names, self.statistics, *rankings)
            every = itertools.chain([first], batchings)
            self._add(totals, every, partial(_values, scene, reader), weighting, keep_index)
            if weighting and weighting.is_finer:
                for batching in weighting.fine_batchings(_patch_pixels(unit, scene)):
                    for batch, values, _ in _values(scene, reader, batching, keep_index=False):
                        totals.add_weighted(batch, values, None)
            return totals.result()._replace(descriptions=scene.descriptions)

    def _add(
        self,
        totals: Summary,
        batchings: Iterator[Batching],
        read: Callable[..., Iterator[tuple[Batch, Pixels, Mask | None]]],
        weighting: "Weighting | None",
        keep_index: bool,
    ) -> None:
        for batching in batchings:
            for batch, values, off in read(batching, keep_index=keep_index):
                areas, weights = None, None
                if weighting:
                    areas, weights = weighting.of(batching, batch, keep_index=keep_index)
                totals.add(batch, values, off, areas if self._has_areas else None)
                if weights is not None:
                    totals.add_weighted(batch, values, weights)

    def _weighting(self, unit: OpenUnit, placed: SceneWindows) -> "Weighting | None":
        if not (self.weights or self._has_areas):
            return None
        from rasterbatch_workers.tasks.weighting import Weighting

        return Weighting(unit, placed, self.weights, with_areas=self._has_areas)

    def size_bytes(self, rows: list[Statistics]) -> int:
        entries = sum(len(each.values) for table in rows for each in table.lists.values())
        numbers = sum(_ROW_BYTES * len(table.numbers) + table.numbers.nbytes for table in rows)
        return numbers + _HISTOGRAM_ENTRY_BYTES * entries

    def schema_of(self, rows: list[Statistics]) -> "pa.Schema | None":
        import pyarrow as pa

        is_described = any(any(table.descriptions) for table in rows)
        return pa.schema({"band_name": pa.string()}) if is_described else None

    def tabulate(self, units: Sequence[list[Statistics]]) -> Columns:
        import pyarrow as pa

        tables = [table for rows in units for table in rows]
        names = [name for name in self.statistics if name not in statistic_names.LISTS]
        numbers = np.concatenate([np.empty((0, len(names))), *(each.numbers for each in tables)])
        windows = np.concatenate([np.empty(0, np.int64), *(each.windows for each in tables)])
        window_counts = np.array([len(each.windows) for each in tables], np.int64)
        band_counts = np.array([len(each.bands) for each in tables], np.int64)
        bands_of_window = np.repeat(band_counts, window_counts)
        bands, firsts = _band_names(tables)
        band = ragged_range(np.repeat(firsts, window_counts), bands_of_window)
        columns = {"band": pa.array(bands, pa.string()).take(band)}
        if any(any(each.descriptions) for each in tables):
            texts = pa.array([text for each in tables for text in each.descriptions], pa.string())
            starts = np.repeat(np.cumsum(band_counts) - band_counts, window_counts)
            columns["band_name"] = texts.take(ragged_range(starts, bands_of_window))
        for name, values in zip(names, numbers.T, strict=True):
            if name == "variety" or (name in statistic_names.COUNTS and not self.weighted):
                columns[name] = pa.array(values.astype(np.int64))
            else:
                columns[name] = pa.array(values, mask=np.isnan(values))
        for name in (name for name in self.statistics if name in statistic_names.LISTS):
            sizes, *pair = Histograms.join([each.lists[name] for each in tables])
            entries = pa.StructArray.from_arrays(pair, ["value", statistic_names.LISTS[name]])
            offsets = pa.array(np.append(0, np.cumsum(sizes)), pa.int32())
            columns[name] = pa.ListArray.from_arrays(offsets, entries)
        counts = [sum(len(table.numbers) for table in rows) for rows in units]
        return Columns(np.array(counts, np.int64), np.repeat(windows, bands_of_window), columns)


def _values(
    scene: Scene, reader: "PeriodReader | None", batching: Batching, *, keep_index: bool
) -> Iterator[tuple[Batch, Pixels, Mask | None]]:
    """Yield each batch with its values, and with the pixels that lie on no raster of a period."""
    if reader is None:
        for batch, output in summary.gathered(scene, batching, keep_index=keep_index):
            yield batch, output, None
        return
    for number, pixels in reader.read(reader.pieces_of_patches(batching, keep_index=keep_index)):
        assert pixels.images[0] is not None
        values, mask = pixels.images[0]
        # Scenes may differ in their types, and all the values of a field are ranked together.
        as_floats = Pixels(values.astype(np.float64, copy=False), mask)
        yield batching.batches[number], as_floats, pixels.off


def _patch_values(unit: OpenUnit) -> int:
    return min(_PATCH_VALUES, unit.workspace.memory_bytes // 4 // _WORKING_BYTES_PER_VALUE)


def _patch_pixels(unit: OpenUnit, scene: Scene) -> int:
    return max(2**10, _patch_values(unit) // scene.depth)


def _batchings(unit: OpenUnit, placed: SceneWindows) -> Iterator[Batching]:
    scene, window_masks = placed
    max_pixels = _patch_pixels(unit, scene)
    return unit.workspace.mask_cache.batchings(
        window_masks, scene.grid, scene.block_shape, max_pixels, by_patch=bool(unit.unit.scenes)
    )


def _band_names(tables: list[Statistics]) -> tuple[list[str], Ints]:
    """Return each distinct list of band names once, and where each table's list starts."""
    starts: dict[tuple[str, ...], int] = {}
    names: list[str] = []
    for each in tables:
        if each.bands not in starts:
            starts[each.bands] = len(names)
            names += each.bands
    return names, np.array([starts[each.bands] for each in tables], np.int64)
