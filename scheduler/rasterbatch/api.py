"""The public functions, whose keywords are those of `Options`.

Each function imports its command only when called, so that `import rasterbatch` stays fast.
"""

import functools
import inspect
import re
import textwrap
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar, Unpack

from rasterbatch.options import Location, Options, is_switch

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator, Awaitable

    import xarray

    from rasterbatch.commands.build import BuiltManifest
    from rasterbatch.commands.plan import Plan, PlannedUnit
    from rasterbatch.commands.results import Exported, Plotted
    from rasterbatch.commands.tune import Tuning
    from rasterbatch.records.record import Reconciliation, RunRecord
    from rasterbatch.results.opened import Results
    from rasterbatch_workers.tasks.window import Window

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_JOB = ("inputs", "windows", "task", "store", "reading", "limits")
_SELECTION = ("source", "manifest", "glob", "template", "start", "end", "store", "limits")


class StoreKeywords(TypedDict, total=False):
    """The options that say how to reach a store."""

    profile: str | None
    endpoint_url: str | None
    region: str | None
    anonymous: bool
    requester_pays: bool
    server_side_encryption: str | None


def _explained(*wanted: str, without: Collection[str] = ()) -> Callable[[F], F]:
    """Return a decorator that adds these options, or groups of options, to a docstring."""

    def decorate(function: F) -> F:
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Keywords:"]
        for option in fields(Options):
            about = option.metadata
            if {option.name, about["group"]} & {*wanted} and option.name not in without:
                text = _in_python_terms(about["help"])
                if option.default and "Default" not in text:
                    text += f" Default: {option.default!r}."
                form = "True or False" if is_switch(option) else about["metavar"]
                label = option.name if option.name == "source" else f"{option.name} ({form})"
                lines += textwrap.wrap(
                    f"{label}: {text}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8
                )
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


def _in_python_terms(text: str) -> str:
    """Return the help of a flag with the other flags that it names spelled as keywords."""

    def keyword(flag: re.Match[str]) -> str:
        return f"`{flag[2].replace('-', '_')}{'=False' if flag[1] else ''}`"

    text = text.replace("SOURCE", "`source`").replace("Repeatable.", "Give several as a dict.")
    return re.sub(r"--(no-)?([a-z][a-z-]*)", keyword, text)


