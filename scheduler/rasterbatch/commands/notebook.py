"""The progress of a run, and a bar that shows it in a notebook."""

import contextlib
from collections.abc import Callable, Iterator
from importlib import import_module

from rasterbatch import logs
from rasterbatch.records.record import RunRecord


def objects_done(record: RunRecord) -> tuple[int, int]:
    """Return how many objects a run has finished with, and how many it has in all."""
    objects = record["objects"]
    done = objects["ok"] + objects["missing"] + objects["failed"]
    return done, done + objects["pending"]


@contextlib.contextmanager
def progress() -> Iterator[Callable[[RunRecord], None] | None]:
    """Yield an observer that draws in the current cell, or None outside a notebook."""
    if not logs.in_notebook():
        yield None
        return
    # Plain HTML works in every notebook, whereas rich's bar needs ipywidgets.
    display = import_module("IPython.display").display
    handle = display(_bar("", "Finding objects"), raw=True, display_id=True)
    started = False

    def draw(record: RunRecord) -> None:
        nonlocal started
        started = True
        done, total = objects_done(record)
        text = f"{done:,} of {total:,} objects, {record['timeline'][-1]['requests']:,} requests"
        handle.update(_bar(f'value="{done}" max="{max(1, total)}"', text), raw=True)

    try:
        yield draw
    finally:
        if not started:
            handle.update(_bar('value="0"', "No objects were read"), raw=True)


def _bar(attributes: str, text: str) -> dict[str, str]:
    return {"text/html": f"<progress {attributes}></progress> {text}", "text/plain": text}
