"""Where the outcomes of a run go: products to the writer, failures and counts to the record."""

import asyncio

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.output.writer import PartWriter
from rasterbatch.planning.hashing import public_uris
from rasterbatch.planning.worklist import WorkList
from rasterbatch.records.record import Failure
from rasterbatch.records.recorder import Recorder, failure_of
from rasterbatch.records.tally import Tally
from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.messages import Outcome


class Collector:
    """A Sink."""

    def __init__(self, work: WorkList, writer: PartWriter, recorder: Recorder) -> None:
        self.work, self.writer, self._recorder = work, writer, recorder
        recorder.tally = self._tally = Tally(work)
        self._unreached = np.ones(len(work), bool)
        self.failures: list[Failure] = []
        self.commit_due = asyncio.Event()
        self.untouched_grid: str | None = None
        """A raster that no window touches, in words."""

    @property
    def full(self) -> bool:
        return self.writer.full

    def add(self, outcome: Outcome) -> None:
        objects, size = (
            self._recorder.record["objects"],
            int(self.work.sources.sizes[outcome.number]),
        )
        if outcome.product:
            self.untouched_grid = self.untouched_grid or outcome.product.grid
            outcome = self._written(outcome)
        if isinstance(outcome.error, ObjectError):
            self.fail(outcome.error, size)
        else:
            objects["ok"] += size
        objects["pending"] -= size
        self._unreached[outcome.number] = False
        self._tally.add(outcome)
        if self.writer.due:
            self.commit_due.set()

    def _written(self, outcome: Outcome) -> Outcome:
        try:
            self.writer.add(outcome)
        except TypeError as error:
            uri = self.work.names(np.array([outcome.number]))[0].as_py()
            detail = f"its rows do not fit those of the other objects: {error}"
            return outcome._replace(error=ObjectError(uri, Reason.TASK_ERROR, detail))
        return outcome

    def fail(self, error: ObjectError, objects: int = 1) -> None:
        self.failures.append(failure_of(error))
        self._recorder.failed(error, objects)

    def superseded(self, selected: WorkList) -> pa.ChunkedArray:
        """Return the URIs whose earlier failures are out of date: done by now, or failed anew."""
        unreached = np.isin(selected.keys, self.work.keys[self._unreached])
        catalog, rows = selected.catalog, selected.sources.take(~unreached).flat()
        chunks = public_uris(catalog.objects["uri"].take(rows)).chunks
        scenes, assets = catalog.column("scene"), catalog.column("asset")
        if scenes is not None and assets is not None:
            # The name under which a STAC Item's asset was listed while it was lacking.
            chunks += pc.binary_join_element_wise(scenes.take(rows), assets.take(rows), "#").chunks
        return pa.chunked_array(chunks, pa.string())
