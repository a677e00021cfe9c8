"""The rows that a slice has made so far, for tasks that take their time over each window."""

import sys
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.tasks.rows import Row, RowBatch, RowCollector
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows

SLICE_S = 5.0
# The next slice must open the unit again, which should stay a small part of the work.
_WORK_PER_OPENING = 10
_LONGEST_SLICE_S = 60.0
_ROW_BYTES = 400
_NUMBER_BYTES = 32


class _Entry(NamedTuple):
    window: int
    rows: list[Row]
    has_data: bool
    write: Future[Any] | None


class FrameLog:
    """The rows of each frame in turn. Another thread may take the output at any time."""

    def __init__(self, unit: OpenUnit, placed: SceneWindows) -> None:
        self._uri, self._masks = placed.scene.uri, placed.window_masks
        self._progress, self._room_bytes = unit.progress, unit.workspace.frame_rows_bytes
        self._entries: list[_Entry] = []
        self._deadline: float | None = None
        unit.progress.narrow = self.narrow

    def has_enough(self) -> bool:
        """Return whether the slice should end. The first call says that the work begins."""
        now = time.monotonic()
        if self._deadline is None:
            opening_s = now - self._progress.started_at - self._progress.waited_s
            self._deadline = now + max(
                SLICE_S, min(_WORK_PER_OPENING * opening_s, _LONGEST_SLICE_S)
            )
        return bool(self._entries) and (now > self._deadline or self._room_bytes < 0)

    def add(
        self, window: int, rows: list[Row], *, has_data: bool, write: Future[Any] | None = None
    ) -> None:
        """Note the rows of a frame. They count only once `write` has succeeded."""
        self._entries.append(_Entry(window, rows, has_data, write))
        self._room_bytes -= sum(_ROW_BYTES + sum(map(_size_bytes, row.values())) for row in rows)

    def narrow(self, output: TaskOutput[Any]) -> TaskOutput[RowBatch]:
        """Return `output` for only the windows whose frames are all done, with their rows."""
        entries = [each for each in self._entries.copy() if _succeeded(each.write)]
        windows, done = self._masks.windows, Counter(each.window for each in entries)
        frames = np.bincount(self._masks.frame_owner, minlength=len(windows))
        complete = frames == [done[window] for window in windows.tolist()]
        covered = set(windows[complete].tolist())
        entries = [each for each in entries if each.window in covered]
        rows = RowCollector(self._uri)
        for entry in entries:
            rows.add(entry.window, *entry.rows)
        return output._replace(
            windows=windows[complete],
            rows=rows.batch(),
            without_pixels=int(np.count_nonzero(self._masks.sizes[complete] == 0)),
            results=len(entries),
            results_without_data=sum(not each.has_data for each in entries),
            more=output.more or not complete.all(),
        )


def _succeeded(write: Future[Any] | None) -> bool:
    return write is None or (write.done() and write.exception() is None)


def _size_bytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return _NUMBER_BYTES * value.size
    if isinstance(value, list | tuple | dict):
        return 2 * _NUMBER_BYTES * len(value)
    return sys.getsizeof(value)
