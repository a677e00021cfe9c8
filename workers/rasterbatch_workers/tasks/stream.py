"""The tasks behind `iter_windows` and `iter_stacks`, which hand results to the caller."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.pixels.scene import GridMode
from rasterbatch_workers.tasks.rows import RowTask
from rasterbatch_workers.tasks.series import FieldStack, stacks_of
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows
from rasterbatch_workers.tasks.window import Window


class StreamedWindow(NamedTuple):
    """A window, with the keys to recognise it if a retry of its unit delivers it again."""

    unit: int
    position: int
    """The window's index within its slice, which is the same in every attempt."""
    versions: list[Version | None]
    """The version of each of the unit's assets; None if it has not been opened."""
    window: Window | FieldStack


@dataclass(frozen=True, kw_only=True)
class StreamTask(RowTask):
    """Passes windows to `deliver`, which may block. It runs only in the scheduler's process."""

    deliver: Callable[[StreamedWindow], None]

    name: ClassVar = "stream"
    grid_mode: ClassVar[GridMode] = "assets"
    labels: ClassVar = "attributes"

    def compute(self, unit: OpenUnit, placed: Sequence[SceneWindows]) -> tuple[None, list[bool]]:
        with unit.windows(placed[0]) as windows:
            for position, (_, window) in enumerate(windows):
                versions = list(unit.progress.versions)
                self.deliver(StreamedWindow(unit.unit.number, position, versions, window))
        return None, []


@dataclass(frozen=True, kw_only=True)
class StackStreamTask(StreamTask):
    """Passes each field's stack to `deliver`."""

    grid_mode: ClassVar = "image"
    spans_periods: ClassVar = True

    def compute(self, unit: OpenUnit, placed: Sequence[SceneWindows]) -> tuple[None, list[bool]]:
        with stacks_of(unit, placed[0], self.steps) as stacks:
            for position, (_, stack) in enumerate(stacks):
                versions = list(unit.progress.versions)
                self.deliver(StreamedWindow(unit.unit.number, position, versions, stack))
        return None, []
