"""Where the blocks of a plain GeoTIFF lie and how they are encoded, as told by GDAL."""

import json
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio.io import DatasetReader
from rasterio.windows import Window

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.raster import RasterMetadata, Version
from rasterbatch_workers.gdal import capi
from rasterbatch_workers.readers.tiff.headers import Header
from rasterbatch_workers.storage.backend import Span

FORMAT_VERSION = 1
_COMPRESSIONS = ("NONE", "DEFLATE", "LZW", "ZSTD")
_KNOWN_STRUCTURE = {"COMPRESSION", "INTERLEAVE", "PREDICTOR", "LAYOUT", "MINISWHITE", "ZLEVEL"}
_KNOWN_STRUCTURE |= {"ZSTD_LEVEL", "OVERVIEW_RESAMPLING"}
_SPLIT_ROWS = 2000


class NeedsGdal(Exception):
    """The block reader may not read this raster correctly, so GDAL must read it instead."""


class Encoding(NamedTuple):
    """How the blocks of a TIFF are compressed and arranged."""

    compression: str
    predictor: int
    byte_order: Literal["<", ">"]
    planar: bool
    """Whether each band has blocks of its own."""


Block = tuple[int, int, int]
"""Plane, row and column."""
Locate = Callable[[Sequence[Block]], list[Span]]


class Layout(NamedTuple):
    """All that is needed to read a raster without opening it."""

    info: RasterMetadata
    version: Version
    encoding: Encoding
    places: NDArray[np.int64]
    """Offset and size by plane, row and column; the size of a sparse block is 0."""
    overviews: "tuple[Layout, ...]" = ()
    """The layouts of the first overviews, or of all."""

    def locate(self, blocks: Sequence[Block]) -> list[Span]:
        places = (self.places[block].tolist() for block in blocks)
        return [Span(offset, offset + size) for offset, size in places]

    def to_bytes(self) -> bytes:
        """Serialise the layout for a manifest's index."""
        header = [FORMAT_VERSION, self.info, self.version, self.encoding, self.places.shape]
        header += [[each.info, each.encoding, each.places.shape] for each in self.overviews]
        places = (each.places.astype("<i8").tobytes() for each in (self, *self.overviews))
        return zlib.compress(b"".join([json.dumps(header).encode(), b"\n", *places]))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Layout | None":
        """Return a stored layout, or None where it is damaged or from a later release."""
        try:
            header, _, places = zlib.decompress(data).partition(b"\n")
            format_version, info, version, encoding, shape, *overviews = _tuples(json.loads(header))
            levels, rest = [], np.frombuffer(places, "<i8")
            for info, encoding, shape in [(info, encoding, shape), *overviews]:  # noqa: B020
                size = math.prod(shape)
                own, rest = rest[:size].reshape(shape), rest[size:]
                levels.append(
                    cls(info_from_json(info), Version(*version), Encoding(*encoding), own)
                )
            layout = levels[0]._replace(overviews=tuple(levels[1:]))
        except (zlib.error, ValueError, TypeError):
            return None
        return layout if format_version == FORMAT_VERSION else None


def info_from_json(value: Any) -> RasterMetadata:
    grid, *rest = _tuples(value)
    return RasterMetadata(GeoBox(*grid), *rest)


def _tuples(values: Any) -> Any:
    return tuple([_tuples(value) if isinstance(value, list) else value for value in values])


def block_counts(info: RasterMetadata, encoding: Encoding) -> tuple[int, int, int]:
    """Return the number of planes, and of rows and columns of blocks."""
    height, width = info.block_shape
    planes = info.bands if encoding.planar else 1
    return planes, -(-info.grid.height // height), -(-info.grid.width // width)


def encoding_of(dataset: DatasetReader, info: RasterMetadata, header: Header) -> Encoding | None:
    """Return the raster's encoding if the block reader supports it, else None."""
    if dataset.driver != "GTiff" or info.has_mask:
        return None
    structure = dataset.tags(ns="IMAGE_STRUCTURE")
    encoding = Encoding(
        structure.get("COMPRESSION", "NONE"),
        int(structure.get("PREDICTOR", 1)),
        "<" if header.head.startswith(b"II") else ">",
        structure.get("INTERLEAVE") == "BAND",
    )
    if (
        not structure.keys() <= _KNOWN_STRUCTURE
        or structure.get("INTERLEAVE", "PIXEL") not in ("PIXEL", "BAND")
        or encoding.compression not in _COMPRESSIONS
        or encoding.predictor not in ((1, 2, 3) if info.dtype.startswith("float") else (1, 2))
        or dataset.get_tag_item("NBITS", "IMAGE_STRUCTURE", 1)
        # GDAL does not report FillOrder (reversed bits). An unknown FillOrder is safe only for
        # compressed data, because decompression would fail on reversed bits.
        or header.tag_layout.fill_order
        not in ((1,) if encoding.compression == "NONE" else (1, None))
    ):
        return None
    # GDAL presents a tall single-strip file as one-row blocks that do not exist in the file.
    if info.block_shape[0] == 1 and info.grid.height > _SPLIT_ROWS:
        last = f"BLOCK_OFFSET_0_{info.grid.height - 1}"
        return encoding if dataset.get_tag_item(last, "TIFF", 1) else None
    return encoding


def sparse_value(info: RasterMetadata) -> float:
    """Return the pixel value of sparse blocks, which the file does not store."""
    nodata = info.nodata[0] or 0
    if nodata % 1 and "int" in info.dtype:
        raise NeedsGdal
    return nodata


def locate(dataset: DatasetReader, info: RasterMetadata, blocks: Sequence[Block]) -> list[Span]:
    """Return the byte range of each block. The range of a sparse block is empty."""
    capi.had_error()
    places = []
    for plane, row, col in blocks:
        offset = int(dataset.get_tag_item(f"BLOCK_OFFSET_{col}_{row}", "TIFF", plane + 1) or 0)
        size = int(dataset.get_tag_item(f"BLOCK_SIZE_{col}_{row}", "TIFF", plane + 1) or 0)
        places.append(Span(offset, offset + size))
    # A failed lookup returns nothing, just like a sparse block, so check for a GDAL error.
    if capi.had_error():
        raise NeedsGdal
    sparse = (block for block, (start, stop) in zip(blocks, places, strict=True) if start == stop)
    if block := next(sparse, None):
        _check_sparse_value(dataset, info, block)
    return places


def _check_sparse_value(dataset: DatasetReader, info: RasterMetadata, block: Block) -> None:
    """Raise NeedsGdal unless GDAL fills a sparse block with the same value as we would.

    GDAL uses the TIFF's own nodata value, even if that is overridden or out of range.
    """
    (plane, row, col), (height, width) = block, info.block_shape
    pixel = dataset.read(plane + 1, window=Window(col * width, row * height, 1, 1))
    if not np.array_equal(pixel, np.full_like(pixel, sparse_value(info)), equal_nan=True):
        raise NeedsGdal
