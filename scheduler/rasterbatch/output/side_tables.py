"""The tables beside the results: failures, untouched fields, and manifests."""

import asyncio
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.manifests.native import encode_manifest
from rasterbatch.catalog.model import COLUMNS, Catalog
from rasterbatch.catalog.selection import Selection
from rasterbatch.inputs.columns import flags
from rasterbatch.output import folder as names
from rasterbatch.output.folder import Folder
from rasterbatch.output.parts import is_results_file
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import Failure
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.tasks.base import OutputFiles
from rasterbatch_workers.tasks.registry import OUTPUT_FILES

_FAILURES = pa.schema(dict.fromkeys(("uri", "reason", "message"), pa.string()))
OUTPUTS_GLOB = (
    "{"
    + ",".join([names.RESULTS, *(each.folder for each in OUTPUT_FILES), "failures"])
    + "}/[!._]*"
)


async def read_failures(folder: Folder) -> pa.Table:
    found = await folder.read_table(names.FAILURES)
    return found.read() if found else _FAILURES.empty_table()


async def update_failures(
    folder: Folder, new: Sequence[Failure], superseded: pa.ChunkedArray, *, forget_others: bool
) -> None:
    """Replace what is listed for the URIs in `superseded`, or for all of them, and add `new`.

    In `superseded`, "scene#" stands for every asset that the scene lacked.
    """
    earlier, latest = await read_failures(folder), pa.Table.from_pylist(list(new), _FAILURES)
    outdated = np.full(len(earlier), forget_others)
    scenes = pc.replace_substring_regex(earlier["uri"], "#[^#]*$", "#")
    for uris in (superseded, latest["uri"]) if len(earlier) else ():
        outdated |= flags(pc.or_(pc.is_in(earlier["uri"], uris), pc.is_in(scenes, uris)))
    kept = earlier.filter(~outdated)
    await folder.write_table(names.FAILURES, pa.concat_tables([kept, latest]).sort_by("uri"))


async def write_untouched(folder: Folder, windows: Windows, untouched: Flags) -> None:
    """Write the ids of untouched windows with reasons; delete the table if there are none."""
    rows = np.flatnonzero(untouched)
    if not len(rows):
        await folder.delete([names.UNTOUCHED])
        return
    reasons = [windows.problems.get(row, "touches no raster") for row in rows.tolist()]
    await folder.write_table(
        names.UNTOUCHED, pa.table({"id": windows.ids.take(rows), "reason": reasons})
    )


async def write_listing(folder: Folder, catalog: Catalog, selection: Selection) -> str:
    """Save a listing as a manifest, and return its URI."""
    uri = folder.uri(names.LISTING)
    data = await asyncio.to_thread(
        encode_manifest,
        catalog,
        uri=uri,
        level="stat",
        source=selection.source,
        glob=selection.glob,
        template=selection.template,
    )
    await folder.write(names.LISTING, data)
    return uri


async def write_outputs_manifest(folder: Folder, files: OutputFiles | None) -> None:
    """List the outputs in a manifest; a task's files carry their window's id and source."""
    results = {n: e for n, e in (await folder.files(names.RESULTS)).items() if is_results_file(n)}
    ours = [*results.values(), await folder.store.stat(folder.uri(names.FAILURES))]
    tables = [
        pa.table({"uri": [entry.uri for entry in ours], "size": [entry.size for entry in ours]})
    ]
    for name in results if files else ():
        found = await folder.read_table(name)
        if files and found and files.column in found.schema.names:
            own = (*files.window_columns, "scene", "asset", "source_uri")
            rows = found.read().drop_columns([each for each in own if each in found.schema.names])
            renamed = {"uri": "source_uri", files.column: "uri"}
            tables.append(rows.rename_columns([renamed.get(n, n) for n in rows.column_names]))
    table = pa.concat_tables(tables, promote_options="permissive")
    objects = table.select(["uri", "size"]).append_column(
        "sidecars", pa.repeat(pa.scalar([], COLUMNS["sidecars"]), len(table))
    )
    catalog = Catalog(
        objects, {name: table[name] for name in table.column_names if name not in ("uri", "size")}
    )
    uri = folder.uri(names.OUTPUTS)
    data = encode_manifest(
        catalog,
        uri=uri,
        level="stat",
        source=folder.root,
        glob=OUTPUTS_GLOB,
        template=None,
        outputs=True,
    )
    await folder.write(names.OUTPUTS, data)