def _keywords_of(make: Callable[P, Options]) -> Callable[[Callable[[Options], T]], Callable[P, T]]:
    """Return a decorator that makes a function of one Options take the keywords of Options."""

    def decorate(function: Callable[[Options], T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return function(make(*args, **kwargs))

        returned = inspect.signature(function).return_annotation
        call.__signature__ = inspect.signature(make).replace(return_annotation=returned)  # type: ignore[attr-defined]
        return call

    return decorate


_public = _keywords_of(Options)


def _block_on(call: "Awaitable[T]") -> T:
    from rasterbatch.blocking import block_on

    return block_on(call)


def _iterate(items: "AsyncGenerator[T, None]") -> Iterator[T]:
    from rasterbatch.blocking import LoopThread

    with LoopThread() as loop:
        try:
            while (item := loop.wait(anext(items, None))) is not None:
                yield item
        finally:
            loop.wait(items.aclose())


@_explained(*_JOB, "run", "out")
@_public
def run(options: Options) -> "RunRecord":
    """Run a job, skipping work that is already in the output folder, and return its record.

    Raises RunFailed if objects failed, BudgetSpent at a limit, InputError for bad input and
    OutputError if results cannot be written. Each exception has the run's record as `record`.
    """
    from rasterbatch.commands import notebook
    from rasterbatch.commands import run as command

    with notebook.progress() as observer:
        return _block_on(command.run(options, observer))


@_explained(*_JOB, "run", "out")
@_public
async def arun(options: Options) -> "RunRecord":
    """As `run`, on the caller's event loop. Cancelling it keeps the finished work."""
    from rasterbatch.commands import notebook
    from rasterbatch.commands import run as command

    with notebook.progress() as observer:
        return await command.run(options, observer)


@_explained(*_JOB, "shard", "sample", "out")
@_public
def plan(options: Options) -> "Plan":
    """Return what a run would read and cost. Opens up to `sample` units, and decodes no pixels."""
    from rasterbatch.commands import plan as command

    return _block_on(command.plan(options))


@_explained(*_JOB, "shard", "sample", "out")
@_public
def list_units(options: Options) -> Iterator["PlannedUnit"]:
    """Yield the work list in its order, without opening any raster."""
    from rasterbatch.commands import plan as command

    for units in _iterate(command.list_units(options)):
        yield from units


@_explained(*_JOB, "shard", "sample", "out")
@_public
def tune(options: Options) -> "Tuning":
    """Try process counts and concurrencies on up to `sample` units, writing no results."""
    from rasterbatch.commands import tune as command

    return _block_on(command.tune(options))


@_explained(
    *_SELECTION,
    "out",
    "level",
    "assets",
    "concurrency",
    "processes",
    "memory",
    "probe_sidecars",
    "dask",
)
@_public
def build_manifest(options: Options) -> "BuiltManifest":
    """Write a manifest of the selected objects to `out`, at `level`."""
    from rasterbatch.commands import build as command

    return _block_on(command.build(options))


@_explained(*_SELECTION, "out")
@_public
def reconcile_manifest(options: Options) -> "Reconciliation":
    """List once and return how `manifest` differs; with `out`, write the corrected manifest."""
    from rasterbatch.commands import reconcile as command

    return _block_on(command.reconcile(options))


@_explained(*_JOB, "shard", "max_missing", without=("task", "stats", "processes", "dask"))
@_public
def iter_windows(options: Options) -> Iterator["Window"]:
    """Yield every window of a job as it arrives, holding only a few. A failed read raises."""
    from rasterbatch.commands import stream as command

    return _iterate(command.stream(options))


@_explained(*_JOB, "shard", "max_missing", without=("task", "stats", "processes", "dask"))
@_public
def aiter_windows(options: Options) -> AsyncIterator["Window"]:
    """As `iter_windows`, on the caller's event loop."""
    from rasterbatch.commands import stream as command

    return command.stream(options)


@_explained(*_JOB, "shard", "max_missing", without=("task", "stats", "processes", "dask"))
@_public
def iter_stacks(options: Options) -> Iterator["xarray.DataArray"]:
    """Yield each field's array of time x band x y x x, holding only a few. A failed read raises."""
    from rasterbatch.commands import stream as command

    return _iterate(command.stream_stacks(options))


@_explained("store")
def open_results(
    folder: Location,
    *,
    min_valid: float | str | None = None,
    stats: str | Sequence[str] | None = None,
    **store: Unpack[StoreKeywords],
) -> "Results":
    """Read the rows of an output folder, for `to_arrow()`, `to_pandas()` or `to_xarray()`.

    `min_valid` blanks the values of rows with a lower `valid_fraction`, and `stats` chooses among
    the statistics. Each row is there once, also while a run is writing to the folder.
    """
    from rasterbatch.commands import results as command

    return command.open_results(command.Request(Options(folder, stats=stats, **store), min_valid))


@_explained("memory", "store")
def export(
    folder: Location,
    out: Location,
    *,
    wide: bool = False,
    min_valid: float | str | None = None,
    stats: str | Sequence[str] | None = None,
    memory: int | str | None = None,
    **store: Unpack[StoreKeywords],
) -> "Exported":
    """Write the rows of an output folder to `out`, which ends in .csv, .parquet, .gpkg or .nc.

    `wide` gives one row per field. `min_valid` blanks the values of rows with a lower
    `valid_fraction`, and `stats` chooses among the statistics.
    """
    from rasterbatch.commands import results as command

    options = Options(folder, out=out, stats=stats, memory=memory, **store)
    return command.export(command.Request(options, min_valid), wide=wide)


@_explained("store")
def plot(
    folder: Location,
    out: Location,
    *,
    ids: str | int | Collection[Any] | None = None,
    min_valid: float | str | None = None,
    stats: str | Sequence[str] | None = None,
    **store: Unpack[StoreKeywords],
) -> "Plotted":
    """Draw the series of an output folder in `out`, which ends in .png, .svg or .pdf.

    `ids` chooses fields; without it, many fields are summarised. `min_valid` leaves out the rows
    with a lower `valid_fraction`, and `stats` chooses what to draw in place of the mean.
    """
    from rasterbatch.commands import results as command

    options = Options(folder, out=out, stats=stats, **store)
    return command.plot(command.Request(options, min_valid), ids)
