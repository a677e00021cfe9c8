"""Opening the scenes whose footprints no catalog gives, so that `--per` can place them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from rasterbatch.catalog.model import COLUMNS, Discovery
from rasterbatch.execution.context import Context
from rasterbatch.execution.launch import start_workers
from rasterbatch.planning.periods.scenes import with_footprints
from rasterbatch.planning.worklist import WorkList, shuffled
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.tasks.describe import DescribeTask


class _FootprintSink:
    full = False

    def __init__(self) -> None:
        self.found: dict[int, dict[str, object]] = {}
        self.errors: dict[int, ObjectError] = {}

    def add(self, unit: Unit, result: UnitResult) -> None:
        if isinstance(result.error, ObjectError):
            self.errors[unit.number] = result.error
        elif result.output and result.output.rows and result.output.rows.footprint:
            found = result.output.rows
            self.found[unit.number] = {"geometry": found.footprint, "crs": found.crs or ""}
        else:
            detail = "it has no place on the Earth, which --per needs"
            self.errors[unit.number] = ObjectError(unit.name, Reason.UNSUITABLE, detail)


async def described(
    context: Context, discovery: Discovery, scenes: WorkList, chosen: Ints
) -> tuple[WorkList, dict[int, ObjectError]]:
    """Return the scenes with the footprints of the chosen ones, and the errors by scene.

    This reads the header of one object of each scene.
    """
    if not len(chosen):
        return scenes, {}
    firsts = scenes.take(chosen)
    firsts = replace(firsts, sources=Ragged.of_matrix(firsts.sources.firsts[:, None]))
    work, order = shuffled(firsts, context.job.seed)
    sink, task = _FootprintSink(), DescribeTask(with_index=False)
    # The worker that was started early is kept for the pixels.
    context = replace(context, prestarted=None)
    async with start_workers(context, discovery, work, Windows(), task) as workers:
        await workers.dispatcher(work, sink).run()
    schema = pa.schema({name: COLUMNS[name] for name in ("geometry", "crs")})
    found = pa.Table.from_pylist(list(sink.found.values()), schema)
    rows = work.sources.firsts[np.array(list(sink.found), np.int64)].astype(np.int64)
    errors = {int(chosen[order[number]]): error for number, error in sink.errors.items()}
    return with_footprints(scenes, rows, found), errors
