"""Comparing the selected scenes of each period with those that an output folder remembers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs.columns import flags
from rasterbatch.job import Job
from rasterbatch.planning import hashing, matching, versions
from rasterbatch.planning.hashing import Hashes
from rasterbatch.planning.history import LABEL, History
from rasterbatch.planning.periods import placements
from rasterbatch.planning.worklist import WorkList, in_shard
from rasterbatch_workers.core.arrays import Flags, Ints


class SceneChanges(NamedTuple):
    """The selected placements of this shard, and what has become of the remembered ones."""

    selected: WorkList
    earlier: Ints
    """The entry of each selected placement, under any name, or -1."""
    unchanged: Flags
    outdated: Flags
    """Whether an unchanged placement's entry should be written again."""
    gone: Ints
    """The entries of scenes that have changed, or have left their period."""
    unselected: Ints
    """The entries of the other scenes, which still belong to their periods."""


def scene_entries(history: History) -> Ints:
    """Return the entries of scenes. The other entries are those of periods."""
    return history.complete[flags(history.column("uri", history.complete).is_valid())]


def periods_of(history: History, entries: Ints) -> Ints:
    name = LABEL + placements.PERIOD
    if not len(entries):
        return entries
    return np.asarray(history.column(name, entries).to_numpy(), np.int64)


def entries_by_name(scenes: WorkList, history: History) -> Ints:
    """Return an entry of each scene in any period, or -1."""
    entries = scene_entries(history)
    found: Ints = np.append(entries, -1)
    return found[hashing.positions(_name_keys(scenes), _name_keys(history.units(entries)))]


def with_remembered_footprints(scenes: WorkList, history: History) -> WorkList:
    """Return the scenes with the footprints that earlier runs found by opening the same objects."""
    lacking = np.flatnonzero(flags(placements.of_scenes(scenes, "geometry").is_null()))
    if not len(lacking) or not len(history):
        return scenes
    entries = entries_by_name(scenes.take(lacking), history)
    rows = scenes.sources.firsts[lacking[entries >= 0]].astype(np.int64)
    theirs = history.units(entries[entries >= 0])
    before = theirs.catalog.take(theirs.sources.firsts)
    if before.column("crs") is None:
        return scenes
    usable = matching.same_versions(versions.listed(scenes.catalog.take(rows)), before)
    usable &= flags(before.objects["crs"].is_valid())
    return with_footprints(
        scenes, rows[usable], before.objects.select(["geometry", "crs"]).filter(usable)
    )


def with_footprints(scenes: WorkList, rows: Ints, found: pa.Table) -> WorkList:
    """Return the scenes with the `geometry` and `crs` of some catalog rows filled in."""
    catalog, at = scenes.catalog, np.full(len(scenes.catalog), -1)
    at[rows] = np.arange(len(rows))
    columns = {name: found[name].take(pa.array(at, mask=at < 0)) for name in found.column_names}
    for name, column in columns.items():
        if (known := catalog.column(name)) is not None:
            columns[name] = pc.coalesce(column, known)
    return replace(scenes, catalog=catalog.with_columns(**columns))


def compare(
    job: Job,
    of_all_shards: WorkList,
    history: History,
    changed_names: Hashes,
    *,
    assets_may_vary: bool,
) -> SceneChanges:
    """Compare placements with the folder's. `changed_names` are scenes known to have changed."""
    entries = scene_entries(history)
    periods, their_periods = placements.period_of(of_all_shards), periods_of(history, entries)
    earlier = history.find(of_all_shards.keys, entries)
    others = np.setdiff1d(entries, earlier)
    former = matching.former_entries(
        of_all_shards.take(earlier < 0), history, others, are_scenes=True
    )
    earlier[earlier < 0] = former
    # A scene whose date was corrected has left its period.
    has_left = np.isin(_name_keys(history.units(entries)), _name_keys(of_all_shards))
    has_left |= np.isin(entries, earlier)
    ours = in_shard(placements.period_keys(periods), job.shard)
    selected, earlier = of_all_shards.take(ours), earlier[ours]
    unchanged, outdated = matching.compare(
        selected, earlier, history, assets_may_vary=assets_may_vary, unread_may_change=True
    )
    unchanged &= ~np.isin(_name_keys(selected), changed_names)
    outdated |= history.numbers("key", earlier) != selected.keys
    in_ours = in_shard(placements.period_keys(their_periods), job.shard)
    if job.prune:
        has_left |= np.isin(their_periods, periods)
    gone = entries[in_ours & has_left & ~np.isin(entries, earlier[unchanged])]
    return SceneChanges(selected, earlier, unchanged, outdated, gone, entries[in_ours & ~has_left])


def _name_keys(scenes: WorkList) -> Hashes:
    return hashing.of_column(scenes.names())
