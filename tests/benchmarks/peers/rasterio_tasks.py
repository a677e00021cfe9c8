"""NDVI, chips and a function per field, as a user would write them with `rasterio.mask`."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import rasterio
from rasterio.mask import mask

from tests.benchmarks.peers.batch import Job, Row, statistics
from tests.benchmarks.peers.gdal_threads import open_raster, run_in_threads
from tests.benchmarks.user_function import texture


def ndvi(job: Job, fields: dict[str, Any], uri: str) -> Iterator[Row]:
    field_id, name = uri.split("/")[-2:]
    with open_raster(uri) as image, open_raster(uri.replace("_sr.", "_udm2.")) as quality:
        pixels, _ = mask(image, [fields[field_id]], indexes=[3, 4], filled=False)
        usable = ~np.ma.getmaskarray(pixels).any(axis=0) & (quality.read(1) == 1)
    red, nir = (band[usable].astype(np.float32) for band in pixels.data)
    row = {"id": field_id, "date": name.partition("_")[0], "band": "ndvi"}
    yield row | statistics((nir - red) / (nir + red))


def chips(job: Job, fields: dict[str, Any], uri: str) -> Iterator[Row]:
    folder = job.out / "_".join(uri.split("/")[-2:]).removesuffix(".tif")
    folder.mkdir()
    with open_raster(uri) as dataset:
        profile = {key: dataset.profile[key] for key in ("count", "crs", "dtype", "nodata")}
        for field_id, geometry in fields.items():
            pixels, transform = mask(dataset, [geometry], crop=True)
            path = folder / f"{field_id}.tif"
            grid = {"height": pixels.shape[1], "width": pixels.shape[2], "transform": transform}
            with rasterio.open(path, "w", "GTiff", compress="deflate", **grid, **profile) as chip:
                chip.write(pixels)
            yield {"uri": uri, "id": field_id, "chip": str(path)}


def function(job: Job, fields: dict[str, Any], uri: str) -> Iterator[Row]:
    with open_raster(uri) as dataset:
        for field_id, geometry in fields.items():
            pixels, _ = mask(dataset, [geometry], crop=True, filled=False)
            yield {"uri": uri, "id": field_id} | texture(SimpleNamespace(pixels=pixels))


def main() -> None:
    job = Job.from_arguments()
    task = {"ndvi": ndvi, "chips": chips, "function": function}[job.mode]
    images = [uri for uri in job.uris() if not uri.endswith("_udm2.tif")]
    run_in_threads(job, functools.partial(task, job, job.read_fields()), images)


if __name__ == "__main__":
    main()
