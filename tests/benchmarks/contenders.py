"""The command lines of rasterbatch and its peers."""

import math
import sys
from dataclasses import replace
from pathlib import Path

from tests.benchmarks.archive import Workload
from tests.benchmarks.contest import OUT, Contender

RASTERBATCH = (sys.executable, "-m", "rasterbatch")


def program(name: str) -> list[str]:
    return [sys.executable, "-m", f"tests.benchmarks.{name}"]


def rasterbatch(name: str, workload: Workload, *flags: str) -> Contender:
    return Contender(name, [*RASTERBATCH, "run", *_job(workload), "--json", *flags])


def rasterbatch_api(workload: Workload) -> Contender:
    return Contender("api", [*program("through_api"), *_job(workload)], once=True)


def rasterbatch_indexed(workload: Workload, index: Path) -> Contender:
    """Return the run that has every raster's layout in its manifest and reads partial blocks."""
    build = ["manifest", "build", workload.source, "--manifest", str(workload.manifest)]
    return Contender(
        "index+partial",
        rasterbatch("", replace(workload, manifest=index), "--partial-blocks").command,
        preparation=[*RASTERBATCH, *build, "--out", str(index), "--level", "index"],
    )


def peer(name: str, script: str, workload: Workload, concurrency: int, *flags: str) -> Contender:
    """Return a peer script that has `concurrency` objects in progress in each process."""
    tuning = ["--concurrency", str(concurrency), "--header-bytes", str(workload.header_bytes)]
    command = [*program(f"peers.{script}"), *workload.flags(), "--out", OUT, *tuning, *flags]
    return Contender(name, command, is_peer=True)


def for_latency(concurrency_at_30_ms: int, latency_ms: float) -> int:
    """Return the concurrency that keeps a peer as busy at another latency."""
    return max(math.ceil(concurrency_at_30_ms * latency_ms / 30), 1)


def _job(workload: Workload) -> list[str]:
    ids = ["--id-column", "id"] if workload.fields else []
    return [workload.source, *workload.flags(), *ids, "--out", OUT]
