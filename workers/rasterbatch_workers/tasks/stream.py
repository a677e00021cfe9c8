"""The task behind `iter_windows`, which hands each window to the caller's process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.tasks.rows import RowTask
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows
from rasterbatch_workers.tasks.window import Window


class StreamedWindow(NamedTuple):
    """A window, with the keys to recognise it if a retry of its unit delivers it again."""

    unit: int
    position: int
    """The window's index within its slice, which is the same in every attempt."""
    versions: list[Version | None]
    """The version of each of the unit's assets; None if it has not been opened."""
    window: Window


@dataclass(frozen=True, kw_only=True)
class StreamTask(RowTask):
    """Passes windows to `deliver`, which may block. It runs only in the scheduler's process."""

    deliver: Callable[[StreamedWindow], None]

    name: ClassVar = "stream"
    grid_mode: ClassVar = "assets"
    labels: ClassVar = "attributes"

    def compute(self, unit: OpenUnit, placed: Sequence[SceneWindows]) -> tuple[None, list[bool]]:
        with unit.windows(placed[0]) as windows:
            for position, (_, window) in enumerate(windows):
                versions = list(unit.progress.versions)
                self.deliver(StreamedWindow(unit.unit.number, position, versions, window))
        return None, []
