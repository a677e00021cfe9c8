"""The message loop of a worker, which is the same wherever the worker runs."""

import asyncio
from collections.abc import Awaitable, Callable

import rasterio

from rasterbatch_workers.core.aio import task_group
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.channel import Pickled
from rasterbatch_workers.runtime.messages import (
    FromWorker,
    Hold,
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
    on_config: Callable[[WorkerConfig], None] = lambda config: None,
) -> None:
    """Load the WorkerConfig in the first message, then send a UnitResult for every unit.

    Returns on Stop, or when `receive` returns an empty list.
    """
    first, *messages = await receive() or [Stop()]
    if isinstance(first, Stop):
        return
    try:
        config = first.load() if isinstance(first, Pickled) else first
        assert isinstance(config, WorkerConfig)
        worker = Worker(config, lambda number: send(Throttled(number)))
        on_config(config)
    except Exception as error:
        known = isinstance(error, InputError)
        send(InputError(str(error) if known else f"a worker cannot load the job: {error!r}"))
        return
    running: set[asyncio.Task[None]] = set()

    async def run_unit(unit: Unit) -> None:
        send(await worker.run(unit))

    send(Ready(rasterio.__gdal_version__))
    async with worker, task_group() as group:
        try:
            while not any(isinstance(message, Stop) for message in messages):
                for message in messages:
                    if isinstance(message, SharedAccess):
                        worker.access = message
                    elif isinstance(message, Hold):
                        worker.hold(message.held)
                    elif isinstance(message, Unit):
                        running.add(task := group.create_task(run_unit(message)))
                        task.add_done_callback(running.discard)
                messages = await receive() or [Stop()]
        finally:
            worker.stop()
            for task in running:
                task.cancel()


class Mailbox:
    """A message queue for a worker on the same event loop, bounded by its limit on units."""

    def __init__(self) -> None:
        self._messages: list[ToWorker] = []
        self._arrived = asyncio.Event()

    def put(self, *messages: ToWorker) -> None:
        self._messages += messages
        self._arrived.set()

    async def take(self) -> list[ToWorker]:
        while not self._messages:
            self._arrived.clear()
            await self._arrived.wait()
        messages, self._messages = self._messages, []
        return messages
