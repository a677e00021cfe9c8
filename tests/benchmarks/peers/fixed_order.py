"""Whole-raster statistics in key order at a fixed concurrency, backing off on SlowDown."""

import asyncio
import itertools
import random
from collections.abc import Iterator
from typing import Any

import rasterio
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore.exceptions import ClientError

from tests.benchmarks.peers.batch import Job, Row, band_rows, run_in_processes


async def download(client: Any, uri: str) -> bytes:
    bucket, key = uri.removeprefix("s3://").split("/", 1)
    for attempt in itertools.count():
        try:
            response = await client.get_object(Bucket=bucket, Key=key)
            break
        except ClientError as error:
            if error.response["Error"]["Code"] != "SlowDown":
                raise
        # botocore's own retries share a quota, which lasting throttling uses up.
        await asyncio.sleep(random.uniform(0, min(0.1 * 2**attempt, 2.0)))
    return await response["Body"].read()


async def summarise_all(uris: Iterator[str], concurrency: int) -> list[Row]:
    config = AioConfig(max_pool_connections=concurrency, retries={"total_max_attempts": 1})
    rows: list[Row] = []

    async def work(client: Any) -> None:
        for uri in uris:
            with rasterio.MemoryFile(await download(client, uri)) as file, file.open() as dataset:
                rows.extend(band_rows(uri, None, dataset.read(), dataset.nodata))

    with rasterio.Env():
        async with get_session().create_client("s3", config=config) as client:
            await asyncio.gather(*(work(client) for _ in range(concurrency)))
    return rows


def main() -> None:
    job = Job.from_arguments()
    run_in_processes(
        job,
        lambda uris: asyncio.run(summarise_all(iter(uris), job.concurrency)),
        sorted(job.uris()),
    )


if __name__ == "__main__":
    main()
