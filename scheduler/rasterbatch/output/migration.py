"""Reading the state of format 1 as that of format 2, which the next finalizing then stores.

Format 1 has a ledger for each results file, under the same name. An entry holds the sums of the
versions of a unit's objects, and names the stored set of windows that it was computed for.
"""

import asyncio
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import RESULT_COLUMNS
from rasterbatch.inputs.columns import flags
from rasterbatch.output.folder import RESULTS, STATE, WINDOW_LOG, Folder, StoredTable
from rasterbatch.output.head import Head
from rasterbatch.output.identity import Identity, separate_formulas
from rasterbatch.output.parts import FORMAT_1_NAME, Part, commit_id
from rasterbatch.output.state import Ledger, State, list_files
from rasterbatch.output.window_files import StoredLog
from rasterbatch.planning import hashing
from rasterbatch.planning.coverage import Coverage, Step
from rasterbatch.planning.hashing import UNKNOWN
from rasterbatch.planning.history import EXTENT, LABEL, Kind, concatenate, with_columns
from rasterbatch.planning.versions import real_paths
from rasterbatch.planning.window_log import EVERY_WINDOW, Intervals, WindowLog, WindowSet
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.arrays import Ints, group_starts
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.units import STORED_BANDS
from rasterbatch_workers.storage.backend import ABSENT
from rasterbatch_workers.tasks.chips import ChipsTask

_LEDGERS, _WINDOW_SETS = f"{STATE}/ledgers", f"{STATE}/windows"
_WINDOW_SET = re.compile(r".+/([0-9a-f]{16})\.parquet")
_SHARD = (0, 1)
"""All the files become commits of this shard, numbered in their order."""
_PARTS_AT_ONCE = 4


class _Read(NamedTuple):
    """One results file with its ledger."""

    entries: pa.Table
    schema: pa.Schema
    labels: pa.Table | None
    """The first row of each unit, without the task's own columns."""


async def state_files(folder: Folder) -> list[str]:
    files = [*await folder.files(_LEDGERS), *await folder.files(_WINDOW_SETS)]
    return [name for name in files if FORMAT_1_NAME.fullmatch(name) or _WINDOW_SET.fullmatch(name)]


async def migrated(folder: Folder, head: Head) -> State:
    """Return the state of a folder of format 1. This reads its results once, but no raster."""
    listing, own_files = await list_files(folder), await state_files(folder)
    names = sorted(filter(FORMAT_1_NAME.fullmatch, listing.files), key=_order)
    for name in names:
        if _ledger_of(name) not in own_files:
            raise InputError(
                f"{folder.uri(name)} has no ledger in {_LEDGERS}, so its rows would be repeated; "
                "remove it to have its work done again, or use --overwrite"
            )
    parts = [
        Part(_SHARD, n, n, name, listing.files[name].size or 0) for n, name in enumerate(names, 1)
    ]
    read = await concurrently((_read(folder, p, head.job) for p in parts), at_once=_PARTS_AT_ONCE)
    state = listing.state(head)
    state.files.update(own_files)
    state.parts, entries, log = parts, concatenate([]), WindowLog()
    if old := [each.entries for each in read if len(each.entries)]:
        table = pa.concat_tables(old)
        log, epochs, sets = await _window_log(folder, table)
        labels = [each.labels for each in read if each.labels is not None]
        entries = await asyncio.to_thread(_entries, table, labels, head.job, epochs, sets)
    # A migration that was killed may have written the log already.
    written = listing.files.get(WINDOW_LOG)
    state.windows = StoredLog(log, written.etag if written else ABSENT)
    state.last_commits[_SHARD] = last = max(len(parts), log.epoch) + 1
    schemas = tuple({each.schema: None for each in read})
    state.ledgers = [Ledger(Part(_SHARD, 1, last, _LEDGERS), entries, schemas)]
    return state


def _order(name: str) -> tuple[int, int, int, str, int]:
    match = FORMAT_1_NAME.fullmatch(name)
    assert match
    return int(match[1]), int(match[2]), int(match[3]), match[4], int(match[5])


def _ledger_of(name: str) -> str:
    return _LEDGERS + name.removeprefix(RESULTS)


async def _read(folder: Folder, part: Part, job: Identity) -> _Read:
    ledger, results = (
        await folder.read_table(_ledger_of(part.name)),
        await folder.read_table(part.name),
    )
    if ledger is None or results is None:
        raise InputError(f"{folder.root} is changing while it is read; try again")
    entries, settled = ledger.read(), ledger.header["settled"]
    # The results file was written last, and says how many of the ledger's entries it covers.
    entries = entries if settled else entries.slice(0, results.header["entries"])
    entries = entries.append_column("part", pa.repeat(part.last, len(entries)))
    entries = entries.append_column("settled", pa.repeat(settled, len(entries)))
    return _Read(entries, results.schema, await asyncio.to_thread(_labels, results, job))


