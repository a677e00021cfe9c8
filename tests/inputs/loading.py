"""Calling the loaders with a store of their own."""

import asyncio
import io
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.storage.s3.access import AccessResolver, S3Options
from rasterbatch_workers.storage.store import Connections, Store


def with_store(load: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
    async def call() -> Any:
        async with Connections(AccessResolver(S3Options())) as connections:
            return await load(Store(connections, Meter()), *arguments, **options)

    return asyncio.run(call())


def encoded(content: Any) -> bytes:
    """Return bytes as they are, text as UTF-8, a table as Parquet and anything else as JSON."""
    if isinstance(content, pa.Table):
        parquet.write_table(content, sink := io.BytesIO())
        return sink.getvalue()
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def saved(path: Path, content: Any) -> str:
    path.write_bytes(encoded(content))
    return str(path)


def requests(bucket: Any) -> dict[str, int]:
    return {kind: count for kind, count in bucket.counts().items() if count}
