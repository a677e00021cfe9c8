"""Task groups whose failures callers can catch by type."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar, cast

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Yield a TaskGroup that raises its first error itself, not wrapped in an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


async def shielded(call: Awaitable[T]) -> T:
    """Return the result of `call`, delaying any cancellation until the call has finished."""
    task = asyncio.ensure_future(call)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def concurrently(calls: Iterable[Awaitable[T]], *, at_once: int = 16) -> list[T]:
    """Return the results in order, taking only `at_once` calls from `calls` at a time."""
    numbered, results = enumerate(calls), {}

    async def work() -> None:
        for number, call in numbered:
            results[number] = await call

    async with task_group() as group:
        for _ in range(at_once):
            group.create_task(work())
    return [results[number] for number in range(len(results))]


async def gather_all(calls: Sequence[Awaitable[T]]) -> list[T]:
    """Return the results in order, raising only once every call has ended.

    A request that is cancelled half-way may or may not have been sent, so it cannot be counted.
    """
    if len(calls) == 1:
        return [await calls[0]]
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast("list[T]", results)
