"""The steps that every command takes between a checked job and its workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch import user_task
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.discovery.discover import discover
from rasterbatch.inputs.windows import Windows
from rasterbatch.job import Capacity, CheckedJob
from rasterbatch.planning import hashing, versions
from rasterbatch.planning.resume import Demand
from rasterbatch.planning.worklist import Planned, WorkList, plan_work
from rasterbatch.running import resources
from rasterbatch.running.breaker import Breaker
from rasterbatch.running.budget import Budget
from rasterbatch.running.crew import Crew, pickled
from rasterbatch.running.dispatcher import Terms
from rasterbatch_workers.errors import InputError, ObjectError
from rasterbatch_workers.groups import concurrently
from rasterbatch_workers.messages import Job, WindowTable
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.access import AccessResolver
from rasterbatch_workers.storage.store import Connections, Store

SAFETY_NET_REQUESTS = 10
# Starting a process costs about as much as this many milliseconds of work on each core.
_SMALL_JOB_MS = 1000
_UNIT_MS = 5
_WINDOW_MS = 0.02
_FIELD_BYTES = 250
SidecarKnowledge = Literal["listing", "manifest", "sampled", "probed"]


@dataclass(frozen=True, slots=True)
class Context:
    """A job, and what its requests go through."""

    job: CheckedJob
    budget: Budget
    access: AccessResolver
    connections: Connections

    def store(self, phase: str, *, reserve: int | None = None) -> Store:
        return Store(self.connections, self.budget.meter(phase, reserve=reserve))


@contextlib.asynccontextmanager
async def connected(job: CheckedJob) -> AsyncIterator[Context]:
    access = AccessResolver(job.s3)
    async with Connections(access) as connections:
        yield Context(job, Budget(job.limit, job.prices), access, connections)


async def load_windows(context: Context) -> Windows | None:
    job, options, store = context.job, context.job.options, context.store("inputs")
    if options.windows is not None:
        from rasterbatch.inputs import rectangles

        return await rectangles.load_windows(
            store, options.windows, source=job.selection.source, id_column=options.id_column
        )
    if options.fields is None:
        return None
    from rasterbatch.inputs.fields import load_fields
    from rasterbatch.planning.buffering import shrunk

    windows = await load_fields(
        store, options.fields, id_column=options.id_column, crs=options.fields_crs
    )
    return (
        await asyncio.to_thread(shrunk, windows, job.inward_buffer_m)
        if job.inward_buffer_m
        else windows
    )


async def find_objects(context: Context, windows: Windows | None) -> Discovery:
    selection = context.job.selection
    if windows and "{id}" in (selection.template or ""):
        selection = replace(
            selection, field_ids=tuple(windows.ids.cast(pa.string()).unique().to_pylist())
        )
    if (
        windows
        and windows.uris is not None
        and selection.source is None
        and selection.manifest is None
    ):
        selection = replace(selection, manifest=windows.uris.unique().drop_null().to_pylist())
    try:
        return await discover(context.store("discovery"), selection)
    except ObjectError as error:
        raise InputError(f"cannot list {error}") from error


async def plan(context: Context, discovery: Discovery, windows: Windows | None) -> Planned:
    planned = await asyncio.to_thread(plan_work, context.job, discovery.catalog, windows)
    if windows and planned.unneeded and not len(planned.work) and context.job.shard[1] == 1:
        footprints = discovery.catalog.column("geometry")
        if footprints is None or windows.geometries is None:
            example = hashing.public_uris(discovery.catalog.objects["uri"][:1])[0]
            named = (
                windows.ids[0]
                if windows.uris is None
                else hashing.public_uris(windows.uris.drop_null())[0]
            )
            raise InputError(
                f"no window belongs to any object: the windows name {named} and the like, and the objects are such as {example}"
            )
        from rasterbatch.planning.spatial import extent_of

        raise nothing_touches(windows, f"{_listed(extent_of(footprints))} in EPSG:4326")
    return planned


def nothing_touches(windows: Windows, rasters: str) -> InputError:
    if windows.rects is not None:
        reach = _listed(
            np.append(
                windows.rects[:, :2].min(axis=0),
                (windows.rects[:, :2] + windows.rects[:, 2:]).max(axis=0),
            )
        )
        return InputError(
            f"no window touches any raster: the windows span {reach}, and the rasters are {rasters}"
        )
    import shapely

    from rasterbatch_workers.geometry import projection

    if shapely.is_missing(windows.geometries).all():
        return InputError(f"none of the fields can be used; the first is {windows.problems[0]}")
    crs = projection.crs_label(windows.crs)
    return InputError(
        f"no field touches any raster: the fields span {_listed(shapely.total_bounds(windows.geometries))} in {crs}, "
        f"and the rasters span {rasters}; if the fields' CRS is wrong, state it with --fields-crs"
    )


def _listed(extent: np.ndarray) -> str:
    return f"({', '.join(f'{value:.7g}' for value in extent)})"


def demand_of(job: CheckedJob, windows: Windows | None) -> Demand:
    """Return the job's windows as workers and ledgers see them."""
    task = job.task
    table, window_set = WindowTable(grid=job.grid), None
    if windows:
        labels = {**(windows.attributes if task.function else {}), "id": windows.ids}
        table = WindowTable(
            rects=windows.rects, labels=None if task.kind == "stats" else pa.table(labels)
        )
        if windows.geometries is not None:
            import shapely

            table = replace(
                table,
                wkb=shapely.to_wkb(windows.geometries),
                bounds=shapely.bounds(windows.geometries),
                crs=windows.crs,
                as_they_stand=job.options.fields_crs is not None,
                rule=task.rule,
            )
        window_set = versions.window_set(windows, table, with_attributes=task.function is not None)
    code = hashing.of_text(task.function and user_task.revision_of(task.function))
    return Demand(table=table, windows=window_set, code=code, divisible=task.kind != "dataset")


