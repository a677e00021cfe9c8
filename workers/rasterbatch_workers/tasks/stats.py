"""The `stats` task: a row of statistics for each window and band."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from rasterbatch_workers.core.arrays import Floats, Ints, ragged_range
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.masks.batches import Batching
from rasterbatch_workers.tasks import statistic_names, summary
from rasterbatch_workers.tasks.base import Columns, TaskOptions, WindowTask
from rasterbatch_workers.tasks.summary import Statistics, Summary
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows

_PATCH_VALUES = 2**20
_WORKING_BYTES_PER_VALUE = 40
# What a row, or an entry of a histogram, takes in a table beside its numbers, roughly.
_ENTRY_BYTES = 100


@dataclass(frozen=True, kw_only=True)
class StatisticsTask(WindowTask[list[Statistics]]):
    """Gives one `Statistics` for each grid of a unit. Workers need no Arrow for it."""

    statistics: tuple[str, ...]
    weighted: bool
    """Whether pixels count by their covered share, so that counts are not whole numbers."""

    name: ClassVar = "stats"
    grid_mode: ClassVar = "bands"
    labels: ClassVar = "none"
    cpu_bound: ClassVar = True

    @classmethod
    def from_options(cls, options: TaskOptions) -> Self:
        try:
            names = statistic_names.columns(options.statistics or statistic_names.DEFAULT)
        except InputError as error:
            raise InputError(f"--stats: {error}") from error
        return cls(
            band_selection=options.band_selection,
            statistics=names,
            weighted=options.rule == "coverage",
        )

    @property
    def needs_crs(self) -> bool:
        # Assets are put on one grid only if their CRSs agree.
        return bool(self.band_selection.formulas or self.band_selection.where)

    @property
    def columns(self) -> tuple[str, ...]:
        return "band", *self.statistics

    def identity(self) -> dict[str, Any]:
        own = {"stats": list(self.statistics), "bands": sorted(self.band_selection.bands)}
        return super().identity() | own

    def compute(
        self, unit: OpenUnit, placed: Sequence[SceneWindows]
    ) -> tuple[list[Statistics], Floats]:
        tables = [self._summarise(unit, each) for each in placed]
        return tables, np.concatenate([table.numbers[:, 0] for table in tables])

    def rects_to_read(self, unit: OpenUnit, placed: SceneWindows) -> list[PixelWindow]:
        return _batching(unit, placed).patches

    def _summarise(self, unit: OpenUnit, placed: SceneWindows) -> Statistics:
        (scene, window_masks), batching = placed, _batching(unit, placed)
        areas = [patch.area for patch in batching.patches] or [0]
        block = scene.block_shape[0] * scene.block_shape[1]
        pixels = batching.pixels or sum(areas)
        working_bytes = min(pixels * scene.depth, _PATCH_VALUES) * _WORKING_BYTES_PER_VALUE
        if summary.needs_distribution(self.statistics):
            working_bytes += pixels * len(scene.names) * summary.MERGE_BYTES_PER_VALUE
        reading = unit.reading(
            scene,
            pixels_read=sum(areas) + block * len(areas),
            pixels_held=max(areas),
            working_bytes=working_bytes,
        )
        keep_index = unit.workspace.mask_cache.keeps_index(batching.pixels)
        with reading, unit.unit_io.computing(), np.errstate(all="ignore"):
            totals = Summary(scene, window_masks, self.statistics, unit.workspace.memory_bytes // 2)
            for batch, output in summary.gathered(scene, batching, keep_index=keep_index):
                totals.add(batch, output)
            return totals.result()

    def size_bytes(self, rows: list[Statistics]) -> int:
        entries = sum(len(t.numbers) + sum(map(len, t.histograms or ())) for t in rows)
        return _ENTRY_BYTES * entries + sum(table.numbers.nbytes for table in rows)

    def tabulate(self, units: Sequence[list[Statistics]]) -> Columns:
        import pyarrow as pa

        tables = [table for rows in units for table in rows]
        names = [name for name in self.statistics if name != "histogram"]
        numbers = np.concatenate([np.empty((0, len(names))), *(each.numbers for each in tables)])
        windows = np.concatenate([np.empty(0, np.int64), *(each.windows for each in tables)])
        window_counts = np.array([len(each.windows) for each in tables], np.int64)
        band_counts = np.array([len(each.bands) for each in tables], np.int64)
        bands_of_window = np.repeat(band_counts, window_counts)
        bands, firsts = _band_names(tables)
        band = ragged_range(np.repeat(firsts, window_counts), bands_of_window)
        columns = {"band": pa.array(bands, pa.string()).take(band)}
        for name, values in zip(names, numbers.T, strict=True):
            if name == "variety" or (name in statistic_names.COUNTS and not self.weighted):
                columns[name] = pa.array(values.astype(np.int64))
            else:
                columns[name] = pa.array(values, mask=np.isnan(values))
        if "histogram" in self.statistics:
            entry = pa.struct([("value", pa.float64()), ("count", pa.float64())])
            histograms = [histogram for each in tables for histogram in each.histograms or ()]
            columns["histogram"] = pa.array(histograms, pa.list_(entry))
        counts = [sum(len(table.numbers) for table in rows) for rows in units]
        return Columns(np.array(counts, np.int64), np.repeat(windows, bands_of_window), columns)


def _batching(unit: OpenUnit, placed: SceneWindows) -> Batching:
    scene, window_masks = placed
    max_pixels = max(2**14, _PATCH_VALUES // scene.depth)
    return unit.workspace.mask_cache.batching(
        window_masks, scene.grid, scene.block_shape, max_pixels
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
