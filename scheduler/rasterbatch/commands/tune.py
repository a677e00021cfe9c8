"""`tune`: trying settings on a sample of the real job, and naming what limits it."""

import time
from dataclasses import replace
from typing import Literal, TypedDict

from rasterbatch import logs, parsing
from rasterbatch.commands import preparation
from rasterbatch.commands.plan import Prepared, prepare
from rasterbatch.commands.preparation import Context
from rasterbatch.job import check
from rasterbatch.options import Options
from rasterbatch.planning.worklist import WorkList
from rasterbatch.records.record import Requests
from rasterbatch.records.recorder import requests_of
from rasterbatch.records.tally import Tally
from rasterbatch.running import resources
from rasterbatch.running.crew import Crew
from rasterbatch.running.dispatcher import Dispatcher, Terms
from rasterbatch_workers.errors import InputError, ObjectError, RunFailed
from rasterbatch_workers.messages import Outcome

Bottleneck = Literal["cpu", "latency", "bandwidth", "throttling"]
_SAMPLE = 5000
_TRIAL_S = 2.0
_FIRST_PER_PROCESS = 4
_WAVES = 3
_NEAR_BEST = 0.92
_THROTTLED_SHARE = 0.01
_BUSY = 0.8


class Trial(TypedDict):
    processes: int
    concurrency: int
    units: int
    units_per_s: float
    bytes_per_s: float
    latency_s: dict[str, float]
    requests: int
    throttles: int
    cpu_share: float
    """Of the cores that its processes could use."""
    peak_memory_bytes: int


class Tuning(TypedDict):
    trials: list[Trial]
    bottleneck: Bottleneck
    recommended: dict[str, int | str]
    sampled_units: int
    requests: Requests
    cost_usd: float


