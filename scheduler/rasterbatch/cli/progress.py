"""A progress bar on a terminal, and a log line now and then elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rasterbatch import logs
from rasterbatch.commands.notebook import objects_done
from rasterbatch.records.record import RunRecord

Observer = Callable[[RunRecord], None]
_LOG_EVERY_S = 10


def progress() -> contextlib.AbstractContextManager[Observer]:
    """Return a context that yields the observer of a run."""
    return _bar() if sys.stderr.isatty() else contextlib.nullcontext(_log_lines())


def _log_lines() -> Observer:
    logged_at = time.monotonic()

    def log(record: RunRecord) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at > _LOG_EVERY_S:
            logged_at = time.monotonic()
            logs.event("info", "progress", total=objects_done(record)[1], **record["timeline"][-1])

    return log


@contextlib.contextmanager
def _bar() -> Iterator[Observer]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    counters = MofNCompleteColumn(), TextColumn("{task.fields[requests]}")
    columns = (*Progress.get_default_columns(), *counters)
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=5) as bar:
        task = bar.add_task("Finding objects", total=None, requests="")

        def draw(record: RunRecord) -> None:
            done, total = objects_done(record)
            requests = f"{record['timeline'][-1]['requests']:,} requests"
            bar.update(task, description="Reading", completed=done, total=total, requests=requests)

        yield draw
