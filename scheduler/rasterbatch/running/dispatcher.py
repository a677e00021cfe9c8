"""Handing units to workers until the work list, the budget or the caller's patience ends."""

import asyncio
import contextlib
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rasterbatch import logs
from rasterbatch.planning.worklist import WorkList
from rasterbatch.running.access import WorkerAccess
from rasterbatch.running.breaker import Breaker
from rasterbatch.running.budget import Allowances, Budget
from rasterbatch.running.concurrency import Concurrency
from rasterbatch.running.crew import Crew
from rasterbatch.running.links import Died, Link
from rasterbatch.running.queue import UnitQueue
from rasterbatch_workers.errors import (
    BudgetSpent,
    ObjectError,
    Reason,
    RunFailed,
)
from rasterbatch_workers.messages import Job, Outcome, Report, Throttled, Unit
from rasterbatch_workers.storage.access import SharedAccess
from rasterbatch_workers.storage.meter import Usage
from rasterbatch_workers.storage.uris import scheme

_FIRST_UNITS_PER_WORKER = 32
_TICK_S = 0.25
_CRASHES_ALONE = 2


class Sink(Protocol):
    """Where outcomes go."""

    @property
    def full(self) -> bool:
        """Whether no more units should start for now."""
        ...

    def add(self, outcome: Outcome) -> None:
        """Take the final outcome of a unit: its product, or an ObjectError."""
        ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """What a dispatcher works within."""

    job: Job
    budget: Budget
    breaker: Breaker
    access: WorkerAccess | None
    """None where no unit is on S3."""
    concurrency: int | None
    """None to find the best."""
    deadline: float | None = None
    """On the monotonic clock: start no unit after it."""


class _Flight(NamedTuple):
    unit: Unit
    sent_at: float
    access: SharedAccess


