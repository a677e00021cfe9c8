"""Following the progress of a run's units, to say which entries each commit holds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rasterbatch.output.ledger import EntryBuilder
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.updates import Remaining
from rasterbatch.planning.window_log import NO_WINDOWS, WindowSet
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.runtime.messages import UnitResult

_UNREAD_PER_COMMIT = 50_000


class Finished(NamedTuple):
    """The output of a unit, or of one of its slices."""

    number: int
    """The unit's position in the work list."""
    output: TaskOutput[Any]


class Journal:
    """The journal of a job whose units each have an entry."""

    def __init__(self, remaining: Remaining, windows: WindowState) -> None:
        assert remaining.updates
        self._work, self._updates = remaining.work, remaining.updates
        self._update_of, self._windows = remaining.update_of, windows
        self._entries = EntryBuilder(self._updates)
        self._unread = remaining.unread
        self._ready = [remaining.renamed] if len(remaining.renamed) else []
        self._finished_windows: dict[int, WindowSet] = {}
        self._etags: dict[int, list[str | None]] = {}

    @property
    def has_backlog(self) -> bool:
        """Whether there are entries to commit that wait for no result."""
        return bool(len(self._unread) or self._ready)

    def add_entries(self, entries: pa.Table) -> None:
        self._ready.append(entries)

    def is_recalled(self, number: int) -> bool:
        return bool(self._updates.recalled[self._update_of[number]])

    def give_up(self, number: int) -> None:
        self._entries.stale[self._update_of[number]] = True

    def note(self, result: UnitResult) -> bool:
        """Note what a unit has read; return False if it now has rows of two versions."""
        update, rows = self._update_of[result.number], self._work.sources[result.number]
        for row, version in zip(rows.tolist(), result.versions, strict=True):
            if version and not self._entries.objects.note(row, version):
                self._entries.stale[update] = True
        if result.output and result.output.more:
            self._etags[int(update)] = [each and each.etag for each in result.versions]
        if result.output and result.output.extent:
            self._entries.extents[update] = result.output.extent
        return not self._entries.stale[update]

    def entries(self, finished: Sequence[Finished], commit_id: int) -> list[pa.Table]:
        """Return the entries of the commit that holds the rows of `finished`."""
        last_slices = {int(self._update_of[each.number]): each.output for each in finished}
        for update in self._with_rows(finished):
            self._entries.note_commit(update, commit_id)
        for number, output in finished:
            if last_slices[update := int(self._update_of[number])].more:
                before = self._finished_windows.get(update, NO_WINDOWS)
                self._finished_windows[update] = before.union(self._windows.set_of(output.windows))
        complete = [update for update, output in last_slices.items() if not output.more]
        partial = [self._partial_entry(u) for u, output in last_slices.items() if output.more]
        resumed = filter(self._resumed, complete) if self._updates.resumed else ()
        dropped = {update: self._dropped(update, None) for update in resumed}
        for update in complete:
            self._finished_windows.pop(update, None)
            self._etags.pop(update, None)
        return [*self._take_ready(), *partial, *self._complete(complete, dropped)]

    def _with_rows(self, finished: Sequence[Finished]) -> set[int]:
        return {
            int(self._update_of[number]) for number, output in finished if output.rows is not None
        }

    def _take_ready(self) -> list[pa.Table]:
        ready, self._ready = self._ready, []
        return ready

    def _complete(self, updates: Sequence[int], dropped: Mapping[int, bytes]) -> list[pa.Table]:
        """Return the entries of some updates, and of some of those that need no reading."""
        unread, self._unread = np.split(self._unread, [_UNREAD_PER_COMMIT])
        if not len(numbers := np.union1d(unread, np.array(updates, np.int64))):
            return []
        return [self._entries.complete(numbers, dropped)]

    def _partial_entry(self, update: int) -> pa.Table:
        finished = self._finished_windows[update].difference(self._windows.with_shared_ids)
        so_far = finished.union(self._resumed(update) or NO_WINDOWS)
        return self._entries.partial(
            update, so_far.encode(), self._dropped(update, finished), self._etags[update]
        )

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
