"""Finding a pattern's objects by listing its source."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.listing.scans import scan
from rasterbatch.catalog.listing.scope import Scope
from rasterbatch.catalog.model import COLUMNS, Catalog
from rasterbatch.catalog.patterns.pattern import Pattern, has_raster_extension
from rasterbatch.catalog.sidecars import are_sidecars, attach_sidecars
from rasterbatch.inputs.files import path_of
from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.steps import FILE_NAME
from rasterbatch_workers.core.uris import is_web, scheme, split_bucket
from rasterbatch_workers.storage.backend import Entry
from rasterbatch_workers.storage.sidecars import candidates, existing
from rasterbatch_workers.storage.store import Store, unless_missing

_BATCH_ENTRIES = 20_000
_EXTENSION = re.compile(r"[^/]\.\w+$")
_TABLE_NAME = re.compile(
    r"(?i)\.((geo|nd)?jsonl?|[ct]sv|txt|lst|(geo)?parquet|pq|xlsx?|ods)(\.gz)?$"
)


async def list_catalog(store: Store, pattern: Pattern) -> Catalog:
    """Return the selected rasters with size, ETag, modification time and sidecars.

    The source may be a folder or a single object, and its extension decides which is tried first.
    The catalog is empty if nothing matches.
    """
    source = pattern.selection.source
    assert source, "only a selection with a source can be listed"
    if is_web(source) and _TABLE_NAME.search(path_of(source)):
        raise _not_a_raster(source)
    has_variables = re.search(FILE_NAME, source) is not None
    if is_web(source) and (has_variables or has_raster_extension(path_of(source))):
        return await _probe_object(store, pattern, source)
    if has_variables and scheme(source) and (entry := await unless_missing(store.stat(source))):
        return await _probe_object(store, pattern, source, entry)
    key = split_bucket(source)[1] if scheme(source) else source
    if has_raster_extension(key) and len(found := await _list_object(store, pattern, source)):
        return found
    found = await _list(store, pattern, Scope.of(pattern))
    if len(found) or has_raster_extension(key) or not _EXTENSION.search(key):
        return found
    found = await _list_object(store, pattern, source)
    # GDAL reads some text files as rasters, so a pattern that selects the file is obeyed.
    if _TABLE_NAME.search(key) and (pattern.is_default or not len(found)):
        raise _not_a_raster(source)
    return found


def _not_a_raster(source: str) -> InputError:
    return InputError(
        f"SOURCE {redact(source)} is named like a STAC file, a list or a table, but SOURCE is a "
        "folder of rasters or one raster; give a file that names rasters as --manifest"
    )


async def _list(store: Store, pattern: Pattern, scope: Scope) -> Catalog:
    listing_filter = _ListingFilter(pattern)
    await scan(store, scope, listing_filter.add)
    return listing_filter.catalog()


async def _list_object(store: Store, pattern: Pattern, uri: str) -> Catalog:
    try:
        return await _list(store, pattern, Scope.of_object(uri))
    except ObjectError as error:
        if error.reason is not Reason.DENIED:
            raise
    # Credentials that can read an object may not be allowed to list its folder.
    return await _probe_object(store, pattern, uri)


async def _probe_object(
    store: Store, pattern: Pattern, uri: str, entry: Entry | None = None
) -> Catalog:
    listing_filter = _ListingFilter(pattern)
    sidecars = [Entry(found, None, None, None) for found in await existing(store, candidates(uri))]
    listing_filter.add([entry or Entry(uri, None, None, None), *sidecars])
    return listing_filter.catalog()


class _ListingFilter:
    """Filters listed entries in batches, so that only matches and sidecars stay in memory."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._waiting: list[Entry] = []
        self._rasters: list[pa.Table] = []
        self._sidecars: list[pa.Table] = []

    def add(self, entries: list[Entry]) -> None:
        self._waiting += entries
        if len(self._waiting) >= _BATCH_ENTRIES:
            # Drop the captures here. `catalog` extracts them again, because their types depend on
            # all the rows.
            matches = self._select(self._take_waiting()).objects
            self._rasters.append(matches.select(Entry._fields))

    def catalog(self) -> Catalog:
        rasters = pa.concat_tables([*self._rasters, self._take_waiting()])
        found = self._select(rasters)
        if not scheme(self._pattern.root):
            _check_names(found.objects["uri"])
        objects = attach_sidecars(found.objects, pa.concat_tables(self._sidecars))
        return Catalog(objects, found.extra_columns)

    def _take_waiting(self) -> pa.Table:
        """Empty the buffer: store its sidecars, drop folder markers, and return the rest."""
        files, self._waiting = _table(self._waiting), []
        is_sidecar, is_marker = are_sidecars(files["uri"]), pc.ends_with(files["uri"], "/")
        self._sidecars.append(files.filter(is_sidecar))
        return files.filter(pc.invert(pc.or_(is_sidecar, is_marker)))

    def _select(self, files: pa.Table) -> Catalog:
        return self._pattern.select(Catalog(files, {}), rasters_only=True)


def _check_names(paths: pa.ChunkedArray) -> None:
    if len(undecodable := paths.filter(pc.match_substring(paths, "\\udc"))):
        raise InputError(
            f"the names of {len(undecodable)} file(s) are not UTF-8, such as {undecodable[0]}; "
            "rename them, or leave them out with --glob"
        )


def _table(entries: list[Entry]) -> pa.Table:
    uris, sizes, etags, times = zip(*entries, strict=True) if entries else [()] * 4
    # A local name that is not UTF-8 matters only if it is selected.
    encoded = [uri.encode(errors="backslashreplace") for uri in uris]
    exact_times = pa.array(times, pa.string()).cast(pa.timestamp("ns", "UTC"))
    columns = (encoded, sizes, etags, exact_times.cast(COLUMNS["modified"], safe=False))
    return pa.table(list(columns), pa.schema((name, COLUMNS[name]) for name in Entry._fields))
