"""Grouping the fields of each period into units, by the scene that gives them their grid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs.columns import flags
from rasterbatch.planning import versions
from rasterbatch.planning.mosaics import Mosaics, SceneTable
from rasterbatch.planning.periods import placements
from rasterbatch.planning.periods.joining import joined
from rasterbatch.planning.periods.placements import EAST, OWN_LABELS, WEST, of_scenes
from rasterbatch.planning.periods.preference import Preference, names_of, order_of
from rasterbatch.planning.periods.reach import Pairs, Reach
from rasterbatch.planning.worklist import UnitLabels, WorkList
from rasterbatch_workers.core.arrays import Flags, Ints, group_starts
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.steps import STEP_NAME
from rasterbatch_workers.tasks.base import WindowTask

_NO_SCENE = np.iinfo(np.int64).max


class Groups(NamedTuple):
    """The units of one period."""

    homes: Ints
    scenes: Ragged
    windows: Ragged
    window_homes: Ints
    """The home scene of each of `windows.values`. It is the unit's, unless units were joined."""


class UnitBuilder:
    """Makes the units of some placements, one period at a time."""

    def __init__(self, scenes: WorkList, reach: Reach, task: WindowTask[Any]) -> None:
        self._scenes, self._reach = reach.paired(scenes), reach
        self._preference = Preference.of(self._scenes)
        self._by_home_rank = np.argsort(self._preference.as_home)
        # A chip or a window tells where it lies on its home scene, so only statistics can share a
        # grid. Reading a local file twice costs no request.
        is_remote = pc.any(pc.match_substring(scenes.names(), "://")).as_py()
        self._may_join = is_remote and task.grid_mode == "bands" and not self._scenes.pairing
        # A footprint that is the raster's own box does not show where the raster has no data.
        self._may_have_gaps = flags(of_scenes(scenes, "crs").is_valid()) | bool(reach.metres)
        sizes = versions.digests(scenes.catalog, "size")[scenes.sources.flat()].astype(np.int64)
        self._bytes = np.bincount(scenes.sources.owners(), sizes, len(scenes)).astype(np.float64)

    def groups(self, chosen: Ints, among: Flags) -> Groups:
        """Return the units for the placements of one period, and the fields `among` the job's."""
        count, best = len(self._scenes), np.full(len(among), _NO_SCENE)
        for pairs in self._reach.pairs(self._scenes, chosen, among):
            scores = ~pairs.whole * count + self._preference.as_home[pairs.scenes]
            np.minimum.at(best, pairs.windows, scores)
        windows = np.flatnonzero(best != _NO_SCENE)
        window_homes = self._by_home_rank[best[windows] % max(count, 1)]
        homes, units = np.unique(window_homes, return_inverse=True)
        best[windows] = units
        members, read = self._members(chosen, among, best)
        if len(read):
            leaders = joined(*np.divmod(read, count), self._bytes, len(homes))
            kept, new_number = np.unique(leaders, return_inverse=True)
            members = np.unique(new_number[members // count] * count + members % count)
            homes, units = homes[kept], new_number[units]
        unit, scene = np.divmod(members, max(count, 1))
        by_unit = np.argsort(units, kind="stable")
        return Groups(
            homes,
            Ragged.of_sizes(scene, np.bincount(unit, minlength=len(homes))),
            Ragged.of_sizes(windows[by_unit], np.bincount(units, minlength=len(homes))),
            window_homes[by_unit].astype(np.int32),
        )

    def _members(self, chosen: Ints, among: Flags, unit_of_window: Ints) -> tuple[Ints, Ints]:
        """Return the scenes that reach each unit, and those that it is likely to read.

        A pair of a unit and a scene is one number, the unit's times the count plus the scene's.
        """
        members, read = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for pairs in self._reach.pairs(self._scenes, chosen, among):
            numbers = unit_of_window[pairs.windows] * len(self._scenes) + pairs.scenes
            members.append(np.unique(numbers))
            if self._may_join:
                read.append(np.unique(numbers[self._likely_read(pairs)]))
        return np.sort(np.concatenate(members)), np.concatenate(read)

    def _likely_read(self, pairs: Pairs) -> Flags:
        """Return each field's best pair of a day, and the others if that one may leave gaps."""
        order = np.lexsort((self._preference.in_pass[pairs.scenes], ~pairs.whole, pairs.windows))
        firsts = group_starts(pairs.windows[order])
        best = order[firsts]
        has_gaps = ~pairs.whole[best] | self._may_have_gaps[pairs.scenes[best]]
        read = np.zeros(len(order), bool)
        read[order] = np.repeat(has_gaps, np.diff(firsts, append=len(order)))
        read[best] = True
        return read

    def work(self, groups: Sequence[Groups], optional: Flags, counted: Flags) -> WorkList:
        """Return the units of all the groups. Earlier runs have `counted` some of the scenes."""
        scenes, table = self._scenes, self._table(optional)
        homes = _concatenated([each.homes for each in groups])
        members = _one_after_another([each.scenes for each in groups])
        windows = _one_after_another([each.windows for each in groups])
        objects, owners = scenes.sources.take(members.values), members.owners()
        # The record counts the objects of a scene for the unit whose home it is, or else for any.
        counted_by = np.full(len(scenes), -1)
        counted_by[members.values] = np.where(counted[members.values], -1, owners)
        counted_by[homes] = np.arange(len(homes))
        used = counted_by >= 0
        counts = np.bincount(counted_by[used], scenes.sources.sizes[used], len(homes))
        dates = pa.chunked_array([placements.dates_of(placements.period_of(scenes)[homes])])
        columns = {"date": dates} | {name: each.take(homes) for name, each in table.kept.items()}
        return WorkList(
            catalog=scenes.catalog,
            sources=Ragged.of_sizes(objects.flat(), np.bincount(owners, objects.sizes, len(homes))),
            labels=UnitLabels(scenes.names(homes), columns),
            label=np.arange(len(homes), dtype=np.int32),
            keys=scenes.keys[homes],
            prefix_groups=np.zeros(len(homes), np.uint8),
            window_counts=windows.sizes.astype(np.int64),
            scope=np.zeros(len(homes), np.int32),
            prefix_names=[""],
            mosaics=Mosaics(
                table=table,
                scenes=members,
                windows=windows,
                window_homes=_concatenated([each.window_homes for each in groups]),
                object_counts=counts.astype(np.int64),
                reach_m=self._reach.metres,
            ),
        )

    def _table(self, optional: Flags) -> SceneTable:
        scenes, footprints = self._scenes, np.full(len(self._scenes), None)
        labels = scenes.metadata(slice(None)).items()
        return SceneTable(
            names=names_of(scenes).combine_chunks(),
            asset_counts=scenes.sources.sizes,
            times=placements.times_of(scenes),
            platforms=order_of(pc.replace_substring(of_scenes(scenes, "platform"), "_", "-")),
            are_steps=flags(pc.match_substring_regex(of_scenes(scenes, "uri"), STEP_NAME)),
            ranks=self._preference.in_pass,
            footprints=footprints if scenes.pairing else of_scenes(scenes, "geometry").to_numpy(),
            longitudes=np.column_stack([placements.label(scenes, side) for side in (WEST, EAST)]),
            optional=optional,
            kept={n: each for n, each in labels if n not in (*OWN_LABELS, "scene", "date")},
        )


def _concatenated(parts: Sequence[Any]) -> Any:
    return np.concatenate([np.zeros(0, np.int32), *parts])


def _one_after_another(parts: Sequence[Ragged]) -> Ragged:
    values = _concatenated([each.values for each in parts])
    return Ragged.of_sizes(values, _concatenated([each.sizes for each in parts]))
