"""Running a worker on this machine: in this process, or in a process of its own."""

from rasterbatch.execution.handles import Died, Link, Switchboard
from rasterbatch.execution.processes import WorkerProcess
from rasterbatch_workers.runtime.channel import Channel


async def in_this_process(board: Switchboard) -> None:
    """Run one worker on the scheduler's own event loop, until it is told to stop."""
    from rasterbatch_workers.runtime.service import Mailbox, serve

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
