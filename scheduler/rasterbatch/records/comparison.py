"""What one run saved over another."""

from collections.abc import Iterable
from typing import TypedDict, cast

from rasterbatch.records.record import Phase, RunRecord
from rasterbatch_workers.core.meter import KINDS

# Finding objects includes the "checks" phase, because a run from a manifest also pays for probing
# for sidecars.
_DISCOVERY_PHASES = ("discovery", "checks")


class Spending(TypedDict):
    requests: dict[str, float]
    cost_usd: float
    seconds: float


class Difference(TypedDict):
    before: Spending
    after: Spending
    saved: Spending
    """Negative where the later run spent more."""


class Side(TypedDict):
    """A summary of one of the two runs being compared."""

    run_id: str
    status: str
    discovery: str | None
    objects_found: int
    objects_read: int
    rows: int


class Comparison(TypedDict):
    """The requests, cost and time of two runs, and what the second saved."""

    before: Side
    after: Side
    same_work: bool
    discovery: Difference
    """Finding and checking the objects, which does not depend on how many were then read."""
    whole_run: Difference | None
    """None unless both did the same work."""
    reading_per_1000_objects: Difference | None
    """None if either read nothing."""
    notes: list[str]


def compare(before: RunRecord, after: RunRecord) -> Comparison:
    """Return what `after` saved, never counting work that it left undone as a saving."""
    first, second = _side(before), _side(after)
    read = first["objects_read"], second["objects_read"]
    found = first["objects_found"], second["objects_found"]
    same_work = read[0] == read[1] and first["rows"] == second["rows"]
    notes = {
        f"the runs read {read[0]:,} and {read[1]:,} objects for {first['rows']:,} and "
        f"{second['rows']:,} rows, so their totals are not compared": not same_work,
        f"discovery found {found[0]:,} objects before and {found[1]:,} after": found[0] != found[1],
        "the runs were costed at different prices": before["prices"] != after["prices"],
        "a run was cut short, so its counts are a lower bound": any(
            record["requests_are_lower_bound"] for record in (before, after)
        ),
    }
    return Comparison(
        before=first,
        after=second,
        same_work=same_work,
        discovery=_difference(_discovery(before), _discovery(after)),
        whole_run=_difference(_whole(before), _whole(after)) if same_work else None,
        reading_per_1000_objects=(
            _difference(_reading(before), _reading(after)) if all(read) else None
        ),
        notes=[note for note, applies in notes.items() if applies],
    )


def _side(record: RunRecord) -> Side:
    return Side(
        run_id=record["run_id"],
        status=record["status"],
        discovery=record["discovery"]["path"],
        objects_found=record["discovery"]["objects"],
        objects_read=record["objects"]["ok"],
        rows=record["rows"],
    )


def _whole(record: RunRecord) -> Spending:
    return _spending(record, record["phases"], record["timings"]["wall_s"])


def _discovery(record: RunRecord) -> Spending:
    return _spending(record, _DISCOVERY_PHASES, record["timings"]["stages_s"].get("discovery", 0))


def _reading(record: RunRecord) -> Spending:
    seconds = record["timings"]["stages_s"].get("reading", 0)
    return _spending(record, ["reading"], seconds, scale=1000 / record["objects"]["ok"])


def _spending(
    record: RunRecord, names: Iterable[str], seconds: float, scale: float = 1
) -> Spending:
    phases: list[Phase] = [record["phases"][name] for name in names if name in record["phases"]]
    requests = [cast("dict[str, int]", phase["requests"]) for phase in phases]
    return Spending(
        requests={kind: scale * sum(each[kind] for each in requests) for kind in KINDS},
        cost_usd=scale * sum(phase["cost_usd"] for phase in phases),
        seconds=scale * seconds,
    )


def _difference(before: Spending, after: Spending) -> Difference:
    saved = Spending(
        requests={kind: before["requests"][kind] - after["requests"][kind] for kind in KINDS},
        cost_usd=before["cost_usd"] - after["cost_usd"],
        seconds=round(before["seconds"] - after["seconds"], 3),
    )
    return Difference(before=before, after=after, saved=saved)
