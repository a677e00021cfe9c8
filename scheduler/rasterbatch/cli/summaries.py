"""Formatting the results of the job commands as text for the terminal."""

from typing import TYPE_CHECKING

from rasterbatch.cli.text import counts, dollars, size, table
from rasterbatch.records.record import Reconciliation, Requests, RunRecord

if TYPE_CHECKING:
    from rasterbatch.commands.build import BuiltManifest
    from rasterbatch.commands.plan import Cost, Plan
    from rasterbatch.commands.tune import Tuning

_BASES = {
    "index": "the manifest's index (expect it within 5%)",
    "sample": "a sample of {sampled_units} units (expect it within 25%)",
    "none": "too small a sample, so this is the least that it can cost",
}
_ADVICE = {
    "cpu": "CPU: more cores or shards will help, more concurrency will not",
    "latency": "latency: throughput still rose with concurrency",
    "bandwidth": "bandwidth: the cores were idle, yet more requests brought no more bytes",
    "throttling": "throttling: the store sent SlowDown; spread keys over more prefixes",
}
_TRIAL_HEADER = (
    *("processes", "concurrency", "units/s", "read/s"),
    *("p50 ms", "p90 ms", "p99 ms", "throttles", "CPU", "memory"),
)


def of_run(record: RunRecord) -> str:
    discovery, saved = record["discovery"], record["discovery"]["saved_listing"]
    bound = "at least " if record["requests_are_lower_bound"] else ""
    path = discovery["path"] and _with_requests(discovery["path"], discovery["requests"])
    retries = f"{record['retries']:,} ({record['throttles']:,} throttled)"
    rows = [
        ("run", record["run_id"]),
        ("status", record["status"]),
        ("error", record["error"]),
        ("discovery", path or "not done"),
        ("fell back", discovery["fallback_reason"]),
        ("objects", counts(record["objects"])),
        ("opened by", record["opened"] and counts(record["opened"])),
        ("read by", record["read"] and counts(record["read"])),
        *(("values", f"{text} ({count:,} objects)") for text, count in record["values"].items()),
        ("rows", f"{record['rows']:,}"),
        *_unselected(record),
        ("requests", bound + _requests(record["requests"])),
        ("retries", record["retries"] and retries),
        ("bytes read", size(record["bytes_read"])),
        ("cost", bound + dollars(record["cost_usd"])),
        ("time", f"{record['timings']['wall_s']:.1f} s"),
        ("failures", record["failure_reasons"] and counts(record["failure_reasons"])),
        *(("warning", warning) for warning in record["warnings"]),
        ("next time", saved and f"add --manifest {saved} to skip the {discovery['path']}"),
    ]
    return table(row for row in rows if row[1])


def _unselected(record: RunRecord) -> list[tuple[str, str]]:
    if not (unselected := record.get("unselected")):
        return []
    held = {"object(s)": unselected["objects"], "field(s)": unselected["windows"]}
    which = " and ".join(f"{count:,} {name}" for name, count in held.items() if count)
    if not which:
        return []
    rows = f"the rows of {which} that this run did not select"
    again = unselected["recomputed_objects"]
    return [
        ("pruned", rows) if unselected["pruned"] else ("kept", f"{rows}; --prune removes them"),
        ("read again", f"{again:,} of those, for redrawn fields or new scenes" if again else ""),
    ]


def of_plan(plan: "Plan") -> str:
    loads = plan["prefixes"].values()
    spread = " to ".join(f"{load:,}" for load in sorted({min(loads), max(loads)})) if loads else "0"
    untouched = not plan["windows"] and plan["sampled_units"] > len(plan["failures"])
    left_out = {"done": plan["skipped"], "untouched": plan["unneeded"], "missing": plan["missing"]}
    rows = [
        ("discovery", plan["discovery"]["path"]),
        ("fell back", plan["discovery"]["fallback_reason"]),
        ("work", "{units:,} units, {objects:,} objects, {windows:,} windows".format_map(plan)),
        ("left out", any(left_out.values()) and counts(left_out)),
        ("prefixes", f"{len(loads)}, with {spread} units each"),
        ("would fail", _sampled_failures(plan)),
        ("warning", untouched and "no window touches a sampled raster; check their place and CRS"),
    ]
    forecast = [
        ("  requests", _requests(plan["requests"])),
        ("  bytes read", size(plan["bytes_read"])),
        ("  cost", dollars(plan["cost_usd"])),
        ("  based on", _BASES[plan["basis"]].format_map(plan)),
        ("  default GDAL", f"{_spending(plan['default_gdal'])} for one open per window"),
    ]
    return (
        f"{table(row for row in rows if row[1])}\n\n"
        f"The run would take:\n{table(forecast)}\n\n"
        f"Making this plan has cost {_spending(plan['spent'])}, which is not counted above."
    )


def _sampled_failures(plan: "Plan") -> str | None:
    if not (failures := plan["failures"]):
        return None
    example = "{uri}: {message}".format_map(failures[0]).partition("\n")[0]
    return f"{len(failures):,} of {plan['sampled_units']:,} sampled units, such as {example}"


def of_tuning(tuning: "Tuning") -> str:
    trials = [
        (
            trial["processes"],
            trial["concurrency"],
            f"{trial['units_per_s']:.1f}",
            size(trial["bytes_per_s"]),
            *(round(seconds * 1000) for seconds in trial["latency_s"].values()),
            trial["throttles"],
            f"{trial['cpu_share']:.0%}",
            size(trial["peak_memory_bytes"]),
        )
        for trial in tuning["trials"]
    ]
    flags = (f"--{name} {value}" for name, value in tuning["recommended"].items())
    conclusion = [
        ("bottleneck", _ADVICE[tuning["bottleneck"]]),
        ("recommended", " ".join(flags)),
        ("this tuning", f"{tuning['sampled_units']:,} units, {_spending(tuning)}"),
        *(("warning", warning) for warning in tuning["warnings"]),
    ]
    return f"{table([_TRIAL_HEADER, *trials])}\n\n{table(conclusion)}"


def of_manifest(built: "BuiltManifest") -> str:
    rows = [
        ("manifest", f"{built['uri']} (level {built['level']})"),
        ("objects", f"{built['objects']:,} ({built['opened']:,} opened)"),
        ("cost", _spending(built)),
    ]
    return table(rows)


def of_differences(found: Reconciliation) -> str:
    kinds = {
        "only in listing": found["only_in_listing"],
        "only in manifest": found["only_in_manifest"],
        "changed": found["changed"],
    }
    rows = [(kind, uri) for kind, uris in kinds.items() for uri in uris]
    totals = counts({kind: len(uris) for kind, uris in kinds.items()})
    return f"{table(rows)}\n\n{totals}" if rows else "The manifest matches the listing."


def _requests(requests: Requests) -> str:
    return counts(requests, upper=True)


def _with_requests(text: str, requests: Requests) -> str:
    return f"{text} ({_requests(requests) if any(requests.values()) else 'no requests'})"


def _spending(result: "Cost | Tuning | BuiltManifest") -> str:
    return _with_requests(dollars(result["cost_usd"]), result["requests"])
