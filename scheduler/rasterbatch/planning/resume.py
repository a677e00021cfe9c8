"""What is left to do, given what an output folder already holds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rasterbatch.job import Job
from rasterbatch.planning import matching, recall, versions
from rasterbatch.planning.coverage import NO_EPOCH, Coverage, Step
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.history import History
from rasterbatch.planning.missing import Gap, Nearness, WindowState, windows_of
from rasterbatch.planning.recall import Matched
from rasterbatch.planning.updates import Change, Remaining, Unselected, Updates
from rasterbatch.planning.window_log import WindowSet
from rasterbatch.planning.worklist import Scope, WorkList, joined, shuffled
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.units import STORED_BANDS
from rasterbatch_workers.core.windows import Rows


def remaining(
    job: Job,
    selected: WorkList,
    matched: Matched,
    state: WindowState,
    changed_keys: Hashes,
) -> Remaining:
    """Return the work for this shard's selected units, and for the units that it must recall.

    `selected` has been joined to the windows. `changed_keys` are units that are known to have
    changed although the catalog cannot show it.
    """
    history, requested = matched.history, state.requested
    earlier = history.find(selected.keys, history.complete)
    unchanged, outdated = matching.compare(
        selected, earlier, history, assets_may_vary=STORED_BANDS not in requested.bands
    )
    unchanged &= ~np.isin(selected.keys, changed_keys)
    unselected = np.intersect1d(matched.unselected, history.complete)
    recalled = unselected[:0] if job.prune else recall.to_recall(history, unselected, state)
    units = selected
    if len(recalled):
        units = joined(selected.followed_by(history.units(recalled)), requested.windows)
    decisions = _Decisions(units, np.append(earlier, recalled), len(selected), history, state)
    decisions.decide(np.append(unchanged, np.ones(len(recalled), bool)), np.flatnonzero(outdated))
    decisions.resume_within_units(changed_keys)
    updates, work, update_of = decisions.result()
    work, order = shuffled(work, job.seed)
    skipped = selected.take(~decisions.reads[: len(selected)] & (selected.window_counts > 0))
    with_rows = unselected[history.holding("commits", unselected)]
    return Remaining(
        work=work,
        updates=updates,
        update_of=update_of[order],
        unread=np.setdiff1d(np.arange(len(updates.units)), update_of),
        renamed=matched.renamed,
        skipped=skipped.sources.total,
        unchecked=count_unchecked(skipped),
        unneeded=selected.sources.take(selected.window_counts == 0).total,
        unselected=Unselected(
            np.unique(history.keys[matched.unselected]),
            history.objects.take(with_rows).total,
            state.removed_count,
            units.sources.take(decisions.reads & decisions.recalled).total,
            units.sources.take(decisions.unreadable).total,
        ),
    )


def count_unchecked(units: WorkList) -> int:
    """Return the number of objects in the units whose version the catalog does not show."""
    if not len(units):
        return 0
    listed = versions.listed(units.catalog.take(units.sources.flat()))
    known = (listed.etag != UNKNOWN) | (listed.time != UNKNOWN)
    return units.sources.take(~units.sources.reduce(np.logical_and, known)).total


class _Group(NamedTuple):
    """Unchanged units that lack the same windows and bands."""

    units: Ints
    coverage: Coverage
    gaps: list[Gap]
    recalled: bool
    restarted: bool


class _Decisions:
    """For each unit: whether it is read, for which windows and bands, and how its entry changes."""

    def __init__(
        self,
        units: WorkList,
        earlier: Ints,
        selected_count: int,
        history: History,
        state: WindowState,
    ) -> None:
        self._units, self._earlier, self._history = units, earlier, history
        self._state, self._requested = state, state.requested
        self._begun = history.find(units.keys, history.partial)
        self._needed = units.window_counts > 0
        self._change, self._scope = np.full(len(units), -1), units.scope.copy()
        self._changes: dict[Change, int] = {}
        self._scopes: dict[Scope, int] = {Scope(): 0}
        self._subsets: dict[bytes, int] = {}
        self._finished: dict[int, Rows] = {}
        self.recalled: Flags = np.arange(len(units)) >= selected_count
        self.reads, self.unreadable = np.zeros((2, len(units)), bool)

    def decide(self, unchanged: Flags, outdated: Ints) -> None:
        requested, history = self._requested, self._history
        codes = history.numbers("code", self._earlier)
        self._same_code = codes == np.uint64(requested.code)
        if (migrated := history.numbers("migrated", self._earlier)).any():
            self._same_code |= migrated & (codes == np.uint64(requested.migrated_code))
        # A new revision of the user's function does not by itself recall a unit.
        unchanged = unchanged & (self._same_code | self.recalled)
        self._start_afresh(np.flatnonzero(~unchanged))
        for coverage, group in recall.by_coverage(history, self._earlier[outdated]):
            units = outdated[group]
            self._record(units[unchanged[units]], Change(coverage.text))
        if not requested.divisible:
            unchanged &= ~self._redo_after_removal(np.flatnonzero(unchanged & ~self.recalled))
        groups = self._groups(np.flatnonzero(unchanged))
        nearness = self._nearness(windows_of(gap for group in groups for gap in group.gaps))
        for each in groups:
            self._fill_gaps(each, nearness)
        self._clear_unneeded(groups)

    def result(self) -> tuple[Updates, WorkList, Ints]:
        """Return the updates, the units to read, and each of those units' row in the updates."""
        updated = self._change >= 0
        subsets = tuple(self._state.rows_of(WindowSet.decode(each)) for each in self._subsets)
        sizes = [len(subsets[s.subset]) if s.subset is not None else 2**62 for s in self._scopes]
        work = replace(
            self._units,
            window_counts=np.minimum(self._units.window_counts, np.array(sizes)[self._scope]),
            scope=self._scope,
            scopes=tuple(self._scopes),
            subsets=subsets,
            finished=self._finished,
        )
        return self._updates(updated), work.take(self.reads), np.flatnonzero(self.reads[updated])

    def _updates(self, chosen: Flags | Ints) -> Updates:
        return Updates(
            units=self._units.take(chosen),
            history=self._history,
            earlier=self._earlier[chosen],
            begun=self._begun[chosen],
            change=self._change[chosen],
            changes=tuple(self._changes),
            recalled=self.recalled[chosen],
            code=self._requested.code,
            resumed=self._finished,
        )

    def _record(self, units: Ints, change: Change, scope: Scope | None = None) -> None:
        """Give the units a new entry, after reading them if there is a `scope`."""
        if len(units):
            self._change[units] = self._changes.setdefault(change, len(self._changes))
            self._scope[units] = self._scopes.setdefault(scope or Scope(), len(self._scopes))
            self.reads[units] = scope is not None

    def _start_afresh(self, units: Ints) -> None:
        bands, dropped = self._requested.bands, self._state.present.encode()
        needed = self._needed[units]
        for chosen, epoch, scope in (needed, self._state.epoch, Scope()), (~needed, NO_EPOCH, None):
            coverage = Coverage((Step(epoch, bands),)).text
            self._record(units[chosen], Change(coverage, True, dropped, None, dropped), scope)

    def _redo_after_removal(self, units: Ints) -> Flags:
        """Start the units afresh whose function saw a window that is gone, and return them."""
        redone = np.zeros(len(self._units), bool)
        for coverage, group in recall.by_coverage(self._history, self._earlier[units]):
            redone[units[group]] = 0 < coverage.latest_epoch < self._state.log.removal_epoch
        redone &= self._needed
        self._start_afresh(np.flatnonzero(redone))
        return redone

    def _groups(self, units: Ints) -> list[_Group]:
        groups, restarted = [], self._history.numbers("restarted", self._earlier)
        for coverage, positions in recall.by_coverage(self._history, self._earlier[units]):
            alike = units[positions]
            kinds = 2 * self.recalled[alike] + restarted[alike]
            for kind in np.unique(kinds).tolist():
                recalled, bands = kind >= 2, self._requested.bands
                gaps = self._state.gaps(
                    coverage, coverage.among(bands) if recalled else bands, only_redrawn=recalled
                )
                groups.append(_Group(alike[kinds == kind], coverage, gaps, recalled, kind % 2 == 1))
        return groups

    def _nearness(self, candidates: WindowSet) -> Nearness:
        return Nearness(self._state, self._requested.windows, candidates, self._units.join)

    def _near(self, units: Ints, windows: WindowSet, nearness: Nearness) -> Flags:
        extents = self._history.extents(self._earlier[units])
        return nearness.of_units(self._units.take(units), extents, windows)

    def _fill_gaps(self, group: _Group, nearness: Nearness) -> None:
        if not group.gaps:
            return
        units, log = group.units, self._state.log
        near = np.array([self._near(units, gap.windows, nearness) for gap in group.gaps])
        if not self._requested.divisible:
            # The function saw all windows at once, so any of its rows may depend on an old outline.
            near |= not windows_of(group.gaps).intersection(WindowSet(log.redrawn)).is_empty
        near &= self._needed[units]
        reappeared = windows_of(group.gaps).intersection(WindowSet(log.reappeared))
        patterns, pattern_of = np.unique(near, axis=1, return_inverse=True)
        for number, pattern in enumerate(patterns.T):
            alike = group._replace(units=units[pattern_of.ravel() == number])
            if pattern.any():
                self._compute(
                    alike, [gap for gap, on in zip(group.gaps, pattern, strict=True) if on]
                )
            elif group.restarted and not reappeared.is_empty:
                # The windows are elsewhere now, but may have rows from an earlier version.
                self._record(alike.units, self._change_for(alike, group.gaps))

    def _compute(self, group: _Group, gaps: list[Gap]) -> None:
        change, units = self._change_for(group, gaps), group.units
        if group.recalled:
            unreadable = self._history.holding("unreadable", self._earlier[units])
            self._record(units[unreadable], change._replace(stale=True))
            self.unreadable[units[unreadable]], units = True, units[~unreadable]
        divisible = self._same_code[units] & self._requested.divisible
        self._start_afresh(units[~divisible])
        windows = windows_of(gaps)
        subset = None
        if divisible.any() and not self._state.present.difference(windows).is_empty:
            subset = self._subsets.setdefault(windows.encode(), len(self._subsets))
        bands = None if change.bands == self._requested.bands else change.bands
        self._record(units[divisible], change, Scope(subset, bands))

    def _change_for(self, group: _Group, gaps: list[Gap]) -> Change:
        """Return the change of computing every band of the gaps for every window of the gaps."""
        named = {band for gap in gaps for band in gap.bands}
        bands = tuple(band for band in self._requested.bands if band in named)
        windows = windows_of(gaps)
        # Other windows have no rows yet, and looking for them would mean reading results files.
        has_no_others = len(gaps) == 1 and not group.restarted
        dropped = (
            windows.intersection(WindowSet(self._state.log.redrawn)) if has_no_others else windows
        )
        coverage = group.coverage.after(Step(self._state.epoch, bands, group.recalled))
        encoded = None if dropped.is_empty else dropped.encode()
        return Change(coverage.text, False, encoded, bands, windows.encode())

    def _clear_unneeded(self, groups: list[_Group]) -> None:
        """Drop the rows of units that a clean run would no longer open.

        A field that lies on a raster but outside its footprint has rows only while another field
        needs the raster.
        """
        read_before = [g.units for g in groups if not g.recalled and not g.coverage.is_empty]
        units = np.concatenate([np.zeros(0, np.int64), *read_before])
        if len(units := units[~self._needed[units]]):
            present = self._state.present
            self._start_afresh(units[self._near(units, present, self._nearness(present))])

    def resume_within_units(self, changed_keys: Hashes) -> None:
        """Keep the windows that an interrupted run committed, if they are still what is wanted."""
        begun, history = np.flatnonzero(self._begun >= 0), self._history
        updates, targets = self._updates(begun), history.numbers("target", self._begun[begun])
        targets = np.where(np.isin(updates.units.keys, changed_keys), UNKNOWN, targets)
        for position, unit in enumerate(begun.tolist()):
            if not self.reads[unit] or updates.target(position) != targets[position]:
                if not self.recalled[unit]:
                    self._start_afresh(np.array([unit]))
                elif self._change[unit] >= 0:
                    change = updates.changes[self._change[unit]]._replace(stale=True)
                    self._change[unit] = self._changes.setdefault(change, len(self._changes))
                continue
            encoded = history.column("finished", self._begun[[unit]])[0].as_py()
            self._finished[int(self._units.keys[unit])] = self._state.rows_of(
                WindowSet.decode(encoded)
            )
