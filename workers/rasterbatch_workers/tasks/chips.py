"""The `chips` task: one georeferenced, masked GeoTIFF per window."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rasterbatch_workers.core.uris import join
from rasterbatch_workers.pixels.scaling import ScaleOffsetNodata
from rasterbatch_workers.pixels.scene import Scene
from rasterbatch_workers.tasks.base import OutputFiles
from rasterbatch_workers.tasks.frame_files import file_stem, name_pattern, store
from rasterbatch_workers.tasks.images import FrameValues
from rasterbatch_workers.tasks.progress import FrameLog
from rasterbatch_workers.tasks.rows import RowBatch, RowTask
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows
from rasterbatch_workers.tasks.window import Frame

_WINDOW_COLUMNS = ("col_off", "row_off", "width", "height")
_WRITES_IN_FLIGHT = 8
# A larger chip is stored before the next one is made, so that waiting chips take little memory.
_LARGEST_WAITING_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class ChipsTask(RowTask):
    """Writes each frame as a file, and describes that file in a row."""

    name: ClassVar = "chips"
    files: ClassVar = OutputFiles(
        folder="chips",
        column="chip",
        name=name_pattern("tif"),
        window_columns=(*_WINDOW_COLUMNS, "count", "valid_fraction"),
    )
    window_ms: ClassVar = 2.0

    @property
    def columns(self) -> tuple[str, ...]:
        return "chip", "size", *_WINDOW_COLUMNS

    def compute(
        self, unit: OpenUnit, placed: Sequence[SceneWindows]
    ) -> tuple[RowBatch | None, list[bool]]:
        scene, window_masks = placed[0]
        log, repeats = FrameLog(unit, placed[0]), Counter[int]()
        writes: deque[Future[Any]] = deque()
        with unit.images(placed[0], log.has_enough) as images, unit.unit_io.computing():
            for row, frame, values in images:
                data, valid = encode(frame, scene, values)
                # The frames of a period arrive in an order that depends on the other fields.
                part = frame.part if self.composite else repeats[row]
                repeat = unit.workspace.windows.repeat_of(row)
                stem = file_stem(frame, repeat, part, of_period=self.composite is not None)
                repeats[row] += 1
                uri = join(self.files_uri or "", f"{stem}.tif")
                most = 0 if len(data) > _LARGEST_WAITING_BYTES else _WRITES_IN_FLIGHT
                write = store(uri, data, unit.unit_io, writes, most) if self.files_uri else None
                whole = window_masks.sizes[np.searchsorted(window_masks.windows, row)]
                counts = {"count": valid, "valid_fraction": min(1.0, valid / max(whole, 1))}
                described = {"chip": uri, "size": len(data), **frame.window.todict(), **counts}
                log.add(row, [described], has_data=valid > 0, write=write)
        for write in writes:
            write.result()
        return None, []


def encode(frame: Frame, scene: Scene, frame_values: FrameValues) -> tuple[bytes, int]:
    """Return a chip and the number of its window's pixels that are valid in every band.

    The bands of one asset keep their type, with scale and offset as tags. Anything else becomes
    float32 physical values with NaN for nodata.
    """
    from rasterbatch_workers.tasks import geotiffs

    scaling: ScaleOffsetNodata | None = None
    nodata: float | None
    if stored := frame_values.as_stored():
        (values, mask), scaling = stored
        nodata = _shared_nodata(scaling, values.dtype)
    else:
        values, mask = frame_values.outputs()
        values, nodata = values.astype(np.float32), math.nan
    assert mask is not None
    if values.dtype.kind == "f":
        mask = mask | np.isnan(values)
    values = np.where(mask, values.dtype.type(nodata or 0), values)
    valid = ~mask.any(axis=0)
    info, plain = scene.layers[0].raster.info, scene.plain_layer()
    points = [
        (col - frame.window.col_off, row - frame.window.row_off, *place)
        for col, row, *place in (info.control_points if scene.grid.transform is None else ())
    ]
    crs = info.control_crs if points else scene.grid.crs
    profile = geotiffs.Profile(crs, values.dtype.name, _band_names(scene), nodata)
    palette = None
    if stored and plain is not None and scene.layers[plain].bands[0] == len(values) == 1:
        palette = scene.layers[plain].raster.info.palette
    if scaling and scaling.rescales:
        count = len(values)
        profile = profile._replace(scales=scaling.scales[:count], offsets=scaling.offsets[:count])
    mask_band = valid if nodata is None and not valid.all() else None
    data = geotiffs.encode(profile, points or frame.transform, values, mask_band, palette)
    return data, int(np.count_nonzero(valid & frame.inside))


def _band_names(scene: Scene) -> tuple[str, ...]:
    """Return each band's description, or else its name in the results."""
    names = [own or name for own, name in zip(scene.descriptions, scene.names, strict=True)]
    # The assets of a scene may all carry one description, which would not tell them apart.
    is_ambiguous = len(scene.layers) > 1 and len(set(names)) < len(names)
    return scene.names if is_ambiguous else tuple(names)


def _shared_nodata(scaling: ScaleOffsetNodata, dtype: np.dtype[Any]) -> float | None:
    """Return a nodata value that suits every band and the data type, or None if there is none."""
    if dtype.kind == "f":
        return math.nan
    nodata, limits = scaling.nodata[0], np.iinfo(dtype)
    usable = (
        nodata is not None
        and len(set(scaling.nodata)) == 1
        and limits.min <= nodata <= limits.max
        and nodata == int(nodata)
        # GDAL writes a larger value with an exponent, and reads back only its first digit.
        and abs(nodata) <= 2**53
    )
    return nodata if usable else None
