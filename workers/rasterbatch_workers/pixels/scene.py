"""The assets of one unit as a single raster of physical values.

A scene is a set of assets that are read together, such as the band files of one acquisition. A
`Scene` presents them on one grid, and a layer is one of its assets with the bands to read.

Stored values are the numbers in the file. Physical values have had nodata masked, and scale and
offset applied. The condition is the `--where` formula.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels, Raster, RasterMetadata, ReadCost
from rasterbatch_workers.core.units import STORED_BANDS, Asset, Unit
from rasterbatch_workers.pixels import alignment
from rasterbatch_workers.pixels.binding import bind
from rasterbatch_workers.pixels.formulas import Band, Formula, Near, Term
from rasterbatch_workers.pixels.proximity import Proximity, Reach
from rasterbatch_workers.pixels.scaling import Mask, ScaleOffsetNodata, alpha_band, union_masks
from rasterbatch_workers.pixels.selection import BandSelection

GridMode = Literal["bands", "image", "assets"]
# The test of a `near()` in float64, its masks, and the running counts of its rows.
_NEAR_BYTES_PER_PIXEL = 24


class Layer(NamedTuple):
    """One asset and the bands that are read of it."""

    asset: Asset
    raster: Raster
    bands: tuple[int, ...]
    output_bands: int
    """How many of the leading `bands` are output directly; the rest only feed formulas."""
    scaling: ScaleOffsetNodata
    names: tuple[str, ...]
    """The names of those bands in the results; none where the asset is not output."""
    alpha: int | None

    def is_used_by(self, formula: Formula | None) -> bool:
        """Return whether a formula uses a band of this layer."""
        return formula is not None and any(b.asset in (self.asset.name, "") for b in formula.bands)


def scenes_of(
    unit: Unit, rasters: Sequence[Raster], band_selection: BandSelection, grid_mode: GridMode
) -> list["Scene"]:
    """Return a unit's output bands, as one scene for each grid on which they are computed.

    With the form "bands", each output band is computed on the finest grid of the assets that it
    uses. With "image", all output bands share the finest of those grids. With "assets", there is
    also one grid, and the bands of assets that are not output are read as well.

    The condition is evaluated on each scene's grid, and does not affect the choice of grid. A unit
    that specifies its own grid is always one scene.
    """
    band_selection = bind(band_selection, unit.assets, [raster.info for raster in rasters])
    single = len(unit.assets) == 1
    layers = [
        _layer(asset, raster, band_selection, single=single, read_all_bands=grid_mode == "assets")
        for asset, raster in zip(unit.assets, rasters, strict=True)
    ]
    uri, formulas, where = unit.name, band_selection.formulas, band_selection.where
    if unit.bands is not None:
        formulas = {name: formula for name, formula in formulas.items() if name in unit.bands}
        if STORED_BANDS not in unit.bands:
            layers = [layer._replace(names=()) for layer in layers]
    if unit.grid:
        return [Scene(uri, layers, formulas, where, _finest(layers)._replace(grid=unit.grid))]
    if single:
        return [Scene(uri, layers, formulas, where, rasters[0].info)]
    if grid_mode == "assets":
        wanted = [
            layer for layer in layers if not band_selection.only_in_condition(layer.asset.name)
        ]
        return [Scene(uri, layers, formulas, where, _finest(wanted or layers))]
    if grid_mode == "image":
        wanted = [
            each for each in layers if each.names or any(map(each.is_used_by, formulas.values()))
        ]
        return [Scene(uri, layers, formulas, where, _finest(wanted or layers))]
    return _split_by_grid(uri, layers, formulas, where)


def _split_by_grid(
    uri: str, layers: list[Layer], all_formulas: Mapping[str, Formula], where: Formula | None
) -> list["Scene"]:
    targets = {
        name: _finest([layer for layer in layers if layer.is_used_by(formula)])
        for name, formula in all_formulas.items()
    }
    infos = [*(layer.raster.info for layer in layers if layer.names), *targets.values()]
    by_grid: dict[GeoBox, RasterMetadata] = {}
    for info in infos or [_finest(layers)]:
        by_grid.setdefault(info.grid, info)
    scenes = []
    for grid, info in by_grid.items():
        formulas = {name: f for name, f in all_formulas.items() if targets[name].grid == grid}
        own = [
            each if each.raster.info.grid == grid else each._replace(names=()) for each in layers
        ]
        needed = [
            layer
            for layer in own
            if layer.names or any(map(layer.is_used_by, [*formulas.values(), where]))
        ]
        scenes.append(Scene(uri, needed, formulas, where, info))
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
    asset: Asset,
    raster: Raster,
    band_selection: BandSelection,
    *,
    single: bool,
    read_all_bands: bool,
) -> Layer:
    info, is_output = raster.info, _is_output(asset.name, band_selection, single=single)
    every = range(1, info.bands + 1)
    output_bands = (band_selection.bands or every) if is_output else every if read_all_bands else ()
    bands = tuple(dict.fromkeys([*output_bands, *band_selection.named_bands(asset.name)])) or (1,)
    if max(bands) > info.bands:
        detail = f"it has {info.bands} band(s), so no b{max(bands)}"
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
    prefix = "" if single else f"{asset.name}."
    names = tuple([f"{prefix}b{band}" for band in output_bands]) if is_output else ()
    scaling = ScaleOffsetNodata.resolve(info, asset, band_selection, bands)
    return Layer(
        asset,
        raster,
        bands,
        len(output_bands),
        scaling,
        names,
        alpha_band(info, asset, band_selection),
    )


class Scene:
    """Output bands on one grid, and the layers that they are computed from.

    `read` gives stored values, so that a task can pick its pixels before paying for `outputs`.
    The result of each `near()` follows the layers, as one more image of one band.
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
        used = [*formulas.values(), *([where] if where else [])]
        self._nears = tuple(dict.fromkeys(near for formula in used for near in formula.nears))
        self._tested = [any(each.is_used_by(n.test) for n in self._nears) for each in layers]
        """Whether a `near()` tests each layer, which is then read over wider rectangles."""
        self.depth = len(formulas) + len(self._nears)
        """The number of values held in memory for each pixel, both read and computed."""
        self.bytes_per_pixel = len(self._nears)
        """An upper estimate of the bytes decoded per pixel, including unselected bands."""
        for layer in layers:
            info = layer.raster.info
            alignment.check_alignable(layer.asset.uri, info.grid, self.grid)
            # A layer that is finer than the grid is read in full, and then sampled.
            self.depth += alignment.pixels_per_pixel(info.grid, self.grid) * len(layer.bands)
            self.bytes_per_pixel += self._decoded_bytes(layer)

    def _decoded_bytes(self, layer: Layer) -> int:
        info = layer.raster.info
        finer = alignment.pixels_per_pixel(info.grid, self.grid)
        return finer * info.bands * (np.dtype(info.dtype).itemsize + 1)

    def near_bytes(self, pixels_read: int, pixels_held: int) -> int:
        """Return about how much more memory a read needs because of `near()`."""
        if not self._nears:
            return 0
        reach = self._reach(PixelWindow(self.grid.width // 2, self.grid.height // 2, 1, 1))
        height, width = self.block_shape
        rows, cols = (2 * math.ceil(reach.rows / height), 2 * math.ceil(reach.cols / width))
        # A block is held from the rectangles above it until those below it have been read.
        held = min(pixels_read * (rows + 1) * (cols + 1), rows * height * self.grid.width)
        side = math.isqrt(min(pixels_held, self.grid.rect.area))
        widened = reach.around(PixelWindow(0, 0, side, side)).area
        decoded = sum(map(self._decoded_bytes, itertools.compress(self.layers, self._tested)))
        return (held + widened) * decoded + widened * _NEAR_BYTES_PER_PIXEL

    def cost(self, rects: Sequence[PixelWindow]) -> ReadCost:
        """Return what `read` would fetch, without fetching any pixels."""
        wide = self._widened(rects)
        costs = [
            layer.raster.cost(
                alignment.source_rects(
                    layer.raster.info.grid, self.grid, wide if tested else rects
                ),
                layer.bands,
            )
            for layer, tested in zip(self.layers, self._tested, strict=True)
        ]
        return ReadCost(*map(sum, zip(*costs, strict=True)))

    def read(self, rects: Sequence[PixelWindow]) -> Iterator[tuple[Pixels, ...]]:
        """Yield the stored values of every layer, for each rectangle in turn."""
        wide = self._widened(rects)
        layers = [
            self._read_layer(layer, wide if tested else rects)
            for layer, tested in zip(self.layers, self._tested, strict=True)
        ]
        stored = zip(*layers, strict=True)
        return map(self._with_nears, stored, rects, wide) if self._nears else stored

    @functools.cached_property
    def _proximity(self) -> Proximity:
        return Proximity(self.uri, self.grid)

    def _reach(self, rect: PixelWindow) -> Reach:
        return self._proximity.reach(rect, max(near.metres for near in self._nears))

    def _widened(self, rects: Sequence[PixelWindow]) -> Sequence[PixelWindow]:
        """Return the rectangles that `near()` tests. Only here are they clipped to the grid."""
        if not self._nears:
            return rects
        return [self._reach(rect).around(rect).intersection(self.grid.rect) for rect in rects]

    def _with_nears(
        self, stored: Sequence[Pixels], rect: PixelWindow, wide: PixelWindow
    ) -> tuple[Pixels, ...]:
        """Return the layers within `rect`, and each `near()`. Tested layers cover `wide`."""
        layers, physical, index = list(stored), list(stored), rect.within(wide)
        for number in itertools.compress(range(len(layers)), self._tested):
            scaling, (values, mask) = self.layers[number].scaling, stored[number]
            physical[number] = scaling.rescale(scaling.mask(stored[number]))
            layers[number] = Pixels(values[index], None if mask is None else mask[index])
        for test, metres in self._nears:
            passes = ~self._fails(test, physical)
            layers.append(Pixels(self._proximity.within(passes, wide, rect, metres)[None]))
        return tuple(layers)

    def _read_layer(self, layer: Layer, rects: Sequence[PixelWindow]) -> Iterator[Pixels]:
        alpha, count = layer.alpha, len(layer.bands)
        bands = (*layer.bands, alpha) if alpha and alpha not in layer.bands else layer.bands
        for values, mask in alignment.read_aligned(layer.raster, self.grid, rects, bands):
            if alpha:
                transparent = np.repeat(values[None, bands.index(alpha)] == 0, len(bands), axis=0)
                transparent[bands.index(alpha)] = False
                transparent = transparent if mask is None else transparent | mask
                yield Pixels(values[:count], transparent[:count])
            else:
                yield Pixels(values, mask)

    def physical(self, stored: Sequence[Pixels]) -> list[Pixels]:
        """Return each layer masked, then scaled."""
        count = len(self.layers)
        layers = [
            layer.scaling.rescale(layer.scaling.mask(pixels))
            for layer, pixels in zip(self.layers, stored[:count], strict=True)
        ]
        return [*layers, *stored[count:]]

    def excluded(self, physical: Sequence[Pixels]) -> Mask | None:
        """Return where the condition is false or has masked input, in the shape of one band."""
        return None if self._where is None else self._fails(self._where, physical)

    def _fails(self, test: Formula, physical: Sequence[Pixels]) -> Mask:
        values, mask = self._evaluate(test, physical)
        failed: Mask = ~values if values.dtype == bool else (values == 0) | np.isnan(values)
        return failed if mask is None else failed | mask

    def outputs(self, physical: Sequence[Pixels], excluded: Mask | None) -> Pixels:
        """Return the output bands, in the order of `names`. Unmasked values may be NaN."""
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
        """Return a layer's output bands, without those that are read only for formulas."""
        count = self.layers[number].output_bands
        return Pixels(pixels.values[:count], None if pixels.mask is None else pixels.mask[:count])

    def plain_layer(self) -> int | None:
        """Return the one layer whose bands are the whole output, if there is such a layer."""
        plain = len(self._output_layers) == 1 and not self._formulas
        return self._output_layers[0] if plain else None

    def _evaluate(
        self, formula: Formula, physical: Sequence[Pixels]
    ) -> tuple[NDArray[Any], Mask | None]:
        inputs: dict[Term, NDArray[Any]] = {}
        masks = []
        for term in formula.terms:
            number, position = self._locate(term)
            values, mask = physical[number]
            inputs[term] = values[position]
            if isinstance(term, Band) and not self.layers[number].scaling.rescales_band(position):
                # Scaling another band converts the whole layer to float64. Restore this band's
                # type, so that comparisons keep their precision.
                dtype = self.layers[number].raster.info.dtype
                inputs[term] = inputs[term].astype(dtype, copy=False)
            masks.append(None if mask is None else mask[position])
        return formula.evaluate(inputs), functools.reduce(union_masks, masks)

    def _locate(self, term: Term) -> tuple[int, int]:
        if isinstance(term, Near):
            return len(self.layers) + self._nears.index(term), 0
        number = next(
            n for n, layer in enumerate(self.layers) if term.asset in (layer.asset.name, "")
        )
        return number, self.layers[number].bands.index(term.number)


def apply_mask(pixels: Pixels, mask: Mask | None) -> Pixels:
    """Return the pixels with `mask`, which has the shape of one band, applied to every band."""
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
