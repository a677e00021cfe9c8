"""What plain rasterio and NumPy make of the same inputs."""

import warnings

import numpy as np
import pytest
import rasterio
from rasterio.enums import ColorInterp
from rasterio.features import rasterize

import rasterbatch
from tests.support.rasters import rows


def run(source, out, **options):
    """Run a job in this process and return its rows."""
    rasterbatch.run(source, out=out, processes=0, **options)
    return rows(out)


def folder(parent, **files):
    """Write each of `files` as NAME.tif to a folder of its own."""
    (parent / "in").mkdir()
    for name, data in files.items():
        (parent / "in" / f"{name}.tif").write_bytes(data)
    return parent / "in"


def valid_values(path):
    """The scaled values of each band of a local raster, without those that are not data."""
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as raster:
        pixels, roles = raster.read(masked=True), raster.colorinterp
        calibrations = zip(raster.scales, raster.offsets, strict=True)
    for band, role, (scale, offset) in zip(pixels, roles, calibrations, strict=True):
        hidden = np.ma.getmaskarray(band) | np.isnan(band.data)
        if ColorInterp.alpha in roles and role != ColorInterp.alpha:
            hidden |= pixels.data[roles.index(ColorInterp.alpha)] == 0
        yield band.data[~hidden].astype(np.float64) * scale + offset


def inside(shape, size, transform, *, all_touched=False):
    return rasterize([shape], size, transform=transform, all_touched=all_touched).astype(bool)


def summary(values):
    """The default statistics of some values, to compare with `summary_of` a row."""
    values = np.ma.compressed(values).astype(np.float64)
    if not values.size:
        return [0, None, None, None, None]
    numbers = [values.mean(), values.min(), values.max(), values.std()]
    return [values.size, *(pytest.approx(number, rel=1e-9, abs=1e-9) for number in numbers)]


def summary_of(row):
    return [row[name] for name in ("count", "mean", "min", "max", "std")]
