"""Opening scenes for what `--per` must know of them and no catalog gives."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rasterbatch.catalog.model import COLUMNS, Discovery
from rasterbatch.execution.context import Context
from rasterbatch.execution.launch import start_workers
from rasterbatch.planning.periods.placements import of_scenes
from rasterbatch.planning.periods.preference import order_of
from rasterbatch.planning.periods.scenes import with_footprints
from rasterbatch.planning.worklist import WorkList, shuffled
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.tasks.base import Task
from rasterbatch_workers.tasks.describe import DescribeTask, Description
from rasterbatch_workers.tasks.pixel_size import PixelSizeTask

R = TypeVar("R")


class _Sink:
    full = False

    def __init__(self) -> None:
        self.results: dict[int, Any] = {}

    def add(self, unit: Unit, result: UnitResult) -> None:
        self.results[unit.number] = result.output.rows if result.output else result.error


async def _of_headers(
    context: Context, discovery: Discovery, scenes: WorkList, chosen: Ints, task: Task[R]
) -> dict[int, R | ObjectError]:
    """Run a task on one object of each chosen scene, and return the results by scene."""
    firsts = scenes.take(chosen)
    firsts = replace(firsts, sources=Ragged.of_matrix(firsts.sources.firsts[:, None]))
    (work, order), sink = shuffled(firsts, context.job.seed), _Sink()
    # The worker that was started early is kept for the pixels.
    context = replace(context, prestarted=None)
    async with start_workers(context, discovery, work, Windows(), task) as workers:
        await workers.dispatcher(work, sink).run()
    return {int(chosen[order[number]]): result for number, result in sink.results.items()}


async def described(
    context: Context, discovery: Discovery, scenes: WorkList, chosen: Ints
) -> tuple[WorkList, dict[int, ObjectError]]:
    """Return the scenes with the footprints of the chosen ones, and the errors by scene."""
    if not len(chosen):
        return scenes, {}
    results = await _of_headers(context, discovery, scenes, chosen, DescribeTask(with_index=False))
    found, errors = {}, {}
    for scene, result in results.items():
        if isinstance(result, ObjectError):
            errors[scene] = result
        elif isinstance(result, Description) and result.footprint:
            found[scene] = {"geometry": result.footprint, "crs": result.crs or ""}
        else:
            name = scenes.names(np.array([scene]))[0].as_py()
            detail = "it has no place on the Earth, which --per needs"
            errors[scene] = ObjectError(name, Reason.UNSUITABLE, detail)
    schema = pa.schema({name: COLUMNS[name] for name in ("geometry", "crs")})
    table = pa.Table.from_pylist(list(found.values()), schema)
    rows = scenes.sources.firsts[np.array(list(found), np.int64)].astype(np.int64)
    return with_footprints(scenes, rows, table), errors


async def pixel_size_m(context: Context, discovery: Discovery, scenes: WorkList) -> float:
    """Return the largest pixel of one scene of each platform, or 0 if none can be read."""
    _, chosen = np.unique(order_of(of_scenes(scenes, "platform")), return_index=True)
    results = await _of_headers(context, discovery, scenes, chosen, PixelSizeTask())
    return max((each for each in results.values() if isinstance(each, float)), default=0)
