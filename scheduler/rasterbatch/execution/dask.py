"""Workers on a Dask cluster: one of ours inside each of Dask's, fed in batches."""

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

_CENSUS_S = 0.5
_HEARTBEAT_S = 10.0
_CONNECT_S = 15
_PATIENCE_S = 300


def _exchange(token: str, orders: bytes, first: bool) -> bytes:
    from rasterbatch_workers.runtime.dask_worker import exchange

    return exchange(token, orders, first)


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
    """Link to each worker that the cluster has or gains, until the board closes."""
    workers: dict[str, asyncio.Task[None]] = {}
    clock = asyncio.get_running_loop().time
    async with _connected(cluster) as client, task_group() as group:
        staffed_at = clock()
        while not listener.closing:
            try:
                present = await client.nthreads()
            except OSError as error:
                raise BatchError(f"lost the Dask scheduler: {error}") from error
            for address, task in list(workers.items()):
                if task.done() or address not in present:
                    workers.pop(address).cancel()
            for address in present.keys() - workers.keys():
                workers[address] = group.create_task(_link(client, address, listener))
            if present:
                staffed_at = clock()
            elif clock() - staffed_at > _PATIENCE_S:
                raise BatchError(f"the Dask cluster has had no worker for {_PATIENCE_S} s")
            if workers:
                await asyncio.wait(
                    workers.values(), timeout=_CENSUS_S, return_when="FIRST_COMPLETED"
                )
            else:
                await asyncio.sleep(_CENSUS_S)


async def _link(client: Any, address: str, listener: PoolListener) -> None:
    """Trade orders for reports with one Dask worker, until it is stopped or gone."""
    token, first, stopped = uuid.uuid4().hex, True, False
    orders: list[ToWorker] = []
    ordered = asyncio.Event()

    def send(order: ToWorker) -> None:
        orders.append(order)
        ordered.set()

    listener.on_connect(worker := WorkerHandle(send))
    cause = "its Dask worker left"
    try:
        while not stopped:
            # While it is busy, a batch goes even with no orders, to fetch the reports.
            if first or (worker.ready and not worker.units):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ordered.wait(), None if first else _HEARTBEAT_S)
            stopped = any(isinstance(order, Stop) for order in orders)
            batch = pickle.dumps(orders)
            orders.clear()
            ordered.clear()
            # Pinned, because Dask would rerun a lost batch elsewhere, unseen by counts and budgets.
            answer = client.submit(_exchange, token, batch, first, workers=[address], pure=False)
            first = False
            for report in pickle.loads(await answer):
                listener.on_message(worker, report)
    except Exception as error:
        cause = f"its Dask task failed with {error!r}"
    finally:
        listener.on_message(worker, WorkerExited(cause))
