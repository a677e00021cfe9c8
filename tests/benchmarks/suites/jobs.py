"""Areas, weights, stacks and weather on local files, beside the tool that a user would pick."""

import json
import sys
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyproj
import rasterio
import shapely
from rasterio.transform import from_origin

from tests.benchmarks.contenders import RASTERBATCH
from tests.benchmarks.contest import OUT, Contender, Contest, Setup

_PEERS = Path(__file__).parents[1] / "peers"
_UTM, _WEST, _NORTH = "EPSG:32633", 400_000, 5_600_000

Job = tuple[str, list[Contender]]


def jobs(setup: Setup) -> Iterator[Contest]:
    """Workloads classes, weights, stacks and rain, beside exactextract, odc-stac and xvec."""
    makers = {"classes": _classes, "weights": _weights, "stacks": _stacks, "rain": _rain}
    for name in setup.wanted(makers):
        (folder := setup.scratch / name).mkdir()
        description, contenders = makers[name](folder, setup)
        yield Contest(title=f"{name}: {description}", contenders=contenders, repeat=3)


def _ours(name: str, *arguments: object) -> Contender:
    return Contender(name, [*RASTERBATCH, "run", *map(str, arguments), "--out", OUT])


def _peer(name: str, script: str, *arguments: object) -> Contender:
    command = [sys.executable, str(_PEERS / f"{script}.py"), *map(str, arguments)]
    return Contender(name, command, is_peer=True)


def _raster(path: Path, pixels: np.ndarray, **place: object) -> Path:
    path.parent.mkdir(exist_ok=True)
    side = len(pixels)
    place = place or {"crs": "EPSG:4326", "transform": from_origin(10, 50, 2 / side, 2 / side)}
    with rasterio.open(path, "w", "COG", side, side, 1, dtype=pixels.dtype, **place) as file:
        file.write(pixels, 1)
    return path


def _fields(folder: Path, shapes: np.ndarray, crs: str = "OGC:CRS84") -> Path:
    features = [
        {"type": "Feature", "properties": {"name": n}, "geometry": shape.__geo_interface__}
        for n, shape in enumerate(shapes)
    ]
    named = {"type": "name", "properties": {"name": crs}}
    path = folder / "fields.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": named, "features": features}))
    return path


def _zonal(folder: Path, flags: list[object], *weights: Path) -> list[Contender]:
    seeds = shapely.multipoints(np.random.default_rng(0).random((400, 2)) * 2 + (10, 48))
    zones = shapely.clip_by_rect(shapely.voronoi_polygons(seeds).geoms, 10, 48, 12, 50)
    source, fields = folder / "in", _fields(folder, zones)
    return [
        *(
            _peer(f"exactextract, {way}", "areas_with_exactextract", source, fields, way, *weights)
            for way in ("feature-sequential", "raster-sequential")
        ),
        _ours("rasterbatch", source, "--fields", fields, *flags),
        _ours("by coverage", source, "--fields", fields, *flags, "--rule", "coverage"),
    ]


def _classes(folder: Path, setup: Setup) -> Job:
    patches = np.random.default_rng(0).integers(1, 12, (setup.scaled(1000),) * 2, "uint8")
    _raster(folder / "in" / "map.tif", patches.repeat(6, 0).repeat(6, 1))
    description = f"400 zones on {6 * len(patches):,}² pixels of 11 classes"
    return description, _zonal(folder, ["--stats", "area,class_area"])


def _weights(folder: Path, setup: Setup) -> Job:
    chance, dates = np.random.default_rng(0), setup.scaled(120)
    people = _raster(folder / "people.tif", chance.random((2000, 2000), "float32"))
    for number in range(dates):
        _raster(folder / "in" / f"{number}.tif", chance.random((200, 200), "float32"))
    description = f"400 zones on {dates} dates of 200² pixels, with weights of 2,000²"
    return description, _zonal(folder, ["--stats", "weighted_mean", "--weights", people], people)


def _item(folder: Path, day: date, side: int) -> dict[str, object]:
    chance, transform = np.random.default_rng(day.day), from_origin(_WEST, _NORTH, 10, 10)
    assets = {}
    for name in ("red", "nir"):
        pixels = chance.integers(1, 4000, (side, side), "uint16")
        path = _raster(folder / f"{day}_{name}.tif", pixels, crs=_UTM, transform=transform)
        assets[name] = {"href": str(path), "type": "image/tiff", "roles": ["data"]}
    box = shapely.box(_WEST, _NORTH - 10 * side, _WEST + 10 * side, _NORTH)
    to_degrees = pyproj.Transformer.from_crs(_UTM, 4326, always_xy=True).transform
    footprint = shapely.transform(box, to_degrees, interleaved=False)
    grid = {"proj:code": _UTM, "proj:shape": [side, side], "proj:transform": transform[:6]}
    return {
        "type": "Feature",
        "stac_version": "1.1.0",
        "stac_extensions": ["https://stac-extensions.github.io/projection/v2.0.0/schema.json"],
        "id": str(day),
        "geometry": footprint.__geo_interface__,
        "bbox": footprint.bounds,
        "properties": {"datetime": f"{day}T10:00:00Z", **grid},
        "links": [],
        "assets": assets,
    }


def _stacks(folder: Path, setup: Setup) -> Job:
    days = [date(2025, 5, 1) + timedelta(5 * number) for number in range(12)]
    features = [_item(folder, day, 2048) for day in days]
    items = folder / "items.json"
    items.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    x, y = np.random.default_rng(0).uniform(500, 19_500, (2, setup.scaled(300)))
    shapes = shapely.box(_WEST + x, _NORTH - y - 300, _WEST + x + 300, _NORTH - y)
    fields = _fields(folder, shapes, _UTM)
    theirs = "with_odc_stac", items, fields, OUT, 64, "red", "nir"
    flags = "--task", "stacks", "--size", 64, "--assets", "red,nir"
    return f"{len(shapes)} stacks of 64² pixels, from 12 scenes of two bands and 2,048²", [
        _peer("odc-stac, whole area at once", *theirs, "--once"),
        _ours("rasterbatch", "--manifest", items, "--fields", fields, *flags),
    ]


def _rain(folder: Path, setup: Setup) -> Job:
    import netCDF4

    chance, path = np.random.default_rng(0), folder / "2024.nc"
    axes = {
        "time": (np.arange(366), "days since 2024-01-01"),
        "lat": (35.05 + np.arange(300) / 10, "degrees_north"),
        "lon": (-9.95 + np.arange(400) / 10, "degrees_east"),
    }
    with netCDF4.Dataset(path, "w") as file:
        for name, (values, units) in axes.items():
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", (name,)).units = units
            file[name][:] = values
        rain = file.createVariable("rain", "f4", tuple(axes), zlib=True, chunksizes=(1, 300, 400))
        rain[:] = chance.random((366, 300, 400), "float32").round(2)
    x, y = chance.random((2, setup.scaled(2000))) * 10 + [[5], [45]]
    fields = _fields(folder, shapely.box(x, y, x + 0.01, y + 0.01))
    ours = path, "--assets", "rain", "--fields", fields, "--stats", "mean", "--rule"
    return f"{len(x):,} fields on 366 steps of 300 x 400 cells", [
        _peer("xvec by coverage", "with_xvec", path, "rain", fields, "exactextract", OUT),
        _peer("xvec, all touched", "with_xvec", path, "rain", fields, "rasterize", OUT),
        _ours("by coverage", *ours, "coverage"),
        _ours("all touched", *ours, "all-touched"),
    ]
