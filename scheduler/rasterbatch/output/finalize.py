"""Finalizing a folder: dropping obsolete rows, merging files, and listing the rest in the head.

Every step can be repeated, and the head is written after them, so the next run completes whatever a
killed run left unfinished. The caller holds the lock on the files that shards share.
"""

import asyncio
import functools
import secrets
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from rasterbatch.output import merging, window_files
from rasterbatch.output.folder import STATE, WINDOW_LOG, Folder, StoredTable, encode
from rasterbatch.output.head import write_head
from rasterbatch.output.parts import Part, Shard, is_peer, shard_and_last
from rasterbatch.output.replacements import Replacements
from rasterbatch.output.state import Ledger, State, distinct_schemas
from rasterbatch.planning.history import History, concatenate
from rasterbatch.planning.window_log import NO_WINDOWS, WindowSet
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.uris import join
from rasterbatch_workers.tasks import schemas
from rasterbatch_workers.tasks.base import OutputFiles

_PARTS_AT_ONCE = 2
# A file of entries is merged with the newer ones unless it is this many times as long as they are.
_GROWTH = 2
_FEW_ENTRY_ROWS = 500


async def finalize(folder: Folder, state: State, shard: Shard, files: OutputFiles | None) -> None:
    """Finalize all commits except those of the other shards of this split, and update `state`."""
    head = state.head
    ours = [each for each in state.ledgers if not is_peer(each.part.shard, shard)]
    finalized = head.finalized | {
        other: last for other, last in state.last_commits.items() if not is_peer(other, shard)
    }
    await _delete_leftovers(folder, state)
    idle = [part for part in state.parts if part.last <= finalized.get(part.shard, 0)]
    if not (ours or state.unsaved or state.log.outdated.any()) and (finalized, set(idle)) == (
        head.finalized,
        set(head.parts),
    ):
        return
    entries = [*(each.entries for each in ours), *state.unsaved]
    schema = schemas.widen(head.schema, *distinct_schemas(ours))
    await _Rewriter(folder, state, idle, ours, files).rewrite_all(entries, schema)
    log = state.log.after_removal(_touched(entries))
    if log is not state.log or (head.format_version == 1 and len(log)):
        state.windows = await window_files.write_log(folder, log, state.windows)
    # Only files that the head lists are merged, so that a killed merge leaves just a leftover.
    for group in merging.groups_to_merge([part for part in idle if head.is_final(part)]):
        merged = await merging.merge_results(folder, group, schema)
        state.files.add(merged.name)
        idle = sorted({*idle, merged}.difference(group))
    entry_files = await _with_entries(
        folder, state, entries, are_all=len(ours) == len(state.ledgers)
    )
    head = replace(
        head, schema=schema, parts=tuple(idle), entry_files=tuple(entry_files), finalized=finalized
    )
    state.head, state.entry_files = await write_head(folder, head), entry_files
    state.parts = idle + [part for part in state.parts if not head.is_final(part)]
    state.ledgers = [each for each in state.ledgers if not head.is_final(each.part)]
    state.unsaved = []
    await _delete_leftovers(folder, state)


async def _delete_leftovers(folder: Folder, state: State) -> None:
    """Delete the files that do not count, apart from those of commits that are not finalized."""
    if state.head.format_version == 1:
        return
    counted = {part.name for part in state.parts}.union(
        state.entry_files, [WINDOW_LOG, window_files.outlines_name(state.log)]
    )

    def is_left_over(name: str) -> bool:
        if name in counted or (commit := shard_and_last(name)) is None:
            return name not in counted
        return commit[1] <= state.head.finalized.get(commit[0], 0)

    leftovers = sorted(filter(is_left_over, state.files))
    await folder.delete(leftovers)
    state.files.difference_update(leftovers)


def _touched(entries: list[pa.Table]) -> WindowSet:
    columns = (table["touched"] for table in entries if "touched" in table.column_names)
    encoded = (each for column in columns for each in column.drop_null().to_pylist())
    return functools.reduce(WindowSet.union, map(WindowSet.decode, encoded), NO_WINDOWS)


