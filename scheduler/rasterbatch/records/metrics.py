"""Records in the Prometheus text format."""

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict, get_args

from rasterbatch.records.decoding import started_at
from rasterbatch.records.record import Status
from rasterbatch.records.totals import Total

_HELP = {
    "status": "1 for the status of the latest run, else 0.",
    "start_time_seconds": "When it started, in Unix time.",
    "duration_seconds": "How long it ran.",
    "requests": "Requests that reached a remote store.",
    "objects": "Objects by outcome; unchecked is part of skipped, and stale part of ok.",
    "failures": "Objects that are not done, by reason.",
    "rows": "Rows written.",
    "read_bytes": "Bytes read from remote stores.",
    "retries": "Requests that were repeated.",
    "throttles": "Requests that the store throttled.",
    "cost_usd": "What the requests cost, in US dollars.",
    "peak_memory_bytes": "The most memory in use at once.",
    "absent_shards": "Shards that have left no record.",
    "listed": "1 if the objects were found by listing.",
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_PREFIX = "rasterbatch_run_"


class Sample(TypedDict):
    """One value of a Prometheus gauge."""

    name: str
    labels: dict[str, str]
    value: float


def samples(runs: Mapping[str, Total]) -> list[Sample]:
    """Return the gauges of `runs`, whose keys become the `folder` label."""
    return [
        Sample(name=_PREFIX + name, labels={"folder": folder, **labels}, value=value)
        for folder, run in runs.items()
        for name, labels, value in _gauge_values(run)
    ]


def exposition(gauges: list[Sample]) -> str:
    """Return the text that Prometheus scrapes, in which each metric's lines stand together."""
    lines = []
    for short_name, about in _HELP.items():
        name = _PREFIX + short_name
        lines += [f"# HELP {name} {about}", f"# TYPE {name} gauge"]
        lines += [_line(sample) for sample in gauges if sample["name"] == name]
    return "\n".join(lines) + "\n"


def _line(sample: Sample) -> str:
    labels = ",".join(
        f'{key}="{text.translate(_ESCAPES)}"' for key, text in sample["labels"].items()
    )
    return f"{sample['name']}{{{labels}}} {sample['value']}"


def _gauge_values(run: Total) -> Iterator[tuple[str, dict[str, str], Any]]:
    for status in get_args(Status):
        yield "status", {"status": status}, int(status == run["status"])
    for name, phase in run["phases"].items():
        for kind, count in phase["requests"].items():
            yield "requests", {"phase": name, "kind": kind}, count
    for result, count in run["objects"].items():
        yield "objects", {"outcome": result}, count
    for reason, count in run["failure_reasons"].items():
        yield "failures", {"reason": reason}, count
    plain = {
        "start_time_seconds": started_at(run).timestamp(),
        "duration_seconds": run["timings"]["wall_s"],
        "rows": run["rows"],
        "read_bytes": run["bytes_read"],
        "retries": run["retries"],
        "throttles": run["throttles"],
        "cost_usd": run["cost_usd"],
        "peak_memory_bytes": run["peak_memory_bytes"],
        "absent_shards": len(run["shards"]["absent"]) if "shards" in run else 0,
        "listed": int(run["discovery"]["path"] == "listing"),
    }
    for name, value in plain.items():
        yield name, {}, value
