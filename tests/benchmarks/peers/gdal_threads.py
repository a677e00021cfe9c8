"""rasterio at its best: no listing, a sized header read, and one standing Env per thread."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import rasterio
from rasterio.io import DatasetReader

from tests.benchmarks.peers.batch import Job, Row, run_in_processes


def open_raster(uri: str) -> DatasetReader:
    # rasterio.open would start an Env for every object.
    return DatasetReader(uri.replace("s3://", "/vsis3/"), driver="GTiff", sharing=False)


def run_in_threads(job: Job, work: Callable[[str], Iterable[Row]], uris: list[str]) -> None:
    """Call `work` on every URI, in the job's processes and threads, and write the rows."""
    protocol, _, host = os.environ["AWS_ENDPOINT_URL"].partition("://")
    if protocol == "https":
        os.environ.update(AWS_HTTPS="YES", GDAL_CURL_CA_BUNDLE=os.environ["AWS_CA_BUNDLE"])
    os.environ.update(
        AWS_S3_ENDPOINT=host,
        GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR",
        GDAL_INGESTED_BYTES_AT_OPEN=str(job.header_bytes),
        # The default is too small to hold every thread's header until it is read.
        CPL_VSIL_CURL_CACHE_SIZE=str(128 * 2**20),
    )

    def work_on_share(share: list[str]) -> Iterator[Row]:
        with ThreadPoolExecutor(
            job.concurrency, initializer=lambda: rasterio.Env().__enter__()
        ) as pool:
            for rows in pool.map(lambda uri: list(work(uri)), share):
                yield from rows

    run_in_processes(job, work_on_share, uris)
