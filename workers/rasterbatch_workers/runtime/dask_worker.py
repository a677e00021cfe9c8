"""A worker that lives inside a Dask worker, and trades orders for reports one task at a time."""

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
    """Keeps connections, threads and placed fields alive between the batches of one run."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._mailbox = Mailbox()
        self._changed = threading.Condition()
        self._reports: list[FromWorker] = []
        self._running = 0
        self._ended = False
        self._heard_at = time.monotonic()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._live, name="rasterbatch", daemon=True).start()

    def _live(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                self._loop.call_later(_ORPHANED_S, self._end_if_orphaned)
                runner.run(serve(self._mailbox.take, self._report))
        finally:
            _workers.pop(self._token, None)
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _end_if_orphaned(self) -> None:
        if time.monotonic() - self._heard_at > _ORPHANED_S:
            self._mailbox.put(Stop())
        self._loop.call_later(_ORPHANED_S, self._end_if_orphaned)

    def _report(self, report: FromWorker) -> None:
        with self._changed:
            self._reports.append(report)
            self._running -= isinstance(report, UnitResult)
            if len(self._reports) >= self._running:
                self._changed.notify_all()

    def exchange(self, orders: list[ToWorker]) -> list[FromWorker]:
        self._heard_at = time.monotonic()
        stopping = any(isinstance(order, Stop) for order in orders)

        def worth_a_trip() -> bool:
            # Answering when half are done keeps the other half busy while the next batch travels.
            half_done = not stopping and len(self._reports) >= max(1, self._running)
            return half_done or self._ended

        with self._changed:
            self._running += sum(isinstance(order, Unit) for order in orders)
            self._loop.call_soon_threadsafe(self._mailbox.put, *orders)
            self._changed.wait_for(worth_a_trip, _STOP_WAIT_S if stopping else _LONGEST_WAIT_S)
            reports, self._reports = self._reports, []
        return reports


_workers: dict[str, DaskWorker] = {}


def exchange(token: str, orders: bytes, first: bool) -> bytes:
    """Hand pickled orders to this process's worker, and return its pickled reports so far.

    They travel as bytes so that Dask neither searches them for futures nor logs them.
    """
    if first:
        _workers[token] = DaskWorker(token)
    return pickle.dumps(_workers[token].exchange(pickle.loads(orders)))