class Dispatcher:
    """Runs one work list. It is driven by the workers' reports, and keeps no queue of them."""

    def __init__(self, work: WorkList, crew: Crew, sink: Sink, terms: Terms) -> None:
        self._work, self._crew, self._sink, self._terms = work, crew, sink, terms
        job = terms.job
        self._queue = UnitQueue(work, with_metadata=job.task.labels == "attributes")
        writes = bool(scheme(job.task.files_uri or ""))
        self._allowances = Allowances(terms.budget, "put" if writes else "get")
        self._per_worker = max(1, crew.resources.units_each // work.most_sources)
        self._auto = Concurrency(_FIRST_UNITS_PER_WORKER, self._per_worker)
        self._flights: dict[int, _Flight] = {}
        self._suspects: deque[Unit] = deque()
        self._crashes: Counter[int] = Counter()
        self._refused: list[tuple[_Flight, Outcome, ObjectError]] = []
        self._requests_per_unit = float(work.most_sources)
        self._was_full = False
        self._unfinished = len(work)
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self.lost_counts = False
        """Whether a worker died or hung with requests that it never reported."""

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    @property
    def concurrency(self) -> int:
        workers = self._crew.expected
        return min(
            self._terms.concurrency or self._auto.limit * workers, self._per_worker * workers
        )

    async def run(self) -> None:
        """Return when every unit has an outcome; raise if the run must end before that."""
        self._crew.listener = self._on_report
        try:
            while self._unfinished:
                self._changed.clear()
                await self._renew_access()
                if failure := self._failure or self._crew.failure:
                    raise failure
                if not self._dispatch() and not self._flights:
                    break
                resumes_at = self._queue.resumes_at or float("inf")
                wait_s = min(_TICK_S, max(0.002, resumes_at - time.monotonic()))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S if self._was_full else wait_s):
                        await self._changed.wait()
        except BaseException:
            await self._crew.close()
            self.lost_counts |= bool(self._flights)
            raise
        if self._failure:
            raise self._failure

    def wake(self) -> None:
        """Look again at what can start, such as when the sink has room."""
        self._changed.set()

    def abort(self, error: BaseException) -> None:
        """Make `run` raise `error`, unless it has another to raise."""
        self._failure = self._failure or error
        self.wake()

    async def _renew_access(self) -> None:
        """Give the workers current keys and regions, and retry the units that lacked them."""
        access, refused = self._terms.access, list(self._refused)
        if access is None:
            return
        try:
            for flight, _, error in refused:
                await access.correct(error, flight.access)
            await access.refresh()
        except BudgetSpent:
            if not self._flights:
                raise
            # A unit that ends returns the part of its allowance that it has not used.
            await self._changed.wait()
            return
        self._crew.share(access.shared)
        del self._refused[: len(refused)]
        for flight, outcome, error in refused:
            if access.has_changed(error.uri, flight.access):
                self._queue.put_back(flight.unit)
            else:
                self._conclude(outcome)

    def _dispatch(self) -> bool:
        """Start what may start, and return whether more is to come."""
        now, terms = time.monotonic(), self._terms
        if terms.deadline and now > terms.deadline:
            return False
        while (self._queue or self._suspects) and not self._sink.full:
            if self._allowances.exhausted or terms.breaker.tripped:
                if self._flights or self._refused:
                    break
                raise (
                    BudgetSpent if self._allowances.exhausted else RunFailed(terms.breaker.tripped)
                )
            link, alone = self._free_link()
            self._was_full = link is None
            unit = link and (self._suspects.popleft() if alone else self._queue.pop(now))
            if not link or not unit:
                break
            if not self._send(link, unit, now):
                (self._suspects.appendleft if alone else self._queue.put_back)(unit)
                if not self._allowances.exhausted:
                    break
        return True

    def _free_link(self) -> tuple[Link | None, bool]:
        """Return a worker that has room, and whether it is to run a suspect on its own."""
        links = [link for link in self._crew.links if link.ready]
        if self._crashes:
            links = [
                link for link in links if not any(number in self._crashes for number in link.units)
            ]
        if self._suspects and links:
            idlest = min(links, key=lambda link: len(link.units))
            if not idlest.units:
                return idlest, True
            links.remove(idlest)  # It drains, so that it can take a suspect.
        # Workers that are still starting keep their share, or the first would take a short list.
        workers = self._crew.expected
        share = -(-min(self.concurrency, self._unfinished) // workers)
        link = min(links, key=lambda link: len(link.units), default=None)
        if link is None or len(link.units) >= share or len(self._flights) >= self.concurrency:
            return None, False
        return link, False

    def _send(self, link: Link, unit: Unit, now: float) -> bool:
        access = self._terms.access
        if access and not access.covers(unit):
            self.wake()  # The next round settles the unit's bucket.
            return False
        if self._terms.budget.limit:
            limit = self._allowances.grant(
                unit.number, concurrency=self.concurrency, alone=not self._flights
            )
            if limit is None:
                return False
            unit = unit._replace(limit=limit)
        self._queue.pacers[self._work.lanes[unit.number]].sent(now, self._requests_per_unit)
        self._flights[unit.number] = _Flight(unit, now, self._crew.access)
        link.units.add(unit.number)
        link.send(unit)
        return True

    def _on_report(self, link: Link, report: Report | Died) -> None:
        self._changed.set()
        try:
            if isinstance(report, Outcome):
                link.units.discard(report.number)
                self._on_outcome(self._flights.pop(report.number), report)
            elif isinstance(report, Throttled) and (flight := self._flights.get(report.number)):
                self._queue.pacers[self._work.lanes[report.number]].throttled(
                    time.monotonic(), flight.sent_at
                )
            elif isinstance(report, Died) and link.units:
                self._on_death(link, report.cause)
        except Exception as error:  # It would otherwise be taken for a failure of the link.
            self.abort(error)

    def _on_outcome(self, flight: _Flight, outcome: Outcome) -> None:
        now, usage, error = time.monotonic(), outcome.usage, outcome.error
        self._terms.budget.settle(flight.unit.limit, usage)
        if error is None:
            accepted = usage.total_requests - usage.throttles
            self._requests_per_unit += (accepted - self._requests_per_unit) * 0.1
            self._queue.pacers[self._work.lanes[outcome.number]].accepted(now, accepted)
            if flight.unit.limit:
                self._allowances.finished(outcome.number, usage)
            crew = self._crew
            self._auto.finished(
                now, was_full=self._was_full, saturated=crew.saturated, workers=crew.expected
            )
            self._conclude(outcome)
        elif isinstance(error, BudgetSpent) and flight.unit.limit:
            self._allowances.ran_out(outcome.number, flight.unit.limit)
            self._queue.put_back(flight.unit)
        elif not isinstance(error, ObjectError):
            self.abort(error)
        elif self._terms.access and self._terms.access.may_correct(error):
            self._refused.append((flight, outcome, error))
        else:
            self._conclude(outcome)

    def _on_death(self, link: Link, cause: str) -> None:
        """Retry a dead worker's units one at a time, so that the next death names its cause."""
        self.lost_counts = True
        if self._crew.closing:
            return
        logs.event("warning", "worker_died", cause=cause, units=len(link.units))
        for number in sorted(link.units):
            # Its allowance stays lent for good, since it may all have been spent.
            unit = self._flights.pop(number).unit
            self._crashes[number] += len(link.units) == 1
            if self._crashes[number] < _CRASHES_ALONE:
                self._suspects.append(unit)
            else:
                detail = f"the worker died each time that it ran this alone ({cause})"
                error = ObjectError(unit.name, Reason.CRASHED, detail)
                self._conclude(Outcome(number, Usage(), 0.0, error=error))

    def _conclude(self, outcome: Outcome) -> None:
        self._unfinished -= 1
        self._crashes.pop(outcome.number, None)
        if isinstance(outcome.error, ObjectError):
            self._terms.breaker.failed(outcome.error)
        else:
            self._terms.breaker.succeeded()
        self._sink.add(outcome)
