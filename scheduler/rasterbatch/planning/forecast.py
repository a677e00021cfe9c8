"""Predicting the cost of a work list from a weighted sample of its units."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.meter import Usage
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.gdal.settings import COPY_FIRST_BYTES
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.tasks.estimate import Estimate

# Units with a block index are estimated without any request, so only time limits their number.
_MOST_INDEXED_UNITS = 2000
_NOTHING = Estimate(frames=0, requests=0, size_bytes=0, default_gdal_reads=0)


class UnitSample(NamedTuple):
    numbers: Ints
    weights: NDArray[np.float64]
    """How many units of the work list each sampled unit represents."""
    unrepresented: Flags
    """Which units no sampled unit represents, because the sample is too small."""


def has_layouts(work: WorkList) -> Flags:
    """Return which units have a block index for every object."""
    if (layouts := work.catalog.column("layout")) is None:
        return np.zeros(len(work), bool)
    return _for_all(work, layouts.is_valid().to_numpy()[work.sources.flat()])


def choose(work: WorkList, *, most_opens: int, uses_index: bool) -> UnitSample:
    """Return a stratified sample of the units: indexed, small enough to fetch whole, and others."""
    sizes = _sizes(work)
    indexed = has_layouts(work) & _for_all(work, sizes > COPY_FIRST_BYTES) & uses_index
    small = _fetched_whole(work, sizes)
    others = ~indexed & ~small
    small_opens = _share(most_opens, int(small.sum()), int(others.sum()))
    kinds = [
        (indexed, _MOST_INDEXED_UNITS),
        (small, small_opens),
        (others, most_opens - small_opens),
    ]
    # Cost depends most on the number of windows, and then on size, so sample evenly along that
    # order.
    ranked = np.lexsort((work.keys, work.sources.reduce(np.add, sizes), work.window_counts))
    numbers, weights, unrepresented = [], [], np.zeros(len(work), bool)
    for kind, most in kinds:
        candidates = ranked[kind[ranked]]
        count = min(most, len(candidates))
        step = len(candidates) / max(1, count)
        numbers.append(candidates[((np.arange(count) + 0.5) * step).astype(int)])
        weights.append(np.full(count, step))
        unrepresented |= kind & (count == 0)
    return UnitSample(np.concatenate(numbers), np.concatenate(weights), unrepresented)


class Forecast:
    """A Sink that scales the estimates of a sample's units up to the whole work list."""

    full = False

    def __init__(self, work: WorkList, sample: UnitSample) -> None:
        self.errors: list[ObjectError] = []
        objects = work.sources.sizes
        self._weights = sample.weights
        sizes, remote = _sizes(work), _remote(work)
        whole = _fetched_whole(work, sizes)
        self._size_is_known = whole[sample.numbers]
        # For unrepresented units, count only what is certain: one request per object.
        windows = np.where(sample.unrepresented, work.window_counts, 0)
        plain_opens = int((windows * objects)[remote].sum())
        self._sums = defaultdict[str, float](
            float,
            bytes=int(work.sources.reduce(np.add, sizes)[whole & remote].sum()),
            get=int(objects[sample.unrepresented & remote].sum()),
            windows=int(windows.sum()),
            frames=int(windows.sum()),
            plain_opens=plain_opens,
            default_gdal_reads=plain_opens,
        )

    def add(self, unit: Unit, result: UnitResult) -> None:
        if isinstance(result.error, ObjectError):
            self.errors.append(result.error)
        opening, output = result.usage, result.output
        pixels: Estimate = (output and output.rows) or _NOTHING
        found = {"windows": len(output.windows) if output else 0, "frames": pixels.frames}
        if opening.total_requests or pixels.requests:
            found |= {
                "get": max(0, opening.requests["get"] - opening.retries) + pixels.requests,
                "head": opening.requests["head"],
                "plain_opens": pixels.frames * len(unit.assets),
                "default_gdal_reads": pixels.default_gdal_reads,
            }
            if not self._size_is_known[result.number]:
                found["bytes"] = opening.bytes_read + pixels.size_bytes
        for name, value in found.items():
            self._sums[name] += value * self._weights[result.number]

    @property
    def windows(self) -> int:
        return self._total("windows")

    @property
    def frames(self) -> int:
        """The number of windows, counting distant parts of one field separately."""
        return self._total("frames")

    def reading(self) -> Usage:
        return Usage.of(self._total("bytes"), get=self._total("get"), head=self._total("head"))

    def default_gdal(self) -> Usage:
        """Return the usage of one open per window: a LIST, a header GET, and its ranges."""
        opens = self._total("plain_opens")
        return Usage.of(
            self._total("bytes"), list=opens, get=opens + self._total("default_gdal_reads")
        )

    def _total(self, name: str) -> int:
        return round(float(self._sums[name]))


def _share(total: int, ours: int, theirs: int) -> int:
    """Return the part of `total` in proportion to `ours`; each side gets some if possible."""
    if not ours or not theirs:
        return total if ours else 0
    return min(max(1, round(total * ours / (ours + theirs))), max(0, total - 1))


def _sizes(work: WorkList) -> Ints:
    """Return the size of every source of every unit, with 0 where it is unknown."""
    sizes = work.of_sources("size")
    if sizes is None:
        return np.zeros(work.sources.total, np.int64)
    return np.asarray(sizes.fill_null(0).to_numpy())


def _for_all(work: WorkList, of_sources: Flags) -> Flags:
    return work.sources.reduce(np.logical_and, of_sources)


def _fetched_whole(work: WorkList, sizes: Ints) -> Flags:
    return _for_all(work, (sizes > 0) & (sizes <= COPY_FIRST_BYTES))


def _remote(work: WorkList) -> Flags:
    has_scheme = pc.match_substring(work.catalog.objects["uri"], "://")
    return np.asarray(has_scheme.to_numpy()[work.sources.firsts])
