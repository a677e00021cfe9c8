"""The statistics that need all of a group's values, computed as soon as the group is complete."""

from collections.abc import Iterator

import numpy as np

from rasterbatch_workers.core.arrays import Flags, Floats, Ints, ragged_range
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.memory import too_large
from rasterbatch_workers.tasks import distributions
from rasterbatch_workers.tasks.distributions import Histograms
from rasterbatch_workers.tasks.moments import Segments
from rasterbatch_workers.tasks.spill import Spill
from rasterbatch_workers.tasks.statistic_names import percentile

BYTES_PER_VALUE = 64
"""The most that a waiting value takes while it is gathered, sorted and counted."""
# Complete groups are finished in lots of about this many values, which stay in the CPU's cache.
_LOT_VALUES = 2**18
# An entry of a histogram is copied on its way to the results file, in both processes.
_HISTOGRAM_BYTES = 16 * 8


class Ranking:
    """Holds the values of incomplete groups, and spills them when they pass `most_values`."""

    def __init__(
        self, uri: str, names: list[str], groups: int, most_values: int, memory_bytes: int
    ) -> None:
        self._uri, self._most_values, self._memory_bytes = uri, most_values, memory_bytes
        self._groups = groups
        self.columns = {
            name: np.full(groups, 0 if name == "variety" else np.nan, np.float64)
            for name in names
            if name != "histogram"
        }
        ranks = {name: rank for name in names if (rank := percentile(name)) is not None}
        self._percentiles, self._shares = list(ranks), np.array(list(ranks.values())) / 100
        self._counts_values = len(ranks) < len(names)
        self._histograms: list[tuple[Ints, Histograms]] | None = (
            [] if "histogram" in names else None
        )
        self._waiting: list[Segments] = []
        self._held = self._kept = 0
        self._weighted = False
        self._spill: Spill | None = None

    def close(self) -> None:
        if self._spill:
            self._spill.close()

    def add(self, segments: Segments) -> bool:
        """Take segments of valid values, and return whether it is time to call `settle`."""
        if len(segments.values):
            if segments.values.dtype.kind in "iu" and segments.values.itemsize == 8:
                # Results are doubles, in which some of these values are no longer distinct.
                segments = segments._replace(values=segments.values.astype(np.float64))
            self._weighted = segments.weights is not None
            self._waiting.append(segments)
            self._held += len(segments.values)
        # Waiting until the values have doubled keeps the total work linear.
        return self._held > min(self._most_values, max(_LOT_VALUES, 2 * self._kept))

    def settle(self, complete: Flags) -> None:
        """Finish the groups that `complete` flags, and make room for more values."""
        try:
            if self._waiting:
                self._settle_waiting(complete)
            if self._spill:
                for group in [each for each in self._spill.weights if complete[each]]:
                    self._finish_spilled(self._spill, group)
        except OSError as error:
            detail = f"its values do not fit in memory, nor in a temporary file ({error})"
            raise ObjectError(self._uri, Reason.TOO_LARGE, f"{detail}; set TMPDIR") from error

    def _settle_waiting(self, complete: Flags) -> None:
        segments, self._waiting = distributions.joined(self._waiting), []
        groups, lengths = segments.groups, segments.lengths
        done = complete[groups]
        spills = done & np.isin(groups, list(self._spill.weights) if self._spill else [])
        if lengths[~done].sum() > self._most_values // 2:
            # The larger groups go, so that few small ones need the slower way.
            sizes = np.bincount(groups, lengths * ~done)[groups]
            order = np.argsort(sizes)
            staying = np.searchsorted(np.cumsum((lengths * ~done)[order]), self._most_values // 4)
            spills |= ~done & (sizes >= sizes[order[staying]])
        if spills.any():
            self._spill = self._spill or Spill()
            self._spill.add(_sorted(segments, spills))
        if (done & ~spills).any():
            self._finish(_sorted(segments, done & ~spills))
        if len(waiting := np.flatnonzero(~done & ~spills)):
            self._waiting = [distributions.by_group(segments, waiting)]
        self._held = self._kept = int(lengths[waiting].sum())

    def _finish(self, segments: Segments) -> None:
        if self._percentiles:
            self._store_percentiles(
                segments.groups, distributions.quantiles(segments, self._shares)
            )
        if self._counts_values:
            histograms = distributions.histograms(segments)
            self._store_counts(segments.groups, histograms, histograms.sizes)

    def _store_percentiles(self, groups: Ints, found: Floats) -> None:
        for name, values in zip(self._percentiles, found, strict=True):
            self.columns[name][groups] = values

    def _store_counts(self, groups: Ints, histograms: Histograms, variety: Ints) -> None:
        for name in self.columns.keys() & {"majority", "minority"}:
            self.columns[name][groups] = histograms.commonest(rarest=name == "minority")
        if "variety" in self.columns:
            self.columns["variety"][groups] = variety
        if self._histograms is not None:
            self._histograms.append((groups, histograms))

    def _finish_spilled(self, spill: Spill, group: int) -> None:
        """Compute a group's statistics in one pass over its values in ascending order."""
        total = spill.weights[group]
        # Each target is the weight that the values up to the wanted one must reach.
        whole, fraction = np.divmod((total - 1) * self._shares, 1)
        targets = np.minimum([whole + 1, whole + 2], total)
        if self._weighted:
            targets = np.tile(total * (self._shares - distributions.WEIGHT_TOLERANCE), (2, 1))
        found, kept, variety = np.full(targets.shape, np.nan), [], 0
        for part, before, after in _with_totals(spill.pop(group, self._most_values // 2)):
            inside = np.isnan(found) & (targets <= after)
            if not (inside.any() or self._counts_values):
                continue
            distributions.sort_within(part)
            histogram = distributions.histograms(part)
            at = np.searchsorted(before + np.cumsum(histogram.counts), targets[inside])
            found[inside] = histogram.values[np.minimum(at, len(histogram.values) - 1)]
            variety += len(histogram.values)
            fits = (
                self._histograms is not None
                and self._histogram_bytes(variety) <= self._memory_bytes
            )
            kept.append(histogram if fits else _extremes(histogram))
        if self._histograms is not None and self._histogram_bytes(variety) > self._memory_bytes:
            what = f"a histogram of {variety:,} distinct values"
            raise too_large(self._uri, what, self._histogram_bytes(variety), self._memory_bytes)
        groups = np.array([group])
        self._store_percentiles(
            groups,
            distributions.interpolated(found[0], found[1], fraction * (not self._weighted))[
                :, None
            ],
        )
        if self._counts_values:
            merged = Histograms.join(kept)
            merged = merged._replace(sizes=np.array([len(merged.values)]))
            self._store_counts(groups, merged, np.array([variety]))

    def _histogram_bytes(self, more_entries: int) -> int:
        entries = sum(len(each.values) for _, each in self._histograms or ())
        return (entries + more_entries) * _HISTOGRAM_BYTES

    def histograms(self) -> Histograms | None:
        """Return the histograms of all groups in order, if they were asked for."""
        if self._histograms is None:
            return None
        groups = np.concatenate([np.empty(0, np.int64), *(each for each, _ in self._histograms)])
        sizes, values, counts = Histograms.join([each for _, each in self._histograms])
        self._histograms.clear()
        order, all_sizes = np.argsort(groups), np.zeros(self._groups, np.int64)
        index = ragged_range((np.cumsum(sizes) - sizes)[order], sizes[order])
        all_sizes[groups] = sizes
        return Histograms(all_sizes, values[index], counts[index])


def _sorted(segments: Segments, chosen: Flags) -> Segments:
    grouped = distributions.by_group(segments, np.flatnonzero(chosen))
    distributions.sort_within(grouped)
    return grouped


def _with_totals(parts: Iterator[Segments]) -> Iterator[tuple[Segments, float, float]]:
    """Yield each part with the total weight before it and after it."""
    total = 0.0
    for part in parts:
        assert part.weights is not None
        before, total = total, total + float(part.weights.sum())
        yield part, before, total


def _extremes(histogram: Histograms) -> Histograms:
    """Return only the entries of one group that may be its majority or its minority."""
    entries = np.unique([histogram.counts.argmin(), histogram.counts.argmax()])
    return Histograms(
        np.array([len(entries)]), histogram.values[entries], histogram.counts[entries]
    )
