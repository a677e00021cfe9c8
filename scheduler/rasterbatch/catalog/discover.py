"""Finding a job's objects: from its manifest, or else by listing."""

import asyncio

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.acquisition import NO_DATES, in_time_range, with_time
from rasterbatch.catalog.listing.objects import list_catalog
from rasterbatch.catalog.manifests.manifest import Manifest, missing_assets
from rasterbatch.catalog.manifests.reader import ManifestMissing, read_manifest
from rasterbatch.catalog.model import Catalog, Discovery
from rasterbatch.catalog.patterns.pattern import Pattern
from rasterbatch.catalog.selection import Selection
from rasterbatch.inputs.columns import flags
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.storage.store import Store

_IN_ARCHIVE = r"^(/vsi(zip|gzip|tar|7z|rar)/|(zip|tar|gzip|libarchive)(\+\w+)?://)"


async def discover(store: Store, selection: Selection) -> Discovery:
    """Return the selected objects, or raise InputError if there are none.

    A manifest is authoritative and costs no LIST request. The source is listed instead only if the
    manifest does not exist, and `fallback_reason` then records why.
    """
    pattern = Pattern.of(selection)
    _refuse_archives(pa.chunked_array([[selection.source]], pa.string()))
    if selection.manifest is None:
        if selection.require_manifest or not selection.source:
            needed = "--manifest" if selection.require_manifest else "a SOURCE or --manifest"
            raise InputError(f"nothing says which objects to read; give {needed}")
        return await _by_listing(store, pattern, fallback_reason=None)
    try:
        manifest = await read_manifest(store, selection)
    except ManifestMissing as missing:
        if selection.require_manifest or not selection.source:
            fix = "correct its name, or write it with `rasterbatch manifest build`"
            raise InputError(f"{missing}; {fix}") from None
        return await _by_listing(store, pattern, fallback_reason=str(missing))
    return await asyncio.to_thread(_by_manifest, manifest, pattern)


async def _by_listing(store: Store, pattern: Pattern, fallback_reason: str | None) -> Discovery:
    context = f"{fallback_reason}, and " if fallback_reason else ""
    if _needs_date_column(pattern):
        raise InputError(context + NO_DATES)
    catalog = await list_catalog(store, pattern)
    if not len(catalog):
        fix = "check SOURCE, or choose objects with --glob"
        if "*" in pattern.root:
            fix = "SOURCE is a folder and takes no wildcards, so move them to --glob"
        raise InputError(f"{context}a listing found no {pattern.describe()}; {fix}")
    return Discovery(
        catalog=catalog, path="listing", fallback_reason=fallback_reason, sidecars="listing"
    )


def _by_manifest(manifest: Manifest, pattern: Pattern) -> Discovery:
    catalog = _matching(manifest, pattern)
    if not pattern.has_dates:
        catalog = with_time(catalog, required=_needs_date_column(pattern))
    shared: tuple[str, ...] = ()
    if len(catalog) and _needs_date_column(pattern):
        keep = in_time_range(catalog, pattern.selection)
        if catalog.column("scene") is not None:
            inside, outside = (catalog.objects["uri"].filter(side) for side in (keep, ~keep))
            shared = tuple(outside.filter(pc.is_in(outside, inside)).unique().to_pylist())
        catalog = catalog.filter(keep)
    if len(catalog) and pattern.selection.assets:
        catalog = _with_assets(catalog, pattern.selection.assets)
    if missing_assets(catalog).all():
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
    )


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


def _with_assets(catalog: Catalog, wanted: tuple[str, ...]) -> Catalog:
    if (assets := catalog.column("asset")) is None:
        return catalog
    keep = flags(pc.is_in(assets, pa.array(wanted)))
    available = assets.unique().drop_null().to_pylist()
    if absent := [name for name in wanted if name not in available]:
        raise InputError(
            f"no selected object is the asset {', '.join(absent)}; "
            f"the assets are {', '.join(available)}"
        )
    return catalog.filter(keep)


def _nothing_found(manifest: Manifest, pattern: Pattern) -> str:
    selection = pattern.selection
    name = redact(selection.manifest) if isinstance(selection.manifest, str) else "given in memory"
    if not len(manifest.catalog):
        within = f" under {selection.source}" if manifest.is_listing and selection.source else ""
        return redact(f"the manifest {name} names no rasters{within}; check it, or build it again")
    wanted = pattern.describe() if manifest.rasters_only or not pattern.is_default else "objects"
    if _needs_date_column(pattern):
        wanted += f" {selection.describe_time_range()}"
    elif wanted == "objects":
        wanted += f" outside the output folder {selection.exclude}"
    example = redact(manifest.catalog.objects["uri"][0].as_py())
    return (
        f"the manifest {name} has no {wanted} among its {len(manifest.catalog)}, "
        f"such as {example}; check SOURCE and the filters"
    )
