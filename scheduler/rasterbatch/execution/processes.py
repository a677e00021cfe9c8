"""Starting a worker's process. Importing this is quick, so that one can be started first."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from typing import Self

from rasterbatch_workers.gdal.settings import PROCESS_OPTIONS

_DEFAULTS = {
    # There is a worker per core already.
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
        self.socket, theirs = socket.socketpair()
        search_path = os.pathsep.join(entry or os.curdir for entry in map(str, sys.path))
        arguments = str(theirs.fileno()), str(os.getpid())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rasterbatch_workers", *arguments],
                env={**_DEFAULTS, **os.environ, **PROCESS_OPTIONS, "PYTHONPATH": search_path},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a task prints must not end up in the JSON on standard output.
            )
        self.pid = self._process.pid
        # Otherwise every thread that wakes pushes the computing one aside, only to await the GIL.
        with _where_supported():
            if os.sched_getscheduler(self.pid) == os.SCHED_OTHER:
                os.sched_setscheduler(self.pid, os.SCHED_BATCH, os.sched_param(0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        self.socket.close()

    def pin(self, cpu: int) -> None:
        """Keep the threads on one CPU, where they hand over the GIL with their caches warm."""
        with _where_supported():
            os.sched_setaffinity(self.pid, {cpu})

    def end(self) -> str:
        """Kill the process if it still runs, and return what ended it."""
        self._process.kill()
        code = self._process.wait()
        return f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"


def _where_supported() -> contextlib.suppress:
    return contextlib.suppress(AttributeError, OSError)
