"""The steps from a job to its work list, shared by `run`, `plan`, `tune` and streams."""

import asyncio
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.discover import discover
from rasterbatch.catalog.model import Discovery
from rasterbatch.commands.variables import with_steps
from rasterbatch.commands.verification import verified, with_changed_sources
from rasterbatch.execution.context import Context
from rasterbatch.execution.launch import Workers, start_workers
from rasterbatch.inputs.columns import flags
from rasterbatch.job import Job
from rasterbatch.output.folder import Folder
from rasterbatch.output.output import Output
from rasterbatch.planning import hashing, matching, recall, resume
from rasterbatch.planning.mismatch import nothing_needed
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.requested import RequestedWork, kept_columns
from rasterbatch.planning.updates import Remaining
from rasterbatch.planning.versions import keyed_by_uri
from rasterbatch.planning.worklist import WorkList, in_shard, joined, select_units, shuffled
from rasterbatch_workers.core.errors import InputError, ObjectError
from rasterbatch_workers.core.redaction import without_login
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.tasks.base import Task


@dataclass(frozen=True, slots=True, kw_only=True)
class Prepared:
    """The work that a job has to do, and the objects that it leaves out."""

    discovery: Discovery
    windows: Windows
    selected: WorkList
    """All the units of this shard, including the finished ones and those that no window needs."""
    incomplete_scenes: list[ObjectError]
    """An error for each asset that a scene lacks, and each scene that `--per` cannot place."""
    remaining: Remaining
    output: Output | None = None
    window_state: WindowState | None = None
    """This and `output` are set only for a job with an output folder."""

    @property
    def work(self) -> WorkList:
        """The units that are left to do."""
        return self.remaining.work

    def start_workers(
        self, context: Context, work: WorkList, task: Task[Any]
    ) -> AbstractAsyncContextManager[Workers]:
        """Return workers for `work`, which is all of the prepared work or a sample of it."""
        return start_workers(context, self.discovery, work, self.windows, task)


