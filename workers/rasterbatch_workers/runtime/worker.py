"""The worker, which reads units concurrently and returns a UnitResult for each."""

import asyncio
import contextlib
import gc
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from rasterbatch_workers.core.aio import gather_all
from rasterbatch_workers.core.cpus import allowed_cpus
from rasterbatch_workers.core.errors import BatchError, InputError, ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.units import OPEN_OBJECTS, TaskOutput, Unit
from rasterbatch_workers.gdal.threads import GdalThreads
from rasterbatch_workers.readers.fetching import Fetched
from rasterbatch_workers.readers.opening import Opener
from rasterbatch_workers.readers.tiff.layout import NeedsGdal
from rasterbatch_workers.runtime.messages import MAX_UNITS, UnitResult, WorkerConfig
from rasterbatch_workers.storage.s3.access import S3Access, SharedAccess
from rasterbatch_workers.storage.store import Connections, Store
from rasterbatch_workers.storage.unit_io import Abandoned, UnitIO
from rasterbatch_workers.tasks.lattices import run_by_lattice
from rasterbatch_workers.tasks.period_files import PeriodFiles, withdrawn_by
from rasterbatch_workers.tasks.unit import OpenUnit, Progress, Workspace

_MAX_READS_OF_CHANGING_OBJECT = 4
_THREAD_EXIT_S = 1.0
# The scheduler allows for this much in each unit that has many objects.
_MOST_OPEN_BYTES = OPEN_OBJECTS * 2**22


