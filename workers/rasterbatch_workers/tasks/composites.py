"""Combining the passes of a period pixel by pixel, over the values that are data."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rasterbatch_workers.core.arrays import Flags, Floats
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.pixels.pass_pixels import PassPixels

Composite = Literal["median", "mean", "min", "max", "sum", "first", "last"]
BYTES_PER_VALUE = 14
"""What a composite keeps of each pixel and band, apart from the stack of a median."""
_SORTED_AT_ONCE = 2**17


class Stack:
    """Values that wait for later passes: in memory up to a limit, and then in a file."""

    def __init__(self, uri: str, memory_bytes: int) -> None:
        self._uri, self._free_bytes = uri, memory_bytes
        self._file: IO[bytes] | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def put(self, values: NDArray[Any]) -> NDArray[Any] | int:
        """Keep a flat array, and return what `get` needs to find it."""
        if values.nbytes <= self._free_bytes:
            self._free_bytes -= values.nbytes
            return values
        with self._explained():
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(values.data)
            self._file.flush()
        return offset

    def get(
        self, kept: NDArray[Any] | int, start: int, stop: int, dtype: DTypeLike = float
    ) -> NDArray[Any]:
        if not isinstance(kept, int):
            return kept[start:stop]
        assert self._file
        with self._explained():
            itemsize = np.dtype(dtype).itemsize
            self._file.seek(kept + itemsize * start)
            return np.frombuffer(self._file.read(itemsize * (stop - start)), dtype)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            detail = f"its passes do not fit in memory, nor in a temporary file ({error})"
            raise ObjectError(self._uri, Reason.TOO_LARGE, f"{detail}; set TMPDIR") from error


class Compositor:
    """The composite of one piece. Passes are added in the order of time."""

    def __init__(self, method: Composite, stack: Stack) -> None:
        self._method, self._stack = method, stack
        self._images: dict[int, _Running] = {}
        self._count = 0
        self._off: Flags | None = None
        self._scenes: set[int] = set()

    def add(self, pixels: PassPixels) -> None:
        if self._count:
            self._off = None if self._off is None or pixels.off is None else self._off & pixels.off
        else:
            self._off, self._count = pixels.off, len(pixels.images)
        self._scenes |= pixels.scenes
        for number, image in enumerate(pixels.images):
            if image is not None:
                if number not in self._images:
                    self._images[number] = _Running(self._method, self._stack, image.values.shape)
                self._images[number].add(image)

    def result(self) -> PassPixels:
        results = {number: image.result() for number, image in self._images.items()}
        return PassPixels(list(map(results.get, range(self._count))), self._off, self._scenes)


class _Running:
    """One image of a composite. A pixel without data is NaN if some pass had NaN there."""

    def __init__(self, method: Composite, stack: Stack, shape: tuple[int, ...]) -> None:
        self._method, self._stack = method, stack
        self._counts = np.zeros(shape, np.uint32)
        self._masked = np.ones(shape, bool)
        self._values: NDArray[Any] | None = None
        self._passes: list[Floats | int] = []

    def add(self, pixels: Pixels) -> None:
        values, mask = pixels
        self._masked &= False if mask is None else mask
        valid = np.ones(values.shape, bool) if mask is None else ~mask
        if values.dtype.kind == "f":
            valid &= ~np.isnan(values)
        if self._method != "median":
            self._values = self._combined(values, valid)
        elif valid.any():
            self._passes.append(self._stack.put(np.where(valid, values, np.float64("nan")).ravel()))
        self._counts += valid

    def _combined(self, values: NDArray[Any], valid: Flags) -> NDArray[Any]:
        kept = self._values
        if self._method in ("mean", "sum"):
            total = np.zeros(values.shape) if kept is None else kept
            with np.errstate(invalid="ignore", over="ignore"):
                return np.add(total, values, out=total, where=valid)
        if kept is None:
            return np.array(values)
        if self._method == "first":
            valid = valid & (self._counts == 0)
        elif self._method != "last":
            better = values < kept if self._method == "min" else values > kept
            valid = valid & (better | (self._counts == 0))
        return np.where(valid, values, kept)

    def result(self) -> Pixels:
        values, empty = self._values, self._counts == 0
        with np.errstate(invalid="ignore", over="ignore"):
            if values is None:
                values = self._medians().reshape(empty.shape)
            elif self._method == "mean":
                values /= self._counts
        if values.dtype.kind == "f":
            values[empty] = np.nan
        return Pixels(values, self._masked)

    def _medians(self) -> Floats:
        counts, depth = self._counts.ravel(), len(self._passes)
        medians = np.full(len(counts), np.nan)
        step = max(1, _SORTED_AT_ONCE // max(1, depth))
        for start in range(0, len(counts) if depth else 0, step):
            stop = min(start + step, len(counts))
            stack = np.stack([self._stack.get(each, start, stop) for each in self._passes], axis=1)
            stack.sort(axis=1)  # NaN sorts last.
            firsts, count = np.arange(0, stack.size, depth), counts[start:stop].clip(1)
            lower, upper = stack.take(firsts + (count - 1) // 2), stack.take(firsts + count // 2)
            medians[start:stop] = np.where(lower == upper, lower, (lower + upper) / 2)
        return medians
