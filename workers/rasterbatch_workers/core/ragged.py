"""A ragged array: many lists of row numbers, stored in flat NumPy arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Ints, ragged_range


@dataclass(frozen=True, slots=True)
class Ragged:
    """List `n` is `values[starts[n] : starts[n] + sizes[n]]`. Taking lists copies no values."""

    values: NDArray[np.int32]
    starts: NDArray[np.int32]
    sizes: NDArray[np.int32]

    @classmethod
    def of_sizes(cls, values: NDArray[Any], sizes: NDArray[Any]) -> "Ragged":
        """Return the lists made by cutting `values` into consecutive pieces of `sizes`."""
        sizes = sizes.astype(np.int32, copy=False)
        starts = np.cumsum(sizes, dtype=np.int32) - sizes
        return cls(values.astype(np.int32, copy=False), starts, sizes)

    @classmethod
    def of_matrix(cls, matrix: NDArray[Any]) -> "Ragged":
        """Return a list for each row of `matrix`."""
        return cls.of_sizes(matrix.ravel(), np.full(len(matrix), matrix.shape[1], np.int32))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> NDArray[np.int32]:
        start = self.starts[number]
        return self.values[start : start + self.sizes[number]]

    def take(self, index: NDArray[Any] | slice) -> "Ragged":
        return Ragged(self.values, self.starts[index], self.sizes[index])

    @property
    def total(self) -> int:
        """The number of values in all the lists."""
        return int(self.sizes.sum())

    @property
    def firsts(self) -> NDArray[np.int32]:
        """The first value of each list. No list may be empty."""
        return self.values[self.starts]

    def flat(self) -> NDArray[np.int32]:
        """Return the values of all the lists, one list after another."""
        if (self.sizes == 1).all():
            return self.firsts
        return self.values[ragged_range(self.starts.astype(np.int64), self.sizes.astype(np.int64))]

    def owners(self) -> Ints:
        """Return, for each value of `flat()`, the number of the list that it belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def reduce(self, operation: np.ufunc, flat: NDArray[Any]) -> NDArray[Any]:
        """Reduce each list to one value with `operation`. No list may be empty.

        `flat` holds the values to reduce, in the order of `self.flat()`.
        """
        if len(flat) == len(self):
            return flat
        return operation.reduceat(flat, np.cumsum(self.sizes) - self.sizes)
