"""Starting a worker process. This module imports little, so a worker can be started early."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from typing import Self

from rasterbatch_workers.gdal.settings import PROCESS_OPTIONS

_DEFAULT_ENVIRONMENT = {
    # There is already one worker per core, so libraries should not start thread pools.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would map and unmap every block-sized array, and keep a heap per thread.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_ARENA_MAX": "1",
}


class WorkerProcess:
    """A fresh interpreter that imports its libraries, then waits for a job on `socket`.

    `multiprocessing` would run the user's script again, and refuses to start under a daemon
    process such as an Airflow task.
    """

    def __init__(self) -> None:
        self.socket, child_socket = socket.socketpair()
        search_path = os.pathsep.join(entry or os.curdir for entry in map(str, sys.path))
        arguments = str(child_socket.fileno()), str(os.getpid())
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rasterbatch_workers", *arguments],
                env={
                    **_DEFAULT_ENVIRONMENT,
                    **os.environ,
                    **PROCESS_OPTIONS,
                    "PYTHONPATH": search_path,
                },
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a task prints must not end up in the JSON on standard output.
            )
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        self.socket.close()

    def pin(self, cpu: int) -> None:
        """Pin the process to one CPU, so that its threads pass the GIL on with warm caches."""
        with contextlib.suppress(AttributeError, OSError):  # Only Linux can pin a process.
            os.sched_setaffinity(self.pid, {cpu})

    def end(self) -> str:
        """Kill the process if it still runs, and return what ended it."""
        self._process.kill()
        code = self._process.wait()
        return f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
