"""The dispatcher's I/O: the clock, messages to and from workers, and the renewal of S3 access.

`state.py` makes the decisions.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Protocol

from rasterbatch import logs
from rasterbatch.execution.access import WorkerAccess
from rasterbatch.execution.handles import WorkerExited, WorkerHandle
from rasterbatch.execution.pool import WorkerPool
from rasterbatch.execution.state import DispatchState, Finished, PoolStatus
from rasterbatch_workers.core.errors import BudgetSpent
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.messages import FromWorker, Throttled, UnitResult

_TICK_S = 0.25
_SHORTEST_WAIT_S = 0.002


class Sink(Protocol):
    """Where the results of units go."""

    @property
    def full(self) -> bool:
        """Whether no more units should start for now."""
        ...

    def add(self, unit: Unit, result: UnitResult) -> None:
        """Take the result of a slice, which holds its task's output or an ObjectError.

        It is the unit's last result unless `result.output.more` is set.
        """
        ...


class Dispatcher:
    """Runs one work list on a pool. It handles each message as it comes, and queues none."""

    def __init__(
        self, state: DispatchState[WorkerHandle], pool: WorkerPool, sink: Sink, access: WorkerAccess
    ) -> None:
        self._state, self._pool, self._sink, self._access = state, pool, sink, access
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self.lost_counts = False
        """Whether a worker died or hung with requests that it never reported."""

    @property
    def in_flight(self) -> int:
        return self._state.in_flight

    @property
    def concurrency(self) -> int:
        return self._state.concurrency(self._pool.expected)

    async def run(self) -> None:
        """Return when every unit has a result, or at the deadline; raise if the run must end."""
        with self._pool.reporting_to(self._on_message):
            try:
                await self._dispatch()
            except BaseException:
                await self._pool.close()  # The workers still report what their units have spent.
                self.lost_counts |= bool(self.in_flight)
                raise
        if self._failure:
            raise self._failure

    def wake(self) -> None:
        """Make the dispatcher check again for units to start, such as when the sink has room."""
        self._changed.set()

    def abort(self, error: BaseException) -> None:
        """Make `run` raise `error`, unless an earlier error is already pending."""
        self._failure = self._failure or error
        self.wake()

    async def _dispatch(self) -> None:
        state, pool = self._state, self._pool
        while state.unfinished:
            self._changed.clear()
            await self._renew_access()
            if failure := self._failure or pool.failure:
                raise failure
            now = time.monotonic()
            if state.is_past_deadline(now) and not state.in_flight:
                return
            pool.hold(self._sink.full)
            if not self._sink.full:
                for worker, unit in state.start_units(now, PoolStatus(pool.ready, pool.expected)):
                    pool.start(worker, unit)
            if not state.wanted_buckets:
                await self._wait()

    async def _wait(self) -> None:
        """Wait for a message, or until a prefix that is being slowed down may go on."""
        wait_s, resumes_at = _TICK_S, self._state.resumes_at
        if resumes_at is not None and not self._state.workers_are_full:
            wait_s = min(_TICK_S, max(_SHORTEST_WAIT_S, resumes_at - time.monotonic()))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await self._changed.wait()

    async def _renew_access(self) -> None:
        """Give the workers current keys and regions, and retry the units that lacked them."""
        access, state = self._access, self._state
        refused = list(state.refused)
        try:
            for each in refused:
                await access.correct(each.error, each.access)
            await access.refresh(state.wanted_buckets)
        except BudgetSpent:
            if not state.in_flight:
                raise
            # A unit that ends returns the part of its allowance that it has not used.
            await self._changed.wait()
            return
        self._pool.set_access(access.shared)
        self._deliver(state.on_access(access.shared, len(refused)))

    def _on_message(self, worker: WorkerHandle, message: FromWorker | WorkerExited) -> None:
        state, pool = self._state, self._pool
        self._changed.set()
        try:
            if isinstance(message, UnitResult):
                finished = state.on_result(
                    time.monotonic(),
                    worker,
                    message,
                    workers=pool.expected,
                    saturated=pool.saturated,
                )
                self._deliver([finished] if finished else [])
            elif isinstance(message, Throttled):
                state.on_throttle(time.monotonic(), message.number)
            elif isinstance(message, WorkerExited) and (units := state.running_on(worker)):
                self.lost_counts = True
                if not pool.closing:
                    logs.event("warning", "worker_died", cause=message.cause, units=units)
                    self._deliver(state.on_exit(worker, message.cause))
        # If the error propagated, the pool would treat it as a failed connection to the worker.
        except Exception as error:
            self.abort(error)

    def _deliver(self, finished: Iterable[Finished]) -> None:
        for unit, result in finished:
            self._sink.add(unit, result)
