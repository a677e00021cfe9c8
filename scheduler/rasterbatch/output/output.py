"""One run's use of an output folder, from checking it to publishing the outputs manifest."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rasterbatch.job import Job
from rasterbatch.output import clearing, identity, locks, side_tables, window_files
from rasterbatch.output import folder as names
from rasterbatch.output.commits import CommitWriter
from rasterbatch.output.finalize import finalize
from rasterbatch.output.folder import Folder
from rasterbatch.output.head import Head, write_head
from rasterbatch.output.loading import load_state
from rasterbatch.output.rows import RowBuilder
from rasterbatch.output.state import State
from rasterbatch.output.writer import PartWriter
from rasterbatch.planning import recall
from rasterbatch.planning.history import History
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.requested import RequestedWork
from rasterbatch.planning.updates import Remaining
from rasterbatch.planning.window_log import WindowLog
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import Failure, InputError
from rasterbatch_workers.core.periods import Periods
from rasterbatch_workers.core.windows import Windows


class Output:
    """An output folder as one job uses it. A caller that writes must hold its shard's lock."""

    def __init__(self, folder: Folder, job: Job, windows: Windows) -> None:
        self._folder, self._job, self._is_sharded = folder, job, job.shard[1] > 1
        self._wanted = identity.identity_of(job, windows)
        self._state, self._must_clear = State(), job.overwrite
        self._history: History | None = None
        self._log_before = WindowLog()

    async def inspect(self) -> None:
        """Raise InputError if the folder holds another job's results. This changes nothing."""
        if self._job.overwrite:
            if self._is_sharded:
                raise InputError(
                    "with --overwrite, shards would remove each other's results; use a new --out"
                )
            return
        self._state, self._history = await load_state(self._folder, self._state), None
        stored = self._state.head.job
        self._must_clear = bool(stored) and identity.combined(stored, self._wanted) is None
        if self._must_clear:
            history = self.history
            if history.holding("commits", history.newest).any():
                raise identity.refusal(self._folder, stored, self._wanted)
            self._state, self._history = State(), None

    @property
    def history(self) -> History:
        """What earlier runs of this job have done."""
        if self._history is None:
            self._history = self._state.history()
        return self._history

    @property
    def periods(self) -> Periods | None:
        """The job's periods, counted from the `--start` of the folder's first run."""
        head, periods = self._state.head, self._job.periods
        if periods is None or not (head.period_origin or len(self.history)):
            return periods
        return replace(periods, origin=head.period_origin)

    async def foresee(self, requested: RequestedWork) -> WindowState:
        """Return what `prepare` would, without changing the folder."""
        return WindowState(requested, await asyncio.to_thread(self._log_with, requested))

    async def prepare(self, requested: RequestedWork) -> WindowState:
        """Complete what earlier runs left unfinished, and store this run's job and windows."""
        folder = self._folder
        async with locks.shared_files_lock(folder, self._job.shard):
            if self._is_sharded:
                # Another shard may have changed the folder since the first inspection.
                await self.inspect()
            else:
                await clearing.remove_drafts(folder)
            await folder.delete([names.OUTPUTS])
            if self._must_clear:
                self._state = await clearing.start_afresh(folder, Head(job=self._wanted))
            await self._finalize()
            await self._store_job()
            await self._store_windows(requested)
            if self._is_sharded:
                # Later, another shard could take a new chip for that of an outdated row.
                await self._finalize()
        return WindowState(requested, self._state.log)

    async def _store_job(self) -> None:
        head = self._state.head
        job = identity.combined(head.job, self._wanted) or self._wanted
        kept = tuple(dict.fromkeys([*head.kept_columns, *self._job.keep]))
        origin = self.periods.origin if self.periods else None
        if (job, kept, origin) != (head.job, head.kept_columns, head.period_origin):
            head = replace(head, job=job, kept_columns=kept, period_origin=origin)
            self._state.head = await write_head(self._folder, head)

    async def _store_windows(self, requested: RequestedWork) -> None:
        state = self._state
        self._log_before, log = state.log, await asyncio.to_thread(self._log_with, requested)
        outlines = window_files.outlines_name(log)
        if requested.windows.are_fields and (log is not state.log or outlines not in state.files):
            await window_files.write_outlines(self._folder, requested.windows, log, state.log)
            state.files.add(outlines)
        await self._store_log(log)

    async def _store_log(self, log: WindowLog) -> None:
        if log is not self._state.log:
            self._state.windows = await window_files.write_log(
                self._folder, log, self._state.windows
            )

    def _log_with(self, requested: RequestedWork) -> WindowLog:
        state = self._state
        if requested.digests is None:
            return state.log
        log = state.log.updated(requested.digests, state.next_commit, numbered=requested.numbered)
        if not state.log.epoch and len(self.history):
            # The log has been deleted, so any window may have rows of another outline.
            every = np.ones(len(log), bool)
            log = replace(log, redrawn=every, outdated=every, outdated_before=log.epoch)
        return log

    def writer(self, remaining: Remaining, windows: WindowState) -> PartWriter:
        """Return a writer whose commits come after all the existing ones."""
        state = self._state
        builder = RowBuilder(remaining.work, windows.requested, state.schema)
        commits = CommitWriter(self._folder, state, self._job.shard)
        return PartWriter(commits, remaining, windows, builder)

    @property
    def loses_every_window(self) -> bool:
        """Whether every window that had rows is redrawn, or removed together with its rows."""
        return bool(self._log_before.touched.any() and not self._state.log.touched.any())

    def untouched(self, windows: WindowState) -> Flags:
        """Return which of the run's windows no finished run has found on any raster."""
        return np.asarray(~self._state.log.touched[windows.numbers])

    async def withdraw(self, writer: PartWriter) -> None:
        """Undo this run, which has no rows, so that its windows replace nothing."""
        await writer.withdraw()
        await self._store_log(self._log_before)

    async def finish(
        self,
        writer: PartWriter,
        failures: Sequence[Failure],
        superseded: pa.ChunkedArray,
        pruned: Remaining | None,
    ) -> None:
        """Commit the remaining results, bring `failures/` up to date, and finalize the folder.

        With `pruned`, remove what the folder holds beyond that work's selection.
        """
        folder = self._folder
        if pruned and len(keys := pruned.unselected.keys):
            assert pruned.updates
            writer.journal.add_entries(
                recall.removals(pruned.updates.history, keys, with_rows=True)
            )
        # Even a job without rows leaves a file, so that readers find its columns.
        await writer.commit(even_if_empty=not self._state.parts)
        async with locks.shared_files_lock(folder, self._job.shard):
            # One shard cannot tell the failures of other shards from those of unselected objects.
            forget_others = pruned is not None and not self._is_sharded
            await side_tables.update_failures(
                folder, failures, superseded, forget_others=forget_others
            )
            if self._is_sharded:
                self._state = await load_state(folder, self._state)
            await self._finalize()
            if pruned:
                # The log can hold one removal at a time, and that of redrawn fields came first.
                await self._store_log(self._state.log.pruned(self._state.next_commit))
                await self._finalize()

    async def publish(self) -> None:
        """Write the manifest of the outputs, which says that a run has completed."""
        async with locks.shared_files_lock(self._folder, self._job.shard):
            await side_tables.write_outputs_manifest(self._folder, self._job.task.files)

    async def _finalize(self) -> None:
        head = self._state.head
        await finalize(self._folder, self._state, self._job.shard, self._job.task.files)
        if self._state.head is not head or self._must_clear:
            self._history = None
