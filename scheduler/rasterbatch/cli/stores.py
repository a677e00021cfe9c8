"""Commands that take no job, but do reach a store."""

import functools
from collections.abc import Callable
from typing import Any

import click

from rasterbatch.cli.flags import job_command


def store_command(function: Callable[..., None]) -> click.Command:
    """Make a command that gets the S3 flags as `s3`."""

    @functools.wraps(function)
    def call(options: dict[str, Any], **given: Any) -> None:
        from rasterbatch_workers.storage.s3.access import S3Options

        function(S3Options(**options), **given)

    command = job_command("store")(call)
    command.epilog = "The S3 options can also be set as RASTERBATCH_<NAME> or in a --job file."
    return command
