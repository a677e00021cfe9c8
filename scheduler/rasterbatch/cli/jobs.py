"""The commands that take a job: run, plan, tune and manifest."""

import contextlib
import json
import sys
from typing import Any

import click

import rasterbatch
from rasterbatch.cli import summaries
from rasterbatch.cli.console import configure_logging, json_flag, report
from rasterbatch.cli.flags import job_command
from rasterbatch.jobfiles import update_job
from rasterbatch.options import Options

_JOB = ("inputs", "windows", "task", "store", "reading", "limits")
_SELECTION = ("source", "manifest", "glob", "template", "start", "end", "store", "limits")


@job_command(*_JOB, "run", "out")
@json_flag
def run(options: dict[str, Any], as_json: bool) -> None:
    """Compute a task on every window of every raster under SOURCE.

    Writes results/, failures/ and a record in _runs/ under --out. Running it again does only what
    is missing, failed, new or changed.

    \b
    rasterbatch run s3://bucket/ndvi --fields farms.gpkg --id-column name --out results
    """
    from rasterbatch.execution.processes import WorkerProcess

    # Start one worker early, so that its imports overlap with those of this process.
    skip_prestart = (
        options.get("dask") or options.get("memory") or str(options.get("processes")) == "0"
    )
    with contextlib.nullcontext() if skip_prestart else WorkerProcess() as prestarted:
        from rasterbatch.blocking import block_on
        from rasterbatch.cli.progress import progress
        from rasterbatch.commands import run as command

        def call() -> rasterbatch.RunRecord:
            with progress() as observer:
                return block_on(command.run(Options(**options), observer, prestarted))

        report(call, as_json, summaries.of_run)


@job_command(*_JOB, "shard", "sample", "out")
@click.option(
    "--list",
    "as_list",
    is_flag=True,
    help="Print one JSON line per unit, in order, and open nothing.",
)
@json_flag
def plan(options: dict[str, Any], as_list: bool, as_json: bool) -> None:
    """Say what a run would read and cost, without decoding a pixel.

    With --out, what that folder already holds is left out.
    """
    if not as_list:
        report(lambda: rasterbatch.plan(**options), as_json, summaries.of_plan)
        return
    configure_logging()
    units = rasterbatch.list_units(**options)
    if as_json:
        click.echo(json.dumps(list(units), indent=2))
    else:
        sys.stdout.writelines(json.dumps(unit) + "\n" for unit in units)


@job_command(*_JOB, "shard", "sample", "out")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True),
    help="Write the recommended settings into this local TOML job file.",
)
@json_flag
def tune(options: dict[str, Any], save: str | None, as_json: bool) -> None:
    """Try settings on a sample of the job, name its bottleneck, and recommend the best.

    It writes no results. With --out, objects that are done there are left out of the sample.
    """
    tuning = report(lambda: rasterbatch.tune(**options), as_json, summaries.of_tuning)
    if save:
        update_job(save, tuning["recommended"])


@click.group()
def manifest() -> None:
    """Build and check manifests, which save runs from listing."""


@job_command(
    *_SELECTION,
    *("stac", "collection", "filter", "allow_empty", "fields", "layer", "fields_crs"),
    "assets",
    "level",
    "concurrency",
    "processes",
    "memory",
    "probe_sidecars",
    "dask",
    out="The manifest to write, ending in .parquet or .json.",
)
@json_flag
def build(options: dict[str, Any], as_json: bool) -> None:
    """List SOURCE, search --stac, or convert --manifest, and write a manifest.

    At the levels bounds and index, building it again opens only new and changed objects.
    """
    report(lambda: rasterbatch.build_manifest(**options), as_json, summaries.of_manifest)


@job_command(*_SELECTION, out="Write the corrected manifest here, ending in .parquet or .json.")
@json_flag
def reconcile(options: dict[str, Any], as_json: bool) -> None:
    """List SOURCE once and say how --manifest differs. Exits with 1 if it does."""
    differences = report(
        lambda: rasterbatch.reconcile_manifest(**options), as_json, summaries.of_differences
    )
    sys.exit(int(any(differences["counts"].values())))


manifest.add_command(build)
manifest.add_command(reconcile)
