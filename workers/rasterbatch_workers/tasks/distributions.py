"""How often each value occurs in each group: percentiles, majority and histograms."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rasterbatch_workers.core.arrays import Floats, Ints, group_starts
from rasterbatch_workers.tasks.moments import Segments
from rasterbatch_workers.tasks.statistic_names import percentile


class Distribution(NamedTuple):
    """The total weight of each distinct (group, value) pair, sorted by group and value."""

    groups: Ints
    values: Floats
    weights: Floats

    @classmethod
    def of(cls, segments: Segments) -> "Distribution":
        values, weights = segments.values, segments.weights
        groups = np.repeat(segments.groups, segments.lengths)
        if weights is None and values.dtype.kind in "iu" and values.itemsize <= 4:
            # One sort of packed integers is ten times faster than a sort by two keys.
            least = int(np.iinfo(values.dtype).min)
            keys, counts = np.unique((groups << 32) + values - least, return_counts=True)
            return cls(keys >> 32, (keys & 0xFFFFFFFF) + float(least), counts.astype(np.float64))
        shares = np.ones(len(values)) if weights is None else weights
        return cls.merge([cls(groups, values.astype(np.float64), shares)])

    @classmethod
    def merge(cls, parts: list["Distribution"]) -> "Distribution":
        if not parts:
            return cls(np.empty(0, np.int64), np.empty(0), np.empty(0))
        groups, values, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(values)
        order = order[np.argsort(groups[order], kind="stable")]
        groups, values = groups[order], values[order]
        firsts = group_starts(groups, values)
        return cls(groups[firsts], values[firsts], np.add.reduceat(weights[order], firsts))

    def statistic(self, name: str, groups: int, *, weighted: bool) -> Floats:
        """Return one value for each of `groups`, NaN for those without values."""
        result = np.full(groups, np.nan)
        firsts = group_starts(self.groups)
        if name == "variety":
            return np.bincount(self.groups, minlength=groups).astype(np.float64)
        if len(firsts):
            rank = percentile(name)
            result[self.groups[firsts]] = (
                self._commonest(firsts, rarest=name == "minority")
                if rank is None
                else self._quantile(firsts, rank / 100, weighted)
            )
        return result

    def _commonest(self, firsts: Ints, *, rarest: bool) -> Floats:
        # The sort is stable, so a tie goes to the smallest value.
        order = np.lexsort((self.weights if rarest else -self.weights, self.groups))
        return self.values[order[firsts]]

    def _quantile(self, firsts: Ints, share: float, weighted: bool) -> Floats:
        reached = np.cumsum(self.weights)
        before = reached[firsts] - self.weights[firsts]
        total = np.add.reduceat(self.weights, firsts)
        lasts = np.append(firsts[1:], len(reached)) - 1
        if weighted:
            found = np.searchsorted(reached, before + total * (share - 1e-9))
            return np.asarray(self.values[np.clip(found, firsts, lasts)])
        whole, fraction = np.divmod((total - 1) * share, 1)
        lower = self.values[np.searchsorted(reached, before + whole, "right")]
        upper = self.values[
            np.minimum(np.searchsorted(reached, before + whole + 1, "right"), lasts)
        ]
        between = (fraction > 0) & np.isfinite(lower)
        return np.where(between, lower + (upper - lower) * fraction, lower)

    def histograms(self, groups: int) -> list[list[tuple[float, float]]]:
        pairs = list(zip(self.values.tolist(), self.weights.tolist(), strict=True))
        edges = np.searchsorted(self.groups, np.arange(groups + 1)).tolist()
        return [pairs[start:stop] for start, stop in pairwise(edges)]
