"""`manifest reconcile`: how a manifest differs from a fresh listing of the store."""

from dataclasses import fields, replace

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.listing.objects import list_catalog
from rasterbatch.catalog.manifests.manifest import Manifest
from rasterbatch.catalog.manifests.native import check_manifest_name, encode_manifest
from rasterbatch.catalog.manifests.reader import read_manifest
from rasterbatch.catalog.model import Catalog
from rasterbatch.catalog.patterns.pattern import Pattern, has_raster_extension
from rasterbatch.catalog.provenance import with_provenance
from rasterbatch.catalog.reconcile import Differences, compare, refresh
from rasterbatch.catalog.selection import Selection
from rasterbatch.execution.context import Context, connected
from rasterbatch.job import Job
from rasterbatch.options import Options
from rasterbatch.planning.hashing import redact_uris
from rasterbatch.records.record import Reconciliation
from rasterbatch_workers.core.errors import InputError, ObjectError, OutputError


async def reconcile(options: Options) -> Reconciliation:
    """Return every difference; with `out`, also write the corrected manifest."""
    job = Job.from_options(options)
    if options.manifest is None:
        raise InputError("give --manifest, the manifest to check")
    if job.out:
        check_manifest_name(job.out)
    async with connected(job) as context:
        selection = replace(job.selection, exclude=None, all_properties=True)
        manifest = await read_manifest(context.store("discovery"), selection)
        selection = _scope(selection, manifest)
        claimed = Pattern.of(selection).select(manifest.catalog, rasters_only=manifest.is_listing)
        listing = await _list(context, selection, claimed)
        if job.out:
            corrected = with_provenance(refresh(claimed, listing))
            level = manifest.level or "stat"
            await write_manifest(context, corrected, selection, level, outputs=manifest.outputs)
        return _as_reconciliation(compare(claimed, listing), most=None)


def _scope(selection: Selection, manifest: Manifest) -> Selection:
    """Return what to list; the default is the source and pattern that the manifest records."""
    same_source = manifest.source and selection.source in (None, manifest.source)
    if not same_source or selection.glob or selection.template:
        return selection
    return replace(
        selection, source=manifest.source, glob=manifest.glob, template=manifest.template
    )


async def reconcile_with_listing(
    context: Context, claimed: Catalog, *, most: int
) -> Reconciliation:
    """Return how a run's objects differ from a listing, naming at most `most` of each kind."""
    # Drop the filters that a listing cannot apply, or the objects that they exclude would show as
    # differences.
    selection = replace(context.job.selection, assets=(), filter=None, collections=())
    if not Pattern.of(selection).has_dates:
        selection = replace(selection, start=None, stop=None)
    if selection != context.job.selection or "{id}" in (selection.template or ""):
        manifest = await read_manifest(context.store("checks"), selection)
        claimed = Pattern.of(selection).select(manifest.catalog, rasters_only=manifest.rasters_only)
    return _as_reconciliation(compare(claimed, await _list(context, selection, claimed)), most)


async def _list(context: Context, selection: Selection, claimed: Catalog) -> Catalog:
    """List SOURCE, keeping objects without a raster extension if the manifest names them."""
    if selection.source is None:
        raise InputError("give SOURCE, the folder that the manifest describes")
    pattern = Pattern.of(selection)
    names = claimed.objects["uri"]
    unusual = pattern.is_default and not all(map(has_raster_extension, _endings(names)))
    wide = Pattern.of(replace(selection, glob="**")) if unusual else pattern
    try:
        listing = await list_catalog(context.store("checks"), wide)
    except ObjectError as error:
        raise InputError(f"cannot list {error}") from error
    if not unusual:
        return listing
    listed = listing.objects["uri"]
    rasters = pattern.select(listing, rasters_only=True).objects["uri"]
    wanted = pc.or_(pc.is_in(listed, names), pc.is_in(listed, rasters))
    return listing.take(pc.indices_nonzero(wanted))


def _endings(uris: pa.ChunkedArray) -> list[str]:
    return list(pc.utf8_slice_codeunits(uris, -len(".tiff")).unique().to_pylist())


def _as_reconciliation(differences: Differences, most: int | None) -> Reconciliation:
    found = {
        field.name: redact_uris(getattr(differences, field.name)) for field in fields(differences)
    }
    return Reconciliation(
        only_in_listing=found["only_in_listing"][:most].to_pylist(),
        only_in_manifest=found["only_in_manifest"][:most].to_pylist(),
        changed=found["changed"][:most].to_pylist(),
        counts={name: len(uris) for name, uris in found.items()},
    )


async def write_manifest(
    context: Context, catalog: Catalog, selection: Selection, level: str, *, outputs: bool = False
) -> None:
    """Write a manifest to the job's `out`."""
    uri = context.job.out
    assert uri is not None
    data = encode_manifest(
        catalog,
        uri=uri,
        level=level,
        source=selection.source,
        glob=selection.glob,
        template=selection.template,
        outputs=outputs,
    )
    try:
        await context.store("output", reserve=0).write(uri, data)
    except ObjectError as error:
        raise OutputError(f"cannot write {error}") from error
