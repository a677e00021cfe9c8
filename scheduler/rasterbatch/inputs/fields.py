"""Fields files: geometries with ids, from any vector format or from memory."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import shapely

from rasterbatch.inputs import archives, columns, geojson, geometry, kml, ogr, shapefiles, tables
from rasterbatch.inputs.documents import is_json, json_batches
from rasterbatch.inputs.files import gunzip, is_zip, path_of, reading, unzip
from rasterbatch.inputs.geometry import Geometries
from rasterbatch.inputs.headroom import check_headroom
from rasterbatch.inputs.layers import refuse_layer
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.packed import BATCH_BYTES, PARSED_BYTES, PackedGeometries
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.geometry import shapes
from rasterbatch_workers.geometry.antimeridian import LONLAT
from rasterbatch_workers.storage.store import Store

if TYPE_CHECKING:
    from pyproj import CRS

_GEOMETRY_COLUMNS = (
    "geometry",
    "wkt",
    "geom",
    "the_geom",
    "wkb",
    "wkb_geometry",
    "geometry_wkt",
    ".geo",
)
_LONGITUDES = ("lon", "longitude", "lng", "long")
_LATITUDES = ("lat", "latitude")
_KNOWN_COLUMNS = (*_GEOMETRY_COLUMNS, *_LONGITUDES, *_LATITUDES, "x", "y")
_CRS_ADVICE = "state the right one with --fields-crs, such as EPSG:32633"
# The edge of a global grid can lie half a cell beyond the pole.
_MAX_LATITUDE = 90.5
_MAX_LONGITUDE = 360.5


async def load_fields(
    store: Store,
    location: Any,
    *,
    id_column: str | None,
    crs: str | None,
    layer: str | None = None,
    with_attributes: bool = True,
    memory_bytes: int | None = None,
) -> Windows:
    """Return the fields from a full URI (one GET per file) or from an object in memory.

    `crs` overrides the CRS that the fields declare; "raster" means that they are in each raster's
    own CRS. An invalid geometry is recorded in `problems` instead of raising an error. Without
    `with_attributes`, unreadable attribute columns other than the ids are ignored. A file that
    cannot be loaded within `memory_bytes` is refused.
    """
    with reading("fields", location):
        if isinstance(location, str):
            table = await _fetch(store, location, layer, memory_bytes)
        else:
            refuse_layer(layer)
            table = _from_memory(location)
        return await asyncio.to_thread(_fields, table, id_column, crs, with_attributes)


async def _fetch(
    store: Store, uri: str, layer: str | None, memory_bytes: int | None
) -> tables.Table:
    data = await asyncio.to_thread(gunzip, (await store.read(uri)).data)
    check_headroom(data, memory_bytes)
    if is_zip(data):
        return await asyncio.to_thread(
            lambda: _from_dataset(*archives.dataset_in(unzip(data), layer))
        )
    if extension := ogr.extension_of(data):
        companions = await shapefiles.fetch_companions(store, uri) if extension == ".shp" else {}
        dataset = ogr.Dataset(PurePosixPath(path_of(uri)).stem, {extension: data, **companions})
        return await asyncio.to_thread(_from_dataset, dataset, layer)
    if is_json(data):
        table = await asyncio.to_thread(_from_json, json_batches(data))
    else:
        table = await asyncio.to_thread(tables.read_table, data, _KNOWN_COLUMNS)
    refuse_layer(layer)
    return table


def _from_dataset(dataset: ogr.Dataset, layer: str | None) -> tables.Table:
    if dataset.extension == ".kml":
        return kml.read_kml(dataset.files[".kml"], layer)
    return ogr.read_dataset(dataset, layer)


def _from_memory(value: Any) -> tables.Table:
    if hasattr(value, "iloc") or hasattr(value, "__arrow_c_stream__"):
        return tables.from_memory(value, _KNOWN_COLUMNS)
    several = isinstance(value, Iterable) and not isinstance(value, Mapping)
    values = list(value) if several else [value]
    if all(each is None or isinstance(each, shapely.Geometry) for each in values):
        wkb = shapely.to_wkb(np.array(values, object))
        return tables.Table(tables.with_geometry(pa.table({}), "geometry", wkb, None))
    return _from_json(iter([[getattr(each, "__geo_interface__", each) for each in values]]))


def _from_json(batches: Iterator[list[Any]]) -> tables.Table:
    first_batch = next(batches)
    if first_batch and geojson.is_geojson(first_batch[0]):
        return geojson.from_geojson(chain([first_batch], batches))
    return tables.from_json(chain([first_batch], batches), _KNOWN_COLUMNS)


def _fields(
    table: tables.Table, id_column: str | None, stated_crs: str | None, with_attributes: bool
) -> Windows:
    if not table.arrow.num_rows:
        raise InputError("it has no features; add at least one field")
    batches, column, declared_crs = _geometries(table.arrow)
    named_crs = None if stated_crs == "raster" else stated_crs or declared_crs
    crs = geometry.parse_crs(named_crs, _CRS_ADVICE) if named_crs else None
    problems: dict[int, str] = {}
    geometries = PackedGeometries.of(_usable(batches, crs, problems))
    return Windows(
        ids=table.ids(id_column),
        attributes=table.others([column], id_column) if with_attributes else {},
        geometries=geometries,
        crs=crs.to_wkt() if crs else None,
        problems=dict(sorted(problems.items())),
    )


def _usable(
    batches: Iterable[Geometries], crs: "CRS | None", problems: dict[int, str]
) -> Iterator[Geometries]:
    """Yield each batch repaired, and add to `problems` what was wrong with its rows."""
    first = 0
    for given in batches:
        finite = geometry.without_non_finite(given)
        if crs and crs.is_geographic:
            _check_degrees(finite, crs, first)
            finite = geometry.unwrapped(finite, first)
        usable, invalid = geometry.repaired(finite)
        problems |= {first + row: f"repaired: {reason}" for row, reason in invalid.items()}
        for row in np.flatnonzero(shapely.is_missing(usable)).tolist():
            problems[first + row] = f"unusable: {invalid.get(row) or _why_unusable(given[row])}"
        first += len(given)
        yield usable


def _geometries(table: pa.Table) -> tuple[Iterable[Geometries], str | None, Any]:
    """Return batches of geometries, their column (None for x and y) and the declared CRS."""
    names = table.column_names
    if column := geometry.declared_geometry(table.schema):
        return _decoded(table[column.name], column.encoding), column.name, column.crs
    if name := columns.find_column(names, *_GEOMETRY_COLUMNS):
        cells = table[name]
        if columns.is_text(cells) and columns.any_match(cells, r"^\s*\{"):
            decoded, declared = geojson.from_cells(cells, name)
            return _refuse_if_unreadable([decoded], cells, name), name, declared
        return _refuse_if_unreadable(_decoded(cells), cells, name), name, None
    for eastings, northings, crs in ((_LONGITUDES, _LATITUDES, LONLAT), ("x", "y", None)):
        x, y = columns.find_column(names, *eastings), columns.find_column(names, *northings)
        if x and y:
            points = np.column_stack([columns.numbers(table[x], x), columns.numbers(table[y], y)])
            parts = shapes.batches(len(points), BATCH_BYTES // PARSED_BYTES)
            return (shapely.points(points[part]) for part in parts), None, crs
    raise InputError(
        f"it has no geometry among its columns ({', '.join(names)}); "
        "add a WKT column named geometry, or columns named lon and lat"
    )


def _decoded(cells: pa.ChunkedArray, encoding: str = "WKB") -> Iterator[Geometries]:
    size = max(1, BATCH_BYTES // (PARSED_BYTES + 2 * cells.nbytes // len(cells)))
    for part in shapes.batches(len(cells), size):
        yield geometry.decode_geometries(cells[part], encoding)


def _refuse_if_unreadable(
    batches: Iterable[Geometries], cells: pa.ChunkedArray, name: str
) -> Iterator[Geometries]:
    """Yield the batches, and then raise InputError if none of them held a geometry."""
    readable = False
    for batch in batches:
        readable = readable or not shapely.is_missing(batch).all()
        yield batch
    if not readable:
        fix = "write geometries as WKT, such as POINT (5.1 52.3)"
        columns.refuse_rows(np.ones(len(cells), bool), cells, name, fix)


def _check_degrees(geometries: Geometries, crs: "CRS", first_row: int) -> None:
    degrees = np.degrees(
        np.abs(shapely.bounds(geometries)) * crs.axis_info[0].unit_conversion_factor
    )
    impossible = (degrees > [_MAX_LONGITUDE, _MAX_LATITUDE] * 2).any(axis=1)
    if impossible.any():
        row = int(impossible.argmax())
        bounds = ", ".join(f"{value:.9g}" for value in geometries[row].bounds)
        raise InputError(
            f"feature {first_row + row + 1} has the bounds ({bounds}), which cannot be longitudes "
            f"and latitudes, yet the CRS is {crs.name}; {_CRS_ADVICE}, or put longitude first"
        )


def _why_unusable(given: Any) -> str:
    if given is None:
        return "the geometry is missing or cannot be read"
    return "the geometry is empty" if given.is_empty else "a coordinate is not a finite number"
