"""Every decision of the dispatcher: which unit starts on which worker, and what is tried again.

Nothing here waits, reads a clock or sends a message. The dispatcher reports each event with its
time, and carries out the `Start` and `Finished` values that it gets back.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rasterbatch.execution.breaker import Breaker
from rasterbatch.execution.budget import Allowances, Budget
from rasterbatch.execution.concurrency import Concurrency
from rasterbatch.execution.queue import UnitQueue
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.errors import BudgetSpent, ObjectError, Reason, RunFailed
from rasterbatch_workers.core.meter import Kind, Usage
from rasterbatch_workers.core.units import OPEN_OBJECTS, Unit
from rasterbatch_workers.core.uris import split_bucket
from rasterbatch_workers.core.windows import Rows
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.storage.retry import WrongRegion
from rasterbatch_workers.storage.s3.access import SharedAccess

W = TypeVar("W", bound=Hashable)
"""The type by which the caller identifies a worker."""

_FIRST_UNITS_PER_WORKER = 32
_CRASHES_ALONE = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class DispatchConfig:
    """The limits within which units are started."""

    budget: Budget
    breaker: Breaker
    objects_per_worker: int
    """How many objects one worker has the memory to keep open."""
    finished_bytes: int = 2**26
    """The memory for the lists of finished windows that the units in flight carry."""
    concurrency: int | None = None
    """The number of units in flight; None to find the best."""
    deadline: float | None = None
    """No new unit starts after this time."""
    costliest_kind: Kind = "get"
    """The most expensive kind of request that a unit sends."""
    with_metadata: bool = False
    """Whether units carry the columns of the manifest."""


class PoolStatus(NamedTuple, Generic[W]):
    ready: Sequence[W]
    expected: int
    """How many workers there will be once all have started."""


class Start(NamedTuple, Generic[W]):
    """Send `unit` to `worker`."""

    worker: W
    unit: Unit


class Finished(NamedTuple):
    """A slice of a unit has its final result, and will not be tried again."""

    unit: Unit
    result: UnitResult


class Refused(NamedTuple):
    """A unit failed in a way that renewed credentials or another region might fix."""

    finished: Finished
    error: ObjectError
    access: SharedAccess
    """The access that the unit was sent with."""


class _InFlight(NamedTuple):
    unit: Unit
    sent_at: float
    access: SharedAccess


class DispatchState(Generic[W]):
    """The state of one work list. Each unit is queued, in flight, refused or finished."""

    def __init__(self, work: WorkList, config: DispatchConfig) -> None:
        self._prefix_of, self._config = work.prefix_groups, config
        self._queue = UnitQueue(work, with_metadata=config.with_metadata)
        self._allowances = Allowances(config.budget, config.costliest_kind)
        # A unit of a period opens its objects as it needs them, and closes others to make room.
        open_at_once = min(work.most_sources, OPEN_OBJECTS) if work.mosaics else work.most_sources
        self._most_per_worker = max(1, config.objects_per_worker // open_at_once)
        self._auto = Concurrency(_FIRST_UNITS_PER_WORKER, self._most_per_worker)
        self._in_flight: dict[int, _InFlight] = {}
        self._running: defaultdict[W, set[int]] = defaultdict(set)
        self._retry_alone: deque[Unit] = deque()
        self._crashes: Counter[int] = Counter()
        self._requests_per_unit = float(work.most_sources)
        self._access = SharedAccess()
        self.unfinished = len(work)
        self.workers_are_full = False
        """Whether the limit on concurrency is what last kept a unit from starting."""
        self.refused: list[Refused] = []
        self.wanted_buckets: set[str] = set()
        """The S3 buckets that the next unit needs, and that the workers have no access to yet."""

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def resumes_at(self) -> float | None:
        """When the first prefix that is being slowed down may start another unit."""
        return self._queue.resumes_at

    def concurrency(self, workers: int) -> int:
        """Return the current limit on units in flight."""
        wanted = self._config.concurrency or self._auto.limit * workers
        return min(wanted, self._most_per_worker * workers)

    def is_past_deadline(self, now: float) -> bool:
        """Return whether the deadline has passed, and no unit that has begun waits to go on."""
        if self._config.deadline is None or now <= self._config.deadline:
            return False
        return not _finished_bytes(self._queue.returned)

    def start_units(self, now: float, pool: PoolStatus[W]) -> list[Start[W]]:
        """Return the units to start now, and count them as in flight.

        Raise BudgetSpent or RunFailed if no unit may ever start again and none is in flight.
        """
        starts: list[Start[W]] = []
        while (self._queue or self._retry_alone) and not self.is_past_deadline(now):
            exhausted, tripped = self._allowances.exhausted, self._config.breaker.tripped
            if exhausted or tripped:
                if self._in_flight or self.refused:
                    break
                raise BudgetSpent if exhausted else RunFailed(tripped)
            worker, alone = self._free_worker(pool)
            self.workers_are_full = worker is None
            if worker is None or (not alone and self._next_is_too_large(pool)):
                break
            unit = self._retry_alone.popleft() if alone else self._queue.pop(now)
            if unit is None:
                break
            if admitted := self._admit(unit, pool):
                self._queue.pacers[self._prefix_of[unit.number]].sent(now, self._requests_per_unit)
                self._in_flight[unit.number] = _InFlight(admitted, now, self._access)
                self._running[worker].add(unit.number)
                starts.append(Start(worker, admitted))
            else:
                (self._retry_alone.appendleft if alone else self._queue.put_back)(unit)
                if not self._allowances.exhausted:
                    break
        return starts

    def _next_is_too_large(self, pool: PoolStatus[W]) -> bool:
        """Return whether the next unit must wait, because those in flight carry too much."""
        size_bytes = _finished_bytes(self._queue.returned)
        if not size_bytes or self.in_flight <= pool.expected:
            return False
        carried = sum(_finished_bytes(each.unit) for each in self._in_flight.values())
        return carried + size_bytes > self._config.finished_bytes

    def _free_worker(self, pool: PoolStatus[W]) -> tuple[W | None, bool]:
        """Return a worker that has room, and whether it is to retry one unit alone."""
        running, workers = self._running, list(pool.ready)
        if self._crashes:
            # A worker that is retrying a unit alone gets no other.
            workers = [each for each in workers if running[each].isdisjoint(self._crashes)]
        if self._retry_alone and workers:
            idlest = min(workers, key=lambda each: len(running[each]))
            if not running[idlest]:
                return idlest, True
            workers.remove(idlest)  # It gets no new unit, so that it becomes idle.
        # Leave a share for workers that are still starting. Otherwise the first worker to be ready
        # would take all of a short work list.
        concurrency = self.concurrency(pool.expected)
        share = -(-min(concurrency, self.unfinished) // pool.expected)
        worker = min(workers, key=lambda each: len(running[each]), default=None)
        if worker is None or len(running[worker]) >= share or self.in_flight >= concurrency:
            return None, False
        return worker, False

    def _admit(self, unit: Unit, pool: PoolStatus[W]) -> Unit | None:
        """Return the unit with its allowance, or None if it must wait for budget or S3 access."""
        for asset in unit.assets:
            for uri in (asset.uri, *(asset.sidecars or ())):
                if uri.startswith("s3://") and split_bucket(uri)[0] not in self._access.buckets:
                    self.wanted_buckets.add(split_bucket(uri)[0])
        if self.wanted_buckets:
            return None
        if not self._config.budget.limit:
            return unit
        limit = self._allowances.grant(
            unit.number, concurrency=self.concurrency(pool.expected), alone=not self._in_flight
        )
        return None if limit is None else unit._replace(limit=limit)

    def on_result(
        self, now: float, worker: W, result: UnitResult, *, workers: int, saturated: bool
    ) -> Finished | None:
        """Return the unit if this result is for the sink, or None if the slice may be retried.

        Raise the result's error if that must end the whole run. `workers` is the size of the pool,
        and `saturated` says that the workers' cores are busy.
        """
        self._running[worker].discard(result.number)
        unit, _, access = self._in_flight.pop(result.number)
        usage, error = result.usage, result.error
        self._config.budget.release(unit.limit, usage)
        if error is None:
            accepted = usage.total_requests - usage.throttles
            self._requests_per_unit += (accepted - self._requests_per_unit) * 0.1
            self._queue.pacers[self._prefix_of[unit.number]].accepted(now, accepted)
            if unit.limit:
                self._allowances.finished(unit.number, usage)
            self._auto.finished(
                now, was_full=self.workers_are_full, saturated=saturated, workers=workers
            )
            if result.output and result.output.more:
                self._queue_next_slice(unit, result.output.windows)
                return Finished(unit, result)
        elif isinstance(error, BudgetSpent) and unit.limit:
            self._allowances.ran_out(unit.number, unit.limit)
            self._queue.put_back(unit)
            return None
        elif not isinstance(error, ObjectError):
            raise error
        elif _other_access_may_help(error):
            self.refused.append(Refused(Finished(unit, result), error, access))
            return None
        return self._finish(Finished(unit, result))

    def _queue_next_slice(self, unit: Unit, covered: Rows) -> None:
        self._crashes.pop(unit.number, None)
        finished = covered if unit.finished is None else np.concatenate([unit.finished, covered])
        self._queue.put_back(unit._replace(finished=finished))

    def on_throttle(self, now: float, number: int) -> None:
        """Slow down the prefix of a unit that the store has throttled."""
        if sent := self._in_flight.get(number):
            self._queue.pacers[self._prefix_of[number]].throttled(now, sent.sent_at)

    def on_access(self, access: SharedAccess, corrected: int) -> list[Finished]:
        """Adopt new S3 access, and return the refused units that have now failed for good.

        `access` reflects the errors of the first `corrected` units of `refused`. Each of those is
        retried if the access to its bucket has changed, and fails otherwise.
        """
        self._access = access
        self.wanted_buckets -= access.buckets.keys()
        failed = []
        for finished, error, used in self.refused[:corrected]:
            bucket = split_bucket(error.uri)[0]
            if access.buckets[bucket] != used.buckets[bucket]:
                self._queue.put_back(finished.unit)
            else:
                failed.append(self._finish(finished))
        del self.refused[:corrected]
        return failed

    def running_on(self, worker: W) -> int:
        return len(self._running[worker])

    def on_exit(self, worker: W, cause: str) -> list[Finished]:
        """Retry a dead worker's units one at a time, to find which of them causes the crash.

        Return the unit that has now crashed a worker too often, if there is one.
        """
        numbers, failed = sorted(self._running.pop(worker, ())), []
        for number in numbers:
            # The unit's allowance is never released, since all of it may have been spent.
            unit = self._in_flight.pop(number).unit
            self._crashes[number] += len(numbers) == 1
            if self._crashes[number] < _CRASHES_ALONE:
                self._retry_alone.append(unit)
            else:
                detail = f"the worker died each time that it ran this alone ({cause})"
                error = ObjectError(unit.name, Reason.CRASHED, detail)
                failed.append(
                    self._finish(Finished(unit, UnitResult(number, Usage(), 0, error=error)))
                )
        return failed

    def _finish(self, finished: Finished) -> Finished:
        self.unfinished -= 1
        self._crashes.pop(finished.unit.number, None)
        if isinstance(error := finished.result.error, ObjectError):
            self._config.breaker.failed(error)
        else:
            self._config.breaker.succeeded()
        return finished


def _finished_bytes(unit: Unit | None) -> int:
    return 0 if unit is None or unit.finished is None else unit.finished.nbytes


def _other_access_may_help(error: ObjectError) -> bool:
    outdated = isinstance(error, WrongRegion) or error.reason is Reason.EXPIRED_CREDENTIALS
    return outdated and error.uri.startswith("s3://")
