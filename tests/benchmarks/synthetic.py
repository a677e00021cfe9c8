"""Seeded rasters and fields that look, and compress, like the real thing."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import rasterio
import rasterio.shutil
import shapely
from rasterio import Affine
from rasterio.windows import Window

CRS = "EPSG:32631"
SCENE_SIDE = 10_980
DELIVERY_SIDE = 128
_PIXEL_M = 10
_SCENE_TRANSFORM = Affine(_PIXEL_M, 0, 600_000, 0, -_PIXEL_M, 5_800_020)
_BLOCK = 512


def reflectance(rng: np.random.Generator, shape: tuple[int, int], noise: float) -> np.ndarray:
    """Return smooth waves plus Gaussian noise, with no pixel at the nodata value 0."""
    down, across = (
        np.sin(np.arange(size, dtype=np.float32) / rng.uniform(60, 200) + rng.uniform(0, 6))
        for size in shape
    )
    pixels = rng.standard_normal(shape, dtype=np.float32) * noise
    pixels += 3000 + 1200 * np.outer(down, across)
    return pixels.clip(1, 10_000).astype(np.uint16)


def write_scene(path: Path, seed: int, *, striped: bool) -> None:
    """Write a band of a Sentinel-2 scene: a COG whose blocks take about 360 kB, or strips."""
    rng = np.random.default_rng(seed)
    with _create(path="", driver="MEM", side=SCENE_SIDE, transform=_SCENE_TRANSFORM) as scene:
        for top in range(0, SCENE_SIDE, 4 * _BLOCK):
            height = min(4 * _BLOCK, SCENE_SIDE - top)
            pixels = reflectance(rng, (height, SCENE_SIDE), noise=60)
            pixels[rng.integers(height)] = 0  # A dropped line, so that results depend on nodata.
            scene.write(pixels, 1, window=Window(0, top, SCENE_SIDE, height))
        layout = {"driver": "GTiff"} if striped else {"driver": "COG", "resampling": "nearest"}
        rasterio.shutil.copy(scene, path, compress="deflate", predictor=2, **layout)


def write_mosaic(path: Path, side: int) -> None:
    """Write a large raster that is quick to make: every block is the same, with little noise."""
    block = reflectance(np.random.default_rng(0), (_BLOCK, _BLOCK), noise=0.5)
    options = _tiles(_BLOCK) | {"compress": "deflate", "predictor": 2, "zlevel": 1}
    with _create(path=path, side=side, transform=_SCENE_TRANSFORM, **options) as mosaic:
        for _, window in mosaic.block_windows():
            mosaic.write(block, 1, window=window)


def write_image(path: Path, field: int, *, striped: bool) -> None:
    """Write the four-band image delivered for one field, of about 150 kB."""
    rng = np.random.default_rng(field)
    shape = (DELIVERY_SIDE, DELIVERY_SIDE)
    pixels = np.stack([reflectance(rng, shape, noise=700) for _ in range(4)])
    pixels[:, np.add(*np.indices(shape)) < 16] = 0  # Deliveries are clipped to an outline.
    options = {"count": 4, "compress": "lzw"} | ({} if striped else _tiles(DELIVERY_SIDE))
    with _create(
        path=path, side=DELIVERY_SIDE, transform=_delivery_grid(field), **options
    ) as image:
        image.write(pixels)


def write_cloud_mask(path: Path, field: int) -> None:
    """Write the eight-band quality mask of a field's image; band 1 is 1 where the sky is clear."""
    rng = np.random.default_rng(field)
    clear = reflectance(rng, (DELIVERY_SIDE, DELIVERY_SIDE), noise=20)
    pixels = np.zeros((8, *clear.shape), np.uint8)
    pixels[0] = clear < np.quantile(clear, 0.8)
    pixels[5] = 1 - pixels[0]
    pixels[6] = rng.integers(90, 100, clear.shape)
    options = {"count": 8, "dtype": "uint8", "nodata": None, "compress": "lzw"}
    with _create(path=path, side=DELIVERY_SIDE, transform=_delivery_grid(field), **options) as mask:
        mask.write(pixels)


def write_thumbnail(path: Path, seed: int) -> None:
    """Write a raster so small that only the cost per object is left."""
    with _create(path=path, side=16, transform=_SCENE_TRANSFORM) as thumbnail:
        thumbnail.write(reflectance(np.random.default_rng(seed), (16, 16), noise=150), 1)


def farm_fields() -> np.ndarray:
    """Return 396 fields of 20 to 90 pixels across, in 12 farms spread over a scene."""
    rng = np.random.default_rng(1)
    region = SCENE_SIDE // 4
    fields = []
    for farm in range(12):
        origin = np.array(divmod(farm, 4)) * region + rng.uniform(100, region - 700, 2)
        for plot in range(33):
            centre = origin + np.array(divmod(plot, 6)) * 95
            fields.append(_outline(rng, centre, rng.uniform(20, 90, 2), _SCENE_TRANSFORM))
    return np.array(fields)


def parcels() -> np.ndarray:
    """Return 19,600 parcels of 12 to 22 pixels across that share their boundaries."""
    rng = np.random.default_rng(2)
    corners = 3000 + 17 * np.indices((141, 141)).T + rng.uniform(-2.5, 2.5, (141, 141, 2))
    rings = np.stack([corners[:-1, :-1], corners[:-1, 1:], corners[1:, 1:], corners[1:, :-1]], 2)
    return shapely.polygons(_to_map(rings.reshape(-1, 4, 2), _SCENE_TRANSFORM))


def delivery_field(field: int) -> shapely.Polygon:
    """Return the field that lies inside the images delivered for it."""
    rng = np.random.default_rng(field)
    centre = np.full(2, DELIVERY_SIDE / 2)
    return _outline(rng, centre, rng.uniform(90, 125, 2), _delivery_grid(field))


def write_geoparquet(
    path: Path, columns: dict[str, object], geometries: np.ndarray, crs: str
) -> None:
    column = {
        "encoding": "WKB",
        "geometry_types": ["Polygon"],
        "crs": pyproj.CRS(crs).to_json_dict(),
    }
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    columns = columns | {"geometry": pa.array(shapely.to_wkb(geometries), pa.binary())}
    pq.write_table(pa.table(columns, metadata={"geo": json.dumps(geo)}), path)


def _create(
    *, path: Path | str, side: int, transform: Affine, **options: object
) -> rasterio.io.DatasetWriter:
    profile = {"driver": "GTiff", "count": 1, "dtype": "uint16", "nodata": 0} | options
    return rasterio.open(
        path, "w", width=side, height=side, crs=CRS, transform=transform, **profile
    )


def _tiles(side: int) -> dict[str, object]:
    return {"tiled": True, "blockxsize": side, "blockysize": side}


def _delivery_grid(field: int) -> Affine:
    row, col = divmod(field, 20)
    return Affine(3, 0, 600_000 + 3000 * col, 0, -3, 5_800_020 - 3000 * row)


def _outline(
    rng: np.random.Generator, centre: np.ndarray, size: np.ndarray, transform: Affine
) -> shapely.Polygon:
    """Return an uneven twelve-sided polygon within a box of `size` pixels."""
    angles = (np.arange(12) + rng.uniform(0, 0.8, 12)) * math.tau / 12
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    reach = rng.uniform(0.9, 1.0, (12, 1)) / np.abs(directions).max(axis=1, keepdims=True)
    return shapely.Polygon(_to_map(centre + directions * reach * size / 2, transform))


def _to_map(pixels: np.ndarray, transform: Affine) -> np.ndarray:
    return pixels * (transform.a, transform.e) + (transform.c, transform.f)
