"""A field's stack as an xarray array and as a NetCDF file, both by the CF conventions."""

import functools
import tempfile
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rasterbatch_workers.tasks.series import FieldStack

if TYPE_CHECKING:
    import xarray

_DIMENSIONS = ("time", "band", "y", "x")
_GRID_MAPPING = "spatial_ref"
_TIME = {
    "standard_name": "time",
    "units": "seconds since 1970-01-01",
    "calendar": "proleptic_gregorian",
}
_CHUNK_BYTES = 2**18
# The NetCDF library is not thread-safe, even for different files.
_NETCDF = threading.Lock()

_Coordinate = tuple[tuple[str, ...], Any, dict[str, Any]]


@functools.lru_cache(maxsize=256)
def _described(wkt: str) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the attributes of a CRS, of its x axis and of its y axis."""
    import pyproj

    crs = pyproj.CRS(wkt)
    axes = {axis.get("axis"): axis for axis in crs.cs_to_cf()}
    return crs.to_cf() | {"spatial_ref": wkt}, axes.get("X", {}), axes.get("Y", {})


def _coordinates(stack: FieldStack) -> dict[str, _Coordinate]:
    frame, (height, width) = stack.frame, stack.frame.inside.shape
    assert frame.crs is not None
    (crs, x_axis, y_axis), transform = _described(frame.crs.to_wkt()), frame.transform
    placed = crs | {"GeoTransform": " ".join(repr(float(each)) for each in transform.to_gdal())}
    coordinates: dict[str, _Coordinate] = {
        "time": (("time",), stack.times, {}),
        "band": (("band",), np.array(stack.bands, object), {}),
        "inside": (("y", "x"), frame.inside, {"long_name": "pixels of the field"}),
        _GRID_MAPPING: ((), np.int32(0), placed),
    }
    # The columns and rows of a rotated grid have no single x or y.
    if transform.b == transform.d == 0:
        coordinates["y"] = ("y",), transform.f + transform.e * (np.arange(height) + 0.5), y_axis
        coordinates["x"] = ("x",), transform.c + transform.a * (np.arange(width) + 0.5), x_axis
    return coordinates


def to_xarray(stack: FieldStack) -> "xarray.DataArray":
    import xarray

    frame = stack.frame
    attributes = {**frame.attributes, "id": frame.id, "part": frame.part, **frame.metadata}
    array = xarray.DataArray(stack.pixels, _coordinates(stack), _DIMENSIONS, "pixels", attributes)
    array.encoding["grid_mapping"] = _GRID_MAPPING
    return array


@functools.cache
def netcdf() -> Any:
    """Return the module netCDF4."""
    with warnings.catch_warnings():
        # NumPy itself hides this harmless warning of compiled modules, unless filters are reset.
        warnings.filterwarnings("ignore", "numpy.ndarray size changed")
        import netCDF4

    return netCDF4


def to_netcdf(stack: FieldStack) -> bytes:
    coordinates = _coordinates(stack)
    seconds = (stack.times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    coordinates["time"] = ("time",), seconds, _TIME
    # By this attribute, xarray reads the bytes as booleans.
    dimensions, inside, attributes = coordinates["inside"]
    coordinates["inside"] = dimensions, inside.astype(np.int8), attributes | {"dtype": "bool"}
    # A file that the library makes in memory is padded, and cannot be opened for appending.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stack.nc")
        with _NETCDF, netcdf().Dataset(path, "w") as file:
            _write(file, stack, coordinates)
        return path.read_bytes()


def _write(file: Any, stack: FieldStack, coordinates: dict[str, _Coordinate]) -> None:
    frame, values = stack.frame, stack.pixels
    # There is no `Conventions` attribute, since GDAL would then warn that `band` is not vertical.
    for name, size in zip(_DIMENSIONS, values.shape, strict=True):
        file.createDimension(name, size)
    written = []
    for name, (dimensions, data, attributes) in coordinates.items():
        kind = str if data.dtype == object else data.dtype
        variable = file.createVariable(name, kind, dimensions, zlib=name == "inside")
        variable.setncatts(attributes)
        written.append((variable, data))
    steps = max(1, min(len(values), _CHUNK_BYTES // (frame.inside.size * values.itemsize)))
    pixels = file.createVariable(
        "pixels",
        values.dtype,
        _DIMENSIONS,
        zlib=True,
        complevel=1,
        chunksizes=(steps, 1, *frame.inside.shape),
        fill_value=np.nan,
    )
    is_number = isinstance(frame.id, int) and abs(frame.id) < 2**63
    pixels.setncatts(
        {
            "grid_mapping": _GRID_MAPPING,
            "coordinates": f"inside {_GRID_MAPPING}",
            "id": frame.id if is_number else str(frame.id),
            "part": frame.part,
            "band_names": list(stack.bands),
        }
    )
    # Each change from defining variables to writing them flushes the file, so there is only one.
    for variable, data in [*written, (pixels, values)]:
        variable[...] = data
