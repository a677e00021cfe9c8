"""Writing one run's commits. A file is written once, and never replaced while the run goes on."""

import asyncio
from dataclasses import dataclass

import pyarrow as pa

from rasterbatch.output import merging
from rasterbatch.output.folder import Folder, encode
from rasterbatch.output.parts import LEDGER_STEM, RESULTS_STEM, Part, Shard, commit_id
from rasterbatch.output.state import Ledger, State, distinct_schemas, encode_ledger
from rasterbatch.planning.history import concatenate, with_columns
from rasterbatch_workers.storage.backend import ABSENT


@dataclass(frozen=True, slots=True)
class Commit:
    """The encoded files of one commit."""

    ledger: Ledger
    ledger_data: bytes
    results_data: bytes | None
    rows: int


class CommitWriter:
    """Adds one shard's commits to a folder and to its `state`. Only one call may run at a time."""

    def __init__(self, folder: Folder, state: State, shard: Shard) -> None:
        self._folder, self._state, self._shard = folder, state, shard
        self._first = self._number = state.next_commit
        self._retried: set[str] = set()

    @property
    def next_id(self) -> int:
        return commit_id(self._shard, self._number)

    def encode(self, entries: pa.Table, rows: pa.Table | None) -> Commit:
        """Return the next commit. This may run on any thread."""
        entries = with_columns(entries, commit=self._number)
        written = () if rows is None else (rows.schema,)
        data = encode_ledger(entries, written, has_results=rows is not None)
        part = Part.named(LEDGER_STEM, self._shard, self._number, self._number, len(data))
        results = None if rows is None else encode([rows], rows.schema)
        return Commit(
            Ledger(part, entries, written), data, results, 0 if rows is None else len(rows)
        )

    async def write(self, commit: Commit) -> None:
        """Write the ledger, and then the results file, which makes both count.

        After a failure, the same commit can be written again.
        """
        state, number = self._state, self._number
        state.last_commits[self._shard] = number
        await self._create(commit.ledger.part, commit.ledger_data)
        if commit.results_data is not None:
            size_bytes = len(commit.results_data)
            part = Part.named(RESULTS_STEM, self._shard, number, number, size_bytes)
            await self._create(part, commit.results_data)
            state.parts.append(part)
        state.ledgers.append(commit.ledger)
        self._number += 1

    async def merge(self) -> None:
        """Merge this run's small files, so that a long run does not leave thousands."""
        state = self._state
        ours = [part for part in state.parts if self._is_ours(part)]
        for group in merging.groups_to_merge(ours, self._retried):
            retries = self._retries
            merged = await merging.merge_results(self._folder, group, state.schema)
            self._note_written(merged, retries)
            state.parts = [part for part in state.parts if part not in group] + [merged]
            await self._delete(group)
        ledgers = {each.part: each for each in state.ledgers if self._is_ours(each.part)}
        for group in merging.groups_to_merge(list(ledgers)):
            entries = concatenate([ledgers[part].entries for part in group])
            written = distinct_schemas(ledgers[part] for part in group)
            data = await asyncio.to_thread(encode_ledger, entries, written, has_results=False)
            merged = Part.named(LEDGER_STEM, self._shard, group[0].first, group[-1].last, len(data))
            await self._create(merged, data)
            kept = [each for each in state.ledgers if each.part not in group]
            state.ledgers = [*kept, Ledger(merged, entries, written)]
            await self._delete(group)

    async def withdraw(self) -> None:
        """Delete this run's commits, the results files first."""
        state = self._state
        await self._delete([part for part in state.parts if self._is_ours(part)])
        await self._delete([each.part for each in state.ledgers if self._is_ours(each.part)])
        state.parts = [part for part in state.parts if not self._is_ours(part)]
        state.ledgers = [each for each in state.ledgers if not self._is_ours(each.part)]

    def _is_ours(self, part: Part) -> bool:
        return part.shard == self._shard and part.first >= self._first

    @property
    def _retries(self) -> int:
        return self._folder.store.meter.usage.retries

    async def _create(self, part: Part, data: bytes) -> None:
        retries = self._retries
        await self._folder.write(part.name, data, over=ABSENT)
        self._note_written(part, retries)

    def _note_written(self, part: Part, retries_before: int) -> None:
        self._state.files.add(part.name)
        if self._retries != retries_before:
            # The first attempt may still land. It would bring the file back if a merge deleted it.
            self._retried.add(part.name)

    async def _delete(self, parts: list[Part]) -> None:
        await self._folder.delete(part.name for part in parts)
        self._state.files.difference_update(part.name for part in parts)
