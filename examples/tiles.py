"""A made-up Sentinel-2 season, behind an S3 server and a STAC API that run on this machine.

Two tiles overlap. One field lies in each, one lies in both, and one is too long for either. Some
days are cloudy, and one scene was processed twice, the first time with haze left in.
"""

import contextlib
import json
import threading
from collections.abc import Iterator
from datetime import date, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from archive import (
    BUCKET,
    CANOPY,
    CLOUD,
    CRS,
    SOIL,
    cover,
    fresh_folder,
    geotiff,
    local_bucket,
    patches,
    write_fields,
)
from numpy.typing import NDArray
from rasterio.transform import from_origin
from rasterio.warp import transform_geom

SOURCE = f"s3://{BUCKET}/sentinel-2"
COLLECTION = "sentinel-2-l2a"
DATES = [date(2025, 4, 1) + timedelta(days=10 * step) for step in range(19)]
REPROCESSED = DATES[8]
_WEST, _NORTH, _PIXEL_M, _SIZE = 400_000, 5_800_000, 10, 160
_TILES = {"33UUT": np.s_[:, :100], "33UVT": np.s_[:, 60:]}
# Each field has a crop, its rows and columns, and the days of its green-up and its harvest.
_FIELDS = {
    "West": ("wheat", np.s_[10:50, 10:50], 105, 200),
    "Middle": ("barley", np.s_[20:70, 64:96], 125, 215),
    "East": ("maize", np.s_[30:80, 110:150], 165, 262),
    "Long Acre": ("beet", np.s_[100:130, 30:130], 145, 295),
}
_SCL_VEGETATION, _SCL_CLOUD = 4, 9
_SCALE, _OFFSET = 0.0001, -0.1
_CLOUDY_SHARE, _HAZE = 0.4, 1500


@contextlib.contextmanager
def demo_season(name: str) -> Iterator[tuple[Path, str]]:
    """Serve the tiles at SOURCE, and yield a fresh folder with fields.geojson and the API's URL."""
    folder = fresh_folder(name)
    fields = [
        ({"name": field, "crop": crop}, _outline(*window))
        for field, (crop, window, _, _) in _FIELDS.items()
    ]
    write_fields(folder / "fields.geojson", fields)
    items: list[dict[str, Any]] = []
    with local_bucket() as put, _local_stac(items) as url:
        for item, files in _scenes():
            items.append(item)
            for key, data in files.items():
                put(key, data)
        yield folder, url


def _outline(rows: slice, cols: slice) -> shapely.Polygon:
    top, bottom = (_NORTH - row * _PIXEL_M for row in rows.indices(_SIZE)[:2])
    left, right = (_WEST + col * _PIXEL_M for col in cols.indices(_SIZE)[:2])
    return shapely.box(left, bottom, right, top)


def _scenes() -> Iterator[tuple[dict[str, Any], dict[str, bytes]]]:
    random = np.random.default_rng(0)
    vigour = 0.6 + 0.38 * patches(random, _SIZE)
    for day in DATES:
        crops = np.zeros((_SIZE, _SIZE))
        for _, window, green_up_day, harvest_day in _FIELDS.values():
            crops[window] = vigour[window] * cover(day, green_up_day, harvest_day)
        red_nir = (SOIL + crops * (CANOPY - SOIL))[2:] + random.normal(0, 40, (2, _SIZE, _SIZE))
        is_cloudy = random.random() < _CLOUDY_SHARE and day != REPROCESSED
        # SCL has pixels of 20 m, twice the size of the others.
        clouds = patches(random, _SIZE // 2) > (random.uniform(0.3, 0.7) if is_cloudy else 1)
        clouds = clouds.repeat(2, axis=0).repeat(2, axis=1)
        red_nir[:, clouds] = CLOUD
        for tile in _TILES:
            if day == REPROCESSED and tile == "33UUT":
                yield _scene(tile, day, 0, red_nir + _HAZE, clouds)
                yield _scene(tile, day, 1, red_nir, clouds)
            else:
                yield _scene(tile, day, 0, red_nir, clouds)


def _scene(
    tile: str, day: date, version: int, red_nir: NDArray[Any], clouds: NDArray[np.bool_]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the STAC Item of a tile's part of the pixels, and its files by key."""
    name, window = f"S2A_{tile}_{day:%Y%m%d}_{version}_L2A", _TILES[tile]
    red, nir = ((band[window] - _OFFSET / _SCALE).astype(np.uint16) for band in red_nir)
    scl = np.where(clouds[window][::2, ::2], _SCL_CLOUD, _SCL_VEGETATION).astype(np.uint8)
    outline = _outline(*window)
    west, _, _, north = outline.bounds
    bands = {"red": ("B04", red, 10), "nir": ("B08", nir, 10), "scl": ("SCL", scl, 20)}
    assets, files = {}, {}
    for asset, (band, pixels, metres) in bands.items():
        key = f"sentinel-2/{name}/{band}.tif"
        scale, offset = (1, 0) if asset == "scl" else (_SCALE, _OFFSET)
        grid = from_origin(west, north, metres, metres)
        files[key] = geotiff(pixels[None], grid, nodata=0, scale=scale, offset=offset)
        assets[asset] = {
            "href": f"s3://{BUCKET}/{key}",
            "type": "image/tiff",
            "raster:bands": [{"scale": scale, "offset": offset, "nodata": 0}],
        }
    footprint = transform_geom(CRS, "EPSG:4326", outline)
    item = {
        "type": "Feature",
        "stac_version": "1.1.0",
        "id": name,
        "collection": COLLECTION,
        "geometry": footprint,
        "bbox": shapely.geometry.shape(footprint).bounds,
        "properties": {
            "datetime": f"{day}T10:15:00Z",
            "s2:processing_baseline": "05.11",
            "platform": "sentinel-2a",
            "grid:code": f"MGRS-{tile}",
            "eo:cloud_cover": 100 * float(clouds[window].mean()),
            "s2:generation_time": f"{day + timedelta(days=30 * version)}T16:00:00Z",
        },
        "assets": assets,
        "links": [],
    }
    return item, files


@contextlib.contextmanager
def _local_stac(items: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the URL of a minimal STAC API, which answers every search with all the Items."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            search = {"rel": "search", "href": f"{url}/search", "method": "POST"}
            self.answer({"type": "Catalog", "id": "example", "links": [search]})

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer({"type": "FeatureCollection", "features": items, "links": []})

        def answer(self, document: dict[str, Any]) -> None:
            body = json.dumps(document).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            """Keep the server's log out of the example's output."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield url
        finally:
            server.shutdown()
