"""The task behind `plan`, which works out what another task would fetch, and reads no pixels."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.masks.window_masks import clip_rects
from rasterbatch_workers.tasks.base import Task, WindowTask
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows


class Estimate(NamedTuple):
    """What the pixels of one unit would cost, after its objects have been opened."""

    frames: int
    requests: int
    size_bytes: int
    default_gdal_reads: int
    """The reads that a simple script would make if it reopened the raster for each window."""


@dataclass(frozen=True, kw_only=True)
class EstimateTask(Task[Estimate]):
    """Estimates the requests and bytes that the task `priced` would need for a unit."""

    priced: WindowTask[Any]

    @property
    def access(self) -> Literal["pixels", "header", "dataset"]:
        return self.priced.access

    @property
    def needs_crs(self) -> bool:
        return self.priced.needs_crs

    def run(self, unit: OpenUnit) -> TaskOutput[Estimate]:
        placed, output = self.priced.place(unit)
        estimates = [self._estimate(unit, each) for each in placed]
        total = Estimate(*map(sum, zip(*estimates, strict=True))) if placed else None
        return output._replace(rows=total)

    def _estimate(self, unit: OpenUnit, placed: SceneWindows) -> Estimate:
        (scene, window_masks), cost = placed, self.priced.cost(unit, placed)
        passes = len({each.overflight for each in unit.unit.scenes}) or 1
        frames = clip_rects(window_masks.frames, scene.grid)
        # GDAL fetches a window's tiles row by row, and its strips in one go.
        height, width = scene.block_shape
        rows = (frames[:, 1] + frames[:, 3] - 1) // height - frames[:, 1] // height + 1
        default_gdal_reads = int(rows.sum()) if width < scene.grid.width else len(frames)
        return Estimate(
            frames=len(frames),
            requests=cost.requests,
            size_bytes=cost.size_bytes,
            default_gdal_reads=default_gdal_reads * len(scene.layers) * passes,
        )
