"""`manifest build`: list the objects, and open those that the previous manifest lacks."""

from dataclasses import replace
from typing import Any, Literal, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch import logs, parsing
from rasterbatch.catalog.manifests.manifest import missing_assets
from rasterbatch.catalog.manifests.native import NAME, check_manifest_name
from rasterbatch.catalog.manifests.reader import ManifestMissing, read_manifest
from rasterbatch.catalog.model import COLUMNS, Catalog, Discovery
from rasterbatch.catalog.reconcile import refresh
from rasterbatch.catalog.selection import Selection
from rasterbatch.catalog.variables import are_variable_files
from rasterbatch.commands import preparation
from rasterbatch.commands.reconcile import write_manifest
from rasterbatch.commands.verification import verified
from rasterbatch.execution.context import Context, connected
from rasterbatch.execution.launch import start_workers
from rasterbatch.job import Job
from rasterbatch.options import Options
from rasterbatch.planning.worklist import WorkList, plan_work
from rasterbatch.records.record import Requests
from rasterbatch.records.recorder import requests_of
from rasterbatch_workers.core.errors import (
    Failure,
    InputError,
    ObjectError,
    RunFailed,
    failure_of,
    in_one_line,
)
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.tasks.describe import DescribeTask, Description

Level = Literal["keys", "stat", "bounds", "index"]
_LEVELS: tuple[Level, ...] = ("keys", "stat", "bounds", "index")


class BuiltManifest(TypedDict):
    """The summary that `manifest build` returns."""

    uri: str
    level: Level
    objects: int
    opened: int
    failures: list[Failure]
    """These objects are in the manifest, but without footprints."""
    requests: Requests
    cost_usd: float


async def build(options: Options) -> BuiltManifest:
    """Write the manifest. If some objects cannot be opened, write it and raise RunFailed."""
    job = Job.from_options(options)
    level: Level = parsing.choice("level", options.level, *_LEVELS)
    if (out := job.out) is None:
        raise InputError("give --out, the manifest to write")
    check_manifest_name(out)
    job = replace(job.without_cache(), selection=_selection_to_build(job.selection, out))
    async with connected(job) as context:
        context.budget.closing_requests = 1 if scheme(out) else 0
        discovery = await preparation.find_objects(context, await _fields_to_search(context))
        if level in ("bounds", "index"):
            opened, failures = await _describe_objects(context, discovery, level)
        else:
            opened, failures = 0, []
            await write_manifest(context, discovery.catalog, job.selection, level)
    usage = context.budget.total()
    built = BuiltManifest(
        uri=redact(out),
        level=level,
        objects=len(discovery.catalog),
        opened=opened,
        failures=failures,
        requests=requests_of(usage),
        cost_usd=usage.cost_usd(job.prices),
    )
    if failures:
        example = in_one_line(failures[0])
        error = RunFailed(
            f"{len(failures)} object(s) could not be opened, such as {example}; "
            "the manifest has no footprints for them"
        )
        error.record = built
        raise error
    return built


def _selection_to_build(selection: Selection, out: str) -> Selection:
    # A job file may name the manifest that is being rebuilt. That manifest cannot show new objects,
    # so search or list instead.
    is_rebuilt = isinstance(selection.manifest, str) and selection.manifest == out
    if is_rebuilt and (selection.source or selection.stac):
        selection = replace(selection, manifest=None, require_manifest=False)
    # The manifest holds every property, and each job that uses it chooses which to keep.
    return replace(selection, exclude=None, keep=(), all_properties=True)


async def _fields_to_search(context: Context) -> Windows:
    """Return the fields if they give the area of a search, and else no windows."""
    source = context.job.windows
    if source.fields is None or not context.job.selection.stac:
        return Windows()
    from rasterbatch.inputs.fields import load_fields

    return await load_fields(
        context.store("inputs"),
        source.fields,
        id_column=source.id_column,
        crs=source.fields_crs,
        layer=source.layer,
        with_attributes=False,
    )


