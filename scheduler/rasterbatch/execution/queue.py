"""The units still to start, in work-list order except where a prefix is being slowed down."""

import heapq
from collections import deque

import numpy as np

from rasterbatch.execution.pacing import Pacer
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.units import Unit

_UNITS_AHEAD = 4096
_OBJECTS_AHEAD = 8 * _UNITS_AHEAD


class UnitQueue:
    """One queue per prefix group. `Unit` objects are built a batch at a time, to save memory."""

    def __init__(self, work: WorkList, *, with_metadata: bool) -> None:
        self._units_ahead = min(_UNITS_AHEAD, _OBJECTS_AHEAD // work.most_sources)
        self._work, self._with_metadata = work, with_metadata
        group_count = len(work.prefix_names)
        sizes = np.bincount(work.prefix_groups, minlength=group_count)
        self._unbuilt = np.split(
            np.argsort(work.prefix_groups, kind="stable"), np.cumsum(sizes)[:-1]
        )
        self._built: list[deque[Unit]] = [deque() for _ in range(group_count)]
        self._ready = [
            (int(numbers[0]), prefix_group)
            for prefix_group, numbers in enumerate(self._unbuilt)
            if len(numbers)
        ]
        heapq.heapify(self._ready)
        self._paused: list[tuple[float, int, int]] = []
        self._returned: deque[Unit] = deque()
        self.pacers = [Pacer() for _ in range(group_count)]

    def __bool__(self) -> bool:
        return bool(self._returned or self._ready or self._paused)

    @property
    def resumes_at(self) -> float | None:
        """The earliest time at which a paused prefix group may start a unit."""
        return self._paused[0][0] if self._paused else None

    @property
    def returned(self) -> Unit | None:
        """The next unit, if it is one that was put back."""
        return self._returned[0] if self._returned else None

    def put_back(self, unit: Unit) -> None:
        """Return a unit to the front of the queue."""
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
        built = self._built[prefix_group]
        if len(built) < 2 and len(unbuilt := self._unbuilt[prefix_group]):
            step = max(2, self._units_ahead // len(self._built))
            built += self._work.units(unbuilt[:step], with_metadata=self._with_metadata)
            self._unbuilt[prefix_group] = unbuilt[step:]
        unit = built.popleft()
        if built:
            heapq.heappush(self._ready, (built[0].number, prefix_group))
        return unit
