"""What is left to do in each period, given what an output folder already holds."""

from dataclasses import replace

import numpy as np

from rasterbatch.inputs.columns import flags
from rasterbatch.job import Job
from rasterbatch.planning import recall
from rasterbatch.planning.coverage import Coverage
from rasterbatch.planning.hashing import Hashes
from rasterbatch.planning.history import History
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.periods import placements
from rasterbatch.planning.periods.reach import Reach
from rasterbatch.planning.periods.scenes import SceneChanges, periods_of
from rasterbatch.planning.periods.units import Groups, UnitBuilder
from rasterbatch.planning.periods.wanted import Wanted, wanted_by_period
from rasterbatch.planning.resume import count_unchecked
from rasterbatch.planning.updates import Change, PeriodUpdate, Remaining, Unselected, Updates
from rasterbatch.planning.worklist import Scope, WorkList, shuffled
from rasterbatch_workers.core.arrays import Flags, Ints, positions_by_value
from rasterbatch_workers.core.errors import InputError


def everything(job: Job, scenes: WorkList, reach: Reach, window_count: int) -> Remaining:
    """Return the units of all the placements, for a job without an output folder."""
    builder, every = UnitBuilder(scenes, reach, job.task), np.ones(window_count, bool)
    by_period = positions_by_value(placements.period_of(scenes))
    groups = [builder.groups(rows, every) for rows in by_period.values()]
    none = np.zeros(len(scenes), bool)
    work, _ = shuffled(builder.work(groups, none, none), job.seed)
    return Remaining(work=work, unneeded=scenes.sources.take(~_used(work, len(scenes))).total)


def remaining(
    job: Job, changes: SceneChanges, reach: Reach, history: History, state: WindowState
) -> Remaining:
    """Return the units for the fields of each period that a change has affected."""
    wanted = wanted_by_period(changes, reach, history, state, recalls=not job.prune)
    remembered = changes.unselected[np.isin(periods_of(history, changes.unselected), list(wanted))]
    scenes = changes.selected.followed_by(history.units(remembered))
    updates = _scene_updates(scenes, changes, remembered, history, state)
    plan = _Plan(job, updates, reach, state)
    for period, each in wanted.items():
        plan.add(period, each)
    is_new = updates.change == 0
    is_known = ~is_new & ~updates.recalled
    # The last units of a period must not answer for all its scenes if one of them is missing.
    counted = is_known & np.isin(placements.period_of(scenes), _begun(plan.periods, history))
    work, update_of = plan.work(counted)
    used = _used(work, len(scenes))
    skipped = scenes.take(is_known & (~used | (counted & ~np.isin(scenes.keys, work.keys))))
    return Remaining(
        work=work,
        updates=updates,
        update_of=update_of,
        periods=tuple(plan.periods),
        unread=np.flatnonzero(~changes.unchanged | changes.outdated),
        renamed=recall.removals(history, _keys_that_go(changes, history), with_rows=False),
        skipped=skipped.sources.total,
        unchecked=count_unchecked(skipped),
        unneeded=scenes.sources.take(is_new & ~used).total,
        unselected=Unselected(
            keys=_unselected_keys(changes, history),
            objects=history.objects.take(changes.unselected).total,
            windows=state.removed_count,
            recomputed=scenes.sources.take(used & updates.recalled).total,
            unreadable=scenes.sources.take(plan.lost).total,
        ),
    )


