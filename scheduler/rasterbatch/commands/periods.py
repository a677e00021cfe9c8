"""The steps from a job's scenes to its units under `--per`."""

import asyncio
from dataclasses import replace

import numpy as np

from rasterbatch.catalog.model import Discovery
from rasterbatch.commands.footprints import described, pixel_size_m
from rasterbatch.commands.verification import verified, with_changed_sources
from rasterbatch.execution.context import Context
from rasterbatch.inputs.columns import flags
from rasterbatch.output.output import Output
from rasterbatch.planning import hashing, matching
from rasterbatch.planning.history import History, concatenate
from rasterbatch.planning.mismatch import nothing_needed
from rasterbatch.planning.missing import WindowState
from rasterbatch.planning.periods import placements, resume
from rasterbatch.planning.periods import scenes as remembered
from rasterbatch.planning.periods.reach import Reach
from rasterbatch.planning.updates import Remaining
from rasterbatch.planning.worklist import WorkList, in_shard
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.periods import local_days
from rasterbatch_workers.core.units import STORED_BANDS
from rasterbatch_workers.core.windows import Windows


class PeriodPlanner:
    """Places the selected scenes in periods, and then finds the work that they bring."""

    def __init__(
        self, context: Context, discovery: Discovery, windows: Windows, output: Output | None
    ) -> None:
        self._context, self._job, self._discovery = context, context.job, discovery
        self._windows, self._output = windows, output
        periods = output.periods if output else context.job.periods
        assert periods
        self._periods, self._reach = periods, Reach(context.job, windows)
        self.errors: list[ObjectError] = []
        """An error for each scene that could not be placed."""

    async def place(self, scenes: WorkList) -> WorkList:
        """Return the placements of all shards, or raise InputError if no field needs any."""
        job, history = self._job, self._output.history if self._output else History(concatenate([]))
        placements.refuse_undated(scenes, self._periods)
        if steps := job.task.steps:
            placements.refuse_undated(scenes, steps)
            # This raises if the steps count from a start that no run has given.
            replace(steps, origin=self._periods.origin).first_days(np.zeros(0, "datetime64[D]"))
        scenes = placements.with_exact_times(scenes, job)
        if any(error.reason is not Reason.MISSING for error in self._discovery.failures):
            # A file that cannot be read may have steps in any period.
            return placements.placed(scenes.take(slice(0)), np.zeros((0, 2)), self._periods, job)
        if job.verify and self._discovery.path != "listing":
            is_known = remembered.entries_by_name(scenes, history) >= 0
            scenes = await verified(
                self._context.store("checks"), scenes, is_known & self._may_be_ours(scenes)
            )
        held_back: Ints = np.zeros(0, np.int64)
        if self._reach.paired(scenes).pairing is None:
            scenes, held_back = await self._with_footprints(scenes, history)
        if job.task.size and len(scenes) and not job.task.band_selection.resolution_m:
            pixel_m = await pixel_size_m(self._context, self._discovery, scenes)
            self._reach = Reach(job, self._windows, pixel_m)
        placed = await asyncio.to_thread(
            lambda: placements.placed(scenes, self._reach.longitudes(scenes), self._periods, job)
        )
        placed = placed.take(~np.isin(placements.period_of(placed), held_back))
        may_be_unneeded = job.shard[1] > 1 or job.selection.allow_empty or self.errors
        if len(placed) and not may_be_unneeded and not self._is_any_needed(placed):
            raise nothing_needed(self._windows, placed.catalog)
        return placed

    async def _with_footprints(self, scenes: WorkList, history: History) -> tuple[WorkList, Ints]:
        """Return the scenes with footprints, and the periods that must wait for a failed one."""
        scenes = remembered.with_remembered_footprints(scenes, history)
        lacking = flags(placements.of_scenes(scenes, "geometry").is_null())
        chosen = np.flatnonzero(lacking & self._may_be_ours(scenes))
        scenes, errors = await described(self._context, self._discovery, scenes, chosen)
        self.errors += errors.values()
        # A scene that cannot be read may hold the best pixels of any field in its period.
        unreadable = [row for row, error in errors.items() if error.reason is not Reason.MISSING]
        held_back = self._possible_periods(scenes.take(np.array(unreadable, np.int64))).ravel()
        return scenes.take(~np.isin(np.arange(len(scenes)), list(errors))), held_back

    def _possible_periods(self, scenes: WorkList) -> Ints:
        """Return the first and the last period that each scene could be in, wherever it lies."""
        times = placements.times_of(scenes)
        days = [local_days(times, np.full(len(times), end)) for end in placements.EVERYWHERE]
        return np.array([self._periods.first_days(each).view(np.int64) for each in days])

    def _may_be_ours(self, scenes: WorkList) -> Flags:
        keys = (placements.period_keys(each) for each in self._possible_periods(scenes))
        return np.asarray(np.logical_or(*(in_shard(each, self._job.shard) for each in keys)))

    def _is_any_needed(self, placed: WorkList) -> bool:
        pairs = self._reach.pairs(self._reach.paired(placed), np.arange(len(placed)))
        return any(len(each.windows) for each in pairs)

    def ours(self, placed: WorkList) -> WorkList:
        """Return the placements in this shard's periods."""
        keys = placements.period_keys(placements.period_of(placed))
        return placed.take(in_shard(keys, self._job.shard))

    def everything(self, placed: WorkList) -> Remaining:
        """Return the work of a job that has no output folder."""
        return resume.everything(self._job, self.ours(placed), self._reach, len(self._windows))

    async def remaining(self, placed: WorkList, state: WindowState) -> Remaining:
        """Return the work that the output folder does not hold yet."""
        assert self._output
        job, history = self._job, self._output.history
        placed = matching.with_remembered_types(placed, history)
        changed = await with_changed_sources(
            self._context.store("checks"), placed, history, job.task.other_inputs
        )
        names = hashing.of_column(placed.names())[np.isin(placed.keys, changed)]

        def plan() -> Remaining:
            assets_may_vary = STORED_BANDS not in state.requested.bands
            changes = remembered.compare(
                job, placed, history, names, assets_may_vary=assets_may_vary
            )
            return resume.remaining(job, changes, self._reach, history, state)

        return await asyncio.to_thread(plan)
