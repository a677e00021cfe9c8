"""What the pool knows of each worker, wherever the worker runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rasterbatch_workers.runtime.messages import Order, Report


@dataclass(eq=False, slots=True)
class Link:
    send: Callable[[Order], None]
    pid: int | None = None
    units: int = 0
    """How many units the worker has been sent and has not answered."""
    ready: bool = False


class Died(NamedTuple):
    """The worker is gone, and with it the units that it had."""

    cause: str


class Switchboard(Protocol):
    """What a way of running workers reports to."""

    closing: bool

    def joined(self, link: Link) -> None: ...

    def heard(self, link: Link, report: Report | Died) -> None: ...
