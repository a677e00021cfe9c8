"""What the pool knows of each worker, wherever the worker runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rasterbatch_workers.runtime.messages import FromWorker, ToWorker


@dataclass(eq=False, slots=True)
class WorkerHandle:
    """The scheduler's view of one worker, and the function that sends it a message."""

    send: Callable[[ToWorker], None]
    pid: int | None = None
    units: int = 0
    """How many units the worker has been sent and has not answered."""
    ready: bool = False


class WorkerExited(NamedTuple):
    """The message that a worker has exited, losing any units that it was running."""

    cause: str


class PoolListener(Protocol):
    """The interface through which local and Dask workers reach the pool."""

    closing: bool

    def on_connect(self, worker: WorkerHandle) -> None: ...

    def on_message(self, worker: WorkerHandle, message: FromWorker | WorkerExited) -> None: ...