def _labels(results: StoredTable, job: Identity) -> pa.Table | None:
    own = (
        ("band", *job["stats"])
        if "stats" in job
        else (*ChipsTask().columns, "count", "valid_fraction")
    )
    names = [name for name in results.schema.names if name not in own]
    if job.get("task") not in ("stats", "chips"):
        # The columns of a user's function cannot be told from those of the manifest.
        names = [name for name in names if name in ("uri", "scene")]
    elif job.get("windows") != "whole rasters":
        names.remove("id")
    # The results put this prefix before a label that is named like one of the task's columns.
    prefixed = {f"manifest_{name}": name for name in own if name not in RESULT_COLUMNS}
    renamed = [prefixed.get(name, name) for name in names]
    firsts = []
    for batch in results.batches():
        rows = pc.index_in(batch["uri"].unique(), batch["uri"])
        firsts.append(batch.select(names).take(rows).rename_columns(renamed))
    return pa.concat_tables(firsts) if firsts else None


async def _window_log(
    folder: Folder, entries: pa.Table
) -> tuple[WindowLog, dict[int, int], dict[int, tuple[WindowSet, WindowSet]]]:
    """Return a log with an epoch for each stored set of windows, and each set's epoch.

    For each set, also return its windows, and those of them that have another outline by now.
    """
    used = entries["windows"].to_numpy()
    names = [name for name in dict.fromkeys(used[::-1].tolist()) if name]
    if not names:
        return WindowLog(), {0: 1}, {0: (EVERY_WINDOW, WindowSet.of(np.zeros(0, np.int64)))}
    keys = fingerprints = np.zeros(0, np.uint64)
    sets: dict[int, tuple[WindowSet, WindowSet]] = {}
    for name in names:  # The newest comes first, and gives each window its present outline.
        if stored := await folder.read_table(f"{_WINDOW_SETS}/{name:016x}.parquet"):
            own_keys, own_prints = (column.to_numpy() for column in stored.read().columns)
            distinct, firsts = np.unique(own_keys, return_index=True)
            new = firsts[hashing.positions(distinct, keys) < 0]
            keys = np.append(keys, own_keys[new])
            fingerprints = np.append(fingerprints, own_prints[new])
            numbers = hashing.positions(own_keys, keys)
            differs = fingerprints[numbers] != own_prints
            sets[name] = WindowSet.of(numbers), WindowSet.of(numbers[differs])
    # Sets of similar size are mostly alike, so this order gives each window few intervals.
    epochs = {
        name: n
        for n, name in enumerate(sorted(sets, key=lambda name: sets[name][0].flags.sum()), 1)
    }
    every, redrawn = np.arange(len(keys)), np.zeros(len(keys), bool)
    since, intervals = np.zeros(len(keys), np.int64), []
    for epoch, name in enumerate([*epochs, None], 1):
        held = np.zeros(len(keys), bool)
        if name is not None:
            windows, outdated = sets[name]
            held, redrawn = (
                windows.difference(outdated).contains(every),
                redrawn | outdated.contains(every),
            )
        ended = np.flatnonzero(~held & (since > 0))
        intervals.append(np.array([ended, since[ended], np.full(len(ended), epoch)]))
        since = np.where(held, np.where(since > 0, since, epoch), 0)
    found = entries["first_touched"].combine_chunks().flatten().to_numpy()
    log = WindowLog(
        epoch=len(epochs),
        keys=keys,
        fingerprints=fingerprints,
        objects=np.zeros_like(keys),
        redrawn=redrawn,
        touched=np.isin(fingerprints, found),
        outdated=np.zeros(len(keys), bool),
        intervals=Intervals(*np.hstack(intervals)),
    )
    return log, epochs, sets


