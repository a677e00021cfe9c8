"""The old ledgers and the rows of the results, as entries."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import RESULT_COLUMNS
from rasterbatch.inputs.columns import flags
from rasterbatch.output.folder import StoredTable
from rasterbatch.output.format_1.window_sets import StoredSet
from rasterbatch.output.identity import Identity, separate_formulas
from rasterbatch.planning import hashing
from rasterbatch.planning.coverage import Coverage, Step
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.history import EXTENT, LABEL, Kind, concatenate, with_columns
from rasterbatch.planning.versions import real_paths
from rasterbatch.planning.window_log import EVERY_WINDOW, NO_WINDOWS
from rasterbatch_workers.core.arrays import Flags, Ints, group_starts
from rasterbatch_workers.core.units import STORED_BANDS
from rasterbatch_workers.tasks import schemas

_CHIP_COLUMNS = ("chip", "size", "col_off", "row_off", "width", "height", "count", "valid_fraction")
_COPIED = ("code", "etag_listed", "etag_read", "size_read", "time_listed", *EXTENT)


def labels_in(results: StoredTable, job: Identity) -> list[pa.Table]:
    """Return the first row of each unit in a results file, without the task's own columns."""
    own = ("band", *job["stats"]) if "stats" in job else _CHIP_COLUMNS
    names = [name for name in results.schema.names if name not in own]
    if _is_function(job):
        # The columns of a user's function cannot be told from those of the manifest.
        names = [name for name in names if name in ("uri", "scene")]
    elif job.get("windows") != "whole rasters":
        names.remove("id")
    # The results put this prefix before a label that is named like one of the task's columns.
    prefixed = {f"manifest_{name}": name for name in own if name not in RESULT_COLUMNS}
    return [
        batch.select(names)
        .take(pc.index_in(batch["uri"].unique(), batch["uri"]))
        .rename_columns([prefixed.get(name, name) for name in names])
        for batch in results.batches()
    ]


def entries_of(
    ledgers: pa.Table, labels: Sequence[pa.Table], job: Identity, sets: Mapping[int, StoredSet]
) -> pa.Table:
    """Return one entry for each unit, after one for each replacement that is still to be made.

    `ledgers` has the old entries in their order, each with its `commit_id` and `commit`, and with
    whether its ledger was `settled`.
    """
    old = ledgers.take(np.argsort(ledgers["key"].to_numpy(), kind="stable"))
    keys, commit_ids = old["key"].to_numpy(), old["commit_id"].to_numpy()
    firsts = group_starts(keys)
    stops = np.append(firsts[1:], len(keys))
    # Only the entries since a unit was last computed from scratch count.
    fresh = np.maximum.accumulate(np.where(flags(old["fresh"]), np.arange(len(keys)), -1))[
        stops - 1
    ]
    starts = np.maximum(fresh, firsts)
    coverage_of = functools.cache(functools.partial(_coverage, job=job, sets=sets))
    set_names = old["windows"].to_pylist()
    coverages = [coverage_of(tuple(set_names[a:b])) for a, b in zip(starts, stops, strict=True)]
    table, base = _labelled(keys[firsts], labels, job), old.take(starts)
    stale = (fresh < firsts) | np.array([overstates for _, overstates in coverages])
    stale |= _mixes_versions(old["etag_read"].to_numpy(), firsts, starts, stops)
    # Format 1 did not note the sources of a VRT, so their changes could never be noticed.
    stale |= flags(pc.ends_with(table["uri"], ".vrt", ignore_case=True))
    table = with_columns(
        table,
        key=keys[firsts],
        first=True,
        commit=old["commit"].take(stops - 1),
        kind=Kind.COMPLETE,
        coverage=pa.array([text for text, _ in coverages]),
        commits=pa.ListArray.from_arrays(np.append(firsts, len(keys)).astype(np.int32), commit_ids),
        restarted=True,
        migrated=True,
        stale=stale,
        size=base["size_listed"],
        **{name: base[name] for name in _COPIED},
    )
    return concatenate([_replacements(old, np.repeat(firsts, stops - firsts), sets), table])


def _is_function(job: Identity) -> bool:
    return job.get("task") not in ("stats", "chips")


def _coverage(
    names: Sequence[int], job: Identity, sets: Mapping[int, StoredSet]
) -> tuple[str, bool]:
    """Return the coverage of a unit that was computed for these sets, and whether it overstates."""
    formulas = tuple(separate_formulas(job))
    bands = formulas if formulas and not job.get("bands") else (STORED_BANDS, *formulas)
    stored = [sets[name] for name in names if name in sets]
    current, overstates = NO_WINDOWS, len(stored) < len(names)
    for _, windows, outdated in stored:
        # A window may have been redrawn here, and later got its first outline back elsewhere.
        overstates |= not current.intersection(outdated).is_empty
        current = current.union(windows).difference(outdated)
    return Coverage(tuple(Step(each.epoch, bands) for each in stored)).text, overstates


def _mixes_versions(etags: Hashes, firsts: Ints, starts: Ints, stops: Ints) -> Flags:
    """Return which units were read in another version since they were computed from scratch."""
    start = np.repeat(starts, stops - firsts)
    differs = (np.arange(len(etags)) > start) & (etags != UNKNOWN) & (etags != etags[start])
    return np.asarray(np.logical_or.reduceat(differs, firsts))


def _labelled(keys: Hashes, labels: Sequence[pa.Table], job: Identity) -> pa.Table:
    """Return each unit's name and labels, as far as its rows show them."""
    rows = schemas.concatenate([pa.table({"uri": pa.array([], pa.string())}), *reversed(labels)])
    at = hashing.positions(keys, hashing.of_column(rows["uri"]))
    rows = rows.take(pa.array(at, mask=at < 0))
    # Rows show neither the other assets of a scene, nor its catalogue's scale, nor a signature.
    readable = flags(pc.invert(pc.match_substring(rows["uri"], "?"))) & (not _is_function(job))
    if "scene" in rows.column_names:
        readable &= flags(rows["scene"].is_null())
    return with_columns(
        rows.select(["uri"]),
        unreadable=pa.array(~readable, mask=readable),
        real_path=real_paths(rows["uri"]),
        **{name: rows[name] for name in ("scene", "asset") if name in rows.column_names},
        **{LABEL + name: rows[name] for name in rows.column_names if name != "uri"},
    )


def _replacements(old: pa.Table, firsts: Ints, sets: Mapping[int, StoredSet]) -> pa.Table:
    """Return entries that only drop the rows which a killed run had yet to drop.

    `firsts` is, for each old entry, the first one of its unit.
    """
    is_due = flags(old["replaces"]) & ~flags(old["settled"]) & (firsts < np.arange(len(old)))
    due, commit_ids = np.flatnonzero(is_due), old["commit_id"].to_numpy()
    encoded = {name: each.windows.encode() for name, each in sets.items()}
    names = old["windows"].take(due).to_pylist()
    return with_columns(
        old.select(["key"]).take(due),
        uri=None,
        first=True,
        commit=0,
        kind=Kind.REMOVED,
        dropped=pa.array([encoded.get(name, EVERY_WINDOW.encode()) for name in names], pa.binary()),
        dropped_from=pa.array([commit_ids[firsts[at] : at] for at in due], pa.list_(pa.int64())),
    )
