"""Which job an output folder belongs to."""

from typing import Any

import pyarrow as pa

from rasterbatch.job import Job
from rasterbatch.output.folder import Folder
from rasterbatch.planning.versions import keyed_by_uri
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.pixels.formulas import Formula

Identity = dict[str, Any]


def identity_of(job: Job, windows: Windows) -> Identity:
    """Return what a job computes, leaving out which inputs it selects and whatever is unset."""
    identity = {
        **job.task.identity(),
        "windows": _kind_of_windows(job, windows),
        "id type": windows and _kind_of_ids(windows.ids.type),
        "per": job.periods and job.periods.name,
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


def separate_formulas(identity: Identity) -> dict[str, str]:
    """Return the formulas whose bands have rows of their own, and so can be computed apart."""
    return dict(identity.get("expr", {})) if "stats" in identity else {}


def combined(stored: Identity, wanted: Identity) -> Identity | None:
    """Return the identity of a folder that holds both jobs, or None if no folder can.

    Statistics of different formulas can share a folder, as long as a name keeps its meaning.
    """
    if stored == wanted:
        return stored
    formulas = separate_formulas(stored) | separate_formulas(wanted)
    both = [each | {"expr": formulas} for each in (stored, wanted)]
    fits = (
        formulas
        and both[0] == both[1]
        and separate_formulas(stored).items() <= formulas.items()
        and _names_assets(stored) == _names_assets(wanted)
    )
    return both[0] if fits else None


def _names_assets(identity: Identity) -> bool:
    """Return whether a job's units are scenes, because its formulas name assets."""
    texts = filter(None, [*identity.get("expr", {}).values(), identity.get("where")])
    return any(Formula.parse(text).assets for text in texts)


def refusal(folder: Folder, stored: Identity, wanted: Identity) -> InputError:
    """Return the error that lists how the folder's stored job differs from this one."""
    differences = "; ".join(
        f"{name} was {stored.get(name, 'unset')} and is now {wanted.get(name, 'unset')}"
        for name in stored | wanted
        if stored.get(name) != wanted.get(name)
    )
    return InputError(
        f"{folder.root} holds the results of a different job ({differences}); "
        "choose another --out, or remove them with --overwrite"
    )
