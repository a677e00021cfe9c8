"""One NetCDF stack per field with odc-stac, to compare with `--task stacks --size SIZE`.

    python tests/benchmarks/peers/with_odc_stac.py ITEMS FIELDS OUT SIZE ASSET [ASSET ...] [--once]

The fields must be in the CRS of the scenes, whose pixels are 10 m wide. With `--once`, the area of
all fields is loaded in one go, which is quicker if they lie close together and memory allows.
"""

import argparse
from pathlib import Path

import geopandas
import odc.stac
import pystac
from odc.geo.geobox import GeoBox
from odc.geo.geom import Geometry
from odc.geo.xr import rasterize

PIXEL_M = 10


def main() -> None:
    parser = argparse.ArgumentParser()
    for name, kind in (("items", str), ("fields", str), ("out", Path), ("size", int)):
        parser.add_argument(name, type=kind)
    parser.add_argument("assets", nargs="+")
    parser.add_argument("--once", action="store_true")
    args = parser.parse_args()
    items, fields = pystac.ItemCollection.from_file(args.items), geopandas.read_file(args.fields)
    half, crs = args.size * PIXEL_M / 2, str(fields.crs)
    args.out.mkdir(parents=True, exist_ok=True)

    def load(west, south, east, north):
        box = GeoBox.from_bbox((west, south, east, north), crs, resolution=PIXEL_M)
        return odc.stac.load(items, args.assets, geobox=box, groupby="solar_day")

    spare = half + PIXEL_M
    whole = load(*(fields.total_bounds + [-spare, -spare, spare, spare])) if args.once else None  # noqa: RUF005
    for number, field in enumerate(fields.geometry):
        x, y = (each[0] // PIXEL_M * PIXEL_M for each in field.envelope.centroid.xy)
        if whole is None:
            stored = load(x - half, y - half, x + half, y + half)
        else:
            stored = whole.sel(x=slice(x - half, x + half), y=slice(y + half, y - half))
        pixels = stored.to_dataarray("band").transpose("time", "band", "y", "x")
        pixels = pixels.astype("float32").where(pixels != 0).rename("pixels")
        pixels.coords["inside"] = rasterize(Geometry(field, crs), stored.odc.geobox)
        encoding = {"pixels": {"zlib": True, "complevel": 1}}
        pixels.to_netcdf(args.out / f"{number}.nc", encoding=encoding)


if __name__ == "__main__":
    main()
