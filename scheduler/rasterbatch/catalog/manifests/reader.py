"""Reading a manifest of any format, which is recognised by its content."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.manifests import native, tabular
from rasterbatch.catalog.manifests.inventory import (
    Inventory,
    is_inventory,
    parse_inventory,
    read_inventory,
)
from rasterbatch.catalog.manifests.keys import read_keys, repeats
from rasterbatch.catalog.manifests.manifest import Manifest, missing_assets
from rasterbatch.catalog.manifests.pystac_objects import as_documents, is_item_search, is_pystac
from rasterbatch.catalog.model import PROPERTY_PREFIX, Catalog
from rasterbatch.catalog.patterns.pattern import has_raster_extension
from rasterbatch.catalog.selection import Selection
from rasterbatch.catalog.sidecars import are_sidecars, attach_sidecars
from rasterbatch.inputs import columns, tables
from rasterbatch.inputs.delimited import find_header, first_lines
from rasterbatch.inputs.documents import is_json, json_batches
from rasterbatch.inputs.files import gunzip, path_of, reading
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.storage.store import Store, unless_missing

_FILE_NAME = re.compile(r"/|\.\w+\W*$")
# Markup, binary data, or a row of several cells.
_NOT_A_KEY = re.compile(
    r'(?i)^<|[\0-\x1f]|(\.tiff?|\.jp2|")[,;|]|[,;|]\s*"?\w+://|^\w+([,;|]\w+)+$'
)
_SEVERAL_CELLS = re.compile(r'[^"]*[,;]')


class ManifestMissing(InputError):
    """The manifest itself does not exist, so a listing could take its place."""


async def read_manifest(store: Store, selection: Selection) -> Manifest:
    """Return each object of `selection.manifest` once, with the sidecars that it names attached.

    An object that is an asset of several scenes has a row in each.

    Costs one GET, and one more per data file of an inventory. Of the selection's filters, only
    `assets` (for STAC) and `source` (for an inventory) apply here.
    """
    with reading("manifest", selection.manifest):
        if (found := await _load(store, selection)) is not None:
            if isinstance(found, Inventory):
                catalog = await read_inventory(store, found, selection.source)
                found = Manifest(catalog=catalog, format="s3-inventory", is_listing=True)
            # Rebinding `found` frees the original keys before the next step allocates memory.
            found = await asyncio.to_thread(_with_full_uris, found, selection.source)
            return await asyncio.to_thread(_cleaned, found)
    raise ManifestMissing(f"the manifest {redact(selection.manifest)} does not exist")


async def read_search(store: Store, selection: Selection) -> Manifest:
    """Return the answer of a search of `selection.stac`, as `read_manifest` would for a file."""
    with reading("STAC API", selection.stac):
        found = await _search(store, selection)
        return await asyncio.to_thread(lambda: _cleaned(_with_full_uris(found, selection.source)))


async def _search(store: Store, selection: Selection) -> Manifest:
    from rasterbatch.catalog.search.bridge import search_catalog

    catalog = await search_catalog(store, selection)
    return Manifest(catalog=catalog, format="stac")


async def _load(store: Store, selection: Selection) -> Manifest | Inventory | None:
    if is_item_search(selection.manifest):
        return await _search(store, selection)
    if not isinstance(selection.manifest, str):
        return await asyncio.to_thread(_from_memory, selection)
    if not scheme(selection.manifest) and await asyncio.to_thread(Path(selection.manifest).is_dir):
        raise InputError("it is a folder; name one file")
    body = await unless_missing(store.read(selection.manifest))
    return await asyncio.to_thread(_from_bytes, body.data, selection) if body else None


def _from_memory(selection: Selection) -> Manifest | Inventory:
    given = selection.manifest
    is_single = isinstance(given, Mapping) or is_pystac(given)
    is_stream = isinstance(given, Iterator) and not hasattr(given, "__arrow_c_stream__")
    if is_single or is_stream or isinstance(given, list | tuple):
        values = list(as_documents([given] if is_single else given))
        return _from_values(iter([values]), selection, "memory")
    return _from_table(tables.from_memory(given, tabular.LOCATION_COLUMNS), selection, "memory")


def _from_bytes(packed: bytes, selection: Selection) -> Manifest | Inventory:
    data = gunzip(packed)
    if tables.is_parquet(data):
        table = tables.from_parquet(data)
        return native.from_parquet(table.arrow) or _from_table(table, selection, "parquet")
    if is_json(data):
        return _from_values(json_batches(data), selection, "json")
    if selection.allow_empty and not data.strip():
        return Manifest(catalog=Catalog.empty(), format="text")
    lines = first_lines(data)
    header = find_header(data, tabular.LOCATION_COLUMNS)
    # A line such as "path" is a key, not a header, if a raster's name comes before it.
    if header and not any(map(has_raster_extension, lines[: header.lines - 1])):
        return _from_table(tables.from_delimited(data, header), selection, "csv")
    if batch := tabular.batch_operations(data):
        return _from_table(batch, selection, "s3-batch")
    _check_is_list(lines, selection.manifest)
    return _from_table(tabular.text_list(data), selection, "text")


def _check_is_list(lines: list[str], uri: str) -> None:
    """Raise InputError unless the lines look like keys, rather than some other kind of text."""
    filled = [line.strip() for line in lines if line.strip()]
    if not filled:
        raise InputError("it is empty; write it again")
    name = path_of(uri).lower().removesuffix(".gz")
    not_keys = [line for line in filled if _NOT_A_KEY.search(line)]
    if name.endswith(".csv"):
        not_keys += [line for line in filled if _SEVERAL_CELLS.match(line)]
    if not_keys or not (name.endswith(".txt") or any(map(_FILE_NAME.search, filled))):
        raise InputError(
            f"it is in no known format (it has the line {redact((not_keys or filled)[0])!r:.200}); "
            "write one key per line, JSON, or a table whose header has a column named uri"
        )


def _from_values(
    batches: Iterator[list[Any]], selection: Selection, encoding: str
) -> Manifest | Inventory:
    first_batch = next(batches)
    batches = chain([first_batch], batches)
    match first_batch:
        case [document] if native.is_native(document):
            return native.from_json(chain.from_iterable(batches))
        case [document] if is_inventory(document):
            return parse_inventory(document)
        case [{"type": "Catalog" | "Collection" as kind}, *_]:
            raise InputError(f"it is a STAC {kind}, whose links are not followed; give its Items")
        case [{"type": "FeatureCollection", "features": []}]:
            return Manifest(catalog=Catalog.empty(), format="stac")
        case [{"type": "Feature" | "FeatureCollection"}, *_] | [{"assets": {}}, *_]:
            return _from_features(first_batch, batches, selection)
    return _from_table(tables.from_json(batches, tabular.LOCATION_COLUMNS), selection, encoding)


def _from_features(
    first_batch: list[Any], batches: Iterator[list[Any]], selection: Selection
) -> Manifest:
    from rasterbatch.catalog.manifests.stac import read_items
    from rasterbatch.inputs.geojson import features_of, from_geojson

    if not any("assets" in feature for feature in features_of(first_batch)):
        return _from_table(from_geojson(batches), selection, "geojson")
    items = chain.from_iterable(map(features_of, batches))
    lone = len(first_batch) == 1 and "features" not in first_batch[0]
    return Manifest(catalog=read_items(items, selection, lone=lone), format="stac")


def _from_table(table: tables.Table, selection: Selection, encoding: str) -> Manifest:
    if "assets" in table.arrow.column_names and pa.types.is_nested(table.arrow["assets"].type):
        from rasterbatch.catalog.manifests.stac import items_of_table, read_items

        catalog = read_items(items_of_table(table.arrow), selection, lone=False)
        return Manifest(catalog=catalog, format="stac")
    return Manifest(catalog=tabular.from_table(table), format=encoding)


def _cleaned(manifest: Manifest) -> Manifest:
    """Return the manifest deduplicated, with sidecars attached and all-null columns dropped."""
    catalog = manifest.catalog
    repeated = repeats(catalog.objects["uri"])
    if repeated.any() and all(catalog.column(name) is not None for name in ("scene", "asset")):
        catalog, repeated = _with_shared_assets(catalog, repeated, manifest.format)
    catalog = catalog.filter(~repeated)
    if manifest.format != native.NAME:
        catalog = _with_sidecars(catalog, is_listing=manifest.is_listing)
    known = [
        name
        for name in catalog.objects.column_names
        if name == "uri" or name.startswith(PROPERTY_PREFIX) or catalog.column(name) is not None
    ]
    catalog = Catalog(catalog.objects.select(known), catalog.extra_columns)
    return replace(manifest, catalog=catalog, duplicates=int(repeated.sum()))


def _with_shared_assets(catalog: Catalog, repeated: Flags, encoding: str) -> tuple[Catalog, Flags]:
    """Return the catalog and its duplicate rows, keeping a shared object once per scene."""
    objects = catalog.objects
    row_keys = pc.binary_join_element_wise(objects["uri"], objects["scene"], objects["asset"], "\0")
    duplicates = np.where(row_keys.is_valid().to_numpy(), repeats(row_keys), repeated)
    if encoding == "stac":
        # One Item's footprint may not cover an object that other Items also use.
        shared = pc.is_in(objects["uri"], objects["uri"].filter(repeated & ~duplicates))
        outlines = pc.if_else(shared, None, objects["geometry"])
        objects = objects.drop_columns("geometry").append_column("geometry", outlines)
    return Catalog(objects, catalog.extra_columns), duplicates


def _with_full_uris(manifest: Manifest, source: str | None) -> Manifest:
    objects = manifest.catalog.objects
    is_missing = missing_assets(manifest.catalog)
    keys = objects["uri"]
    if is_missing.any():
        located, key_reading = read_keys(pc.if_else(is_missing, None, keys), source)
        located = pc.coalesce(located, keys)
    else:
        located, key_reading = read_keys(keys, source)
    catalog = Catalog(objects.set_column(0, "uri", located), manifest.catalog.extra_columns)
    return replace(manifest, catalog=catalog, key_reading=key_reading)


def _with_sidecars(catalog: Catalog, *, is_listing: bool) -> Catalog:
    locations = catalog.objects["uri"]
    sidecars = columns.flags(are_sidecars(locations))
    rasters = catalog.filter(~(sidecars | columns.flags(pc.ends_with(locations, "/"))))
    if not (is_listing or sidecars.any()):
        return rasters
    objects = attach_sidecars(rasters.objects, catalog.objects.filter(sidecars))
    return Catalog(objects, rasters.extra_columns)
