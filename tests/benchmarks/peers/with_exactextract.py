"""Field statistics with exactextract, which weights each pixel by the share that is covered."""

import json
from collections.abc import Iterator
from typing import Any

import shapely
from exactextract import exact_extract
from exactextract.feature import JSONFeature, JSONFeatureSource

from tests.benchmarks.peers.batch import Job, Row
from tests.benchmarks.peers.gdal_threads import open_raster, run_in_threads

_OPERATIONS = ["count", "mean", "min", "max", "std=stdev"]


class EncodedField(JSONFeature):
    """A feature encoded once as WKB; the stock one goes through JSON again for every raster."""

    def __init__(self, field_id: str, geometry: dict[str, Any]) -> None:
        super().__init__({"id": field_id})
        self._wkb = shapely.from_geojson(json.dumps(geometry)).wkb

    def geometry(self) -> bytes:
        return self._wkb


class EncodedFields(JSONFeatureSource):
    def __iter__(self) -> Iterator[EncodedField]:
        return iter(self.src)


def main() -> None:
    job = Job.from_arguments()
    fields = [EncodedField(*field) for field in job.read_fields().items()]

    def summarise(uri: str) -> Iterator[Row]:
        with open_raster(uri) as dataset:
            results = exact_extract(
                dataset, EncodedFields(fields), _OPERATIONS, include_cols="id", strategy=job.mode
            )
        for result in results:
            yield {"uri": uri, "id": result["id"], "band": "b1"} | result["properties"]

    run_in_threads(job, summarise, job.uris())


if __name__ == "__main__":
    main()
