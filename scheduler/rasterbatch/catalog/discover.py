"""Finding a job's objects: from its manifest, or else by a search or a listing."""

import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog import properties
from rasterbatch.catalog.acquisition import NO_DATES, in_time_range, with_time
from rasterbatch.catalog.listing.objects import list_catalog
from rasterbatch.catalog.manifests.manifest import Manifest, missing_assets
from rasterbatch.catalog.manifests.pystac_objects import is_item_search
from rasterbatch.catalog.manifests.reader import ManifestMissing, read_manifest, read_search
from rasterbatch.catalog.model import Catalog, Discovery
from rasterbatch.catalog.patterns.pattern import Pattern
from rasterbatch.catalog.provenance import with_provenance
from rasterbatch.catalog.scene_assets import with_assets
from rasterbatch.catalog.selection import Selection
from rasterbatch.catalog.variables import are_variable_files, may_select_variable_files
from rasterbatch.inputs.columns import flags
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_cloud, is_web, join, scheme, split_bucket
from rasterbatch_workers.storage.store import Store, lists_in_order, unless_missing

_IN_ARCHIVE = r"^(/vsi(zip|gzip|tar|7z|rar)/|(zip|tar|gzip|libarchive)(\+\w+)?://)"


async def discover(store: Store, selection: Selection) -> Discovery:
    """Return the selected objects, or raise InputError if there are none and some are needed.

    A manifest is authoritative and costs no LIST request. The STAC API is searched, or the source
    listed, only if the manifest does not exist, and `fallback_reason` then records why.
    """
    searches = is_item_search(selection.manifest)
    selection = replace(selection, all_properties=selection.all_properties or searches)
    pattern = Pattern.of(selection)
    _refuse_archives(pa.chunked_array([[selection.source]], pa.string()))
    needs_manifest = selection.require_manifest or not (selection.source or selection.stac)
    without_manifest = _by_search if selection.stac else _by_listing
    if selection.manifest is None:
        if needs_manifest:
            needed = (
                "--manifest" if selection.require_manifest else "a SOURCE or --manifest or --stac"
            )
            raise InputError(f"nothing says which objects to read; give {needed}")
        return await without_manifest(store, pattern, fallback_reason=None)
    try:
        manifest = await read_manifest(store, selection)
    except ManifestMissing as missing:
        if needs_manifest:
            fix = "correct its name, or write it with `rasterbatch manifest build`"
            raise InputError(f"{missing}; {fix}") from None
        return await without_manifest(store, pattern, fallback_reason=str(missing))
    found = await asyncio.to_thread(_by_manifest, manifest, pattern)
    return replace(found, path="search") if searches else found


async def _by_search(store: Store, pattern: Pattern, fallback_reason: str | None) -> Discovery:
    selection = replace(pattern.selection, manifest=None, all_properties=True)
    answer = await read_search(store, selection)
    if not (len(answer.catalog) or selection.allow_empty):
        raise InputError(_nothing_searched(selection))
    # The server has chosen the collections, and may know them by other names than their Items do.
    pattern = replace(pattern, selection=replace(selection, collections=()))
    found = await asyncio.to_thread(_by_manifest, answer, pattern)
    return replace(found, path="search", fallback_reason=fallback_reason)


async def _by_listing(store: Store, pattern: Pattern, fallback_reason: str | None) -> Discovery:
    context = f"{fallback_reason}, and " if fallback_reason else ""
    if _needs_date_column(pattern) and not may_select_variable_files(pattern.selection):
        raise InputError(context + NO_DATES)
    selection, listed = pattern.selection, await list_catalog(store, pattern)
    if _needs_date_column(pattern) and not are_variable_files(listed).all():
        raise InputError(context + NO_DATES)
    if not len(listed) and not (selection.allow_empty and await _exists(store, selection.source)):
        fix = "check SOURCE, or choose objects with --glob"
        if "*" in pattern.root:
            fix = "SOURCE is a folder and takes no wildcards, so move them to --glob"
        raise InputError(f"{context}a listing found no {pattern.describe()}; {fix}")
    catalog = await asyncio.to_thread(_by_properties, listed, selection)
    return Discovery(
        catalog=catalog,
        path="listing",
        fallback_reason=fallback_reason,
        sidecars="listing",
        kept=_added(listed, catalog),
    )


async def _exists(store: Store, source: str | None) -> bool:
    """Return whether the source exists; on an object store, a prefix must hold some object."""
    assert source
    if not scheme(source):
        return await asyncio.to_thread(Path(source).exists)
    if not is_web(source):
        folder = join(source, "")
        paged = lists_in_order(folder) or is_cloud(folder)
        page = await (store.list_page(folder) if paged else store.children(folder))
        is_bucket = paged and not split_bucket(folder)[1]
        if is_bucket or page.entries or page.folders or page.token:
            return True
    return await unless_missing(store.stat(source)) is not None


def _by_properties(catalog: Catalog, selection: Selection) -> Catalog:
    """Return the rows that pass the filter, with the kept properties as extra columns."""
    catalog = properties.with_kept(with_provenance(catalog), selection)
    passed = properties.filtered(catalog, selection)
    if selection.filter and len(catalog) and not (len(passed) or selection.allow_empty):
        raise InputError(
            f"none of the {len(catalog):,} object(s) passes --filter {selection.filter.text!r}; "
            "loosen it, or accept that with --allow-empty"
        )
    return passed if selection.all_properties else properties.without_properties(passed)


