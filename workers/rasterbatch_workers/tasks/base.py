"""The interface that every task has. Nothing outside a task's own module asks which task it is.

The scheduler imports tasks to check options and to build results, and must start quickly. So a
task's module imports GDAL and Arrow only inside the methods that need them.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.periods import Periods
from rasterbatch_workers.core.raster import ReadCost
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.core.windows import Labels, Rule
from rasterbatch_workers.masks.slicing import RowCost
from rasterbatch_workers.pixels.scene import GridMode, Scene
from rasterbatch_workers.pixels.selection import BandSelection
from rasterbatch_workers.tasks.composites import Composite as Composite
from rasterbatch_workers.tasks.unit import OpenUnit, PixelOptions, SceneWindows

if TYPE_CHECKING:
    import pyarrow as pa

_USUAL_ROW_BYTES = 200

R = TypeVar("R")
"""The type of a task's result for one unit, as it is sent to the scheduler."""


class TaskOptions(NamedTuple):
    """The options of a job that say what to compute."""

    band_selection: BandSelection
    statistics: tuple[str, ...]
    """As the user typed them."""
    rule: Rule
    weights: str | None = None
    """A full URI, or "area"."""


class OutputFiles(NamedTuple):
    """The files that a task writes beside its rows, one for each row."""

    folder: str
    """Within the output folder."""
    column: str
    """The column that holds each file's URI. The column `size` holds its size."""
    name: re.Pattern[str]
    """Matches the file names that the task generates, so that other files are never removed."""
    window_columns: tuple[str, ...]
    """Columns that describe the source window, which a manifest of the files leaves out."""


class Columns(NamedTuple):
    """The rows of several units, as the columns that the task itself contributes."""

    rows_per_unit: Ints
    windows: Ints
    """The window of each row, or NO_WINDOW."""
    values: "dict[str, pa.Array]"


@dataclass(frozen=True, kw_only=True)
class Task(ABC, Generic[R]):
    """What a worker does with one unit. An instance is pickled, and shared by many threads."""

    band_selection: BandSelection = field(default_factory=BandSelection)
    composite: Composite | None = None
    """How the passes of a period are combined; None where each scene has rows of its own."""
    margin_m: float = 0
    """How much wider than its field a frame is on each side."""
    size: int | None = None
    """The width and height of every frame in pixels, which takes the place of a margin."""
    steps: Periods | None = None
    """For a task that `spans_periods`: the period of each step, or None for a step per pass."""
    files_uri: str | None = None
    """Where to store `files`. With None, the files are encoded and then discarded."""

    labels: ClassVar[Labels] = "ids"
    """Which columns of each window the task receives, in addition to its position.

    With "attributes", the task also receives the columns of the manifest.
    """
    files: ClassVar[OutputFiles | None] = None
    spans_periods: ClassVar[bool] = False
    """Whether one result holds all of a field's periods, so that they are planned as one."""
    cpu_bound: ClassVar[bool] = False
    """Whether the task waits for nothing but its pixels, and so needs one thread for each core."""
    window_ms: ClassVar[float] = 0.02
    """Rough CPU time per window, used to judge whether a job is worth worker processes."""

    @property
    def access(self) -> Literal["pixels", "header", "dataset"]:
        """What the task needs of each object.

        Any reader, an index or the cache can serve "pixels". With "header", GDAL opens the object.
        With "dataset", GDAL also does all the reading, for all of a unit's windows at once.
        """
        return "pixels"

    @property
    def function(self) -> Callable[..., Any] | None:
        """The user's own code, which may crash, be slow or start threads."""
        return None

    @property
    def needs_crs(self) -> bool:
        """Whether the task itself needs each raster's CRS, which is slow to build."""
        return True

    def reach_m(self, pixel_m: float) -> float:
        """Return how far around a field the task reads, on pixels of up to a given width."""
        selection = self.band_selection
        nears = (near.metres for formula in selection.all_formulas for near in formula.nears)
        pixel_m = max(selection.resolution_m or 0, pixel_m)
        margin_m = max(self.margin_m, (self.size or 0) / 2 * pixel_m)
        return margin_m + max(nears, default=0)

    @property
    def other_inputs(self) -> tuple[str, ...]:
        """The URIs of the objects that every unit reads beside its own."""
        return ()

    def load(self) -> None:
        """Import what `run` needs, once, as a worker process starts."""

    @abstractmethod
    def run(self, unit: OpenUnit) -> TaskOutput[R]:
        """Do the task, on the thread that opened the unit's rasters."""


