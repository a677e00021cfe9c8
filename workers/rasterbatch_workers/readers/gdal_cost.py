"""Predicting the requests with which GDAL reads some rectangles of a remote raster."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rasterio.enums import Interleaving

from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.raster import ReadCost
from rasterbatch_workers.gdal.readahead import gdal_requests
from rasterbatch_workers.readers.ranges import coalesce
from rasterbatch_workers.readers.tiff.assembly import BlockAssembler
from rasterbatch_workers.readers.tiff.layout import Block, NeedsGdal
from rasterbatch_workers.storage.backend import Span

if TYPE_CHECKING:
    from rasterbatch_workers.readers.gdal_overview import GdalOverview
    from rasterbatch_workers.readers.gdal_raster import GdalRaster

# A COG has this many bytes between consecutive blocks, which GDAL still fetches together.
_BLOCK_FRAME_BYTES = 8


def gdal_cost(
    raster: "GdalRaster | GdalOverview", rects: Sequence[PixelWindow], bands: Sequence[int]
) -> ReadCost:
    """Predict GDAL's requests, from block offsets for a TIFF and roughly for other rasters."""
    if not rects or not raster.remote or len(raster.head) == raster.version.size:
        return ReadCost(0, 0)
    with contextlib.suppress(NeedsGdal):
        return _tiff_cost(raster, rects, bands)
    # GDAL sends one request per run of adjacent blocks, and as many again for a mask band.
    height, width = raster.info.block_shape
    blocks = len(BlockAssembler(rects, (height, width)).rows)
    share = min(1.0, blocks * height * width / raster.info.grid.rect.area)
    tiled = width < raster.info.grid.width
    block_runs = sum(-(-rect.height // height) for rect in rects) if tiled else len(rects)
    requests = min(block_runs, blocks) * (2 if raster.info.has_mask else 1)
    return ReadCost(requests, int(raster.version.size * share))


def _tiff_cost(
    raster: "GdalRaster | GdalOverview", rects: Sequence[PixelWindow], bands: Sequence[int]
) -> ReadCost:
    """Return what GDAL would fetch, or raise NeedsGdal where its blocks cannot be located."""
    driver, interleave = raster.call(lambda dataset: (dataset.driver, dataset.interleaving))
    if driver != "GTiff" or raster.info.has_mask:
        raise NeedsGdal
    planes = [band - 1 for band in bands] if interleave is Interleaving.band else [0]
    seen: set[Block] = set()
    reads: list[Span] = []
    for rect in rects:
        cells = BlockAssembler([rect], raster.info.block_shape).rows
        blocks = list({(plane, *cell) for cell in cells for plane in planes} - seen)
        seen.update(blocks)
        spans = (span for span in raster.locate(blocks) if span.start < span.stop)
        reads += coalesce(spans, max_gap_bytes=_BLOCK_FRAME_BYTES)
    requests = list(
        gdal_requests(reads, head_bytes=len(raster.head), size_bytes=raster.version.size)
    )
    return ReadCost(len(requests), sum(span.stop - span.start for span in requests))
