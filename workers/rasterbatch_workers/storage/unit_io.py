"""Lets the thread that runs a unit call the stores, which run on the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from rasterbatch_workers.core.errors import BatchError, ObjectError
from rasterbatch_workers.storage.store import Store

T = TypeVar("T")


class Abandoned(BatchError):
    """The worker is stopping, so this unit's result is no longer wanted."""


class UnitIO:
    """One unit's store calls. Create and drain it on the event loop, and use it from one thread."""

    def __init__(self, store: Store, stopping: threading.Event, cores: threading.Semaphore) -> None:
        self.store = store
        self.stopping = stopping
        self._cores, self._has_core = cores, False
        self.notes: dict[tuple[str, str], str] = {}
        """Facts for the run record, keyed by topic and URI so that each object counts once."""
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def check(self) -> None:
        if self.stopping.is_set():
            raise Abandoned

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Hold one of the worker's cores, except while `waiting`.

        Threads that all compute at once evict each other's data and contend for the GIL.
        """
        with self._cores:
            self._has_core = True
            try:
                yield
            finally:
                self._has_core = False

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Let another unit compute while this one waits for the network."""
        if self._has_core:
            self._cores.release()
        try:
            yield
        finally:
            if self._has_core:
                self._cores.acquire()

    def result(self, future: Future[T]) -> T:
        if future.done():
            return future.result()
        with self.waiting():
            return future.result()

    def start(self, call: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Start a call on the event loop, and return a future for its result."""
        self.check()
        future: Future[T] = Future()
        self._loop.call_soon_threadsafe(self._spawn, call, future)
        return future

    def wait(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Make a call on the loop and return its result."""
        return self.result(self.start(call))

    def back_off(self, error: ObjectError, attempts: int) -> None:
        """Sleep as the retry policy says, or raise `error`."""
        with self.waiting():
            self.stopping.wait(self.store.backoff_s(error, attempts))
        self.check()

    async def drain(self) -> None:
        """Let the requests in flight end, so that the meter's counts are final."""
        if self.stopping.is_set():
            for task in self._tasks:
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _spawn(self, call: Callable[[], Coroutine[Any, Any, T]], future: Future[T]) -> None:
        async def relay() -> None:
            try:
                self.check()
                future.set_result(await call())
            except Exception as error:
                future.set_exception(error)

        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not future.done():
                future.set_exception(Abandoned())

        task = self._loop.create_task(relay())
        self._tasks.add(task)
        task.add_done_callback(forget)
