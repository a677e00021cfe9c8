"""Large jobs on local files under a --memory that they must keep to."""

import functools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio.raw
import pyproj
import rasterio
import shapely
from rasterio.session import DummySession
from rasterio.transform import from_origin

from tests.benchmarks import agreement
from tests.benchmarks.contenders import RASTERBATCH
from tests.benchmarks.contest import OUT, Contender, Contest, Setup

_CRS, _WEST, _NORTH = "EPSG:32633", 400_000, 5_600_000


class _Job(NamedTuple):
    description: str
    flags: list[str]
    rows: int


def _rasters(folder: Path, side: int, dtype: str, *, bands: int = 1, dates: int = 1) -> None:
    """Write one raster of noise, and link it under a name for each date."""
    (folder / "in").mkdir()
    path, chance = folder / "in" / "0.tif", np.random.default_rng(0)
    shape = {"width": side, "height": side, "count": bands, "dtype": dtype, "tiled": True}
    place = {"crs": _CRS, "transform": from_origin(_WEST, _NORTH, 1, 1)}
    with rasterio.Env(session=DummySession()), rasterio.open(path, "w", **shape, **place) as raster:
        for _, block in raster.block_windows(1):
            noise = chance.random((bands, block.height, block.width), "float32")
            raster.write(
                (noise * (250 if dtype == "uint8" else 10_000)).astype(dtype), window=block
            )
    for date in range(1, dates):
        os.link(path, folder / "in" / f"{date}.tif")


def _fields(
    folder: Path, count: int, step: int, dtype: str, *flags: str, driver: str = "", **rasters: int
) -> _Job:
    """Write square fields, `step` pixels apart, and rasters that they cover."""
    across = math.ceil(count**0.5)
    _rasters(folder, across * step, dtype, **rasters)
    row, col = np.divmod(np.arange(count), across)
    west, north, size = _WEST + col * step + 0.2, _NORTH - row * step - 0.2, step - 1
    wkb = shapely.to_wkb(shapely.box(west, north - size, west + size, north))
    path = folder / f"fields.{driver.lower() or 'parquet'}"
    if driver:
        layer = {"geometry_type": "Polygon", "crs": _CRS, "layer_options": {"SPATIAL_INDEX": "NO"}}
        pyogrio.raw.write(path, wkb, [], [], driver=driver, **layer)
    else:
        column = {"encoding": "WKB", "crs": pyproj.CRS(_CRS).to_json_dict()}
        geo = json.dumps({"primary_column": "geometry", "columns": {"geometry": column}})
        pq.write_table(pa.table({"geometry": wkb}, metadata={"geo": geo}), path)
    bands, dates = rasters.get("bands", 1), rasters.get("dates", 1)
    description = f"{count:,} fields, {dates} date(s), {bands} {dtype} band(s)"
    return _Job(description, ["--fields", str(path), *flags], count * bands * dates)


def _grid(folder: Path, share: float) -> _Job:
    side = round(20_000 * share**0.5)
    _rasters(folder, side, "uint8")
    return _Job(f"{side:,} pixels a side", ["--grid", "32"], math.ceil(side / 32) ** 2)


def _percentiles(folder: Path, share: float) -> _Job:
    side = round(12_000 * share**0.5)
    _rasters(folder, side, "float32")
    return _Job(f"one float32 window of {side:,} pixels a side", ["--stats", "p10,median,p90"], 1)


def _scaled(
    count: int, step: int, dtype: str, *flags: str, driver: str = "", **rasters: int
) -> Callable[[Path, float], _Job]:
    return lambda folder, share: _fields(
        folder, math.ceil(count * share), step, dtype, *flags, driver=driver, **rasters
    )


_JOBS: dict[str, tuple[Callable[[Path, float], _Job], str]] = {
    "rows": (_scaled(200_000, 5, "uint8", dates=50), "1500MB"),
    "geoparquet": (_scaled(1_000_000, 10, "uint8", dates=3), "1000MB"),
    "geopackage": (_scaled(1_000_000, 10, "uint8", driver="GPKG", dates=3), "1000MB"),
    "grid": (_grid, "500MB"),
    "bands": (_scaled(4_000, 30, "uint16", bands=200), "600MB"),
    "histograms": (_scaled(40_000, 30, "uint16", "--stats", "histogram"), "600MB"),
    "median": (_scaled(40_000, 30, "float32", "--stats", "median"), "500MB"),
    "percentiles": (_percentiles, "500MB"),
}


def within_limits(setup: Setup) -> Iterator[Contest]:
    """Yield each job at a tenth of its size and at its size, under the same --memory."""
    for name in setup.wanted(_JOBS):
        make, memory = _JOBS[name]
        for share in (0.1, 1):
            (folder := setup.scratch / name).mkdir()
            job = make(folder, share * setup.scale)
            command = [*RASTERBATCH, "run", str(folder / "in"), *job.flags, "--memory", memory]
            yield Contest(
                title=f"{name}: {job.description}, --memory {memory}",
                contenders=[Contender("rasterbatch", [*command, "--out", OUT, "--json"])],
                check=functools.partial(agreement.row_count, rows=job.rows),
            )
            shutil.rmtree(folder)
