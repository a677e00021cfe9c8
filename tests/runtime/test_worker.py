"""A worker on its own, given units that no planner makes yet."""

import asyncio

import numpy as np
import rasterio
from rasterio.transform import from_origin

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.units import Asset, Unit
from rasterbatch_workers.pixels.formulas import Formula
from rasterbatch_workers.pixels.selection import BandSelection
from rasterbatch_workers.runtime.messages import WorkerConfig
from rasterbatch_workers.runtime.worker import Worker
from rasterbatch_workers.tasks.stream import StreamTask
from tests.support.rasters import CRS, NORTH, PIXEL, WEST, geotiff, noise


def windows_of(units, **selection):
    streamed = []
    task = StreamTask(band_selection=BandSelection(**selection), deliver=streamed.append)

    async def run():
        async with Worker(WorkerConfig(task=task), lambda number: None) as worker:
            return [(await worker.run(unit)).error for unit in units]

    assert asyncio.run(run()) == [None] * len(units)
    return [each.window for each in streamed]


def asset(folder, name, pixels):
    (folder / f"{name}.tif").write_bytes(geotiff(pixels))
    return Asset(str(folder / f"{name}.tif"), name)


def test_units_have_their_own_names_and_any_number_of_sources(tmp_path):
    red, nir, swir = (asset(tmp_path, name, noise()) for name in ("red", "nir", "swir"))
    units = [Unit(0, "week 1", (red, nir)), Unit(1, "week 2", (red, nir, swir))]

    first, second = windows_of(units)

    assert (first.uri, list(first.assets)) == ("week 1", ["red", "nir"])
    assert (second.uri, list(second.assets)) == ("week 2", ["red", "nir", "swir"])


def test_a_unit_is_computed_on_its_own_grid(tmp_path):
    pixels = noise()
    transform = from_origin(WEST, NORTH, PIXEL / 2, PIXEL / 2)
    grid = GeoBox(64, 64, tuple(transform)[:6], rasterio.CRS.from_string(CRS).to_wkt())
    unit = Unit(0, "finer", (asset(tmp_path, "red", pixels),), grid=grid)

    (window,) = windows_of([unit], formulas={"twice": Formula.parse("2 * b1")})

    assert window.transform == transform
    assert np.array_equal(window.pixels, 2.0 * pixels.repeat(2, axis=1).repeat(2, axis=2))
