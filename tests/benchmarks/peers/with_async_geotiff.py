"""Statistics of whole rasters or points with async-geotiff and obstore; each tile is read once."""

import asyncio
import os
from collections.abc import Iterator

from async_geotiff import GeoTIFF
from obstore.store import S3Store

from tests.benchmarks.peers.batch import Job, Row, band_rows, run_in_processes

Points = dict[str, list[tuple[str, int, int]]]


async def summarise(uri: str, tiff: GeoTIFF, points: Points | None) -> list[Row]:
    if points is None:
        return list(band_rows(uri, None, (await tiff.read()).data, tiff.nodata))
    width, height = tiff.tile_width, tiff.tile_height
    wanted = list({(col // width, row // height) for _, row, col in points[uri]})
    # fetch_tiles would also download the gaps, of up to 1 MB, between scattered tiles.
    fetched = await asyncio.gather(*(tiff.fetch_tile(x, y) for x, y in wanted))
    tiles = {(tile.x, tile.y): tile.array.data for tile in fetched}
    rows: list[Row] = []
    for point_id, row, col in points[uri]:
        pixels = tiles[col // width, row // height][:, row % height, col % width, None]
        rows += band_rows(uri, point_id, pixels, tiff.nodata)
    return rows


async def summarise_all(job: Job, uris: Iterator[str], points: Points | None) -> list[Row]:
    bucket = job.uris()[0].split("/")[2]
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    store = S3Store(bucket, endpoint=endpoint, client_options={"allow_http": True})
    rows: list[Row] = []

    async def work() -> None:
        for uri in uris:
            key = uri.removeprefix(f"s3://{bucket}/")
            tiff = await GeoTIFF.open(key, store=store, prefetch=job.header_bytes)
            rows.extend(await summarise(uri, tiff, points))

    await asyncio.gather(*(work() for _ in range(job.concurrency)))
    return rows


def main() -> None:
    job = Job.from_arguments()
    points = job.read_points() if job.windows else None
    run_in_processes(
        job, lambda uris: asyncio.run(summarise_all(job, iter(uris), points)), job.uris()
    )


if __name__ == "__main__":
    main()
