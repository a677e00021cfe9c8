"""`manifest reconcile`: how a manifest differs from what is really there."""

from dataclasses import fields, replace

import pyarrow.compute as pc

from rasterbatch.commands import preparation
from rasterbatch.commands.preparation import Context
from rasterbatch.discovery.catalog import Catalog
from rasterbatch.discovery.listing import list_catalog
from rasterbatch.discovery.patterns import Pattern, has_raster_extension
from rasterbatch.discovery.selection import Selection
from rasterbatch.job import check
from rasterbatch.manifests.native import check_manifest_name, encode_manifest
from rasterbatch.manifests.reader import read_manifest
from rasterbatch.manifests.reconcile import Differences, compare, refresh
from rasterbatch.options import Options
from rasterbatch.planning.hashing import public_uris
from rasterbatch.records.record import Reconciliation
from rasterbatch_workers.errors import InputError, ObjectError, OutputError


async def reconcile(options: Options) -> Reconciliation:
    job = check(options)
    if options.manifest is None:
        raise InputError("give --manifest, the manifest to check")
    if job.out:
        check_manifest_name(job.out)
    async with preparation.connected(job) as context:
        selection = replace(job.selection, exclude=None)
        manifest = await read_manifest(context.store("discovery"), selection)
        # One of ours knows which part of the store it describes.
        own_scope = not (selection.glob or selection.template) and selection.source in (
            None,
            manifest.source,
        )
        if own_scope and manifest.source:
            selection = replace(
                selection, source=manifest.source, glob=manifest.glob, template=manifest.template
            )
        claimed = Pattern.of(selection).select(manifest.catalog, rasters_only=manifest.is_listing)
        listing = await _list(context, selection, claimed)
        if job.out:
            corrected = refresh(claimed, listing)
            level = manifest.level or "stat"
            await write_manifest(context, corrected, selection, level, outputs=manifest.outputs)
        return _described(compare(claimed, listing), most=None)


async def reconcile_with_listing(
    context: Context, claimed: Catalog, *, most: int
) -> Reconciliation:
    """Return how a run's objects differ from a listing, naming at most `most` of each kind."""
    selection = context.job.selection
    if not Pattern.of(selection).has_dates and (selection.start or selection.stop):
        # A listing knows no dates, so it is held against the whole manifest.
        selection = replace(selection, start=None, stop=None)
    if (
        selection.assets
        or selection != context.job.selection
        or "{id}" in (selection.template or "")
    ):
        selection = replace(selection, assets=())
        manifest = await read_manifest(context.store("checks"), selection)
        claimed = Pattern.of(selection).select(manifest.catalog, rasters_only=manifest.rasters_only)
    return _described(compare(claimed, await _list(context, selection, claimed)), most)


async def _list(context: Context, selection: Selection, claimed: Catalog) -> Catalog:
    """Return what lies under SOURCE, with the objects of unusual names that the manifest has."""
    if selection.source is None:
        raise InputError("give SOURCE, the folder that the manifest describes")
    pattern = Pattern.of(selection)
    names = claimed.objects["uri"]
    unusual = pattern.is_default and not all(map(has_raster_extension, _extensions(names)))
    try:
        listing = await list_catalog(
            context.store("checks"),
            Pattern.of(replace(selection, glob="**")) if unusual else pattern,
        )
    except ObjectError as error:
        raise InputError(f"cannot list {error}") from error
    if unusual:
        listed = listing.objects["uri"]
        usual = pattern.select(listing, rasters_only=True).objects["uri"]
        listing = listing.take(
            pc.indices_nonzero(pc.or_(pc.is_in(listed, names), pc.is_in(listed, usual)))
        )
    return listing


def _extensions(uris: object) -> list[str]:
    return list(pc.utf8_slice_codeunits(uris, -5).unique().to_pylist())


def _described(differences: Differences, most: int | None) -> Reconciliation:
    found = {
        field.name: public_uris(getattr(differences, field.name)) for field in fields(differences)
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
