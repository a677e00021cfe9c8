"""The geometry of a report's charts. Coordinates are percentages, from the top left."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal

from rasterbatch.records import formatting
from rasterbatch.records.record import TimelinePoint

Points = Sequence[tuple[float, float]]
_MAX_STEPS = 60
_TICKS = (0, 0.5, 1)
_NARROWEST_BAR, _WIDEST_BAR = 0.1, 4.0


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    lines: dict[str, str]
    """The `points` of an SVG polyline, by the line's name."""
    x_labels: list[str]
    y_labels: list[str]


@dataclass(frozen=True, slots=True)
class Calendar:
    """An axis of dates."""

    places: list[tuple[float, float]]
    """The left edge and the width of each date's bar."""
    labels: list[date]


def calendar(dates: Sequence[date]) -> Calendar:
    """Return an axis for distinct, ascending dates, on which gaps in time show as gaps."""
    if len(dates) < 2:
        return Calendar([(50 - _WIDEST_BAR / 2, _WIDEST_BAR)] * len(dates), list(dates))
    offsets = [(day - dates[0]).days for day in dates]
    span = offsets[-1]
    step = min(later - earlier for earlier, later in itertools.pairwise(offsets))
    width = min(_WIDEST_BAR, max(_NARROWEST_BAR, 80 * step / (span + step)))
    return Calendar(
        [(round((100 - width) * offset / span, 3), round(width, 3)) for offset in offsets],
        sorted({dates[0] + timedelta(round(span * tick)) for tick in _TICKS}),
    )


def over_time(timeline: Sequence[TimelinePoint]) -> list[Chart]:
    """Return the charts of a run, or none if it was too brief to have any."""
    if not timeline or timeline[-1]["at_s"] <= timeline[0]["at_s"]:
        return []
    span_s = timeline[0]["at_s"], timeline[-1]["at_s"]
    requests = {"sent": _rates(timeline, "requests"), "throttled": _rates(timeline, "throttles")}
    levels = {
        "in flight": [(point["at_s"], point["in_flight"]) for point in timeline],
        "allowed": [(point["at_s"], point["concurrency"]) for point in timeline],
    }
    return [
        _chart("Objects per second", {"done": _rates(timeline, "objects")}, span_s),
        _chart(
            "Bytes per second", {"read": _rates(timeline, "bytes_read")}, span_s, formatting.size
        ),
        _chart("Requests per second", requests, span_s),
        _chart("Concurrency, in units", levels, span_s),
    ]


def _rates(
    timeline: Sequence[TimelinePoint],
    key: Literal["objects", "requests", "bytes_read", "throttles"],
) -> Points:
    """Return a running total's rate as a step line, over intervals long enough to smooth it."""
    last = timeline[-1]
    min_step_s = (last["at_s"] - timeline[0]["at_s"]) / _MAX_STEPS
    kept = [timeline[0]]
    for point in timeline:
        if min(point["at_s"] - kept[-1]["at_s"], last["at_s"] - point["at_s"]) >= min_step_s:
            kept.append(point)
    return [
        (end["at_s"], (after[key] - before[key]) / (after["at_s"] - before["at_s"]))
        for before, after in itertools.pairwise([*kept, last])
        for end in (before, after)
    ]


def _chart(
    title: str,
    series: Mapping[str, Points],
    span_s: tuple[float, float],
    label: Callable[[float], str] = formatting.number,
) -> Chart:
    start_s, length_s = span_s[0], span_s[1] - span_s[0]
    top = _round_up(max(value for points in series.values() for _, value in points))
    lines = {
        name: " ".join(
            f"{100 * (at_s - start_s) / length_s:.2f},{100 - 100 * value / top:.2f}"
            for at_s, value in points
        )
        for name, points in series.items()
    }
    return Chart(
        title,
        lines,
        x_labels=[formatting.duration(start_s + length_s * tick) for tick in _TICKS],
        y_labels=[label(top * tick) for tick in reversed(_TICKS)],
    )


def _round_up(value: float) -> float:
    """Return the top of an axis: a round number whose half is round too."""
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * unit >= value)
