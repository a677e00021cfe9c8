"""Starting the command line in a process of its own, and watching its children."""

import signal
import subprocess
import time

import psutil

from tests.support.rasters import command


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def start(*arguments, cpus=None):
    # A shell that runs the tests in the background ignores SIGINT, and children inherit that.
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        confined = ["taskset", "-c", ",".join(map(str, cpus))] if cpus else []
        return subprocess.Popen([*confined, *command(*arguments)], **quiet)
    finally:
        signal.signal(signal.SIGINT, former)
