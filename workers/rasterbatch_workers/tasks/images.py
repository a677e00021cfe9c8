"""The values of one frame, from a single scene or from the composite of a period."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.pixels.scaling import Mask, ScaleOffsetNodata, union_masks
from rasterbatch_workers.pixels.scene import Scene, apply_mask


class FrameValues(Protocol):
    """Bands x rows x columns, masked wherever a task must not use them. Values may be NaN."""

    def outputs(self) -> Pixels:
        """Return the physical values of the output bands."""
        ...

    def assets(self) -> list[Pixels]:
        """Return the physical values of each of the scene's layers."""
        ...

    def as_stored(self) -> tuple[Pixels, ScaleOffsetNodata] | None:
        """Return the output bands as they are stored, or None unless they are one asset's."""
        ...


class SceneValues:
    """The values of a frame on one scene."""

    def __init__(self, scene: Scene, stored: Sequence[Pixels], hidden: Mask) -> None:
        self._scene, self._stored, self._physical = scene, stored, scene.physical(stored)
        self._excluded = union_masks(hidden, scene.excluded(self._physical))

    def outputs(self) -> Pixels:
        return self._scene.outputs(self._physical, self._excluded)

    def assets(self) -> list[Pixels]:
        return [self._layer(n, self._physical[n]) for n in range(len(self._scene.layers))]

    def as_stored(self) -> tuple[Pixels, ScaleOffsetNodata] | None:
        if (plain := self._scene.plain_layer()) is None:
            return None
        pixels = Pixels(self._stored[plain].values, self._physical[plain].mask)
        return self._layer(plain, pixels), self._scene.layers[plain].scaling

    def _layer(self, number: int, pixels: Pixels) -> Pixels:
        return apply_mask(self._scene.output_bands(number, pixels), self._excluded)


class PeriodValues(NamedTuple):
    """The values of a frame in a period."""

    images: Sequence[Pixels]
    """The output bands and then each asset, as bands x visible pixels."""
    shape: tuple[int, int]
    visible: Ints | None
    """The positions of those pixels in the flattened frame; None for all."""
    mosaicked: Sequence[Scene]
    """The scenes that the values are from, unless several passes were combined."""

    def outputs(self) -> Pixels:
        return self._framed(self.images[0])

    def assets(self) -> list[Pixels]:
        return [self._framed(image) for image in self.images[1:]]

    def as_stored(self) -> tuple[Pixels, ScaleOffsetNodata] | None:
        plain = [(scene, scene.plain_layer()) for scene in self.mosaicked]
        layers = [scene.layers[number] for scene, number in plain if number is not None]
        # The text of a scaling is compared, since a nodata of NaN does not equal itself.
        if len({(layer.raster.info.dtype, str(layer.scaling)) for layer in layers}) != 1:
            return None
        dtype, scaling = np.dtype(layers[0].raster.info.dtype), layers[0].scaling
        values, mask = self.outputs()
        if scaling.rescales:
            # Rounding undoes a scale exactly only for integers that a double holds with room.
            if dtype.kind == "f" or dtype.itemsize > 4 or not all(scaling.scales):
                return None
            scales, offsets = (np.reshape(each[: len(values)], (-1, 1, 1)) for each in scaling[1:])
            values = np.rint((values - offsets) / scales)
        assert mask is not None
        return Pixels(np.where(mask, 0, values).astype(dtype), mask), scaling

    def _framed(self, pixels: Pixels) -> Pixels:
        shape = len(pixels.values), self.shape[0] * self.shape[1]
        values, mask = np.zeros(shape, pixels.values.dtype), np.ones(shape, bool)
        visible = slice(None) if self.visible is None else self.visible
        values[:, visible] = pixels.values
        mask[:, visible] = False if pixels.mask is None else pixels.mask
        return Pixels(values.reshape(-1, *self.shape), mask.reshape(-1, *self.shape))
