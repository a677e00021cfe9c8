"""Running one rasterbatch worker inside each Dask worker, with messages sent in batches."""

import asyncio
import contextlib
import pickle
import uuid
from collections.abc import AsyncIterator
from typing import Any

import distributed

from rasterbatch.execution.handles import PoolListener, WorkerExited, WorkerHandle
from rasterbatch_workers.core.aio import task_group
from rasterbatch_workers.core.errors import BatchError, InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.runtime.messages import Stop, ToWorker

_POLL_WORKERS_S = 0.5
_HEARTBEAT_S = 10.0
_CONNECT_S = 15
_NO_WORKER_TIMEOUT_S = 300


def _exchange(token: str, messages: bytes, first: bool) -> bytes:
    from rasterbatch_workers.runtime.dask_worker import exchange

    return exchange(token, messages, first)


@contextlib.asynccontextmanager
async def _connected(cluster: Any) -> AsyncIterator[Any]:
    """Yield a client on this event loop, for an address or for the cluster of a user's client."""
    given = isinstance(cluster, distributed.Client)
    address = cluster.scheduler.address if given else cluster
    try:
        client = await distributed.Client(
            address,
            asynchronous=True,
            set_as_default=False,
            timeout=_CONNECT_S,
            security=cluster.security if given else None,
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot reach the Dask scheduler {redact(str(address))}: {error}"
        ) from error
    async with client:
        yield client


async def on_dask(cluster: Any, listener: PoolListener) -> None:
    """Connect to each worker that the cluster has or gains, until the listener closes."""
    workers: dict[str, asyncio.Task[None]] = {}
    clock = asyncio.get_running_loop().time
    async with _connected(cluster) as client, task_group() as group:
        had_workers_at = clock()
        while not listener.closing:
            try:
                present = await client.nthreads()
            except OSError as error:
                raise BatchError(f"lost the Dask scheduler: {error}") from error
            for address, task in list(workers.items()):
                if task.done() or address not in present:
                    workers.pop(address).cancel()
            for address in present.keys() - workers.keys():
                workers[address] = group.create_task(_relay_messages(client, address, listener))
            if present:
                had_workers_at = clock()
            elif clock() - had_workers_at > _NO_WORKER_TIMEOUT_S:
                raise BatchError(f"the Dask cluster has had no worker for {_NO_WORKER_TIMEOUT_S} s")
            if workers:
                await asyncio.wait(
                    workers.values(), timeout=_POLL_WORKERS_S, return_when="FIRST_COMPLETED"
                )
            else:
                await asyncio.sleep(_POLL_WORKERS_S)


async def _relay_messages(client: Any, address: str, listener: PoolListener) -> None:
    """Exchange batches of messages with one Dask worker, until it is stopped or gone."""
    token, first, stopped = uuid.uuid4().hex, True, False
    messages: list[ToWorker] = []
    has_messages = asyncio.Event()

    def send(message: ToWorker) -> None:
        messages.append(message)
        has_messages.set()

    listener.on_connect(worker := WorkerHandle(send))
    cause = "its Dask worker left"
    try:
        while not stopped:
            # While the worker is busy, even an empty batch is sent, to fetch its results.
            if first or (worker.ready and not worker.units):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(has_messages.wait(), None if first else _HEARTBEAT_S)
            stopped = any(isinstance(message, Stop) for message in messages)
            batch = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            messages.clear()
            has_messages.clear()
            # The task is pinned to one worker. Otherwise Dask would rerun a lost batch elsewhere,
            # and those requests would escape the counts and the budget.
            answer = client.submit(_exchange, token, batch, first, workers=[address], pure=False)
            first = False
            for reply in pickle.loads(await answer):
                listener.on_message(worker, reply)
    except Exception as error:
        cause = f"its Dask task failed with {error!r}"
    finally:
        listener.on_message(worker, WorkerExited(cause))
