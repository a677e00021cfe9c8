"""Run-length encoded sets of pixels.

A run is a range of consecutive pixels in one row of a grid. Runs take memory in proportion to a
shape's outline rather than its area.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Ints, ragged_range


class Runs(NamedTuple):
    """Parallel arrays of runs: columns `start` up to `stop` of `row` belong to `owner`.

    An owner is an index into the caller's shapes, frames or windows.
    """

    owner: Ints
    row: Ints
    start: Ints
    stop: Ints
    weight: NDArray[np.float32] | None = None
    """The fraction of each pixel of the run that is covered; None if all are fully covered."""

    @classmethod
    def of_rects(cls, rects: Ints) -> "Runs":
        """Return the runs of (col_off, row_off, width, height) rows, with the index as owner."""
        owner = np.repeat(np.arange(len(rects)), rects[:, 3])
        start = rects[owner, 0]
        return cls(owner, ragged_range(rects[:, 1], rects[:, 3]), start, start + rects[owner, 2])

    @classmethod
    def join(cls, parts: Sequence["Runs"]) -> "Runs":
        if not parts:
            return cls.of_rects(np.empty((0, 4), np.int64))
        owner, row, start, stop, weight = zip(*parts, strict=True)
        joined = cls(*(np.concatenate(column) for column in (owner, row, start, stop)))
        return joined if weight[0] is None else joined._replace(weight=np.concatenate(weight))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self if column is not None)

    def take(self, index: NDArray[Any] | slice) -> "Runs":
        weight = None if self.weight is None else self.weight[index]
        return Runs(self.owner[index], self.row[index], self.start[index], self.stop[index], weight)

    def clip(self, width: int, height: int) -> "Runs":
        """Return the parts of the runs that lie on a grid of the given size."""
        runs = self._replace(start=np.maximum(self.start, 0), stop=np.minimum(self.stop, width))
        return runs.take((runs.row >= 0) & (runs.row < height) & (runs.start < runs.stop))

    def sizes(self, owners: int) -> NDArray[np.float64]:
        """Return how many pixels each owner has, weighted by coverage."""
        lengths = self.stop - self.start
        shares = lengths if self.weight is None else lengths * self.weight.astype(np.float64)
        return np.bincount(self.owner, shares, owners).astype(np.float64)

    def split_at(self, step: int) -> "Runs":
        """Return the runs cut at every multiple of `step` columns."""
        first = self.start // step
        pieces = (self.stop - 1) // step - first + 1
        runs = self.take(np.repeat(np.arange(len(first)), pieces))
        left = ragged_range(first, pieces) * step
        return runs._replace(
            start=np.maximum(runs.start, left), stop=np.minimum(runs.stop, left + step)
        )
