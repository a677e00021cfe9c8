"""The values of some pixels in one pass, and putting them together from several scenes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.raster import Pixels


class PassPixels(NamedTuple):
    """Physical values as bands x pixels, after formulas and the condition."""

    images: list[Pixels | None]
    """The output bands, and then each asset that was asked for; None where no scene has one."""
    off: Flags | None
    """Which pixels lie on no raster; None if all lie on one."""
    scenes: set[int]
    """The scenes that supplied data, cloudy or not."""


class Canvas:
    """Collects the shares of scenes. What nothing is pasted over is masked, and on no raster."""

    def __init__(self, size: int, images: int) -> None:
        self._size = size
        self._images: list[Pixels | None] = [None] * images
        self._is_own = [False] * images
        """Whether each image has been copied, so that it may be written to."""
        self._off: Flags | None = np.ones(size, bool)
        self.scenes: set[int] = set()

    def paste(self, positions: Ints | None, images: Sequence[Pixels | None]) -> None:
        """Replace the values at some positions, or at all."""
        for number, image in enumerate(images):
            if positions is None:
                self._images[number], self._is_own[number] = image, False
            elif image is not None:
                values, mask = self._writable(number, image)
                assert mask is not None
                values[:, positions] = image.values
                mask[:, positions] = False if image.mask is None else image.mask

    def _writable(self, number: int, pasted: Pixels) -> Pixels:
        shape = len(pasted.values), self._size
        values, mask = self._images[number] or (
            np.zeros(shape, pasted.values.dtype),
            np.ones(shape, bool),
        )
        copy = not self._is_own[number]
        values = values.astype(np.result_type(values, pasted.values), copy=copy)
        mask = np.zeros(shape, bool) if mask is None else mask.astype(bool, copy=copy)
        self._images[number], self._is_own[number] = Pixels(values, mask), True
        return Pixels(values, mask)

    def mark_off(self, positions: Ints | None, off: Flags | None) -> None:
        """Say which of the pixels at some positions, or of all, lie on no raster."""
        if positions is None:
            self._off = off
        else:
            assert self._off is not None
            self._off[positions] = False if off is None else off

    def result(self) -> PassPixels:
        off = self._off if self._off is not None and self._off.any() else None
        return PassPixels(self._images, off, self.scenes)
