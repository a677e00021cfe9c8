"""The steps that every command takes between a checked job and its work list."""

import asyncio
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.commands.context import Context
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.discovery.discover import discover
from rasterbatch.inputs.columns import flags
from rasterbatch.inputs.windows import Windows
from rasterbatch.job import CheckedJob
from rasterbatch.output import ledger
from rasterbatch.output.folder import Folder
from rasterbatch.planning import hashing, versions
from rasterbatch.planning.mismatch import nothing_needed
from rasterbatch.planning.resume import Demand
from rasterbatch.planning.worklist import Planned, plan_work
from rasterbatch_workers.errors import InputError, ObjectError
from rasterbatch_workers.messages import WindowTable
from rasterbatch_workers.storage.redaction import without_login


async def load_windows(context: Context) -> Windows | None:
    job, options, store = context.job, context.job.options, context.store("inputs")
    with_attributes = job.task.function is not None
    if options.windows is not None:
        from rasterbatch.inputs import rectangles

        return await rectangles.load_windows(
            store,
            options.windows,
            source=job.selection.source,
            id_column=options.id_column,
            with_attributes=with_attributes,
        )
    if options.fields is None:
        return None
    from rasterbatch.inputs.fields import load_fields
    from rasterbatch.planning.buffering import shrunk

    windows = await load_fields(
        store,
        options.fields,
        id_column=options.id_column,
        crs=options.fields_crs,
        layer=options.layer,
        with_attributes=with_attributes,
    )
    return (
        await asyncio.to_thread(shrunk, windows, job.inward_buffer_m)
        if job.inward_buffer_m
        else windows
    )


async def find_objects(context: Context, windows: Windows | None) -> Discovery:
    selection = context.job.selection
    if windows and "{id}" in (selection.template or ""):
        selection = replace(selection, field_ids=_ids_in_keys(windows))
    if (
        windows
        and windows.uris is not None
        and selection.source is None
        and selection.manifest is None
    ):
        selection = replace(selection, manifest=windows.uris.unique().drop_null().to_pylist())
    try:
        discovery = await discover(context.store("discovery"), selection)
    except ObjectError as error:
        raise InputError(f"cannot list {error}") from error
    context.note_signers(discovery.catalog)
    return discovery


def _ids_in_keys(windows: Windows) -> tuple[str, ...]:
    try:
        return tuple(windows.ids.cast(pa.string()).unique().to_pylist())
    except pa.ArrowException as error:
        raise InputError(
            f"ids of the type {windows.ids.type} have no spelling that a template's {{id}} could "
            "match; store the ids as text"
        ) from error


async def plan(context: Context, discovery: Discovery, windows: Windows | None) -> Planned:
    planned = await asyncio.to_thread(
        plan_work, context.job, discovery.catalog, windows, discovery.shared
    )
    if windows and planned.unneeded and not len(planned.work) and context.job.shard[1] == 1:
        raise nothing_needed(windows, discovery.catalog)
    await _refuse_unredacted_results(context, discovery.catalog.objects["uri"])
    return planned


async def _refuse_unredacted_results(context: Context, uris: pa.ChunkedArray) -> None:
    """Refuse an output folder that knows one of the URLs by its query instead of by the digest.

    Earlier releases stored most queries as they were. Such an object would now count as new, and
    its rows would be there twice.
    """
    out = context.job.out
    if out is None or context.job.options.overwrite:
        return
    public = hashing.public_uris(uris)
    digested = pc.and_(pc.not_equal(public, uris), pc.match_substring(public, "?"))
    if not pc.any(digested).as_py():
        return
    urls, public = uris.filter(digested), public.filter(digested)
    former = pa.array(map(without_login, urls.to_pylist()), pa.string())
    ledgers, _ = await ledger.load_ledgers(Folder(out, context.store("output")))
    known = np.isin(hashing.of_column(former), ledger.all_entries(ledgers)["key"].to_numpy())
    if len(renamed := public.filter(known & flags(pc.not_equal(public, former)))):
        raise InputError(
            f"{out} holds results of an earlier release that show the queries of {len(renamed)} "
            f"URL(s), such as the one that is now {renamed[0]}, so their rows would be repeated; "
            "choose another --out, or compute them again with --overwrite"
        )


def demand_of(job: CheckedJob, windows: Windows | None) -> Demand:
    """Return the job's windows as workers and ledgers see them."""
    task = job.task
    table, window_set = WindowTable(grid=job.grid), None
    if windows:
        with_attributes = task.labels == "attributes"
        labels = {**(windows.attributes if with_attributes else {}), "id": windows.ids}
        table = WindowTable(
            rects=windows.rects, labels=None if task.labels == "none" else pa.table(labels)
        )
        if windows.geometries is not None:
            import shapely

            table = replace(
                table,
                wkb=shapely.to_wkb(windows.geometries),
                bounds=shapely.bounds(windows.geometries),
                crs=windows.crs,
                as_they_stand=job.options.fields_crs is not None,
                rule=job.rule,
            )
        window_set = versions.window_set(windows, table, with_attributes=with_attributes)
    code = hashing.of_text(task.revision())
    return Demand(table=table, windows=window_set, code=code, divisible=task.access == "pixels")
