"""Reading a plain GeoTIFF block by block, without GDAL."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.raster import Pixels, RasterMetadata, ReadCost
from rasterbatch_workers.readers.ranges import RangeReader
from rasterbatch_workers.readers.tiff import codecs
from rasterbatch_workers.readers.tiff.assembly import BlockAssembler
from rasterbatch_workers.readers.tiff.layout import Encoding, Locate, NeedsGdal, sparse_value
from rasterbatch_workers.storage.backend import Span

# Rows compress unevenly, so a partial block is fetched with a margin. Too small a margin costs a
# second request, while too large a margin costs only a few kB.
_PARTIAL_MARGIN = 0.04
_PARTIAL_MARGIN_BYTES = 2048
# Thin strips are stacked up to this size, so that they share the Python work of one cell.
_STACK_BYTES = 2**19


class _Piece(NamedTuple):
    """The needed rows `start:stop` of one block, which begins at raster row `top`."""

    top: int
    start: int
    stop: int
    decoded_rows: int
    """The rows to decode: the whole block, or only up to `stop` if `stops_early`."""
    stops_early: bool
    span: Span
    wanted: Span
    """The part of `span`, the block's byte range, that is expected to hold the needed rows."""


class BlockRaster:
    """A Raster that fetches each needed block once, and raises NeedsGdal if in doubt."""

    def __init__(
        self,
        info: RasterMetadata,
        encoding: Encoding,
        locate: Locate,
        ranges: RangeReader,
        *,
        partial_blocks: bool,
        notes: dict[tuple[str, str], str],
    ) -> None:
        self.info, self.version = info, ranges.version
        self._encoding, self._locate, self._ranges, self._notes = encoding, locate, ranges, notes
        # Stopping early skips a block's checksum, but uncompressed blocks have none to skip.
        self._may_stop_early = encoding.compression == "NONE" or (
            partial_blocks and encoding.compression == "DEFLATE"
        )
        height, width = info.block_shape
        self._samples = 1 if encoding.planar else info.bands
        self._row_bytes = width * self._samples * np.dtype(info.dtype).itemsize
        striped = width == info.grid.width
        stack = max(1, _STACK_BYTES // (height * self._row_bytes)) if striped else 1
        self._cell_shape = height * stack, width

    def read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        self._notes["read", self._ranges.uri] = "blocks"
        assembler = BlockAssembler(rects, self._cell_shape)
        return assembler.assemble(self._cells(self._stacks(assembler, bands), bands))

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        stacks = self._stacks(BlockAssembler(rects, self._cell_shape), bands)
        spans = self._ranges.requests([piece.wanted for stack in stacks for piece in stack])
        return ReadCost(len(spans), sum(span.stop - span.start for span in spans))

    def _stacks(self, assembler: BlockAssembler, bands: Sequence[int]) -> list[list[_Piece]]:
        """Return the needed pieces of each plane of each cell, from top to bottom."""
        planes = [band - 1 for band in bands] if self._encoding.planar else [0]
        height = self.info.block_shape[0]
        # A stack may include strips that lie between two windows and that no window needs.
        needed: set[int] = set()
        for rect in assembler.rects:
            needed.update(_block_rows(rect.row_off, rect.row_off + rect.height, height))
        cuts = []
        for (cell_row, col), rows in assembler.rows.items():
            top = cell_row * self._cell_shape[0]
            start, stop = top + rows.start, top + rows.stop
            block_rows = [row for row in _block_rows(start, stop, height) if row in needed]
            cuts += [(start, stop, [(plane, row, col) for row in block_rows]) for plane in planes]
        spans = iter(self._locate([block for _, _, blocks in cuts for block in blocks]))
        return [
            [self._piece(row * height, start, stop, next(spans)) for _, row, _ in blocks]
            for start, stop, blocks in cuts
        ]

    def _piece(self, top: int, start: int, stop: int, span: Span) -> _Piece:
        if span.stop > self.version.size:
            raise NeedsGdal  # The file is cut short.
        stored_rows = min(self.info.block_shape[0], self.info.grid.height - top)
        start, stop = max(0, start - top), min(stored_rows, stop - top)
        if stop == stored_rows or not self._may_stop_early:
            return _Piece(top, start, stop, stored_rows, False, span, span)
        share = stop / stored_rows + _PARTIAL_MARGIN
        guess = int((span.stop - span.start) * share) + _PARTIAL_MARGIN_BYTES
        wanted = Span(span.start, min(span.stop, span.start + guess))
        return _Piece(top, start, stop, stop, True, span, wanted)

    def _cells(self, stacks: list[list[_Piece]], bands: Sequence[int]) -> Iterator[Pixels]:
        fetched = self._ranges.read([piece.wanted for stack in stacks for piece in stack])
        planes = (self._decode(stack, fetched) for stack in stacks)
        samples = [band - 1 for band in bands]
        every_sample = samples == list(range(self.info.bands))
        for plane in planes:
            if not self._encoding.planar:
                yield Pixels(plane if every_sample else np.array([plane[each] for each in samples]))
            elif len(bands) == 1:
                yield Pixels(plane)
            else:
                yield Pixels(np.concatenate([plane, *(next(planes) for _ in bands[1:])]))

    def _decode(self, stack: list[_Piece], fetched: Iterator[memoryview]) -> NDArray[Any]:
        """Return the rows from the first piece to the last, filled in where none is stored."""
        stored, parts = [], []
        for piece, data in zip(stack, fetched, strict=False):
            if piece.span.start < piece.span.stop:
                stored.append(piece)
                parts.append(self._decompress(piece, data))
        dtype, width = self.info.dtype, self.info.block_shape[1]
        raw = parts[0] if len(parts) == 1 else b"".join(parts)
        values = codecs.pixels(raw, self._encoding, dtype, width, self._samples) if parts else None
        first = stack[0].top + stack[0].start
        shape = self._samples, stack[-1].top + stack[-1].stop - first, width
        if values is not None and values.shape == shape:
            return values
        filled = np.full(shape, sparse_value(self.info) if stored != stack else 0, dtype)
        rows = [p.top + row - first for p in stored for row in range(p.start, p.stop)]
        if rows:
            filled[:, rows] = values
        return filled

    def _decompress(self, piece: _Piece, data: memoryview) -> memoryview:
        """Return the decompressed rows of a piece."""
        row_bytes, compression, span = self._row_bytes, self._encoding.compression, piece.span
        try:
            if piece.stops_early:
                raw = codecs.decompress_start(data, compression, piece.stop * row_bytes)
            else:
                raw = codecs.decompress(data, compression, self.info.block_shape[0] * row_bytes)
        except codecs.CorruptBlock:
            detail = f"the block at byte {span.start} is damaged"
            raise ObjectError(self._ranges.uri, Reason.CORRUPT, detail) from None
        if len(raw) >= piece.decoded_rows * row_bytes:
            return raw[piece.start * row_bytes : piece.stop * row_bytes]
        if span.start + len(data) == span.stop:
            raise NeedsGdal
        rest = next(self._ranges.read([Span(span.start + len(data), span.stop)]))
        return self._decompress(piece, memoryview(bytes(data) + rest))


def _block_rows(start: int, stop: int, block_height: int) -> range:
    return range(start // block_height, -(-stop // block_height))