async def check_sidecars(
    context: Context, discovery: Discovery, work: WorkList
) -> SidecarKnowledge:
    """Return how sidecars are known, after a few requests where nothing says."""
    if discovery.sidecars == "listing":
        return "listing"
    if context.job.options.probe_sidecars:
        return "probed"
    if discovery.sidecars == "manifest":
        return "manifest"
    uris = work.catalog.objects["uri"].take(work.members[:SAFETY_NET_REQUESTS].ravel()).to_pylist()
    # Local files are always probed, since that costs nothing.
    guesses = [name for uri in uris if "://" in uri for name in sidecars.overriding(uri)]
    store = context.store("checks")

    async def exists(uri: str) -> bool:
        # If the store is in trouble, the objects themselves will say so.
        with contextlib.suppress(ObjectError):
            return bool(await sidecars.existing(store, [uri]))
        return False

    found = await concurrently(exists(uri) for uri in guesses[:SAFETY_NET_REQUESTS])
    return "probed" if any(found) else "sampled"


def hire(context: Context, work: WorkList, windows: Windows | None) -> Crew:
    """Return workers for a work list: a process per core, unless the job is small."""
    job, cores = context.job, resources.cores()
    capacity = job.capacity
    if capacity.dask is not None:
        # What each of the cluster's workers may use, since their machines are unknown here.
        memory_bytes = capacity.memory_bytes or 2**31
        alone = Capacity(concurrency=None, processes=0, memory_bytes=memory_bytes, dask=None)
        return Crew(
            resources.divide(alone, wanted_processes=0, cores=1, used_bytes=0), capacity.dask
        )
    work_ms = work.members.size * _UNIT_MS + int(work.window_counts.sum()) * _WINDOW_MS
    wanted = min(cores, len(work)) if work_ms > _SMALL_JOB_MS else 0
    if job.task.function:
        # Its cost is unknown, and if it crashes it must not take the run with it.
        wanted = min(cores, len(work)) if _can_be_sent(job.task.function) else 0
    if has_scheme(work, "memory"):
        wanted = 0
    divided = resources.divide(
        capacity,
        wanted_processes=wanted,
        cores=cores,
        used_bytes=psutil.Process().memory_info().rss,
        fields_bytes=_FIELD_BYTES * len(windows) if windows else 0,
    )
    return Crew(divided, with_arrow=job.task.kind != "stats")


def _can_be_sent(function: object) -> bool:
    with contextlib.suppress(InputError):
        return bool(pickled(function))
    return False


def has_scheme(work: WorkList, scheme: str) -> bool:
    return bool(pc.any(pc.starts_with(work.catalog.objects["uri"], f"{scheme}://")).as_py())


def worker_job(
    context: Context, crew: Crew, table: WindowTable, knowledge: SidecarKnowledge
) -> Job:
    job, task = context.job, context.job.task
    modes: dict[str, Literal["listed", "probe"]] = {"listing": "listed", "probed": "probe"}
    return Job(
        task=task.kind,
        windows=table,
        recipe=task.recipe,
        reading=replace(
            job.reading,
            sidecars=modes.get(knowledge, "trusted"),
            memory_bytes=crew.resources.working_bytes_each,
            cores=crew.resources.cores_each,
        ),
        prices=job.prices,
        statistics=task.statistics,
        function=task.function,
    )


def terms_of(context: Context, work: WorkList, job: Job, breaker: Breaker | None = None) -> Terms:
    on_s3 = has_scheme(work, "s3") or (job.chips_folder or "").startswith("s3://")
    return Terms(
        job=job,
        budget=context.budget,
        breaker=breaker or Breaker(),
        access=context.access if on_s3 else None,
        concurrency=context.job.capacity.concurrency,
    )


@contextlib.asynccontextmanager
async def briefed(
    context: Context,
    discovery: Discovery,
    work: WorkList,
    windows: Windows | None,
    table: WindowTable,
    **job_changes: Any,
) -> AsyncIterator[tuple[Crew, Terms]]:
    """Yield workers that know the job, with `job_changes` made to it, and the terms to run it on."""
    async with hire(context, work, windows) as crew:
        knowledge = await check_sidecars(context, discovery, work)
        job = worker_job(context, crew, replace(table, subsets=work.subsets), knowledge)
        crew.assign(job := replace(job, **job_changes))
        yield crew, terms_of(context, work, job, Breaker(missing_share=context.job.max_missing))
