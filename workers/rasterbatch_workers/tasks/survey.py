"""Tasks that read no pixels: describing an object for a manifest, and pricing a unit."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rasterio.enums import Interleaving

from rasterbatch_workers.gdal.readahead import gdal_requests
from rasterbatch_workers.geometry import projection
from rasterbatch_workers.geometry.placement import Placement, clip_rects
from rasterbatch_workers.messages import Description, Estimate
from rasterbatch_workers.pixels import alignment
from rasterbatch_workers.pixels.scene import Layer, Scene
from rasterbatch_workers.readers import layout
from rasterbatch_workers.readers.blocks import BlockRaster
from rasterbatch_workers.readers.datasets import GdalRaster
from rasterbatch_workers.readers.layout import Block, Layout, Undecodable
from rasterbatch_workers.readers.mosaic import Mosaic
from rasterbatch_workers.readers.ranges import coalesce
from rasterbatch_workers.readers.raster import Grid, Rect
from rasterbatch_workers.storage.backend import Span

# In a COG, this much lies between blocks that GDAL fetches together.
_BLOCK_FRAME_BYTES = 8
# Above this, an index would cost more to load than the header requests that it saves.
_MAX_INDEXED_BLOCKS = 2**16


@functools.lru_cache(maxsize=4096)
def _footprint(grid: Grid) -> bytes | None:
    shape = projection.footprint(grid)
    return None if shape is None else bytes(shape.wkb)


def describe(raster: GdalRaster, *, index: bool) -> Description:
    grid, sidecars = raster.info.grid, raster.asset.sidecars
    stored = _layout(raster) if index and not sidecars else None
    return Description(
        _footprint(grid), projection.crs_name(grid.crs), stored, raster.version.etag, sidecars
    )


def _layout(raster: GdalRaster) -> bytes | None:
    encoding = raster.encoding()
    if (
        encoding is None
        or np.prod(counts := layout.block_counts(raster.info, encoding)) > _MAX_INDEXED_BLOCKS
    ):
        return None
    planes, rows, cols = map(range, counts)
    try:
        spans = raster.locate(list(itertools.product(planes, rows, cols)))
    except Undecodable:
        return None
    places = np.array([(start, stop - start) for start, stop in spans]).reshape(*counts, 2)
    return Layout(raster.info, raster.version, encoding, places).to_bytes()


class _Cost(NamedTuple):
    requests: int
    size_bytes: int


def estimate(scene: Scene, placement: Placement, rects: Sequence[Rect]) -> Estimate:
    """Return what reading `rects` would cost after the opens, and what a plain script would."""
    costs = [_reading_cost(layer, scene.grid, rects) for layer in scene.layers]
    frames = clip_rects(placement.frames, scene.grid)
    # GDAL fetches a window's tiles row by row, and its strips in one go.
    height, width = scene.block_shape
    rows = (frames[:, 1] + frames[:, 3] - 1) // height - frames[:, 1] // height + 1
    plain_reads = int(rows.sum()) if width < scene.grid.width else len(frames)
    return Estimate(
        frames=len(frames),
        requests=sum(cost.requests for cost in costs),
        size_bytes=sum(cost.size_bytes for cost in costs),
        plain_reads=plain_reads * len(scene.layers),
    )


def _reading_cost(layer: Layer, target: Grid, rects: Sequence[Rect]) -> _Cost:
    raster = layer.raster
    rects = alignment.source_rects(raster.info.grid, target, rects)
    if isinstance(raster, BlockRaster):
        requests = raster.requests(rects, layer.bands)
        return _Cost(len(requests), sum(span.stop - span.start for span in requests))
    if (
        not rects
        or not isinstance(raster, GdalRaster)
        or not raster.remote
        or len(raster.head) == raster.version.size
    ):
        return _Cost(0, 0)
    with contextlib.suppress(Undecodable):
        return _tiff_cost(raster, rects, layer)
    # GDAL asks for each stretch of neighbouring blocks, and again for a mask's.
    height, width = raster.info.block_shape
    blocks = len(Mosaic(rects, (height, width)).rows)
    share = min(1.0, blocks * height * width / raster.info.grid.rect.area)
    tiled = width < raster.info.grid.width
    stretches = sum(-(-rect.height // height) for rect in rects) if tiled else len(rects)
    requests_count = min(stretches, blocks) * (2 if raster.info.has_mask else 1)
    return _Cost(requests_count, int(raster.version.size * share))


def _tiff_cost(raster: GdalRaster, rects: Sequence[Rect], layer: Layer) -> _Cost:
    """Return what GDAL would fetch, or raise Undecodable where its blocks cannot be located."""
    driver, interleave = raster.call(lambda dataset: (dataset.driver, dataset.interleaving))
    if driver != "GTiff" or raster.info.has_mask:
        raise Undecodable
    planes = [band - 1 for band in layer.bands] if interleave is Interleaving.band else [0]
    seen: set[Block] = set()
    reads: list[Span] = []
    for rect in rects:
        cells = Mosaic([rect], raster.info.block_shape).rows
        blocks = list({(plane, *cell) for cell in cells for plane in planes} - seen)
        seen.update(blocks)
        spans = (span for span in raster.locate(blocks) if span.start < span.stop)
        reads += coalesce(spans, max_gap_bytes=_BLOCK_FRAME_BYTES)
    asked = list(gdal_requests(reads, head_bytes=len(raster.head), size_bytes=raster.version.size))
    return _Cost(len(asked), sum(span.stop - span.start for span in asked))
