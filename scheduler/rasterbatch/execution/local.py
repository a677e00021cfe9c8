"""Running a worker on this machine: in this process, or in a process of its own."""

from rasterbatch.execution.handles import PoolListener, WorkerExited, WorkerHandle
from rasterbatch.execution.processes import WorkerProcess
from rasterbatch_workers.runtime.channel import Channel


async def in_this_process(listener: PoolListener) -> None:
    """Run one worker on the scheduler's own event loop, until it is told to stop."""
    from rasterbatch_workers.runtime.service import Mailbox, serve

    mailbox = Mailbox()
    listener.on_connect(worker := WorkerHandle(mailbox.put))
    await serve(mailbox.take, lambda message: listener.on_message(worker, message))


async def in_a_process(
    listener: PoolListener, started: WorkerProcess | None, cpu: int | None
) -> None:
    """Run one worker in a child process, and replace the process whenever it dies."""
    while not listener.closing:
        process, started = started or WorkerProcess(), None
        if cpu is not None:
            process.pin(cpu)
        channel = await Channel.over(process.socket)
        try:
            listener.on_connect(worker := WorkerHandle(channel.send, process.pid))
            while messages := await channel.receive():
                for message in messages:
                    listener.on_message(worker, message)
        finally:
            cause = process.end()
            await channel.close()
        listener.on_message(worker, WorkerExited(cause))
