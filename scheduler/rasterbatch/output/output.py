"""One run's use of an output folder, from checking it to publishing the outputs manifest."""

import secrets
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rasterbatch.job import Job
from rasterbatch.output import finalize, identity, ledger, locks, side_tables
from rasterbatch.output import folder as names
from rasterbatch.output.folder import Folder, Part
from rasterbatch.output.ledger import Ledger
from rasterbatch.output.rows import RowBuilder
from rasterbatch.output.writer import PartWriter
from rasterbatch.planning import versions
from rasterbatch.planning.resume import History, Remaining, RequestedWork
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import Failure, InputError
from rasterbatch_workers.core.windows import Windows


class Output:
    """An output folder as one job uses it. A caller that writes must hold its shard's lock."""

    def __init__(self, folder: Folder, job: Job, windows: Windows) -> None:
        self._folder, self._job = folder, job
        self._keyed_by_uri = versions.keyed_by_uri(windows)
        self._identity = identity.identity_of(job, windows)
        self._ledgers: list[Ledger] = []
        self._stored: identity.Identity | None = None
        self._history: History | None = None
        self._named: WorkList | None = None

    async def inspect(self) -> None:
        """Raise InputError if the folder holds another job's results. This changes nothing."""
        if self._job.overwrite:
            if self._job.shard[1] > 1:
                raise InputError(
                    "with --overwrite, shards would remove each other's results; use a new --out"
                )
            return
        self._stored = await identity.stored_identity(self._folder)
        self._ledgers, _ = await ledger.load_ledgers(self._folder)
        if self._stored != self._identity and any(each.rows for each in self._ledgers):
            raise identity.refusal(self._folder, self._stored, self._identity)

    async def history(self) -> History:
        """Return what earlier runs of this job finished. It is loaded once."""
        if self._history is None:
            usable = self._ledgers if self._stored == self._identity else []
            ours = [each for each in usable if not each.part.belongs_to_peer_of(self._job.shard)]
            self._history = await ledger.load_history(self._folder, ours)
        return self._history

    async def prepare(self, selected: WorkList) -> None:
        """Store this job's identity, remove any other job's results, and finalize earlier parts."""
        folder, shard = self._folder, self._job.shard
        self._named = selected if self._keyed_by_uri else None
        async with locks.shared_files_lock(folder, shard):
            if shard[1] > 1:
                # Another shard may have changed the folder since the first inspection.
                await self.inspect()
            else:
                await identity.remove_drafts(folder)
            if self._stored != self._identity:
                if self._stored or self._ledgers or self._job.overwrite:
                    await identity.remove_results(folder)
                await identity.store_identity(folder, self._identity)
                self._stored, self._ledgers = self._identity, []
            await folder.delete([names.OUTPUTS])
            await self._finalize()

    async def writer(self, remaining: Remaining, requested: RequestedWork) -> PartWriter:
        """Return a writer whose parts sort after all the existing parts."""
        generation = max((each.part.generation for each in self._ledgers), default=0) + 1
        first = Part(generation, self._job.shard, secrets.token_hex(4), 0)
        ids = requested.windows.ids
        builder = RowBuilder(
            remaining.work, self._job.task, ids, [each.schema for each in self._ledgers]
        )
        touched = ledger.touched(self._ledgers)
        writer = PartWriter(self._folder, first, remaining, requested, builder, touched)
        await writer.begin()
        return writer

    async def finish(
        self, writer: PartWriter, failures: Sequence[Failure], superseded: pa.ChunkedArray
    ) -> None:
        """Commit the remaining results, finalize the folder and bring `failures/` up to date."""
        folder, shard = self._folder, self._job.shard
        # Even a job without rows leaves a file, so that readers find its columns.
        await writer.commit(even_if_empty=not self._ledgers and not writer.committed)
        async with locks.shared_files_lock(folder, shard):
            known = writer.committed + (self._ledgers if shard[1] == 1 else [])
            self._ledgers, orphans = await ledger.load_ledgers(folder, known)
            await side_tables.update_failures(folder, failures, superseded)
            await self._finalize()
            await folder.delete(
                part.ledger for part in orphans if not part.belongs_to_peer_of(shard)
            )

    def untouched(self, requested: RequestedWork) -> Flags:
        """Return which windows no run has found on any raster."""
        assert requested.digests is not None
        return ~np.isin(requested.digests.fingerprints, ledger.touched(self._ledgers))

    async def remove_empty_parts(self, writer: PartWriter) -> None:
        """Remove this run's parts if they hold no rows, so that the next run looks again."""
        ours = {each.part for each in writer.committed}
        earlier = ledger.all_entries([each for each in self._ledgers if each.part not in ours])
        # Keep a part that has an entry for a unit of an earlier part. Without that entry, the unit
        # would count as done although its rows were dropped.
        empty = [
            each.part
            for each in writer.committed
            if not each.rows and not np.isin(each.entries["key"], earlier["key"]).any()
        ]
        await self._folder.delete(part.results for part in empty)
        await self._folder.delete(part.ledger for part in empty)

    async def publish(self) -> None:
        """Write the manifest of the outputs, which says that a run has completed."""
        async with locks.shared_files_lock(self._folder, self._job.shard):
            await side_tables.write_outputs_manifest(self._folder, self._job.task.files)

    async def _finalize(self) -> None:
        await finalize.finalize(
            self._folder,
            self._ledgers,
            self._job.shard,
            named=self._named,
            files=self._job.task.files,
        )
