"""A small and a large raster, and what a run should make of them."""

import functools

import pytest

import rasterbatch
from tests.support.rasters import TILED, geotiff, large, noise, records, rows

READERS = pytest.mark.parametrize("reader", ["auto", "gdal"])
PIXELS = {"large.tif": large(), "small.tif": noise()}
MEANS = pytest.approx([pixels.mean() for pixels in PIXELS.values()])
NODATA_9 = (
    b'<PAMDataset><PAMRasterBand band="1"><NoDataValue>9</NoDataValue></PAMRasterBand></PAMDataset>'
)


@functools.cache
def content(name):
    return geotiff(PIXELS[name], **TILED)


def put_samples(clouds, folder):
    """Store both rasters, and return a manifest of them."""
    for name in PIXELS:
        clouds.put(f"{folder}/{name}", content(name))
    return [{"uri": f"{folder}/{name}", "size": len(content(name))} for name in PIXELS]


def means(out):
    return [row["mean"] for row in rows(out)]


def stored(out):
    return str([records(out), rows(out), rows(out, "failures")])


def failures(out, **job):
    """Return the failures of a run that must fail."""
    with pytest.raises(rasterbatch.RunFailed):
        rasterbatch.run(out=out, **job)
    return rows(out, "failures")
