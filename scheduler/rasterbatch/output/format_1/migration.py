"""The files of a folder of format 1, as a state."""

import asyncio
import re
from typing import NamedTuple

import pyarrow as pa

from rasterbatch.output.folder import RESULTS, STATE, WINDOW_LOG, Folder
from rasterbatch.output.format_1 import window_sets
from rasterbatch.output.format_1.entries import entries_of, labels_in
from rasterbatch.output.head import Head
from rasterbatch.output.identity import Identity
from rasterbatch.output.parts import FORMAT_1_NAME, Part, commit_id
from rasterbatch.output.state import Ledger, State, list_files
from rasterbatch.output.window_files import StoredLog
from rasterbatch.planning.history import concatenate
from rasterbatch.planning.window_log import WindowLog
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.storage.backend import ABSENT

_LEDGERS = f"{STATE}/ledgers"
_WINDOW_SET = re.compile(r".+/[0-9a-f]{16}\.parquet")
_SHARD = (0, 1)
"""All the files become commits of this shard, numbered in their order."""
_PARTS_AT_ONCE = 4


class _Read(NamedTuple):
    """One results file with its ledger."""

    entries: pa.Table
    schema: pa.Schema
    labels: list[pa.Table]


async def state_files(folder: Folder) -> list[str]:
    files = [*await folder.files(_LEDGERS), *await folder.files(window_sets.FOLDER)]
    return [name for name in files if FORMAT_1_NAME.fullmatch(name) or _WINDOW_SET.fullmatch(name)]


async def migrated(folder: Folder, head: Head) -> State:
    """Return the state of a folder of format 1. This reads its results once, but no raster."""
    listing, own_files = await list_files(folder), set(await state_files(folder))
    names = sorted(filter(FORMAT_1_NAME.fullmatch, listing.files), key=_order)
    if strays := [name for name in names if _ledger_of(name) not in own_files]:
        raise InputError(
            f"{folder.uri(strays[0])} has no ledger in {_LEDGERS}, so its rows would be repeated; "
            "remove it to have its work done again, or use --overwrite"
        )
    state = listing.state(head)
    state.files |= own_files
    state.parts = [
        Part(_SHARD, number, number, name, listing.files[name].size or 0)
        for number, name in enumerate(names, 1)
    ]
    reads = (_read(folder, part, head.job) for part in state.parts)
    read = await concurrently(reads, at_once=_PARTS_AT_ONCE)
    entries, log = concatenate([]), WindowLog()
    if tables := [each.entries for each in read if len(each.entries)]:
        ledgers, labels = pa.concat_tables(tables), [t for each in read for t in each.labels]
        log, sets = await window_sets.window_log(folder, ledgers)
        entries = await asyncio.to_thread(entries_of, ledgers, labels, head.job, sets)
    # A migration that was killed may have written the log already.
    written = listing.files.get(WINDOW_LOG)
    state.windows = StoredLog(log, written.etag if written else ABSENT)
    state.last_commits[_SHARD] = last = max(len(names), log.epoch) + 1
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
    ledger = await folder.read_table(_ledger_of(part.name))
    results = await folder.read_table(part.name)
    if ledger is None or results is None:
        raise InputError(f"{folder.root} is changing while it is read; try again")
    entries, settled = ledger.read(), ledger.header["settled"]
    # The results file was written last, and says how many of the ledger's entries it covers.
    entries = entries if settled else entries.slice(0, results.header["entries"])
    added = {"commit": part.last, "commit_id": commit_id(_SHARD, part.last), "settled": settled}
    for name, value in added.items():
        entries = entries.append_column(name, pa.repeat(value, len(entries)))
    return _Read(entries, results.schema, await asyncio.to_thread(labels_in, results, job))
