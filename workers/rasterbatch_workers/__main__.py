"""A worker process. The scheduler starts it with one end of a socket pair."""

import gc
import os
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING, cast

from rasterbatch_workers.core.startup import lean_imports, restore_boto3

if TYPE_CHECKING:
    import io

    from rasterbatch_workers.runtime.messages import WorkerConfig


def _run_worker(connection: socket.socket) -> None:
    with lean_imports():
        import uvloop

        from rasterbatch_workers.runtime.channel import Channel
        from rasterbatch_workers.runtime.service import serve

    async def serve_scheduler() -> None:
        channel = await Channel.over(connection)
        await serve(channel.receive, channel.send, _prepare_process)
        await channel.close()

    uvloop.run(serve_scheduler())


def _prepare_process(config: "WorkerConfig") -> None:
    """Apply process-wide settings, which are safe only in a dedicated worker process."""
    from rasterbatch_workers.gdal import capi

    capi.resize_block_cache(config.read_options.block_cache_bytes)
    config.task.load()
    if config.task.function:
        restore_boto3()
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def _exit_with_parent(parent: int) -> None:
    """End the process once the scheduler has been killed, even if the event loop is stuck."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    # These signals reach the whole process group, but the scheduler decides how to stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    gc.disable()  # Imports make many objects and no garbage.
    # The scheduler kills this process when the run ends, which would lose buffered output.
    cast("io.TextIOWrapper", sys.stdout).reconfigure(line_buffering=True)
    descriptor, parent = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    _run_worker(socket.socket(fileno=descriptor))
    sys.stdout.flush()
    os._exit(0)  # Tearing down GDAL and NumPy takes longer than a small job.
