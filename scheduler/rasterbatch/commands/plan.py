"""`plan`: what a run would do and cost."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

import numpy as np

from rasterbatch import parsing
from rasterbatch.commands import preparation
from rasterbatch.commands.preparation import Context
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.inputs.windows import Windows
from rasterbatch.job import check
from rasterbatch.options import Options
from rasterbatch.output.folder import Folder
from rasterbatch.output.output import Output
from rasterbatch.planning import resume
from rasterbatch.planning.worklist import WorkList
from rasterbatch.records.record import Requests
from rasterbatch.records.recorder import requests_of
from rasterbatch.running.dispatcher import Dispatcher
from rasterbatch_workers.gdal.settings import COPY_FIRST_BYTES
from rasterbatch_workers.messages import Estimate, Outcome, WindowTable
from rasterbatch_workers.storage.meter import Usage
from rasterbatch_workers.storage.uris import scheme

_SAMPLE = 64
_MOST_INDEXED = 2000
_LISTED_AT_ONCE = 2**16


class Cost(TypedDict):
    requests: Requests
    bytes_read: int
    cost_usd: float


class Plan(TypedDict):
    discovery: dict[str, object]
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
    requests: Requests
    bytes_read: int
    cost_usd: float
    default_gdal: Cost
    """One open per window with GDAL's defaults: a LIST, a header GET, and the window's ranges."""
    spent: Cost
    """By making this plan."""


class PlannedUnit(TypedDict):
    uri: str
    windows: int


@dataclass(frozen=True, slots=True)
class Prepared:
    discovery: Discovery
    windows: Windows | None
    work: WorkList
    skipped: int
    unneeded: int
    missing: int


async def prepare(context: Context) -> Prepared:
    """Return the work that a run would find, changing nothing."""
    job = context.job
    windows = await preparation.load_windows(context)
    discovery = await preparation.find_objects(context, windows)
    planned = await preparation.plan(context, discovery, windows)
    work, skipped = planned.work, 0
    if job.out:
        output = Output(Folder(job.out, context.store("output")), job, windows)
        await output.inspect()
        demand = preparation.demand_of(job, windows)
        remaining = await asyncio.to_thread(resume.remaining, work, await output.history(), demand)
        work, skipped = remaining.work, remaining.skipped
    return Prepared(discovery, windows, work, skipped, planned.unneeded, len(planned.gaps))


async def list_units(options: Options) -> AsyncGenerator[list[PlannedUnit], None]:
    async with preparation.connected(check(options)) as context:
        work = (await prepare(context)).work
    for start in range(0, len(work), _LISTED_AT_ONCE):
        part = slice(start, start + _LISTED_AT_ONCE)
        pairs = zip(work.uris(part).to_pylist(), work.window_counts[part].tolist(), strict=True)
        yield [PlannedUnit(uri=uri, windows=count) for uri, count in pairs]


async def plan(options: Options) -> Plan:
    job = check(options)
    sample = (
        _SAMPLE if options.sample is None else parsing.whole_number("sample", options.sample, 0)
    )
    async with preparation.connected(job) as context:
        prepared = await prepare(context)
        discovery, work = prepared.discovery, prepared.work
        indexed = _indexed(work) & (job.reading.reader == "auto" and job.task.kind != "dataset")
        forecast = _Forecast(work, indexed, sample)
        await forecast.measure(context, prepared)
        predicted, plain = forecast.totals(
            writes_chips=job.task.kind == "chips" and bool(job.out and scheme(job.out))
        )
        for phase in ("inputs", "discovery", "checks"):
            predicted.add(context.budget.usage(phase))

        def cost(usage: Usage) -> Cost:
            return Cost(
                requests=requests_of(usage),
                bytes_read=usage.bytes_read,
                cost_usd=usage.cost_usd(job.prices),
            )

        return Plan(
            discovery={
                "path": discovery.path,
                "fallback_reason": discovery.fallback_reason,
                "requests": requests_of(context.budget.usage("discovery")),
            },
            objects=int(work.members.size),
            units=len(work),
            windows=forecast.windows,
            skipped=prepared.skipped,
            unneeded=prepared.unneeded,
            missing=prepared.missing,
            prefixes=dict(
                zip(
                    work.lane_names,
                    np.bincount(work.lanes, minlength=len(work.lane_names)).tolist(),
                    strict=True,
                )
            ),
            basis="none" if not len(forecast.chosen) else "index" if _has_index(work) else "sample",
            sampled_units=len(forecast.chosen),
            **cost(predicted),
            default_gdal=cost(plain),
            spent=cost(context.budget.total()),
        )


def _has_index(work: WorkList) -> bool:
    layouts = work.catalog.column("layout")
    return layouts is not None and bool(layouts.is_valid().to_numpy()[work.members].all())


def _sizes(work: WorkList) -> np.ndarray:
    sizes = work.catalog.column("size")
    return (
        np.zeros(work.members.shape)
        if sizes is None
        else sizes.fill_null(0).to_numpy()[work.members]
    )


def _indexed(work: WorkList) -> np.ndarray:
    """Return which units can be priced without a request."""
    layouts = work.catalog.column("layout")
    if layouts is None:
        return np.zeros(len(work), bool)
    return (layouts.is_valid().to_numpy()[work.members] & (_sizes(work) > COPY_FIRST_BYTES)).all(
        axis=1
    )


class _Forecast:
    """A Sink that prices a sample of units, each standing for others like it."""

    full = False

    def __init__(self, work: WorkList, indexed: np.ndarray, sample: int) -> None:
        self._work = work
        sizes = _sizes(work)
        small = ((sizes > 0) & (sizes <= COPY_FIRST_BYTES)).all(axis=1)
        self._sizes = np.where(small, sizes.sum(axis=1), 0)
        others = max(1, int((~indexed).sum()))
        chosen, weights = [], []
        for stratum in (indexed, small & ~indexed, ~small & ~indexed):
            numbers = np.flatnonzero(stratum)
            most = (
                _MOST_INDEXED if stratum is indexed else math.ceil(sample * len(numbers) / others)
            )
            if count := min(most, len(numbers)):
                # Evenly through the units by their number of windows, which is what cost follows.
                ranked = numbers[np.lexsort((work.keys[numbers], work.window_counts[numbers]))]
                chosen += ranked[
                    ((np.arange(count) + 0.5) * len(ranked) / count).astype(int)
                ].tolist()
                weights += [len(numbers) / count] * count
        self.chosen, self._weights = np.array(chosen, np.int64), weights
        self._sums: Counter[str] = Counter()

    async def measure(self, context: Context, prepared: Prepared) -> None:
        if not len(self.chosen):
            return
        sample = self._work.take(self.chosen)
        table: WindowTable = replace(
            preparation.demand_of(context.job, prepared.windows).table, subsets=sample.subsets
        )
        async with preparation.hire(context, sample, prepared.windows) as crew:
            knowledge = await preparation.check_sidecars(context, prepared.discovery, self._work)
            job = preparation.worker_job(context, crew, table, knowledge)
            job = replace(job, estimate=True, reading=replace(job.reading, cache=None))
            crew.assign(job)
            await Dispatcher(sample, crew, self, preparation.terms_of(context, sample, job)).run()

    def add(self, outcome: Outcome) -> None:
        usage, product = outcome.usage, outcome.product
        estimate: Estimate = (product and product.rows) or Estimate(0, 0, 0, 0)
        # Small objects are read whole, and their sizes are known without a sample.
        size_known = self._sizes[self.chosen[outcome.number]] > 0 and usage.total_requests
        values = {
            "get": usage.requests["get"] - usage.retries + estimate.requests,
            "head": usage.requests["head"],
            "bytes": 0 if size_known else usage.bytes_read + estimate.size_bytes,
            "remote": bool(usage.total_requests or estimate.requests),
            "windows": len(product.windows) if product else 0,
            "frames": estimate.frames,
            "plain_reads": estimate.plain_reads,
        }
        for name, value in values.items():
            self._sums[name] += value * self._weights[outcome.number]  # type: ignore[assignment]

    @property
    def windows(self) -> int:
        return (
            round(self._sums["windows"])
            if len(self.chosen)
            else int(self._work.window_counts.sum())
        )

    def totals(self, *, writes_chips: bool) -> tuple[Usage, Usage]:
        """Return what reading would take, and what a plain script would."""
        sums = Counter({name: round(value) for name, value in self._sums.items()})
        if not len(self.chosen):  # All that is certain is one request for each object.
            remote = len(self._work) and bool(scheme(self._work.uris(slice(1))[0].as_py()))
            sums = Counter(
                get=int(self._work.members.size) * remote, remote=remote, frames=self.windows
            )
            sums["plain_reads"] = self.windows * self._work.assets_per_unit
        if not sums["remote"]:
            return Usage(Counter(put=sums["frames"] * writes_chips)), Usage()
        size_bytes = sums["bytes"] + int(self._sizes.sum())
        requests = Counter(get=sums["get"], head=sums["head"], put=sums["frames"] * writes_chips)
        opens = sums["frames"] * self._work.assets_per_unit
        return Usage(requests, size_bytes), Usage(
            Counter(list=opens, get=opens + sums["plain_reads"]), size_bytes
        )
