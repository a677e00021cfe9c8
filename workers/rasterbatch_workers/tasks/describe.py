"""The task behind `manifest build`, which describes an object and reads no pixels."""

import functools
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.tasks.base import Task
from rasterbatch_workers.tasks.unit import OpenUnit

if TYPE_CHECKING:
    from rasterbatch_workers.readers.gdal_overview import GdalOverview
    from rasterbatch_workers.readers.gdal_raster import GdalRaster
    from rasterbatch_workers.readers.tiff.layout import Layout

# Above this, an index would cost more to load than the header requests that it saves.
_MAX_INDEXED_BLOCKS = 2**16


class Description(NamedTuple):
    """What a manifest keeps of an opened object."""

    footprint: bytes | None
    crs: str | None
    layout: bytes | None
    etag: str | None
    sidecars: tuple[str, ...] | None


@dataclass(frozen=True, kw_only=True)
class DescribeTask(Task[Description]):
    """Describes one object, and with `with_index` also records where its blocks are stored."""

    with_index: bool

    labels: ClassVar = "none"

    @property
    def access(self) -> Literal["header"]:
        return "header"

    def run(self, unit: OpenUnit) -> TaskOutput[Description]:
        from rasterbatch_workers.geometry import projection

        raster = unit.gdal_raster
        grid, sidecars = raster.info.grid, raster.asset.sidecars
        stored = _index(raster) if self.with_index and not sidecars else None
        crs, etag = projection.crs_name(grid.crs), raster.version.etag
        return TaskOutput(
            np.empty(0, np.int64), Description(_footprint(grid), crs, stored, etag, sidecars)
        )


@functools.lru_cache(maxsize=4096)
def _footprint(grid: GeoBox) -> bytes | None:
    from rasterbatch_workers.geometry import projection

    shape = projection.footprint(grid)
    return None if shape is None else bytes(shape.wkb)


def _index(raster: "GdalRaster") -> bytes | None:
    """Return the block index of a raster that the block reader can read, with its overviews."""
    from rasterbatch_workers.readers.gdal_overview import GdalOverview

    if (full := _layout(raster)) is None:
        return None
    overviews: list[Layout] = []
    for position in range(len(raster.info.overviews or ())):
        if (overview := _layout(GdalOverview(raster, position))) is None:
            break
        overviews.append(overview)
    return full._replace(overviews=tuple(overviews)).to_bytes()


def _layout(raster: "GdalRaster | GdalOverview") -> "Layout | None":
    from rasterbatch_workers.readers.tiff import layout

    if (encoding := raster.encoding()) is None:
        return None
    counts = layout.block_counts(raster.info, encoding)
    if np.prod(counts) > _MAX_INDEXED_BLOCKS:
        return None
    planes, rows, cols = map(range, counts)
    try:
        spans = raster.locate(list(itertools.product(planes, rows, cols)))
    except layout.NeedsGdal:
        return None
    places = np.array([(start, stop - start) for start, stop in spans]).reshape(*counts, 2)
    return layout.Layout(raster.info, raster.version, encoding, places)
