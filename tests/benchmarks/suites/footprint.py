"""What rasterbatch costs in memory, and before it has read anything."""

import functools
from collections.abc import Iterator

from tests.benchmarks import agreement, nginx
from tests.benchmarks.contenders import RASTERBATCH, rasterbatch
from tests.benchmarks.contest import Contender, Contest, Setup
from tests.benchmarks.suites.limits import within_limits

_MEMORY_LIMIT = "600MB"


def memory(setup: Setup) -> Iterator[Contest]:
    """Peak memory of many objects, of a huge raster, and of large jobs under --memory."""
    yield from within_limits(setup)
    if setup.wanted(["many", "mosaic"]):
        yield from _on_s3(setup)


def _on_s3(setup: Setup) -> Iterator[Contest]:
    with nginx.serve(setup.archive.served, latency_ms=setup.latency_ms) as server:
        jobs = [
            (name, setup.archive.thumbnails(setup.scaled(count)), [])
            for name in setup.wanted(["many"])
            for count in (10_000, 100_000)
        ]
        jobs += [
            (name, setup.archive.mosaic(), ["--memory", _MEMORY_LIMIT])
            for name in setup.wanted(["mosaic"])
        ]
        for name, workload, flags in jobs:
            yield Contest(
                title=" ".join([f"{name}: {workload.description}", *flags]),
                contenders=[rasterbatch("rasterbatch", workload, *flags)],
                endpoint=server.endpoint,
                watch=server.watch,
                check=functools.partial(agreement.row_count, rows=workload.objects),
            )


def startup(setup: Setup) -> Iterator[Contest]:
    """Workloads help and ten: --help, and a run on ten objects."""
    for name in setup.wanted(["help"]):
        contender = Contender("rasterbatch", [*RASTERBATCH, "--help"])
        yield Contest(title=f"{name}: rasterbatch --help", contenders=[contender], repeat=5)
    for name in setup.wanted(["ten"]):
        workload = setup.archive.small(10)
        with nginx.serve(setup.archive.served, latency_ms=setup.latency_ms) as server:
            yield Contest(
                title=f"{name}: {workload.description}, {setup.latency_ms:g} ms",
                contenders=[rasterbatch("rasterbatch", workload)],
                endpoint=server.endpoint,
                watch=server.watch,
                check=functools.partial(agreement.row_count, rows=4 * workload.objects),
                repeat=5,
            )