class _Plan:
    """The units and the new entry of each period that has something to do."""

    def __init__(self, job: Job, updates: Updates, reach: Reach, state: WindowState) -> None:
        self._seed, self._state = job.seed, state
        self._scenes, self._optional = updates.units, updates.recalled
        self._builder = UnitBuilder(self._scenes, reach, job.task)
        self._by_period = positions_by_value(placements.period_of(self._scenes))
        self._unreadable = np.zeros(len(self._scenes), bool)
        remembered = updates.earlier[updates.recalled]
        self._unreadable[updates.recalled] = updates.history.holding("unreadable", remembered)
        self._groups: list[Groups] = []
        self._scopes, self._scope_of = {Scope(): 0}, list[int]()
        self.periods: list[PeriodUpdate] = []
        self.lost = np.zeros(len(self._scenes), bool)
        """The scenes that redrawn fields need, and that cannot be read from the folder's memory."""

    def add(self, period: int, wanted: Wanted) -> None:
        state, rows = self._state, self._by_period.get(period, np.zeros(0, np.int64))
        among = wanted.windows.contains(state.numbers)
        groups = self._builder.groups(rows, among)
        if len(lost := groups.scenes.values[self._unreadable[groups.scenes.values]]):
            if wanted.is_selected:
                raise _unreadable(self._scenes.names(lost[:1])[0].as_py())
            self.lost[lost], groups = True, self._builder.groups(rows[:0], among)
        if not (len(groups.homes) or wanted.must_record):
            return
        scope = Scope(bands=None if wanted.bands == state.requested.bands else wanted.bands)
        self._groups.append(groups)
        self._scope_of.append(self._scopes.setdefault(scope, len(self._scopes)))
        self.periods.append(
            PeriodUpdate(
                period=period,
                earlier=wanted.entry,
                coverage=wanted.coverage.text,
                bands=wanted.bands,
                replaced=wanted.windows.encode(),
                pending=state.set_of(groups.windows.values.astype(np.int64)).encode(),
                stale=len(lost) > 0,
                is_selected=wanted.is_selected,
            )
        )

    def work(self, counted: Flags) -> tuple[WorkList, Ints]:
        """Return the units in the order of the seed, and the row in `periods` of each."""
        update_of = np.repeat(np.arange(len(self._groups)), [len(g.homes) for g in self._groups])
        work = replace(
            self._builder.work(self._groups, self._optional, counted),
            scope=np.array(self._scope_of, np.int32)[update_of],
            scopes=tuple(self._scopes),
        )
        work, order = shuffled(work, self._seed)
        return work, update_of[order]


def _begun(periods: list[PeriodUpdate], history: History) -> Ints:
    """Return the periods in which earlier runs have finished some fields and left others."""
    entries = np.array([each.earlier for each in periods], np.int64)
    has_rows, has_more = (
        flags(history.column(n, entries).is_valid()) for n in ("commits", "pending")
    )
    return np.array([each.period for each in periods], np.int64)[has_rows & has_more]


def _unreadable(name: str) -> InputError:
    return InputError(
        f"{name} belongs to the same period as a selected scene, and the output folder does not "
        "keep the signature of its URL; select it as well, or leave it out with --prune"
    )


def _scene_updates(
    scenes: WorkList, changes: SceneChanges, remembered: Ints, history: History, state: WindowState
) -> Updates:
    is_remembered = np.arange(len(scenes)) >= len(changes.selected)
    no_coverage = Coverage().text
    return Updates(
        units=scenes,
        history=history,
        earlier=np.append(changes.earlier, remembered),
        begun=np.full(len(scenes), -1),
        change=np.append(changes.unchanged, np.ones(len(remembered), bool)).astype(np.int64),
        changes=(Change(no_coverage, fresh=True), Change(no_coverage)),
        recalled=is_remembered,
        code=state.requested.code,
        resumed={},
    )


def _keys_that_go(changes: SceneChanges, history: History) -> Hashes:
    """Return the keys of the scenes that have left their period, or have another name now."""
    former = np.append(changes.gone, changes.earlier[changes.unchanged])
    return np.setdiff1d(history.keys[former], changes.selected.keys)


def _unselected_keys(changes: SceneChanges, history: History) -> Hashes:
    """Return what `--prune` removes in the end: the periods with no selected scene."""
    periods = periods_of(history, np.append(changes.unselected, changes.gone))
    periods = np.setdiff1d(periods, placements.period_of(changes.selected))
    return np.append(history.keys[changes.unselected], placements.period_keys(periods))


def _used(work: WorkList, scene_count: int) -> Flags:
    assert work.mosaics
    return np.isin(np.arange(scene_count), work.mosaics.scenes.values)