class PreparationHooks:
    """Callbacks with which `run` records progress and changes its folder; by default no-ops."""

    def stage(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def on_windows(self, windows: Windows) -> None:
        pass

    async def on_discovery(self, discovery: Discovery) -> None:
        pass

    async def open_output(self, output: Output, requested: RequestedWork) -> WindowState:
        """Return the run's windows as the output folder will know them."""
        return await output.foresee(requested)


async def prepare(
    context: Context, folder: Folder | None = None, hooks: PreparationHooks | None = None
) -> Prepared:
    """Load the windows, discover the objects, plan the units and leave out the finished ones.

    `folder` defaults to the job's output folder, if the job has one. This function only reads the
    folder; any write is made by `hooks`.
    """
    job, hooks = context.job, hooks or PreparationHooks()
    if folder is None and job.out:
        folder = Folder(job.out, context.store("output"))
    with hooks.stage("inputs"):
        windows = await _load_windows(context)
        hooks.on_windows(windows)
        output = Output(folder, job, windows) if folder else None
        if output:
            await output.inspect()
    with hooks.stage("discovery"):
        discovery = await find_objects(context, windows)
        await hooks.on_discovery(discovery)
        discovery = await with_steps(
            context, discovery, windows, output.history if output else None
        )
    with hooks.stage("planning"):
        catalog = discovery.catalog
        units, gaps = await asyncio.to_thread(select_units, job, catalog, windows, discovery.shared)
        index, count = job.shard
        gaps += [e for e in discovery.failures if hashing.of_text(e.uri) % count == index]
        if output:
            _refuse_unredacted_results(job, output, catalog.objects["uri"])
        prepared = Prepared(
            discovery=discovery,
            windows=windows,
            selected=units,
            incomplete_scenes=gaps,
            remaining=Remaining(work=units.take(slice(0))),
            output=output,
        )
        return await (_plan_periods if job.periods else _plan_scenes)(context, prepared, hooks)


async def _plan_periods(context: Context, prepared: Prepared, hooks: PreparationHooks) -> Prepared:
    from rasterbatch.commands.periods import PeriodPlanner

    planner = PeriodPlanner(context, prepared.discovery, prepared.windows, prepared.output)
    placed = await planner.place(prepared.selected)
    prepared = replace(
        prepared,
        selected=planner.ours(placed),
        incomplete_scenes=[*prepared.incomplete_scenes, *planner.errors],
    )
    if prepared.output is None:
        return replace(prepared, remaining=await asyncio.to_thread(planner.everything, placed))
    requested = await asyncio.to_thread(RequestedWork.of, context.job, prepared.windows)
    state = await hooks.open_output(prepared.output, requested)
    return replace(prepared, remaining=await planner.remaining(placed, state), window_state=state)


async def _plan_scenes(context: Context, prepared: Prepared, hooks: PreparationHooks) -> Prepared:
    job, units, is_sharded = context.job, prepared.selected, context.job.shard[1] > 1
    ours = units.take(in_shard(units.keys, job.shard)) if is_sharded else units
    selected = await asyncio.to_thread(joined, ours, prepared.windows)
    needed = selected.window_counts > 0
    if len(selected) and not (needed.any() or is_sharded or job.selection.allow_empty):
        raise nothing_needed(prepared.windows, prepared.discovery.catalog)
    prepared = replace(prepared, selected=selected)
    if prepared.output:
        return await _resume(context, prepared, units, prepared.output, hooks)
    work, _ = await asyncio.to_thread(shuffled, selected.take(needed), job.seed)
    unneeded = selected.sources.take(~needed).total
    return replace(prepared, remaining=Remaining(work=work, unneeded=unneeded))


async def _resume(
    context: Context,
    prepared: Prepared,
    of_all_shards: WorkList,
    output: Output,
    hooks: PreparationHooks,
) -> Prepared:
    """Return the selection with the work that the output folder does not hold yet."""
    job, store = context.job, context.store("checks")
    requested = await asyncio.to_thread(RequestedWork.of, job, prepared.windows)
    labels = matching.with_remembered_types(of_all_shards, output.history).labels
    state = await hooks.open_output(output, requested)
    matched = await asyncio.to_thread(
        recall.match,
        job,
        replace(of_all_shards, labels=labels),
        output.history,
        windows_name_objects=keyed_by_uri(prepared.windows),
    )
    selected = replace(prepared.selected, labels=labels)
    if job.verify and prepared.discovery.path != "listing":
        is_known = matched.history.find(selected.keys, matched.history.complete) >= 0
        selected = await verified(store, selected, is_known & (selected.window_counts > 0))
    changed = await with_changed_sources(store, selected, matched.history, job.task.other_inputs)
    remaining = await asyncio.to_thread(resume.remaining, job, selected, matched, state, changed)
    return replace(prepared, remaining=remaining, window_state=state)


async def _load_windows(context: Context) -> Windows:
    job, source, store = context.job, context.job.windows, context.store("inputs")
    with_attributes = job.task.labels == "attributes" or bool(job.keep)
    if source.rectangles is not None:
        from rasterbatch.inputs.rectangles import load_windows

        return await load_windows(
            store,
            source.rectangles,
            source=job.selection.source,
            id_column=source.id_column,
            with_attributes=with_attributes,
        )
    if source.fields is None:
        return Windows(grid=source.grid)
    from rasterbatch.inputs.fields import load_fields
    from rasterbatch.planning.buffering import shrunk

    windows = await load_fields(
        store,
        source.fields,
        id_column=source.id_column,
        crs=source.fields_crs,
        layer=source.layer,
        memory_bytes=None if job.capacity.dask is not None else job.capacity.memory_bytes,
        with_attributes=with_attributes,
    )
    if source.inward_buffer_m:
        windows = await asyncio.to_thread(shrunk, windows, source.inward_buffer_m)
    return replace(windows, rule=source.rule, use_raster_crs=source.fields_crs is not None)


async def find_objects(context: Context, windows: Windows) -> Discovery:
    """Discover the job's objects, using the windows' ids or URIs where those select objects."""
    job = context.job
    of_scenes = tuple(name for name in job.keep if name not in kept_columns(job, windows))
    selection = replace(job.selection, windows=windows, keep=of_scenes)
    if windows and "{id}" in (selection.template or ""):
        selection = replace(selection, field_ids=_ids_in_keys(windows))
    if (
        windows.uris is not None
        and not (selection.source or selection.stac)
        and selection.manifest is None
    ):
        selection = replace(selection, manifest=windows.uris.unique().drop_null().to_pylist())
    try:
        discovery = await discover(context.store("discovery"), selection)
    except ObjectError as error:
        raise InputError(f"cannot list {error}") from error
    context.note_signers(discovery.catalog)
    return discovery


def _ids_in_keys(windows: Windows) -> tuple[str, ...]:
    try:
        return tuple(windows.ids.cast(pa.string()).unique().to_pylist())
    except pa.ArrowException as error:
        raise InputError(
            f"ids of the type {windows.ids.type} have no spelling that a template's {{id}} could "
            "match; store the ids as text"
        ) from error


def _refuse_unredacted_results(job: Job, output: Output, uris: pa.ChunkedArray) -> None:
    """Raise InputError if the output folder stores one of the URLs with its query unredacted.

    Earlier releases stored most query strings in full, where this one stores a digest. Such an
    object would now count as new, and its rows would be written a second time.
    """
    if not len(output.history):
        return
    public = hashing.redact_uris(uris)
    digested = pc.and_(pc.not_equal(public, uris), pc.match_substring(public, "?"))
    if not pc.any(digested).as_py():
        return
    urls, public = uris.filter(digested), public.filter(digested)
    former = pa.array(map(without_login, urls.to_pylist()), pa.string())
    known = np.isin(hashing.of_column(former), output.history.keys)
    if len(renamed := public.filter(known & flags(pc.not_equal(public, former)))):
        raise InputError(
            f"{job.out} holds results of an earlier release that show the queries of "
            f"{len(renamed)} URL(s), such as the one that is now {renamed[0]}, so their rows would "
            "be repeated; choose another --out, or compute them again with --overwrite"
        )