async def _describe_objects(
    context: Context, discovery: Discovery, level: Level
) -> tuple[int, list[Failure]]:
    """Open new and changed objects, write the manifest, and return (number opened, failures)."""
    catalog = discovery.catalog
    work = _unit_per_object(context.job, catalog)
    if (previous := await _previous_manifest(context, level)) is not None:
        if discovery.path != "listing" and catalog.column("etag") is None:
            work = await verified(context.store("checks"), work, np.ones(len(work), bool))
            catalog = _updated(catalog, {"etag": work.catalog.objects["etag"]})
        work = work.take(~_opened_before(previous, catalog)[work.sources.firsts])
        catalog = refresh(previous, catalog)
    descriptions = _DescriptionSink(work)
    try:
        if len(work):
            task = DescribeTask(with_index=level == "index")
            async with start_workers(context, discovery, work, Windows(), task) as workers:
                await workers.dispatcher(work, descriptions).run()
    except BaseException:
        # Save the progress so far, so that the next build does not open these objects again.
        if descriptions.rows:
            await write_manifest(
                context, descriptions.added_to(catalog), context.job.selection, level
            )
        raise
    await write_manifest(context, descriptions.added_to(catalog), context.job.selection, level)
    return len(descriptions.rows), descriptions.failures


def _unit_per_object(job: Job, catalog: Catalog) -> WorkList:
    """Return a unit for every object, whatever scene it belongs to."""
    job = replace(job, selection=replace(job.selection, assets=()))
    work = plan_work(job, _without(catalog, "asset", "offset_doubt"), Windows())
    # Each run opens the files of variables itself, since their steps may have changed.
    skipped = missing_assets(catalog) | are_variable_files(catalog)
    return work.take(~skipped[work.sources.firsts])


async def _previous_manifest(context: Context, level: Level) -> Catalog | None:
    """Return the manifest that is being replaced, if it is ours and of this level or above."""
    selection = Selection(source=context.job.selection.source, manifest=context.job.out)
    try:
        manifest = await read_manifest(context.store("discovery"), selection)
    except ManifestMissing:
        return None
    except InputError as error:
        raise InputError(f"--out exists, and cannot be built on or replaced: {error}") from error
    usable = manifest.format == NAME and manifest.level in _LEVELS[_LEVELS.index(level) :]
    return manifest.catalog if usable else None


def _opened_before(previous: Catalog, current: Catalog) -> np.ndarray:
    # Every opened object has a CRS in the manifest, if only an empty string, and `refresh` drops
    # the CRS of an object that has changed.
    crs = refresh(previous, _without(current, "crs")).column("crs")
    return np.zeros(len(current), bool) if crs is None else np.asarray(crs.is_valid())


class _DescriptionSink:
    """A Sink that collects the footprint, CRS and block layout of each opened object."""

    full = False

    def __init__(self, work: WorkList) -> None:
        self._work = work
        self.rows: dict[int, dict[str, Any]] = {}
        """New values, by catalog row."""
        self.failures: list[Failure] = []

    def add(self, unit: Unit, result: UnitResult) -> None:
        if isinstance(result.error, ObjectError):
            self.failures.append(failure_of(result.error))
            logs.event("error", "object_failed", **self.failures[-1])
        elif result.output and result.output.rows:
            found: Description = result.output.rows
            (version,) = result.versions
            assert version
            sidecars = zip(found.sidecars or (), version.sidecar_etags, strict=False)
            self.rows[int(self._work.sources[unit.number][0])] = {
                "geometry": found.footprint,
                "crs": found.crs or "",
                "layout": found.layout,
                "etag": found.etag,
                "size": version.size,
                "sidecars": [{"uri": uri, "etag": etag} for uri, etag in sidecars],
            }

    def added_to(self, catalog: Catalog) -> Catalog:
        if not (rows := list(self.rows.values())):
            return catalog
        position = np.full(len(catalog), -1)
        position[list(self.rows)] = np.arange(len(rows))
        index = pa.array(position, mask=position < 0)
        columns = {
            name: pa.array([row[name] for row in rows], COLUMNS[name]).take(index)
            for name in rows[0]
        }
        if (listed := catalog.column("sidecars")) is not None:
            # Prefer discovery's list, which includes sidecars that opening did not need.
            columns["sidecars"] = pc.coalesce(listed, columns["sidecars"])
        return _updated(catalog, columns)


def _updated(catalog: Catalog, columns: dict[str, Any]) -> Catalog:
    """Return the catalog with these values, where they are not null."""
    known = {name: catalog.objects[name] for name in catalog.objects.column_names}
    merged = {name: pc.coalesce(new, known.get(name, new)) for name, new in columns.items()}
    return catalog.with_columns(**merged)


def _without(catalog: Catalog, *names: str) -> Catalog:
    kept = [name for name in catalog.objects.column_names if name not in names]
    return Catalog(catalog.objects.select(kept), {})
