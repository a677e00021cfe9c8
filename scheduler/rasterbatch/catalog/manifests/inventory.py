"""S3 Inventory reports: a manifest.json and the data files that it names."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.manifests import tabular
from rasterbatch.catalog.model import Catalog
from rasterbatch.inputs import columns, tables
from rasterbatch.inputs.delimited import TableHeader
from rasterbatch.inputs.files import gunzip, reading
from rasterbatch_workers.core import uris
from rasterbatch_workers.core.aio import task_group
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.storage.store import Store

# A data file unpacks to hundreds of megabytes.
_FILES_AT_ONCE = 4
_WANTED = ("bucket", "key", "size", "etag", "last_modified_date")


@dataclass(frozen=True, slots=True)
class Inventory:
    """The URIs and format of an S3 Inventory report's data files."""

    files: list[str]
    header: TableHeader | None
    """The columns of CSV files; None for Parquet."""


def is_inventory(document: Any) -> bool:
    return isinstance(document, Mapping) and {"destinationBucket", "files"} <= document.keys()


def parse_inventory(document: Mapping[str, Any]) -> Inventory:
    """Return the data files that an inventory's manifest.json names."""
    try:
        bucket = document["destinationBucket"].rpartition(":")[2]
        files = [f"s3://{bucket}/{file['key']}" for file in document["files"]]
        match document["fileFormat"].upper():
            case "CSV":
                names = [name.strip() for name in document["fileSchema"].split(",")]
                return Inventory(files, TableHeader(names))
            case "PARQUET":
                return Inventory(files, None)
            case other:
                raise InputError(f"{other} inventories are not read; set it to CSV or Parquet")
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"it is a damaged S3 Inventory ({error!r}); copy it again") from error


async def read_inventory(store: Store, inventory: Inventory, source: str | None) -> Catalog:
    """Return the current objects under `source`, in one GET per data file."""
    slots = asyncio.Semaphore(_FILES_AT_ONCE)

    async def read(uri: str) -> pa.Table:
        async with slots:
            with reading("data file", uri):
                body = await store.read(uri)
                return await asyncio.to_thread(_objects, body.data, inventory.header, source)

    async with task_group() as group:
        tasks = [group.create_task(read(uri)) for uri in inventory.files]
    parts = [task.result() for task in tasks] or [pa.table({"uri": pa.array([], pa.string())})]
    return Catalog(pa.concat_tables(parts, promote_options="default"), {})


def _objects(data: bytes, header: TableHeader | None, source: str | None) -> pa.Table:
    if header:
        table = tabular.with_decoded_keys(tables.from_delimited(gunzip(data), header)).arrow
    else:
        table = tables.from_parquet(data).arrow
    for flag, gone in (("is_latest", False), ("is_delete_marker", True)):
        if name := columns.find_column(table.column_names, flag):
            table = table.filter(~columns.flags(pc.equal(table[name].cast(pa.bool_()), gone)))
    names = (columns.find_column(table.column_names, name) for name in _WANTED)
    objects = tabular.from_table(tables.Table(table.select(list(filter(None, names))))).objects
    return objects.filter(pc.starts_with(objects["uri"], uris.join(source, "") if source else ""))
