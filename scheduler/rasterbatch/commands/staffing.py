"""Getting workers for a work list, and telling them the job."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import pyarrow.compute as pc

from rasterbatch.commands.context import Context
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.inputs.windows import Windows
from rasterbatch.job import Capacity, CheckedJob
from rasterbatch.planning.worklist import WorkList
from rasterbatch.running import resources
from rasterbatch.running.access import WorkerAccess
from rasterbatch.running.breaker import Breaker
from rasterbatch.running.crew import Crew, pickled
from rasterbatch.running.dispatcher import Terms
from rasterbatch_workers.errors import InputError, ObjectError
from rasterbatch_workers.groups import concurrently
from rasterbatch_workers.messages import Job, SidecarSearch, WindowTable
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.retry import NoLogin
from rasterbatch_workers.tasks.base import Task

SAFETY_NET_REQUESTS = 10
# Starting a process costs about as much as this many milliseconds of work on each core.
_SMALL_JOB_MS = 1000
_OBJECT_MS = 5
_MEGABYTE_MS = 4
_BLOCK_MS = 0.5
# A guess, since the squares of a grid are known only once a raster is open.
_GRID_WINDOWS = 100
_FIELD_BYTES = 250


async def sidecar_search(context: Context, discovery: Discovery, work: WorkList) -> SidecarSearch:
    """Return which objects workers are to probe, after a few requests where nothing says."""
    stated = context.job.options.probe_sidecars
    if discovery.sidecars == "listing":
        return "listed"
    if stated is not None:
        return "probe" if stated else "trusted"
    if discovery.sidecars == "manifest":
        return "unmasked"  # That concerns only the objects of which the manifest knows nothing.
    uris = (
        work.catalog.objects["uri"]
        .take(work.sources.take(slice(SAFETY_NET_REQUESTS)).flat())
        .to_pylist()
    )
    # Local files are always probed, since that costs nothing.
    guesses = [name for uri in uris if "://" in uri for name in sidecars.overriding(uri)]
    store = context.store("checks")

    async def may_exist(uri: str) -> bool:
        try:
            return bool(await sidecars.existing(store, [uri]))
        except NoLogin:
            return False  # Only GDAL may know the login, so our own probes show nothing.
        except ObjectError:
            return True  # The store gave no answer, so each object must ask for its own sidecars.

    found = await concurrently(may_exist(uri) for uri in guesses[:SAFETY_NET_REQUESTS])
    if any(found):
        return "probe"
    return "trusted" if discovery.manifest_format == "stac" else "unmasked"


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
    wanted = min(cores, len(work))
    if _work_ms(job, work, has_windows=windows is not None) < _SMALL_JOB_MS:
        wanted = int(context.spare is not None)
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
    # A function may bring threads of its own.
    return Crew(divided if job.task.function else resources.pinned(divided), spare=context.spare)


def _work_ms(job: CheckedJob, work: WorkList, *, has_windows: bool) -> float:
    """Return a rough CPU time, which need be right only for jobs of about a second."""
    work = work.take(slice(_SMALL_JOB_MS // _OBJECT_MS))
    windows = work.window_counts[work.sources.owners()] * (_GRID_WINDOWS if job.grid else 1)
    sizes = work.of_sources("size")
    megabytes = np.full(len(windows), np.nan) if sizes is None else sizes.to_numpy() / 1e6
    # A window costs at most its block, and all of them at most the whole object.
    reading_ms = np.fmin(megabytes * _MEGABYTE_MS, windows * _BLOCK_MS if has_windows else np.nan)
    task_ms = windows * job.task.window_ms
    return float((_OBJECT_MS + np.nan_to_num(reading_ms) + task_ms).sum())


def _can_be_sent(function: object) -> bool:
    with contextlib.suppress(InputError):
        return bool(pickled(function))
    return False


def has_scheme(work: WorkList, scheme: str) -> bool:
    return bool(pc.any(pc.starts_with(work.catalog.objects["uri"], f"{scheme}://")).as_py())


def worker_job(
    context: Context, crew: Crew, task: Task[Any], table: WindowTable, search: SidecarSearch
) -> Job:
    job = context.job
    return Job(
        task=task,
        windows=table,
        reading=replace(
            job.reading,
            sidecars=search,
            memory_bytes=crew.resources.working_bytes_each,
            cores=crew.resources.cores_each,
        ),
        clouds=context.connections.clouds,
        prices=job.prices,
    )


def terms_of(context: Context, work: WorkList, job: Job, breaker: Breaker | None = None) -> Terms:
    on_s3 = has_scheme(work, "s3") or (job.task.files_uri or "").startswith("s3://")
    return Terms(
        job=job,
        budget=context.budget,
        breaker=breaker or Breaker(),
        access=WorkerAccess(context.store("checks"), job.task.files_uri) if on_s3 else None,
        concurrency=context.job.capacity.concurrency,
    )


@contextlib.asynccontextmanager
async def briefed(
    context: Context,
    discovery: Discovery,
    work: WorkList,
    windows: Windows | None,
    table: WindowTable,
    task: Task[Any],
) -> AsyncIterator[tuple[Crew, Terms]]:
    """Yield workers that are ready to do `task`, and their terms."""
    async with hire(context, work, windows) as crew:
        search = await sidecar_search(context, discovery, work)
        job = worker_job(context, crew, task, replace(table, subsets=work.subsets), search)
        crew.assign(job)
        yield crew, terms_of(context, work, job, Breaker(missing_share=context.job.max_missing))
