"""The results of the job commands, for people."""

from typing import TYPE_CHECKING

from rasterbatch.cli.text import counts, dollars, size, table
from rasterbatch.records.record import Reconciliation, RunRecord

if TYPE_CHECKING:
    from rasterbatch.commands.build import BuiltManifest
    from rasterbatch.commands.plan import Plan
    from rasterbatch.commands.tune import Tuning

_BASES = {
    "index": "the manifest's index (expect it within 5%)",
    "sample": "a sample of {sampled_units} units (expect it within 25%)",
    "none": "no sample, so this is the least that it can cost",
}
_ADVICE = {
    "cpu": "CPU: more cores or shards will help, more concurrency will not",
    "latency": "latency: throughput still rose with concurrency; try a larger --sample or more --memory",
    "bandwidth": "bandwidth: the cores were idle, yet more requests brought no more bytes",
    "throttling": "throttling: the store sent SlowDown; spread keys over more prefixes",
}


def of_run(record: RunRecord) -> str:
    discovery, bound = (
        record["discovery"],
        "at least " if record["requests_are_lower_bound"] else "",
    )
    path = (
        f"{discovery['path']} ({counts(discovery['requests'], upper=True)})"
        if discovery["path"]
        else "not done"
    )
    saved = discovery["saved_listing"]
    rows = [
        ("run", record["run_id"]),
        ("status", record["status"]),
        ("error", record["error"]),
        ("discovery", path),
        ("fell back", discovery["fallback_reason"]),
        ("objects", counts(record["objects"])),
        ("opened by", record["opened"] and counts(record["opened"])),
        ("read by", record["read"] and counts(record["read"])),
        ("rows", f"{record['rows']:,}"),
        ("requests", bound + counts(record["requests"], upper=True)),
        (
            "retries",
            record["retries"] and f"{record['retries']:,} ({record['throttles']:,} throttled)",
        ),
        ("bytes read", size(record["bytes_read"])),
        ("cost", bound + dollars(record["cost_usd"])),
        ("time", f"{record['timings']['wall_s']:.1f} s"),
        ("failures", record["failure_reasons"] and counts(record["failure_reasons"])),
        *(("warning", warning) for warning in record["warnings"]),
        ("next time", saved and f"add --manifest {saved} to skip the listing"),
    ]
    return table(row for row in rows if row[1])


def of_plan(plan: "Plan") -> str:
    loads, plain = plan["prefixes"].values(), plan["default_gdal"]
    left_out = {
        "already done": plan["skipped"],
        "untouched": plan["unneeded"],
        "missing": plan["missing"],
    }
    return table(
        [
            ("discovery", plan["discovery"]["path"]),
            (
                "work",
                f"{plan['units']:,} units, {plan['objects']:,} objects, {plan['windows']:,} windows",
            ),
            ("left out", counts(left_out)),
            (
                "prefixes",
                f"{len(loads)}, with {min(loads, default=0):,} to {max(loads, default=0):,} units each",
            ),
            ("requests", counts(plan["requests"], upper=True)),
            ("bytes read", size(plan["bytes_read"])),
            ("cost", dollars(plan["cost_usd"])),
            ("based on", _BASES[plan["basis"]].format_map(plan)),
            (
                "default GDAL",
                f"{dollars(plain['cost_usd'])} ({counts(plain['requests'], upper=True)}) for one open per window",
            ),
            (
                "this plan",
                f"{dollars(plan['spent']['cost_usd'])} ({counts(plan['spent']['requests'], upper=True)})",
            ),
        ]
    )


def of_tuning(tuning: "Tuning") -> str:
    header = (
        "processes",
        "concurrency",
        "units/s",
        "read/s",
        "p50 ms",
        "p90 ms",
        "p99 ms",
        "throttles",
        "CPU",
        "memory",
    )
    rows = [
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
    summary = [
        ("bottleneck", _ADVICE[tuning["bottleneck"]]),
        (
            "recommended",
            " ".join(f"--{name} {value}" for name, value in tuning["recommended"].items()),
        ),
        ("this tuning", f"{tuning['sampled_units']:,} units, {dollars(tuning['cost_usd'])}"),
    ]
    return f"{table([header, *rows])}\n\n{table(summary)}"


def of_manifest(built: "BuiltManifest") -> str:
    return table(
        [
            ("manifest", f"{built['uri']} (level {built['level']})"),
            ("objects", f"{built['objects']:,} ({built['opened']:,} opened)"),
            ("requests", f"{counts(built['requests'], upper=True)} ({dollars(built['cost_usd'])})"),
        ]
    )


def of_differences(found: Reconciliation) -> str:
    kinds = {
        "only in listing": found["only_in_listing"],
        "only in manifest": found["only_in_manifest"],
        "changed": found["changed"],
    }
    rows = [(kind, uri) for kind, uris in kinds.items() for uri in uris]
    totals = counts({kind: len(uris) for kind, uris in kinds.items()})
    return f"{table(rows)}\n\n{totals}" if rows else "The manifest matches the listing."
