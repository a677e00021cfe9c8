"""A made-up crop-monitoring archive, in an S3 server that runs on this machine.

As imagery vendors deliver it: for each field and date, a small clip of surface reflectance
(`<field>/<date>_sr.tif`: blue, green, red, near infrared) and its mask (`<field>/<date>_udm2.tif`,
whose first band is 1 where the view is clear).
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import botocore.session
import numpy as np
import rasterio
import shapely
from numpy.typing import NDArray
from rasterio.io import MemoryFile
from rasterio.session import DummySession
from rasterio.transform import from_origin

BUCKET = "farm"
SOURCE = f"s3://{BUCKET}/imagery"
CRS = "EPSG:32633"
PIXEL_M, CLIP_PIXELS = 3, 96
DATES = [date(2024, 3, 1) + timedelta(days=16 * step) for step in range(16)]
_CLOUDY_SHARE = 0.25
SOIL, CANOPY = np.array([[900, 1200, 1500, 2100], [250, 550, 300, 4800]])[:, :, None, None]
CLOUD = 7000
_SETTINGS = ("AWS_", "CPL_", "GDAL_", "VSI_", "FSSPEC_", "MOTO_")
_START_TIMEOUT_S = 60


class Field(NamedTuple):
    name: str
    west: int
    north: int
    green_up_day: int
    harvest_day: int

    @property
    def outline(self) -> shapely.Polygon:
        corners_m = [(25, -30), (262, -18), (250, -255), (40, -268)]
        return shapely.Polygon([(self.west + x, self.north + y) for x, y in corners_m])


FIELDS = [
    Field("wheat", 400_000, 5_800_000, green_up_day=85, harvest_day=190),
    Field("barley", 400_600, 5_800_300, green_up_day=120, harvest_day=210),
    Field("maize", 401_200, 5_799_700, green_up_day=160, harvest_day=265),
    Field("beet", 400_300, 5_799_100, green_up_day=145, harvest_day=295),
]


@contextlib.contextmanager
def demo_archive(name: str) -> Iterator[Path]:
    """Serve the archive at SOURCE, and yield a fresh output folder that holds fields.geojson."""
    folder = fresh_folder(name)
    write_fields(folder / "fields.geojson", [({"name": f.name}, f.outline) for f in FIELDS])
    with local_bucket() as put:
        for key, data in _objects():
            put(key, data)
        yield folder


def fresh_folder(name: str) -> Path:
    folder = Path("example-output", name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


@contextlib.contextmanager
def local_bucket() -> Iterator[Callable[[str, bytes], object]]:
    """Serve BUCKET, and yield a function that stores data in it under a key."""
    with _local_s3():
        s3 = botocore.session.get_session().create_client("s3")
        s3.create_bucket(Bucket=BUCKET)
        yield lambda key, data: s3.put_object(Bucket=BUCKET, Key=key, Body=data)


@contextlib.contextmanager
def _local_s3() -> Iterator[None]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    _point_clients_at(f"127.0.0.1:{port}")
    # In a process of its own, because GDAL may hold the GIL while it waits for an answer.
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit("moto did not start; install rasterbatch[example]")
                time.sleep(0.05)
            yield
        finally:
            server.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _point_clients_at(address: str) -> None:
    """Replace this process's cloud settings, so that nothing it does can leave the machine."""
    for name in list(os.environ):
        is_setting = name.startswith(_SETTINGS) and name not in ("GDAL_DATA", "GDAL_DRIVER_PATH")
        if is_setting or name.lower().endswith("_proxy"):
            del os.environ[name]
    files = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "GDAL_CONFIG_FILE")
    os.environ.update(
        dict.fromkeys((*files, "CPL_AWS_CREDENTIALS_FILE"), os.devnull),
        AWS_ENDPOINT_URL=f"http://{address}",
        AWS_ACCESS_KEY_ID="example",
        AWS_SECRET_ACCESS_KEY="example",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        # GDAL has its own names for the endpoint and for instance metadata.
        AWS_S3_ENDPOINT=address,
        AWS_HTTPS="NO",
        AWS_VIRTUAL_HOSTING="FALSE",
        CPL_AWS_EC2_API_ROOT_URL=f"http://{address}",
        NO_PROXY="*",
        PROJ_NETWORK="OFF",
    )


def write_fields(path: Path, fields: Iterable[tuple[dict[str, str], shapely.Polygon]]) -> None:
    features = [
        {
            "type": "Feature",
            "properties": properties,
            "geometry": shapely.geometry.mapping(outline),
        }
        for properties, outline in fields
    ]
    crs = {"type": "name", "properties": {"name": CRS}}
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))


def _objects() -> Iterator[tuple[str, bytes]]:
    random = np.random.default_rng(0)
    for field in FIELDS:
        grid = from_origin(field.west, field.north, PIXEL_M, PIXEL_M)
        vigour = 0.72 + 0.26 * patches(random, CLIP_PIXELS)
        for day in DATES:
            share = cover(day, field.green_up_day, field.harvest_day) * random.normal(1, 0.015)
            reflectance = SOIL + vigour * share * (CANOPY - SOIL)
            reflectance += random.normal(0, 30, reflectance.shape)
            cloud_line = random.uniform(-0.2, 0.7) if random.random() < _CLOUDY_SHARE else 1
            cloudy = patches(random, CLIP_PIXELS) > cloud_line
            reflectance[:, cloudy] = CLOUD
            mask = np.zeros((8, *cloudy.shape), np.uint8)
            mask[0], mask[5] = ~cloudy, cloudy
            pixels = reflectance.clip(1).astype(np.uint16)
            yield f"imagery/{field.name}/{day}_sr.tif", geotiff(pixels, grid, nodata=0)
            yield f"imagery/{field.name}/{day}_udm2.tif", geotiff(mask, grid, nodata=None)


def cover(day: date, green_up_day: int, harvest_day: int) -> float:
    """Return the share of the ground that the crop covers."""
    number = day.timetuple().tm_yday
    grown = 1 / (1 + np.exp((green_up_day - number) / 9))
    standing = 1 / (1 + np.exp((number - harvest_day) / 7))
    return float(grown * standing)


def patches(random: np.random.Generator, size: int) -> NDArray[np.float64]:
    """Return a smooth pattern with values from 0 to 1."""
    rows, cols = np.mgrid[:size, :size] / size
    waves = [np.sin(a * rows + b * cols + c) for a, b, c in random.uniform(-7, 7, (4, 3))]
    pattern: NDArray[np.float64] = np.sum(waves, axis=0)
    pattern -= pattern.min()
    return pattern / float(pattern.max())


def geotiff(
    pixels: NDArray[Any],
    grid: rasterio.Affine,
    *,
    nodata: int | None,
    scale: float = 1,
    offset: float = 0,
) -> bytes:
    # With keys in the environment, rasterio would build a boto3 session for every file.
    with rasterio.Env(session=DummySession()), MemoryFile() as file:
        with file.open(
            driver="GTiff",
            count=len(pixels),
            height=pixels.shape[1],
            width=pixels.shape[2],
            dtype=pixels.dtype,
            nodata=nodata,
            crs=CRS,
            transform=grid,
            compress="deflate",
            photometric="minisblack",
        ) as raster:
            raster.scales, raster.offsets = [scale] * len(pixels), [offset] * len(pixels)
            raster.write(pixels)
        return bytes(file.read())
