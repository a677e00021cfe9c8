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
import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.uris import is_vrt
from rasterbatch_workers.gdal import capi
from rasterbatch_workers.readers.tiff import codecs, headers
from rasterbatch_workers.readers.tiff.layout import NeedsGdal
from rasterbatch_workers.readers.tiff.parsing import parsed

_COMPRESSIONS = {8: "DEFLATE", 32946: "DEFLATE", 34925: "LZMA", 50000: "ZSTD"}
"""By the value of the Compression tag, the codecs whose streams can end in a checksum."""
_SEPARATE_PLANES, _REVERSED_BITS = 2, 2
_MASK_PAGE = 4
_MAX_PAGES = 32
_MAX_OPEN_FILES = 16


class DamagedBlock(Exception):
    """A block does not match its checksum. The message gives its file and offset."""


class Checksums:
    """Verifies the checksums of the blocks of one open dataset, each block only once.

    The bytes are read through GDAL's file layer, whose cache still holds what GDAL has just read.
    """

    def __init__(self, dataset: Any, mask_file: str | None = None) -> None:
        self._dataset, self._mask_file = dataset, mask_file
        self._files: dict[str, tuple[_Checker, contextlib.ExitStack]] = {}
        self._sources = _vrt_sources(dataset) if dataset.driver == "VRT" else []
        self._dst_rects = np.array([source.dst_rect for source in self._sources]).reshape(-1, 4)
        self._read_to_end = False

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1][1].close()

    def check(self, rect: PixelWindow, bands: Sequence[int]) -> None:
        """Raise DamagedBlock, or one of GDAL's errors, if a block under `rect` is damaged."""
        dataset = self._dataset
        if dataset.driver == "GTiff":
            self._checker(dataset.name).check(rect, bands)
        elif dataset.driver == "PNG" and not self._read_to_end:
            # A PNG is one stream, and libpng checks its final checksum only at the last row.
            dataset.read(1, window=Window(0, dataset.height - 1, 1, 1))
            self._read_to_end = True
        if self._mask_file:
            self._checker(self._mask_file).check(rect, bands)
        corners, sizes = self._dst_rects[:, :2], self._dst_rects[:, 2:]
        overlaps = (corners < np.add(rect[:2], rect[2:])) & (corners + sizes > rect[:2])
        for source in (self._sources[number] for number in np.flatnonzero(overlaps.all(axis=1))):
            if source.band in bands:
                self._checker(source.path).check(source.source_window(rect), [source.source_band])

    def _checker(self, path: str) -> "_Checker":
        if path not in self._files:
            if len(self._files) >= _MAX_OPEN_FILES:
                self._files.pop(next(iter(self._files)))[1].close()
            with contextlib.ExitStack() as cleanup:
                checker: _Checker
                if is_vrt(path):
                    checker = Checksums(cleanup.enter_context(DatasetReader(path)))
                    cleanup.callback(checker.close)
                else:
                    checker = _Tiff(path, cleanup.enter_context(capi.Handle(path)))
                self._files[path] = checker, cleanup.pop_all()
        return self._files[path][0]


class _Tiff:
    """Verifies the image and mask pages of a TIFF. It does nothing for other formats."""

    def __init__(self, path: str, file: capi.Handle) -> None:
        self._pages: list[_Page] = []
        if file and file.read(4).startswith(headers.SIGNATURES):
            file.seek(0)
            with parsed(file) as tiff:
                image, *others = itertools.islice(tiff.pages, _MAX_PAGES)
                used = [image, *(page for page in others if page.subfiletype == _MASK_PAGE)]
                self._pages = [
                    _Page(path, file, page) for page in used if page.compression in _COMPRESSIONS
                ]

    def check(self, rect: PixelWindow, bands: Sequence[int]) -> None:
        for page in self._pages:
            page.check(rect, bands)


_Checker = Checksums | _Tiff


class _Page:
    """The full-resolution image, or the mask, of one TIFF file."""

    def __init__(self, path: str, file: capi.Handle, page: Any) -> None:
        self._name, self._file = posixpath.basename(path.partition("?")[0]), file
        self._compression = _COMPRESSIONS[page.compression]
        self._reversed = page.fillorder == _REVERSED_BITS
        self._offsets, self._sizes = page.dataoffsets, page.databytecounts
        self._extent = PixelWindow(0, 0, page.imagewidth, page.imagelength)
        self._height = page.tilelength or page.rowsperstrip
        self._width = page.tilewidth or page.imagewidth
        self._planes = page.samplesperpixel if page.planarconfig == _SEPARATE_PLANES else 1
        row_bits = self._width * page.bitspersample * page.samplesperpixel // self._planes
        self._block_bytes = self._height * math.ceil(row_bits / 8)
        self._checked: set[int] = set()

    def check(self, rect: PixelWindow, bands: Sequence[int]) -> None:
        part = rect.intersection(self._extent)
        for block in self._blocks(part, bands) if part.area else ():
            if block not in self._checked and block < len(self._sizes) and self._sizes[block]:
                self._check_block(self._offsets[block], self._sizes[block])
                self._checked.add(block)

    def _blocks(self, rect: PixelWindow, bands: Sequence[int]) -> Iterator[int]:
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
            codecs.decompress(memoryview(data), self._compression, self._block_bytes)
        except (codecs.CorruptBlock, NeedsGdal):
            raise DamagedBlock(f"the block at byte {offset} of {self._name} is damaged") from None


class _VrtSource(NamedTuple):
    """One source of a VRT, with its SrcRect and DstRect as left, top, width and height."""

    band: int
    path: str
    source_band: int
    src_rect: list[float]
    dst_rect: list[float]

    def source_window(self, rect: PixelWindow) -> PixelWindow:
        """Return the source file's window for a VRT rectangle that overlaps `dst_rect`."""
        edges = []
        for axis in (0, 1):
            origin, length = self.dst_rect[axis], self.dst_rect[axis + 2]
            start = max(rect[axis], origin)
            stop = min(rect[axis] + rect[axis + 2], origin + length)
            scale = self.src_rect[axis + 2] / length
            first = math.floor(self.src_rect[axis] + (start - origin) * scale)
            edges.append((first, math.ceil(self.src_rect[axis] + (stop - origin) * scale) - first))
        (left, width), (top, height) = edges
        return PixelWindow(left, top, width, height)


def _vrt_sources(dataset: Any) -> list[_VrtSource]:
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
            src_rect, dst_rect = (
                rectangle(source.find("SrcRect")),
                rectangle(source.find("DstRect")),
            )
            path = posixpath.join(folder, file.text)
            sources.append(_VrtSource(band, path, int(number), src_rect, dst_rect))
    return sources
