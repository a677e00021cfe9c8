"""Committing finished units every few seconds, without making many files.

Each commit rewrites the current part (results file) with all its rows so far, and a new part starts
only when the current one is large. So no file is deleted while someone reads it, and no row is ever
in two files.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rasterbatch.output import ledger as ledgers
from rasterbatch.output.folder import Folder, Part
from rasterbatch.output.ledger import Ledger
from rasterbatch.output.rows import RowBuilder
from rasterbatch.planning import versions
from rasterbatch.planning.resume import EXTENT, Remaining, RequestedWork
from rasterbatch.planning.worklist import ALL_WINDOWS, WorkList
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.tasks.schemas import conform

_PART_BYTES = 8 * 2**20
_PART_ENTRIES = 50_000
_HELD_BYTES = 32 * 2**20
_WAITING_BYTES = 16 * 2**20
_RESULT_BYTES = 1000
_NO_EXTENT = (np.nan,) * 4


class _Finished(NamedTuple):
    result: UnitResult
    first_touched: np.ndarray | None


class PartWriter:
    """Writes the results of one work list to parts. Only one `commit` may run at a time."""

    def __init__(
        self,
        folder: Folder,
        first: Part,
        remaining: Remaining,
        requested: RequestedWork,
        builder: RowBuilder,
        touched: np.ndarray,
    ) -> None:
        self._folder, self._part, self._builder = folder, first, builder
        self._remaining, self._requested = remaining, requested
        self._listed = versions.listed(remaining.work)
        all_windows = requested.digests
        # The set of all windows comes last, because ALL_WINDOWS is the index -1.
        self._sets = (
            [all_windows.take(rows) for rows in remaining.work.subsets] + [all_windows]
            if all_windows
            else []
        )
        self._set_names = np.array(
            [each.name for each in self._sets] or [versions.EVERY_WINDOW], np.uint64
        )
        self._touched = np.isin(all_windows.fingerprints, touched) if all_windows else None
        self._waiting: list[_Finished] = []
        self._waiting_bytes = 0
        self._rows = builder.schema.empty_table()
        self._entries = self._entries_of(
            remaining.rows_to_drop, np.arange(len(remaining.rows_to_drop))
        )
        self._dirty = len(self._entries) > 0
        self._ledgers: dict[Part, Ledger] = {}
        self.rows = 0

    @property
    def committed(self) -> list[Ledger]:
        return list(self._ledgers.values())

    @property
    def due(self) -> bool:
        """Whether enough is waiting to commit early."""
        return self._waiting_bytes > _WAITING_BYTES // 2

    @property
    def full(self) -> bool:
        return self._waiting_bytes > _WAITING_BYTES

    async def begin(self) -> None:
        """Store the sets of windows that this run's entries will name."""
        used = np.concatenate([self._remaining.work.subset, self._remaining.rows_to_drop.subset])
        for index in set(used.tolist()) if self._sets else ():
            await ledgers.save_window_set(self._folder, self._sets[index])

    def add(self, result: UnitResult) -> None:
        """Keep a result for the next commit; raise TypeError if its rows do not fit the schema."""
        assert result.output is not None
        self._builder.admit(result.output.rows)
        first_touched = None
        if (
            self._touched is not None
            and self._requested.digests
            and not self._touched[result.output.windows].all()
        ):
            new = result.output.windows[~self._touched[result.output.windows]]
            self._touched[new], first_touched = True, self._requested.digests.fingerprints[new]
        self._waiting.append(_Finished(result, first_touched))
        self._waiting_bytes += _RESULT_BYTES + self._builder.size_bytes(result.output.rows)

    async def commit(self, *, even_if_empty: bool = False) -> None:
        """Write what is waiting. After a failure, calling it again loses nothing."""
        finished, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if finished:
            await asyncio.to_thread(self._append, finished)
        if not (self._dirty or even_if_empty):
            return
        ledger = Ledger(self._part, self._entries, self._rows.schema, len(self._rows))
        await ledger.save(self._folder)
        size_bytes = await self._folder.write_table(
            self._part.results, self._rows, entries=len(self._entries)
        )
        self._ledgers[self._part], self._dirty = ledger, False
        self.rows = sum(each.rows for each in self._ledgers.values())
        if (
            size_bytes > _PART_BYTES
            or len(self._entries) >= _PART_ENTRIES
            or self._rows.nbytes > _HELD_BYTES
        ):
            self._part = self._part._replace(number=self._part.number + 1)
            self._rows, self._entries = (
                self._rows.schema.empty_table(),
                ledgers.SCHEMA.empty_table(),
            )

    def _append(self, finished: Sequence[_Finished]) -> None:
        numbers = [each.result.number for each in finished]
        outputs = [each.result.output for each in finished if each.result.output]
        rows = self._builder.table(numbers, outputs)
        extents = np.array([output.extent or _NO_EXTENT for output in outputs], np.float64)
        read = {
            **{
                name: column[numbers]
                for name, column in zip(
                    ("etag_listed", "size_listed", "time_listed"), self._listed, strict=True
                )
            },
            "etag_read": [
                versions.digest_of_etags(
                    e for v in each.result.versions for e in (v.etag, *v.sidecar_etags)
                )
                for each in finished
            ],
            "size_read": [sum(v.size for v in each.result.versions) for each in finished],
            **dict(zip(EXTENT, extents.T, strict=True)),
            "first_touched": [each.first_touched for each in finished],
        }
        entries = self._entries_of(self._remaining.work, np.array(numbers), read)
        self._rows = pa.concat_tables([conform(self._rows, rows.schema), rows])
        self._entries, self._dirty = pa.concat_tables([self._entries, entries]), True

    def _entries_of(
        self, work: WorkList, numbers: np.ndarray, read: dict[str, object] | None = None
    ) -> pa.Table:
        subset = work.subset[numbers]
        columns = {
            "key": work.keys[numbers],
            "windows": self._set_names[subset],
            "fresh": subset == ALL_WINDOWS,
            "replaces": np.array([*self._remaining.replaces_rows, True])[subset],
            "code": np.full(len(numbers), self._requested.code, np.uint64),
            "first_touched": [None] * len(numbers),
            **(read or {}),
        }
        zeros = np.zeros(len(numbers), np.uint64)
        return pa.table(
            [pa.array(columns.get(f.name, zeros), f.type) for f in ledgers.SCHEMA],
            schema=ledgers.SCHEMA,
        )
