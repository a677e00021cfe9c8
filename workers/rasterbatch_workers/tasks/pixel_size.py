"""The task that measures a scene's pixels, for a planner that must turn `--size` into metres."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.tasks.base import Task
from rasterbatch_workers.tasks.unit import OpenUnit


@dataclass(frozen=True, kw_only=True)
class PixelSizeTask(Task[float]):
    """Gives the longer side of an object's pixels in metres, and reads none of them."""

    labels: ClassVar = "none"

    def run(self, unit: OpenUnit) -> TaskOutput[float]:
        from rasterbatch_workers.pixels.proximity import Proximity

        grid = unit.rasters[0].info.grid
        sides = Proximity(unit.unit.name, grid, "--size").pixel_size_m
        return TaskOutput(np.empty(0, np.int64), max(sides))