async def tune(options: Options) -> Tuning:
    job = check(options)
    sample = parsing.whole_number(
        "sample", _SAMPLE if options.sample is None else options.sample, 1
    )
    async with preparation.connected(job) as context:
        prepared = await prepare(context)
        if not len(prepared.work):
            raise InputError("every object is done already, so there is nothing to tune on")
        tuner = _Tuner(context, prepared, prepared.work.take(slice(sample)))
        cores = resources.cores()
        counts = (
            [job.capacity.processes]
            if job.capacity.processes is not None
            else sorted({max(1, cores // 2), cores})
        )
        for position, processes in enumerate(counts):
            await tuner.climb(
                processes, share=processes / sum(counts[position:]) if processes else 1
            )
        usage = context.budget.total()
    if not tuner.trials:
        raise RunFailed(f"no object of the sample could be read, such as {tuner.error}")
    best = _cheapest_near_best(tuner.trials)
    bottleneck = _bottleneck(tuner.trials, best)
    return Tuning(
        trials=tuner.trials,
        bottleneck=bottleneck,
        recommended={"processes": best["processes"], "concurrency": best["concurrency"]},
        sampled_units=tuner.used,
        requests=requests_of(usage),
        cost_usd=usage.cost_usd(job.prices),
    )


class _Tuner:
    """A Sink that discards results. No unit is used twice, so no cache can flatter a trial."""

    full = False

    def __init__(self, context: Context, prepared: Prepared, sample: WorkList) -> None:
        self._context, self._prepared, self._sample = context, prepared, sample
        self.trials: list[Trial] = []
        self.used = self._last_number = 0
        self.error: ObjectError | None = None

    def add(self, outcome: Outcome) -> None:
        self._tally.add(outcome)
        self._last_number = max(self._last_number, outcome.number)
        self.error = outcome.error if isinstance(outcome.error, ObjectError) else self.error

    async def climb(self, processes: int, share: float) -> None:
        """Double the concurrency while that helps, on `share` of the units that are left."""
        prepared, left = self._prepared, len(self._sample) - self.used
        stop = self.used + max(min(left, 2 * _FIRST_PER_PROCESS), int(left * share))
        if stop == self.used:
            return
        fixed = replace(
            self._context.job, capacity=replace(self._context.job.capacity, processes=processes)
        )
        context = replace(self._context, job=fixed)
        table = replace(
            preparation.demand_of(fixed, prepared.windows).table, subsets=self._sample.subsets
        )
        async with preparation.hire(context, self._sample, prepared.windows) as crew:
            knowledge = await preparation.check_sidecars(context, prepared.discovery, self._sample)
            job = preparation.worker_job(context, crew, table, knowledge)
            job = replace(job, reading=replace(job.reading, cache=None))
            crew.assign(job)
            terms = preparation.terms_of(context, self._sample, job)
            concurrency = min(_FIRST_PER_PROCESS * crew.expected, max(1, (stop - self.used) // 8))
            if stop - self.used > 2 * concurrency:  # Imports and placing fields are not measured.
                await self._try(crew, replace(terms, concurrency=concurrency), concurrency)
            rates: list[float] = []
            while self.used < stop and concurrency <= crew.resources.units_each * crew.expected:
                units = min(stop - self.used, max(_WAVES * concurrency, (stop - self.used) // 6))
                if rates and units < 2 * concurrency:
                    break
                if (
                    trial := await self._try(crew, replace(terms, concurrency=concurrency), units)
                ) is None:
                    break
                logs.event("info", "trial_finished", **trial)
                self.trials.append(trial)
                rates.append(trial["units_per_s"])
                if _throttled(trial) or (len(rates) > 1 and rates[-1] < 1.05 * rates[-2]):
                    break
                concurrency *= 2

    async def _try(self, crew: Crew, terms: Terms, units: int) -> Trial | None:
        work = self._sample.take(slice(self.used, self.used + units))
        self._tally, self._last_number = Tally(work), 0
        reading = self._context.budget.usage("reading")
        before, cpu_before, started = reading.copy(), crew.measure(), time.monotonic()
        deadline = (
            started + _TRIAL_S if crew.links and all(link.ready for link in crew.links) else None
        )
        dispatcher = Dispatcher(work, crew, self, replace(terms, deadline=deadline))
        await dispatcher.run()
        elapsed_s, done = time.monotonic() - started, self._tally.ok_units
        self.used += self._last_number + 1
        if not done:
            return None
        usable_cores = min(resources.cores(), crew.expected)
        return Trial(
            processes=crew.resources.processes,
            concurrency=dispatcher.concurrency,
            units=done,
            units_per_s=round(done / elapsed_s, 2),
            bytes_per_s=round((reading.bytes_read - before.bytes_read) / elapsed_s),
            latency_s=self._tally.latency_s(),
            requests=reading.total_requests - before.total_requests,
            throttles=reading.throttles - before.throttles,
            cpu_share=round(min(1, (crew.measure() - cpu_before) / elapsed_s / usable_cores), 2),
            peak_memory_bytes=crew.peak_memory_bytes,
        )


def _throttled(trial: Trial) -> bool:
    return trial["throttles"] > _THROTTLED_SHARE * trial["requests"]


def _cheapest_near_best(trials: list[Trial]) -> Trial:
    calm = [trial for trial in trials if not _throttled(trial)] or trials
    fastest = max(trial["units_per_s"] for trial in calm)
    good = (trial for trial in calm if trial["units_per_s"] >= _NEAR_BEST * fastest)
    return min(good, key=lambda trial: (trial["processes"], trial["concurrency"]))


def _bottleneck(trials: list[Trial], best: Trial) -> Bottleneck:
    """Return what stops the best process count from going faster."""
    series = [trial for trial in trials if trial["processes"] == best["processes"]]
    if any(map(_throttled, trials)):
        return "throttling"
    if max(trial["cpu_share"] for trial in series) >= _BUSY or not best["requests"]:
        return "cpu"
    # With the cores idle, more requests either overlap their waits or share the same pipe.
    still_rising = len(series) < 2 or series[-1]["units_per_s"] > 1.2 * series[-2]["units_per_s"]
    return "latency" if still_rising else "bandwidth"
