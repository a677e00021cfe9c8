"""Running totals of unit results, in memory that does not grow with the number of units."""

import heapq
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from rasterbatch.records.events import UnitFinished
from rasterbatch.records.record import Prefix, RunRecord, Slow
from rasterbatch_workers.core.meter import Usage
from rasterbatch_workers.core.redaction import redact

MAX_EXAMPLES = 20
_STEPS_PER_DOUBLING = 16
_MAX_NOTES_PER_TOPIC = 50


@dataclass(slots=True)
class _PrefixLoad:
    objects: int = 0
    requests: int = 0
    throttles: int = 0


class Tally:
    """Accumulates latencies, load per prefix and the workers' notes for the run record."""

    def __init__(self, prefixes: list[str]) -> None:
        self._prefixes = prefixes
        self.ok_units = self.stale = 0
        self.stale_uris: list[str] = []
        self.notes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._by_prefix = [_PrefixLoad() for _ in prefixes]
        self._slowest: list[tuple[float, str]] = []
        self._latencies: Counter[int] = Counter()

    def add_requests(self, usage: Usage, prefix: int) -> None:
        load = self._by_prefix[prefix]
        load.requests += usage.total_requests
        load.throttles += usage.throttles

    def add(self, finished: UnitFinished) -> None:
        unit, result, prefix = finished
        self._by_prefix[prefix].objects += unit.object_count
        self.add_requests(result.usage, prefix)
        if result.error:
            return
        self.ok_units += 1
        self._latencies[math.ceil(math.log2(result.seconds) * _STEPS_PER_DOUBLING)] += 1
        keep = heapq.heappush if len(self._slowest) < MAX_EXAMPLES else heapq.heappushpop
        keep(self._slowest, (result.seconds, unit.name))
        for topic, note in result.notes:
            if topic == "stale":
                self.stale += 1
                if self.stale <= MAX_EXAMPLES:
                    self.stale_uris.append(redact(note))
            else:
                kinds = self.notes[topic]
                kinds[note if note in kinds or len(kinds) < _MAX_NOTES_PER_TOPIC else "other"] += 1

    def add_to(self, record: RunRecord) -> None:
        record["objects"]["stale"], record["stale"] = self.stale, self.stale_uris
        record["opened"], record["read"] = dict(self.notes["opened"]), dict(self.notes["read"])
        record["values"] = dict(self.notes["values"])
        record["with_sidecars"] = self.notes["sidecars"].total()
        record["latency_s"], record["slowest"] = self.latency_s(), self.slowest()
        record["prefixes"] = self.prefixes()

    def latency_s(self) -> dict[str, float]:
        """Return percentiles that are within 5% of the true ones."""
        if not self._latencies:
            return {}
        steps, counts = np.array(sorted(self._latencies.items())).T
        shares = np.cumsum(counts) / counts.sum()
        return {
            f"p{rank}": round(
                2 ** (float(steps[np.searchsorted(shares, rank / 100)]) / _STEPS_PER_DOUBLING), 4
            )
            for rank in (50, 90, 99)
        }

    def prefixes(self) -> list[Prefix]:
        return [
            Prefix(
                prefix=name, objects=load.objects, requests=load.requests, throttles=load.throttles
            )
            for name, load in zip(self._prefixes, self._by_prefix, strict=True)
            if load.objects
        ]

    def slowest(self) -> list[Slow]:
        ranked = sorted(self._slowest, reverse=True)
        return [Slow(uri=uri, seconds=round(seconds, 3)) for seconds, uri in ranked]