@dataclass(frozen=True, kw_only=True)
class WindowTask(Task[R]):
    """A task that turns the pixels of each window into rows of the results."""

    name: ClassVar[str]
    """The value of `--task`."""
    grid_mode: ClassVar[GridMode] = "image"

    @classmethod
    def from_options(cls, options: TaskOptions) -> Self:
        """Return the task, or raise InputError for an option that it cannot use."""
        refuse_statistics(options)
        return cls(band_selection=options.band_selection)

    @property
    def reads_scenes(self) -> bool:
        """Whether the assets of a scene are one unit, rather than a unit each."""
        if self.composite:
            return True
        if self.band_selection.formulas or self.band_selection.where:
            return bool(self.band_selection.formula_assets)
        return self.grid_mode != "bands"

    @property
    def columns(self) -> tuple[str, ...]:
        """The task's own column names, which take precedence over a manifest's columns."""
        return ()

    def identity(self) -> dict[str, Any]:
        """Return the stored settings that a later run must match to add to these results."""
        band_selection = self.band_selection
        return {
            "task": self.name,
            "bands": list(band_selection.bands),
            "assets": list(band_selection.assets) if self.reads_scenes else None,
            "expr": {name: formula.text for name, formula in band_selection.formulas.items()},
            "where": band_selection.where and band_selection.where.text,
            "raw": band_selection.raw,
            "composite": self.composite,
            "margin": self.margin_m,
            "size": self.size,
            "steps": self.steps and self.steps.name,
            "resolution": band_selection.resolution_m,
            "resampling": band_selection.resampling,
            **{
                name: {asset: repr(value) for asset, value in getattr(band_selection, name).items()}
                for name in ("nodata", "scale", "offset")
            },
        }

    def revision(self) -> str | None:
        """Return a version text for the task; if it changes, a later run redoes every unit."""
        return None

    def place(self, unit: OpenUnit) -> tuple[list[SceneWindows], TaskOutput[Any]]:
        """Return the scenes that the next slice touches, and its TaskOutput without any rows."""
        return unit.place(self.pixel_options, self.row_cost)

    @property
    def pixel_options(self) -> PixelOptions:
        return PixelOptions(
            self.band_selection,
            self.grid_mode,
            self.margin_m,
            self.composite,
            self.size,
        )

    def row_cost(self, scenes: Sequence[Scene]) -> RowCost | None:
        """Return the size of one window's rows, or None if a unit must not be cut into slices."""
        return RowCost(_USUAL_ROW_BYTES)

    def run(self, unit: OpenUnit) -> TaskOutput[R]:
        placed, output = self.place(unit)
        if not placed:
            return unit.progress.with_scenes(output)
        rows, has_data = self.compute(unit, placed)
        if logged := unit.progress.so_far():
            return logged
        results = np.size(has_data)
        empty = results - int(np.count_nonzero(has_data))
        output = output._replace(rows=rows, results=results, results_without_data=empty)
        return unit.progress.with_scenes(output)

    @abstractmethod
    def compute(self, unit: OpenUnit, placed: Sequence[SceneWindows]) -> tuple[R | None, ArrayLike]:
        """Return the unit's rows, and for each result whether it had a valid pixel.

        `placed` has one scene, unless `grid_mode` is "bands". A task that puts its rows in a
        `FrameLog` returns none here.
        """

    def cost(self, unit: OpenUnit, placed: SceneWindows) -> ReadCost:
        """Return what `compute` would fetch, so that `plan` can price it."""
        scene, window_masks = placed
        order = window_masks.in_block_order(scene.block_shape)
        if reader := unit.period_reader(placed):
            return reader.cost(reader.pieces_of_frames(order))
        return scene.cost(window_masks.rects(order, scene.grid))

    @abstractmethod
    def tabulate(self, units: Sequence[R]) -> Columns:
        """Return the rows of some units as Arrow columns. This runs in the scheduler."""

    @abstractmethod
    def size_bytes(self, rows: R) -> int:
        """Return roughly what one unit's rows will take in a table."""

    def schema_of(self, rows: R) -> "pa.Schema | None":
        """Return the columns of one unit's rows; None if they are the same for every unit."""
        return None


def refuse_statistics(options: TaskOptions) -> None:
    """Raise InputError for the options that only statistics can use."""
    if options.rule == "coverage":
        raise InputError("--rule coverage weights pixels, which only --task stats can use")
    if options.statistics:
        raise InputError("--stats goes with --task stats")
    if options.weights:
        raise InputError("--weights goes with --task stats")
