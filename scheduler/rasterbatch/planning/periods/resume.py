"""What is left to do in each period, given what an output folder already holds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rasterbatch.job import Job
from rasterbatch.planning import recall
from rasterbatch.planning.coverage import Coverage, Step
from rasterbatch.planning.history import History
from rasterbatch.planning.missing import WindowState, windows_of
from rasterbatch.planning.periods import placements
from rasterbatch.planning.periods.pairs import Chooser, Groups, Reach
from rasterbatch.planning.periods.scenes import SceneChanges, periods_of
from rasterbatch.planning.resume import count_unchecked
from rasterbatch.planning.updates import Change, PeriodUpdate, Remaining, Unselected, Updates
from rasterbatch.planning.window_log import NO_WINDOWS, WindowSet
from rasterbatch.planning.worklist import Scope, WorkList, shuffled
from rasterbatch_workers.core.arrays import Flags, Ints, group_starts
from rasterbatch_workers.core.errors import InputError


def everything(job: Job, scenes: WorkList, reach: Reach) -> tuple[WorkList, Flags]:
    """Return the units of all the placements, and which of those some field needs."""
    scenes = replace(scenes, pairing=reach.pairing(scenes))
    chooser = Chooser(scenes, np.zeros(len(scenes), bool))
    by_period = _by_period(placements.period_of(scenes)).values()
    work = chooser.work([chooser.groups(reach.pairs(scenes, rows)) for rows in by_period])
    return shuffled(work, job.seed)[0], _used(work, len(scenes))


class _Wanted(NamedTuple):
    """What a period lacks, before it is known which of those fields its scenes reach."""

    entry: int
    windows: WindowSet
    bands: tuple[str, ...] | None
    """None for all, when scenes have changed."""
    coverage: Coverage
    must_record: bool
    """Whether the period needs a new entry even if no field is computed."""
    is_selected: bool


def remaining(
    job: Job, changes: SceneChanges, reach: Reach, history: History, state: WindowState
) -> Remaining:
    """Return the units for the fields of each period that a change has affected."""
    wanted = _wanted_by_period(job, changes, reach, history, state)
    in_periods = np.isin(periods_of(history, changes.unselected), list(wanted))
    remembered = changes.unselected[in_periods]
    scenes = changes.selected.followed_by(history.units(remembered))
    scenes = replace(scenes, pairing=reach.pairing(scenes))
    is_remembered = np.arange(len(scenes)) >= len(changes.selected)
    unreadable = np.append(
        np.zeros(len(changes.selected), bool), history.holding("unreadable", remembered)
    )
    chooser, by_period = Chooser(scenes, is_remembered), _by_period(placements.period_of(scenes))
    groups: list[Groups] = []
    periods: list[PeriodUpdate] = []
    scopes, lost = {Scope(): 0}, np.zeros(len(scenes), bool)
    for period, each in wanted.items():
        rows = by_period.get(period, np.zeros(0, np.int64))
        pairs = reach.pairs(scenes, rows, each.windows.contains(state.numbers))
        if is_stale := bool(unreadable[pairs.scenes].any()):
            _refuse_unreadable(scenes, pairs.scenes[unreadable[pairs.scenes]], each)
            lost[pairs.scenes] = True
            pairs = reach.pairs(scenes, rows[:0])
        if len(pairs.windows) or each.must_record:
            groups.append(chooser.groups(pairs))
            bands = None if each.bands == state.requested.bands else each.bands
            scope = scopes.setdefault(Scope(bands=bands), len(scopes))
            pending = state.set_of(pairs.windows).encode()
            periods.append(
                PeriodUpdate(
                    period,
                    each.entry,
                    each.coverage.text,
                    each.bands,
                    each.windows.encode(),
                    pending,
                    is_stale,
                    each.is_selected,
                    scope,
                )
            )
    update_of = np.repeat(np.arange(len(periods)), [len(each.homes) for each in groups])
    scope_of = np.array([each.scope for each in periods], np.int32)[update_of]
    work, order = shuffled(
        replace(chooser.work(groups), scope=scope_of, scopes=tuple(scopes)), job.seed
    )
    used = _used(work, len(scenes))
    is_new = np.append(~changes.unchanged, np.zeros(len(remembered), bool))
    skipped = scenes.take(~used & ~is_new & ~is_remembered)
    return Remaining(
        work=work,
        updates=_scene_updates(scenes, changes, remembered, history, state),
        update_of=update_of[order],
        periods=tuple(periods),
        unread=np.flatnonzero(~changes.unchanged | changes.outdated),
        renamed=recall.removals(history, _keys_that_go(changes, history), with_rows=False),
        skipped=skipped.sources.total,
        unchecked=count_unchecked(skipped),
        unneeded=scenes.sources.take(is_new & ~used).total,
        unselected=Unselected(
            _unselected_keys(changes, history),
            history.objects.take(changes.unselected).total,
            state.removed_count,
            scenes.sources.take(used & is_remembered).total,
            scenes.sources.take(lost).total,
        ),
    )


def _wanted_by_period(
    job: Job, changes: SceneChanges, reach: Reach, history: History, state: WindowState
) -> dict[int, _Wanted]:
    touched: dict[int, WindowSet] = {}
    for scenes in changes.selected.take(~changes.unchanged), history.units(changes.gone):
        scenes = replace(scenes, pairing=reach.pairing(scenes))
        for period, rows in _by_period(placements.period_of(scenes)).items():
            reached = state.set_of(reach.pairs(scenes, rows).windows)
            touched[period] = touched.get(period, NO_WINDOWS).union(reached)
    selected = {*placements.period_of(changes.selected).tolist(), *touched}
    others = set() if job.prune else set(periods_of(history, changes.unselected).tolist())
    periods = np.array(sorted(selected | others), np.int64)
    entries = history.find(placements.period_keys(periods), history.complete)
    stored = zip(
        *(
            history.column(name, entries).to_pylist()
            for name in ("coverage", "pending", "stale", "code")
        ),
        strict=True,
    )
    wanted = {}
    for period, entry, (coverage, pending, stale, code) in zip(
        periods.tolist(), entries.tolist(), stored, strict=True
    ):
        before = Coverage.parse(coverage or "[]")
        if period not in selected:
            each = _for_redrawn(entry, before, state)
        elif stale or (code or 0) != state.requested.code:
            each = _for_selected(entry, Coverage(), state.present, state)
        else:
            changed = touched.get(period)
            if pending:
                changed = (changed or NO_WINDOWS).union(WindowSet.decode(pending))
            each = _for_selected(entry, before, changed, state)
        if each.must_record or not each.windows.is_empty:
            wanted[period] = each
    return wanted


def _for_selected(
    entry: int, coverage: Coverage, changed: WindowSet | None, state: WindowState
) -> _Wanted:
    """`changed` is the fields that new, changed or removed scenes reach, if there are any."""
    bands = state.requested.bands
    gaps = state.gaps(coverage, bands, only_redrawn=False)
    windows = windows_of(gaps)
    if changed is not None:
        # Fields and bands that this run does not ask for will have to be computed again.
        windows = windows.union(changed).intersection(state.present)
        return _Wanted(entry, windows, None, Coverage((Step(state.epoch, bands),)), True, True)
    bands = tuple(band for band in bands if any(band in gap.bands for gap in gaps))
    may_have_rows = not windows.intersection(WindowSet(state.log.reappeared)).is_empty
    return _Wanted(
        entry, windows, bands, coverage.after(Step(state.epoch, bands)), may_have_rows, True
    )


def _for_redrawn(entry: int, coverage: Coverage, state: WindowState) -> _Wanted:
    bands = coverage.among(state.requested.bands)
    windows = windows_of(state.gaps(coverage, bands, only_redrawn=True))
    # The new step says all that an earlier one of its kind did of the present fields.
    steps = tuple(each for each in coverage.steps if not each.only_redrawn or each.bands != bands)
    after = Coverage(steps).after(Step(state.epoch, bands, only_redrawn=True))
    return _Wanted(entry, windows, bands, after, not windows.is_empty, False)


def _refuse_unreadable(scenes: WorkList, unreadable: Ints, wanted: _Wanted) -> None:
    if wanted.is_selected:
        raise InputError(
            f"{scenes.names(unreadable[:1])[0]} belongs to the same period as a selected scene, "
            "and the output folder does not keep the signature of its URL; select it as well, or "
            "leave it out of the period with --prune"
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


def _keys_that_go(changes: SceneChanges, history: History) -> np.ndarray:
    """Return the keys of the scenes that have left their period, or have another name now."""
    former = np.append(changes.gone, changes.earlier[changes.unchanged])
    return np.setdiff1d(history.keys[former], changes.selected.keys)


def _unselected_keys(changes: SceneChanges, history: History) -> np.ndarray:
    """Return what `--prune` removes in the end: the periods with no selected scene."""
    periods = periods_of(history, np.append(changes.unselected, changes.gone))
    periods = np.setdiff1d(periods, placements.period_of(changes.selected))
    return np.append(history.keys[changes.unselected], placements.period_keys(periods))


def _by_period(periods: Ints) -> dict[int, Ints]:
    order = np.argsort(periods, kind="stable")
    starts = group_starts(periods[order])
    return dict(zip(periods[order][starts].tolist(), np.split(order, starts[1:]), strict=False))


def _used(work: WorkList, scene_count: int) -> Flags:
    assert work.mosaics
    return np.isin(np.arange(scene_count), work.mosaics.scenes.values)