class Worker:
    """Runs units on one event loop. The scheduler refreshes `access` and limits the units."""

    def __init__(self, config: WorkerConfig, on_throttle: Callable[[int], None]) -> None:
        self.access = SharedAccess()
        self._config, self._on_throttle = config, on_throttle
        self._connections = Connections(self._current_access, config.clouds)
        self._loop = asyncio.get_running_loop()
        self._stopping = threading.Event()
        self._uncollected_bytes = 0
        # On a single CPU the kernel already runs one thread at a time, more cheaply than a
        # semaphore would, so the semaphore is made too large to block.
        self._cores = threading.Semaphore(
            MAX_UNITS if len(allowed_cpus()) == 1 else config.read_options.cores
        )
        self._workspace = Workspace(
            config.windows,
            config.subsets,
            config.join,
            config.read_options,
            with_geometries=config.task.labels != "none",
        )
        self._opener = Opener(
            config.read_options,
            config.task.band_selection,
            with_crs=config.task.needs_crs or config.windows.are_fields,
            exposes_dataset=config.task.access == "dataset",
        )
        self._io_threads = GdalThreads(MAX_UNITS)
        # CPU-bound work gains nothing from more threads than cores, and pays for the switching.
        self._cpu_threads = GdalThreads(config.read_options.cores)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._connections.__aexit__()
        for threads in (self._io_threads, self._cpu_threads):
            await threads.close(_THREAD_EXIT_S)
        self._opener.close()
        self._workspace.close()

    def stop(self) -> None:
        """Make every unit give up at its next step, and send no further request."""
        self._stopping.set()
        self.hold(False)

    def hold(self, held: bool) -> None:
        """Keep slices from beginning while the scheduler has no room for their rows."""
        (self._workspace.has_room.clear if held else self._workspace.has_room.set)()

    async def _current_access(self, bucket: str | None) -> S3Access:
        if bucket is None or bucket not in self.access.buckets:
            raise InputError(f"this job was not set up for the bucket {bucket}")
        return self.access.buckets[bucket]

    async def run(self, unit: Unit) -> UnitResult:
        """Return the unit's result, even when cancelled, so that its requests are counted."""
        self._collect_garbage(unit)
        started = time.perf_counter()
        meter = Meter(unit.limit, self._config.prices)

        def on_failure(error: ObjectError) -> None:
            if error.reason is Reason.THROTTLED:
                # GDAL's failures arrive on its own threads.
                self._loop.call_soon_threadsafe(self._on_throttle, unit.number)

        unit_io = UnitIO(Store(self._connections, meter, on_failure), self._stopping, self._cores)
        progress = Progress()
        try:
            try:
                output = await self._read(unit, unit_io, progress)
            finally:
                await unit_io.drain()
        except (Exception, asyncio.CancelledError) as raised:
            error = _as_batch_error(unit, raised)
            if not isinstance(error, Abandoned) or not (so_far := _finished_part(progress)):
                return UnitResult(
                    unit.number, meter.usage, time.perf_counter() - started, error=error
                )
            output = so_far
        versions = tuple(progress.versions)
        if others := tuple(progress.sources.copy().items()):
            versions = tuple(v and v._replace(sources=v.sources + others) for v in versions)
        self._connections.reached |= meter.usage.bytes_read > 0
        for asset, version in zip(unit.assets, versions, strict=True):
            # A manifest may give the ETag of an object on GCS, whose version is its generation.
            comparable = asset.etag and (not asset.uri.startswith("gs://") or asset.etag.isdigit())
            if version and (
                asset.size not in (None, version.size)
                or (comparable and asset.etag != version.etag)
            ):
                unit_io.notes["stale", asset.uri] = asset.uri
        return UnitResult(
            unit.number,
            meter.usage,
            time.perf_counter() - started,
            output,
            versions=versions,
            notes=tuple((topic, note) for (topic, _), note in unit_io.notes.copy().items()),
        )

    def _collect_garbage(self, unit: Unit) -> None:
        """Free the lists of finished windows that earlier slices have left in reference cycles.

        A handled error, such as that of a missing sidecar, keeps its unit alive through its
        traceback. Python's collector counts objects rather than bytes, so it would come too late.
        """
        self._uncollected_bytes += 0 if unit.finished is None else unit.finished.nbytes
        if self._uncollected_bytes > self._workspace.memory_bytes // 4:
            self._uncollected_bytes = 0
            gc.collect()

    async def _read(self, unit: Unit, unit_io: UnitIO, progress: Progress) -> TaskOutput[Any]:
        """Run the unit, starting again if an object changes or turns out to need GDAL."""
        config, assets = self._config, unit.assets
        by_gdal = config.read_options.reader == "gdal" or config.task.access == "dataset"
        withdrawn: set[int] = set()
        for reads in itertools.count(1):
            unit_io.notes.clear()
            progress.narrow = None
            try:
                if unit.scenes:
                    current = unit._replace(assets=assets)
                    return await self._io_threads.run(
                        partial(self._run_period, current, withdrawn, unit_io, progress, by_gdal)
                    )
                fetches = [
                    self._opener.fetch(asset, unit_io.store, by_gdal=by_gdal) for asset in assets
                ]
                fetched = await gather_all(fetches)
                in_memory = config.task.cpu_bound and all(map(self._opener.in_memory, fetched))
                threads = self._cpu_threads if in_memory else self._io_threads
                return await threads.run(
                    partial(self._run_task, unit, fetched, unit_io, progress, by_gdal)
                )
            except NeedsGdal:
                by_gdal = True
            except ObjectError as error:
                if error.reason is Reason.CHANGED and reads < _MAX_READS_OF_CHANGING_OBJECT:
                    unit_io.store.meter.note(retries=1)
                    assets = tuple(asset._replace(layout=None) for asset in assets)
                elif (
                    error.reason is Reason.DENIED
                    and not by_gdal
                    and self._connections.gdal_may_have_login(error.uri)
                ):
                    # Retry through GDAL, which may have credentials in `GDAL_HTTP_HEADERS`.
                    by_gdal = True
                elif gone := withdrawn_by(unit, error) - withdrawn:
                    # With an index, an object's absence shows only when its pixels are read.
                    withdrawn |= gone
                else:
                    raise
            await unit_io.drain()
        raise AssertionError("unreachable")

    def _run_task(
        self,
        unit: Unit,
        fetched: Sequence[Fetched],
        unit_io: UnitIO,
        progress: Progress,
        by_gdal: bool,
    ) -> TaskOutput[Any]:
        task = self._config.task
        by_gdal = by_gdal or task.access == "header"
        with contextlib.ExitStack() as files:
            rasters = [self._opener.open(each, unit_io, files, by_gdal=by_gdal) for each in fetched]
            progress.versions = [raster.version for raster in rasters]
            output = task.run(OpenUnit(unit, rasters, unit_io, self._workspace, progress, files))
            progress.versions = [raster.version for raster in rasters]
            return output

    def _run_period(
        self, unit: Unit, withdrawn: set[int], unit_io: UnitIO, progress: Progress, by_gdal: bool
    ) -> TaskOutput[Any]:
        files = PeriodFiles(
            unit,
            self._opener,
            unit_io,
            by_gdal=by_gdal,
            memory_bytes=min(self._workspace.memory_bytes // 8, _MOST_OPEN_BYTES),
            withdrawn=withdrawn,
        )
        progress.versions = files.versions
        with files:
            opened = OpenUnit(unit, (), unit_io, self._workspace, progress, files, files)
            return run_by_lattice(self._config.task, opened)


def _finished_part(progress: Progress) -> TaskOutput[Any] | None:
    """Return the windows that a stopped slice has finished, though its thread may still run."""
    with contextlib.suppress(ObjectError):  # The next run reports rows that fit no table.
        if (output := progress.so_far()) and len(output.windows):
            return output
    return None


def _as_batch_error(unit: Unit, error: BaseException) -> BatchError:
    uri = unit.name
    if isinstance(error, BatchError):
        return error.with_traceback(None)
    if isinstance(error, asyncio.CancelledError):
        return Abandoned()
    if isinstance(error, MemoryError):
        return ObjectError(uri, Reason.TOO_LARGE, "it needs more memory than there is")
    # Summaries show only the first line of a failure.
    detail = f"{error!r}\n" + "".join(traceback.format_exception(error))
    return ObjectError(uri, Reason.TASK_ERROR, detail)
