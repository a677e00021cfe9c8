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
from rasterbatch_workers.tasks import distributions, statistic_names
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
    lists: dict[str, Histograms]
    """The statistics that are lists by value."""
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
    summed = (*statistic_names.MOMENTS, *statistic_names.AREAS, *statistic_names.WEIGHTED)
    return [name for name in names if name not in (*summed, "valid_fraction")]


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
        classes: Ranking | None = None,
    ) -> None:
        """`classes` collects the area of each value."""
        self._window_masks, self._bands, self._names = window_masks, bands, names
        self._groups = len(window_masks.windows) * len(bands)
        self._moments: list[Moments] = []
        self._moment_entries = 0
        self._counts = {name: np.zeros(self._groups) for name in ("nodata", "nan") if name in names}
        self._ranking, self._classes = ranking, classes
        self._area, self._weight, self._weighted_sum = np.zeros((3, self._groups))
        self._has_weight = np.zeros(self._groups, bool)
        if ranking or classes:
            self._pixels_left = window_masks.pixel_counts(grid)

    def add(
        self, batch: Batch, pixels: Pixels, off: Mask | None = None, areas: Floats | None = None
    ) -> None:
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
        if self._ranking or self._classes:
            np.subtract.at(self._pixels_left, batch.owners, lengths[: len(batch.owners)])
        if areas is not None:
            self._add_areas(_weighted_by(segments, areas))
        if self._ranking:
            segments = segments.only_valid()
            if self._ranking.add(segments):
                self._ranking.settle(np.repeat(self._pixels_left == 0, bands))
        if len((moments := Moments.of(segments)).groups):
            self._add_moments(moments)

    def _add_areas(self, segments: Segments) -> None:
        assert segments.weights is not None
        np.add.at(self._area, segments.groups, np.add.reduceat(segments.weights, segments.starts))
        if self._classes and self._classes.add(distributions.condensed(segments)):
            self._classes.settle(np.repeat(self._pixels_left == 0, len(self._bands)))

    def add_weighted(self, batch: Batch, pixels: Pixels, weights: Floats | None) -> None:
        """Take values for the weighted statistics alone. The batch's own weights apply as well."""
        bands, size = pixels.values.shape
        values, mask = pixels.values.ravel(), pixels.mask
        shares = np.tile(np.repeat(*batch.weights).astype(float), bands) if batch.weights else None
        valid = ~np.isnan(values) if mask is None else ~(np.isnan(values) | mask.ravel())
        segments = Segments(values, shares, *batch.segments(bands, size), valid)
        segments = _weighted_by(segments, np.ones(size) if weights is None else weights)
        values, weights, groups, starts, _, _ = segments
        assert weights is not None
        # An infinite value without a weight must not make the sum NaN.
        products = np.multiply(values, weights, out=np.zeros(len(values)), where=weights != 0)
        np.add.at(self._weight, groups, np.add.reduceat(weights, starts))
        np.add.at(self._weighted_sum, groups, np.add.reduceat(products, starts))
        self._has_weight[groups] = True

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
        lists = {}
        for name, ranking in (("histogram", self._ranking), ("class_area", self._classes)):
            if ranking:
                ranking.settle(np.ones(self._groups, bool))
                if histograms := ranking.histograms():
                    lists[name] = histograms
        sums = self._counts | {
            "area": self._area,
            "weighted_sum": np.where(self._has_weight, self._weighted_sum, np.nan),
            "weighted_mean": self._weighted_sum / np.where(self._weight, self._weight, np.nan),
        }
        columns = []
        for name in self._names:
            if name in sums:
                columns.append(sums[name])
            elif name in statistic_names.MOMENTS:
                columns.append(moments.statistic(name))
            elif name == "valid_fraction":
                sizes = self._window_masks.sizes.repeat(len(self._bands))
                columns.append(np.minimum(moments.weight / np.maximum(sizes, 1e-300), 1))
            elif self._ranking and name not in statistic_names.LISTS:
                columns.append(self._ranking.columns[name])
        return Statistics(self._window_masks.windows, self._bands, np.array(columns).T, lists)


def _weighted_by(segments: Segments, weights: Floats) -> Segments:
    """Return the values that are valid and have a weight. `weights` are those of one band."""
    if (bands := len(segments.values) // len(weights)) > 1:
        weights = np.tile(weights, bands)
    if segments.weights is not None:
        weights = weights * segments.weights
    valid = ~np.isnan(weights)
    valid = valid if segments.valid is None else valid & segments.valid
    return segments._replace(weights=weights, valid=None if valid.all() else valid).only_valid()
