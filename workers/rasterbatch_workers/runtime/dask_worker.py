"""Running a worker inside a Dask worker. Each Dask task exchanges one batch of messages."""

import asyncio
import pickle
import threading
import time

from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.messages import FromWorker, Stop, ToWorker, UnitResult
from rasterbatch_workers.runtime.service import Mailbox, serve

_LONGEST_WAIT_S = 0.25
_STOP_WAIT_S = 1.5
# An idle scheduler sends heartbeats, so a silence this long means that it is gone.
_ORPHANED_S = 60


class DaskWorker:
    """Keeps connections, threads and field masks alive between the Dask tasks of one run."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._mailbox = Mailbox()
        self._changed = threading.Condition()
        self._replies: list[FromWorker] = []
        self._running = 0
        self._ended = False
        self._last_contact_at = time.monotonic()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="rasterbatch", daemon=True).start()

    def _run_loop(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                self._loop.call_later(_ORPHANED_S, self._end_if_orphaned)
                runner.run(serve(self._mailbox.take, self._queue_reply))
        finally:
            _workers.pop(self._token, None)
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _end_if_orphaned(self) -> None:
        if time.monotonic() - self._last_contact_at > _ORPHANED_S:
            self._mailbox.put(Stop())
        self._loop.call_later(_ORPHANED_S, self._end_if_orphaned)

    def _queue_reply(self, reply: FromWorker) -> None:
        with self._changed:
            self._replies.append(reply)
            self._running -= isinstance(reply, UnitResult)
            if len(self._replies) >= self._running:
                self._changed.notify_all()

    def exchange(self, messages: list[ToWorker]) -> list[FromWorker]:
        """Deliver `messages`, wait briefly for results, and return the replies so far."""
        self._last_contact_at = time.monotonic()
        stopping = any(isinstance(message, Stop) for message in messages)

        def should_reply() -> bool:
            # Replying when half of the units are done leaves the worker the other half to work on
            # until the next batch arrives.
            half_done = not stopping and len(self._replies) >= max(1, self._running)
            return half_done or self._ended

        with self._changed:
            self._running += sum(isinstance(message, Unit) for message in messages)
            self._loop.call_soon_threadsafe(self._mailbox.put, *messages)
            self._changed.wait_for(should_reply, _STOP_WAIT_S if stopping else _LONGEST_WAIT_S)
            replies, self._replies = self._replies, []
        return replies


_workers: dict[str, DaskWorker] = {}


def exchange(token: str, messages: bytes, first: bool) -> bytes:
    """Deliver pickled messages to this process's worker, and return its pickled replies so far.

    `token` identifies the run, and `first` starts its worker. The messages are passed as bytes so
    that Dask neither searches them for futures nor logs them.
    """
    if first:
        _workers[token] = DaskWorker(token)
    return pickle.dumps(_workers[token].exchange(pickle.loads(messages)))
