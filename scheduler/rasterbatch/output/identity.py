"""Which job an output folder belongs to."""

import json
import re
from typing import Any

import pyarrow as pa

from rasterbatch.job import Job
from rasterbatch.output import folder as names
from rasterbatch.output.folder import Folder, check_version
from rasterbatch.planning.versions import keyed_by_uri
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.storage.local import TEMPORARY_SUFFIX
from rasterbatch_workers.tasks.registry import OUTPUT_FILES

Identity = dict[str, Any]
_WINDOW_SET = re.compile(r"[0-9a-f]{16}\.parquet")


def identity_of(job: Job, windows: Windows) -> Identity:
    """Return what a job computes, leaving out which inputs it selects and whatever is unset."""
    identity = {
        **job.task.identity(),
        "windows": _kind_of_windows(job, windows),
        "id type": windows and _kind_of_ids(windows.ids.type),
        "rule": job.windows.rule,
        "inward buffer": job.windows.inward_buffer_m,
    }
    return {name: value for name, value in identity.items() if value}


def _kind_of_windows(job: Job, windows: Windows) -> str:
    if not windows:
        return (
            "grid of {} with overlap {}".format(*windows.grid) if windows.grid else "whole rasters"
        )
    kind = (
        "fields"
        if windows.rects is None
        else "rectangles by uri"
        if keyed_by_uri(windows)
        else "rectangles"
    )
    return kind + (" paired by {id}" if "{id}" in (job.selection.template or "") else "")


def _kind_of_ids(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind):
        return "integer"
    return "text" if kind in (pa.string(), pa.large_string()) else str(kind)


async def stored_identity(folder: Folder) -> Identity | None:
    if (data := await folder.read(names.JOB)) is None:
        return None
    try:
        stored = json.loads(data)
        check_version(folder.uri(names.JOB), stored)
        return dict(stored["job"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder.uri(names.JOB)} is damaged; use --overwrite") from error


async def store_identity(folder: Folder, identity: Identity) -> None:
    document = {"format_version": names.FORMAT_VERSION, "job": identity}
    await folder.write(names.JOB, json.dumps(document, indent=1).encode())


def refusal(folder: Folder, stored: Identity | None, wanted: Identity) -> InputError:
    """Return the error that lists how the folder's stored job differs from this one."""
    stored = stored or {}
    differences = "; ".join(
        f"{name} was {stored.get(name, 'unset')} and is now {wanted.get(name, 'unset')}"
        for name in stored | wanted
        if stored.get(name) != wanted.get(name)
    )
    return InputError(
        f"{folder.root} holds the results of a different job ({differences}); "
        "choose another --out, or remove them with --overwrite"
    )


async def remove_results(folder: Folder) -> None:
    """Delete what earlier runs computed, but keep their run records and any unrelated files."""
    await folder.delete([names.OUTPUTS, names.FAILURES, names.UNTOUCHED])
    # Delete results before their ledgers, so that a kill in between leaves no results file without
    # a ledger.
    await folder.delete(part.results for part in await folder.parts(names.RESULTS))
    await folder.delete(part.ledger for part in await folder.parts(names.LEDGERS))
    for name, ours in (
        *((each.folder, each.name) for each in OUTPUT_FILES),
        (names.WINDOW_SETS, _WINDOW_SET),
    ):
        files = (entry.uri.rpartition("/")[2] for entry in await folder.entries(name))
        await folder.delete(f"{name}/{file}" for file in files if ours.fullmatch(file))


async def remove_drafts(folder: Folder) -> None:
    """Delete the temporary files that a killed run left in a local folder."""
    if not folder.remote:
        for name in (
            names.RESULTS,
            names.LEDGERS,
            names.RUNS,
            "failures",
            *(each.folder for each in OUTPUT_FILES),
        ):
            files = (entry.uri.rpartition("/")[2] for entry in await folder.entries(name))
            await folder.delete(
                f"{name}/{file}" for file in files if file.endswith(TEMPORARY_SUFFIX)
            )