def _by_manifest(manifest: Manifest, pattern: Pattern) -> Discovery:
    catalog = properties.in_collections(_matching(manifest, pattern), pattern.selection)
    if not pattern.has_dates:
        catalog = with_time(
            catalog, required=_needs_date_column(pattern) or pattern.selection.needs_times
        )
    matching = catalog
    if len(catalog) and _needs_date_column(pattern):
        catalog = catalog.filter(_may_be_in_time_range(catalog, pattern.selection))
    catalog = _by_properties(catalog, pattern.selection)
    shared = _shared(matching, catalog)
    if len(catalog) and pattern.selection.assets:
        catalog = with_assets(catalog, pattern.selection.assets)
    if missing_assets(catalog).all() and (len(catalog) or not pattern.selection.allow_empty):
        raise InputError(_nothing_found(manifest, pattern))
    _refuse_archives(catalog.objects["uri"])
    return Discovery(
        catalog=catalog,
        path="manifest",
        manifest_format=manifest.format,
        key_reading=manifest.key_reading,
        sidecars="unknown" if catalog.column("sidecars") is None else "manifest",
        duplicates=manifest.duplicates,
        shared=shared,
        kept=_added(matching, catalog),
    )


def _may_be_in_time_range(catalog: Catalog, selection: Selection) -> Flags:
    """As `in_time_range`, but keep the undated files of variables, whose steps have the dates."""
    keep = np.array(are_variable_files(catalog))
    if (times := catalog.column("time")) is not None:
        keep &= flags(times.is_null())
    if not keep.all():
        keep[~keep] = in_time_range(catalog.filter(~keep), selection)
    return keep


def _added(before: Catalog, after: Catalog) -> tuple[str, ...]:
    return tuple(name for name in after.extra_columns if name not in before.extra_columns)


def _shared(before: Catalog, after: Catalog) -> tuple[str, ...]:
    """Return the URIs that are selected, and that also belong to a scene that was left out."""
    if len(after) == len(before) or after.column("scene") is None:
        return ()
    kept = after.objects["uri"].value_counts()
    uris = kept.field("values")
    rows = pc.index_in(before.objects["uri"], uris).drop_null().to_numpy()
    fewer = kept.field("counts").to_numpy() < np.bincount(rows, minlength=len(uris))
    return tuple(uris.filter(fewer).to_pylist())


def _refuse_archives(uris: pa.ChunkedArray) -> None:
    if len(inside := uris.filter(pc.match_substring_regex(uris, _IN_ARCHIVE))):
        raise InputError(
            f"{redact(inside[0].as_py())} is inside an archive, which is not read; "
            "unpack the archive, and name the unpacked rasters"
        )


def _needs_date_column(pattern: Pattern) -> bool:
    return bool(pattern.selection.start or pattern.selection.stop) and not pattern.has_dates


def _matching(manifest: Manifest, pattern: Pattern) -> Catalog:
    """Return the matching rows, plus the missing-asset rows of the scenes that matched."""
    catalog = manifest.catalog
    is_missing = missing_assets(catalog)
    if pattern.is_default or not is_missing.any():
        return pattern.select(catalog, rasters_only=manifest.rasters_only)
    kept = pattern.select(catalog.filter(~is_missing), rasters_only=False)
    missing_rows = catalog.filter(
        is_missing & flags(pc.is_in(catalog.objects["scene"], kept.objects["scene"]))
    )
    objects, extra_columns = (
        pa.concat_tables(parts, promote_options="default")
        for parts in (
            [kept.objects, missing_rows.objects],
            [pa.table(kept.extra_columns), pa.table(missing_rows.extra_columns)],
        )
    )
    return Catalog(objects, {name: extra_columns[name] for name in extra_columns.column_names})


def _nothing_searched(selection: Selection) -> str:
    words = [f"the search of {redact(selection.stac or '')} found no rasters"]
    if selection.collections:
        words.append(f"in {', '.join(selection.collections)}")
    if selection.windows and selection.windows.are_fields:
        words.append("over the fields")
    words.append(selection.describe_time_range())
    return f"{' '.join(words).strip()}; widen it, or accept that with --allow-empty"


def _nothing_found(manifest: Manifest, pattern: Pattern) -> str:
    selection = pattern.selection
    name = redact(selection.manifest) if isinstance(selection.manifest, str) else "given in memory"
    if selection.manifest is None:
        name = "that the search returned"
    if not len(manifest.catalog):
        within = f" under {selection.source}" if manifest.is_listing and selection.source else ""
        return redact(f"the manifest {name} names no rasters{within}; check it, or build it again")
    wanted = pattern.describe() if manifest.rasters_only or not pattern.is_default else "objects"
    if selection.collections:
        wanted += f" in the collection {' or '.join(selection.collections)}"
    if _needs_date_column(pattern):
        wanted += f" {selection.describe_time_range()}"
    elif wanted == "objects":
        wanted += f" outside the output folder {selection.exclude}"
    example = redact(manifest.catalog.objects["uri"][0].as_py())
    return (
        f"the manifest {name} has no {wanted} among its {len(manifest.catalog)}, "
        f"such as {example}; check SOURCE and the filters"
    )
