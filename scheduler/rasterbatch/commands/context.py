"""A job, and what its requests go through."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from rasterbatch.job import CheckedJob
from rasterbatch.running.budget import Budget
from rasterbatch.running.processes import WorkerProcess
from rasterbatch_workers.storage.access import AccessResolver
from rasterbatch_workers.storage.store import Connections, Store


@dataclass(frozen=True, slots=True)
class Context:
    job: CheckedJob
    budget: Budget
    connections: Connections
    spare: WorkerProcess | None
    """A process that was started ahead of the job."""

    def store(self, phase: str, *, reserve: int | None = None) -> Store:
        return Store(self.connections, self.budget.meter(phase, reserve=reserve))


@contextlib.asynccontextmanager
async def connected(job: CheckedJob, spare: WorkerProcess | None = None) -> AsyncIterator[Context]:
    async with Connections(AccessResolver(job.s3)) as connections:
        yield Context(job, Budget(job.limit, job.prices), connections, spare)
