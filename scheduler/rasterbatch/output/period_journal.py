"""The journal of a job under `--per`, whose rows belong to periods."""

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rasterbatch.output.journal import Finished, Journal
from rasterbatch.planning.history import TYPES, Kind, with_columns
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.periods.placements import period_keys
from rasterbatch.planning.updates import Remaining
from rasterbatch.planning.window_log import NO_WINDOWS, WindowSet
from rasterbatch_workers.runtime.messages import UnitResult


class PeriodJournal(Journal):
    """Records the scenes at once, together with the fields of each period that are now pending.

    Each commit then takes its fields off that set. So the scenes are remembered even if a run
    fails, and no finished field is computed again.
    """

    def __init__(self, remaining: Remaining, windows: WindowState) -> None:
        super().__init__(remaining, windows)
        assert remaining.work.mosaics
        self._mosaics, self._periods = remaining.work.mosaics, remaining.periods
        self._units_left = np.bincount(self._update_of, minlength=len(self._periods))
        self._commits: defaultdict[int, list[int]] = defaultdict(list)
        scenes = self._updates.units
        self._scene_of_row = np.zeros(len(scenes.catalog), np.int64)
        self._scene_of_row[scenes.sources.flat()] = scenes.sources.owners()
        self._newly_read: list[int] = []
        self._unrecorded = list(range(len(self._periods)))

    @property
    def has_backlog(self) -> bool:
        return super().has_backlog or bool(self._unrecorded)

    def is_recalled(self, number: int) -> bool:
        """Return False, because workers leave out the remembered scenes that are gone."""
        return False

    def note(self, result: UnitResult) -> bool:
        consistent, entries = True, self._entries
        for row, version in zip(
            self._work.sources[result.number].tolist(), result.versions, strict=True
        ):
            if version is not None:
                is_first = not entries.objects.has_version(row)
                if not (same := entries.objects.note(row, version)):
                    entries.stale[self._scene_of_row[row]] = True
                if is_first or not same or version.sources:
                    self._newly_read.append(int(self._scene_of_row[row]))
                consistent &= same
        return consistent

    def entries(self, finished: Sequence[Finished], commit_id: int) -> list[pa.Table]:
        for update in self._with_rows(finished):
            self._commits[update].append(commit_id)
        for number, output in finished:
            update = int(self._update_of[number])
            rows = (
                output.windows
                if output.more
                else self._mosaics.windows[int(self._work.label[number])]
            )
            before = self._finished_windows.get(update, NO_WINDOWS)
            self._finished_windows[update] = before.union(
                self._windows.set_of(rows.astype(np.int64))
            )
            self._units_left[update] -= not output.more
        updates = sorted(
            {*self._unrecorded, *(int(self._update_of[each.number]) for each in finished)}
        )
        # Results keep arriving on the event loop while this runs on another thread.
        read = [self._newly_read.pop() for _ in range(len(self._newly_read))]
        self._unrecorded = []
        periods = [self._period_entries(updates)] if updates else []
        return [*self._take_ready(), *periods, *self._complete(read, {})]

    def _period_entries(self, updates: list[int]) -> pa.Table:
        history, periods = self._updates.history, [self._periods[each] for each in updates]
        earlier = np.array([each.earlier for each in periods])
        columns = ("commits", "stale", "pending", "code")
        before = zip(*(history.column(name, earlier).to_pylist() for name in columns), strict=True)
        rows = [
            self._period_entry(update, *stored)
            for update, stored in zip(updates, before, strict=True)
        ]
        table = pa.Table.from_pylist(rows, pa.schema({name: TYPES[name] for name in rows[0]}))
        keys = period_keys(np.array([each.period for each in periods]))
        return with_columns(table, key=keys, uri=None, first=True, commit=0, kind=Kind.COMPLETE)

    def _period_entry(
        self,
        update: int,
        commits: list[int] | None,
        stale: bool | None,
        pending: bytes | None,
        code: int | None,
    ) -> dict[str, object]:
        """Return a period's entry, given the columns of its earlier one."""
        period, left = self._periods[update], NO_WINDOWS
        if self._units_left[update]:
            # Another unit or slice may still hold a window with the same id.
            finished = self._finished_windows.get(update, NO_WINDOWS)
            left = WindowSet.decode(period.pending).difference(
                finished.difference(self._windows.with_shared_ids)
            )
        else:
            self._finished_windows.pop(update, None)
        dropped = WindowSet.decode(period.replaced).difference(left)
        has_event = commits and not dropped.is_empty
        # A period that is not selected has been computed only for its redrawn fields.
        lacks_more = not period.is_selected and (
            stale or pending or (code or 0) != self._updates.code
        )
        return {
            "coverage": period.coverage,
            "code": self._updates.code,
            "commits": [*(commits or ()), *self._commits[update]] or None,
            "stale": bool(period.stale or lacks_more),
            "pending": None if left.is_empty else left.encode(),
            "dropped": dropped.encode() if has_event else None,
            "dropped_bands": json.dumps(period.bands) if has_event and period.bands else None,
            "dropped_from": commits if has_event else None,
        }
