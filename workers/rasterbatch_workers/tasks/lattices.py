"""Running a unit whose fields have several home scenes, one lattice at a time.

The planner joins such fields when their scenes are neighbours. It cannot know the scenes' grids, so
it is decided here which fields can share one. Those then share each block that they need.
"""

import contextlib
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.tasks.base import Task
from rasterbatch_workers.tasks.unit import OpenUnit

_DIGITS = 6


def run_by_lattice(task: Task[Any], opened: OpenUnit) -> TaskOutput[Any]:
    """Return the next slice of the first lattice that has fields left."""
    unit = opened.unit
    if unit.homes is None:
        return task.run(opened)
    assert isinstance(unit.windows, np.ndarray)
    groups = _by_lattice(opened, np.unique(unit.homes).tolist())
    for homes in groups:
        name = redact(unit.assets[unit.scenes[homes[0]].assets[0]].uri)
        part = unit._replace(name=name, windows=unit.windows[np.isin(unit.homes, homes)])
        with contextlib.ExitStack() as held:
            output = task.run(opened._replace(unit=part, held=held))
        if len(output.windows) or output.more:
            return output._replace(more=output.more or homes is not groups[-1])
    return output


def _by_lattice(opened: OpenUnit, homes: list[int]) -> list[list[int]]:
    files, unit = opened.period_files, opened.unit
    assert files is not None
    files.expect(homes)
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for home in homes:
        if (rasters := files.rasters(home)) is None:
            groups[home].append(home)
        else:
            names = tuple(unit.assets[position].name for position in unit.scenes[home].assets)
            groups[names, tuple(_lattice(raster.info.grid) for raster in rasters)].append(home)
    return list(groups.values())


def _lattice(grid: GeoBox) -> Hashable:
    """Return a value that is the same for grids that differ by a shift of whole pixels."""
    if grid.transform is None:
        return grid
    a, b, c, d, e, f = grid.transform
    origin = np.linalg.solve([[a, b], [d, e]], [c, f])
    return grid.crs, a, b, d, e, *(np.round(origin % 1, _DIGITS) % 1).tolist()
