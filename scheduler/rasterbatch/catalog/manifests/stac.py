"""STAC Items as a catalog: one row per asset."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.footprints import footprints
from rasterbatch.catalog.manifests import stac_assets
from rasterbatch.catalog.manifests.manifest import MISSING_ASSET_SIZE
from rasterbatch.catalog.manifests.stac_assets import Item
from rasterbatch.catalog.manifests.stac_properties import PropertyColumns
from rasterbatch.catalog.manifests.stac_radiometry import radiometry
from rasterbatch.catalog.model import COLUMNS, PROPERTY_PREFIX, Catalog
from rasterbatch.catalog.selection import Selection
from rasterbatch.inputs import geometry
from rasterbatch.inputs.geojson import shapes
from rasterbatch.inputs.times import TIMESTAMP, times
from rasterbatch_workers.core import uris
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.pixels.band_names import advice
from rasterbatch_workers.storage.clouds.planetary_hrefs import SIGNER, is_planetary_item

_BATCH_ITEMS = 1024
_TIMES = ("datetime", "start_datetime", "end_datetime")
_PER_ASSET = (
    "uri",
    "size",
    "asset",
    "scale",
    "offset",
    "nodata",
    "band_names",
    "offset_doubt",
    "signer",
)
_ROW = pa.schema([*((name, COLUMNS[name]) for name in _PER_ASSET), ("item", pa.int64())])


@dataclass(frozen=True, slots=True)
class _Identity:
    """The values that identify an Item. The id alone is not unique in some catalogues."""

    collection: str | None
    id: str
    first_href: str | None


def items_of_table(table: pa.Table) -> Iterator[Item]:
    """Yield the rows of stac-geoparquet, whose properties are columns, as Items."""
    column = geometry.declared_geometry(table.schema)
    for start in range(0, table.num_rows, _BATCH_ITEMS):
        batch = table.slice(start, _BATCH_ITEMS)
        items = [{"properties": row, **row} for row in batch.to_pylist()]
        if column:
            outlines = geometry.decode_geometries(batch[column.name], column.encoding)
            for item, outline in zip(items, outlines, strict=True):
                item["geometry"] = outline
        yield from items


def read_items(items: Iterable[Item], selection: Selection, *, lone: bool) -> Catalog:
    """Return one row per wanted asset; `lone` means that the manifest is a single Item's file."""
    identities: dict[_Identity, int] = {}
    available: dict[str, str | None] = {}
    parts, outlines, item_times = [], [], []
    properties = PropertyColumns(selection)
    remaining, items_read = iter(items), 0
    while batch := list(islice(remaining, _BATCH_ITEMS)):
        rows, first_seen = [], []
        items_read += len(batch)
        for item in batch:
            try:
                rasters = stac_assets.rasters_of(item, prefer_s3=selection.prefer_s3)
                available |= {
                    k: stac_assets.common_name(a) for k, a in rasters.items() if k not in available
                }
                identity = _identity(item, rasters)
                if identity not in identities:
                    identities[identity] = len(identities)
                    first_seen.append(item)
                    item_times.append(_item_times(item))
                found = _rows(item, rasters, selection, lone)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                name = item.get("id", len(identities) + 1)
                raise InputError(
                    f"Item {name} is not valid STAC ({error!r}); correct it"
                ) from error
            rows += [row | {"item": identities[identity]} for row in found]
        parts.append(pa.Table.from_pylist(rows, _ROW))
        outlines.append(footprints(shapes([item.get("geometry") for item in first_seen])))
        properties.add(first_seen)
    if not identities:
        return Catalog.empty()
    table = pa.concat_tables(parts)
    _check_wanted(table, selection.assets, available, items_read)
    catalog = _catalog(table, _scenes(identities), outlines, item_times)
    columns = properties.columns().items()
    return catalog.with_columns(**{PROPERTY_PREFIX + n: c.take(table["item"]) for n, c in columns})


