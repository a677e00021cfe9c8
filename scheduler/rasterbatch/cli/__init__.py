"""The command line: a thin layer over the public functions."""

import contextlib
import gc
import os
import sys

import click

from rasterbatch.cli import environment, jobs, results, runs
from rasterbatch.cli.console import Commands


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="rasterbatch")
def cli() -> None:
    """Read windows of many rasters on object storage, and record what it cost.

    \b
    Exit codes: 0 done; 1 objects failed, too many are missing, or differences were found;
    2 bad usage or input; 3 stopped by a budget; 130 and 143 stopped by a signal.
    """


for command in (jobs.run, jobs.plan, jobs.tune, jobs.manifest):
    cli.add_command(command)
for command in (results.export, results.plot, runs.runs, environment.env, environment.doctor):
    cli.add_command(command)


def main() -> None:
    # Imports and columnar work make many objects and few cycles.
    gc.set_threshold(100_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.path.append(os.curdir)  # So that --task finds a module in the working folder.
    try:
        cli(prog_name="rasterbatch")
    except SystemExit as end:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        # Tearing down GDAL and Arrow takes longer than a small job, and GDAL may be stalled.
        os._exit(end.code if isinstance(end.code, int) else int(end.code is not None))
