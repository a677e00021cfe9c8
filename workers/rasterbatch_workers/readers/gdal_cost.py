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
    from rasterbatch_workers.readers.gdal_raster import GdalRaster

# In a COG, this much lies between blocks that GDAL fetches together.
_BLOCK_FRAME_BYTES = 8


def gdal_cost(raster: "GdalRaster", rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
    """Return the cost from the blocks' places in a TIFF, and roughly for any other raster."""
    with contextlib.suppress(NeedsGdal):
        return _tiff_cost(raster, rects, bands)
    # GDAL asks for each stretch of neighbouring blocks, and again for a mask's.
    height, width = raster.info.block_shape
    blocks = len(BlockAssembler(rects, (height, width)).rows)
    share = min(1.0, blocks * height * width / raster.info.grid.rect.area)
    tiled = width < raster.info.grid.width
    stretches = sum(-(-rect.height // height) for rect in rects) if tiled else len(rects)
    requests = min(stretches, blocks) * (2 if raster.info.has_mask else 1)
    return ReadCost(requests, int(raster.version.size * share))


def _tiff_cost(
    raster: "GdalRaster", rects: Sequence[PixelWindow], bands: Sequence[int]
) -> ReadCost:
    """Return what GDAL would fetch, or raise Undecodable where its blocks cannot be located."""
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
    asked = list(gdal_requests(reads, head_bytes=len(raster.head), size_bytes=raster.version.size))
    return ReadCost(len(asked), sum(span.stop - span.start for span in asked))
