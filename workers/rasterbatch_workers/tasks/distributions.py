"""Percentiles, majority and histograms of many groups whose values are all in memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Floats, Ints, group_starts, ragged_range
from rasterbatch_workers.tasks.moments import Segments

# From this length on, a Python call per group is cheaper than gathering groups of one length.
_LONG_GROUP = 64
WEIGHT_TOLERANCE = 1e-9
"""Rounding must not move a weighted percentile that falls on the edge between two values."""


class Histograms(NamedTuple):
    """The distinct values of some groups and their total weights, one group after another."""

    sizes: Ints
    """How many distinct values each group has."""
    values: Floats
    counts: Floats

    @classmethod
    def join(cls, parts: list["Histograms"]) -> "Histograms":
        empty = cls(np.empty(0, np.int64), np.empty(0), np.empty(0))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def commonest(self, *, rarest: bool) -> Floats:
        """Return each group's most or least common value. A tie goes to the smallest value."""
        starts = np.cumsum(self.sizes) - self.sizes
        extreme = (np.minimum if rarest else np.maximum).reduceat(self.counts, starts)
        found = np.flatnonzero(self.counts == np.repeat(extreme, self.sizes))
        return self.values[found[np.searchsorted(found, starts)]]


def joined(parts: list[Segments]) -> Segments:
    """Return the segments of all parts, which must hold only valid values."""
    lengths = np.concatenate([part.lengths for part in parts])
    weights = [part.weights for part in parts if part.weights is not None]
    return Segments(
        np.concatenate([part.values for part in parts]),
        np.concatenate(weights) if weights else None,
        np.concatenate([part.groups for part in parts]),
        np.cumsum(lengths) - lengths,
        lengths,
    )


def by_group(segments: Segments, chosen: Ints) -> Segments:
    """Return a copy of the chosen segments, joined into one for each group."""
    chosen = chosen[np.argsort(segments.groups[chosen], kind="stable")]
    groups, lengths = segments.groups[chosen], segments.lengths[chosen]
    index, firsts = ragged_range(segments.starts[chosen], lengths), group_starts(groups)
    lengths = np.add.reduceat(lengths, firsts)
    weights = None if segments.weights is None else segments.weights.take(index)
    starts = np.cumsum(lengths) - lengths
    return Segments(segments.values.take(index), weights, groups[firsts], starts, lengths)


def sort_within(segments: Segments) -> None:
    """Sort the values of each segment in place, and their weights with them."""
    values, weights, _, starts, lengths, _ = segments
    # NumPy's stable sort of narrow integers is a radix sort.
    kind: Any = "stable" if values.itemsize <= 2 else "quicksort"
    long = lengths >= _LONG_GROUP
    for start, stop in zip(starts[long].tolist(), (starts + lengths)[long].tolist(), strict=True):
        if weights is None:
            values[start:stop].sort(kind=kind)
        else:
            order = values[start:stop].argsort(kind=kind)
            values[start:stop] = values[start:stop][order]
            weights[start:stop] = weights[start:stop][order]
    for length in np.unique(lengths[~long & (lengths > 1)]).tolist():
        firsts = starts[lengths == length, None]
        index = firsts + np.arange(length)
        if weights is None:
            values[index] = np.sort(values[index], axis=1)
        else:
            order = firsts + np.argsort(values[index], axis=1)
            values[index], weights[index] = values[order], weights[order]


def distinct(segments: Segments) -> tuple[Ints, NDArray[Any], NDArray[Any]]:
    """Return how many distinct values each sorted segment has, the values and their weights."""
    values, weights = segments.values, segments.weights
    new = np.ones(len(values), bool)
    new[1:] = values[1:] != values[:-1]
    new[segments.starts] = True
    firsts = np.flatnonzero(new)
    counts = (
        np.diff(firsts, append=len(values)) if weights is None else np.add.reduceat(weights, firsts)
    )
    sizes = np.diff(np.searchsorted(firsts, segments.starts), append=len(firsts))
    return sizes, values[firsts], counts


def condensed(segments: Segments) -> Segments:
    """Return weighted segments with equal values joined, so that few are left to be sorted."""
    values, weights, groups, starts, _, _ = segments
    if not len(values):
        return segments
    sizes, values, weights = distinct(segments)
    values = values.astype(np.float64)
    low, span = values.min(), np.ptp(values) + 1
    if span * len(starts) <= 4 * len(values) and (values == np.floor(values)).all():
        keys = np.repeat(np.arange(len(starts)) * int(span), sizes) + (values - low).astype(int)
        found = np.flatnonzero(np.bincount(keys))
        weights, values = np.bincount(keys, weights)[found], found % int(span) + low
        sizes = np.bincount(found // int(span))
    return Segments(values, weights, groups, np.cumsum(sizes) - sizes, sizes)


def histograms(segments: Segments) -> Histograms:
    sizes, values, counts = distinct(segments)
    return Histograms(sizes, values.astype(np.float64), counts.astype(np.float64))


def quantiles(segments: Segments, shares: Floats) -> Floats:
    """Return the quantiles of sorted segments, as shares x segments."""
    values, weights, _, starts, lengths, _ = segments
    lasts = starts + lengths - 1
    if weights is not None:
        reached = np.cumsum(weights)
        before, total = reached[starts] - weights[starts], np.add.reduceat(weights, starts)
        found = np.searchsorted(reached, before + total * (shares[:, None] - WEIGHT_TOLERANCE))
        return np.asarray(values[np.clip(found, starts, lasts)], np.float64)
    whole, fraction = np.divmod((lengths - 1) * shares[:, None], 1)
    lower = starts + whole.astype(np.int64)
    return interpolated(values[lower], values[np.minimum(lower + 1, lasts)], fraction)


def interpolated(lower: NDArray[Any], upper: NDArray[Any], fraction: Floats) -> Floats:
    lower = lower.astype(np.float64)
    between = (fraction > 0) & np.isfinite(lower)
    return np.where(between, lower + (upper - lower) * fraction, lower)
