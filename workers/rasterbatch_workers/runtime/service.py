"""Serving the scheduler's orders with one worker, wherever that worker runs."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable

import rasterio

from rasterbatch_workers.core.aio import task_group
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.messages import (
    FromWorker,
    Ready,
    Stop,
    Throttled,
    ToWorker,
    WorkerConfig,
)
from rasterbatch_workers.runtime.worker import Worker
from rasterbatch_workers.storage.s3.access import SharedAccess


async def serve(
    receive: Callable[[], Awaitable[list[ToWorker]]],
    send: Callable[[FromWorker], None],
    on_job: Callable[[WorkerConfig], None] = lambda config: None,
) -> None:
    """Load the job that comes first, then answer every unit with an outcome.

    Ends on Stop, or when `receive` returns nothing.
    """
    first, *orders = await receive() or [Stop()]
    if isinstance(first, Stop):
        return
    try:
        config = pickle.loads(first) if isinstance(first, bytes) else first
        assert isinstance(config, WorkerConfig)
        worker = Worker(config, lambda number: send(Throttled(number)))
        on_job(config)
    except Exception as error:
        known = isinstance(error, InputError)
        send(InputError(str(error) if known else f"a worker cannot load the job: {error!r}"))
        return
    running: set[asyncio.Task[None]] = set()

    async def answer(unit: Unit) -> None:
        send(await worker.run(unit))

    send(Ready(rasterio.__gdal_version__))
    async with worker, task_group() as group:
        try:
            while not any(isinstance(order, Stop) for order in orders):
                for order in orders:
                    if isinstance(order, SharedAccess):
                        worker.access = order
                    elif isinstance(order, Unit):
                        running.add(task := group.create_task(answer(order)))
                        task.add_done_callback(running.discard)
                orders = await receive() or [Stop()]
        finally:
            worker.stop()
            for task in running:
                task.cancel()


class Mailbox:
    """Orders for a worker on the same event loop; bounded by the units that it may run."""

    def __init__(self) -> None:
        self._orders: list[ToWorker] = []
        self._arrived = asyncio.Event()

    def put(self, *orders: ToWorker) -> None:
        self._orders += orders
        self._arrived.set()

    async def take(self) -> list[ToWorker]:
        while not self._orders:
            self._arrived.clear()
            await self._arrived.wait()
        orders, self._orders = self._orders, []
        return orders
