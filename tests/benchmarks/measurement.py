"""One whole process, measured from outside."""

import os
import resource
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).resolve().parents[2]
SECONDS = "Seconds"

Figures = dict[str, float]
"""Measured values by the heading of their column."""

_TIMEOUT_S = 900


class RunFailed(Exception):
    """A timed program did not exit with status 0."""


def measure(command: Sequence[str], env: Mapping[str, str]) -> Figures:
    """Run `command` and return its wall time, CPU time and peak memory.

    Memory is the sampled sum of the resident sizes of the process and its descendants, so pages
    that they share count once for each.
    """
    finished = threading.Event()
    with tempfile.TemporaryFile() as output, ThreadPoolExecutor(1) as sampler:
        cpu_before, started = _children_cpu_s(), time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=REPOSITORY,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        peak = sampler.submit(_peak_bytes, psutil.Process(process.pid), finished)
        try:
            status = process.wait()
            seconds = time.perf_counter() - started
        finally:
            finished.set()
            _kill_group(process.pid)  # Nothing may linger into the next measurement.
        if status != 0:
            output.seek(0)
            tail = output.read()[-2000:].decode(errors="replace")
            raise RunFailed(f"exit status {status} after {seconds:.0f} s\n{tail}")
    cpu_s = _children_cpu_s() - cpu_before
    return {SECONDS: seconds, "CPU s": cpu_s, "Peak MB": peak.result() / 1e6}


def traffic_figures(requests_by_kind: Mapping[str, int], bytes_sent: int) -> Figures:
    counts = {kind.upper(): requests_by_kind.get(kind, 0) for kind in ("get", "head", "list")}
    return counts | {"MB read": bytes_sent / 1e6}


def _peak_bytes(root: psutil.Process, finished: threading.Event) -> int:
    peak, started = 0, time.monotonic()
    # Short runs need frequent samples; long ones should not lose CPU to them.
    while not finished.wait(min(0.05 + (time.monotonic() - started) / 10, 0.25)):
        if time.monotonic() - started > _TIMEOUT_S:
            _kill_group(root.pid)
        with suppress(psutil.NoSuchProcess):
            tree = [root, *root.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in tree))
    return peak


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
