"""The arrays of a file and their meaning as rasters, whichever format stores them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.raster import RasterMetadata
from rasterbatch_workers.readers.variables.stored import StoredFile
from rasterbatch_workers.storage.backend import Span
from rasterbatch_workers.storage.unit_io import UnitIO

Box = tuple[slice, ...]
Loader = Callable[[Sequence[Box], UnitIO], list[NDArray[Any]]]
_STRIP_BYTES = 2**20


@dataclass(frozen=True, kw_only=True, eq=False)
class Array:
    """A stored array of numbers."""

    name: str
    dimensions: tuple[str, ...]
    """Empty names stand for dimensions that the file does not name."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attributes: Mapping[str, Any]
    """Each value is text or a flat array."""
    chunks: tuple[int, ...] | None
    """None for an array that is stored in C order without chunks."""
    load: Loader
    """Returns the values of some chunks, or of boxes that are each one run of bytes."""

    def text(self, name: str) -> str:
        value = self.attributes.get(name)
        return value.strip() if isinstance(value, str) else ""

    def numbers(self, name: str) -> NDArray[Any]:
        value = self.attributes.get(name)
        return value if isinstance(value, np.ndarray) else np.zeros(0)

    def chunks_from(self, axis: int) -> tuple[int, ...]:
        """Return the chunk shape; without chunks, that of strips along `axis`."""
        if self.chunks:
            return self.chunks
        rest = self.shape[axis + 1 :]
        rows = _STRIP_BYTES // max(1, math.prod(rest) * self.dtype.itemsize)
        return (*[1] * axis, max(1, min(rows, self.shape[axis])), *rest)

    def box(self, cell: Sequence[int], chunks: Sequence[int]) -> Box:
        """Return the part of the array that the chunk at position `cell` covers."""
        sides = zip(cell, chunks, self.shape, strict=True)
        return tuple(slice(at * side, min((at + 1) * side, size)) for at, side, size in sides)

    def values(self, unit_io: UnitIO) -> NDArray[Any]:
        """Return all the values of an array with at most one dimension."""
        chunks = self.chunks_from(0) if self.shape else ()
        counts = (range(-(-size // side)) for size, side in zip(self.shape, chunks, strict=True))
        parts = self.load([self.box(cell, chunks) for cell in itertools.product(*counts)], unit_io)
        return np.concatenate([np.zeros(0, self.dtype), *map(np.ravel, parts)])


class Axes(NamedTuple):
    """The roles of an array's dimensions. The dimensions that have none are bands."""

    y: int
    x: int
    time: int | None = None
    south_first: bool = False
    east_first: bool = False


class Validity(NamedTuple):
    """The stored values that are not data, apart from the nodata value."""

    missing: tuple[float, ...] = ()
    low: float = -math.inf
    high: float = math.inf


class Variable(NamedTuple):
    """An array as a series of rasters, with north at the top."""

    array: Array
    axes: Axes
    info: RasterMetadata
    steps: Mapping[str, int]
    """The position of each time, spelled as in `Step.time`; only "" for a variable without time."""
    validity: Validity = Validity()


class Unsuitable(Exception):
    """A variable cannot be read as a series of rasters. The message says why, and what to do."""


Variables = dict[str, Variable | Unsuitable]


def spelled(time: np.datetime64) -> str:
    """Return a time as `Step.time` has it."""
    return str(time.astype("datetime64[s]")).removesuffix("T00:00:00")


def strides_of(shape: Sequence[int], dtype: np.dtype[Any]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]


def plain_loader(file: StoredFile, start: int, strides: list[int], dtype: np.dtype[Any]) -> Loader:
    """Return the loader of an array that is stored uncompressed from the byte `start`."""
    return partial(_load_plain, file, start, strides, dtype)


def _load_plain(
    file: StoredFile,
    start: int,
    strides: list[int],
    dtype: np.dtype[Any],
    boxes: Sequence[Box],
    unit_io: UnitIO,
) -> list[NDArray[Any]]:
    shapes = [[side.stop - side.start for side in box] for box in boxes]
    spans = []
    for box, shape in zip(boxes, shapes, strict=True):
        first = start + sum(side.start * step for side, step in zip(box, strides, strict=True))
        spans.append(Span(first, first + math.prod(shape) * dtype.itemsize))
    stored = zip(file.read(spans, unit_io), shapes, strict=True)
    return [np.frombuffer(data, dtype).reshape(shape) for data, shape in stored]
