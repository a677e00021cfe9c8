"""Types and helpers for NumPy arrays of row numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def ragged_range(starts: Ints, lengths: Ints) -> Ints:
    """Return the concatenation of `range(start, start + length)` for each start and length."""
    ends = np.cumsum(lengths)
    values = np.repeat(starts - ends + lengths, lengths)
    values += np.arange(len(values))
    return values


def group_starts(*keys: NDArray[Any]) -> Ints:
    """Return the positions at which any of `keys` takes a new value."""
    new = np.zeros(len(keys[0]), bool)
    new[:1] = True
    for key in keys:
        new[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(new)


def positions_by_value(values: NDArray[Any]) -> dict[int, Ints]:
    """Return the positions of each distinct integer, in ascending order."""
    order = np.argsort(values, kind="stable")
    starts = group_starts(values[order])
    return dict(zip(values[order][starts].tolist(), np.split(order, starts[1:]), strict=False))


Flags = NDArray[np.bool_]


Floats = NDArray[np.float64]