def _entries(
    old: pa.Table,
    labels: Sequence[pa.Table],
    job: Identity,
    epochs: dict[int, int],
    sets: dict[int, tuple[WindowSet, WindowSet]],
) -> pa.Table:
    """Return one entry for each unit, after one for each replacement that is still to be made."""
    old = old.take(np.argsort(old["key"].to_numpy(), kind="stable"))
    keys, set_names, fresh = (old[name].to_numpy() for name in ("key", "windows", "fresh"))
    firsts = group_starts(keys)
    stops = np.append(firsts[1:], len(keys))
    last_fresh = np.maximum.accumulate(np.where(fresh, np.arange(len(keys)), -1))[stops - 1]
    starts = np.maximum(last_fresh, firsts)
    commits = commit_id(_SHARD, 0) + old["part"].to_numpy()
    formulas = tuple(separate_formulas(job))
    bands = formulas if formulas and not job.get("bands") else (STORED_BANDS, *formulas)
    read = old["etag_read"].to_numpy()
    unit_of = np.repeat(np.arange(len(firsts)), stops - firsts)
    differs = (
        (np.arange(len(keys)) > starts[unit_of])
        & (read != UNKNOWN)
        & (read != read[starts][unit_of])
    )
    known: dict[bytes, tuple[str, bool]] = {}
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        if (sequence := set_names[start:stop].tobytes()) not in known:
            known[sequence] = _coverage(set_names[start:stop].tolist(), bands, epochs, sets)
    coverages, unsure = zip(
        *(known[set_names[a:b].tobytes()] for a, b in zip(starts, stops, strict=True)), strict=True
    )
    base, labelled = old.take(starts), _labelled(keys[firsts], labels, job)
    # Format 1 did not note the sources of a VRT, so their changes could never be noticed.
    is_vrt = flags(pc.ends_with(labelled["uri"], ".vrt", ignore_case=True))
    table = with_columns(
        labelled,
        key=keys[firsts],
        first=True,
        commit=old["part"].to_numpy()[stops - 1],
        kind=Kind.COMPLETE,
        coverage=pa.array(coverages),
        commits=pa.ListArray.from_arrays(np.append(firsts, len(keys)).astype(np.int32), commits),
        restarted=True,
        migrated=True,
        stale=is_vrt
        | (last_fresh < firsts)
        | np.array(unsure)
        | np.logical_or.reduceat(differs, firsts),
        size=base["size_listed"],
        **{
            name: base[name]
            for name in ("code", "etag_listed", "etag_read", "size_read", "time_listed", *EXTENT)
        },
    )
    unapplied = np.flatnonzero(flags(old["replaces"]) & ~flags(old["settled"]))
    return concatenate([_events(unapplied, firsts[unit_of], keys, set_names, commits, sets), table])


def _coverage(
    names: list[int],
    bands: tuple[str, ...],
    epochs: dict[int, int],
    sets: dict[int, tuple[WindowSet, WindowSet]],
) -> tuple[str, bool]:
    """Return the coverage of a unit that was computed for these sets, and whether it overstates."""
    stored = [name for name in names if name in sets]
    current = WindowSet.of(np.zeros(0, np.int64))
    overstates = len(stored) < len(names)
    for windows, outdated in map(sets.__getitem__, stored):
        # A window may have been redrawn here, and later got its first outline back elsewhere.
        overstates |= not current.intersection(outdated).is_empty
        current = current.union(windows).difference(outdated)
    return Coverage(tuple(Step(epochs[name], bands) for name in stored)).text, overstates


def _labelled(keys: hashing.Hashes, labels: Sequence[pa.Table], job: Identity) -> pa.Table:
    """Return each unit's name and labels, as far as its rows show them."""
    rows = pa.concat_tables(
        [pa.table({"uri": pa.array([], pa.string())}), *reversed(labels)],
        promote_options="permissive",
    )
    at = hashing.positions(keys, hashing.of_column(rows["uri"]))
    rows = rows.take(pa.array(at, mask=at < 0))
    # Rows show neither the other assets of a scene, nor its catalogue's scale, nor a signature.
    readable = flags(pc.invert(pc.match_substring(rows["uri"], "?"))) & (
        job.get("task") in ("stats", "chips")
    )
    if "scene" in rows.column_names:
        readable &= flags(rows["scene"].is_null())
    return with_columns(
        rows.select(["uri"]),
        unreadable=pa.array(~readable, mask=readable),
        real_path=real_paths(rows["uri"]),
        **{name: rows[name] for name in ("scene", "asset") if name in rows.column_names},
        **{LABEL + name: rows[name] for name in rows.column_names if name != "uri"},
    )


def _events(
    chosen: Ints,
    firsts: Ints,
    keys: hashing.Hashes,
    set_names: hashing.Hashes,
    commits: Ints,
    sets: dict[int, tuple[WindowSet, WindowSet]],
) -> pa.Table:
    """Return entries that only drop the rows which the `chosen` old entries replaced."""
    chosen = chosen[firsts[chosen] < chosen]
    encoded = {name: windows.encode() for name, (windows, _) in sets.items()}
    return with_columns(
        pa.table({"key": keys[chosen], "uri": pa.nulls(len(chosen), pa.string())}),
        first=True,
        commit=0,
        kind=Kind.REMOVED,
        dropped=pa.array(
            [encoded.get(name, EVERY_WINDOW.encode()) for name in set_names[chosen].tolist()],
            pa.binary(),
        ),
        dropped_from=pa.array(
            [commits[firsts[at] : at] for at in chosen.tolist()], pa.list_(pa.int64())
        ),
    )
