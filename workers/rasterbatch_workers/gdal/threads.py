"""Threads that run GDAL with our settings, and restore the process's settings when they end."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import rasterio
import rasterio._env
import rasterio._err
from rasterio.errors import NotGeoreferencedWarning
from rasterio.session import DummySession

from rasterbatch_workers.gdal import capi, settings, trace

T = TypeVar("T")
_LOGGING_MODULES = (rasterio._env, rasterio._err)
# Results are batched for this long, so that the event loop wakes up less often. Batching saves a
# fifth of the CPU time on small objects.
_BATCH_DELAY_S = 0.015


class _LogHook:
    """Replaces a logger through which rasterio passes on GDAL's messages.

    Debug messages on our threads go to the trace and no further, since they hold signed headers.
    A logging filter would not work, because a disabled logger skips its filters.
    """

    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger

    def log(self, level: int, template: str, *values: object) -> None:
        listener = trace.current.trace
        if listener is None:
            self.logger.log(level, template, *values)
        elif level == logging.DEBUG:
            message = values[-1] if values else template
            listener.on_message(message.decode() if isinstance(message, bytes) else str(message))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.logger, name)


class _ProcessState:
    """The process-wide state of GDAL and rasterio, which is changed only while our threads run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def changed(self) -> Iterator[None]:
        debug = capi.option("CPL_DEBUG")
        with self._lock:
            self._threads += 1
            if self._threads == 1:
                self._change()
        try:
            yield
        finally:
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    # GDAL mirrors the last value set on any thread in a process-wide flag.
                    capi.set_options({"CPL_DEBUG": debug})
                    self._undo.close()

    def _change(self) -> None:
        for module in _LOGGING_MODULES:
            self._undo.callback(setattr, module, "log", module.log)
            module.log = _LogHook(module.log)
        # Pixel windows need no georeferencing, and tasks that need it raise their own error.
        ours = r"rasterbatch_workers\.|rasterio\b"
        warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=ours)
        self._undo.callback(_remove_filter, warnings.filters[0])


def _remove_filter(entry: object) -> None:
    filters: Any = warnings.filters
    if entry in filters:
        filters.remove(entry)


_PROCESS = _ProcessState()


@contextlib.contextmanager
def gdal_environment() -> Iterator[None]:
    """Give the calling thread, which must not be the main one, our GDAL settings."""
    # By default, rasterio builds a boto3 session for every thread. rasterio is given our options
    # so that it restores them when a user's function leaves an Env of its own.
    environment = rasterio.Env(session=DummySession(), **settings.THREAD_OPTIONS)
    with _PROCESS.changed(), environment:
        capi.set_options(settings.THREAD_OPTIONS)
        if capi.option("CPL_VSIL_CURL_ALLOWED_EXTENSIONS") is not None:
            capi.set_options({"CPL_VSIL_CURL_ALLOWED_EXTENSIONS": settings.ANY_EXTENSION})
        yield


class GdalThreads:
    """A pool that grows on demand. Its threads are daemons, since GDAL cannot be interrupted."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._results: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._delivery_due = False

    async def run(self, call: Callable[[], T]) -> T:
        """Return the result of `call`, made on one of the threads."""
        self._unfinished += 1
        if len(self._threads) < min(self._unfinished, self._limit):
            self._threads.append(threading.Thread(target=self._serve, name="gdal", daemon=True))
            self._threads[-1].start()
        future: asyncio.Future[T] = self._loop.create_future()
        self._calls.put((call, future))
        try:
            return await future
        finally:
            self._unfinished -= 1

    async def close(self, timeout_s: float) -> None:
        """End the threads, leaving behind any that are still busy after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        for _ in self._threads:
            self._calls.put(None)
        # Joining would block the event loop, on which a thread may be waiting for a call.
        while any(thread.is_alive() for thread in self._threads) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.002)

    def _serve(self) -> None:
        with gdal_environment():
            while self._serve_one():
                pass

    def _serve_one(self) -> bool:
        if (item := self._calls.get()) is None:
            return False
        call, future = item
        if not future.cancelled():
            result, error = None, None
            try:
                result = call()
            except BaseException as raised:
                error = raised
            self._results.append((future, result, error))
        with contextlib.suppress(RuntimeError):  # The event loop may have closed already.
            if len(self._results) >= self._unfinished:
                self._loop.call_soon_threadsafe(self._deliver)
            elif not self._delivery_due:
                self._delivery_due = True
                self._loop.call_soon_threadsafe(
                    self._loop.call_later, _BATCH_DELAY_S, self._deliver
                )
        return True

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._results:
            future, result, error = self._results.popleft()
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)
