"""Statistics of whole rasters, fields, parcels and points."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tests.benchmarks import agreement, nginx
from tests.benchmarks.archive import Archive, Workload
from tests.benchmarks.contenders import (
    for_latency,
    peer,
    rasterbatch,
    rasterbatch_api,
    rasterbatch_indexed,
)
from tests.benchmarks.contest import Contender, Contest, Setup


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """A workload's size, and each peer's concurrency per process at 30 ms."""

    objects: int
    rasterio: int
    async_geotiff: int | None = None
    exactextract: int | None = None
    strategy: str = "feature-sequential"
    """How exactextract goes through the fields."""
    rasterstats: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Condition:
    latency_ms: float
    bytes_per_s: int | None = None
    https: bool = False
    striped: bool = False
    local: bool = False


CASES = {
    "small": Case(objects=16_000, rasterio=24, async_geotiff=48),
    "singles": Case(objects=8_000, rasterio=24),
    "fields": Case(objects=96, rasterio=24, exactextract=4, rasterstats=24),
    "parcels": Case(objects=16, rasterio=4, exactextract=1, strategy="raster-sequential"),
    "points": Case(objects=3_000, rasterio=32, async_geotiff=32),
}
_SHARE_FOR_CONDITIONS = 0.125


def reading(setup: Setup) -> Iterator[Contest]:
    """Workloads small, singles, fields, parcels and points, beside every peer."""
    with nginx.serve(setup.archive.served, latency_ms=setup.latency_ms) as server:
        for name in setup.wanted(CASES):
            case = CASES[name]
            workload = _workload(setup.archive, name, setup.scaled(case.objects))
            contenders = [*_peers(setup, case, workload), *_readers(workload)]
            if name == "fields":
                contenders.append(rasterbatch_api(workload))
            if name == "points":
                contenders.append(rasterbatch_indexed(workload, setup.scratch / "index.parquet"))
            yield Contest(
                title=f"{name}: {workload.description}, {setup.latency_ms:g} ms",
                contenders=contenders,
                endpoint=server.endpoint,
                watch=server.watch,
                check=agreement.same_rows,
                repeat=3,
            )


def conditions(setup: Setup) -> Iterator[Contest]:
    """The same, smaller: at 100 ms, with limited bandwidth, over HTTPS, on strips and on disk."""
    usual_ms = setup.latency_ms
    variations = {
        "100 ms": Condition(latency_ms=100),
        "10 MB/s per connection": Condition(latency_ms=usual_ms, bytes_per_s=10_000_000),
        "HTTPS": Condition(latency_ms=usual_ms, https=True),
        "striped files": Condition(latency_ms=usual_ms, striped=True),
        "local disk": Condition(latency_ms=0, local=True),
    }
    for label, condition in variations.items():
        archive = replace(setup.archive, striped=condition.striped, local=condition.local)
        # A limited connection waits about as long again for a block as for its first byte.
        wait_ms = condition.latency_ms * (2 if condition.bytes_per_s else 1)
        with nginx.serve(
            archive.served,
            latency_ms=condition.latency_ms,
            bytes_per_s=condition.bytes_per_s,
            https=condition.https,
        ) as server:
            for name in setup.wanted(name for name in CASES if name != "singles"):
                case = CASES[name]
                workload = _workload(
                    archive, name, setup.scaled(case.objects * _SHARE_FOR_CONDITIONS)
                )
                threads = for_latency(case.rasterio, wait_ms)
                script = peer("rasterio", "tuned_rasterio", workload, threads)
                yield Contest(
                    title=f"{name}: {workload.description}, {label}",
                    contenders=[script, *_readers(workload)],
                    endpoint=server.endpoint,
                    ca_bundle=server.ca_bundle,
                    watch=server.watch,
                    check=agreement.same_rows,
                )


def _workload(archive: Archive, name: str, objects: int) -> Workload:
    return getattr(archive, name)(objects)


def _readers(workload: Workload) -> list[Contender]:
    return [rasterbatch(reader, workload, "--reader", reader) for reader in ("auto", "gdal")]


def _peers(setup: Setup, case: Case, workload: Workload) -> Iterator[Contender]:
    threads = for_latency(case.rasterio, setup.latency_ms)
    yield peer("rasterio", "tuned_rasterio", workload, threads)
    if case.async_geotiff:
        # It fetches tiles anew even if the first read held them, so a short one is best.
        short_header = replace(workload, header_bytes=2**14)
        tasks = for_latency(case.async_geotiff, setup.latency_ms)
        yield peer("async-geotiff", "with_async_geotiff", short_header, tasks)
    if case.exactextract:
        threads = for_latency(case.exactextract, setup.latency_ms)
        name = agreement.COVERAGE_WEIGHTED
        # It holds the GIL while it computes, so more processes hide latency better than threads.
        flags = ["--mode", case.strategy, "--processes", "8"]
        yield peer(name, "with_exactextract", workload, threads, *flags)
    if case.rasterstats and setup.rasterstats:
        threads = for_latency(case.rasterstats, setup.latency_ms)
        yield replace(peer("rasterstats", "with_rasterstats", workload, threads), once=True)
