"""Finding a pattern's objects by listing its source."""

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.discovery.catalog import COLUMNS, Catalog
from rasterbatch.discovery.patterns import Pattern
from rasterbatch.discovery.sidecars import are_sidecars, attach_sidecars
from rasterbatch_workers.storage.backend import Entry
from rasterbatch_workers.storage.store import Store


async def list_catalog(store: Store, pattern: Pattern) -> Catalog:
    """Return the selected rasters with their size, version, time and sidecars."""
    entries: list[Entry] = []
    folders = [pattern.root]
    while folders:
        page = await store.children(folders.pop())
        entries += [entry for entry in page.entries if not entry.uri.endswith("/")]
        folders += page.folders
    files = pa.table(
        {
            name: pa.array([entry[index] for entry in entries]).cast(COLUMNS[name])
            for index, name in enumerate(Entry._fields)
        }
    )
    rasters = files.filter(pc.invert(are_sidecars(files["uri"])))
    found = pattern.select(Catalog(rasters, {}), rasters_only=True)
    return Catalog(attach_sidecars(found.objects, files), found.carried)
