"""Starting the workers for a work list: how many, and with what configuration."""

import contextlib
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil

from rasterbatch.catalog.model import Discovery
from rasterbatch.execution import resources
from rasterbatch.execution.access import WorkerAccess
from rasterbatch.execution.breaker import Breaker
from rasterbatch.execution.context import Context
from rasterbatch.execution.dispatcher import Dispatcher, Sink
from rasterbatch.execution.pool import WorkerPool, pickled
from rasterbatch.execution.sidecar_search import sidecar_search
from rasterbatch.execution.state import DispatchConfig, DispatchState
from rasterbatch.job import Capacity, Job
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.steps import file_of
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.runtime.messages import WorkerConfig
from rasterbatch_workers.storage.store import unless_missing
from rasterbatch_workers.tasks.base import Task

# A job with less estimated CPU time than this is not worth starting more processes for.
_SMALL_JOB_MS = 1000
_OBJECT_MS = 5
_MEGABYTE_MS = 4
_BLOCK_MS = 0.5
_LARGE_INPUT_BYTES = 2**22
# A guess, since the squares of a grid are known only once a raster is open.
_GRID_WINDOWS = 100
# A guess, since the number of bands is known only then too.
_ROW_BYTES_PER_WINDOW = 2000


@dataclass(frozen=True, slots=True, kw_only=True)
class Workers:
    """A pool that has been given its configuration, and can run one work list after another."""

    context: Context
    pool: WorkerPool
    config: WorkerConfig
    access: WorkerAccess

    def dispatcher(
        self,
        work: WorkList,
        sink: Sink,
        *,
        breaker: Breaker | None = None,
        concurrency: int | None = None,
        deadline: float | None = None,
    ) -> Dispatcher:
        """Return the dispatcher of a work list. Breaker and concurrency default to the job's."""
        job, task = self.context.job, self.config.task
        config = DispatchConfig(
            budget=self.context.budget,
            breaker=breaker or Breaker(missing_share=job.max_missing),
            objects_per_worker=self.pool.resources.objects_each,
            finished_bytes=self.pool.resources.working_bytes_each * self.pool.expected // 16,
            concurrency=concurrency or job.capacity.concurrency,
            deadline=deadline,
            costliest_kind="put" if scheme(task.files_uri or "") else "get",
            with_metadata=task.labels == "attributes",
        )
        return Dispatcher(DispatchState(work, config), self.pool, sink, self.access)


@contextlib.asynccontextmanager
async def start_workers(
    context: Context, discovery: Discovery, work: WorkList, windows: Windows, task: Task[Any]
) -> AsyncIterator[Workers]:
    """Yield workers that are configured to do `task`, and stop them afterwards."""
    job = context.job
    context.note_signers(work.catalog)
    await _check_exist(context, job.task.other_inputs)
    windows = windows.for_workers(task.labels)
    async with _sized_pool(context, work, windows) as pool:
        config = WorkerConfig(
            task=task,
            windows=windows,
            subsets=work.subsets,
            join=work.join,
            read_options=replace(
                job.read_options,
                sidecars=await sidecar_search(context, discovery, work),
                memory_bytes=pool.resources.working_bytes_each,
                cores=pool.resources.cores_each,
            ),
            clouds=context.connections.clouds,
            prices=job.prices,
        )
        pool.configure(config)
        access = WorkerAccess(context.store("checks"), [task.files_uri, *task.other_inputs])
        yield Workers(context=context, pool=pool, config=config, access=access)


async def _check_exist(context: Context, uris: tuple[str, ...]) -> None:
    """Stop before any unit starts if an object that all of them need is missing."""
    for uri in uris:
        if await unless_missing(context.store("checks").stat(file_of(uri))) is None:
            raise InputError(f"the job needs {redact(uri)}, which does not exist; check its name")


def _sized_pool(context: Context, work: WorkList, windows: Windows) -> WorkerPool:
    """Return a pool for a work list: one process per core, unless the job is small."""
    job, cores = context.job, resources.cores()
    capacity = job.capacity
    if capacity.dask is not None:
        # The cluster's machines are unknown here, so this is the memory of each Dask worker.
        memory_bytes = capacity.memory_bytes or 2**31
        per_worker = Capacity(concurrency=None, processes=0, memory_bytes=memory_bytes, dask=None)
        return WorkerPool(
            resources.divide(per_worker, wanted_processes=0, cores=1, used_bytes=0), capacity.dask
        )
    wanted = min(cores, len(work))
    if _work_ms(job, work, windows) < _SMALL_JOB_MS:
        wanted = int(context.prestarted is not None)
    if job.task.function:
        # A user's function has an unknown cost, and may crash, so run it in worker processes if it
        # can be pickled.
        wanted = min(cores, len(work)) if _can_be_pickled(job.task.function) else 0
    if work.has_scheme("memory"):
        wanted = 0
    if windows.nbytes > _LARGE_INPUT_BYTES:
        resources.release_freed_memory()
    divided = resources.divide(
        capacity,
        wanted_processes=wanted,
        cores=cores,
        used_bytes=psutil.Process().memory_info().rss,
        size=_size_of(work, windows),
    )
    # A user's function may start its own threads, so its processes are not pinned to CPUs.
    return WorkerPool(
        divided if job.task.function else resources.pinned(divided), prestarted=context.prestarted
    )


def _size_of(work: WorkList, windows: Windows) -> resources.JobSize:
    shared_bytes = sum(rows.nbytes for rows in work.subsets)
    if work.join:
        shared_bytes += work.join.boxes.nbytes + work.join.fields.values.nbytes
    results = math.inf if windows.grid else int(work.window_counts.sum())
    return resources.JobSize(
        windows=len(windows),
        windows_bytes=windows.nbytes + shared_bytes,
        rows_bytes=results * _ROW_BYTES_PER_WINDOW,
    )


def _work_ms(job: Job, work: WorkList, windows: Windows) -> float:
    """Return a rough CPU time, which need be right only for jobs of about a second."""
    work = work.take(slice(_SMALL_JOB_MS // _OBJECT_MS))
    counts = work.window_counts[work.sources.owners()] * (_GRID_WINDOWS if windows.grid else 1)
    sizes = work.of_sources("size")
    megabytes = np.full(len(counts), np.nan) if sizes is None else sizes.to_numpy() / 1e6
    # A window costs at most its block, and all the windows cost at most the whole object.
    reading_ms = np.fmin(megabytes * _MEGABYTE_MS, counts * _BLOCK_MS if windows else np.nan)
    task_ms = counts * job.task.window_ms
    return float((_OBJECT_MS + np.nan_to_num(reading_ms) + task_ms).sum())


def _can_be_pickled(function: object) -> bool:
    with contextlib.suppress(InputError):
        return bool(pickled(function))
    return False
