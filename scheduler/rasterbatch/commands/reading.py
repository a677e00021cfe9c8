"""The stage of a run in which workers read, and their results are committed as they come."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from rasterbatch.commands import preparation
from rasterbatch.commands.preparation import Context
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.inputs.windows import Windows
from rasterbatch.output import folder as names
from rasterbatch.output import reports
from rasterbatch.output.folder import Folder
from rasterbatch.output.locks import Lock
from rasterbatch.output.output import Output
from rasterbatch.planning import hashing
from rasterbatch.planning.resume import Demand, Remaining
from rasterbatch.planning.worklist import Planned
from rasterbatch.records.record import Failure, RunRecord
from rasterbatch.records.recorder import Recorder, failure_of
from rasterbatch.records.tally import Tally
from rasterbatch.running.breaker import Breaker
from rasterbatch.running.crew import Crew
from rasterbatch.running.dispatcher import Dispatcher, Terms
from rasterbatch_workers.errors import BatchError, ObjectError, Reason
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.messages import Outcome
from rasterbatch_workers.storage.uris import redact, split_bucket

_TICK_S = 0.2
_COMMIT_S = 2.0
_CHECKPOINT_S = 10.0


class ReadingStage:
    """A Sink. However it ends, finished work is committed and the folder is settled."""

    def __init__(
        self,
        context: Context,
        recorder: Recorder,
        folder: Folder,
        output: Output,
        remaining: Remaining,
        demand: Demand,
    ) -> None:
        self._context, self._recorder, self._folder, self._output = (
            context,
            recorder,
            folder,
            output,
        )
        self._work, self._demand = remaining.work, demand
        self.writer = output.writer(remaining, demand)
        recorder.tally = self._tally = Tally(self._work)
        self._failures: list[Failure] = []
        self._unreached = np.ones(len(self._work), bool)
        self._nudge = asyncio.Event()
        self._over = False
        self.lost_counts = False
        self.some_grid: str | None = None
        """A raster that no window touches, in words."""

    @property
    def full(self) -> bool:
        return self.writer.full

    def add(self, outcome: Outcome) -> None:
        objects, size = self._recorder.record["objects"], self._work.assets_per_unit
        if outcome.product:
            self.some_grid = self.some_grid or outcome.product.grid
            try:
                self.writer.add(outcome)
            except TypeError as error:
                uri = self._work.uris(np.array([outcome.number]))[0].as_py()
                detail = f"its rows do not fit those of the other objects: {error}"
                outcome = outcome._replace(error=ObjectError(uri, Reason.TASK_ERROR, detail))
        if isinstance(outcome.error, ObjectError):
            self._fail(outcome.error, size)
        else:
            objects["ok"] += size
        objects["pending"] -= size
        self._unreached[outcome.number] = False
        self._tally.add(outcome)
        if self.writer.due:
            self._nudge.set()

    def _fail(self, error: ObjectError, objects: int) -> None:
        self._failures.append(failure_of(error))
        self._recorder.failed(error, objects)

    async def run(
        self,
        planned: Planned,
        discovery: Discovery,
        windows: Windows | None,
        lock: Lock,
        checkpoint: Callable[[], Awaitable[None]],
        observer: Callable[[RunRecord], None] | None,
    ) -> None:
        for gap in planned.gaps:
            self._fail(gap, 1)
        await self.writer.begin()
        try:
            with self._recorder.stage("reading"):
                if len(self._work):
                    async with preparation.hire(self._context, self._work, windows) as crew:
                        dispatcher = Dispatcher(
                            self._work, crew, self, await self._brief(crew, discovery)
                        )
                        await self._supervise(dispatcher, crew, lock, checkpoint, observer)
        except BaseException:
            with contextlib.suppress(BatchError):  # The first error is the one to report.
                await self._finish(planned, lock)
            raise
        await self._finish(planned, lock)

    async def _brief(self, crew: Crew, discovery: Discovery) -> Terms:
        """Give the workers their job, and record the settings that they run with."""
        context, record = self._context, self._recorder.record
        knowledge = await preparation.check_sidecars(context, discovery, self._work)
        job = preparation.worker_job(
            context, crew, replace(self._demand.table, subsets=self._work.subsets), knowledge
        )
        job = replace(
            job, chips_folder=self._folder.uri(names.CHIPS) if job.task == "chips" else None
        )
        crew.assign(job)
        known_failures = set((await reports.read_failures(self._folder))["uri"].to_pylist())
        breaker = Breaker(
            known_failures, context.job.max_missing, proven=record["objects"]["skipped"] > 0
        )
        terms = preparation.terms_of(context, self._work, job, breaker)
        record["discovery"]["sidecars"] = knowledge
        record["settings"] |= {
            "processes": crew.resources.processes,
            "memory_bytes": crew.resources.memory_bytes,
        }
        record["gdal_options"]["GDAL_INGESTED_BYTES_AT_OPEN"] = "sized to each object"
        record["gdal_options"] |= settings.PROCESS_OPTIONS if crew.resources.processes else {}
        if terms.access:
            access = await terms.access(None)
            record["settings"] |= {"endpoint": redact(access.endpoint), "region": access.region}
            bucket = split_bucket(self._work.uris(slice(1))[0].as_py())[0]
            record["gdal_options"] |= settings.endpoint_options(
                replace(access, endpoint=redact(access.endpoint)), bucket
            )
        return terms

    async def _supervise(
        self,
        dispatcher: Dispatcher,
        crew: Crew,
        lock: Lock,
        checkpoint: Callable[[], Awaitable[None]],
        observer: Callable[[RunRecord], None] | None,
    ) -> None:
        record = self._recorder.record

        def observe(*, last: bool) -> None:
            crew.measure()
            record["peak_memory_bytes"], record["settings"]["concurrency"] = (
                crew.peak_memory_bytes,
                dispatcher.concurrency,
            )
            record["versions"] |= {"gdal": crew.gdal_version} if crew.gdal_version else {}
            self._recorder.mark(dispatcher.in_flight, dispatcher.concurrency, last=last)
            if observer:
                observer(record)

        # Not cancelled but asked to end, since a write cut off half-way could not be counted.
        keeper = asyncio.create_task(
            self._keep(dispatcher, lock, checkpoint, lambda: observe(last=False))
        )
        try:
            await dispatcher.run()
        finally:
            self.lost_counts, self._over = dispatcher.lost_counts, True
            self._nudge.set()
            observe(last=True)
            await keeper

    async def _keep(
        self,
        dispatcher: Dispatcher,
        lock: Lock,
        checkpoint: Callable[[], Awaitable[None]],
        observe: Callable[[], None],
    ) -> None:
        """Commit results and rewrite the record every so often."""
        committed_at = checkpointed_at = time.monotonic()
        try:
            while not self._over:
                observe()
                if self.writer.due or time.monotonic() - committed_at > _COMMIT_S:
                    committed_at = time.monotonic()
                    await lock.renew()
                    await self.writer.commit()
                    self._recorder.record["rows"] = self.writer.rows
                    dispatcher.wake()
                if time.monotonic() - checkpointed_at > _CHECKPOINT_S:
                    checkpointed_at = time.monotonic()
                    await checkpoint()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._nudge.wait(), _TICK_S)
                self._nudge.clear()
        except Exception as error:
            dispatcher.abort(error)

    async def _finish(self, planned: Planned, lock: Lock) -> None:
        with self._recorder.stage("finishing"):
            await lock.renew()
            # Whatever was listed for an object that is now done, or has failed anew, is out of date.
            unreached = np.isin(planned.work.keys, self._work.keys[self._unreached])
            reached = planned.work.catalog.objects["uri"].take(
                planned.work.members[~unreached].ravel()
            )
            try:
                await self._output.finish(self.writer, self._failures, hashing.public_uris(reached))
            finally:
                self._recorder.record["rows"] = self.writer.rows
