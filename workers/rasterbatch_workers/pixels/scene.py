"""The assets of one unit as a single raster of physical values."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import Grid, Rect
from rasterbatch_workers.core.raster import Info, Pixels, Raster
from rasterbatch_workers.core.units import Asset, Unit
from rasterbatch_workers.pixels import alignment
from rasterbatch_workers.pixels.formulas import Band, Formula
from rasterbatch_workers.pixels.scaling import Calibration, Mask, alpha_band, either
from rasterbatch_workers.pixels.selection import Recipe

Form = Literal["bands", "image", "assets"]


class Layer(NamedTuple):
    """One asset and the bands that are read of it."""

    asset: Asset
    raster: Raster
    bands: tuple[int, ...]
    shown: int
    """How many of `bands`, from the first, are output as they are."""
    calibration: Calibration
    names: tuple[str, ...]
    """The names of those bands in the results; none where the asset is not output."""
    alpha: int | None

    def serves(self, formula: Formula | None) -> bool:
        """Return whether a formula names this asset."""
        return formula is not None and any(b.asset in (self.asset.name, "") for b in formula.bands)


def scenes_of(unit: Unit, rasters: Sequence[Raster], recipe: Recipe, form: Form) -> list["Scene"]:
    """Return a unit's output bands, as one scene for each grid on which they are computed.

    As separate "bands", each is computed on the finest grid of the assets that it names. As one
    "image", all share the finest of those grids. With "assets", every asset is read whole as well.
    The condition is taken on the grid of each scene, and never chooses that grid. A unit that has
    a grid of its own is always one scene.
    """
    single = len(unit.assets) == 1
    layers = [
        _layer(asset, raster, recipe, single=single, show_all=form == "assets")
        for asset, raster in zip(unit.assets, rasters, strict=True)
    ]
    uri, formulas, where = unit.name, recipe.formulas, recipe.where
    if unit.grid:
        return [Scene(uri, layers, formulas, where, _finest(layers)._replace(grid=unit.grid))]
    if single:
        return [Scene(uri, layers, formulas, where, rasters[0].info)]
    if form == "assets":
        wanted = [layer for layer in layers if not recipe.only_in_condition(layer.asset.name)]
        return [Scene(uri, layers, formulas, where, _finest(wanted or layers))]
    if form == "image":
        wanted = [each for each in layers if each.names or any(map(each.serves, formulas.values()))]
        return [Scene(uri, layers, formulas, where, _finest(wanted or layers))]
    return _split_by_grid(uri, layers, recipe)


def _split_by_grid(uri: str, layers: list[Layer], recipe: Recipe) -> list["Scene"]:
    targets = {
        name: _finest([layer for layer in layers if layer.serves(formula)])
        for name, formula in recipe.formulas.items()
    }
    infos = [*(layer.raster.info for layer in layers if layer.names), *targets.values()]
    by_grid: dict[Grid, Info] = {}
    for info in infos or [_finest(layers)]:
        by_grid.setdefault(info.grid, info)
    scenes = []
    for grid, info in by_grid.items():
        formulas = {name: f for name, f in recipe.formulas.items() if targets[name].grid == grid}
        own = [
            each if each.raster.info.grid == grid else each._replace(names=()) for each in layers
        ]
        needed = [
            layer
            for layer in own
            if layer.names or any(map(layer.serves, [*formulas.values(), recipe.where]))
        ]
        scenes.append(Scene(uri, needed, formulas, recipe.where, info))
    return scenes


def _finest(layers: Sequence[Layer]) -> Info:
    infos = (layer.raster.info for layer in layers)
    return min(infos, key=lambda info: alignment.pixel_area(info.grid))


def _is_output(name: str, recipe: Recipe, *, single: bool) -> bool:
    if recipe.formulas and not recipe.bands:
        return False
    if single or recipe.assets:
        return single or name in recipe.assets
    return not (recipe.where and name in recipe.where.assets)


def _layer(asset: Asset, raster: Raster, recipe: Recipe, *, single: bool, show_all: bool) -> Layer:
    info, is_output = raster.info, _is_output(asset.name, recipe, single=single)
    every = range(1, info.bands + 1)
    shown = (recipe.bands or every) if is_output else every if show_all else ()
    bands = tuple(dict.fromkeys([*shown, *recipe.named_bands(asset.name)])) or (1,)
    if max(bands) > info.bands:
        detail = f"it has {info.bands} band(s), so no b{max(bands)}"
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
    prefix = "" if single else f"{asset.name}."
    names = tuple([f"{prefix}b{band}" for band in shown]) if is_output else ()
    calibration = Calibration.resolve(info, asset, recipe, bands)
    return Layer(
        asset, raster, bands, len(shown), calibration, names, alpha_band(info, asset, recipe)
    )


class Scene:
    """Output bands on one grid, and the layers that they are computed from.

    `read` gives stored values, so that a task can pick its pixels before paying for `outputs`.
    """

    def __init__(
        self,
        uri: str,
        layers: Sequence[Layer],
        formulas: Mapping[str, Formula],
        where: Formula | None,
        target: Info,
    ) -> None:
        """Raises ObjectError if a layer cannot be put on the grid of `target`."""
        self.uri, self.layers, self._formulas, self._where = uri, layers, formulas, where
        self.grid, self.block_shape = target.grid, target.block_shape
        self._output_layers = [number for number, layer in enumerate(layers) if layer.names]
        self.names = (*[name for layer in layers for name in layer.names], *formulas)
        self.depth = len(formulas)
        """The values that are held for each pixel, as read and as computed."""
        self.bytes_per_pixel = 0
        """An upper estimate of what one pixel costs as read, blocks of other bands included."""
        for layer in layers:
            info = layer.raster.info
            alignment.check_alignable(layer.asset.uri, info.grid, self.grid)
            # A layer that is finer than the grid is read in full, and then sampled.
            finer = alignment.pixels_per_pixel(info.grid, self.grid)
            self.depth += finer * len(layer.bands)
            self.bytes_per_pixel += finer * info.bands * (np.dtype(info.dtype).itemsize + 1)

    def read(self, rects: Sequence[Rect]) -> Iterator[tuple[Pixels, ...]]:
        """Yield the stored values of every layer, for each rectangle in turn."""
        return zip(*[self._read_layer(layer, rects) for layer in self.layers], strict=True)

    def _read_layer(self, layer: Layer, rects: Sequence[Rect]) -> Iterator[Pixels]:
        alpha, count = layer.alpha, len(layer.bands)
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
        if self._where is None:
            return None
        values, hidden = self._evaluate(self._where, physical)
        failed = ~values if values.dtype == bool else (values == 0) | np.isnan(values)
        return either(failed, hidden)

    def outputs(self, physical: Sequence[Pixels], excluded: Mask | None) -> Pixels:
        """Return the bands that `names` names. NaN may remain among the values not hidden."""
        parts = [self.shown(number, physical[number]) for number in self._output_layers]
        for formula in self._formulas.values():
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
        plain = len(self._output_layers) == 1 and not self._formulas
        return self._output_layers[0] if plain else None

    def _evaluate(
        self, formula: Formula, physical: Sequence[Pixels]
    ) -> tuple[NDArray[Any], Mask | None]:
        inputs, masks = {}, []
        for band in formula.bands:
            number, position = self._locate(band)
            values, hidden = physical[number]
            layer = self.layers[number]
            inputs[band] = values[position]
            if not layer.calibration.rescales_band(position):
                # Scaling another band of the layer must not change the type that tests compare in.
                inputs[band] = inputs[band].astype(layer.raster.info.dtype, copy=False)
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
