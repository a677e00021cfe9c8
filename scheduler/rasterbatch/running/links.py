"""The scheduler's line to each worker: in this process, or in one that it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rasterbatch.running.processes import WorkerProcess
from rasterbatch_workers.channel import Channel
from rasterbatch_workers.messages import Order, Report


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


async def in_this_process(board: Switchboard) -> None:
    """Run one worker on the scheduler's own event loop, until it is told to stop."""
    from rasterbatch_workers.service import Mailbox, serve

    mailbox = Mailbox()
    board.joined(link := Link(mailbox.put))
    await serve(mailbox.take, lambda report: board.heard(link, report))


async def in_a_process(board: Switchboard, started: WorkerProcess | None, cpu: int | None) -> None:
    """Run one worker in a process of its own, and in another if that one dies."""
    while not board.closing:
        process, started = started or WorkerProcess(), None
        if cpu is not None:
            process.pin(cpu)
        channel = await Channel.over(process.socket)
        try:
            board.joined(link := Link(channel.send, process.pid))
            while reports := await channel.receive():
                for report in reports:
                    board.heard(link, report)
        finally:
            cause = process.end()
            await channel.close()
        board.heard(link, Died(cause))
