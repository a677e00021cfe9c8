"""The assets of one unit as a single raster of physical values.

A scene is a set of assets that are read together, such as the band files of one acquisition. A
`Scene` presents them on one grid, and a layer is one of its assets with the bands to read.

Stored values are the numbers in the file. Physical values have had nodata masked, and scale and
offset applied. The condition is the `--where` formula.
"""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels, Raster, RasterMetadata, ReadCost
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.pixels import alignment
from rasterbatch_workers.pixels.formulas import Band, Formula, Near, Term
from rasterbatch_workers.pixels.proximity import Proximity, Reach
from rasterbatch_workers.pixels.scaling import Mask, ScaleOffsetNodata, union_masks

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

    def read(self, rects: Sequence[PixelWindow], grid: GeoBox | None = None) -> Iterator[Pixels]:
        """Yield the stored values, masked by alpha, of rectangles of `grid` or of its own."""
        alpha, count = self.alpha, len(self.bands)
        bands = (*self.bands, alpha) if alpha and alpha not in self.bands else self.bands
        grid = grid or self.raster.info.grid
        for values, mask in alignment.read_aligned(self.raster, grid, rects, bands):
            if alpha:
                transparent = np.repeat(values[None, bands.index(alpha)] == 0, len(bands), axis=0)
                transparent[bands.index(alpha)] = False
                transparent = transparent if mask is None else transparent | mask
                yield Pixels(values[:count], transparent[:count])
            else:
                yield Pixels(values, mask)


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
        self.nears = tuple(dict.fromkeys(near for formula in used for near in formula.nears))
        self._tested = [any(each.is_used_by(n.test) for n in self.nears) for each in layers]
        """Whether a `near()` tests each layer, which is then read over wider rectangles."""
        self.depth = len(formulas) + len(self.nears)
        """The number of values held in memory for each pixel, both read and computed."""
        self.bytes_per_pixel = len(self.nears)
        """An upper estimate of the bytes decoded per pixel, including unselected bands."""
        for layer in layers:
            info = layer.raster.info
            alignment.check_alignable(layer.asset.uri, info.grid, self.grid)
            # A layer that is finer than the grid is read in full, and then sampled.
            self.depth += alignment.pixels_per_pixel(info.grid, self.grid) * len(layer.bands)
            self.bytes_per_pixel += self._decoded_bytes(layer)

    @property
    def descriptions(self) -> tuple[str | None, ...]:
        """What its file calls each output band, where that differs from its entry in `names`."""
        found: list[str | None] = []
        for layer in self.layers:
            own = layer.raster.info.descriptions
            for name, band in zip(layer.names, layer.bands, strict=False):
                found.append(own[band - 1] if own and own[band - 1] != name else None)
        return (*found, *[None] * len(self._formulas))

    def on_grid(self, grid: GeoBox) -> "Scene":
        """Return the scene on another grid of the same lattice."""
        moved = copy.copy(self)
        moved.grid = grid
        return moved

    @functools.cached_property
    def measured(self) -> list[bool]:
        """Whether the outputs take values from each layer, rather than only test it."""
        terms = (term for formula in self._formulas.values() for term in formula.terms)
        named = {term.asset for term in terms if isinstance(term, Band)}
        found = [bool(each.names or named & {each.asset.name, ""}) for each in self.layers]
        return found if any(found) else [True] * len(found)

    def _decoded_bytes(self, layer: Layer) -> int:
        info = layer.raster.info
        finer = alignment.pixels_per_pixel(info.grid, self.grid)
        return finer * info.bands * (np.dtype(info.dtype).itemsize + 1)

    def near_bytes(self, pixels_read: int, pixels_held: int) -> int:
        """Return about how much more memory a read needs because of `near()`."""
        if not self.nears:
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
            layer.read(wide if tested else rects, self.grid)
            for layer, tested in zip(self.layers, self._tested, strict=True)
        ]
        stored = zip(*layers, strict=True)
        return map(self._with_nears, stored, rects, wide) if self.nears else stored

    @functools.cached_property
    def _proximity(self) -> Proximity:
        return Proximity(self.uri, self.grid)

    def _reach(self, rect: PixelWindow) -> Reach:
        return self._proximity.reach(rect, max(near.metres for near in self.nears))

    def _widened(self, rects: Sequence[PixelWindow]) -> Sequence[PixelWindow]:
        """Return the rectangles that `near()` tests. Only here are they clipped to the grid."""
        if not self.nears:
            return rects
        return [self._reach(rect).around(rect).intersection(self.grid.rect) for rect in rects]

    def _with_nears(
        self, stored: Sequence[Pixels], rect: PixelWindow, wide: PixelWindow
    ) -> tuple[Pixels, ...]:
        """Return the layers within `rect`, and each `near()`. Tested layers cover `wide`."""
        layers, index = list(stored), rect.within(wide)
        for number in itertools.compress(range(len(layers)), self._tested):
            values, mask = stored[number]
            layers[number] = Pixels(values[index], None if mask is None else mask[index])
        for near, passes in zip(self.nears, self.near_tests(stored), strict=True):
            layers.append(Pixels(self._proximity.within(passes, wide, rect, near.metres)[None]))
        return tuple(layers)

    def near_tests(self, stored: Sequence[Pixels]) -> list[Mask]:
        """Return which pixels pass the test of each `near()`."""
        physical = [
            layer.scaling.rescale(layer.scaling.mask(pixels)) if tested else pixels
            for layer, pixels, tested in zip(self.layers, stored, self._tested, strict=True)
        ]
        return [~self._fails(near.test, physical) for near in self.nears]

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
            return len(self.layers) + self.nears.index(term), 0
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
