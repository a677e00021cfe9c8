"""GeoJSON as a table. OGR is not used: it fetches linked CRSs and changes the types of ids."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from rasterbatch.inputs import tables
from rasterbatch.inputs.columns import find_column
from rasterbatch.inputs.geometry import Geometries
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.geometry.antimeridian import LONLAT

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError)


def is_geojson(value: Any) -> bool:
    members = ("features", "geometry", "coordinates", "geometries")
    return isinstance(value, Mapping) and "type" in value and any(m in value for m in members)


def features_of(values: Iterable[Any]) -> list[Mapping[str, Any]]:
    """Return a flat list of features from any mix of collections, features and geometries."""
    features = []
    for value in values:
        if not isinstance(value, Mapping):
            raise InputError(f"the entry {value!r:.200} is not a GeoJSON object; correct it")
        if isinstance(value.get("features"), list | tuple):
            features += features_of(value["features"])
        elif "coordinates" in value or "geometries" in value:
            features.append({"geometry": value})
        else:
            features.append(value)
    return features


def from_geojson(batches: Iterable[list[Any]]) -> tables.Table:
    """Return one row per feature; its own `id` is a column unless a property has that name."""
    properties, ids, wkb = [], [], []
    crs = None
    for values in batches:
        features = features_of(values)
        properties += [p if isinstance(p := f.get("properties"), dict) else {} for f in features]
        ids += [feature.get("id") for feature in features]
        wkb.append(shapely.to_wkb(shapes([feature.get("geometry") for feature in features])))
        crs = next((value["crs"] for value in values if value.get("crs")), crs)
    table = tables.from_records(properties)
    if ids.count(None) < len(ids) and not find_column(table.column_names, "id"):
        others = {name: table[name] for name in table.column_names}
        table = pa.table({"id": tables.as_column(ids), **others})
    return tables.Table(tables.with_geometry(table, "geometry", np.concatenate(wkb), _crs(crs)))


def from_cells(cells: pa.ChunkedArray, name: str) -> tuple[Geometries, str]:
    """Return the geometries and the CRS of a column of GeoJSON text, as Earth Engine writes."""
    values = [_parsed_cell(cell) for cell in cells.to_pylist()]
    declared = sorted({_crs(value.get("crs")) for value in values if value}) or [LONLAT]
    if len(declared) > 1:
        raise InputError(f"{name} mixes the CRSs {', '.join(declared)}; export it in one CRS")
    return shapes(values), declared[0]


def _parsed_cell(cell: str | None) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(cell or ""), dict):
            return value
    return None


def shapes(geometries: list[Any]) -> Geometries:
    """Return GeoJSON geometries as shapely geometries, with None for null or malformed ones."""
    result = np.full(len(geometries), None, object)
    # Building all polygons in one call is ten times faster. If a malformed ring makes that call
    # fail, the loop below builds them one by one.
    with suppress(*_MALFORMED), np.errstate(invalid="ignore"):
        rows = [row for row, g in enumerate(geometries) if g and g["type"] == "Polygon"]
        result[rows] = _polygons([geometries[row]["coordinates"] for row in rows])
    for row in np.flatnonzero(shapely.is_missing(result)):
        with suppress(*_MALFORMED), np.errstate(invalid="ignore"):
            result[row] = shapely.geometry.shape(geometries[row])
    return result


def _polygons(polygons: list[Any]) -> Geometries:
    rings = list(chain.from_iterable(polygons))
    points = np.array(list(chain.from_iterable(rings)), np.float64)
    closed = shapely.linearrings(points, indices=_owners(rings))
    built: Geometries = np.full(len(polygons), None, object)
    shapely.polygons(closed, indices=_owners(polygons), out=built)
    return built


def _owners(groups: list[Any]) -> NDArray[np.intp]:
    return np.repeat(np.arange(len(groups)), [len(group) for group in groups])


def _crs(member: Any) -> str:
    """Return the CRS that the 2008 form of GeoJSON may name."""
    match member:
        case {"properties": {"name": str(name)}} | str(name):
            return name
        case {"properties": {"code": code}}:
            return f"EPSG:{code}"
        case None:
            return LONLAT
        case other:
            return str(other)  # Refused later, unless the user states the CRS.
