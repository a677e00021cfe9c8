"""Checking the checksums of the TIFF blocks that GDAL has decoded.

libtiff stops decompressing once a block is full. A damaged stream often holds more bytes than its
block, so libtiff never reaches its checksum and returns noise as pixels.
"""

import contextlib
import itertools
import math
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import imagecodecs

from rasterbatch_workers.gdal import library
from rasterbatch_workers.readers import codecs, headers
from rasterbatch_workers.readers.layout import Undecodable
from rasterbatch_workers.readers.raster import Rect
from rasterbatch_workers.readers.tiffs import parsed

_COMPRESSIONS = {8: "DEFLATE", 32946: "DEFLATE", 34925: "LZMA", 50000: "ZSTD"}
"""By the value of the Compression tag, the codecs whose streams can end in a checksum."""
_SEPARATE_PLANES, _REVERSED_BITS = 2, 2
_MASK_PAGE = 4
_MOST_PAGES = 32


class DamagedBlock(Exception):
    """A block does not match its checksum; the message says which."""


class Checksums:
    """Checks each block behind one open dataset once.

    The bytes come through GDAL's own file layer, whose cache still holds what it has just read.
    """

    def __init__(self, dataset: Any, mask_file: str | None, cleanup: contextlib.ExitStack) -> None:
        self._dataset, self._mask_file, self._cleanup = dataset, mask_file, cleanup
        self._files: dict[str, list[_Page]] = {}
        self._sources = _vrt_sources(dataset) if dataset.driver == "VRT" else []

    def check(self, rect: Rect, bands: Sequence[int]) -> None:
        """Raise DamagedBlock unless the blocks and masks under `rect` are sound."""
        dataset = self._dataset
        if dataset.driver == "GTiff":
            self._check_file(dataset.name, rect, bands)
        if self._mask_file:
            self._check_file(self._mask_file, rect, bands)
        for source in self._sources:
            if source.band in bands and (part := source.under(rect)).area:
                self._check_file(source.path, part, [source.source_band])

    def _check_file(self, path: str, rect: Rect, bands: Sequence[int]) -> None:
        if path not in self._files:
            self._files[path] = _pages(path, self._cleanup.enter_context(library.Handle(path)))
        for page in self._files[path]:
            page.check(rect, bands)


class _Page:
    """The full-resolution image, or the mask, of one TIFF file."""

    def __init__(self, path: str, file: library.Handle, page: Any) -> None:
        self._name, self._file = posixpath.basename(path.partition("?")[0]), file
        self._compression = _COMPRESSIONS[page.compression]
        self._reversed = page.fillorder == _REVERSED_BITS
        self._offsets, self._sizes = page.dataoffsets, page.databytecounts
        self._extent = Rect(0, 0, page.imagewidth, page.imagelength)
        self._height = page.tilelength or page.rowsperstrip
        self._width = page.tilewidth or page.imagewidth
        self._planes = page.samplesperpixel if page.planarconfig == _SEPARATE_PLANES else 1
        row_bits = self._width * page.bitspersample * page.samplesperpixel // self._planes
        self._block_bytes = self._height * math.ceil(row_bits / 8)
        self._checked: set[int] = set()

    def check(self, rect: Rect, bands: Sequence[int]) -> None:
        for block in self._blocks(rect.meet(self._extent), bands):
            if block not in self._checked and block < len(self._sizes) and self._sizes[block]:
                self._check_block(self._offsets[block], self._sizes[block])
                self._checked.add(block)

    def _blocks(self, rect: Rect, bands: Sequence[int]) -> Iterator[int]:
        across = math.ceil(self._extent.width / self._width)
        down = math.ceil(self._extent.height / self._height)
        planes = sorted({min(band, self._planes) - 1 for band in bands})
        rows = range(rect.row_off // self._height, -(-(rect.row_off + rect.height) // self._height))
        cols = range(rect.col_off // self._width, -(-(rect.col_off + rect.width) // self._width))
        for plane, row, col in itertools.product(planes, rows, cols):
            yield (plane * down + row) * across + col

    def _check_block(self, offset: int, size_bytes: int) -> None:
        self._file.seek(offset)
        data = self._file.read(size_bytes)
        if self._reversed:
            data = imagecodecs.bitorder_decode(data)
        try:
            codecs.expand(memoryview(data), self._compression, self._block_bytes)
        except (codecs.Garbled, Undecodable):
            raise DamagedBlock(f"the block at byte {offset} of {self._name} is damaged") from None


def _pages(path: str, file: library.Handle) -> list[_Page]:
    """Return the pages of a file that have checksums; none unless it is a TIFF."""
    if not file or not file.read(4).startswith(headers.SIGNATURES):
        return []
    file.seek(0)
    with parsed(file) as tiff:
        image, *others = itertools.islice(tiff.pages, _MOST_PAGES)
        pages = [image, *(page for page in others if page.subfiletype == _MASK_PAGE)]
        return [_Page(path, file, page) for page in pages if page.compression in _COMPRESSIONS]


class _Source(NamedTuple):
    """A part of a file that a VRT shows; rectangles are left, top, width and height."""

    band: int
    path: str
    source_band: int
    taken: list[float]
    shown: list[float]

    def under(self, rect: Rect) -> Rect:
        """Return the pixels of the file that lie under a rectangle of the VRT."""
        edges = []
        for axis in (0, 1):
            origin, length = self.shown[axis], self.shown[axis + 2]
            start = max(rect[axis], origin)
            stop = min(rect[axis] + rect[axis + 2], origin + length)
            if stop <= start:
                return Rect(0, 0, 0, 0)
            scale = self.taken[axis + 2] / length
            first = math.floor(self.taken[axis] + (start - origin) * scale)
            edges.append((first, math.ceil(self.taken[axis] + (stop - origin) * scale) - first))
        (left, width), (top, height) = edges
        return Rect(left, top, width, height)


def _vrt_sources(dataset: Any) -> list[_Source]:
    whole = [0.0, 0.0, dataset.width, dataset.height]

    def rectangle(element: ElementTree.Element | None) -> list[float]:
        names = ("xOff", "yOff", "xSize", "ySize")
        return whole if element is None else [float(element.attrib[name]) for name in names]

    sources = []
    for band in dataset.indexes:
        for xml in dataset.tags(band, ns="vrt_sources").values():
            source = ElementTree.fromstring(xml)
            if (file := source.find("SourceFilename")) is None or not file.text:
                continue
            folder = posixpath.dirname(dataset.name) if file.get("relativeToVRT") == "1" else ""
            number = source.findtext("SourceBand", "1").rpartition(",")[2]
            taken, shown = rectangle(source.find("SrcRect")), rectangle(source.find("DstRect"))
            path = posixpath.join(folder, file.text)
            sources.append(_Source(band, path, int(number), taken, shown))
    return sources
