"""Tasks other than plain statistics."""

import functools
from collections.abc import Iterator

from tests.benchmarks import agreement, nginx
from tests.benchmarks.contenders import for_latency, peer, rasterbatch
from tests.benchmarks.contest import Contest, Setup

_FLAGS = {
    "ndvi": [
        *("--template", "{id}/{date}_{asset}.tif"),
        *("--expr", "ndvi=(sr.b4-sr.b3)/(sr.b4+sr.b3)"),
        *("--where", "udm2.b1==1"),
    ],
    "chips": ["--task", "chips"],
    "function": ["--task", "tests.benchmarks.user_function:texture"],
}
_CHECKS = {
    "ndvi": functools.partial(agreement.same_rows, keys=("id", "date", "band")),
    "chips": agreement.same_chips,
    "function": functools.partial(
        agreement.same_rows, keys=("uri", "id"), values=("valid", "roughness")
    ),
}
_OBJECTS = {"ndvi": 2000, "chips": 16, "function": 32}


def tasks(setup: Setup) -> Iterator[Contest]:
    """Workloads ndvi, chips and function, each beside the rasterio script a user would write."""
    archive = setup.archive
    threads = for_latency(24, setup.latency_ms)
    with nginx.serve(archive.served, latency_ms=setup.latency_ms) as server:
        for name in setup.wanted(_FLAGS):
            count = setup.scaled(_OBJECTS[name])
            workload = archive.deliveries(count) if name == "ndvi" else archive.fields(count)
            yield Contest(
                title=f"{name}: {workload.description}, {setup.latency_ms:g} ms",
                contenders=[
                    peer("rasterio", "rasterio_tasks", workload, threads, "--mode", name),
                    rasterbatch("rasterbatch", workload, *_FLAGS[name]),
                ],
                endpoint=server.endpoint,
                watch=server.watch,
                check=_CHECKS[name],
            )
