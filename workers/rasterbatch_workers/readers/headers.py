"""Telling which whole TIFF files GDAL would describe alike, without opening them.

The files of one field differ from date to date only in their pixels and in where their blocks
lie. tifffile finds the tags; their values are compared as bytes and left to GDAL to interpret.
"""

import hashlib
import io
import logging
import struct
import threading
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GEO_KEYS = (34735, 34736, 34737)
# Which of these a file has decides whether its keys describe the grid or ground control points.
_PLACEMENT = (33550, 33922, 34264)
_BLOCK_OFFSETS, _BLOCK_SIZES = (273, 324), (279, 325)
_REMARKS = (270, 305, 306)  # ImageDescription, Software and DateTime.
_SUB_DIRECTORIES = 330
_FORMS_KEPT = 4

_Excerpt = Callable[[bytes], tuple[bytes, ...]]


class Header(NamedTuple):
    """Keys that are equal where files agree; None where that cannot be told."""

    crs_key: bytes | None = None
    raster_key: bytes | None = None
    """For all that GDAL says of a raster, except where its blocks are."""
    places: NDArray[np.int64] | None = None
    """The offset and size of each block, where there is a `raster_key`."""


class _Key(NamedTuple):
    """How to digest some tags."""

    label: bytes
    excerpt: _Excerpt

    @classmethod
    def of(cls, tags: Iterable[Any], counted: Iterable[Any]) -> "_Key":
        """Cover the byte order, the values of `tags`, and only the lengths of `counted`."""
        tags = list(tags)
        label = [(tag.code, int(tag.dtype), tag.count) for tag in tags]
        label += [(tag.code, 0, tag.count) for tag in counted]
        values = (slice(tag.valueoffset, tag.valueoffset + tag.valuebytecount) for tag in tags)
        return cls(repr(label).encode(), itemgetter(slice(4), *values))

    def digest(self, tiff: bytes) -> bytes:
        return hashlib.blake2b(self.label + b"".join(self.excerpt(tiff)), digest_size=16).digest()


class _Form(NamedTuple):
    """Where the tags are in all files that have the same table of them."""

    table: tuple[bytes, ...]
    excerpt: _Excerpt
    """Takes the table from a file, without the values that stand in it."""
    crs: _Key | None
    raster: _Key | None
    arrays: list[tuple[str, int, int]]
    """Type, length and position of the blocks' offsets and sizes."""

    def header(self, tiff: bytes) -> Header:
        crs_key = self.crs.digest(tiff) if self.crs else None
        if self.raster is None:
            return Header(crs_key)
        places = np.array([np.frombuffer(tiff, *array) for array in self.arrays], np.int64).T
        # libtiff makes up a value for some zeros, and takes others for sparse blocks.
        if places.min() <= 0:
            return Header(crs_key)
        return Header(crs_key, self.raster.digest(tiff), places)


class HeaderReader:
    """Keeps the latest forms, which spare most files the parsing. A worker's threads share it."""

    def __init__(self) -> None:
        self._forms: tuple[_Form, ...] = ()

    def read(self, tiff: bytes) -> Header:
        try:
            for form in self._forms:
                if form.excerpt(tiff) == form.table:
                    return form.header(tiff)
            form = _form_of(tiff)
            self._forms = (form, *self._forms[: _FORMS_KEPT - 1])
            return form.header(tiff)
        except Exception:  # GDAL will say what is wrong with the file, if anything is.
            return Header()


class _Muffler(threading.local):
    """Drops the warnings that tifffile logs for us, since it is GDAL that judges a file."""

    active = False

    def filter(self, _: logging.LogRecord) -> bool:
        return not self.active


_muffler = _Muffler()
logging.getLogger("tifffile").addFilter(_muffler)


def _first_page(tiff: bytes) -> tuple[Any, Any]:
    """Return the first page, and the sizes of the fields in this kind of TIFF."""
    import tifffile

    _muffler.active = True
    try:
        with tifffile.TiffFile(io.BytesIO(tiff), is_ome=False) as file:
            return file.pages.first, file.tiff
    finally:
        _muffler.active = False


def _form_of(tiff: bytes) -> _Form:
    page, sizes = _first_page(tiff)
    tags = sorted(page.tags.values(), key=lambda tag: tag.offset)
    if struct.unpack_from(sizes.tagnoformat, tiff, page.offset) != (len(tags),):
        raise ValueError("tifffile has passed over a tag")
    end = tags[-1].offset + sizes.tagsize
    next_page = slice(end, end + sizes.offsetsize)
    entries = [
        slice(tag.offset, tag.valueoffset if _is_inline(tag, sizes) else tag.offset + sizes.tagsize)
        for tag in tags
    ]
    excerpt = itemgetter(
        slice(2 * sizes.offsetsize), slice(page.offset, tags[0].offset), *entries, next_page
    )
    crs = None
    if geo_keys := _among(tags, _GEO_KEYS):
        crs = _Key.of(geo_keys, _among(tags, _PLACEMENT))
    blocks = [*_among(tags, _BLOCK_OFFSETS), *_among(tags, _BLOCK_SIZES)]
    # A further page may be a mask.
    if any(tiff[next_page]) or _among(tags, [_SUB_DIRECTORIES]) or len(blocks) != 2:
        return _Form(excerpt(tiff), excerpt, crs, None, [])
    raster = _Key.of((t for t in tags if t not in blocks and t.code not in _REMARKS), blocks)
    arrays = [(sizes.byteorder + tag.dataformat[-1], tag.count, tag.valueoffset) for tag in blocks]
    return _Form(excerpt(tiff), excerpt, crs, raster, arrays)


def _is_inline(tag: Any, sizes: Any) -> bool:
    return bool(tag.offset < tag.valueoffset < tag.offset + sizes.tagsize)


def _among(tags: list[Any], codes: Iterable[int]) -> list[Any]:
    return [tag for tag in tags if tag.code in codes]
