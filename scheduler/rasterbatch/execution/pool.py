"""The pool of workers of one command: starting, configuring and stopping them."""

import asyncio
import contextlib
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import cloudpickle
import psutil

from rasterbatch.execution import local
from rasterbatch.execution.handles import WorkerExited, WorkerHandle
from rasterbatch.execution.processes import WorkerProcess
from rasterbatch.execution.resources import Resources, release_freed_memory
from rasterbatch_workers.core.errors import BatchError, InputError
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.channel import Pickled
from rasterbatch_workers.runtime.messages import (
    FromWorker,
    Hold,
    Ready,
    Stop,
    UnitResult,
    WorkerConfig,
)
from rasterbatch_workers.storage.s3.access import SharedAccess

_STOP_WAIT_S = 2.5
_FAILED_STARTS = 3
_SATURATED_SHARE = 0.85
_NEARLY_FULL_SHARE = 0.8
# CPU time is counted in ticks of 10 ms.
_SHORTEST_MEASURE_S = 0.15


def pickled(value: Any) -> Pickled:
    """Return a job or function as other processes can load it, notebook functions included."""
    try:
        return Pickled.of(value, cloudpickle.dumps)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"the task cannot be sent to other processes ({error}); use --processes 0"
        ) from error


class WorkerPool:
    """Starts and stops workers, and forwards their messages on the event loop."""

    def __init__(
        self, resources: Resources, dask: Any = None, *, prestarted: WorkerProcess | None = None
    ) -> None:
        self.resources, self._dask, self._prestarted = resources, dask, prestarted
        self.workers: list[WorkerHandle] = []
        self.closing = False
        self._on_message: Callable[[WorkerHandle, FromWorker | WorkerExited], None] | None = None
        self.failure: BaseException | None = None
        self.peak_memory_bytes = 0
        self.saturated = False
        """Whether the local workers' cores were busy when last measured."""
        self._measured = time.monotonic(), 0.0
        self.gdal_version: str | None = None
        self._config: WorkerConfig | Pickled | None = None
        self._access = SharedAccess()
        """What the workers were last told of S3."""
        self._held = False
        self._failed_starts = 0
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def expected(self) -> int:
        """How many workers to plan for."""
        return max(1, self.resources.processes if self._dask is None else len(self.workers))

    @property
    def ready(self) -> list[WorkerHandle]:
        """The workers that have loaded their configuration, and can take units."""
        return [worker for worker in self.workers if worker.ready]

    async def __aenter__(self) -> Self:
        if self._dask is not None:
            from rasterbatch.execution.dask import on_dask

            runners = [on_dask(self._dask, self)]
        else:
            runners = [
                local.in_a_process(self, None if number else self._prestarted, cpu)
                for number, cpu in enumerate(
                    self.resources.cpus or [None] * self.resources.processes
                )
            ]
        if self._prestarted and not self.resources.processes:
            self._prestarted.end()
        self._tasks = [
            asyncio.create_task(runner) for runner in runners or [local.in_this_process(self)]
        ]
        for task in self._tasks:
            task.add_done_callback(self._on_task_done)
        # Let the processes start, so that they import their libraries while setup continues.
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stop the workers, giving them a moment to report what they have spent."""
        if not self.closing:
            self.closing = True
            for worker in self.workers:
                worker.send(Stop())
        # A process with nothing to report need not be waited for.
        idle = (
            not any(worker.units or worker.pid is None for worker in self.workers)
            and self._dask is None
        )
        await asyncio.wait(self._tasks, timeout=0 if idle and self.workers else _STOP_WAIT_S)
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def configure(self, config: WorkerConfig) -> None:
        """Send the configuration to every worker, including those that connect later."""
        self._config = (
            pickled(config) if self.resources.processes or self._dask is not None else config
        )
        for worker in self.workers:
            worker.send(self._config)

    @contextlib.contextmanager
    def reporting_to(
        self, on_message: Callable[[WorkerHandle, FromWorker | WorkerExited], None]
    ) -> Iterator[None]:
        """Forward the workers' messages to `on_message` within the block."""
        self._on_message = on_message
        try:
            yield
        finally:
            self._on_message = None

    def start(self, worker: WorkerHandle, unit: Unit) -> None:
        """Send a unit to a worker."""
        worker.units += 1
        worker.send(unit)

    def set_access(self, access: SharedAccess) -> None:
        """Give the workers the access to S3, unless they have it already."""
        if access is not self._access:
            self._access = access
            for worker in self.ready:
                worker.send(access)

    def hold(self, held: bool) -> None:
        """Stop the units in flight from making more rows, or let them go on."""
        if held != self._held:
            self._held = held
            for worker in self.ready:
                worker.send(Hold(held))

    def measure(self) -> float:
        """Update the peak memory, and return the CPU seconds that the local workers have used."""
        memory_bytes, cpu_s = 0, 0.0
        for pid in {None, *(worker.pid for worker in self.workers)}:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                memory_bytes += process.memory_info().rss
                cpu_s += sum(process.cpu_times()[:2])
        self.peak_memory_bytes = max(self.peak_memory_bytes, memory_bytes)
        if memory_bytes > _NEARLY_FULL_SHARE * self.resources.memory_bytes and self._dask is None:
            release_freed_memory()
        now, (then, cpu_then_s) = time.monotonic(), self._measured
        if now - then > _SHORTEST_MEASURE_S and self._dask is None:
            cores = self.resources.cores_each * self.expected
            self.saturated = cpu_s - cpu_then_s > _SATURATED_SHARE * cores * (now - then)
            self._measured = now, cpu_s
        return cpu_s

    def on_connect(self, worker: WorkerHandle) -> None:
        self.workers.append(worker)
        if self.closing:
            worker.send(Stop())
        elif self._config is not None:
            worker.send(self._config)

    def on_message(self, worker: WorkerHandle, message: FromWorker | WorkerExited) -> None:
        if isinstance(message, UnitResult):
            worker.units -= 1
        elif isinstance(message, Ready):
            worker.ready, self._failed_starts, self.gdal_version = True, 0, message.gdal_version
            if self._access.buckets:
                worker.send(self._access)
        elif isinstance(message, BatchError):
            self.failure = message
        elif isinstance(message, WorkerExited):
            self.workers.remove(worker)
            self._failed_starts += not worker.ready
            if self._failed_starts >= _FAILED_STARTS and not self.closing:
                self.failure = self.failure or BatchError(
                    f"workers die as they start: {message.cause}"
                )
        if self._on_message:
            self._on_message(worker, message)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self.failure = self.failure or task.exception()
