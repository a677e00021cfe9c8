"""The units still to start, in work-list order except where a prefix is being held back."""

import heapq
from collections import deque

import numpy as np

from rasterbatch.execution.pacing import Pacer
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.units import Unit

_UNITS_AHEAD = 4096


class UnitQueue:
    """Makes messages of only a few units per lane at a time."""

    def __init__(self, work: WorkList, *, with_metadata: bool) -> None:
        self._work, self._with_metadata = work, with_metadata
        prefix_groups = len(work.prefix_names)
        sizes = np.bincount(work.prefix_groups, minlength=prefix_groups)
        self._unmade = np.split(
            np.argsort(work.prefix_groups, kind="stable"), np.cumsum(sizes)[:-1]
        )
        self._made: list[deque[Unit]] = [deque() for _ in range(prefix_groups)]
        self._ready = [
            (int(numbers[0]), prefix_group)
            for prefix_group, numbers in enumerate(self._unmade)
            if len(numbers)
        ]
        heapq.heapify(self._ready)
        self._paused: list[tuple[float, int, int]] = []
        self._returned: deque[Unit] = deque()
        self.pacers = [Pacer() for _ in range(prefix_groups)]

    def __bool__(self) -> bool:
        return bool(self._returned or self._ready or self._paused)

    @property
    def resumes_at(self) -> float | None:
        """When the first held-back prefix may go on."""
        return self._paused[0][0] if self._paused else None

    def put_back(self, unit: Unit) -> None:
        self._returned.appendleft(unit)

    def pop(self, now: float) -> Unit | None:
        """Return the next unit that may start now."""
        if self._returned:
            return self._returned.popleft()
        while self._paused and self._paused[0][0] <= now:
            heapq.heappush(self._ready, heapq.heappop(self._paused)[1:])
        while self._ready:
            number, prefix_group = heapq.heappop(self._ready)
            if self.pacers[prefix_group].ready_at <= now:
                return self._next_of(prefix_group)
            heapq.heappush(self._paused, (self.pacers[prefix_group].ready_at, number, prefix_group))
        return None

    def _next_of(self, prefix_group: int) -> Unit:
        made = self._made[prefix_group]
        if len(made) < 2 and len(unmade := self._unmade[prefix_group]):
            step = _UNITS_AHEAD // len(self._made)
            made += self._work.units(unmade[:step], with_metadata=self._with_metadata)
            self._unmade[prefix_group] = unmade[step:]
        unit = made.popleft()
        if made:
            heapq.heappush(self._ready, (made[0].number, prefix_group))
        return unit
