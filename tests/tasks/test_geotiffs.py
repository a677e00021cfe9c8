"""GDAL reads from our GeoTIFFs what it reads from its own."""

import math
import random

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.crs import CRS
from rasterio.io import MemoryFile
from rasterio.session import DummySession

from rasterbatch_workers.tasks.geotiffs import Profile, encode
from tests.support.rasters import geotiff

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["float32", "float64"]
SYSTEMS = ["EPSG:32633", "EPSG:4326", "EPSG:7415", "+proj=laea +lat_0=52 +lon_0=7 +R=6371000", None]
TRANSFORMS = [Affine(10, 0, 5e5, 0, -10, 5e6), Affine(3, 1, 20, 1, -3, 9), Affine(2, 0, 7, 0, 2, 9)]
SHAPES = [(1, 1), (1, 4), (3, 3), (4, 1), (70, 1100), (520, 530)]


@pytest.mark.parametrize("seed", range(60))
def test_a_file_holds_its_pixels_mask_and_georeferencing(seed):
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    dtype, count, shape = DTYPES[seed % len(DTYPES)], pick([1, 2, 3, 4]), pick(SHAPES)
    values = rng.normal(0, 1e4, (count, *shape)).astype("int64").astype(dtype)
    system, transform = pick(SYSTEMS), pick(TRANSFORMS)
    crs = system and CRS.from_user_input(system).to_wkt()
    nodata = pick([None, math.nan if "float" in dtype else 7])
    mask = pick([None, rng.random(shape) < 0.5]) if nodata is None else None
    names = tuple(f"é<&>.b{band}" for band in range(count))
    scales, offsets = pick([(1.0, 0.0), (1e-4, -0.1)])
    profile = Profile(crs, dtype, names, nodata, (scales,) * count, (offsets,) * count)
    gdals_own = geotiff(
        values, crs=crs, transform=transform, nodata=nodata, photometric="minisblack"
    )

    with (
        rasterio.Env(session=DummySession()),
        MemoryFile(encode(profile, transform, values, mask)) as ours,
        MemoryFile(gdals_own) as theirs,
        ours.open() as found,
        theirs.open() as expected,
    ):
        assert (found.crs, found.transform) == (expected.crs, transform)
        assert (found.dtypes, found.colorinterp) == (expected.dtypes, expected.colorinterp)
        assert (found.descriptions, found.scales, found.offsets) == (names, *profile[-2:])
        assert np.array_equal(found.read(), values)
        valid = expected.read_masks() > 0 if mask is None else np.broadcast_to(mask, values.shape)
        assert np.array_equal(found.read_masks() > 0, valid)
        assert str(found.nodata) == str(expected.nodata)
