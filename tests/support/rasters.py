"""Small rasters and fields for tests, and reading what a run wrote."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import rasterio
import shapely
from rasterio.io import MemoryFile
from rasterio.session import DummySession
from rasterio.transform import from_origin

CRS = "EPSG:32633"
WEST, NORTH, PIXEL = 500_000, 5_000_000, 10
TILED = {"tiled": True, "blockxsize": 128, "blockysize": 128, "compress": "deflate"}


def noise(seed=0, shape=(1, 32, 32), dtype="uint16"):
    return (
        np.random.default_rng(seed)
        .integers(1, 250 if dtype == "uint8" else 10_000, shape)
        .astype(dtype)
    )


def large(seed=0):
    """Pixels whose file is over the copy-first threshold, however it is compressed."""
    return noise(seed, (1, 1024, 1024))


def geotiff(pixels, **profile):
    count, height, width = pixels.shape
    defaults = {"driver": "GTiff", "crs": CRS, "transform": from_origin(WEST, NORTH, PIXEL, PIXEL)}
    shape = {"count": count, "height": height, "width": width, "dtype": pixels.dtype}
    # With keys in the environment, rasterio would build a boto3 session for every file.
    with rasterio.Env(session=DummySession()), MemoryFile() as file:
        with file.open(**defaults | shape | profile) as raster:
            raster.write(pixels)
        return file.read()


def edited(data, edit):
    with rasterio.Env(session=DummySession()), MemoryFile() as file:
        file.write(data)
        with rasterio.open(file.name, "r+") as raster:
            edit(raster)
        return bytes(file.getbuffer())


def square(col, row, size):
    """The field that covers exactly these pixels of the default grid."""
    left, top = WEST + col * PIXEL, NORTH - row * PIXEL
    return shapely.box(left, top - size * PIXEL, left + size * PIXEL, top)


def fields(**named):
    """The keywords of a run over fields that are given by name."""
    features = [
        {
            "type": "Feature",
            "properties": {"name": name},
            "geometry": shapely.geometry.mapping(shape),
        }
        for name, shape in named.items()
    ]
    return {"fields": features, "fields_crs": CRS, "id_column": "name"}


def rows(out, name="results"):
    """The rows of a local output folder, in a fixed order."""
    found = pq.read_table(Path(out) / name).to_pylist()
    return sorted(
        found, key=lambda row: [str(row.get(key)) for key in ("uri", "id", "date", "band")]
    )


def records(out):
    return [json.loads(path.read_text()) for path in sorted(Path(out).glob("_runs/*.json"))]


def command(*arguments):
    return [sys.executable, "-m", "rasterbatch", *map(str, arguments)]


def cli(*arguments, **options):
    """Run the command line in a process of its own."""
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, check=False, **options
    )
