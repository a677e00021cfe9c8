"""The commands on past runs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, get_args

import click

import rasterbatch
from rasterbatch.cli import summaries
from rasterbatch.cli.console import json_flag, report
from rasterbatch.cli.stores import store_command
from rasterbatch.cli.text import counts, dollars, duration, number, table
from rasterbatch.records.record import Status
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import normalise

if TYPE_CHECKING:
    from rasterbatch import S3Options
    from rasterbatch.records.comparison import Comparison, Difference
    from rasterbatch.records.history import ListedRun
    from rasterbatch.records.totals import Total

_locations = click.argument("locations", metavar="LOCATION...", nargs=-1, required=True)


@click.group()
def runs() -> None:
    """Show, compare and export past runs.

    A LOCATION is an output folder or one record's .json file, as a path or any fsspec URL.
    """


@store_command
@_locations
@click.option(
    "--discovery", type=click.Choice(["manifest", "listing", "search"]), help="Only by this path."
)
@click.option("--status", type=click.Choice(get_args(Status)), help="Only with this status.")
@click.option("--since", metavar="DATE", help="Only started from this date or time on (UTC).")
@click.option("--until", metavar="DATE", help="Only started up to and including this one.")
@json_flag
def list_(s3: "S3Options", locations: tuple[str, ...], as_json: bool, **filters: str) -> None:
    """List the runs in output folders, oldest first.

    \b
    rasterbatch runs list results/* --discovery listing --since 2026-06-01
    """
    report(lambda: rasterbatch.list_runs(*locations, s3=s3, **filters), as_json, _of_runs)


@store_command
@click.argument("location")
@json_flag
def show(s3: "S3Options", location: str, as_json: bool) -> None:
    """Show a record, or the latest run in an output folder.

    For a sharded job, the latest record of each shard is added up and absent shards are named.
    """
    report(lambda: rasterbatch.show_run(location, s3=s3), as_json, _of_total)


@store_command
@click.argument("before")
@click.argument("after", required=False)
@json_flag
def compare(s3: "S3Options", before: str, after: str | None, as_json: bool) -> None:
    """Say what the run AFTER saved over the run BEFORE, in requests, cost and time.

    Each is an output folder or a record. Given one folder, this compares its latest run by listing
    or search with its latest by manifest, or else its last two runs. Totals are compared only if
    both runs did the same work.
    """
    report(lambda: rasterbatch.compare_runs(before, after, s3=s3), as_json, _of_comparison)


@store_command
@click.argument("location")
@click.option("--out", metavar="URI", default="report.html", help="Default: report.html.")
@json_flag
def report_(s3: "S3Options", location: str, out: str, as_json: bool) -> None:
    """Write a run as one HTML page that needs no script and no network.

    LOCATION is a record or an output folder, whose latest run or shards are taken. For a folder,
    the page also shows the clear share by date and the fields with no value.
    """

    def write() -> dict[str, str]:
        rasterbatch.run_report(location, out=out, s3=s3)
        return {"report": redact(normalise(out))}

    report(write, as_json, lambda written: written["report"])


@store_command
@_locations
@json_flag
def metrics(s3: "S3Options", locations: tuple[str, ...], as_json: bool) -> None:
    """Print each output folder's latest run in the Prometheus text format."""
    from rasterbatch.records.history import run_samples
    from rasterbatch.records.metrics import exposition

    if as_json:
        report(lambda: run_samples(*locations, s3=s3), as_json, exposition)
    else:
        # Bypass `report`, whose escaping for terminals would corrupt the Prometheus format.
        click.echo(rasterbatch.run_metrics(*locations, s3=s3), nl=False)


runs.add_command(list_, "list")
runs.add_command(show)
runs.add_command(compare)
runs.add_command(report_, "report")
runs.add_command(metrics)


def _of_runs(listed: "list[ListedRun]") -> str:
    header = "run", "status", "discovery", "shard", "read", "requests", "cost", "time", "in"
    rows = [
        (
            run["run_id"],
            run["status"],
            run["discovery"]["path"] or "-",
            "{}/{}".format(*run["shard"]),
            number(run["objects"]["ok"]),
            counts(run["requests"], upper=True),
            dollars(run["cost_usd"]),
            duration(run["timings"]["wall_s"]),
            run["record_uri"].rpartition("/")[0].removesuffix("/_runs"),
        )
        for run in listed
    ]
    return table([header, *rows]) if rows else "No run matches."


def _of_total(total: "Total") -> str:
    if "shards" not in total:
        return summaries.of_run(total)
    shards = total["shards"]
    rows = [
        *((run["index"], run["status"], run["run_id"]) for run in shards["runs"]),
        *((index, "absent", "") for index in shards["absent"]),
    ]
    named = total.copy()
    named["run_id"] = f"{len(shards['runs'])} of {shards['count']} shards, added up"
    return f"{summaries.of_run(named)}\n\n{table([('shard', 'status', 'run'), *sorted(rows)])}"


def _of_comparison(comparison: "Comparison") -> str:
    sides = {"before": comparison["before"], "after": comparison["after"]}
    parts: Mapping[str, Difference | None] = {
        "discovery": comparison["discovery"],
        "whole run": comparison["whole_run"],
        "reading 1,000 objects": None
        if comparison["same_work"]
        else comparison["reading_per_1000_objects"],
    }
    heading = table(
        (name, side["run_id"], side["status"], f"by {side['discovery'] or 'nothing'}")
        for name, side in sides.items()
    )
    tables = [_of_difference(title, part) for title, part in parts.items() if part]
    return "\n\n".join([heading, *tables, *(f"Note: {note}." for note in comparison["notes"])])


def _of_difference(title: str, difference: "Difference") -> str:
    columns = difference["before"], difference["after"], difference["saved"]
    kinds = [kind for kind in columns[0]["requests"] if any(c["requests"][kind] for c in columns)]
    return table(
        [
            (title, "before", "after", "saved"),
            *((kind.upper(), *(number(c["requests"][kind]) for c in columns)) for kind in kinds),
            ("cost", *(dollars(column["cost_usd"]) for column in columns)),
            ("time", *(duration(column["seconds"]) for column in columns)),
        ]
    )
