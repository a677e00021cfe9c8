"""Where the results of a run go: rows to the writer, and events to the record."""

import asyncio
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.commands.advice import EmptyResults
from rasterbatch.commands.repeats import Repeats
from rasterbatch.commands.status import RunStatus
from rasterbatch.output.writer import PartWriter
from rasterbatch.planning.hashing import redact_uris
from rasterbatch.planning.worklist import WorkList
from rasterbatch.records.events import Event, ObjectsFailed, SliceFinished, UnitFinished
from rasterbatch_workers.core.errors import ObjectError, Reason, overwritten
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.messages import UnitResult

_WITHDRAWN = (Reason.MISSING, Reason.ARCHIVED)


class Collector:
    """The sink of a run. It keeps the counts from which the run's status and advice follow."""

    def __init__(
        self, work: WorkList, writer: PartWriter, status: RunStatus, emit: Callable[[Event], None]
    ) -> None:
        self.work, self.writer, self.status, self._emit = work, writer, status, emit
        self._unreached = np.ones(len(work), bool)
        self._rejected: dict[int, ObjectError] = {}
        self.withdrawn: set[str] = set()
        """The objects that were recalled from the output folder, and are gone."""
        self.holds_back_fields = False
        """Whether some fields got no row for a period because one of its objects is missing."""
        self.empty_results = EmptyResults()
        self.repeats: Repeats | None = None
        self.commit_due = asyncio.Event()
        self.untouched_grid: str | None = None
        """The extent of one raster that no window touches, as text for an error message."""

    @property
    def full(self) -> bool:
        return self.writer.full

    def add(self, unit: Unit, result: UnitResult) -> None:
        """Take the final result of a unit, or one of the slices before it."""
        if result.output and unit.number not in self._rejected:
            self.untouched_grid = self.untouched_grid or result.output.grid
            self._pass_to_writer(unit, result)
            self.withdrawn.update(uri for topic, uri in result.notes if topic == "withdrawn")
        if result.output and result.output.more:
            self._emit(SliceFinished(result, int(self.work.prefix_groups[unit.number])))
        else:
            self._finish(unit, result._replace(error=self._rejected.pop(unit.number, result.error)))
        if self.writer.due:
            self.commit_due.set()

    def _pass_to_writer(self, unit: Unit, result: UnitResult) -> None:
        assert result.output
        try:
            if not self.writer.add(result):
                self._rejected[unit.number] = overwritten(unit.name)
        except TypeError as error:
            detail = f"its rows do not fit those of the other objects: {error}"
            self._rejected[unit.number] = ObjectError(unit.name, Reason.TASK_ERROR, detail)
        else:
            self.empty_results.add(result.output)
            if self.repeats:
                self.repeats.add(unit.number, result.output)

    def _finish(self, unit: Unit, result: UnitResult) -> None:
        if not isinstance(error := result.error, ObjectError):
            self.status.done += unit.object_count
        elif error.reason in _WITHDRAWN and self.writer.journal.is_recalled(unit.number):
            # This run did not ask for the object, so its absence is no failure.
            self.writer.give_up(unit.number)
            self.withdrawn.update(asset.uri for asset in unit.assets)
        else:
            self.fail(error, unit.object_count)
            self.holds_back_fields |= bool(unit.scenes) and error.reason is Reason.MISSING
        self._unreached[unit.number] = False
        self._emit(UnitFinished(unit, result, int(self.work.prefix_groups[unit.number])))

    def fail(self, error: ObjectError, objects: int = 1) -> None:
        self.status.add_failure(error, objects)
        self._emit(ObjectsFailed(error, objects))

    def superseded(self, selected: WorkList) -> pa.ChunkedArray:
        """Return the URIs whose entries in the failures table are out of date.

        These are all the selected objects but those that this run had to read and did not reach.
        """
        unreached = np.isin(selected.keys, self.work.keys[self._unreached])
        catalog, rows = selected.catalog, selected.sources.take(~unreached).flat()
        chunks = redact_uris(catalog.objects["uri"].take(rows)).chunks
        # The work also holds the units that were recalled from the output folder.
        reached = self.work.sources.take(~self._unreached & ~np.isin(self.work.keys, selected.keys))
        chunks += redact_uris(self.work.catalog.objects["uri"].take(reached.flat())).chunks
        if (scenes := catalog.column("scene")) is not None:
            # An asset that a scene lacked may have no URI, and is then stored as "scene#asset".
            chunks += pc.binary_join_element_wise(scenes.take(rows), "#", "").chunks
        return pa.chunked_array(chunks, pa.string())
