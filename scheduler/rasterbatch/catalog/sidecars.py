"""Pairing rasters with their sidecar files."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import COLUMNS, SIDECAR
from rasterbatch_workers.storage.sidecars import SIDECAR_NAME, candidates

_EXTENSION = r"\.[^./]*$"


def are_sidecars(uris: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return which of `uris` have the name of a sidecar."""
    return pc.match_substring_regex(uris, SIDECAR_NAME)


def attach_sidecars(objects: pa.Table, every_file: pa.Table) -> pa.Table:
    """Return `objects` with a `sidecars` column listing each one's sidecars in `every_file`.

    `every_file` needs `uri` and may have `etag`. A sidecar's ending may be in any letter case.
    """
    files = every_file.filter(are_sidecars(every_file["uri"]))
    owners, rows = _pairs(objects["uri"], files["uri"])
    files = files.take(rows[np.argsort(owners, kind="stable")])
    etags = files["etag"] if "etag" in files.column_names else pa.nulls(len(files), pa.string())
    values = pa.table([files["uri"], etags], schema=pa.schema(SIDECAR)).to_struct_array()
    offsets = np.zeros(len(objects) + 1, np.int32)
    np.cumsum(np.bincount(owners, minlength=len(objects)), out=offsets[1:])
    column = pa.ListArray.from_arrays(offsets, values.combine_chunks(), COLUMNS["sidecars"])
    others = [name for name in objects.column_names if name != "sidecars"]
    return objects.select(others).append_column("sidecars", column)


def _pairs(rasters: pa.ChunkedArray, sidecars: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of the raster and the row of the sidecar, for each pair."""
    owners, rows = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    bases = pc.replace_substring_regex(sidecars, SIDECAR_NAME, "")
    endings = pc.utf8_lower(pc.replace_substring_regex(sidecars, "(?s).*" + SIDECAR_NAME, r".\1"))
    for ending in sorted(pc.unique(endings).to_pylist()):
        has_ending = pc.equal(endings, ending)
        for expected in _bases(rasters, ending):
            found = pc.index_in(expected, bases.filter(has_ending).combine_chunks())
            owners.append(np.flatnonzero(found.is_valid()))
            rows.append(np.flatnonzero(has_ending)[found.drop_null().to_numpy()])
    return np.concatenate(owners), np.concatenate(rows)


def _bases(rasters: pa.ChunkedArray, ending: str) -> Iterator[pa.ChunkedArray]:
    """Yield each raster's expected sidecar name without `ending`; null if it does not apply.

    An ending either follows the raster's whole name or replaces its extension; .hdr can do both.
    """
    if "x" + ending in candidates("x"):
        yield rasters
        return
    extensions = pc.struct_field(pc.extract_regex(rasters, f"(?P<last>{_EXTENSION})"), 0)
    present = pc.unique(extensions).drop_null().to_pylist()
    for keeps_extension in (False, True):
        suited = [
            extension
            for extension in present
            if f"x{extension.lower() * keeps_extension}{ending}"
            in candidates("x" + extension.lower())
        ]
        if suited:
            names = (
                rasters if keeps_extension else pc.replace_substring_regex(rasters, _EXTENSION, "")
            )
            yield pc.if_else(pc.is_in(extensions, pa.array(suited)), names, None)
