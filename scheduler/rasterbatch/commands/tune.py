"""`tune`: trying settings on a sample of the real job, and naming what limits it."""

import time
from dataclasses import replace
from typing import TypedDict

import psutil

from rasterbatch import logs, parsing
from rasterbatch.commands import trials
from rasterbatch.commands.preparation import Prepared, prepare
from rasterbatch.commands.trials import Bottleneck, Trial
from rasterbatch.execution import resources
from rasterbatch.execution.context import Context, connected
from rasterbatch.execution.launch import Workers
from rasterbatch.execution.slice_totals import SliceTotals
from rasterbatch.job import Capacity, Job
from rasterbatch.options import Options
from rasterbatch.planning.worklist import WorkList
from rasterbatch.records.events import UnitFinished
from rasterbatch.records.record import Requests
from rasterbatch.records.recorder import requests_of
from rasterbatch.records.tally import Tally
from rasterbatch_workers.core.errors import BatchError, InputError, RunFailed
from rasterbatch_workers.core.meter import Usage
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.messages import UnitResult

_DEFAULT_SAMPLE = 5000
_TRIAL_S = 2.0
_FIRST_PER_PROCESS = 4
# A wave is as many units as are in flight together. A steady rate takes two to measure.
_LEAST_WAVES, _WAVES = 2, 3
_TRIALS_TO_COME = 6


class Tuning(TypedDict):
    """The result of `tune`."""

    trials: list[Trial]
    bottleneck: Bottleneck
    recommended: dict[str, int]
    sampled_units: int
    sample_too_small: bool
    """Whether the bottleneck and the recommendation are guesses. `warnings` then says why."""
    warnings: list[str]
    requests: Requests
    cost_usd: float


async def tune(options: Options) -> Tuning:
    """Return the trials and the recommended settings, having read at most `sample` units."""
    job = Job.from_options(options).without_cache()
    stated = _DEFAULT_SAMPLE if options.sample is None else options.sample
    most_units = parsing.whole_number("sample", stated, 1)
    async with connected(job) as context:
        prepared = await prepare(context)
        if not len(prepared.work):
            raise InputError("no object is left to read, so there is nothing to tune on")
        tuner = _Tuner(context, prepared, prepared.work.take(slice(most_units)))
        counts = _process_counts(job.capacity)
        for position, processes in enumerate(counts):
            await tuner.sweep(processes, share=max(1, processes) / max(1, sum(counts[position:])))
    if not tuner.trials:
        raise RunFailed(f"no object of the sample could be read, such as {tuner.error}")
    best, usage = trials.best_of(tuner.trials), context.budget.total()
    processes_used = {"processes": best["processes"]} if job.capacity.dask is None else {}
    doubt = trials.doubt_about(tuner.trials, tuner.cut_short)
    return Tuning(
        trials=tuner.trials,
        bottleneck=trials.bottleneck_of(tuner.trials),
        recommended={**processes_used, "concurrency": best["concurrency"]},
        sampled_units=tuner.used,
        sample_too_small=doubt is not None,
        warnings=[_too_small(doubt, most_units, len(prepared.work))] if doubt else [],
        requests=requests_of(usage),
        cost_usd=usage.cost_usd(job.prices),
    )


def _too_small(doubt: str, sample: int, units: int) -> str:
    larger = min(units, max(_DEFAULT_SAMPLE, 4 * sample))
    remedy = (
        f"tune again with --sample {larger}"
        if larger > sample
        else f"the job has only {units:,} unit(s) to do, so keep the default settings, "
        "or tune on a larger job of the same kind"
    )
    return f"the sample was too small to trust this result: {doubt}; {remedy}"


