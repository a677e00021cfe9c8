"""Reading a plain GeoTIFF block by block, without GDAL in the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.readers import codecs
from rasterbatch_workers.readers.layout import Block, Encoding, Undecodable
from rasterbatch_workers.readers.mosaic import Mosaic
from rasterbatch_workers.readers.ranges import RangeReader
from rasterbatch_workers.readers.raster import Info, Pixels, Rect, Version
from rasterbatch_workers.storage.backend import Span

# Rows compress unevenly. Too small a margin costs a second request, too large a few kB.
_PARTIAL_MARGIN = 0.04
_PARTIAL_MARGIN_BYTES = 2048


@dataclass(slots=True, kw_only=True)
class BlockRaster:
    """A Raster that fetches each needed block once. It raises Undecodable rather than guess."""

    info: Info
    version: Version
    encoding: Encoding
    locate: Callable[[Sequence[Block]], list[tuple[int, int]]]
    ranges: RangeReader
    partial_blocks: bool
    notes: list[tuple[str, str]]

    @property
    def _stops_early(self) -> bool:
        # Uncompressed blocks have no checksum to give up.
        compression = self.encoding.compression
        return compression == "NONE" or (self.partial_blocks and compression == "DEFLATE")

    def spans(self, mosaic: Mosaic, bands: Sequence[int]) -> list[tuple[Block, Span, Span]]:
        """Return each needed block with its bytes, and with the part of them to fetch."""
        planes = [band - 1 for band in bands] if self.encoding.planar else [0]
        blocks = [Block(plane, *cell) for cell in mosaic.rows for plane in planes]
        found = []
        for block, (offset, size) in zip(blocks, self.locate(blocks), strict=True):
            wanted = size
            if self._stops_early:
                share = mosaic.rows[block[1:]].stop / self._stored_rows(block) + _PARTIAL_MARGIN
                wanted = min(size, int(size * share) + _PARTIAL_MARGIN_BYTES)
            found.append((block, Span(offset, offset + size), Span(offset, offset + wanted)))
        return found

    def read(self, rects: Sequence[Rect], bands: Sequence[int]) -> Iterator[Pixels]:
        self.notes.append(("read", "blocks"))
        mosaic = Mosaic(rects, self.info.block_shape)
        return mosaic.assemble(self._cells(mosaic, bands))

    def _cells(self, mosaic: Mosaic, bands: Sequence[int]) -> Iterator[Pixels]:
        spans = self.spans(mosaic, bands)
        if any(whole.stop > self.version.size for _, whole, _ in spans):
            raise Undecodable  # The file is cut short.
        fetched = self.ranges.read([wanted for _, _, wanted in spans])
        planes = (
            self._decode(block, whole, data, mosaic.rows[block[1:]])
            for (block, whole, _), data in zip(spans, fetched, strict=True)
        )
        samples = [band - 1 for band in bands]
        every_sample = samples == list(range(self.info.bands))
        for plane in planes:
            if not self.encoding.planar:
                yield Pixels(plane if every_sample else plane[samples])
            elif len(bands) == 1:
                yield Pixels(plane)
            else:
                yield Pixels(np.concatenate([plane, *(next(planes) for _ in bands[1:])]))

    def _stored_rows(self, block: Block) -> int:
        height = self.info.block_shape[0]
        return min(height, self.info.grid.height - block.row * height)

    def _decode(self, block: Block, whole: Span, data: memoryview, rows: range) -> NDArray[Any]:
        info, encoding = self.info, self.encoding
        shape = (*info.block_shape, 1 if encoding.planar else info.bands)
        if whole.start == whole.stop:
            return np.full((shape[2], len(rows), shape[1]), self._sparse_value(), info.dtype)
        checked = None if self._stops_early else self._stored_rows(block)
        try:
            return codecs.decode(data, encoding, info.dtype, shape, rows, checked_rows=checked)
        except codecs.Incomplete:
            if whole.start + len(data) == whole.stop:
                raise
        rest = next(self.ranges.read([Span(whole.start + len(data), whole.stop)]))
        return self._decode(block, whole, memoryview(bytes(data) + rest), rows)

    def _sparse_value(self) -> float:
        nodata = self.info.nodata[0] or 0
        # GDAL fills with the TIFF's own nodata, which a sidecar may have overridden.
        if self.version.sidecar_etags or (nodata % 1 and "int" in self.info.dtype):
            raise Undecodable
        return nodata
