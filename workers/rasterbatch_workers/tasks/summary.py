"""Reducing a scene to one row per window and band, in memory that does not grow with the raster."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rasterbatch_workers.core.arrays import Floats, Ints
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.core.windows import Rows
from rasterbatch_workers.masks.batches import Batch, Batching
from rasterbatch_workers.masks.window_masks import WindowMasks
from rasterbatch_workers.pixels.scaling import Mask, union_masks
from rasterbatch_workers.pixels.scene import Scene, concatenate
from rasterbatch_workers.tasks import statistic_names
from rasterbatch_workers.tasks.distributions import Distribution
from rasterbatch_workers.tasks.moments import Moments, Segments

MERGE_BYTES_PER_VALUE = 100


class Statistics(NamedTuple):
    """One row per window and band of one grid, bands varying fastest."""

    windows: Rows
    bands: tuple[str, ...]
    numbers: Floats
    """A column per numeric statistic, with NaN for null. The first is the count."""
    histograms: list[list[tuple[float, float]]] | None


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
def needs_distribution(names: tuple[str, ...]) -> bool:
    return any(name not in (*statistic_names.MOMENTS, "valid_fraction") for name in names)


class Summary:
    """Running statistics by group, where a group is one band of one window."""

    def __init__(
        self, scene: Scene, window_masks: WindowMasks, names: tuple[str, ...], memory_bytes: int
    ) -> None:
        self._scene, self._window_masks, self._names = scene, window_masks, names
        self._groups = len(window_masks.windows) * len(scene.names)
        self._moments: list[Moments] = []
        self._distributions: list[Distribution] | None = [] if needs_distribution(names) else None
        self._max_values = memory_bytes // MERGE_BYTES_PER_VALUE
        self._counts = {name: np.zeros(self._groups) for name in ("nodata", "nan") if name in names}
        self._weighted = window_masks.runs is not None and window_masks.runs.weight is not None

    def add(self, batch: Batch, pixels: Pixels) -> None:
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
            self._count("nodata", mask, weights, groups, starts)
            only_nan = is_nan if is_nan is None or mask is None else is_nan & ~mask
            self._count("nan", only_nan, weights, groups, starts)
        invalid = union_masks(mask, is_nan)
        valid = None if invalid is None else ~invalid
        segments = Segments(values, weights, groups, starts, lengths, valid)
        if self._distributions is not None:
            segments = segments.only_valid()
            if len(segments.values):
                self._add_distribution(self._distributions, Distribution.of(segments))
        if len((moments := Moments.of(segments)).groups):
            self._moments.append(moments)

    def _count(
        self, name: str, mask: Mask | None, weights: Floats | None, groups: Ints, starts: Ints
    ) -> None:
        if name in self._counts and mask is not None:
            found = np.add.reduceat(
                mask if weights is None else mask * weights, starts, dtype=np.float64
            )
            np.add.at(self._counts[name], groups, found)

    def _add_distribution(self, parts: list[Distribution], part: Distribution) -> None:
        parts.append(part)
        held = sum(len(each.values) for each in parts)
        # Merging when the parts have doubled keeps the total work near linear.
        if held > self._max_values or held > max(2**20, 2 * len(parts[0].values)):
            parts[:] = [Distribution.merge(parts)]
            if len(parts[0].values) > self._max_values * 0.9:
                detail = "its distinct values are too many for exact percentiles or classes"
                raise ObjectError(self._scene.uri, Reason.TOO_LARGE, f"{detail}; raise --memory")

    def result(self) -> Statistics:
        moments = Moments.merge(self._moments, self._groups)
        distribution = (
            Distribution.merge(self._distributions) if self._distributions is not None else None
        )
        columns = []
        for name in self._names:
            if name in self._counts:
                columns.append(self._counts[name])
            elif name in statistic_names.MOMENTS:
                columns.append(moments.statistic(name))
            elif name == "valid_fraction":
                sizes = self._window_masks.sizes.repeat(len(self._scene.names))
                columns.append(np.minimum(moments.weight / np.maximum(sizes, 1e-300), 1))
            elif distribution and name != "histogram":
                columns.append(distribution.statistic(name, self._groups, weighted=self._weighted))
        histograms = None
        if distribution and "histogram" in self._names:
            histograms = distribution.histograms(self._groups)
        return Statistics(
            self._window_masks.windows, self._scene.names, np.array(columns).T, histograms
        )
