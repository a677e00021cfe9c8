"""`run`: the folder's lock, the stages in their order, and a record whatever happens."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from rasterbatch import logs
from rasterbatch.commands import preparation
from rasterbatch.commands.preparation import Context
from rasterbatch.commands.reading import ReadingStage
from rasterbatch.commands.reconcile import reconcile_with_listing
from rasterbatch.commands.verification import verified
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.inputs.windows import Windows
from rasterbatch.job import check
from rasterbatch.options import Options
from rasterbatch.output import folder as names
from rasterbatch.output import locks, reports
from rasterbatch.output.folder import Folder
from rasterbatch.output.output import Output
from rasterbatch.planning import resume
from rasterbatch.planning.resume import Demand, History
from rasterbatch.planning.worklist import Planned
from rasterbatch.records.record import RunRecord, Status, WindowsRecord
from rasterbatch.records.recorder import Recorder
from rasterbatch.records.tally import SAMPLES
from rasterbatch_workers.errors import (
    BatchError,
    BudgetSpent,
    InputError,
    ObjectError,
    OutputError,
    RunFailed,
)
from rasterbatch_workers.storage.meter import Usage
from rasterbatch_workers.storage.uris import redact

Observer = Callable[[RunRecord], None]
# What a stopped run needs on a remote store to keep its work, and to write its record.
_CLOSING_REQUESTS = 16
_RECORD_REQUESTS = 2


async def run(options: Options, observer: Observer | None = None) -> RunRecord:
    """Return the record of a run that went well; any other raises, with the record attached."""
    job = check(options)
    if job.out is None:
        raise InputError("give --out, the folder for the results")
    async with preparation.connected(job) as context:
        return await _Run(context, job.out, observer).execute()


class _Run:
    def __init__(self, context: Context, out: str, observer: Observer | None) -> None:
        self._context, self._job, self._observer = context, context.job, observer
        self._folder = Folder(
            out, context.store("output", reserve=_RECORD_REQUESTS if "://" in out else 0)
        )
        self._last_resort = replace(self._folder, store=context.store("output", reserve=0))
        self._recorder = Recorder(context.job, context.budget)
        self._record = self._recorder.record
        self._lost_counts = False
        context.budget.reserve = _CLOSING_REQUESTS if self._folder.remote else 0

    async def execute(self) -> RunRecord:
        lock = None
        try:
            try:
                await self._save_record(self._folder)
                logs.event("info", "run_started", run_id=self._record["run_id"])
                lock = await locks.claim(self._last_resort, self._job.shard)
                async with locks.kept_alive(lock):
                    await self._stages(lock)
            except ObjectError as error:
                raise OutputError(f"cannot use the output folder: {error}") from error
        except BaseException as error:
            with contextlib.suppress(BatchError):  # The first error is the one to report.
                await self._conclude(lock, _status_of(error), redact(str(error)) or None)
            error.record = self._record  # type: ignore[attr-defined]
            raise
        await self._conclude(lock, "ok", None)
        return self._record

    async def _conclude(self, lock: locks.Lock | None, status: Status, error: str | None) -> None:
        record = self._record
        record["status"], record["error"] = status, error
        record["requests_are_lower_bound"] = self._lost_counts
        try:
            if lock:
                await lock.release()
        finally:
            await self._save_record(self._last_resort)
        summary = {
            "objects": record["objects"],
            "requests": record["requests"],
            "cost_usd": record["cost_usd"],
        }
        logs.event("info", "run_finished", run_id=record["run_id"], status=status, **summary)

    async def _save_record(self, folder: Folder) -> None:
        """Write the record, counting the request that writes it and any repeats of that."""
        name, usage = (
            f"{names.RUNS}/{self._record['run_id']}.json",
            self._context.budget.usage("output"),
        )
        while True:
            retries = usage.retries
            record = self._recorder.snapshot(Usage(Counter(put=1)) if folder.remote else None)
            await folder.write(name, json.dumps(record, indent=1).encode())
            if usage.retries == retries:
                return

    async def _stages(self, lock: locks.Lock) -> None:
        context, recorder = self._context, self._recorder
        with recorder.stage("inputs"):
            windows = await preparation.load_windows(context)
            self._note_windows(windows)
            output = Output(self._folder, self._job, windows)
            await output.inspect()
        with recorder.stage("discovery"):
            discovery = await preparation.find_objects(context, windows)
            await self._note_discovery(discovery)
        with recorder.stage("planning"):
            planned = await preparation.plan(context, discovery, windows)
            demand = await asyncio.to_thread(preparation.demand_of, self._job, windows)
            await output.take_over()
            remaining = await self._remaining(planned, await output.history(), demand, discovery)
        stage = ReadingStage(context, recorder, self._folder, output, remaining, demand)

        async def checkpoint() -> None:
            await self._save_record(self._folder)

        try:
            await stage.run(planned, discovery, windows, lock, checkpoint, self._observer)
        finally:
            self._lost_counts = stage.lost_counts
        with recorder.stage("finishing"):
            await self._judge(stage, output, windows, demand)
            await output.publish()

    def _note_windows(self, windows: Windows | None) -> None:
        if windows is None:
            return
        problems = [
            {"id": _json_id(windows.ids[row].as_py()), "problem": problem}
            for row, problem in list(windows.problems.items())[: 5 * SAMPLES]
        ]
        self._record["windows"] = WindowsRecord(
            total=len(windows), untouched=None, untouched_file=None, problems=problems
        )
        if problems:
            examples = "; ".join(f"{each['id']}: {each['problem']}" for each in problems[:5])
            self._recorder.warn(
                "bad_geometries",
                f"{len(windows.problems)} field(s) were repaired or left out ({examples})",
            )

    async def _note_discovery(self, discovery: Discovery) -> None:
        self._recorder.discovered(discovery)
        selection = self._job.selection
        if discovery.path == "listing":
            uri = await reports.write_listing(self._folder, discovery.catalog, selection)
            self._record["discovery"]["saved_listing"] = uri
            logs.event(
                "info", "listing_saved", hint=f"to skip the listing next time, add --manifest {uri}"
            )
        elif self._job.options.reconcile:
            differences = await reconcile_with_listing(
                self._context, discovery.catalog, most=5 * SAMPLES
            )
            self._record["reconcile"] = differences
            if any(differences["counts"].values()):
                self._recorder.warn(
                    "manifest_differs",
                    f"the manifest differs from a listing: {differences['counts']}",
                )

    async def _remaining(
        self, planned: Planned, history: History, demand: Demand, discovery: Discovery
    ) -> resume.Remaining:
        work = planned.work
        if self._job.options.verify and discovery.path == "manifest":
            work = await verified(
                self._context.store("checks"), work, resume.finished_before(work, history)
            )
        remaining = await asyncio.to_thread(resume.remaining, work, history, demand)
        self._record["objects"].update(
            {
                "skipped": remaining.skipped,
                "unchecked": remaining.unchecked,
                "unneeded": planned.unneeded,
                "pending": int(remaining.work.members.size),
            }
        )
        if remaining.unchecked:
            message = f"{remaining.unchecked} finished object(s) were skipped unchecked, since the manifest cannot show a change; --verify checks them"
            self._recorder.warn("skipped_unchecked", message)
        return remaining

    async def _judge(
        self, stage: ReadingStage, output: Output, windows: Windows | None, demand: Demand
    ) -> None:
        """Raise if the run as a whole has failed, and warn of what it tolerates."""
        objects, failures = self._record["objects"], self._folder.uri("failures")
        first = {each["reason"] == "missing": each for each in reversed(self._record["failures"])}
        total = objects["ok"] + objects["skipped"] + objects["missing"] + objects["failed"]
        allowed = self._job.max_missing * (total if self._job.max_missing <= 1 else 1)
        untouched = output.untouched(demand)
        if windows and untouched is not None and self._record["windows"]:
            if (
                untouched.all()
                and stage.some_grid
                and not objects["failed"]
                and self._job.shard[1] == 1
                and objects["missing"] <= allowed
            ):
                await output.forget(stage.writer)
                raise preparation.nothing_touches(windows, stage.some_grid)
            await reports.write_untouched(self._folder, windows, untouched)
            count, uri = int(untouched.sum()), self._folder.uri(names.UNTOUCHED)
            self._record["windows"].update(
                {"untouched": count, "untouched_file": uri if count else None}
            )
            if count and self._job.shard[1] == 1:
                self._recorder.warn(
                    "untouched_fields",
                    f"{count} of {len(windows)} field(s) or window(s) touch no raster; {uri} has their ids",
                )
        if objects["missing"]:
            message = f"{objects['missing']} of {total} object(s) are missing, such as {first[True]['uri']}; see {failures}"
            if objects["missing"] > allowed and not objects["failed"]:
                raise RunFailed(
                    f"{message}. That is more than --max-missing allows; check the manifest's keys"
                )
            self._recorder.warn("objects_missing", message)
        if objects["failed"]:
            example = "{uri}: {reason}: {message}".format_map(first[False]).partition("\n")[0]
            raise RunFailed(
                f"{objects['failed']} of {total} object(s) failed, such as {example}; see {failures}"
            )


def _status_of(error: BaseException) -> Status:
    if isinstance(error, BudgetSpent):
        return "over_budget"
    if isinstance(error, RunFailed):
        return "failed"
    return "error" if isinstance(error, Exception) else "interrupted"


def _json_id(value: object) -> object:
    return value if isinstance(value, int | str) else str(value)
