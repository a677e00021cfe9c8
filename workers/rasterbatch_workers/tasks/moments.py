"""Count, sum, spread and extremes of many segments at once, mergeable across batches.

A group is one band of one window. See `masks.batches` for batches and segments.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Floats, Ints
from rasterbatch_workers.pixels.scaling import Mask

# From this length on, a Python call per segment is cheaper than more passes over all values.
_LONG_SEGMENT = 4096
# This many float64 values stay in the processor's cache from one pass to the next.
_CACHED_VALUES = 2**16
# OpenBLAS runs a longer dot product on several threads, which take CPU from the other workers.
_BLAS_PIECE = 10_000


class Segments(NamedTuple):
    """A flat array of values, divided into non-empty segments that each belong to one group."""

    values: NDArray[Any]
    weights: Floats | None
    groups: Ints
    starts: Ints
    lengths: Ints
    valid: Mask | None = None
    """Which values are valid, or None if all are."""

    def only_valid(self) -> "Segments":
        values, weights, groups, starts, _, valid = self
        if valid is None:
            return self
        lengths = np.add.reduceat(valid.view(np.uint8), starts, dtype=np.int32).astype(np.int64)
        groups, lengths = groups[lengths > 0], lengths[lengths > 0]
        kept_weights = None if weights is None else weights[valid]
        return Segments(values[valid], kept_weights, groups, np.cumsum(lengths) - lengths, lengths)


class Moments(NamedTuple):
    """Partial statistics. A group may have several entries, until `merge` combines them."""

    groups: Ints
    weight: NDArray[Any]
    total: Floats
    squares: Floats
    """The sum of squared distances from the mean, which keeps precision where sum(x^2) does not."""
    low: Floats
    high: Floats

    @classmethod
    def of(cls, segments: Segments) -> "Moments":
        """Return entries for the segments that have a valid value."""
        if segments.weights is None and len(segments.values) > _LONG_SEGMENT * len(segments.starts):
            return cls._of_long(segments)
        values, weights, groups, starts, lengths, _ = segments.only_valid()
        low = np.minimum.reduceat(values, starts).astype(np.float64)
        high = np.maximum.reduceat(values, starts).astype(np.float64)
        spread = values.astype(np.float64)
        weight = lengths if weights is None else np.add.reduceat(weights, starts)
        total = np.add.reduceat(spread if weights is None else spread * weights, starts)
        spread -= np.repeat(total / weight, lengths)
        spread *= spread
        squares = np.add.reduceat(spread if weights is None else spread * weights, starts)
        return cls(groups, weight, total, squares, low, high)

    @classmethod
    def _of_long(cls, segments: Segments) -> "Moments":
        values, _, groups, starts, lengths, valid = segments
        kept, entries = [], []
        stops = (starts + lengths).tolist()
        for group, start, stop in zip(groups.tolist(), starts.tolist(), stops, strict=True):
            for first in range(start, stop, _CACHED_VALUES):
                stretch = slice(first, min(stop, first + _CACHED_VALUES))
                part = values[stretch] if valid is None else values[stretch][valid[stretch]]
                if len(part):
                    kept.append(group)
                    low, high = np.minimum.reduce(part), np.maximum.reduce(part)
                    entries.append((len(part), *_sums(part), float(low), float(high)))
        table = np.array(entries).reshape(-1, 5).T
        return cls(np.array(kept, np.int64), table[0], table[1], table[2], table[3], table[4])

    @classmethod
    def merge(cls, parts: list["Moments"], groups: int) -> "Moments":
        """Return one entry for each of `groups`; one without values has no weight and NaNs."""
        if len(parts) == 1 and parts[0].groups.tolist() == list(range(groups)):
            return parts[0]
        low, high = np.full((2, groups), np.nan)
        if not parts:
            return cls(np.arange(groups), np.zeros(groups), np.zeros(groups), low.copy(), low, high)
        every = parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))
        weight = np.bincount(every.groups, every.weight, groups)
        total = np.bincount(every.groups, every.total, groups).astype(np.float64, copy=False)
        apart = every.total / every.weight - (total / weight)[every.groups]
        squares = np.bincount(every.groups, every.squares + every.weight * apart * apart, groups)
        np.fmin.at(low, every.groups, every.low)
        np.fmax.at(high, every.groups, every.high)
        return cls(
            np.arange(groups), weight, total, squares.astype(np.float64, copy=False), low, high
        )

    def statistic(self, name: str) -> Floats:
        result: Floats
        match name:
            case "count":
                result = self.weight
            case "mean":
                # Rounding in the sums must not show where all values are the same.
                result = np.where(self.low == self.high, self.low, self.total / self.weight)
            case "sum":
                result = np.where(self.weight > 0, self.total, np.nan)
            case "variance" | "std":
                variance = self.squares / self.weight
                variance[self.low == self.high] = 0
                result = np.sqrt(variance) if name == "std" else variance
            case "range":
                result = self.high - self.low
            case _:
                result = self.low if name == "min" else self.high
        return result


def _sums(values: NDArray[Any]) -> tuple[float, float]:
    """Return the sum of `values`, and that of their squared distances from the mean."""
    spread, count = values.astype(np.float64), len(values)
    total = float(np.add.reduce(spread))
    if values.dtype.kind != "f" and values.itemsize <= 2:
        # Doubles hold these sums exactly, so BLAS may add in any order and nothing cancels.
        pieces = [spread[start : start + _BLAS_PIECE] for start in range(0, count, _BLAS_PIECE)]
        squares = sum([int(piece.dot(piece)) for piece in pieces])
        return total, (count * squares - int(total) ** 2) / count
    spread -= total / count
    return total, float(np.einsum("i,i", spread, spread))
