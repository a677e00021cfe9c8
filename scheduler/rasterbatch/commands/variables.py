"""Opening a job's NetCDF, HDF5 and GRIB files once, to plan their variables and steps."""

import asyncio
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from rasterbatch.catalog import variables
from rasterbatch.catalog.acquisition import NO_DATES
from rasterbatch.catalog.model import Catalog, Discovery
from rasterbatch.catalog.variables import Contents, Series
from rasterbatch.execution.context import Context
from rasterbatch.job import Job
from rasterbatch.planning.history import History
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.steps import EXTENSIONS, Step
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.storage.unit_io import UnitIO

if TYPE_CHECKING:
    from rasterbatch_workers.readers.variables.arrays import Variable

_FILES_AT_ONCE = 16
_MAX_READS_OF_CHANGING_FILE = 4
Outcome = tuple[Contents, Sequence[str]] | ObjectError | None
"""The contents and all the variables' names, or a failure, or None for a file left to GDAL."""


async def with_steps(
    context: Context, discovery: Discovery, windows: Windows, history: History | None
) -> Discovery:
    """Return the discovery with each file of variables replaced by its selected steps."""
    job, catalog = context.job, discovery.catalog
    rows = np.flatnonzero(variables.are_variable_files(catalog)).tolist()
    if not rows:
        return discovery
    uris = dict(zip(rows, catalog.objects["uri"].take(rows).to_pylist(), strict=True))
    # A file stays in the form that the output folder has for it, or its rows would be doubled.
    earlier = _in_steps_before(history)
    continues_bands = bool(earlier) and not any(earlier.values()) and not _named(job)
    default = not (continues_bands or _reads_bands(job, windows))
    uris = {row: uri for row, uri in uris.items() if earlier.get(_identity(uri), default)}
    outcomes = await _inspect(context, catalog, uris, earlier) if uris else {}
    return await asyncio.to_thread(_replaced, job, discovery, outcomes)


def _named(job: Job) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*job.selection.assets, *job.task.band_selection.formula_assets]))


def _reads_bands(job: Job, windows: Windows) -> bool:
    """Return whether a job addresses each file as one raster, whose bands GDAL numbers."""
    selection = job.task.band_selection
    if job.task.access == "dataset" or windows.uris is not None:
        return True
    return not _named(job) and bool(selection.bands or selection.named_bands(""))


def _identity(uri: str) -> str:
    return redact(uri) if scheme(uri) else os.path.realpath(uri)


def _in_steps_before(history: History | None) -> dict[str, bool]:
    """Return, for each file that the output folder knows, whether it was read in steps."""
    if history is None or not len(history):
        return {}
    uris = history.take(np.union1d(history.complete, history.partial))["uri"]
    uris = uris.filter(pc.match_substring_regex(uris, rf"(?i)\.({EXTENSIONS})\b")).to_pylist()
    files = {step.file if (step := Step.parse(uri)) else uri: bool(step) for uri in uris}
    return {_identity(file): in_steps for file, in_steps in files.items()}


async def _inspect(
    context: Context, catalog: Catalog, uris: dict[int, str], earlier: dict[str, bool]
) -> dict[int, Outcome]:
    from rasterbatch_workers.gdal.threads import GdalThreads

    stopping, threads = threading.Event(), GdalThreads(_FILES_AT_ONCE)
    unit_io = UnitIO(context.store("discovery"), stopping, threading.Semaphore())

    async def inspect(row: int) -> Outcome:
        (entry,) = catalog.objects.slice(row, 1).to_pylist()
        read = functools.partial(
            _contents, context.job, entry, _identity(uris[row]) in earlier, unit_io
        )
        for reads in itertools.count(1):
            try:
                return await threads.run(read)
            except ObjectError as error:
                if error.reason is not Reason.CHANGED or reads == _MAX_READS_OF_CHANGING_FILE:
                    return error
        raise AssertionError("unreachable")

    try:
        outcomes = await concurrently(map(inspect, uris), at_once=_FILES_AT_ONCE)
        await unit_io.drain()
    finally:
        stopping.set()
        await unit_io.drain()
        await threads.close(1)
    return dict(zip(uris, outcomes, strict=True))


