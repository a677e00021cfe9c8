"""Filling `platform`, `tile` and `processed` from the names that catalogues have for them."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import Catalog
from rasterbatch.inputs.columns import as_text, find_column, is_text
from rasterbatch.inputs.times import TIMESTAMP

Columns = Mapping[str, pa.ChunkedArray]

_PROCESSED = ("processed", "s2:generation_time", "processing:datetime", "updated")
# Each entry has the prefix that STAC's grid extension gives such a tile, and the tile's parts with
# their widths. One tile thus has one name, whichever properties a catalogue uses.
_TILES: tuple[tuple[str, dict[str, int]], ...] = (
    ("", {"tile": 0}),
    ("", {"grid:code": 0}),
    ("MGRS-", {"s2:mgrs_tile": 5}),
    ("MGRS-", {"mgrs:utm_zone": 2, "mgrs:latitude_band": 1, "mgrs:grid_square": 2}),
    ("MGRS-", {"sentinel:utm_zone": 2, "sentinel:latitude_band": 1, "sentinel:grid_square": 2}),
    ("WRS2-", {"landsat:wrs_path": 3, "landsat:wrs_row": 3}),
    ("MSIN-", {"modis:horizontal-tile": 2, "modis:vertical-tile": 2}),
    ("", {"odc:region_code": 0}),
    ("", {"cubedash:region_code": 0}),
)
_PRODUCTS = ("s2:product_uri", "sentinel:product_id")
_CRS = ("proj:code", "proj:epsg", "proj:wkt2")
NAMES = frozenset(
    {"platform", "proj:transform", *_CRS, *_PROCESSED, *_PRODUCTS}
    | {name for _, parts in _TILES for name in parts}
)
"""The properties that `with_provenance` reads."""


def with_provenance(catalog: Catalog) -> Catalog:
    """Return the catalog with the three columns filled where its other columns give them.

    An unreadable value leaves a null, since a column of such a name may hold something else.
    """
    columns = catalog.properties | catalog.extra_columns
    platform = _text(columns, "platform")
    candidates = {
        "platform": [None if platform is None else pc.utf8_lower(platform)],
        "tile": list(_tiles(columns)),
        "processed": [iso_times(columns[n]) for each in _PROCESSED if (n := _find(columns, each))],
    }
    for name, found in candidates.items():
        known = [
            column
            for column in (catalog.column(name), *found)
            if column is not None and column.null_count < len(column)
        ]
        if known:
            catalog = catalog.with_columns(**{name: pc.coalesce(*known)})
    return catalog


def iso_times(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column as timestamps, with null for any value that is no time in ISO 8601."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(TIMESTAMP, safe=False)
    if not is_text(column):
        return pa.chunked_array([pa.nulls(len(column), TIMESTAMP)])
    with suppress(pa.ArrowInvalid):
        return column.cast(TIMESTAMP)
    return _mapped(column, _iso_time, TIMESTAMP)


def _iso_time(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


def _mapped(text: pa.ChunkedArray, convert: Callable[[str], Any], kind: pa.DataType) -> Any:
    distinct = text.unique().drop_null()
    return pc.take(pa.array(map(convert, distinct.to_pylist()), kind), pc.index_in(text, distinct))


def _find(columns: Columns, name: str) -> str | None:
    return find_column(columns, name, name.replace(":", "_"))


def _text(columns: Columns, name: str) -> pa.ChunkedArray | None:
    if found := _find(columns, name):
        with suppress(pa.ArrowException):
            return as_text(columns[found])
    return None


def _tiles(columns: Columns) -> Iterator[pa.ChunkedArray]:
    for prefix, widths in _TILES:
        parts = [
            pc.utf8_lpad(text, width, "0")
            for name, width in widths.items()
            if (text := _text(columns, name)) is not None
        ]
        if len(parts) == len(widths):
            tiles = pc.binary_join_element_wise(prefix, *parts, "")
            yield pc.replace_substring_regex(tiles, r"^MGRS-(\d\D)", r"MGRS-0\1")
    for product in _PRODUCTS:
        if (text := _text(columns, product)) is not None:
            codes = pc.struct_field(pc.extract_regex(text, r"_T(?P<code>\d\d[A-Z]{3})_"), 0)
            yield pc.binary_join_element_wise("MGRS-", codes, "")
    systems = [text for name in _CRS if (text := _text(columns, name)) is not None]
    if systems and (name := _find(columns, "proj:transform")):
        transforms = columns[name]
        if not is_text(transforms):
            spelled = (json.dumps(each, default=str) for each in transforms.to_pylist())
            transforms = pa.chunked_array([pa.array(spelled, pa.string())])
        crs = pc.replace_substring_regex(pc.coalesce(*systems), r"^(\d+)$", r"EPSG:\1")
        yield pc.binary_join_element_wise(crs, _mapped(transforms, _corner, pa.string()), " ")


def _corner(transform: str) -> str | None:
    """Return the origin of a transform, which the assets of one tile share at any resolution."""
    with suppress(ValueError, TypeError, LookupError, OverflowError, RecursionError):
        terms = json.loads(transform)
        return f"{float(terms[2]):.10g} {float(terms[5]):.10g}"
    return None
