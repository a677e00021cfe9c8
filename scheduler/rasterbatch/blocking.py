"""Running a coroutine for a caller that is not async, from any thread or process."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import uvloop

T = TypeVar("T")


class LoopThread:
    """An event loop on a thread of its own, which works even if the caller's thread has one."""

    def __enter__(self) -> Self:
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def run_until_closed() -> None:
            closing = asyncio.Event()
            started.set_result((asyncio.get_running_loop(), closing))
            await closing.wait()

        self._thread = threading.Thread(
            target=lambda: uvloop.run(run_until_closed()), name="rasterbatch", daemon=True
        )
        self._thread.start()
        self._loop, self._closing = started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def wait(self, call: Awaitable[T]) -> T:
        """Return the result of `call`; on an interrupt, cancel it and wait for its cleanup."""
        ended: Future[asyncio.Future[T]] = Future()
        tasks: list[asyncio.Future[T]] = []

        def start() -> None:
            tasks.append(asyncio.ensure_future(call))
            tasks[0].add_done_callback(ended.set_result)

        self._loop.call_soon_threadsafe(start)
        try:
            task = ended.result()
        except BaseException as interruption:
            self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            try:
                ended.result().result()
            except BaseException as end:
                interruption.record = getattr(end, "record", None)  # type: ignore[attr-defined]
            raise
        return task.result()


def block_on(call: Awaitable[T]) -> T:
    """Run `call` on a new event loop in another thread, and return its result."""
    with sigterm_as_exit(), LoopThread() as loop:
        return loop.wait(call)


@contextlib.contextmanager
def sigterm_as_exit() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, unless the application has a handler of its own."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def raise_exit(number: int, _: Any) -> None:
        # Supervisors often signal both the process and its group. Ignore the second signal, so that
        # it does not interrupt the cleanup.
        signal.signal(number, lambda *_: None)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
