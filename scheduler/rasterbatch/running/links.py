"""The scheduler's line to each worker: in this process, or in one that it starts."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rasterbatch_workers.channel import Channel
from rasterbatch_workers.gdal.settings import PROCESS_OPTIONS
from rasterbatch_workers.messages import Order, Report

_WORKER_DEFAULTS = {
    # There is a worker per core already.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would map and unmap every block-sized array, and keep a heap per thread.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(eq=False, slots=True)
class Link:
    send: Callable[[Order], None]
    pid: int | None = None
    units: set[int] = field(default_factory=set)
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


async def in_a_process(board: Switchboard, *, with_arrow: bool) -> None:
    """Run one worker in a fresh interpreter, and in another if that one dies.

    `multiprocessing` would run the user's script again, and refuses to start under a daemon
    process such as an Airflow task.
    """
    while not board.closing:
        ours, theirs = socket.socketpair()
        with theirs:
            process = _start(theirs, with_arrow)
        channel = await Channel.over(ours)
        try:
            board.joined(link := Link(channel.send, process.pid))
            while reports := await channel.receive():
                for report in reports:
                    board.heard(link, report)
        finally:
            process.kill()
            code = process.wait()
            await channel.close()
        cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
        board.heard(link, Died(cause))


def _start(end: socket.socket, with_arrow: bool) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(entry or os.curdir for entry in map(str, sys.path))
    arguments = map(str, (end.fileno(), os.getpid(), int(with_arrow)))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "rasterbatch_workers", *arguments],
        env={**_WORKER_DEFAULTS, **os.environ, **PROCESS_OPTIONS, "PYTHONPATH": search_path},
        pass_fds=[end.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=2,  # What a task prints must not end up in the JSON on standard output.
    )