def _contents(job: Job, entry: dict[str, Any], in_steps_before: bool, unit_io: UnitIO) -> Outcome:
    """Open the file of a catalog row, which may give the file's only variable an asset name."""
    from rasterbatch_workers.readers.variables.files import VariableFile

    uri, asset, named = entry["uri"], entry.get("asset"), _named(job)
    with contextlib.closing(VariableFile(uri, unit_io)) as file:
        names = list(file.variables)
        if not names and named:
            raise ObjectError(uri, Reason.CORRUPT, "it holds no NetCDF, HDF5 or GRIB raster")
        chosen = {name: name for name in names if name in named}
        if asset and (asset in names or (len(names) == 1 and not chosen)):
            chosen = {asset: asset if asset in names else names[0]}
        elif not job.selection.assets:
            dated = [name for name in names if "" not in file.variable(name).steps]
            chosen = {name: name for name in dated or names} | chosen
        found = {name: file.variable(variable) for name, variable in chosen.items()}
    if not names:
        return None
    if len(names) == len(found) == 1 and not (named or in_steps_before):
        (only,) = found.values()
        if "" in only.steps and (entry.get("sidecars") or _gdal_reads_alike(only)):
            return None
    assets = {
        name: Series(chosen[name], list(each.steps), *_located(each.info.grid))
        for name, each in found.items()
    }
    return Contents(file.version, assets), names


def _gdal_reads_alike(variable: "Variable") -> bool:
    """Return whether a file's only variable is an ordinary raster, which needs no name."""
    array, axes = variable.array, variable.axes
    is_located = bool(array.text("grid_mapping")) or variable.info.grid.crs is None
    in_order = axes[:2] == (len(array.shape) - 2, len(array.shape) - 1)
    return is_located and in_order and not variable.info.has_mask


@functools.lru_cache(maxsize=256)
def _located(grid: GeoBox) -> tuple[bytes | None, str | None]:
    from rasterbatch_workers.geometry import projection

    shape = projection.footprint(grid)
    return None if shape is None else bytes(shape.wkb), projection.crs_name(grid.crs)


def _replaced(job: Job, discovery: Discovery, outcomes: dict[int, Outcome]) -> Discovery:
    catalog, selection = discovery.catalog, job.selection
    opened = {row: each for row, each in outcomes.items() if isinstance(each, tuple)}
    failures = tuple(each for each in outcomes.values() if isinstance(each, ObjectError))
    is_kept = np.ones(len(catalog), bool)
    is_kept[[row for row, each in outcomes.items() if each is not None]] = False
    kept, files = catalog.filter(is_kept), {row: each[0] for row, each in opened.items()}
    if opened and not len(kept):
        _check_names(job, list(opened.values()))
    steps = variables.expanded(catalog, files, selection, _named(job))
    catalog = variables.joined(kept, steps)
    if len(steps) and catalog.objects["asset"].null_count:
        example = catalog.objects["uri"].filter(catalog.objects["asset"].is_null())[0]
        raise InputError(
            f"{redact(example.as_py())} is read as one raster, and other files by variable; select "
            "one kind with --glob, or name the variables with --assets and use a new --out"
        )
    if selection.start or selection.stop:
        times = catalog.column("time")
        if len(catalog) and (times is None or times.null_count):
            raise InputError(NO_DATES)
    if not (len(catalog) or failures or selection.allow_empty):
        times = sorted(t for each in files.values() for s in each.assets.values() for t in s.times)
        span = f"; their steps run from {times[0]} to {times[-1]}" if times else ""
        raise InputError(
            f"the files have no step {selection.describe_time_range() or 'at all'}{span}; "
            "change the range, or accept that with --allow-empty"
        )
    # Steps have no sidecars, so there are none to probe for.
    sidecars = discovery.sidecars if len(kept) or discovery.path == "listing" else "manifest"
    return replace(discovery, catalog=catalog, sidecars=sidecars, failures=failures)


def _check_names(job: Job, opened: Sequence[tuple[Contents, Sequence[str]]]) -> None:
    known = ", ".join(sorted({name for _, names in opened for name in names}))
    sets = {frozenset(contents.assets) for contents, _ in opened}
    if absent := sorted(set(_named(job)).difference(*sets)):
        raise InputError(f"no file has the variable {', '.join(absent)}; the variables are {known}")
    has_named_files = "{asset}" in (job.selection.template or "")
    if len(sets) > 1 and not job.selection.assets and not has_named_files:
        raise InputError(f"the files differ in their variables; choose from {known} with --assets")
