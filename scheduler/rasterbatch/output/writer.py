"""Turning the results of a run's units into commits of rows and entries."""

import asyncio
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rasterbatch.output.commits import Commit, CommitWriter
from rasterbatch.output.journal import Finished, Journal
from rasterbatch.output.period_journal import PeriodJournal
from rasterbatch.output.rows import RowBuilder
from rasterbatch.planning.history import concatenate, with_columns
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.updates import Remaining
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.storage.local import sync_files

_WAITING_BYTES = 16 * 2**20
_RESULT_BYTES = 1000


class PartWriter:
    """Commits the results of one work list. Only one `commit` may run at a time."""

    def __init__(
        self, commits: CommitWriter, remaining: Remaining, windows: WindowState, builder: RowBuilder
    ) -> None:
        self._commits, self._builder, self._windows = commits, builder, windows
        self.journal = (PeriodJournal if remaining.work.mosaics else Journal)(remaining, windows)
        self._waiting: list[Finished] = []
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

    def add(self, result: UnitResult) -> bool:
        """Keep a result for the next commit; raise TypeError if its rows do not fit the schema.

        Return False if the unit now has rows from two versions of an object.
        """
        assert result.output is not None
        output = result.output
        self._builder.admit(output.rows)
        is_consistent = self.journal.note(result)
        if len(self.touched):
            self.touched[output.windows] = True
        self._waiting.append(Finished(result.number, output))
        self._waiting_bytes += (
            _RESULT_BYTES + output.windows.nbytes + self._builder.size_bytes(output.rows)
        )
        return is_consistent

    def give_up(self, number: int) -> None:
        """Record a recalled unit as done without rows, until a run selects it again."""
        self.journal.give_up(number)
        self._waiting.append(Finished(number, TaskOutput(np.zeros(0, np.int64), None)))

    async def commit(self, *, even_if_empty: bool = False) -> None:
        """Write what is waiting. After a failure, calling it again loses nothing.

        `even_if_empty` writes a results file although it has no rows.
        """
        await self._write_unwritten()
        while self._waiting or self.journal.has_backlog or even_if_empty:
            finished, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._unwritten = await asyncio.to_thread(self._encode, finished, even_if_empty)
            await self._write_unwritten()
            if not self.journal.has_backlog:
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

    def _encode(self, finished: Sequence[Finished], even_if_empty: bool) -> Commit:
        with_rows = [each for each in finished if each.output.rows is not None]
        rows = None
        if with_rows or even_if_empty:
            rows = self._builder.table([e.number for e in with_rows], [e.output for e in with_rows])
        if rows is not None and (column := self._builder.file_column) in rows.column_names:
            # A commit counts these files, so they must be on disk before it is.
            sync_files(rows[column].to_pylist())
        entries = concatenate(self.journal.entries(finished, self._commits.next_id))
        return self._commits.encode(self._with_touched(entries, finished), rows)

    def _with_touched(self, entries: pa.Table, finished: Sequence[Finished]) -> pa.Table:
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
