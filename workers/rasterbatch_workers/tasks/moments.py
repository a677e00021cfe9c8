"""Count, sum, spread and extremes of many segments at once, mergeable across batches."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.geometry.runs import Ints

Floats = NDArray[np.float64]
# From this length on, a Python call per segment is cheaper than more passes over all values.
LONG_SEGMENT = 4096


class Segments(NamedTuple):
    """Valid values that lie group by group; no segment is empty."""

    values: NDArray[Any]
    weights: Floats | None
    groups: Ints
    starts: Ints
    lengths: Ints


class Moments(NamedTuple):
    """One entry per segment, or after `merge` per group."""

    groups: Ints
    weight: NDArray[Any]
    total: Floats
    squares: Floats
    """The sum of squared distances from the mean, which keeps precision where sum(x^2) does not."""
    low: NDArray[Any]
    high: NDArray[Any]

    @classmethod
    def of(cls, segments: Segments) -> "Moments":
        values, weights, groups, starts, lengths = segments
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        if weights is None and len(values) > LONG_SEGMENT * len(starts):
            total, squares = np.array(
                [_sums(values[a : a + n]) for a, n in zip(starts, lengths, strict=True)]
            ).T
            return cls(groups, lengths, total, squares, low, high)
        spread = values.astype(np.float64)
        weight = lengths if weights is None else np.add.reduceat(weights, starts)
        total = np.add.reduceat(spread if weights is None else spread * weights, starts)
        spread -= np.repeat(total / weight, lengths)
        spread *= spread
        squares = np.add.reduceat(spread if weights is None else spread * weights, starts)
        return cls(groups, weight, total, squares, low, high)

    @classmethod
    def merge(cls, parts: list["Moments"], groups: int) -> "Moments":
        """Return one entry for each of `groups`; one without values has no weight and NaNs."""
        if len(parts) == 1 and parts[0].groups.tolist() == list(range(groups)):
            only = parts[0]
            return only._replace(low=only.low.astype(np.float64), high=only.high.astype(np.float64))
        low, high = np.full((2, groups), np.nan)
        if not parts:
            return cls(np.arange(groups), np.zeros(groups), np.zeros(groups), low.copy(), low, high)
        every = parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))
        weight = np.bincount(every.groups, every.weight, groups)
        total = np.bincount(every.groups, every.total, groups).astype(np.float64, copy=False)
        apart = every.total / every.weight - (total / weight)[every.groups]
        squares = np.bincount(every.groups, every.squares + every.weight * apart * apart, groups)
        np.fmin.at(low, every.groups, every.low.astype(np.float64))
        np.fmax.at(high, every.groups, every.high.astype(np.float64))
        return cls(
            np.arange(groups), weight, total, squares.astype(np.float64, copy=False), low, high
        )

    def statistic(self, name: str) -> Floats:
        result: Floats
        match name:
            case "count":
                result = self.weight
            case "mean":
                result = self.total / self.weight
            case "sum":
                result = np.where(self.weight > 0, self.total, np.nan)
            case "variance":
                result = self.squares / self.weight
            case "std":
                result = np.sqrt(self.squares / self.weight)
            case "range":
                result = self.high - self.low
            case _:
                result = self.low if name == "min" else self.high
        return result


def _sums(values: NDArray[Any]) -> tuple[float, float]:
    """Return the sum of one segment, and that of its squared distances from the mean."""
    spread = values.astype(np.float64)
    total = float(np.einsum("i->", spread))
    spread -= total / len(spread)
    return total, float(np.einsum("i,i", spread, spread))
