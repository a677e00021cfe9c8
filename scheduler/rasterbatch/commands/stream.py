"""Windows as a stream, for callers that iterate over pixels instead of passing a function."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from rasterbatch import logs
from rasterbatch.commands.preparation import prepare
from rasterbatch.commands.status import allowed_missing
from rasterbatch.execution.context import connected
from rasterbatch.job import Job
from rasterbatch.options import Options
from rasterbatch.planning.mismatch import nothing_touches
from rasterbatch_workers.core.errors import InputError, ObjectError, Reason, failure_of
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.storage.unit_io import Abandoned
from rasterbatch_workers.tasks.series import FieldStack
from rasterbatch_workers.tasks.stack_formats import to_xarray
from rasterbatch_workers.tasks.stream import StackStreamTask, StreamedWindow, StreamTask
from rasterbatch_workers.tasks.window import Window

if TYPE_CHECKING:
    import xarray

_WINDOWS_AHEAD = 32
_STACKS_AHEAD = 2


class _WindowQueue:
    """A bounded queue of windows from the reader threads to the stream's consumer."""

    def __init__(self, ahead: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._free_slots = threading.Semaphore(ahead)
        self._closed = False
        self._queued: dict[int, tuple[int, Sequence[Version | None]]] = {}
        """By unit in progress: how many windows of its slice were queued, and their version."""
        self.windows: asyncio.Queue[Window | FieldStack | None] = asyncio.Queue()

    def offer(self, streamed: StreamedWindow) -> None:
        """Queue a window, blocking while the queue is full; skip one that a retry repeats."""
        unit, position, version, window = streamed
        queued, queued_version = self._queued.get(unit, (0, version))
        # Under --per, an object has no version until it is needed, and a VRT's sources grow.
        pairs = list(zip(version, queued_version, strict=True))
        if any(now and then and now[:3] != then[:3] for now, then in pairs):
            detail = "it was overwritten after some of its windows had been yielded"
            raise ObjectError(window.uri, Reason.CHANGED, detail)
        if position < queued:
            return
        self._queued[unit] = position + 1, [now or then for now, then in pairs]
        self._free_slots.acquire()
        if self._closed:
            self._free_slots.release()
            raise Abandoned
        self._loop.call_soon_threadsafe(self.windows.put_nowait, window)

    def on_slice_finished(self, result: UnitResult) -> None:
        self._queued.pop(result.number, None)
        if result.output and result.output.more:
            self._queued[result.number] = 0, list(result.versions)

    def on_window_taken(self) -> None:
        self._free_slots.release()

    def close(self) -> None:
        self._closed = True
        self._free_slots.release()


def stream(options: Options) -> AsyncGenerator[Window, None]:
    """Yield each window as it is read. Closing the stream stops the readers."""
    return _stream(options, "chips", StreamTask, _WINDOWS_AHEAD)


async def stream_stacks(options: Options) -> AsyncGenerator["xarray.DataArray", None]:
    """Yield each field's stack as it is read. Closing the stream stops the readers."""
    stacks = _stream(options, "stacks", StackStreamTask, _STACKS_AHEAD)
    async with contextlib.aclosing(stacks):
        async for stack in stacks:
            yield to_xarray(stack)


async def _stream(
    options: Options, like: str, kind: type[StreamTask], ahead: int
) -> AsyncGenerator[Any, None]:
    """Yield what a task of some `kind` delivers. It takes the options of the task `like`."""
    if options.task != "stats" or options.out or options.dask is not None or options.processes:
        raise InputError(
            "a stream reads in this process and writes nothing: "
            "give no task, out, dask or processes"
        )
    window_queue = _WindowQueue(ahead)
    job = Job.from_options(replace(options, processes=0, task=like))
    settings = {field.name: getattr(job.task, field.name) for field in fields(job.task)}
    job = replace(job, task=kind(**settings, deliver=window_queue.offer))
    async with connected(job) as context:
        prepared = await prepare(context)
        work = prepared.work
        missing_allowed = allowed_missing(
            job.max_missing, work.object_count + len(prepared.incomplete_scenes)
        )
        sink = _StreamSink(window_queue, missing_allowed)
        for incomplete in prepared.incomplete_scenes:
            sink.fail(incomplete)
        if not len(work):
            return
        async with prepared.start_workers(context, work, job.task) as workers:
            reading = asyncio.create_task(workers.dispatcher(work, sink).run())
            reading.add_done_callback(lambda _: window_queue.windows.put_nowait(None))
            try:
                while (window := await window_queue.windows.get()) is not None:
                    window_queue.on_window_taken()
                    yield window
                await reading
            finally:
                window_queue.close()
                reading.cancel()
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    await reading
        if prepared.windows and sink.untouched_grid and not sink.touched:
            raise nothing_touches(prepared.windows, sink.untouched_grid)


class _StreamSink:
    """A Sink that ends the stream at a failure, since there is no `failures/` to look in later."""

    full = False

    def __init__(self, window_queue: _WindowQueue, missing_allowed: float) -> None:
        self._window_queue = window_queue
        self._missing_allowed = missing_allowed
        self.touched = False
        self.untouched_grid: str | None = None

    def add(self, unit: Unit, result: UnitResult) -> None:
        self._window_queue.on_slice_finished(result)
        if result.output:
            self.touched |= len(result.output.windows) > 0
            self.untouched_grid = self.untouched_grid or result.output.grid
        elif isinstance(result.error, ObjectError):
            self.fail(result.error, unit.object_count)

    def fail(self, error: ObjectError, objects: int = 1) -> None:
        self._missing_allowed -= objects
        if error.reason is not Reason.MISSING or self._missing_allowed < 0:
            raise error
        logs.event("warning", "object_failed", **failure_of(error))
