"""The units that an output folder remembers beyond a run's selection."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.job import Job
from rasterbatch.planning import matching
from rasterbatch.planning.coverage import Coverage
from rasterbatch.planning.hashing import Hashes
from rasterbatch.planning.history import LABEL, History, Kind, concatenate, with_columns
from rasterbatch.planning.missing import Nearness, WindowState
from rasterbatch.planning.window_log import EVERY_WINDOW, NO_WINDOWS, WindowSet
from rasterbatch.planning.worklist import WorkList, in_shard
from rasterbatch_workers.core.arrays import Ints, positions_by_value


class Matched(NamedTuple):
    """A history in which this shard's selected units have their present names."""

    history: History
    renamed: pa.Table
    """The entries that have been added to the history, and are yet to be committed."""
    unselected: Ints
    """This shard's complete and partial entries that no selected unit of any shard matches."""


def match(job: Job, selected: WorkList, history: History, *, windows_name_objects: bool) -> Matched:
    """Find the entries of the selected units, which are those of all shards."""
    entries = np.union1d(history.complete, history.partial)
    if not len(entries):
        return Matched(history, concatenate([]), entries)
    former = history.find(selected.keys, history.complete)
    unknown, others = former < 0, np.setdiff1d(history.complete, former)
    former[~unknown] = -1
    former[unknown] = matching.former_entries(
        selected.take(unknown), history, others, are_scenes=job.task.reads_scenes
    )
    keys = history.keys[entries]
    claimed = np.isin(keys, np.append(selected.keys, history.keys[former[former >= 0]]))
    unselected = entries[~claimed & in_shard(keys, job.shard)]
    # A unit that was only begun cannot be recognised under another name, so its rows must go.
    begun = unselected[history.find(history.keys[unselected], history.complete) < 0]
    tables = [removals(history, history.keys[begun], with_rows=True)]
    if (ours := (former >= 0) & in_shard(selected.keys, job.shard)).any():
        # Windows that name their object are other windows once the object has another name.
        tables.append(
            removals(history, history.keys[former[ours]], with_rows=True)
            if windows_name_objects
            else _renamed(selected.take(ours), former[ours], history)
        )
    if not len(added := concatenate(tables)):
        return Matched(history, added, unselected)
    # These entries are not committed yet, and must count as newer than all that are.
    newest = with_columns(added, commit=int(history.numbers("commit").max()) + 1)
    history = History(concatenate([history.table, newest]))
    return Matched(history, added, np.setdiff1d(unselected, begun))


def _renamed(units: WorkList, entries: Ints, history: History) -> pa.Table:
    """Return copies of the entries under the names of the units, and removals of the old names."""
    owners = history.objects.take(entries).owners()
    scenes = units.metadata(slice(None)).get("scene")
    newest = history.find(history.keys[entries], history.newest)
    commits = history.column("commits", newest[owners])
    copies = with_columns(
        history.take(entries),
        key=units.keys[owners],
        name=units.names().take(owners),
        former_key=history.keys[entries][owners],
        commits=commits,
        dropped_from=commits,
        stale=(history.numbers("stale", entries) | (newest != entries))[owners],
        dropped=None,
        **({} if scenes is None else {f"{LABEL}scene": scenes.take(owners)}),
    )
    return concatenate([copies, removals(history, history.keys[entries], with_rows=False)])


def removals(history: History, keys: Hashes, *, with_rows: bool) -> pa.Table:
    """Return entries that make the folder forget units, and perhaps drop all their rows."""
    table = pa.table({"key": keys, "uri": pa.nulls(len(keys), pa.string())})
    table = with_columns(table, first=True, commit=0, kind=Kind.REMOVED)
    if not with_rows:
        return table
    # A partial entry lists the commits of the complete entry before it as well.
    commits = history.column("commits", history.find(keys, history.newest))
    return with_columns(table, dropped=EVERY_WINDOW.encode(), dropped_from=commits)


def by_coverage(history: History, entries: Ints) -> Iterator[tuple[Coverage, Ints]]:
    """Yield each coverage that the entries have, with the positions of those that have it."""
    encoded = pc.dictionary_encode(history.column("coverage", entries).combine_chunks())
    for code, positions in positions_by_value(encoded.indices.to_numpy()).items():
        yield Coverage.parse(encoded.dictionary[code].as_py()), positions


def to_recall(history: History, entries: Ints, state: WindowState) -> Ints:
    """Return those of the complete entries that may lack the rows of a redrawn window."""
    requested, redrawn = state.requested, WindowSet(state.log.redrawn & state.log.present)
    if redrawn.is_empty:
        return entries[:0]
    nearness, chosen = Nearness(state, requested.windows, redrawn), np.zeros(len(entries), bool)
    extents = history.extents(entries)
    # A migrated unit may hold rows of an old outline, wherever the new outline lies.
    anywhere = history.numbers("migrated", entries) | (not requested.divisible)
    for coverage, group in by_coverage(history, entries):
        lacking = NO_WINDOWS
        for gap in state.gaps(coverage, coverage.among(requested.bands), only_redrawn=True):
            lacking = lacking.union(gap.windows)
        if not lacking.is_empty:
            chosen[group] = anywhere[group] | nearness.of_extents(extents[group], lacking)
    return entries[chosen]
