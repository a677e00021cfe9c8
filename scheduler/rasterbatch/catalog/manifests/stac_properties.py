"""The properties of STAC Items as columns, whose types do not depend on the day's values."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import pyarrow as pa

from rasterbatch.catalog import provenance
from rasterbatch.catalog.manifests.stac_assets import Item
from rasterbatch.catalog.selection import Selection
from rasterbatch.inputs.locations import redacted

# Past this many names, only those that the job uses are read.
_MAX_NAMES = 256
_TIME_NAME = re.compile(r"(datetime|generation_time|^(created|updated|published|expires))$")
# stac-geoparquet has these members of an Item among the columns of its properties.
_MEMBERS = frozenset(
    {"type", "stac_version", "stac_extensions", "geometry", "bbox", "links", "assets"}
)
_GRID = ("proj:transform", "proj:code", "proj:epsg", "proj:wkt2")
_TEXTS = pa.list_(pa.string())


class PropertyColumns:
    """Collects the properties of Items, batch by batch.

    Of a property that the selection does not need, only the name is kept, as a column of no type.
    """

    def __init__(self, selection: Selection) -> None:
        named = selection.filter.names if selection.filter else ()
        self._needed = {*provenance.NAMES, *named, *selection.keep, "collection"}
        self._reads_all = selection.all_properties
        self._chunks: dict[str, dict[int, pa.Array]] = {}
        self._sizes: list[int] = []

    def add(self, items: Sequence[Item]) -> None:
        rows = [_properties(item) for item in items]
        for name in dict.fromkeys(name for row in rows for name in row):
            needed = name in self._needed
            if needed or name in self._chunks or len(self._chunks) < _MAX_NAMES:
                chunks = self._chunks.setdefault(name, {})
                if needed or self._reads_all:
                    chunks[len(self._sizes)] = _typed([row.get(name) for row in rows])
        self._sizes.append(len(rows))

    def columns(self) -> dict[str, pa.ChunkedArray]:
        """Return the columns, with a row for each Item."""
        return {name: self._joined(name, chunks) for name, chunks in self._chunks.items()}

    def _joined(self, name: str, chunks: dict[int, pa.Array]) -> pa.ChunkedArray:
        kinds = {chunk.type for chunk in chunks.values()} or {pa.null()}
        if len(kinds) > 1:
            kinds, chunks = {pa.string()}, {n: _as_text(c.to_pylist()) for n, c in chunks.items()}
        kind = kinds.pop()
        parts = [chunks.get(n, pa.nulls(size, kind)) for n, size in enumerate(self._sizes)]
        column = pa.chunked_array(parts, kind)
        if kind == pa.string() and _TIME_NAME.search(name):
            return provenance.iso_times(column)
        return redacted(column)


def _properties(item: Item) -> dict[str, Any]:
    stated = {**item["properties"], "id": item["id"], "collection": item.get("collection")}
    if not stated.get("proj:transform"):
        # Many catalogues state the grid for each asset, and not for the Item.
        assets = (item["assets"][key] for key in sorted(item["assets"]))
        gridded = (a for a in assets if isinstance(a, Mapping) and a.get("proj:transform"))
        first: Mapping[str, Any] = next(gridded, {})
        stated |= {name: first[name] for name in _GRID if first.get(name)}
    return {str(n): value for n, value in stated.items() if value is not None and n not in _MEMBERS}


def _typed(values: list[Any]) -> pa.Array:
    """Return booleans, floats or lists of text where every value is one, and otherwise text."""
    present = [value for value in values if value is not None]
    if all(isinstance(value, bool) for value in present):
        return pa.array(values, pa.bool_())
    # JSON has one type of number, and a server writes 0.0 as 0.
    if all(isinstance(v, int | float) and not isinstance(v, bool) for v in present):
        with suppress(OverflowError):
            return pa.array([None if v is None else float(v) for v in values], pa.float64())
    if all(isinstance(v, list) and all(isinstance(each, str) for each in v) for v in present):
        return pa.array(values, _TEXTS)
    return _as_text(values)


def _as_text(values: Iterable[Any]) -> pa.Array:
    return pa.array(map(_spelled, values), pa.string())


def _spelled(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < sys.maxsize:
        return str(int(value))
    return value.isoformat() if isinstance(value, date) else json.dumps(value, default=str)
