"""What the pool knows of each worker, wherever the worker runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rasterbatch_workers.runtime.messages import FromWorker, ToWorker


@dataclass(eq=False, slots=True)
class WorkerHandle:
    send: Callable[[ToWorker], None]
    pid: int | None = None
    units: int = 0
    """How many units the worker has been sent and has not answered."""
    ready: bool = False


class WorkerExited(NamedTuple):
    """The worker is gone, and with it the units that it had."""

    cause: str


class PoolListener(Protocol):
    """What a way of running workers reports to."""

    closing: bool

    def on_connect(self, worker: WorkerHandle) -> None: ...

    def on_message(self, worker: WorkerHandle, report: FromWorker | WorkerExited) -> None: ...
