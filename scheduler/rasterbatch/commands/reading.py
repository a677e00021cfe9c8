"""The stage of a run in which workers read, and their results are committed as they come."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from rasterbatch.commands import staffing
from rasterbatch.commands.collector import Collector
from rasterbatch.commands.context import Context
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.inputs.windows import Windows
from rasterbatch.output import reports
from rasterbatch.output.folder import Folder
from rasterbatch.output.locks import Lock
from rasterbatch.records.record import RunRecord
from rasterbatch.records.recorder import Recorder
from rasterbatch.running.breaker import Breaker
from rasterbatch.running.crew import Crew
from rasterbatch.running.dispatcher import Dispatcher
from rasterbatch_workers.groups import uninterrupted
from rasterbatch_workers.messages import WindowTable

Observer = Callable[[RunRecord], None]
_TICK_S = 0.2
_COMMIT_S = 2.0
_CHECKPOINT_S = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadingStage:
    context: Context
    recorder: Recorder
    folder: Folder
    lock: Lock
    collector: Collector
    observer: Observer | None

    async def run(self, discovery: Discovery, windows: Windows | None, table: WindowTable) -> None:
        context, work, record = self.context, self.collector.work, self.recorder.record
        task = context.job.task
        if task.files:
            task = replace(task, files_uri=self.folder.uri(task.files.folder))
        briefing = staffing.briefed(context, discovery, work, windows, table, task)
        async with briefing as (crew, terms):
            known_failures = set((await reports.read_failures(self.folder))["uri"].to_pylist())
            proven = record["objects"]["skipped"] > 0
            breaker = Breaker(known_failures, context.job.max_missing, proven=proven)
            access = await terms.access.typical(work) if terms.access else None
            self.recorder.staffed(crew.resources, terms.job.reading, access)
            await self._supervise(
                Dispatcher(work, crew, self.collector, replace(terms, breaker=breaker)), crew
            )

    async def _supervise(self, dispatcher: Dispatcher, crew: Crew) -> None:
        over = asyncio.Event()
        # Asked to end rather than cancelled, since a write that is cut off could not be counted.
        keeper = asyncio.create_task(self._keep(dispatcher, crew, over))
        try:
            await dispatcher.run()
        finally:
            over.set()
            self.collector.commit_due.set()
            self.recorder.lost_counts = dispatcher.lost_counts
            self._observe(dispatcher, crew, last=True)
            await uninterrupted(keeper)

    async def _keep(self, dispatcher: Dispatcher, crew: Crew, over: asyncio.Event) -> None:
        """Commit results and rewrite the record every so often."""
        writer, commit_due = self.collector.writer, self.collector.commit_due
        committed_at = checkpointed_at = time.monotonic()
        try:
            while not over.is_set():
                commit_due.clear()
                self._observe(dispatcher, crew, last=False)
                if writer.due or time.monotonic() - committed_at > _COMMIT_S:
                    committed_at = time.monotonic()
                    await self.lock.renew()
                    await writer.commit()
                    self.recorder.record["rows"] = writer.rows
                    dispatcher.wake()
                if time.monotonic() - checkpointed_at > _CHECKPOINT_S:
                    checkpointed_at = time.monotonic()
                    await self.recorder.save(self.folder)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(commit_due.wait(), _TICK_S)
        except Exception as error:
            dispatcher.abort(error)

    def _observe(self, dispatcher: Dispatcher, crew: Crew, *, last: bool) -> None:
        record = self.recorder.record
        crew.measure()
        record["peak_memory_bytes"] = crew.peak_memory_bytes
        record["settings"]["concurrency"] = dispatcher.concurrency
        if crew.gdal_version:
            record["versions"]["gdal"] = crew.gdal_version
        self.recorder.mark(dispatcher.in_flight, dispatcher.concurrency, last=last)
        if self.observer:
            self.observer(record)
