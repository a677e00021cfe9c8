"""Turning the results of a run's units into commits of rows and entries."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rasterbatch.output.commits import Commit, CommitWriter
from rasterbatch.output.ledger import EntryBuilder
from rasterbatch.output.rows import RowBuilder
from rasterbatch.planning.history import concatenate, with_columns
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.updates import Remaining
from rasterbatch.planning.window_log import NO_WINDOWS, WindowSet
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.storage.local import sync_files

_WAITING_BYTES = 16 * 2**20
_RESULT_BYTES = 1000
_UNREAD_PER_COMMIT = 50_000


class _Finished(NamedTuple):
    number: int
    """The unit's position in the work list."""
    output: TaskOutput[Any]


class PartWriter:
    """Commits the results of one work list. Only one `commit` may run at a time."""

    def __init__(
        self, commits: CommitWriter, remaining: Remaining, windows: WindowState, builder: RowBuilder
    ) -> None:
        assert remaining.updates
        self._commits, self._builder, self._windows = commits, builder, windows
        self._work, self._updates, self._update_of = (
            remaining.work,
            remaining.updates,
            remaining.update_of,
        )
        self._entries = EntryBuilder(self._updates)
        self._units_left = np.bincount(self._update_of, minlength=len(self._updates.units))
        self._unread = np.flatnonzero(self._units_left == 0)
        self._ready_entries = [remaining.renamed] if len(remaining.renamed) else []
        self._finished_windows: dict[int, WindowSet] = {}
        self._waiting: list[_Finished] = []
        self._waiting_bytes = 0
        self._unwritten: Commit | None = None
        self.touched: Flags = windows.log.touched[windows.numbers]
        """Which of the run's windows have been found on a raster, by this run or an earlier one."""
        self._recorded_as_touched = self.touched.copy()
        self.rows = 0

    @property
    def due(self) -> bool:
        """Whether enough is waiting to commit early."""
        return self._waiting_bytes > _WAITING_BYTES // 2

    @property
    def full(self) -> bool:
        return self._waiting_bytes > _WAITING_BYTES

    def is_recalled(self, number: int) -> bool:
        return bool(self._updates.recalled[self._update_of[number]])

    def add(self, result: UnitResult) -> bool:
        """Keep a result for the next commit; raise TypeError if its rows do not fit the schema.

        Return False if the unit now has rows from two versions of an object.
        """
        assert result.output is not None
        output, update = result.output, self._update_of[result.number]
        self._builder.admit(output.rows)
        if not self._entries.note_versions(
            self._work.sources[result.number].tolist(), result.versions
        ):
            self._entries.stale[update] = True
        if output.extent:
            self._entries.extents[update] = output.extent
        if len(self.touched):
            self.touched[output.windows] = True
        self._waiting.append(_Finished(result.number, output))
        self._waiting_bytes += (
            _RESULT_BYTES + output.windows.nbytes + self._builder.size_bytes(output.rows)
        )
        return not self._entries.stale[update]

    def give_up(self, number: int) -> None:
        """Record a recalled unit as done without rows, until a run selects it again."""
        self._entries.stale[self._update_of[number]] = True
        self._waiting.append(_Finished(number, TaskOutput(np.zeros(0, np.int64), None)))

    def add_entries(self, entries: pa.Table) -> None:
        self._ready_entries.append(entries)

    async def commit(self, *, even_if_empty: bool = False) -> None:
        """Write what is waiting. After a failure, calling it again loses nothing.

        `even_if_empty` writes a results file although it has no rows.
        """
        await self._write_unwritten()
        while self._waiting or len(self._unread) or self._ready_entries or even_if_empty:
            finished, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._unwritten = await asyncio.to_thread(self._encode, finished, even_if_empty)
            await self._write_unwritten()
            if not len(self._unread):
                break
            even_if_empty = False

    async def merge(self) -> None:
        await self._commits.merge()

    async def withdraw(self) -> None:
        await self._commits.withdraw()

    async def _write_unwritten(self) -> None:
        if commit := self._unwritten:
            await self._commits.write(commit)
            self._unwritten, self.rows = None, self.rows + commit.rows

    def _encode(self, finished: Sequence[_Finished], even_if_empty: bool) -> Commit:
        with_rows = [each for each in finished if each.output.rows is not None]
        rows = None
        if with_rows or even_if_empty:
            rows = self._builder.table([e.number for e in with_rows], [e.output for e in with_rows])
        if rows is not None and (column := self._builder.file_column) in rows.column_names:
            # A commit counts these files, so they must be on disk before it is.
            sync_files(rows[column].to_pylist())
        for update in {int(self._update_of[each.number]) for each in with_rows}:
            self._entries.note_commit(update, self._commits.next_id)
        unread, self._unread = np.split(self._unread, [_UNREAD_PER_COMMIT])
        complete, partial = self._advance(finished)
        complete = np.append(unread, complete)
        tables, self._ready_entries = self._ready_entries, []
        tables += map(self._partial_entry, partial)
        if len(complete):
            resumed = (
                (update for update in complete.tolist() if self._resumed(update))
                if self._updates.resumed
                else ()
            )
            dropped = {update: self._dropped(update, None) for update in resumed}
            tables.append(self._entries.complete(complete, dropped))
            self._entries.forget(complete)
        return self._commits.encode(self._with_touched(concatenate(tables), finished), rows)

    def _advance(self, finished: Sequence[_Finished]) -> tuple[Ints, list[int]]:
        """Return the updates that the results complete, and those that they leave unfinished."""
        updates = self._update_of[[each.number for each in finished]]
        np.subtract.at(self._units_left, updates, [not each.output.more for each in finished])
        for update, each in zip(updates.tolist(), finished, strict=True):
            if self._units_left[update]:
                before = self._finished_windows.get(update, NO_WINDOWS)
                self._finished_windows[update] = before.union(
                    self._windows.set_of(each.output.windows)
                )
            else:
                self._finished_windows.pop(update, None)
        updates = np.unique(updates)
        is_complete = self._units_left[updates] == 0
        return updates[is_complete], updates[~is_complete].tolist()

    def _partial_entry(self, update: int) -> pa.Table:
        finished = self._finished_windows[update].difference(self._windows.with_shared_ids)
        so_far = finished.union(self._resumed(update) or NO_WINDOWS)
        return self._entries.partial(update, so_far.encode(), self._dropped(update, finished))

    def _resumed(self, update: int) -> WindowSet | None:
        """Return the windows of a unit that an interrupted run has committed."""
        rows = self._updates.resumed.get(int(self._updates.units.keys[update]))
        return None if rows is None else self._windows.set_of(rows)

    def _dropped(self, update: int, among: WindowSet | None) -> bytes:
        """Return the windows whose rows from earlier runs a unit replaces."""
        change = self._updates.changes[self._updates.change[update]]
        dropped = WindowSet.decode(change.dropped) if change.dropped else NO_WINDOWS
        if resumed := self._resumed(update):
            # The interrupted run may have committed some of the windows that share an id.
            repeated = WindowSet.decode(change.computed).intersection(self._windows.with_shared_ids)
            dropped = dropped.union(repeated).difference(resumed)
        return (dropped.intersection(among) if among else dropped).encode()

    def _with_touched(self, entries: pa.Table, finished: Sequence[_Finished]) -> pa.Table:
        """Return the entries with the windows that these results are the first to touch."""
        if self._recorded_as_touched.all() or not finished:
            return entries
        new = np.zeros(len(self.touched), bool)
        for each in finished:
            new[each.output.windows] = True
        new &= ~self._recorded_as_touched
        if not new.any():
            return entries
        self._recorded_as_touched |= new
        encoded = pa.array([self._windows.set_of(np.flatnonzero(new)).encode()])
        rest = pa.nulls(len(entries) - 1, pa.binary())
        return with_columns(entries, touched=pa.concat_arrays([encoded, rest]))
