"""`plan`: what a run would do and cost."""

from collections.abc import AsyncGenerator
from typing import Literal, TypedDict

import numpy as np

from rasterbatch import parsing
from rasterbatch.commands.preparation import Prepared, prepare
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
# What every run sends to a remote output folder for its lock, record and side tables.
_FOLDER_USAGE = Usage.of(list=2, head=1, get=3, put=5, delete=2)
# What a short run adds to commit its results, and to replace the file of finished units.
_COMMIT_USAGE = Usage.of(get=1, put=4, delete=2)
_NOTE = (
    "requests, bytes_read and cost_usd are the forecast for the run; "
    "spent is what making this plan has cost, and is not part of that forecast"
)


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

    note: str
    """Says which figures are the run's and which are the plan's own, for a reader of the JSON."""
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
        note=_NOTE,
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
        **_cost(_usage_of_run(context, prepared, forecast), job.prices),
        default_gdal=_cost(forecast.default_gdal(), job.prices),
        spent=_cost(context.budget.total(), job.prices),
    )


def _usage_of_run(context: Context, prepared: Prepared, forecast: Forecast) -> Usage:
    """Return the forecast for reading, plus the usage of preparing a run and writing its output."""
    job, usage = context.job, forecast.reading()
    for phase in ("inputs", "discovery", "checks"):
        usage.add(context.budget.usage(phase))
    if job.out and scheme(job.out):
        # The run loads the folder's state just as this plan has done.
        usage.add(context.budget.usage("output"))
        usage.add(_writing(prepared))
        usage.requests["put"] += forecast.frames if job.task.files else 0
    return usage


def _writing(prepared: Prepared) -> Usage:
    """Return what a short run sends to a remote output folder once it has loaded its state."""
    assert prepared.output
    usage, windows = Usage.of(put=int(prepared.discovery.path != "manifest")), prepared.windows
    usage.add(_FOLDER_USAGE)
    if len(prepared.work):
        usage.add(_COMMIT_USAGE)
    if windows:
        usage.requests["delete"] += 1  # The table of untouched fields.
    if len(prepared.work) and not len(prepared.output.history):
        # A first run stores its job, its outlines, and the log of its windows before and after.
        usage.requests["put"] += 1 + windows.are_fields + 2 * bool(windows)
        usage.requests["delete"] -= 1  # It has no file of finished units to replace.
    return usage


def _cost(usage: Usage, prices: Prices) -> Cost:
    return Cost(
        requests=requests_of(usage), bytes_read=usage.bytes_read, cost_usd=usage.cost_usd(prices)
    )
