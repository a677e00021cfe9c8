"""The CPU time of class areas and weighted means, beside exactextract in each of its strategies.

Run `python -m tests.benchmarks.peers.areas_and_weights DIR`, which writes its inputs to DIR.
"""

import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import rasterio
import shapely
from rasterio.transform import from_origin

_SIDE, _ZONES, _DATES = 6000, 400, 120
_STRATEGIES = ("feature-sequential", "raster-sequential")


def write_inputs(root: Path) -> None:
    rng = np.random.default_rng(0)
    classes = rng.integers(1, 12, (_SIDE // 6,) * 2, "uint8").repeat(6, 0).repeat(6, 1)
    rasters = {"classes/map": classes, "people": rng.random((2000, 2000), "float32")}
    rasters |= {f"dates/{n}": rng.random((200, 200), "float32") for n in range(_DATES)}
    for name, pixels in rasters.items():
        (path := root / f"{name}.tif").parent.mkdir(parents=True, exist_ok=True)
        side = len(pixels)
        place = {"crs": "EPSG:4326", "transform": from_origin(10, 50, 2 / side, 2 / side)}
        with rasterio.open(path, "w", "COG", side, side, 1, dtype=pixels.dtype, **place) as file:
            file.write(pixels, 1)
    seeds = shapely.multipoints(rng.random((_ZONES, 2)) * 2 + (10, 48))
    zones = shapely.clip_by_rect(shapely.voronoi_polygons(seeds).geoms, 10, 48, 12, 50)
    features = [
        {"type": "Feature", "id": n, "properties": {"id": n}, "geometry": zone.__geo_interface__}
        for n, zone in enumerate(zones)
    ]
    collection = {"type": "FeatureCollection", "features": features}
    (root / "zones.geojson").write_text(json.dumps(collection))


def with_exactextract(root: Path, job: str, strategy: str) -> None:
    from exactextract import exact_extract
    from exactextract.raster import RasterioRasterSource

    zones = json.loads((root / "zones.geojson").read_text())["features"]
    # Given all the dates in one call, exactextract works out each zone's coverage only once.
    paths = sorted((root / job).iterdir())
    rasters = [RasterioRasterSource(rasterio.open(path), name=path.stem) for path in paths]
    if job == "classes":
        by_area = "(coverage_weight=area_spherical_m2)"
        exact_extract(
            rasters, zones, ["unique", f"frac{by_area}", f"count{by_area}"], strategy=strategy
        )
    else:
        with rasterio.open(root / "people.tif") as people:
            exact_extract(rasters, zones, "weighted_mean", weights=people, strategy=strategy)


def cpu_seconds(*arguments: object) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)
    return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)


def main() -> None:
    root = Path(sys.argv[1])
    if len(sys.argv) > 2:
        with_exactextract(root, *sys.argv[2:])
        return
    write_inputs(root)
    common = ["--fields", root / "zones.geojson", "--processes", 0]
    for job, options in {
        "classes": ["--stats", "area,class_area"],
        "dates": ["--stats", "weighted_mean", "--weights", root / "people.tif"],
    }.items():
        out = ["--out", root / f"out-{job}", "--overwrite"]
        ours = ["rasterbatch", "run", root / job, *common, *options, *out]
        seconds = {"default rule": cpu_seconds(*ours)}
        seconds["coverage"] = cpu_seconds(*ours, "--rule", "coverage")
        seconds |= {each: cpu_seconds(__spec__.name, root, job, each) for each in _STRATEGIES}
        print(job, {name: round(value, 2) for name, value in seconds.items()}, flush=True)


if __name__ == "__main__":
    main()
