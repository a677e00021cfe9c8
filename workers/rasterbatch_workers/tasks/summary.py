"""Reducing a scene to one row per window and band, in memory that does not grow with the raster."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rasterbatch_workers.core.arrays import Floats, Ints
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.core.windows import Rows
from rasterbatch_workers.masks.batches import Batch, Batching
from rasterbatch_workers.masks.window_masks import WindowMasks
from rasterbatch_workers.pixels.scaling import Mask, union_masks
from rasterbatch_workers.pixels.scene import Scene, concatenate
from rasterbatch_workers.tasks import statistic_names
from rasterbatch_workers.tasks.distributions import Histograms
from rasterbatch_workers.tasks.moments import Moments, Segments
from rasterbatch_workers.tasks.ranking import Ranking

# Small arrays that are kept long pin the freed blocks around them in the heap, so few may wait.
_SPARE_MOMENTS = 64


class Statistics(NamedTuple):
    """One row per window and band of one grid, bands varying fastest."""

    windows: Rows
    bands: tuple[str, ...]
    numbers: Floats
    """A column per numeric statistic, with NaN for null. The first is the count."""
    histograms: Histograms | None
    descriptions: tuple[str | None, ...] = ()


def gathered(
    scene: Scene, batching: Batching, *, keep_index: bool
) -> Iterator[tuple[Batch, Pixels]]:
    """Yield each batch with its output values, as bands x pixels."""
    patches, current = scene.read(batching.patches), -1
    for batch in batching.batches:
        parts = []
        for gather in batch.gathers:
            if gather.patch != current:
                current, layers = gather.patch, [_flattened(layer) for layer in next(patches)]
            index = gather.index(keep=keep_index)
            parts.append(layers if index is None else [_take(layer, index) for layer in layers])
        physical = scene.physical(
            [concatenate(layer, axis=1) for layer in zip(*parts, strict=True)]
        )
        yield batch, scene.outputs(physical, scene.excluded(physical))


def _flattened(pixels: Pixels) -> Pixels:
    values, mask = pixels
    # Pixel-interleaved blocks would otherwise be walked with a stride at every later step.
    values = np.ascontiguousarray(values).reshape(len(values), -1)
    return Pixels(values, None if mask is None else mask.reshape(values.shape))


def _take(pixels: Pixels, index: Ints) -> Pixels:
    values, mask = pixels
    return Pixels(values.take(index, axis=1), None if mask is None else mask.take(index, axis=1))


@functools.cache
def ranked(names: tuple[str, ...]) -> list[str]:
    """Return the statistics that need all of a group's values at once."""
    return [name for name in names if name not in (*statistic_names.MOMENTS, "valid_fraction")]


class Summary:
    """Running statistics by group, where a group is one band of one window.

    It needs only the values of each batch, wherever they come from.
    """

    def __init__(
        self,
        window_masks: WindowMasks,
        grid: GeoBox,
        bands: tuple[str, ...],
        names: tuple[str, ...],
        ranking: Ranking | None,
    ) -> None:
        self._window_masks, self._bands, self._names = window_masks, bands, names
        self._groups = len(window_masks.windows) * len(bands)
        self._moments: list[Moments] = []
        self._moment_entries = 0
        self._counts = {name: np.zeros(self._groups) for name in ("nodata", "nan") if name in names}
        self._ranking = ranking
        if ranking:
            self._pixels_left = window_masks.pixel_counts(grid)

    def add(self, batch: Batch, pixels: Pixels, off: Mask | None = None) -> None:
        """Take a batch's values. `off` marks masked pixels that lie on no raster."""
        bands, size = pixels.values.shape
        groups, starts, lengths = batch.segments(bands, size)
        values = pixels.values.ravel()
        mask = None if pixels.mask is None else pixels.mask.ravel()
        weights = None
        if batch.weights:
            weights = np.tile(np.repeat(*batch.weights).astype(np.float64), bands)
        is_nan = np.isnan(values) if values.dtype.kind == "f" else None
        if is_nan is not None and not is_nan.any():
            is_nan = None
        if self._counts:
            hidden = mask if mask is None or off is None else mask & ~np.tile(off, bands)
            self._count("nodata", hidden, weights, groups, starts)
            only_nan = is_nan if is_nan is None or mask is None else is_nan & ~mask
            self._count("nan", only_nan, weights, groups, starts)
        invalid = union_masks(mask, is_nan)
        valid = None if invalid is None else ~invalid
        segments = Segments(values, weights, groups, starts, lengths, valid)
        if self._ranking:
            segments, owners = segments.only_valid(), batch.owners
            np.subtract.at(self._pixels_left, owners, lengths[: len(owners)])
            if self._ranking.add(segments):
                self._ranking.settle(np.repeat(self._pixels_left == 0, bands))
        if len((moments := Moments.of(segments)).groups):
            self._add_moments(moments)

    def _add_moments(self, moments: Moments) -> None:
        self._moments.append(moments)
        self._moment_entries += len(moments.groups)
        if self._moment_entries > 2 * self._groups + _SPARE_MOMENTS:
            merged = Moments.merge(self._moments, self._groups)
            self._moments = [Moments._make(column[merged.weight > 0] for column in merged)]
            self._moment_entries = len(self._moments[0].groups)

    def _count(
        self, name: str, mask: Mask | None, weights: Floats | None, groups: Ints, starts: Ints
    ) -> None:
        if name in self._counts and mask is not None:
            found = np.add.reduceat(
                mask if weights is None else mask * weights, starts, dtype=np.float64
            )
            np.add.at(self._counts[name], groups, found)

    def result(self) -> Statistics:
        moments = Moments.merge(self._moments, self._groups)
        if self._ranking:
            self._ranking.settle(np.ones(self._groups, bool))
        columns = []
        for name in self._names:
            if name in self._counts:
                columns.append(self._counts[name])
            elif name in statistic_names.MOMENTS:
                columns.append(moments.statistic(name))
            elif name == "valid_fraction":
                sizes = self._window_masks.sizes.repeat(len(self._bands))
                columns.append(np.minimum(moments.weight / np.maximum(sizes, 1e-300), 1))
            elif self._ranking and name != "histogram":
                columns.append(self._ranking.columns[name])
        histograms = self._ranking.histograms() if self._ranking else None
        return Statistics(self._window_masks.windows, self._bands, np.array(columns).T, histograms)
