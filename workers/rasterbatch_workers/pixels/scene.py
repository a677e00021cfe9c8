"""The assets of one unit as a single raster of physical values."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels, Raster, RasterMetadata
from rasterbatch_workers.core.units import Asset, Unit
from rasterbatch_workers.pixels import alignment
from rasterbatch_workers.pixels.formulas import Band, Formula
from rasterbatch_workers.pixels.scaling import Mask, ScaleOffsetNodata, alpha_band, union_masks
from rasterbatch_workers.pixels.selection import BandSelection

Form = Literal["bands", "image", "assets"]


class Layer(NamedTuple):
    """One asset and the bands that are read of it."""

    asset: Asset
    raster: Raster
    bands: tuple[int, ...]
    output_bands: int
    """How many of `bands`, from the first, are output as they are."""
    calibration: ScaleOffsetNodata
    names: tuple[str, ...]
    """The names of those bands in the results; none where the asset is not output."""
    alpha: int | None

    def serves(self, formula: Formula | None) -> bool:
        """Return whether a formula names this asset."""
        return formula is not None and any(b.asset in (self.asset.name, "") for b in formula.bands)


def scenes_of(
    unit: Unit, rasters: Sequence[Raster], band_selection: BandSelection, form: Form
) -> list["Scene"]:
    """Return a unit's output bands, as one scene for each grid on which they are computed.

    As separate "bands", each is computed on the finest grid of the assets that it names. As one
    "image", all share the finest of those grids. With "assets", every asset is read whole as well.
    The condition is taken on the grid of each scene, and never chooses that grid. A unit that has
    a grid of its own is always one scene.
    """
    single = len(unit.assets) == 1
    layers = [
        _layer(asset, raster, band_selection, single=single, show_all=form == "assets")
        for asset, raster in zip(unit.assets, rasters, strict=True)
    ]
    uri, formulas, where = unit.name, band_selection.formulas, band_selection.where
    if unit.grid:
        return [Scene(uri, layers, formulas, where, _finest(layers)._replace(grid=unit.grid))]
    if single:
        return [Scene(uri, layers, formulas, where, rasters[0].info)]
    if form == "assets":
        wanted = [
            layer for layer in layers if not band_selection.only_in_condition(layer.asset.name)
        ]
        return [Scene(uri, layers, formulas, where, _finest(wanted or layers))]
    if form == "image":
        wanted = [each for each in layers if each.names or any(map(each.serves, formulas.values()))]
        return [Scene(uri, layers, formulas, where, _finest(wanted or layers))]
    return _split_by_grid(uri, layers, band_selection)


def _split_by_grid(uri: str, layers: list[Layer], band_selection: BandSelection) -> list["Scene"]:
    targets = {
        name: _finest([layer for layer in layers if layer.serves(formula)])
        for name, formula in band_selection.formulas.items()
    }
    infos = [*(layer.raster.info for layer in layers if layer.names), *targets.values()]
    by_grid: dict[GeoBox, RasterMetadata] = {}
    for info in infos or [_finest(layers)]:
        by_grid.setdefault(info.grid, info)
    scenes = []
    for grid, info in by_grid.items():
        formulas = {
            name: f for name, f in band_selection.formulas.items() if targets[name].grid == grid
        }
        own = [
            each if each.raster.info.grid == grid else each._replace(names=()) for each in layers
        ]
        needed = [
            layer
            for layer in own
            if layer.names or any(map(layer.serves, [*formulas.values(), band_selection.where]))
        ]
        scenes.append(Scene(uri, needed, formulas, band_selection.where, info))
    return scenes


def _finest(layers: Sequence[Layer]) -> RasterMetadata:
    infos = (layer.raster.info for layer in layers)
    return min(infos, key=lambda info: alignment.pixel_area(info.grid))


def _is_output(name: str, band_selection: BandSelection, *, single: bool) -> bool:
    if band_selection.formulas and not band_selection.bands:
        return False
    if single or band_selection.assets:
        return single or name in band_selection.assets
    return not (band_selection.where and name in band_selection.where.assets)


def _layer(
    asset: Asset, raster: Raster, band_selection: BandSelection, *, single: bool, show_all: bool
) -> Layer:
    info, is_output = raster.info, _is_output(asset.name, band_selection, single=single)
    every = range(1, info.bands + 1)
    output_bands = (band_selection.bands or every) if is_output else every if show_all else ()
    bands = tuple(dict.fromkeys([*output_bands, *band_selection.named_bands(asset.name)])) or (1,)
    if max(bands) > info.bands:
        detail = f"it has {info.bands} band(s), so no b{max(bands)}"
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
    prefix = "" if single else f"{asset.name}."
    names = tuple([f"{prefix}b{band}" for band in output_bands]) if is_output else ()
    calibration = ScaleOffsetNodata.resolve(info, asset, band_selection, bands)
    return Layer(
        asset,
        raster,
        bands,
        len(output_bands),
        calibration,
        names,
        alpha_band(info, asset, band_selection),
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
        target: RasterMetadata,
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

    def read(self, rects: Sequence[PixelWindow]) -> Iterator[tuple[Pixels, ...]]:
        """Yield the stored values of every layer, for each rectangle in turn."""
        return zip(*[self._read_layer(layer, rects) for layer in self.layers], strict=True)

    def _read_layer(self, layer: Layer, rects: Sequence[PixelWindow]) -> Iterator[Pixels]:
        alpha, count = layer.alpha, len(layer.bands)
        bands = (*layer.bands, alpha) if alpha and alpha not in layer.bands else layer.bands
        for values, mask in alignment.read_aligned(layer.raster, self.grid, rects, bands):
            if alpha:
                clear = np.repeat(values[None, bands.index(alpha)] == 0, len(bands), axis=0)
                clear[bands.index(alpha)] = False
                clear = clear if mask is None else clear | mask
                yield Pixels(values[:count], clear[:count])
            else:
                yield Pixels(values, mask)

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
        values, mask = self._evaluate(self._where, physical)
        failed = ~values if values.dtype == bool else (values == 0) | np.isnan(values)
        return union_masks(failed, mask)

    def outputs(self, physical: Sequence[Pixels], excluded: Mask | None) -> Pixels:
        """Return the bands that `names` names. NaN may remain among the values not hidden."""
        parts = [self.output_bands(number, physical[number]) for number in self._output_layers]
        for formula in self._formulas.values():
            values, mask = self._evaluate(formula, physical)
            parts.append(
                Pixels(
                    values.astype(np.float64, copy=False)[None],
                    None if mask is None else mask[None],
                )
            )
        return apply_mask(concatenate(parts, axis=0), excluded)

    def output_bands(self, number: int, pixels: Pixels) -> Pixels:
        """Return the part of a layer's pixels that is more than input to formulas."""
        count = self.layers[number].output_bands
        return Pixels(pixels.values[:count], None if pixels.mask is None else pixels.mask[:count])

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
            values, mask = physical[number]
            layer = self.layers[number]
            inputs[band] = values[position]
            if not layer.calibration.rescales_band(position):
                # Scaling another band of the layer must not change the type that tests compare in.
                inputs[band] = inputs[band].astype(layer.raster.info.dtype, copy=False)
            masks.append(None if mask is None else mask[position])
        return formula.evaluate(inputs), functools.reduce(union_masks, masks)

    def _locate(self, band: Band) -> tuple[int, int]:
        number = next(
            n for n, layer in enumerate(self.layers) if band.asset in (layer.asset.name, "")
        )
        return number, self.layers[number].bands.index(band.number)


def apply_mask(pixels: Pixels, mask: Mask | None) -> Pixels:
    """Return the pixels with `mask`, in the shape of one band, hidden in every band."""
    if mask is None:
        return pixels
    return Pixels(
        pixels.values, union_masks(pixels.mask, np.broadcast_to(mask, pixels.values.shape))
    )


def concatenate(parts: Sequence[Pixels], axis: int) -> Pixels:
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts], axis=axis)
    if all(part.mask is None for part in parts):
        return Pixels(values)
    masks = [np.zeros(v.shape, bool) if mask is None else mask for v, mask in parts]
    return Pixels(values, np.concatenate(masks, axis=axis))
