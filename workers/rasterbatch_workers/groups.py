"""Task groups whose failures callers can catch by type."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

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
