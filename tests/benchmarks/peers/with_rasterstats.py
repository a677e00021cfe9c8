"""Field statistics with rasterstats."""

from collections.abc import Iterator

from rasterstats import zonal_stats

from tests.benchmarks.peers.batch import Job, Row
from tests.benchmarks.peers.gdal_threads import run_in_threads


def main() -> None:
    job = Job.from_arguments()
    fields = job.read_fields()

    def summarise(uri: str) -> Iterator[Row]:
        # A boundless read would build a VRT and open the raster again for every field.
        results = zonal_stats(
            list(fields.values()),
            uri.replace("s3://", "/vsis3/"),
            stats=["count", "mean", "min", "max", "std"],
            boundless=False,
        )
        for field_id, result in zip(fields, results, strict=True):
            yield {"uri": uri, "id": field_id, "band": "b1"} | result

    run_in_threads(job, summarise, job.uris())


if __name__ == "__main__":
    main()
