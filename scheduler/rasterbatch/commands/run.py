"""`run`: the folder's lock, the stages in their order, and a record whatever happens."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace

from rasterbatch import logs
from rasterbatch.commands import advice, preparation, verdict
from rasterbatch.commands.collector import Collector
from rasterbatch.commands.context import Context, connected
from rasterbatch.commands.reading import Observer, ReadingStage
from rasterbatch.commands.reconcile import reconcile_with_listing
from rasterbatch.commands.verification import verified
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.inputs.windows import Windows
from rasterbatch.job import check
from rasterbatch.options import Options
from rasterbatch.output import folder as names
from rasterbatch.output import locks, reports
from rasterbatch.output.folder import Folder
from rasterbatch.output.locks import Lock
from rasterbatch.output.output import Output
from rasterbatch.planning import resume
from rasterbatch.planning.mismatch import nothing_touches
from rasterbatch.planning.resume import Demand, Remaining
from rasterbatch.planning.worklist import Planned, WorkList
from rasterbatch.records.record import RunRecord, Status
from rasterbatch.records.recorder import NAMED_AT_MOST, Recorder
from rasterbatch.running.processes import WorkerProcess
from rasterbatch_workers.errors import (
    BatchError,
    BudgetSpent,
    InputError,
    ObjectError,
    OutputError,
    RunFailed,
)
from rasterbatch_workers.groups import uninterrupted
from rasterbatch_workers.storage.redaction import redact
from rasterbatch_workers.storage.uris import is_web, scheme

# What a stopped run needs on a remote store to keep its work, and to write its record.
_CLOSING_REQUESTS = 16
_RECORD_REQUESTS = 2


async def run(
    options: Options, observer: Observer | None = None, spare: WorkerProcess | None = None
) -> RunRecord:
    """Return the record of a run that went well; any other raises, with the record attached."""
    job = check(options)
    if job.out is None:
        raise InputError("give --out, the folder for the results")
    async with connected(job, spare) as context:
        return await _Run(context, job.out, observer).execute()


class _Run:
    def __init__(self, context: Context, out: str, observer: Observer | None) -> None:
        self._context, self._job, self._observer = context, context.job, observer
        remote = bool(scheme(out))
        context.budget.reserve = _CLOSING_REQUESTS * remote
        self._folder = Folder(out, context.store("output", reserve=_RECORD_REQUESTS * remote))
        self._last_resort = replace(self._folder, store=context.store("output", reserve=0))
        self._recorder = Recorder(context.job, context.budget)
        self._record = self._recorder.record

    async def execute(self) -> RunRecord:
        try:
            await self._recorder.save(self._folder)
            logs.event("info", "run_started", run_id=self._record["run_id"])
            try:
                async with locks.claim(self._last_resort, self._job.shard) as lock:
                    await self._stages(lock)
            except ObjectError as error:
                raise OutputError(f"cannot use the output folder: {error}") from error
        except BaseException as error:
            with contextlib.suppress(BatchError):  # The first error is the one to report.
                await self._conclude(_status_of(error), redact(str(error)) or None)
            error.record = self._record  # type: ignore[attr-defined]
            raise
        await self._conclude("ok", None)
        return self._record

    async def _conclude(self, status: Status, error: str | None) -> None:
        record = self._record
        record["status"], record["error"] = status, error
        await uninterrupted(self._recorder.save(self._last_resort))
        logs.event(
            "info",
            "run_finished",
            run_id=record["run_id"],
            status=status,
            objects=record["objects"],
            requests=record["requests"],
            cost_usd=record["cost_usd"],
        )

    async def _stages(self, lock: Lock) -> None:
        context, recorder = self._context, self._recorder
        with recorder.stage("inputs"):
            windows = await preparation.load_windows(context)
            recorder.loaded(windows)
            output = Output(self._folder, self._job, windows)
            await output.inspect()
        with recorder.stage("discovery"):
            discovery = await self._discover(windows)
        with recorder.stage("planning"):
            planned = await preparation.plan(context, discovery, windows)
            demand = await asyncio.to_thread(preparation.demand_of, self._job, windows)
            await output.take_over(planned.work)
            remaining = await self._remaining(planned, output, demand, discovery)
        collector = Collector(remaining.work, await output.writer(remaining, demand), recorder)
        for gap in planned.gaps:
            collector.fail(gap)
        async with self._committing(output, collector, planned.work, lock):
            if len(remaining.work):
                stage = ReadingStage(
                    context=context,
                    recorder=recorder,
                    folder=self._folder,
                    lock=lock,
                    collector=collector,
                    observer=self._observer,
                )
                with recorder.stage("reading"):
                    await stage.run(discovery, windows, demand.table)
        with recorder.stage("finishing"):
            if windows:
                await self._report_untouched(output, collector, windows, demand)
            verdict.judge(recorder, self._job.max_missing, self._folder.uri("failures"))
            self._advise(windows, demand)
            await output.publish()

    def _advise(self, windows: Windows | None, demand: Demand) -> None:
        assert self._recorder.tally
        for message in advice.of_empty_results(self._recorder.tally, self._job):
            self._recorder.warn("mostly_empty", message)
        for message in (
            advice.of_ids(windows, demand.windows.keys) if windows and demand.windows else ()
        ):
            self._recorder.warn("repeated_ids", message)

    async def _discover(self, windows: Windows | None) -> Discovery:
        discovery = await preparation.find_objects(self._context, windows)
        self._recorder.discovered(discovery)
        # The listing of a URL is that one URL, whose query would be stored with it.
        if discovery.path == "listing" and not is_web(self._job.selection.source or ""):
            uri = await reports.write_listing(self._folder, discovery.catalog, self._job.selection)
            self._record["discovery"]["saved_listing"] = uri
            hint = f"to skip the listing next time, add --manifest {uri}"
            logs.event("info", "listing_saved", hint=hint)
        elif discovery.path == "manifest" and self._job.options.reconcile:
            found = await reconcile_with_listing(
                self._context, discovery.catalog, most=NAMED_AT_MOST
            )
            self._record["reconcile"] = found
            if any(found["counts"].values()):
                message = f"the manifest differs from a listing: {found['counts']}"
                self._recorder.warn("manifest_differs", message)
        return discovery

    async def _remaining(
        self, planned: Planned, output: Output, demand: Demand, discovery: Discovery
    ) -> Remaining:
        work, history = planned.work, await output.history()
        if self._job.options.verify and discovery.path == "manifest":
            finished = resume.finished_before(work, history)
            work = await verified(self._context.store("checks"), work, finished)
        remaining = await asyncio.to_thread(resume.remaining, work, history, demand)
        objects = self._record["objects"]
        objects["skipped"], objects["unchecked"] = remaining.skipped, remaining.unchecked
        objects["unneeded"], objects["pending"] = planned.unneeded, remaining.work.sources.total
        if remaining.unchecked:
            self._recorder.warn(
                "skipped_unchecked",
                f"{remaining.unchecked} finished object(s) were skipped unchecked, "
                "since the manifest cannot show a change; --verify checks them",
            )
        return remaining

    @contextlib.asynccontextmanager
    async def _committing(
        self, output: Output, collector: Collector, selected: WorkList, lock: Lock
    ) -> AsyncIterator[None]:
        """Commit finished work and settle the folder, however the reading within ends."""

        async def finish() -> None:
            with self._recorder.stage("finishing"):
                await lock.renew()
                try:
                    superseded = collector.superseded(selected)
                    await output.finish(collector.writer, collector.failures, superseded)
                finally:
                    self._record["rows"] = collector.writer.rows

        try:
            yield
        except BaseException:
            with contextlib.suppress(BatchError):  # The first error is the one to report.
                await uninterrupted(finish())
            raise
        await uninterrupted(finish())

    async def _report_untouched(
        self, output: Output, collector: Collector, windows: Windows, demand: Demand
    ) -> None:
        untouched = output.untouched(demand)
        # One shard cannot know what the rasters of the others will touch.
        knows_all = self._job.shard[1] == 1
        sound = not verdict.has_failed(self._record, self._job.max_missing)
        if untouched.all() and collector.untouched_grid and knows_all and sound:
            await output.forget(collector.writer)
            raise nothing_touches(windows, collector.untouched_grid)
        await reports.write_untouched(self._folder, windows, untouched)
        count, uri = int(untouched.sum()), self._folder.uri(names.UNTOUCHED)
        assert self._record["windows"]
        self._record["windows"].update(
            {"untouched": count, "untouched_file": uri if count else None}
        )
        if count and knows_all:
            which = "raster" if sound else "raster that could be read"
            message = f"{count} of {len(windows)} window(s) touch no {which}; {uri} has their ids"
            self._recorder.warn("untouched_fields", message)


def _status_of(error: BaseException) -> Status:
    if isinstance(error, BudgetSpent):
        return "over_budget"
    if isinstance(error, RunFailed):
        return "failed"
    return "error" if isinstance(error, Exception) else "interrupted"
