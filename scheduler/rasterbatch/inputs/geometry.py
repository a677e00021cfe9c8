"""Geometry columns: decoding, the antimeridian and repair."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from numpy.typing import NDArray

from rasterbatch.inputs import columns, ogr
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.geometry import antimeridian
from rasterbatch_workers.geometry.shapes import Geometries as Geometries

if TYPE_CHECKING:
    from pyproj import CRS


@dataclass(frozen=True, slots=True)
class GeometryColumn:
    """The name, CRS and encoding that a file declares for its geometry column."""

    name: str
    crs: Any = None
    """Anything that `parse_crs` takes; None where the file does not say."""
    encoding: str = "WKB"


def declared_geometry(schema: pa.Schema) -> GeometryColumn | None:
    """Return the geometry column that GeoParquet's or GeoArrow's metadata describes."""
    try:
        if geo := (schema.metadata or {}).get(b"geo"):
            described = json.loads(geo)
            name = described["primary_column"]
            column = described["columns"][name]
            if name in schema.names:
                return GeometryColumn(
                    name, column.get("crs", antimeridian.LONLAT), column["encoding"]
                )
        for field in schema:
            tags = field.metadata or {}
            family, _, encoding = tags.get(b"ARROW:extension:name", b"").decode().partition(".")
            if family in ("geoarrow", "ogc"):
                described = json.loads(tags.get(b"ARROW:extension:metadata") or "{}")
                return GeometryColumn(field.name, described.get("crs"), encoding)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"its geometry metadata is damaged ({error!r}); export it again"
        ) from error
    return None


def parse_crs(crs: Any, fix: str) -> "CRS":
    """Return a pyproj CRS, or raise an InputError that ends with the advice in `fix`."""
    import pyproj

    try:
        return pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError as error:
        raise InputError(f"the CRS {crs!r:.200} is not known; {fix}") from error


def decode_geometries(column: pa.ChunkedArray, encoding: str = "WKB") -> Geometries:
    """Return WKB, WKT or GeoArrow values as geometries; None for one that cannot be read."""
    geometries: Geometries
    with np.errstate(invalid="ignore"):
        if pa.types.is_nested(column.type):
            geometries = _from_geoarrow(column.combine_chunks(), encoding)
        elif columns.is_text(column):
            text = pc.replace_substring(column, "\N{NO-BREAK SPACE}", " ").to_numpy()
            geometries = _parsed(shapely.from_wkt, text)
            unread = shapely.is_missing(geometries)  # Databases export WKB as hexadecimal text.
            geometries[unread] = _parsed(shapely.from_wkb, text[unread])
        else:
            geometries = _parsed(shapely.from_wkb, column.cast(pa.large_binary()).to_numpy())
    return geometries


def _parsed(parse: Callable[..., Geometries], values: NDArray[np.object_]) -> Geometries:
    """Parse the values with a shapely function, approximating curves by straight segments."""
    with suppress(NotImplementedError):  # What shapely raises for a curve.
        return parse(values, on_invalid="fix")
    geometries: Geometries = np.full(len(values), None, object)
    curved = []
    for row, value in enumerate(values):
        try:
            geometries[row] = parse(value, on_invalid="fix")
        except NotImplementedError:
            curved.append(row)
    geometries[curved] = shapely.from_wkb(ogr.linearised(values[curved]), on_invalid="fix")
    return geometries


def _from_geoarrow(array: pa.Array, encoding: str) -> Geometries:
    if encoding.upper() not in shapely.GeometryType.__members__:
        raise InputError("its geometry column is in an unknown encoding; write it as WKB or WKT")
    values, offsets = array.drop_null(), []
    while pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        offsets.append(np.append(0, pc.list_value_length(values).to_numpy().cumsum()))
        values = values.flatten()
    if pa.types.is_struct(values.type):
        points = np.column_stack([values.field("x"), values.field("y")])
    else:
        points = np.reshape(values.flatten(), (len(values), -1))[:, :2]
    geometries = np.full(len(array), None, object)
    geometries[np.asarray(array.is_valid())] = shapely.from_ragged_array(
        shapely.GeometryType[encoding.upper()], points, offsets[::-1] or None
    )
    return geometries


def without_non_finite(geometries: Geometries) -> Geometries:
    """Return the geometries in two dimensions, with None for any that has a NaN or infinity."""
    try:
        points, rows = shapely.get_coordinates(geometries, return_index=True)
    except shapely.errors.GEOSException as error:
        # pyogrio does not linearise curves inside a collection, and shapely raises only when such a
        # geometry is used.
        raise InputError("a geometry collection holds a curve; convert curves to lines") from error
    finite = geometries.copy()
    finite[rows[~np.isfinite(points).all(axis=1)]] = None
    has_z = shapely.get_coordinate_dimension(finite) > 2
    finite[has_z] = shapely.force_2d(finite[has_z])
    return finite


def unwrapped(geometries: Geometries, first_row: int) -> Geometries:
    """Return lon/lat geometries in which a part from 179.9 to -179.9 runs to 180.1.

    Raises InputError for a geometry that could be meant either way round the Earth.
    """
    result, ambiguous = antimeridian.unwrap(geometries)
    if ambiguous.any():
        raise InputError(
            f"feature {first_row + ambiguous.argmax() + 1} has an edge that spans more than 180 "
            "degrees of longitude, which could be meant either way round the Earth; to cross the "
            "antimeridian, split the feature there or write 190 for -170, and to go the long way "
            "round, add a vertex in the middle of the edge"
        )
    return result


def repaired(geometries: Geometries) -> tuple[Geometries, dict[int, str]]:
    """Return the repaired geometries, and the reason why each invalid row was invalid.

    A geometry that is empty, or that collapses to a lower dimension, becomes None.
    """
    rows = np.flatnonzero(~shapely.is_valid(geometries) & ~shapely.is_missing(geometries))
    valid = geometries.copy()
    valid[rows] = shapely.make_valid(geometries[rows], method="structure", keep_collapsed=False)
    valid[shapely.is_empty(valid)] = None
    return valid, dict(zip(rows.tolist(), shapely.is_valid_reason(geometries[rows]), strict=True))
