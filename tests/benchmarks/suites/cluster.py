"""What running through Dask adds to a local run."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from tests.benchmarks import agreement, nginx
from tests.benchmarks.contenders import rasterbatch
from tests.benchmarks.contest import Contest, Setup
from tests.benchmarks.measurement import Figures
from tests.support.processes import accepts_connections, free_port, running

_WORKERS = 2
# Left to itself, Dask listens on every interface, even with its dashboard off.
_LOOPBACK_ONLY = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def dask(setup: Setup) -> Iterator[Contest]:
    """Workload small: two one-thread Dask workers beside the local run."""
    for name in setup.wanted(["small"]):
        workload = setup.archive.small(setup.scaled(8_000))
        with (
            nginx.serve(setup.archive.served, latency_ms=setup.latency_ms) as server,
            _cluster(setup.scratch, server.endpoint) as (address, scheduler),
        ):
            yield Contest(
                title=f"{name}: {workload.description}; CPU and memory leave out the cluster",
                contenders=[
                    replace(rasterbatch("local", workload), is_peer=True),
                    rasterbatch("dask", workload, "--dask", address),
                ],
                endpoint=server.endpoint,
                watch=functools.partial(_watch, server, scheduler, workload.objects),
                check=agreement.same_rows,
            )


@contextmanager
def _cluster(folder: Path, endpoint: str) -> Iterator[tuple[str, psutil.Process]]:
    """Yield the address and process of a scheduler whose workers have joined."""
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    command = [sys.executable, "-m", "dask"]
    with ExitStack() as stack:
        scheduler = stack.enter_context(
            running(
                [*command, "scheduler", "--port", str(port), *_LOOPBACK_ONLY],
                log=folder / "scheduler.log",
                is_ready=lambda: accepts_connections(port),
            )
        )
        for number in range(_WORKERS):
            log = folder / f"worker-{number}.log"
            flags = ["--nthreads", "1", "--no-nanny", "--local-directory", str(folder)]
            stack.enter_context(
                running(
                    [*command, "worker", address, *flags, *_LOOPBACK_ONLY],
                    log=log,
                    is_ready=lambda log=log: "Registered to" in log.read_text(),
                    env=os.environ | {"AWS_ENDPOINT_URL": endpoint},
                )
            )
        yield address, psutil.Process(scheduler.pid)


@contextmanager
def _watch(server: nginx.Nginx, scheduler: psutil.Process, units: int) -> Iterator[Figures]:
    """Add the scheduler's CPU time to the traffic; during the local run that is its idle cost."""
    before = scheduler.cpu_times()
    with server.watch() as figures:
        yield figures
    after = scheduler.cpu_times()
    cpu_s = after.user + after.system - before.user - before.system
    figures["Scheduler CPU s per 1,000 units"] = cpu_s * 1000 / units
