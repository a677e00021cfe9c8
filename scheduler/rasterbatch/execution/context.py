"""A job, and what its requests go through."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import pyarrow.compute as pc

from rasterbatch.catalog.model import Catalog
from rasterbatch.execution.budget import Budget
from rasterbatch.execution.processes import WorkerProcess
from rasterbatch.job import Job
from rasterbatch_workers.storage.clouds.blobs import account_of_url
from rasterbatch_workers.storage.clouds.planetary_hrefs import SIGNER
from rasterbatch_workers.storage.s3.access import AccessResolver
from rasterbatch_workers.storage.store import Connections, Store


@dataclass(frozen=True, slots=True)
class Context:
    job: Job
    budget: Budget
    connections: Connections
    prestarted: WorkerProcess | None
    """A process that was started ahead of the job."""

    def store(self, phase: str, *, reserve: int | None = None) -> Store:
        return Store(self.connections, self.budget.meter(phase, reserve=reserve))

    def note_signers(self, catalog: Catalog) -> None:
        """Tell the stores which Azure accounts the catalog marks as Planetary Computer's."""
        if (signers := catalog.column("signer")) is None:
            return
        uris = catalog.objects["uri"].filter(pc.equal(signers, SIGNER)).to_pylist()
        accounts = frozenset(filter(None, map(account_of_url, uris)))
        self.connections.clouds = replace(self.connections.clouds, planetary_accounts=accounts)


@contextlib.asynccontextmanager
async def connected(job: Job, prestarted: WorkerProcess | None = None) -> AsyncIterator[Context]:
    async with Connections(AccessResolver(job.s3)) as connections:
        yield Context(job, Budget(job.limit, job.prices), connections, prestarted)
