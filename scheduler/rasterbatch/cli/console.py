"""Standard output carries a command's result; logs, progress and errors go to standard error."""

import json
import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from rasterbatch import logs
from rasterbatch.excerpts import excerpt
from rasterbatch.logs import printable
from rasterbatch_workers.core.errors import BatchError, BudgetSpent, InputError
from rasterbatch_workers.core.startup import lean_imports

T = TypeVar("T")
json_flag = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON document."
)


class Commands(click.Group):
    """A command group that turns each BatchError into a message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BatchError as error:
            _print_error(error)
            ctx.exit(_exit_code(error))
        except click.UsageError as error:
            # Click quotes an argument that it does not expect, which may be a signed URL.
            if (message := excerpt(error.message)) != error.message:
                raise click.UsageError(message, error.ctx) from None
            raise
        except KeyboardInterrupt:
            ctx.exit(130)


def _exit_code(error: BatchError) -> int:
    if isinstance(error, InputError):
        return 2
    return 3 if isinstance(error, BudgetSpent) else 1


def _print_error(error: BatchError) -> None:
    message = excerpt(str(error))
    if sys.stderr.isatty():
        click.echo(f"Error: {printable(message)}", err=True)
    else:
        configure_logging()
        logs.event("error", "command_failed", error=message)


def configure_logging() -> None:
    """Log JSON lines, or on a terminal only warnings, as text."""
    with lean_imports(("rich",)):
        import structlog

    terminal = sys.stderr.isatty()
    stamps: list[Any] = [
        structlog.processors.TimeStamper("iso"),
        structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=[logs.as_text] if terminal else [structlog.processors.add_log_level, *stamps],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.WARNING if terminal else logging.INFO
        ),
        # Look up stderr for each message, since the progress bar replaces it while it is shown.
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )


def show(result: T, as_json: bool, as_text: Callable[[T], str]) -> None:
    """Print a result to standard output, as JSON or as text."""
    click.echo(json.dumps(result, indent=2) if as_json else printable(as_text(result)))


def report(call: Callable[[], T], as_json: bool, as_text: Callable[[T], str]) -> T:
    """Show what a call returns, or the record of the error that it raises."""
    configure_logging()
    try:
        result = call()
    except BaseException as error:
        if record := getattr(error, "record", None):
            show(record, as_json, as_text)
        raise
    show(result, as_json, as_text)
    return result
