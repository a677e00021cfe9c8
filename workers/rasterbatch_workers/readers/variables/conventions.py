"""What the CF conventions say of a file's arrays: their grids, times and valid values."""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import cftime
import numpy as np
import pyproj
from numpy.typing import NDArray

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.raster import RasterMetadata
from rasterbatch_workers.readers.variables.arrays import (
    Array,
    Axes,
    Unsuitable,
    Validity,
    Variable,
    Variables,
    spelled,
)
from rasterbatch_workers.storage.unit_io import UnitIO

_DEGREES = {"x": r"(?i)degrees?_?e(ast)?|lon(gitude)?", "y": r"(?i)degrees?_?n(orth)?|lat(itude)?"}
_PROJECTED = {
    "x": r"x|projection_x_coordinate|grid_longitude|rlon|easting",
    "y": r"y|projection_y_coordinate|grid_latitude|rlat|northing",
}
_METRES = {"km": 1000, "kilometer": 1000, "kilometre": 1000, "m": 1, "meter": 1, "metre": 1}
# NetCDF gives these values to the cells that were never written.
_DEFAULT_FILL = {"i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295}
_DEFAULT_FILL_FLOAT = 9.969209968386869e36
# Coordinates are often rounded. They may miss an even spacing by this share of a cell.
_SPACING_TOLERANCE = 0.02
_MAX_AXIS_LENGTH = 2**22
_MAX_BANDS = 2**16
_REGRID = "regrid it first, for example with gdalwarp or cdo remapbil"


def variables_of(arrays: Sequence[Array], unit_io: UnitIO, *, is_netcdf: bool) -> Variables:
    """Return the rasters among a file's arrays, by the names that they have as assets."""
    file = _File(arrays, unit_io, is_netcdf)
    helpers = {
        helper.name
        for array in arrays
        for key in ("bounds", "climatology", "coordinates")
        for helper in file.named(array, key)
    }
    rasters = [
        array
        for array in arrays
        if len(array.shape) > 1 and array.dtype.kind in "iuf" and array.name not in helpers
    ]
    rasters = [each for each in rasters if file.spatial_axes(each)] or rasters
    short_names = Counter(map(_short_name, rasters))
    found: Variables = {}
    for array in rasters:
        name = _short_name(array)
        name = name if short_names[name] == 1 else array.name.replace("/", "_")
        try:
            found[name] = file.variable(array)
        except Unsuitable as problem:
            found[name] = problem.with_traceback(None)
    return found


class _File:
    """Interprets the arrays of one file, and reads each coordinate once."""

    def __init__(self, arrays: Sequence[Array], unit_io: UnitIO, is_netcdf: bool) -> None:
        self._arrays = {array.name: array for array in arrays}
        self._is_netcdf = is_netcdf
        self._values = functools.cache(lambda array: _coordinates(array, unit_io))
        self._steps = functools.cache(lambda array: _steps(array, self._values(array)))
        self._axes = [a for a in arrays if len(a.shape) == 1 and a.dtype.kind in "iuf"]
        self._unnamed = [a for a in self._axes if _is_time(a) or _role(a)]

    def named(self, array: Array, attribute: str) -> list[Array]:
        """Return the arrays that an attribute names, in the array's own group or at the root."""
        group = array.name.removesuffix(_short_name(array))
        names = (name.strip(":/") for name in array.text(attribute).split())
        found = (self._arrays.get(group + name) or self._arrays.get(name) for name in names)
        return [each for each in found if each]

    def coordinates(self, array: Array) -> list[tuple[int | None, Array]]:
        """Return an array's coordinates, each with its axis; None for a single value."""
        found: list[tuple[int | None, Array]] = []
        others = self.named(array, "coordinates")
        for axis, dimension in enumerate(array.dimensions):
            own = [self._arrays.get(dimension), *others]
            found += [(axis, each) for each in own if each and each.dimensions == (dimension,)]
        if not any(array.dimensions):
            # Plain HDF5 links no coordinates, so they are matched by length, in the usual order.
            free = list(range(len(array.shape)))
            near = [e for e in self._unnamed if array.name.startswith(e.name.rpartition("/")[0])]
            for each in sorted(near, key=lambda each: ("x", "y", "").index(_role(each))):
                if fitting := [axis for axis in free if array.shape[axis] == each.shape[0]]:
                    free.remove(fitting[-1])
                    found.append((fitting[-1], each))
        found += [(None, each) for each in others if not each.shape]
        return [(axis, each) for axis, each in found if each.dtype.kind in "iuf"]

    def spatial_axes(self, array: Array) -> tuple[tuple[int, Array], tuple[int, Array]] | None:
        """Return the axis and the coordinate of y and of x."""
        roles = {_role(c): (a, c) for a, c in self.coordinates(array)[::-1] if a is not None}
        y, x = roles.get("y"), roles.get("x")
        return (y, x) if y and x and y[0] != x[0] else None

    def variable(self, array: Array) -> Variable:
        axes, grid = self._grid(array)
        times = [
            (axis, each)
            for axis, each in self.coordinates(array)
            if _is_time(each) and axis not in (axes.y, axes.x)
        ]
        steps = {"": 0}
        if times:
            axis, time = max(times, key=lambda pair: _time_rank(pair[1]))
            axes, steps = axes._replace(time=axis), self._steps(time)
        bands = math.prod(n for axis, n in enumerate(array.shape) if axis not in axes[:3])
        if not 0 < bands <= _MAX_BANDS or not grid.rect.area:
            raise Unsuitable(f"it is empty, or has more than {_MAX_BANDS:,} bands in a step")
        dtype = array.dtype.newbyteorder("=")
        if array.text("_Unsigned").lower() == "true" and dtype.kind == "i":
            dtype = np.dtype(f"u{dtype.itemsize}")
        scale, offset = _packing(array)
        nodata, validity = _validity(array, dtype, self._is_netcdf)
        ends_early = axes.time is not None and len(steps) > array.shape[axes.time]
        chunks = array.chunks_from(min(axes.y, axes.x))
        info = RasterMetadata(
            grid,
            dtype.name,
            (min(chunks[axes.y], grid.height), min(chunks[axes.x], grid.width)),
            (nodata,) * bands,
            (scale,) * bands,
            (offset,) * bands,
            alpha=None,
            has_mask=validity != Validity() or ends_early,
        )
        return Variable(array, axes, info, steps, validity)

    def _grid(self, array: Array) -> tuple[Axes, GeoBox]:
        if not (spatial := self.spatial_axes(array)):
            if any(_role(each) for each in self.named(array, "coordinates")):
                raise Unsuitable(f"its longitudes and latitudes form no regular grid; {_REGRID}")
            rank = len(array.shape)
            return Axes(rank - 2, rank - 1), GeoBox(array.shape[-1], array.shape[-2], None, None)
        (y_axis, y), (x_axis, x) = spatial
        if (*y.shape, *x.shape) != (array.shape[y_axis], array.shape[x_axis]):
            raise Unsuitable(f"its size is not that of its coordinates {y.name} and {x.name}")
        mapping = next(iter(self.named(array, "grid_mapping")), None)
        crs = _crs(mapping, in_degrees=_matches(_DEGREES["x"], x) and _matches(_DEGREES["y"], y))
        xs, ys = (self._values(each) * _unit_factor(each, crs) for each in (x, y))
        if crs and crs.is_geographic:
            xs = np.unwrap(xs, period=360)
        width, height = _spacing(x, xs), _spacing(y, ys)
        # An axis of one cell has no spacing of its own, so the cells are taken to be square.
        width, height = width or height, height or width
        if not width:
            raise Unsuitable("it has one cell, of unknown size; use a larger part of the grid")
        transform = width, 0.0, float(xs.min()) - width / 2, 0.0, -height, ys.max() + height / 2
        axes = Axes(y_axis, x_axis, None, bool(ys[0] < ys[-1]), bool(xs[0] > xs[-1]))
        wkt = crs.to_wkt() if crs else None
        return axes, GeoBox(len(xs), len(ys), tuple(map(float, transform)), wkt)


def _short_name(array: Array) -> str:
    return array.name.rpartition("/")[2]


def _matches(pattern: str, array: Array) -> bool:
    clues = _short_name(array), *map(array.text, ("units", "standard_name", "axis"))
    return any(re.fullmatch(pattern, clue) for clue in clues)


def _role(array: Array) -> str:
    """Return "x" or "y" for a horizontal coordinate, and "" for any other array."""
    return next((r for r in "xy" if _matches(f"{_DEGREES[r]}|{_PROJECTED[r]}", array)), "")


def _is_time(array: Array) -> bool:
    return " since " in array.text("units").lower()


def _time_rank(array: Array) -> tuple[int, bool]:
    """Return a key by which the time that varies, and then the valid time, ranks highest."""
    return math.prod(array.shape), array.text("standard_name") != "forecast_reference_time"


def _packing(array: Array) -> tuple[float, float]:
    scale, offset = array.numbers("scale_factor"), array.numbers("add_offset")
    return float(scale[0]) if len(scale) else 1.0, float(offset[0]) if len(offset) else 0.0


def _coordinates(array: Array, unit_io: UnitIO) -> NDArray[Any]:
    if math.prod(array.shape) > _MAX_AXIS_LENGTH:
        raise Unsuitable(f"{array.name} has more than {_MAX_AXIS_LENGTH:,} values; split the file")
    values, (scale, offset) = array.values(unit_io), _packing(array)
    if not np.isfinite(values).all():
        raise Unsuitable(f"its coordinate {array.name} has missing values; fill them in")
    if values.dtype.kind == "f" and values.dtype.itemsize == 4 and not _is_time(array):
        # The shortest decimal is what the author meant, such as 0.1 for 0.100000001.
        values = values.astype(str).astype(np.float64)
    return values if (scale, offset) == (1, 0) else values.astype(np.float64) * scale + offset


def _spacing(axis: Array, centres: NDArray[Any]) -> float:
    """Return the size of an axis's cells, or 0 if it has only one."""
    if not len(centres):
        raise Unsuitable(f"its coordinate {axis.name} is empty")
    if len(centres) == 1:
        return 0
    even, step = np.linspace(centres[0], centres[-1], len(centres), retstep=True)
    rounding = np.spacing(np.abs(centres).max().astype("f4")) if axis.dtype.itemsize == 4 else 0
    if not step or np.abs(centres - even).max() > abs(step) * _SPACING_TOLERANCE + rounding:
        raise Unsuitable(f"its coordinate {axis.name} is not evenly spaced; {_REGRID}")
    return abs(float(step))


def _crs(mapping: Array | None, *, in_degrees: bool) -> pyproj.CRS | None:
    crs = None
    if mapping:
        stated = {
            name: value if isinstance(value, str) else value.squeeze().tolist()
            for name, value in mapping.attributes.items()
            if value is not None
        }
        with contextlib.suppress(pyproj.exceptions.CRSError, KeyError, ValueError):
            crs = pyproj.CRS.from_cf(stated)
        if crs is None and not in_degrees:
            raise Unsuitable(f"its grid mapping {mapping.name} is no known CRS; give it a crs_wkt")
    return pyproj.CRS.from_epsg(4326) if crs is None and in_degrees else crs


def _unit_factor(axis: Array, crs: pyproj.CRS | None) -> float:
    """Return what turns a coordinate into the units of its CRS."""
    if not crs or not crs.is_projected:
        return 1.0
    units = axis.text("units").lower().removesuffix("s")
    if units.startswith("rad"):
        raise Unsuitable(f"its coordinate {axis.name} is a scanning angle; {_REGRID}")
    return _METRES[units] / crs.axis_info[0].unit_conversion_factor if units in _METRES else 1.0


def _steps(time: Array, values: NDArray[Any]) -> dict[str, int]:
    units, calendar = time.text("units"), time.text("calendar").lower() or "standard"
    if units.startswith("nanoseconds"):
        units, values = units.replace("nano", "micro", 1), values // 1000
    try:
        moments = cftime.num2date(values, units, calendar) if len(values) else []
    except (ValueError, OverflowError, TypeError) as error:
        raise Unsuitable(
            f"its times in {units!r} cannot be read ({error}); store them as days or hours since "
            "a date"
        ) from error
    steps: dict[str, int] = {}
    for position, moment in enumerate(moments):
        try:
            real = datetime.fromisoformat(moment.isoformat()).replace(tzinfo=UTC)
        except ValueError as error:
            raise Unsuitable(
                f"its {calendar} calendar has the day {str(moment)[:10]}, which is no real date; "
                "convert the calendar first, for example with xarray's convert_calendar"
            ) from error
        name = spelled(np.datetime64(round(real.timestamp()), "s"))
        if steps.setdefault(name, position) != position:
            raise Unsuitable(f"it has two steps at {name}; remove one of them")
    return steps


def _validity(array: Array, dtype: np.dtype[Any], is_netcdf: bool) -> tuple[float | None, Validity]:
    """Return the nodata value, and the other stored values that are not data."""
    scale, offset = _packing(array)

    def stored(name: str) -> list[float]:
        values = array.numbers(name)
        if dtype.kind == "f" or (values.dtype.kind == "i" and dtype.kind != array.dtype.kind):
            with np.errstate(over="ignore"):
                values = values.astype(dtype)
        return list(values.tolist())

    def limits(name: str) -> list[float]:
        # Limits that are floats, on integers that are packed, are meant for the unpacked values.
        if array.numbers(name).dtype.kind == "f" and dtype.kind != "f" and scale > 0:
            unpacked = (scale, offset) != (1, 0)
            return [np.rint((v - offset) / scale) if unpacked else v for v in stored(name)]
        return stored(name)

    missing = stored("_FillValue") + stored("missing_value")
    default = _DEFAULT_FILL_FLOAT if dtype.kind == "f" else _DEFAULT_FILL.get(dtype.str[1:])
    if is_netcdf and default and "_FillValue" not in array.attributes:
        missing.append(default)
    missing = list(dict.fromkeys(missing))
    nodata, others = next(iter(missing), None), missing[1:]
    if nodata is not None and dtype.kind != "f" and abs(nodata) >= 2**53:
        nodata, others = None, list(missing)  # A double cannot hold this integer.
    both = limits("valid_range")
    low = (both[:1] or limits("valid_min") or [-math.inf])[0]
    high = (both[1:] or limits("valid_max") or [math.inf])[0]
    if dtype.kind != "f" and low <= np.iinfo(dtype).min and high >= np.iinfo(dtype).max:
        low, high = -math.inf, math.inf
    return nodata, Validity(tuple(others), low, high)