def _process_counts(capacity: Capacity) -> list[int]:
    if capacity.processes is not None or capacity.dask is not None:
        return [capacity.processes or 0]
    cores = resources.cores()
    return sorted({max(1, cores // 2), cores})


class _TrialSink:
    """A Sink that times the units of one trial, and discards their results."""

    full = False

    def __init__(self, work: WorkList) -> None:
        self.tally, self.usage = Tally(work.prefix_names), Usage()
        self._prefix_of = work.prefix_groups
        self.finished_s: list[float] = []
        self.reached = 0
        self._slices = SliceTotals()
        self.error: BatchError | None = None
        self._started = time.monotonic()

    def add(self, unit: Unit, result: UnitResult) -> None:
        self.usage.add(result.usage)
        if (whole := self._slices.add(result)) is None:
            return
        self.finished_s.append(time.monotonic() - self._started)
        self.tally.add(UnitFinished(unit, whole, int(self._prefix_of[unit.number])))
        self.reached = max(self.reached, result.number + 1)
        self.error = result.error or self.error


class _Tuner:
    """Runs trials on a sample. No unit is read twice, so caches cannot speed up a later trial."""

    def __init__(self, context: Context, prepared: Prepared, sample: WorkList) -> None:
        self._context, self._prepared, self._sample = context, prepared, sample
        self.trials: list[Trial] = []
        self.used = 0
        self.cut_short: set[int] = set()
        """The process counts whose units ran out while doubling the concurrency still helped."""
        self.error: BatchError | None = None

    async def sweep(self, processes: int, *, share: float) -> None:
        """Try one process count, on `share` of the units that are left."""
        left = len(self._sample) - self.used
        if not (units := min(left, max(2 * _FIRST_PER_PROCESS, int(left * share)))):
            return
        job = self._context.job
        job = replace(job, capacity=replace(job.capacity, processes=processes))
        context = replace(self._context, job=job)
        async with self._prepared.start_workers(context, self._sample, job.task) as workers:
            self.trials += await self._double_concurrency(workers, stop=self.used + units)

    async def _double_concurrency(self, workers: Workers, *, stop: int) -> list[Trial]:
        """Double the concurrency until that stops helping or the sample is used up to `stop`."""
        pool = workers.pool
        concurrency = min(_FIRST_PER_PROCESS * pool.expected, max(1, (stop - self.used) // 8))
        if stop - self.used > _LEAST_WAVES * concurrency:
            # Warm up first, so that starting workers and rasterizing fields are not measured.
            await self._run_trial(workers, concurrency, units=concurrency)
        series: list[Trial] = []
        while trial := await self._run_trial(
            workers, concurrency, units=_trial_size(stop - self.used, concurrency)
        ):
            logs.event("info", "trial_finished", **trial)
            series.append(trial)
            concurrency *= 2
            enough_units = stop - self.used >= _LEAST_WAVES * concurrency
            enough_memory = concurrency <= pool.resources.objects_each * pool.expected
            if not (enough_memory and trials.worth_doubling(series)):
                break
            if not enough_units:
                self.cut_short.add(trial["processes"])
                break
        return series

    async def _run_trial(self, workers: Workers, concurrency: int, *, units: int) -> Trial | None:
        """Return a trial on the next units, or None if none of them could be read."""
        work, pool = self._sample.take(slice(self.used, self.used + units)), workers.pool
        all_ready = pool.workers and len(pool.ready) == len(pool.workers)
        deadline = time.monotonic() + _TRIAL_S if all_ready else None
        cpu_before_s, sink = pool.measure(), _TrialSink(work)
        dispatcher = workers.dispatcher(work, sink, concurrency=concurrency, deadline=deadline)
        psutil.cpu_percent()  # Each call covers the time since the last.
        await dispatcher.run()
        cpu_s = pool.measure() - cpu_before_s
        self.used += sink.reached
        self.error = sink.error or self.error
        if not sink.tally.ok_units:
            return None
        rate = trials.steady_rate(sink.finished_s, dispatcher.concurrency)
        steady_s = len(sink.finished_s) / rate
        return Trial(
            processes=pool.resources.processes,
            concurrency=dispatcher.concurrency,
            units=sink.tally.ok_units,
            units_per_s=round(sink.tally.ok_units / steady_s, 2),
            bytes_per_s=round(sink.usage.bytes_read / steady_s),
            latency_s=sink.tally.latency_s(),
            requests=sink.usage.total_requests,
            throttles=sink.usage.throttles,
            cpu_share=round(min(1, cpu_s / steady_s / min(resources.cores(), pool.expected)), 2),
            machine_cpu_share=round(psutil.cpu_percent() / 100, 2),
            peak_memory_bytes=pool.peak_memory_bytes,
        )


def _trial_size(left: int, concurrency: int) -> int:
    return min(left, max(_WAVES * concurrency, left // _TRIALS_TO_COME))
