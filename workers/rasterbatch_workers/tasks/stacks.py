"""The `stacks` task: one NetCDF file per field, with its pixels over time."""

import importlib.util
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.uris import join
from rasterbatch_workers.tasks import stack_formats
from rasterbatch_workers.tasks.base import OutputFiles, TaskOptions
from rasterbatch_workers.tasks.frame_files import file_stem, name_pattern, store
from rasterbatch_workers.tasks.progress import FrameLog
from rasterbatch_workers.tasks.rows import RowTask
from rasterbatch_workers.tasks.series import stacks_of
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows

_SHAPE_COLUMNS = ("steps", "col_off", "row_off", "width", "height")


@dataclass(frozen=True, kw_only=True)
class StacksTask(RowTask):
    """Writes each field's stack as a file, and describes that file in a row."""

    name: ClassVar = "stacks"
    files: ClassVar = OutputFiles(
        folder="stacks",
        column="stack",
        name=name_pattern("nc"),
        window_columns=(*_SHAPE_COLUMNS, "count", "valid_fraction"),
    )
    spans_periods: ClassVar = True
    window_ms: ClassVar = 10.0

    @classmethod
    def from_options(cls, options: TaskOptions) -> Self:
        if not all(map(importlib.util.find_spec, ("netCDF4", "xarray"))):
            raise InputError("stacks need netCDF4 and xarray; install rasterbatch[xarray]")
        return super().from_options(options)

    @property
    def columns(self) -> tuple[str, ...]:
        return "stack", "size", *_SHAPE_COLUMNS

    def load(self) -> None:
        super().load()
        stack_formats.netcdf()

    def compute(self, unit: OpenUnit, placed: Sequence[SceneWindows]) -> tuple[None, list[bool]]:
        log, masks, unit_io = FrameLog(unit, placed[0]), placed[0].window_masks, unit.unit_io
        with stacks_of(unit, placed[0], self.steps) as stacks:
            for row, stack in stacks:
                frame, repeat = stack.frame, unit.workspace.windows.repeat_of(row)
                stem = file_stem(frame, repeat, frame.part, of_period=False)
                uri = join(self.files_uri or "", f"{stem}.nc")
                data = stack_formats.to_netcdf(stack)
                if self.files_uri:
                    store(uri, data, unit_io, deque(), most_in_flight=0)
                steps = len(stack.times)
                valid = int(np.count_nonzero(~np.isnan(stack.pixels).any(axis=1) & frame.inside))
                whole = masks.sizes[np.searchsorted(masks.windows, row)] * steps
                described = {"stack": uri, "size": len(data), "steps": steps}
                counts = {"count": valid, "valid_fraction": min(1.0, valid / max(whole, 1))}
                log.add(row, [described | frame.window.todict() | counts], has_data=valid > 0)
        return None, []
