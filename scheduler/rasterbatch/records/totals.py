"""Adding up the records of a job's shards."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

from rasterbatch.records.decoding import started_at
from rasterbatch.records.record import RunRecord, Status, TimelinePoint

_WORST_FIRST = ("error", "failed", "over_budget", "interrupted", "unfinished", "ok")
_SUMMED = (
    *("requests", "phases", "objects", "rows", "bytes_read", "retries", "throttles", "cost_usd"),
    *("opened", "read", "values", "with_sidecars", "failure_reasons"),
)
_NOTHING_IN_FLIGHT = {"in_flight": 0, "concurrency": 0}


class ShardRun(TypedDict):
    index: int
    run_id: str
    status: Status


class Shards(TypedDict):
    count: int
    absent: list[int]
    runs: list[ShardRun]


class Total(RunRecord):
    """A single run record, or the sum of several shards' records if `shards` is present."""

    shards: NotRequired[Shards]


def add_up(records: Sequence[RunRecord]) -> Total:
    """Return the sum of one record per shard, taking what cannot be summed from the newest.

    The status is the worst of any shard, and at best `unfinished` while a shard is absent. The wall
    time is the time during which at least one shard ran. Latency, memory and each stage's time are
    the highest of any shard.
    """
    newest, count = max(records, key=started_at), records[0]["shard"][1]
    absent = sorted(set(range(count)) - {record["shard"][0] for record in records})
    statuses = [record["status"] for record in records] + (["unfinished"] if absent else [])
    starts_s = _starts_s(records)
    total = cast("Total", newest | _sums([_summed_fields(record) for record in records]))
    total["status"] = min(statuses, key=_WORST_FIRST.index)
    errors = [f"shard {r['shard'][0]}: {r['error']}" for r in records if r["error"]]
    total["error"] = "; ".join(errors) or None
    total["requests_are_lower_bound"] = any(r["requests_are_lower_bound"] for r in records)
    total["timings"] = {
        "started_at": min(map(started_at, records)).isoformat(),
        "updated_at": max(record["timings"]["updated_at"] for record in records),
        "wall_s": max(starts_s[r["run_id"]] + r["timings"]["wall_s"] for r in records),
        "stages_s": _highest([record["timings"]["stages_s"] for record in records]),
    }
    total["discovery"] = newest["discovery"].copy()
    total["discovery"]["requests"] = _sums([r["discovery"]["requests"] for r in records])
    total["latency_s"] = _highest([record["latency_s"] for record in records])
    total["peak_memory_bytes"] = max(record["peak_memory_bytes"] for record in records)
    total["timeline"] = _timeline(records, starts_s)
    loads = _sums({p["prefix"]: p} for record in records for p in record["prefixes"])
    total["prefixes"] = list(loads.values())
    slowest = [slow for record in records for slow in record["slowest"]]
    total["slowest"] = sorted(slowest, key=lambda slow: -slow["seconds"])
    total["failures"] = [failure for record in records for failure in record["failures"]]
    total["stale"] = [uri for record in records for uri in record["stale"]]
    total["warnings"] = list(dict.fromkeys(text for r in records for text in r["warnings"]))
    if unselected := [record["unselected"] for record in records if "unselected" in record]:
        # Each shard counts its own objects, but all of them count the same windows.
        total["unselected"] = _sums(unselected) | {
            "windows": max(each["windows"] for each in unselected),
            "pruned": all(each["pruned"] for each in unselected),
        }
    runs = [ShardRun(index=r["shard"][0], run_id=r["run_id"], status=r["status"]) for r in records]
    total["shards"] = Shards(count=count, absent=absent, runs=runs)
    return total


def _summed_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: record[key] for key in _SUMMED}


def _sums(mappings: Iterable[Mapping[str, Any]]) -> Any:
    """Add the numbers key by key, at any depth; of other values, keep the last."""
    total: dict[str, Any] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            if isinstance(value, Mapping):
                total[key] = _sums([total.get(key, {}), value])
            else:
                total[key] = total.get(key, 0) + value if isinstance(value, int | float) else value
    return total


def _highest(mappings: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {key: max(each.get(key, 0) for each in mappings) for one in mappings for key in one}


def _starts_s(records: Sequence[RunRecord]) -> dict[str, float]:
    """Return each run's start in seconds after the first, not counting time when no shard ran."""
    starts_s: dict[str, float] = {}
    idle_s = busy_until_s = 0.0
    origin = min(map(started_at, records))
    for record in sorted(records, key=started_at):
        start_s = (started_at(record) - origin).total_seconds()
        idle_s += max(0, start_s - busy_until_s)
        busy_until_s = max(busy_until_s, start_s + record["timings"]["wall_s"])
        starts_s[record["run_id"]] = round(start_s - idle_s, 3)
    return starts_s


def _timeline(records: Sequence[RunRecord], starts_s: Mapping[str, float]) -> list[TimelinePoint]:
    changes: list[tuple[float, dict[str, float]]] = []
    for record in records:
        points = [cast("dict[str, float]", point) for point in record["timeline"]]
        before: dict[str, float] = {}
        # A shard that has ended keeps its totals, but holds nothing in flight.
        for point in points + [last | _NOTHING_IN_FLIGHT for last in points[-1:]]:
            change = {key: point[key] - before.get(key, 0) for key in TimelinePoint.__annotations__}
            changes.append((round(starts_s[record["run_id"]] + point["at_s"], 3), change))
            before = point
    timeline: list[TimelinePoint] = []
    for at_s, change in sorted(changes, key=lambda each: each[0]):
        timeline.append(_sums([*timeline[-1:], change]) | {"at_s": at_s})
    return timeline