def _catalog(
    table: pa.Table, names: list[str], outlines: list[pa.Array], item_times: list[list[str | None]]
) -> Catalog:
    """Return the rows of the assets, each with the name, outline and times of its Item."""
    dates, starts, ends = (
        times(pa.chunked_array([[each[n] for each in item_times]], pa.string()), name).cast(
            TIMESTAMP
        )
        for n, name in enumerate(_TIMES)
    )
    scenes = pc.take(pa.array(names, pa.string()), table["item"])
    placeholder_uris = pc.binary_join_element_wise(scenes, table["asset"], "#")
    objects = (
        table.drop_columns("item")
        .set_column(0, "uri", pc.coalesce(table["uri"], placeholder_uris))
        .append_column("scene", scenes)
        .append_column("geometry", pa.chunked_array(outlines, pa.binary()).take(table["item"]))
        .append_column("start", starts.take(table["item"]))
        .append_column("end", ends.take(table["item"]))
    )
    extra = {"datetime": pc.coalesce(dates, starts)}
    if dates.null_count and ends.null_count < len(ends):
        # For an Item that has only a range, `datetime` is its start. Results and the manifest of
        # chips also need its end.
        extra["end_datetime"] = pc.if_else(dates.is_null(), ends, None)
    return Catalog(objects, {name: column.take(table["item"]) for name, column in extra.items()})


def _identity(item: Item, rasters: Mapping[str, stac_assets.StacAsset]) -> _Identity:
    hrefs = (stac_assets.location_of(asset, _self_link(item)) for asset in rasters.values())
    return _Identity(item.get("collection"), str(item["id"]), redact(min(hrefs, default="")))


def _item_times(item: Item) -> list[str | None]:
    item_times = map(item["properties"].get, _TIMES)
    return [str(moment) if moment else None for moment in item_times]


def _self_link(item: Item) -> str | None:
    hrefs = (link["href"] for link in item.get("links") or [] if link.get("rel") == "self")
    return next((href for href in hrefs if uris.scheme(href) or href.startswith("/")), None)


def _rows(
    item: Item, rasters: Mapping[str, stac_assets.StacAsset], selection: Selection, lone: bool
) -> list[dict[str, Any]]:
    file = selection.manifest if isinstance(selection.manifest, str) else selection.stac
    # Resolve a single Item's hrefs against its file: a copied Item keeps its old self link,
    # although its assets were copied with it.
    document = file if lone and file else _self_link(item) or file
    signer = SIGNER if is_planetary_item(item) else None
    rows = []
    for name, key in stac_assets.choose(item, rasters, selection.assets).items():
        if key is None:
            row: dict[str, Any] = {"size": MISSING_ASSET_SIZE}
        else:
            row = {"uri": stac_assets.location_of(rasters[key], document), **radiometry(item, key)}
            row["band_names"] = stac_assets.band_names_of(item, key)
        rows.append(row | {"asset": name, "signer": signer})
    return rows


def _scenes(identities: Iterable[_Identity]) -> list[str]:
    """Return a unique scene name per Item: its id, plus its collection or a number if needed."""
    collections = Counter(id_ for _, id_ in {(item.collection, item.id) for item in identities})
    seen: Counter[str] = Counter()
    scenes = []
    for item in identities:
        name = f"{item.collection}/{item.id}" if collections[item.id] > 1 else item.id
        seen[name] += 1
        scenes.append(name if seen[name] == 1 else f"{name}~{seen[name]}")
    return scenes


def _check_wanted(
    rows: pa.Table, wanted: tuple[str, ...], available: dict[str, str | None], items: int
) -> None:
    lacking = rows["asset"].filter(rows["size"].is_valid()).to_pylist()
    if absent := [name for name in wanted if lacking.count(name) == items]:
        names = [
            f"{k} ({common})" if common and common != k else k for k, common in available.items()
        ]
        raise InputError(
            f"no Item has the asset {', '.join(absent)}; "
            f"the raster assets are {', '.join(names) or 'none'}{advice(absent, list(available))}"
        )
