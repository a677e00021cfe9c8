"""The stage of a run in which workers read, and their results are committed as they come."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from rasterbatch.commands.collector import Collector
from rasterbatch.commands.preparation import Prepared
from rasterbatch.execution.breaker import Breaker
from rasterbatch.execution.context import Context
from rasterbatch.execution.dispatcher import Dispatcher
from rasterbatch.execution.pool import WorkerPool
from rasterbatch.output import side_tables
from rasterbatch.output.folder import Folder
from rasterbatch.output.locks import Lock
from rasterbatch.records.events import Committed, Progress, WorkersStarted
from rasterbatch.records.record import RunRecord
from rasterbatch.records.recorder import Recorder
from rasterbatch_workers.core.aio import shielded

Observer = Callable[[RunRecord], None]
_TICK_S = 0.2
_COMMIT_S = 2.0
_CHECKPOINT_S = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadingStage:
    """Runs the workers, and meanwhile commits their results and saves the run record."""

    context: Context
    recorder: Recorder
    folder: Folder
    lock: Lock
    collector: Collector
    observer: Observer | None

    async def run(self, prepared: Prepared) -> None:
        job, work = self.context.job, prepared.work
        task = job.task
        if task.files:
            task = replace(task, files_uri=self.folder.uri(task.files.folder))
        async with prepared.start_workers(self.context, work, task) as workers:
            known_failures = set((await side_tables.read_failures(self.folder))["uri"].to_pylist())
            proven = prepared.remaining.skipped > 0 or prepared.remaining.unselected.recomputed > 0
            breaker = Breaker(known_failures, job.max_missing, proven=proven)
            started = WorkersStarted(
                processes=workers.pool.resources.processes,
                memory_bytes=workers.pool.resources.memory_bytes,
                probe_every_object=workers.config.read_options.sidecars == "probe",
                access=await workers.access.typical(work),
            )
            self.recorder.on(started)
            dispatcher = workers.dispatcher(work, self.collector, breaker=breaker)
            await self._supervise(dispatcher, workers.pool)

    async def _supervise(self, dispatcher: Dispatcher, pool: WorkerPool) -> None:
        stopping = asyncio.Event()
        # The committer is stopped by an event and not cancelled, because the requests of an
        # interrupted write could not be counted.
        committer = asyncio.create_task(self._commit_regularly(dispatcher, pool, stopping))
        try:
            await dispatcher.run()
        finally:
            stopping.set()
            self.collector.commit_due.set()
            self._observe(dispatcher, pool, last=True)
            await shielded(committer)

    async def _commit_regularly(
        self, dispatcher: Dispatcher, pool: WorkerPool, stopping: asyncio.Event
    ) -> None:
        """Commit results and rewrite the record every so often."""
        writer, commit_due = self.collector.writer, self.collector.commit_due
        committed_at = checkpointed_at = time.monotonic()
        try:
            while not stopping.is_set():
                commit_due.clear()
                self._observe(dispatcher, pool, last=False)
                if writer.due or time.monotonic() - committed_at > _COMMIT_S:
                    committed_at = time.monotonic()
                    await self.lock.renew()
                    await writer.commit()
                    self.recorder.on(Committed(writer.rows))
                    dispatcher.wake()
                    await writer.merge()
                if time.monotonic() - checkpointed_at > _CHECKPOINT_S:
                    checkpointed_at = time.monotonic()
                    await self.recorder.save(self.folder)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(commit_due.wait(), _TICK_S)
        except Exception as error:
            dispatcher.abort(error)

    def _observe(self, dispatcher: Dispatcher, pool: WorkerPool, *, last: bool) -> None:
        pool.measure()
        progress = Progress(
            in_flight=dispatcher.in_flight,
            concurrency=dispatcher.concurrency,
            peak_memory_bytes=pool.peak_memory_bytes,
            gdal_version=pool.gdal_version,
            lost_counts=dispatcher.lost_counts,
            last=last,
        )
        self.recorder.on(progress)
        if self.observer:
            self.observer(self.recorder.record)
