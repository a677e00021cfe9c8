"""Which fields and bands each period lacks, given the changes to its scenes and to the fields."""

from typing import NamedTuple

import numpy as np

from rasterbatch.planning.coverage import Coverage, Step
from rasterbatch.planning.history import History
from rasterbatch.planning.missing import WindowState, windows_of
from rasterbatch.planning.periods import placements
from rasterbatch.planning.periods.reach import Reach
from rasterbatch.planning.periods.scenes import SceneChanges, periods_of
from rasterbatch.planning.window_log import NO_WINDOWS, WindowSet
from rasterbatch_workers.core.arrays import positions_by_value


class Wanted(NamedTuple):
    """What a period lacks, before it is known which of those fields its scenes reach."""

    entry: int
    windows: WindowSet
    bands: tuple[str, ...] | None
    """None for all, when scenes have changed."""
    coverage: Coverage
    must_record: bool
    """Whether the period needs a new entry even if no field is computed."""
    is_selected: bool


def wanted_by_period(
    changes: SceneChanges, reach: Reach, history: History, state: WindowState, *, recalls: bool
) -> dict[int, Wanted]:
    """Return what the selected periods lack, and with `recalls` the others, for redrawn fields."""
    affected = _reached_by_changes(changes, reach, history, state)
    selected = {*placements.period_of(changes.selected).tolist(), *affected}
    others = set(periods_of(history, changes.unselected).tolist()) if recalls else set()
    periods = np.array(sorted(selected | others), np.int64)
    entries = history.find(placements.period_keys(periods), history.complete)
    columns = (
        history.column(n, entries).to_pylist() for n in ("coverage", "pending", "stale", "code")
    )
    wanted = {}
    for period, entry, coverage, pending, stale, code in zip(
        periods.tolist(), entries.tolist(), *columns, strict=True
    ):
        before, changed = Coverage.parse(coverage or "[]"), affected.get(period)
        if pending:
            changed = (changed or NO_WINDOWS).union(WindowSet.decode(pending))
        if stale or (code or 0) != state.requested.code:
            changed = state.present
        if period in selected:
            each = _for_selected(entry, before, changed, state)
        else:
            each = _for_redrawn(entry, before, state)
        if each.must_record or not each.windows.is_empty:
            wanted[period] = each
    return wanted


def _reached_by_changes(
    changes: SceneChanges, reach: Reach, history: History, state: WindowState
) -> dict[int, WindowSet]:
    """Return, for each period whose scenes have changed, the fields that those scenes reach."""
    reached: dict[int, WindowSet] = {}
    for scenes in changes.selected.take(~changes.unchanged), history.units(changes.gone):
        scenes = reach.paired(scenes)
        by_period = positions_by_value(placements.period_of(scenes))
        keys = placements.period_keys(np.array(list(by_period), np.int64))
        is_known = history.find(keys, history.complete) >= 0
        for (period, rows), has_entry in zip(by_period.items(), is_known, strict=True):
            reached.setdefault(period, NO_WINDOWS)
            # A new period lacks every field in any case.
            for pairs in reach.pairs(scenes, rows) if has_entry else ():
                reached[period] = reached[period].union(state.set_of(pairs.windows))
    return reached


def _for_selected(
    entry: int, coverage: Coverage, changed: WindowSet | None, state: WindowState
) -> Wanted:
    """`changed` is the fields that new, changed or removed scenes reach, if there are any."""
    bands = state.requested.bands
    gaps = state.gaps(coverage, bands, only_redrawn=False)
    windows = windows_of(gaps)
    if changed is not None:
        # Fields and bands that this run does not ask for will have to be computed again.
        windows = windows.union(changed).intersection(state.present)
        return Wanted(entry, windows, None, Coverage((Step(state.epoch, bands),)), True, True)
    bands = tuple(band for band in bands if any(band in gap.bands for gap in gaps))
    may_have_rows = not windows.intersection(WindowSet(state.log.reappeared)).is_empty
    return Wanted(
        entry, windows, bands, coverage.after(Step(state.epoch, bands)), may_have_rows, True
    )


def _for_redrawn(entry: int, coverage: Coverage, state: WindowState) -> Wanted:
    bands = coverage.among(state.requested.bands)
    windows = windows_of(state.gaps(coverage, bands, only_redrawn=True))
    # The new step says all that an earlier one of its kind did of the present fields.
    steps = tuple(each for each in coverage.steps if not each.only_redrawn or each.bands != bands)
    after = Coverage(steps).after(Step(state.epoch, bands, only_redrawn=True))
    return Wanted(entry, windows, bands, after, not windows.is_empty, False)
