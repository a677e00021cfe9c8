"""`run`: lock the output folder, run the stages in order, and always write a run record."""

import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Literal

from rasterbatch import logs
from rasterbatch.catalog.model import Discovery
from rasterbatch.commands import advice, repeats
from rasterbatch.commands.collector import Collector
from rasterbatch.commands.preparation import PreparationHooks, Prepared, prepare
from rasterbatch.commands.reading import Observer, ReadingStage
from rasterbatch.commands.reconcile import reconcile_with_listing
from rasterbatch.commands.status import RunStatus
from rasterbatch.execution.context import Context, connected
from rasterbatch.execution.processes import WorkerProcess
from rasterbatch.job import Job
from rasterbatch.options import Options
from rasterbatch.output import folder as names
from rasterbatch.output import locks, side_tables
from rasterbatch.output.folder import Folder
from rasterbatch.output.locks import Lock
from rasterbatch.output.output import Output
from rasterbatch.planning.mismatch import nothing_touches
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.requested import RequestedWork
from rasterbatch.planning.updates import Unselected
from rasterbatch.records import events
from rasterbatch.records.events import Warned
from rasterbatch.records.record import RunRecord, Status
from rasterbatch.records.recorder import MAX_LISTED, Recorder
from rasterbatch.stated import json_value
from rasterbatch_workers.core.aio import shielded
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import (
    BatchError,
    BudgetSpent,
    InputError,
    ObjectError,
    OutputError,
    RunFailed,
)
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_web, scheme
from rasterbatch_workers.core.windows import Windows

# Requests kept back from the budget, so that a stopped run can still commit its work to a remote
# folder and write its record.
_CLOSING_REQUESTS = 16
_RECORD_REQUESTS = 2


async def run(
    options: Options, observer: Observer | None = None, prestarted: WorkerProcess | None = None
) -> RunRecord:
    """Run the job and return its record. A failure raises, with the record in `error.record`."""
    job = Job.from_options(options)
    if job.out is None:
        raise InputError("give --out, the folder for the results")
    async with connected(job, prestarted) as context:
        return await _Run(context, job.out, observer).execute()