async def _with_entries(
    folder: Folder, state: State, new: list[pa.Table], *, are_all: bool
) -> dict[str, pa.Table]:
    """Store new entries, merged with the newest short files, and return all files of entries.

    `are_all` says that no other shard has entries outside those files.
    """
    files, tables = dict(state.entry_files), list(new)
    if not (rows := sum(map(len, tables))):
        return files
    while files and len(files[next(reversed(files))]) <= max(_FEW_ENTRY_ROWS, _GROWTH * rows):
        tables.insert(0, files.popitem()[1])
        rows += len(tables[0])

    def merged() -> tuple[pa.Table, bytes]:
        table = History(concatenate(tables)).current(with_removals=bool(files) or not are_all)
        return table, encode([table], table.schema, compression="zstd")

    name = f"{STATE}/entries-{secrets.token_hex(8)}.parquet"
    table, data = await asyncio.to_thread(merged)
    await folder.write(name, data)
    state.files.add(name)
    return files | {name: table}


class _Rewriter:
    """Rewrites the results files that hold obsolete rows, or lack a column."""

    def __init__(
        self,
        folder: Folder,
        state: State,
        idle: list[Part],
        ledgers: list[Ledger],
        files: OutputFiles | None,
    ) -> None:
        self._folder, self._state, self._idle, self._files = folder, state, idle, files
        self._new_schemas = distinct_schemas(ledgers)

    async def rewrite_all(self, entries: list[pa.Table], schema: pa.Schema) -> None:
        state, head = self._state, self._state.head
        replacements = await asyncio.to_thread(Replacements, state, entries)

        def is_narrow(part: Part) -> bool:
            written = (head.schema,) if head.is_final(part) else self._new_schemas
            return part in self._idle and any(each != schema for each in written)

        affected = [part for part in state.parts if replacements.affect(part) or is_narrow(part)]
        in_use = (
            await self._files_written_again() if any(map(replacements.affect, affected)) else set()
        )
        await concurrently(
            (self._rewrite(part, replacements, schema, in_use) for part in affected),
            at_once=_PARTS_AT_ONCE,
        )

    async def _rewrite(
        self, part: Part, replacements: Replacements, schema: pa.Schema, in_use: set[str]
    ) -> None:
        if (stored := await self._folder.read_table(part.name)) is None:
            return
        # The file of a shard that has not finished may have more columns than the others.
        schema = schemas.widen(schema, stored.schema)
        changed, dropped_files = stored.schema != schema, set()

        def kept(stored: StoredTable) -> Iterator[pa.Table]:
            nonlocal changed
            for batch in stored.batches():
                rows, obsolete = replacements.apply(part, batch)
                changed |= rows is not batch or obsolete.any()
                dropped_files.update(self._file_names(rows.filter(obsolete)))
                yield rows.filter(~obsolete) if obsolete.any() else rows

        data = await asyncio.to_thread(encode, kept(stored), schema, stored.header)
        if self._files:
            # Once the rows are gone, nothing would name these files.
            unused = dropped_files - in_use
            await self._folder.delete(join(self._files.folder, name) for name in unused)
        if changed:
            await self._folder.write(part.name, data, over=stored.etag)

    async def _files_written_again(self) -> set[str]:
        """Return the task's files that new rows name, which may have replaced those of old rows."""
        names: set[str] = set()
        for part in self._state.parts if self._files else ():
            if not self._state.head.is_final(part) and (
                stored := await self._folder.read_table(part.name)
            ):
                for batch in stored.batches():
                    names.update(self._file_names(batch))
        return names

    def _file_names(self, rows: pa.Table) -> list[str]:
        if not self._files or self._files.column not in rows.column_names:
            return []
        return [uri.rpartition("/")[2] for uri in rows[self._files.column].to_pylist()]
