"""Telling which TIFF files GDAL would describe alike, from their first bytes.

The files of one field or tile differ from date to date only in their pixels and in where their
blocks lie. tifffile finds the tags; their values are compared as bytes, and left to GDAL to read.
"""

import hashlib
import io
import itertools
import logging
import struct
import threading
from collections.abc import Callable, Container, Iterable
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
_SUB_PAGES = (330,)
_MOST_PAGES = 16
_FORMS_KEPT = 4

_Excerpt = Callable[[bytes], tuple[bytes, ...]]


class Key(NamedTuple):
    """A way to digest some of a file's tags."""

    label: bytes
    excerpt: _Excerpt
    reach: int

    @classmethod
    def of(cls, tags: Iterable[Any], *, counted: Iterable[Any] = ()) -> "Key":
        """Cover the byte order, the values of `tags`, and only the lengths of `counted`."""
        label, values = [], [slice(2), slice(2, 4)]
        for tag in tags:
            label.append((tag.code, int(tag.dtype), tag.count))
            values.append(slice(tag.valueoffset, tag.valueoffset + tag.valuebytecount))
        label += [(tag.code, 0, tag.count) for tag in counted]
        return cls(repr(label).encode(), itemgetter(*values), max(value.stop for value in values))

    def digest(self, head: bytes) -> bytes | None:
        """Return None where the values reach past `head`."""
        if self.reach > len(head):
            return None
        return hashlib.blake2b(self.label + b"".join(self.excerpt(head)), digest_size=16).digest()


class Form(NamedTuple):
    """Where the tags are in all files that have the same tables of them.

    A key is None where files that agree in it could still differ.
    """

    tables: tuple[bytes, ...]
    excerpt: _Excerpt
    """Takes the tables from a file, without the values that stand in them."""
    crs: Key | None = None
    structure: Key | None = None
    """For all that GDAL says of a raster, except where it and its blocks are."""
    whole: Key | None = None
    """For that and where the raster is."""
    arrays: tuple[tuple[str, int, int], ...] = ()
    """Type, length and position of the blocks' offsets and of their sizes."""
    size_bytes: int | None = None
    """Where the last value of the last page ends."""

    def places(self, tiff: bytes) -> NDArray[np.int64] | None:
        """Return the offset and size of each block, where they can be taken at their word."""
        try:
            places = np.array([np.frombuffer(tiff, *array) for array in self.arrays], np.int64).T
        except ValueError:
            return None
        # libtiff makes up a value for some zeros, and takes others for sparse blocks.
        return places if places.min(initial=1) > 0 else None


_UNKNOWN = Form((), lambda head: ())


class Forms:
    """Keeps the latest forms, which spare most files the parsing. A worker's threads share it."""

    def __init__(self) -> None:
        self._forms: tuple[Form, ...] = ()

    def of(self, head: bytes) -> Form:
        for form in self._forms:
            if form.excerpt(head) == form.tables:
                return form
        if not head.startswith(SIGNATURES):
            return _UNKNOWN
        try:
            form = _form_of(head)
        except Exception:  # GDAL will say what is wrong with the file, if anything is.
            return _UNKNOWN
        self._forms = (form, *self._forms[: _FORMS_KEPT - 1])
        return form


class _Muffler(threading.local):
    """Drops the warnings that tifffile logs for us, since it is GDAL that judges a file."""

    active = False

    def filter(self, _: logging.LogRecord) -> bool:
        return not self.active


_muffler = _Muffler()
logging.getLogger("tifffile").addFilter(_muffler)


def _pages(head: bytes) -> tuple[list[Any], Any]:
    """Return the pages within reach, and the sizes of the fields in this kind of TIFF."""
    import tifffile

    _muffler.active = True
    try:
        with tifffile.TiffFile(io.BytesIO(head), is_ome=False) as file:
            return list(itertools.islice(file.pages, _MOST_PAGES)), file.tiff
    finally:
        _muffler.active = False


def _form_of(head: bytes) -> Form:
    pages, sizes = _pages(head)
    parts = [slice(2 * sizes.offsetsize)]
    for page in pages:
        parts += _table(head, page, sizes)
    first, *others = (list(page.tags.values()) for page in pages)
    every = [*first, *itertools.chain(*others)]
    excerpt = itemgetter(*parts)
    form = Form(excerpt(head), excerpt)
    if geo_keys := _among(first, _GEO_KEYS):
        form = form._replace(crs=Key.of(geo_keys, counted=_among(first, _PLACEMENT)))
    blocks = [*_among(first, _BLOCK_OFFSETS), *_among(first, _BLOCK_SIZES)]
    # A page that is out of reach may be a mask.
    if any(head[parts[-1]]) or _among(every, _SUB_PAGES) or len(blocks) != 2:
        return form
    counted = _among(every, _BLOCK_OFFSETS + _BLOCK_SIZES)
    told = [tag for tag in every if tag.code not in _BLOCK_OFFSETS + _BLOCK_SIZES + _REMARKS]
    return form._replace(
        structure=Key.of(
            (t for t in told if t.code not in _GEO_KEYS + _PLACEMENT), counted=counted
        ),
        whole=Key.of(told, counted=counted),
        arrays=tuple((sizes.byteorder + t.dataformat[-1], t.count, t.valueoffset) for t in blocks),
        size_bytes=max(tag.valueoffset + tag.valuebytecount for tag in every),
    )


def _table(head: bytes, page: Any, sizes: Any) -> list[slice]:
    """Return the parts of a page's table: its length, its entries, and where the next page is."""
    tags = sorted(page.tags.values(), key=lambda tag: tag.offset)
    if struct.unpack_from(sizes.tagnoformat, head, page.offset) != (len(tags),):
        raise ValueError("tifffile has passed over a tag")
    parts = [slice(page.offset, tags[0].offset)]
    for tag in tags:
        stop = tag.offset + sizes.tagsize
        holds_value = tag.offset < tag.valueoffset < stop
        parts.append(slice(tag.offset, tag.valueoffset if holds_value else stop))
    return [*parts, slice(stop, stop + sizes.offsetsize)]


def _among(tags: list[Any], codes: Container[int]) -> list[Any]:
    return [tag for tag in tags if tag.code in codes]
