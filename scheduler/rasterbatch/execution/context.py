"""The context of a command: its job, its budget and its connections to the stores."""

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
    """A worker process that was started early, so that its imports overlap with planning."""

    def store(self, phase: str, *, reserve: int | None = None) -> Store:
        """Return a store whose requests count against the budget under `phase`."""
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
    """Yield a context for the job, and close its connections afterwards."""
    async with Connections(AccessResolver(job.s3)) as connections:
        yield Context(job, Budget(job.limit, job.prices), connections, prestarted)
