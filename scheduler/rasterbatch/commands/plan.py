"""`plan`: what a run would do and cost."""

from collections.abc import AsyncGenerator
from typing import Literal, TypedDict

import numpy as np

from rasterbatch import parsing
from rasterbatch.catalog.model import Discovery
from rasterbatch.commands.preparation import prepare
from rasterbatch.execution.context import Context, connected
from rasterbatch.job import Job
from rasterbatch.options import Options
from rasterbatch.planning.forecast import Forecast, choose, has_layouts
from rasterbatch.records.record import Requests
from rasterbatch.records.recorder import requests_of
from rasterbatch_workers.core.errors import Failure, failure_of
from rasterbatch_workers.core.meter import Prices, Usage
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.tasks.estimate import EstimateTask

_DEFAULT_SAMPLE = 64
_LISTED_AT_ONCE = 2**16
# The requests that a short run spends on the lock, record, ledger and side tables of a remote
# output folder.
_OUTPUT_FOLDER_USAGE = Usage.of(list=6, head=1, get=4, put=9, delete=2)


class Cost(TypedDict):
    requests: Requests
    bytes_read: int
    cost_usd: float


class PlannedDiscovery(TypedDict):
    path: Literal["manifest", "listing", "search"]
    fallback_reason: str | None
    requests: Requests


class Plan(Cost):
    """What a run would do. The inherited `Cost` fields are the forecast for that run."""

    discovery: PlannedDiscovery
    objects: int
    units: int
    windows: int
    """Without footprints or a sample, every window is counted for every unit."""
    skipped: int
    unneeded: int
    missing: int
    prefixes: dict[str, int]
    """Units by prefix."""
    basis: Literal["index", "sample", "none"]
    sampled_units: int
    failures: list[Failure]
    """The failures among the sampled units, which a run would also have."""
    default_gdal: Cost
    """One open per window with GDAL's defaults: a LIST, a header GET, and the window's ranges."""
    spent: Cost
    """What making this plan has cost."""


class PlannedUnit(TypedDict):
    uri: str
    windows: int


async def list_units(options: Options) -> AsyncGenerator[list[PlannedUnit], None]:
    """Yield the units of the work list in order, in batches."""
    async with connected(Job.from_options(options)) as context:
        work = (await prepare(context)).work
    for start in range(0, len(work), _LISTED_AT_ONCE):
        part = slice(start, start + _LISTED_AT_ONCE)
        pairs = zip(work.names(part).to_pylist(), work.window_counts[part].tolist(), strict=True)
        yield [PlannedUnit(uri=uri, windows=count) for uri, count in pairs]


async def plan(options: Options) -> Plan:
    """Return the plan, having opened at most `sample` units."""
    job = Job.from_options(options).without_cache()
    stated = _DEFAULT_SAMPLE if options.sample is None else options.sample
    most_opens = parsing.whole_number("sample", stated, 0)
    async with connected(job) as context:
        prepared = await prepare(context)
        work, discovery = prepared.work, prepared.discovery
        uses_index = job.read_options.reader == "auto" and job.task.access == "pixels"
        sample = choose(work, most_opens=most_opens, uses_index=uses_index)
        forecast = Forecast(work, sample)
        if len(units := work.take(sample.numbers)):
            task = EstimateTask(
                band_selection=job.task.band_selection,
                composite=job.task.composite,
                margin_m=job.task.margin_m,
                priced=job.task,
            )
            async with prepared.start_workers(context, units, task) as workers:
                await workers.dispatcher(units, forecast).run()
    indexed = uses_index and has_layouts(work).all()
    units_by_prefix = np.bincount(work.prefix_groups, minlength=len(work.prefix_names)).tolist()
    return Plan(
        discovery=PlannedDiscovery(
            path=discovery.path,
            fallback_reason=discovery.fallback_reason,
            requests=requests_of(context.budget.usage("discovery")),
        ),
        objects=work.object_count,
        units=len(work),
        windows=forecast.windows,
        skipped=prepared.remaining.skipped,
        unneeded=prepared.remaining.unneeded,
        missing=len(prepared.incomplete_scenes),
        prefixes=dict(zip(work.prefix_names, units_by_prefix, strict=True)),
        basis="none" if sample.unrepresented.any() else "index" if indexed else "sample",
        sampled_units=len(units),
        failures=[failure_of(error) for error in forecast.errors],
        **_cost(_usage_of_run(context, discovery, forecast), job.prices),
        default_gdal=_cost(forecast.default_gdal(), job.prices),
        spent=_cost(context.budget.total(), job.prices),
    )


def _usage_of_run(context: Context, discovery: Discovery, forecast: Forecast) -> Usage:
    """Return the forecast for reading, plus the usage of preparing a run and writing its output."""
    job, usage = context.job, forecast.reading()
    for phase in ("inputs", "discovery", "checks"):
        usage.add(context.budget.usage(phase))
    if job.out and scheme(job.out):
        usage.add(_OUTPUT_FOLDER_USAGE)
        saved_listings = 0 if discovery.path == "manifest" else 1
        files = forecast.frames if job.task.files else 0
        usage.requests["put"] += saved_listings + files
    return usage


def _cost(usage: Usage, prices: Prices) -> Cost:
    return Cost(
        requests=requests_of(usage), bytes_read=usage.bytes_read, cost_usd=usage.cost_usd(prices)
    )
