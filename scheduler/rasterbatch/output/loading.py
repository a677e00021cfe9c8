"""Loading the state of an output folder. Loading takes no lock and changes nothing."""

import asyncio
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.output import parts as names
from rasterbatch.output import window_files
from rasterbatch.output.folder import RESULTS, STATE, WINDOW_LOG, Folder, StoredTable
from rasterbatch.output.format_1.migration import migrated
from rasterbatch.output.head import Head, decode_schema, read_head
from rasterbatch.output.parts import Part
from rasterbatch.output.state import Ledger, State, list_files
from rasterbatch.planning.history import with_columns
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError

_MAX_LOADS = 20


class _Changed(Exception):
    """A file has vanished since it was listed, because a run has merged it into another."""


async def load_state(folder: Folder, known: State | None = None) -> State:
    """Return the folder's state, without reading again the files that `known` has read."""
    for _ in range(_MAX_LOADS):
        head = await read_head(folder)
        try:
            if head.format_version == 1:
                return await migrated(folder, head)
            state = await _load(folder, head, known or State())
            if not (lost := [part for part in head.parts if part.name not in state.files]):
                return state
            if (await read_head(folder)).etag == head.etag:
                return _without_rows_of(lost, state)
        except _Changed:
            continue
        except InputError:
            # A run that finalizes the folder meanwhile makes it look inconsistent.
            if (await read_head(folder)).etag == head.etag:
                raise
    raise InputError(f"{folder.root} keeps changing while it is read; try again")


async def _load(folder: Folder, head: Head, known: State) -> State:
    listing = await list_files(folder)
    state = listing.state(head)
    if gone := set(head.entry_files) - state.files:
        raise InputError(
            f"{folder.uri(min(gone))} is gone, so the rows in {RESULTS}/ would be repeated; "
            "restore it, or use --overwrite"
        )
    ledgers = names.outermost(part for part in listing.ledgers if not head.is_final(part))
    state.parts = [part for part in head.parts if part.name in state.files]
    state.parts += names.outermost(part for part in listing.results if not head.is_final(part))
    _refuse_results_without_ledger(folder, state, ledgers)

    async def entries_of(name: str) -> pa.Table:
        if name in known.entry_files:
            return known.entry_files[name]
        return await asyncio.to_thread((await _listed_table(folder, name)).read)

    tables = await concurrently(map(entries_of, head.entry_files))
    state.entry_files = dict(zip(head.entry_files, tables, strict=True))
    held = {each.part.name: each for each in known.ledgers}

    async def ledger_of(part: Part) -> Ledger | None:
        return held.get(part.name) or await _read_ledger(folder, part, state.parts)

    state.ledgers = list(filter(None, await concurrently(map(ledger_of, ledgers))))
    if WINDOW_LOG in state.files:
        stored = await _listed_table(folder, WINDOW_LOG)
        state.windows = await asyncio.to_thread(window_files.decode_log, stored)
    return state


async def _listed_table(folder: Folder, name: str) -> StoredTable:
    if (stored := await folder.read_table(name)) is None:
        raise _Changed
    return stored


async def _read_ledger(folder: Folder, part: Part, results: list[Part]) -> Ledger | None:
    """Return a ledger, or None if a kill came between it and its results file."""
    stored = await _listed_table(folder, part.name)
    if stored.header["has_results"] and not _is_held(part, results):
        return None
    written = tuple(map(decode_schema, stored.header["schemas"]))
    return Ledger(part, await asyncio.to_thread(stored.read), written)


def _is_held(part: Part, others: list[Part]) -> bool:
    return any(each.shard == part.shard and each.first <= part.last <= each.last for each in others)


def _refuse_results_without_ledger(folder: Folder, state: State, ledgers: list[Part]) -> None:
    newer = (part for part in state.parts if not state.head.is_final(part))
    strays = [part.name for part in newer if not _is_held(part, ledgers)]
    if not state.head.job:
        strays += filter(names.is_results_file, state.files)
    if strays:
        raise InputError(
            f"{folder.uri(min(strays))} has no ledger in {STATE}, so its rows would be "
            "repeated; remove it to have its work done again, or use --overwrite"
        )


def _without_rows_of(lost: list[Part], state: State) -> State:
    """Return the state in which the units of deleted results files are to be computed again."""
    history = state.history()
    entries = np.union1d(history.complete, history.partial)
    commits = history.column("commits", entries).combine_chunks()
    owners, ids = pc.list_parent_indices(commits).to_numpy(), commits.flatten().to_numpy()
    held = names.holders(ids, lost) < 0
    if held.all():
        return state
    affected = np.unique(owners[~held])
    offsets = np.searchsorted(owners[held], np.arange(len(entries) + 1)).astype(np.int32)
    rest = pa.ListArray.from_arrays(offsets, ids[held]).take(affected)
    table = with_columns(
        history.take(entries[affected]),
        commits=rest.take(history.objects.take(entries[affected]).owners()),
        commit=state.next_commit,
        stale=True,
        target=None,
        dropped_from=None,
    )
    return replace(state, unsaved=[table])