class _Run(PreparationHooks):
    """One run of a job. It is also the hooks of its own `prepare` call."""

    def __init__(self, context: Context, out: str, observer: Observer | None) -> None:
        self._context, self._job, self._observer = context, context.job, observer
        self._prunes, remote = context.job.prune, bool(scheme(out))
        context.budget.closing_requests = _CLOSING_REQUESTS * remote
        self._folder = Folder(out, context.store("output", reserve=_RECORD_REQUESTS * remote))
        # The same folder, but allowed to spend the reserved requests, for the lock and the final
        # record.
        self._folder_using_reserve = replace(self._folder, store=context.store("output", reserve=0))
        self._recorder = Recorder(context.job, context.budget.phases)
        self._record, self._emit = self._recorder.record, self._recorder.on

    async def execute(self) -> RunRecord:
        try:
            await self._recorder.save(self._folder)
            logs.event("info", "run_started", run_id=self._record["run_id"])
            try:
                async with locks.claim(self._folder_using_reserve, self._job.shard) as lock:
                    await self._stages(lock)
            except ObjectError as error:
                raise OutputError(f"cannot use the output folder: {error}") from error
        except BaseException as error:
            with contextlib.suppress(BatchError):  # The first error is the one to report.
                await self._write_final_record(_status_of(error), redact(str(error)) or None)
            error.record = self._record  # type: ignore[attr-defined]
            raise
        await self._write_final_record("ok", None)
        return self._record

    async def _write_final_record(self, status: Status, error: str | None) -> None:
        record = self._record
        self._emit(events.RunEnded(status, error))
        await shielded(self._recorder.save(self._folder_using_reserve))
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
        prepared = await prepare(self._context, self._folder, self)
        output, window_state, remaining = prepared.output, prepared.window_state, prepared.remaining
        assert output
        assert window_state
        self._report_plan(prepared)
        status = RunStatus(self._job.max_missing, done=remaining.skipped)
        writer = output.writer(remaining, window_state)
        collector = Collector(prepared.work, writer, status, self._emit)
        collector.repeats = repeats.watch(self._job, prepared.work, prepared.windows)
        for incomplete in prepared.incomplete_scenes:
            collector.fail(incomplete)
        async with self._committing(prepared, output, collector, lock):
            if len(prepared.work):
                reading = ReadingStage(
                    context=self._context,
                    recorder=self._recorder,
                    folder=self._folder,
                    lock=lock,
                    collector=collector,
                    observer=self._observer,
                )
                with self.stage("reading"):
                    await reading.run(prepared)
        with self.stage("finishing"):
            if prepared.windows:
                untouched = output.untouched(window_state)
                await self._report_untouched(prepared.windows, untouched, collector)
            self._report_unselected(remaining.unselected, collector)
            self._check_status(collector)
            self._advise(collector, prepared.windows, window_state)
            await output.publish()

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._emit(events.StageTimed(name, time.monotonic() - started))

    def on_windows(self, windows: Windows) -> None:
        if not windows:
            return
        problems = [
            {"id": json_value(windows.ids[row].as_py()), "problem": problem}
            for row, problem in itertools.islice(windows.problems.items(), MAX_LISTED)
        ]
        self._emit(events.WindowsLoaded(len(windows), problems))
        if problems:
            examples = "; ".join(f"{each['id']}: {each['problem']}" for each in problems[:5])
            message = f"{len(windows.problems)} field(s) were repaired or left out ({examples})"
            self._emit(Warned("bad_geometries", message))

    async def on_discovery(self, discovery: Discovery) -> None:
        job = self._job
        self._emit(_discovered(discovery, job))
        if self._prunes and not len(discovery.catalog):
            self._prunes = False
            self._emit(Warned("not_pruned", "nothing is selected, so --prune has removed no row"))
        if reason := discovery.fallback_reason:
            instead = "searched" if discovery.path == "search" else "listed"
            self._emit(Warned("fell_back_to_listing", f"{reason}; {instead} instead"))
        # Do not save the listing of a web URL: it holds only that URL, whose query string may be a
        # secret.
        if discovery.path != "manifest" and not is_web(job.selection.source or ""):
            uri = await side_tables.write_listing(self._folder, discovery.to_save(), job.selection)
            self._emit(events.ListingSaved(uri))
        elif discovery.path == "manifest" and job.reconcile:
            found = await reconcile_with_listing(self._context, discovery.catalog, most=MAX_LISTED)
            self._emit(events.Reconciled(found))
            if any(found["counts"].values()):
                message = f"the manifest differs from a listing: {found['counts']}"
                self._emit(Warned("manifest_differs", message))

    async def open_output(self, output: Output, requested: RequestedWork) -> WindowState:
        return await output.prepare(requested)

    def _report_plan(self, prepared: Prepared) -> None:
        remaining = prepared.remaining
        planned = events.WorkPlanned(
            pending=prepared.work.object_count,
            skipped=remaining.skipped,
            unchecked=remaining.unchecked,
            unneeded=remaining.unneeded,
            prefixes=prepared.work.prefix_names,
        )
        self._emit(planned)
        if remaining.unchecked:
            message = (
                f"{remaining.unchecked} finished object(s) were skipped unchecked, "
                "since the manifest cannot show a change; --verify checks them"
            )
            self._emit(Warned("skipped_unchecked", message))

    @contextlib.asynccontextmanager
    async def _committing(
        self, prepared: Prepared, output: Output, collector: Collector, lock: Lock
    ) -> AsyncIterator[None]:
        """Commit finished work and finalize the folder, however the block ends."""

        async def finish(*, succeeded: bool) -> None:
            with self.stage("finishing"):
                await lock.renew()
                if succeeded and (error := self._mismatch(prepared, output, collector)):
                    await output.withdraw(collector.writer)
                    raise error
                try:
                    await output.finish(
                        collector.writer,
                        collector.status.failures,
                        collector.superseded(prepared.selected),
                        prepared.remaining if succeeded and self._prunes else None,
                    )
                finally:
                    self._emit(events.Committed(collector.writer.rows))

        try:
            yield
        except BaseException:
            with contextlib.suppress(BatchError):  # The first error is the one to report.
                await shielded(finish(succeeded=False))
            raise
        await shielded(finish(succeeded=not collector.status.has_failed))

    def _mismatch(
        self, prepared: Prepared, output: Output, collector: Collector
    ) -> InputError | None:
        """Return the error for windows that touch no raster, which are most likely a mistake."""
        job, windows = self._job, prepared.windows
        # One shard cannot know what the rasters of the other shards will touch.
        if not windows or collector.writer.touched.any() or job.shard[1] > 1:
            return None
        opened = collector.untouched_grid
        loses_all = output.loses_every_window and not collector.withdrawn
        if loses_all or (opened and not job.selection.allow_empty):
            return nothing_touches(windows, opened or "the area of the earlier results")
        return None

    async def _report_untouched(
        self, windows: Windows, untouched: Flags, collector: Collector
    ) -> None:
        status = collector.status
        await side_tables.write_untouched(self._folder, windows, untouched)
        count, uri = int(untouched.sum()), self._folder.uri(names.UNTOUCHED)
        self._emit(events.UntouchedCounted(count, uri if count else None))
        if count and self._job.shard[1] == 1 and status.total:
            which = "raster that could be read" if status.failures else "raster"
            message = f"{count} of {len(windows)} window(s) touch no {which}; {uri} has their ids"
            self._emit(Warned("untouched_fields", message))

    def _report_unselected(self, unselected: Unselected, collector: Collector) -> None:
        pruned = self._prunes and not collector.status.has_failed
        self._emit(
            events.UnselectedCounted(
                objects=unselected.objects,
                windows=unselected.windows,
                recomputed_objects=unselected.recomputed - len(collector.withdrawn),
                pruned=pruned,
            )
        )
        if lost := unselected.unreadable + len(collector.withdrawn):
            message = (
                f"{lost:,} object(s) of earlier runs are gone, archived or not fully remembered, "
                "so rows that were computed again leave them out; select them to bring them back"
            )
            self._emit(Warned("not_recomputed", message))

    def _check_status(self, collector: Collector) -> None:
        """Raise RunFailed if the run failed; warn of missing objects unless they caused that."""
        status, failures_uri = collector.status, self._folder.uri("failures")
        if status.missing and (status.failed or not status.has_failed):
            message = status.describe(failures_uri, missing=True)
            if collector.holds_back_fields:
                message += (
                    ". A field that needs one gets no new row for that period until it is "
                    "restored, or is left out of the selection with --prune"
                )
            self._emit(Warned("objects_missing", message))
        status.raise_if_failed(failures_uri)

    def _advise(self, collector: Collector, windows: Windows, state: WindowState) -> None:
        for message in advice.of_empty_results(collector.empty_results, self._job):
            self._emit(Warned("mostly_empty", message))
        for message in collector.repeats.advice() if collector.repeats else ():
            self._emit(Warned("repeated_rows", message))
        if windows:
            for message in advice.of_ids(windows, state.numbers):
                self._emit(Warned("repeated_ids", message))


def _discovered(discovery: Discovery, job: Job) -> events.Discovered:
    unknown: Literal["ignored", "sampled"] = "ignored" if job.probe_sidecars is False else "sampled"
    return events.Discovered(
        path=discovery.path,
        fallback_reason=discovery.fallback_reason,
        objects=len(discovery.catalog),
        duplicates=discovery.duplicates,
        manifest_format=discovery.manifest_format,
        key_reading=discovery.key_reading,
        sidecars=unknown if discovery.sidecars == "unknown" else discovery.sidecars,
    )


def _status_of(error: BaseException) -> Status:
    if isinstance(error, BudgetSpent):
        return "over_budget"
    if isinstance(error, RunFailed):
        return "failed"
    return "error" if isinstance(error, Exception) else "interrupted"
