"""The mean of one variable for each field and step of a NetCDF file, with xarray and xvec.

Usage: python tests/benchmarks/peers/with_xvec.py FILE VARIABLE FIELDS METHOD OUT

It is run by its path, because importing its package hides pandas, which xarray needs.

METHOD is `exactextract`, which matches `--rule coverage`, or `rasterize`, which matches
`--rule all-touched` for fields that share no cell.
"""

import sys

import fsspec
import geopandas
import xarray
import xvec  # noqa: F401 (it registers the accessor)


def main() -> None:
    uri, variable, fields_path, method, out = sys.argv[1:]
    fields = geopandas.read_file(fields_path)
    west, south, east, north = fields.total_bounds
    source = fsspec.open(uri).open() if "://" in uri else uri
    with xarray.open_dataset(source) as dataset:
        cube = dataset[variable].sel(lon=slice(west - 1, east + 1), lat=slice(south - 1, north + 1))
        cube = cube.load().rename(lon="x", lat="y")
    options = {"all_touched": True} if method == "rasterize" else {}
    means = cube.xvec.zonal_stats(fields.geometry, "x", "y", stats="mean", method=method, **options)
    means = means.drop_vars("geometry").assign_coords(geometry=fields["name"].to_numpy())
    means.to_dataframe("mean").reset_index().to_parquet(out)


if __name__ == "__main__":
    main()
