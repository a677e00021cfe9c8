"""The assets of one unit as a single raster of physical values."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.messages import Asset, Recipe
from rasterbatch_workers.pixels import alignment
from rasterbatch_workers.pixels.formulas import Band, Formula
from rasterbatch_workers.pixels.values import Calibration, Mask, either
from rasterbatch_workers.readers.raster import Info, Pixels, Raster, Rect


class Layer(NamedTuple):
    """One asset and the bands that are read of it."""

    asset: Asset
    raster: Raster
    bands: tuple[int, ...]
    shown: int
    """How many of `bands`, from the first, are output as they are."""
    calibration: Calibration


class Scene:
    """Reads only the bands that the recipe needs, on the finest of their grids.

    `read` gives stored values, so that a task can pick its pixels before paying for `outputs`.
    """

    def __init__(
        self, assets: Sequence[Asset], rasters: Sequence[Raster], recipe: Recipe, *, show_all: bool
    ) -> None:
        self._recipe = recipe
        self._single = len(assets) == 1
        self.layers = [
            self._layer(asset, raster, show_all)
            for asset, raster in zip(assets, rasters, strict=True)
        ]
        self.uri = assets[0].uri
        finest = rasters[0].info if self._single else self._finest()
        self.grid, self.block_shape = finest.grid, finest.block_shape
        self._output_layers = [n for n, asset in enumerate(assets) if self._is_output(asset.name)]
        names = [
            f"b{band}" if self._single else f"{assets[number].name}.b{band}"
            for number in self._output_layers
            for band in self.layers[number].bands[: self.layers[number].shown]
        ]
        self.names = (*names, *recipe.formulas)
        self.depth = len(recipe.formulas)
        self.bytes_per_pixel = 0
        """An upper estimate of what one pixel costs as read, blocks of other bands included."""
        for layer in self.layers:
            info = layer.raster.info
            self.depth += len(layer.bands)
            self.bytes_per_pixel += info.bands * (np.dtype(info.dtype).itemsize + 1)

    def _finest(self) -> Info:
        """Return the layer with the smallest pixels, or raise if another cannot be put on them."""
        infos = [layer.raster.info for layer in self.layers]
        finest = min(infos, key=lambda info: alignment.pixel_area(info.grid))
        for layer, info in zip(self.layers, infos, strict=True):
            alignment.check_alignable(layer.asset.uri, info.grid, finest.grid)
        return finest

    def _is_output(self, name: str) -> bool:
        recipe = self._recipe
        if recipe.formulas and not recipe.bands:
            return False
        if self._single or recipe.assets:
            return self._single or name in recipe.assets
        return not (recipe.where and any(band.asset == name for band in recipe.where.bands))

    def _layer(self, asset: Asset, raster: Raster, show_all: bool) -> Layer:
        recipe, count = self._recipe, raster.info.bands
        shown: Sequence[int] = ()
        if self._is_output(asset.name):
            shown = recipe.bands or range(1, count + 1)
        elif show_all:
            shown = range(1, count + 1)
        formulas = [*recipe.formulas.values(), *([recipe.where] if recipe.where else [])]
        used = [b.number for f in formulas for b in f.bands if b.asset in (asset.name, "")]
        bands = tuple(dict.fromkeys([*shown, *used])) or (1,)
        if max(bands) > count:
            raise ObjectError(
                asset.uri, Reason.UNSUITABLE, f"it has {count} band(s), so no b{max(bands)}"
            )
        return Layer(
            asset, raster, bands, len(shown), Calibration.resolve(raster.info, asset, recipe, bands)
        )

    def read(self, rects: Sequence[Rect]) -> Iterator[tuple[Pixels, ...]]:
        """Yield the stored values of every layer, for each rectangle in turn."""
        return zip(*[self._read_layer(layer, rects) for layer in self.layers], strict=True)

    def _read_layer(self, layer: Layer, rects: Sequence[Rect]) -> Iterator[Pixels]:
        alpha, count = layer.raster.info.alpha, len(layer.bands)
        bands = (*layer.bands, alpha) if alpha and alpha not in layer.bands else layer.bands
        for values, hidden in alignment.read_aligned(layer.raster, self.grid, rects, bands):
            if alpha:
                clear = np.repeat(values[None, bands.index(alpha)] == 0, len(bands), axis=0)
                clear[bands.index(alpha)] = False
                clear = clear if hidden is None else clear | hidden
                yield Pixels(values[:count], clear[:count])
            else:
                yield Pixels(values, hidden)

    def physical(self, stored: Sequence[Pixels]) -> list[Pixels]:
        """Return each layer masked, then scaled."""
        return [
            layer.calibration.rescale(layer.calibration.mask(pixels))
            for layer, pixels in zip(self.layers, stored, strict=True)
        ]

    def excluded(self, physical: Sequence[Pixels]) -> Mask | None:
        """Return where the condition fails or cannot be told, in the shape of one band."""
        if self._recipe.where is None:
            return None
        values, hidden = self._evaluate(self._recipe.where, physical)
        failed = ~values if values.dtype == bool else (values == 0) | np.isnan(values)
        return either(failed, hidden)

    def outputs(self, physical: Sequence[Pixels], excluded: Mask | None) -> Pixels:
        """Return the bands that `names` names. NaN may remain among the values not hidden."""
        parts = [self.shown(number, physical[number]) for number in self._output_layers]
        for formula in self._recipe.formulas.values():
            values, hidden = self._evaluate(formula, physical)
            parts.append(
                Pixels(
                    values.astype(np.float64, copy=False)[None],
                    None if hidden is None else hidden[None],
                )
            )
        return hide(concatenate(parts, axis=0), excluded)

    def shown(self, number: int, pixels: Pixels) -> Pixels:
        """Return the part of a layer's pixels that is more than input to formulas."""
        count = self.layers[number].shown
        return Pixels(
            pixels.values[:count], None if pixels.hidden is None else pixels.hidden[:count]
        )

    def plain_layer(self) -> int | None:
        """Return the one layer whose bands are the whole output, if there is such a layer."""
        plain = len(self._output_layers) == 1 and not self._recipe.formulas
        return self._output_layers[0] if plain else None

    def _evaluate(
        self, formula: Formula, physical: Sequence[Pixels]
    ) -> tuple[NDArray[Any], Mask | None]:
        inputs, masks = {}, []
        for band in formula.bands:
            number, position = self._locate(band)
            values, hidden = physical[number]
            inputs[band] = values[position]
            masks.append(None if hidden is None else hidden[position])
        return formula.evaluate(inputs), functools.reduce(either, masks)

    def _locate(self, band: Band) -> tuple[int, int]:
        number = next(
            n for n, layer in enumerate(self.layers) if band.asset in (layer.asset.name, "")
        )
        return number, self.layers[number].bands.index(band.number)


def hide(pixels: Pixels, mask: Mask | None) -> Pixels:
    """Return the pixels with `mask`, in the shape of one band, hidden in every band."""
    if mask is None:
        return pixels
    return Pixels(pixels.values, either(pixels.hidden, np.broadcast_to(mask, pixels.values.shape)))


def concatenate(parts: Sequence[Pixels], axis: int) -> Pixels:
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts], axis=axis)
    if all(part.hidden is None for part in parts):
        return Pixels(values)
    masks = [np.zeros(v.shape, bool) if hidden is None else hidden for v, hidden in parts]
    return Pixels(values, np.concatenate(masks, axis=axis))
