"""The `stacks` task: one NetCDF file per field, with its pixels over time."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.uris import join, scheme
from rasterbatch_workers.storage.local import write_file
from rasterbatch_workers.tasks import stack_formats
from rasterbatch_workers.tasks.base import OutputFiles, TaskOptions
from rasterbatch_workers.tasks.chips import chip_name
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
        name=re.compile(r"([\w-]+_)?[0-9a-f]{16}\.nc"),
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
                name = chip_name(frame, repeat, frame.part, of_period=False)
                uri = join(self.files_uri or "", name.removesuffix(".tif") + ".nc")
                data = stack_formats.to_netcdf(stack)
                if self.files_uri and scheme(uri):
                    unit_io.result(unit_io.start(partial(unit_io.store.write, uri, data)))
                elif self.files_uri:
                    write_file(Path(uri), data, durable=False)
                steps = len(stack.times)
                valid = int(np.count_nonzero(~np.isnan(stack.pixels).any(axis=1) & frame.inside))
                whole = masks.sizes[np.searchsorted(masks.windows, row)] * steps
                described = {"stack": uri, "size": len(data), "steps": steps}
                counts = {"count": valid, "valid_fraction": min(1.0, valid / max(whole, 1))}
                log.add(row, [described | frame.window.todict() | counts], has_data=valid > 0)
        return None, []
