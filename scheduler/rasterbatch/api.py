"""The public functions, which all take the keywords of `Options`.

Each function imports its command only when called, so that `import rasterbatch` stays fast.
"""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from rasterbatch.options import Options

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator, Awaitable

    from rasterbatch.commands.build import BuiltManifest
    from rasterbatch.commands.plan import Plan, PlannedUnit
    from rasterbatch.commands.tune import Tuning
    from rasterbatch.records.record import Reconciliation, RunRecord
    from rasterbatch_workers.tasks.window import Window

P = ParamSpec("P")
T = TypeVar("T")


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


@_public
def run(options: Options) -> "RunRecord":
    """Run a job, skipping work that is already in the output folder, and return its record.

    Raises RunFailed if objects failed, BudgetSpent at a limit, InputError for bad input and
    OutputError if results cannot be written. Each exception has the run's record as `record`.
    """
    from rasterbatch.commands import run as command

    return _block_on(command.run(options))


@_public
async def arun(options: Options) -> "RunRecord":
    """As `run`, on the caller's event loop. Cancelling it keeps the finished work."""
    from rasterbatch.commands import run as command

    return await command.run(options)


@_public
def plan(options: Options) -> "Plan":
    """Return what a run would read and cost. Opens up to `sample` units, and decodes no pixels."""
    from rasterbatch.commands import plan as command

    return _block_on(command.plan(options))


@_public
def list_units(options: Options) -> Iterator["PlannedUnit"]:
    """Yield the work list in its order, without opening any raster."""
    from rasterbatch.commands import plan as command

    for units in _iterate(command.list_units(options)):
        yield from units


@_public
def tune(options: Options) -> "Tuning":
    """Try process counts and concurrencies on up to `sample` units, writing no results."""
    from rasterbatch.commands import tune as command

    return _block_on(command.tune(options))


@_public
def build_manifest(options: Options) -> "BuiltManifest":
    """Write a manifest of the selected objects to `out`, at `level`."""
    from rasterbatch.commands import build as command

    return _block_on(command.build(options))


@_public
def reconcile_manifest(options: Options) -> "Reconciliation":
    """List once and return how `manifest` differs; with `out`, write the corrected manifest."""
    from rasterbatch.commands import reconcile as command

    return _block_on(command.reconcile(options))


@_public
def iter_windows(options: Options) -> Iterator["Window"]:
    """Yield every window of a job as it arrives, holding only a few. A failed read raises."""
    from rasterbatch.commands import stream as command

    return _iterate(command.stream(options))


@_public
def aiter_windows(options: Options) -> AsyncIterator["Window"]:
    """As `iter_windows`, on the caller's event loop."""
    from rasterbatch.commands import stream as command

    return command.stream(options)
