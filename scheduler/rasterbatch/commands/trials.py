"""Comparing the trials of `tune`: their throughput, the best trial, and the bottleneck."""

from collections.abc import Container, Sequence
from statistics import fmean
from typing import Literal, TypedDict

Bottleneck = Literal["cpu", "latency", "bandwidth", "throttling"]
_WORTHWHILE_GAIN = 1.05
_CLEAR_GAIN = 1.2
_NEAR_BEST = 0.92
_THROTTLED_SHARE = 0.01
_BUSY_SHARE = 0.8
_LEAST_TRIAL_S = 0.2


class Trial(TypedDict):
    """The measurements at one setting of processes and concurrency."""

    processes: int
    concurrency: int
    units: int
    units_per_s: float
    bytes_per_s: float
    latency_s: dict[str, float]
    requests: int
    throttles: int
    cpu_share: float
    """The busy fraction of the cores that the trial's processes could use."""
    machine_cpu_share: float
    """The busy fraction of all the machine's cores, other programs included."""
    peak_memory_bytes: int


def steady_rate(finished_s: Sequence[float], concurrency: int) -> float:
    """Return units per second, given each unit's finish time since the start, sorted.

    The rate is measured between the mean finish times of the first and the last `concurrency`
    units. Dividing by the whole time would penalise a high concurrency for its longer ramp-up and
    drain.
    """
    if len(finished_s) >= 2 * concurrency:
        between_s = fmean(finished_s[-concurrency:]) - fmean(finished_s[:concurrency])
        if between_s > 0:
            return (len(finished_s) - concurrency) / between_s
    return len(finished_s) / finished_s[-1]


def worth_doubling(series: Sequence[Trial]) -> bool:
    """Return whether to double the concurrency again, given trials at rising concurrency."""
    return not _throttled(series[-1]) and _gained(series, _WORTHWHILE_GAIN)


def best_of(trials: Sequence[Trial]) -> Trial:
    """Return the smallest setting that is nearly as fast as any, and if possible unthrottled."""
    unthrottled = [trial for trial in trials if not _throttled(trial)] or trials
    fastest = max(trial["units_per_s"] for trial in unthrottled)
    good = (trial for trial in unthrottled if trial["units_per_s"] >= _NEAR_BEST * fastest)
    return min(good, key=lambda trial: (trial["processes"], trial["concurrency"]))


def bottleneck_of(trials: Sequence[Trial]) -> Bottleneck:
    """Return what stops the best process count from going faster."""
    if any(map(_throttled, trials)):
        return "throttling"
    best = best_of(trials)
    series = [trial for trial in trials if trial["processes"] == best["processes"]]
    if not best["requests"] or any(trial["cpu_share"] >= _BUSY_SHARE for trial in series):
        return "cpu"
    if _gained(series, _CLEAR_GAIN):
        return "latency"
    # More concurrency no longer helps, so the limit is either the CPU or the network.
    return "cpu" if series[-1]["machine_cpu_share"] >= _BUSY_SHARE else "bandwidth"


def doubt_about(trials: Sequence[Trial], cut_short: Container[int]) -> str | None:
    """Return why the trials are too few or too small to rely on, if they are.

    `cut_short` has the process counts whose units ran out while more trials were called for.
    """
    best = best_of(trials)
    if best["processes"] in cut_short:
        return "it ran out before higher concurrency could be tried"
    if best["units"] < 2 * best["concurrency"] or (
        best["units"] < _LEAST_TRIAL_S * best["units_per_s"]
    ):
        return f"the best trial, of {best['units']:,} unit(s), was too short to reach a steady rate"
    return None


def _throttled(trial: Trial) -> bool:
    return trial["throttles"] > _THROTTLED_SHARE * trial["requests"]


def _gained(series: Sequence[Trial], factor: float) -> bool:
    return len(series) < 2 or series[-1]["units_per_s"] >= factor * series[-2]["units_per_s"]
