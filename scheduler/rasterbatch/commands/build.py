"""`manifest build`: list once, and open only what has not been opened before."""

import contextlib
from dataclasses import replace
from typing import Any, Literal, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch import logs, parsing
from rasterbatch.commands import preparation
from rasterbatch.commands.preparation import Context
from rasterbatch.commands.reconcile import write_manifest
from rasterbatch.commands.verification import verified
from rasterbatch.discovery.catalog import COLUMNS, Catalog, Discovery
from rasterbatch.discovery.selection import Selection
from rasterbatch.job import check
from rasterbatch.manifests.manifest import Manifest
from rasterbatch.manifests.native import NAME, check_manifest_name
from rasterbatch.manifests.reader import ManifestMissing, read_manifest
from rasterbatch.manifests.reconcile import refresh
from rasterbatch.options import Options
from rasterbatch.planning.worklist import WorkList, plan_work
from rasterbatch.records.record import Failure, Requests
from rasterbatch.records.recorder import failure_of, requests_of
from rasterbatch.running.dispatcher import Dispatcher
from rasterbatch_workers.errors import InputError, ObjectError, RunFailed
from rasterbatch_workers.messages import Description, Outcome, WindowTable

_LEVELS = ("keys", "stat", "bounds", "index")


class BuiltManifest(TypedDict):
    uri: str
    level: str
    objects: int
    opened: int
    failures: list[Failure]
    """These objects are in the manifest, but without footprints."""
    requests: Requests
    cost_usd: float


async def build(options: Options) -> BuiltManifest:
    job = check(options)
    level = parsing.choice("level", options.level, *_LEVELS)
    if (out := job.out) is None:
        raise InputError("give --out, the manifest to write")
    check_manifest_name(out)
    job = replace(job, selection=replace(job.selection, exclude=None))
    async with preparation.connected(job) as context:
        context.budget.reserve = int("://" in out)
        discovery = await preparation.find_objects(context, None)
        survey = _Survey(discovery.catalog)
        opens = level in ("bounds", "index")
        previous = await _previous(context, out) if opens else None
        try:
            if opens:
                await survey.run(context, discovery, previous, level)
        finally:
            if survey.opened or not opens or survey.complete:
                await write_manifest(context, survey.catalog(), job.selection, level)
        usage = context.budget.total()
        result = BuiltManifest(
            uri=out,
            level=level,
            objects=len(discovery.catalog),
            opened=survey.opened,
            failures=survey.failures,
            requests=requests_of(usage),
            cost_usd=usage.cost_usd(job.prices),
        )
    if survey.failures:
        example = "{uri}: {reason}: {message}".format_map(survey.failures[0])
        error = RunFailed(
            f"{len(survey.failures)} object(s) could not be opened, such as {example}; the manifest has no footprints for them"
        )
        error.record = result
        raise error
    return result


async def _previous(context: Context, uri: str) -> Manifest | None:
    with contextlib.suppress(ManifestMissing):
        manifest = await read_manifest(
            context.store("discovery"), Selection(source=context.job.selection.source, manifest=uri)
        )
        return manifest if manifest.format == NAME else None
    return None


class _Survey:
    """A Sink that adds what workers find to a catalog."""

    full = False

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._found: dict[int, tuple[Description, Outcome]] = {}
        self.failures: list[Failure] = []
        self.complete = False

    @property
    def opened(self) -> int:
        return len(self._found)

    async def run(
        self,
        context: Context,
        discovery: Discovery,
        previous: Manifest | None,
        level: Literal["bounds", "index"],
    ) -> None:
        # Each object is a unit here, whatever scene it belongs to.
        plain = self._catalog.objects.drop_columns(
            [n for n in ("asset", "offset_doubt") if n in self._catalog.objects.column_names]
        )
        work = plan_work(context.job, Catalog(plain, {}), None).work
        if (sizes := self._catalog.column("size")) is not None:
            work = work.take(sizes.fill_null(0).to_numpy()[work.members[:, 0]] >= 0)
        if previous and _LEVELS.index(previous.level or "keys") >= _LEVELS.index(level):
            work = await self._without_known(context, discovery, previous.catalog, work)
        self._work = work
        if len(work):
            async with preparation.hire(context, work, None) as crew:
                knowledge = await preparation.check_sidecars(context, discovery, work)
                job = replace(
                    preparation.worker_job(context, crew, WindowTable(), knowledge), task=level
                )
                crew.assign(job)
                await Dispatcher(work, crew, self, preparation.terms_of(context, work, job)).run()
        self.complete = True

    async def _without_known(
        self, context: Context, discovery: Discovery, previous: Catalog, work: WorkList
    ) -> WorkList:
        if discovery.path == "manifest" and self._catalog.column("etag") is None:
            work = await verified(context.store("checks"), work, np.ones(len(work), bool))
            self._catalog = _with(self._catalog, {"etag": work.catalog.objects["etag"]})
        self._catalog = refresh(previous, self._catalog)
        crs = self._catalog.column("crs")
        # An object that was opened has a CRS, if only an empty one.
        return work if crs is None else work.take(crs.is_null().to_numpy()[work.members[:, 0]])

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome.error, ObjectError):
            self.failures.append(failure_of(outcome.error))
            logs.event("error", "object_failed", **self.failures[-1])
        elif outcome.product:
            self._found[int(self._work.members[outcome.number, 0])] = outcome.product.rows, outcome

    def catalog(self) -> Catalog:
        rows: list[dict[str, Any]] = [
            {
                "geometry": found.footprint,
                "crs": found.crs or "",
                "layout": found.layout,
                "etag": found.etag,
                "size": outcome.size,
                "sidecars": [
                    {"uri": uri, "etag": etag}
                    for uri, etag in zip(found.sidecars or (), outcome.etags[1:], strict=False)
                ],
            }
            for found, outcome in self._found.values()
        ]
        if not rows:
            return self._catalog
        position = np.full(len(self._catalog), -1)
        position[list(self._found)] = np.arange(len(rows))
        index = pa.array(position, mask=position < 0)
        columns = {
            name: pa.array([row[name] for row in rows], COLUMNS[name]).take(index)
            for name in rows[0]
        }
        return _with(self._catalog, columns, keep=("sidecars",))


def _with(catalog: Catalog, columns: dict[str, Any], keep: tuple[str, ...] = ()) -> Catalog:
    """Return the catalog with new values where they are not null; for `keep`, old ones win."""
    merged = {name: catalog.objects[name] for name in catalog.objects.column_names}
    for name, new in columns.items():
        old = merged.get(name, new)
        merged[name] = pc.coalesce(old, new) if name in keep else pc.coalesce(new, old)
    return replace(catalog, objects=pa.table(merged))
