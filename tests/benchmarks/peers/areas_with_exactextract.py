"""Class areas or weighted means with exactextract.

python tests/benchmarks/peers/areas_with_exactextract.py FOLDER FIELDS STRATEGY [WEIGHTS]
"""

import json
import sys
from pathlib import Path

import rasterio
from exactextract import exact_extract
from exactextract.raster import RasterioRasterSource


def main() -> None:
    folder, fields, strategy, *weights = sys.argv[1:]
    zones = json.loads(Path(fields).read_text())["features"]
    # Given all the dates in one call, exactextract works out each zone's coverage only once.
    paths = sorted(Path(folder).iterdir())
    rasters = [RasterioRasterSource(rasterio.open(path), name=path.stem) for path in paths]
    if weights:
        with rasterio.open(*weights) as people:
            exact_extract(rasters, zones, "weighted_mean", weights=people, strategy=strategy)
    else:
        by_area = "(coverage_weight=area_spherical_m2)"
        statistics = ["unique", f"frac{by_area}", f"count{by_area}"]
        exact_extract(rasters, zones, statistics, strategy=strategy)


if __name__ == "__main__":
    main()
