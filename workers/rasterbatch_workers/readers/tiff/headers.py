"""Telling which TIFF files GDAL would describe alike, from their first bytes.

The files of one field or tile differ from date to date only in their pixels and in where their
blocks lie. tifffile finds the tags; their values are compared as bytes, and left to GDAL to read.
"""

import hashlib
import itertools
import struct
from collections import deque
from collections.abc import Callable, Container, Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.readers.tiff.parsing import parsed

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GEO_KEYS = (34735, 34736, 34737)
# Which of these a file has decides whether its keys describe the grid or ground control points.
_PLACEMENT = (33550, 33922, 34264)
_BLOCK_OFFSETS, _BLOCK_SIZES = (273, 324), (279, 325)
_REMARKS = (270, 305, 306)  # ImageDescription, Software and DateTime.
_SUB_PAGES = (330,)
_FILL_ORDER, _IMAGE_DEPTH = 266, 32997
_MOST_PAGES = 16

_Excerpt = Callable[[bytes], tuple[bytes, ...]]


class TagDigest(NamedTuple):
    """A way to digest some of a file's tags."""

    label: bytes
    excerpt: _Excerpt
    reach: int

    @classmethod
    def of(cls, tags: Iterable[Any], *, counted: Iterable[Any] = ()) -> "TagDigest":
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


class TagLayout(NamedTuple):
    """Where the tags are in all files that have the same tables of them.

    A key is None where files that agree in it could still differ.
    """

    tables: tuple[bytes, ...]
    excerpt: _Excerpt
    """Takes the tables from a file, without the values that stand in them."""
    fill_order: int | None = None
    is_volume: bool = False
    crs: TagDigest | None = None
    structure: TagDigest | None = None
    """For all that GDAL says of a raster, except where it and its blocks are."""
    whole: TagDigest | None = None
    """For that and where the raster is."""
    arrays: tuple[tuple[str, int], ...] = ()
    """The `struct` format and the position of the blocks' offsets and of their sizes."""
    size_bytes: int | None = None
    """Where the last value of the last page ends."""

    def listed_blocks(self, tiff: bytes) -> NDArray[np.int64] | None:
        """Return the offset and size of each block, where they can be taken at their word."""
        try:
            offsets, sizes = [struct.unpack_from(layout, tiff, at) for layout, at in self.arrays]
        except struct.error:
            return None
        both = offsets + sizes
        # libtiff makes up a value for some zeros, and takes others for sparse blocks.
        if not (len(offsets) == len(sizes) > 0 and 0 < min(both) <= max(both) < len(tiff)):
            return None
        return np.array([offsets, sizes], np.int64).T


class Header(NamedTuple):
    """A file's first bytes, and where its tags are in them."""

    head: bytes
    tag_layout: TagLayout

    @classmethod
    def of(cls, head: bytes) -> "Header":
        for tag_layout in tuple(_latest_layouts):  # A copy, since other threads add to them.
            if tag_layout.excerpt(head) == tag_layout.tables:
                return cls(head, tag_layout)
        try:
            tag_layout = _tag_layout_of(head) if head.startswith(SIGNATURES) else _UNKNOWN
        except Exception:  # GDAL will say what is wrong with the file, if anything is.
            tag_layout = _UNKNOWN
        if tag_layout.tables:
            _latest_layouts.appendleft(tag_layout)
        return cls(head, tag_layout)


_UNKNOWN = TagLayout((), lambda head: ())
_latest_layouts: deque[TagLayout] = deque(maxlen=4)
"""They spare most files the parsing."""


def _tag_layout_of(head: bytes) -> TagLayout:
    with parsed(head) as file:
        pages, sizes = list(itertools.islice(file.pages, _MOST_PAGES)), file.tiff
    fill_order, is_volume = int(pages[0].fillorder), pages[0].imagedepth > 1
    # tifffile passes over the tags whose values are out of reach.
    lengths = (struct.unpack_from(sizes.tagnoformat, head, page.offset)[0] for page in pages)
    if any(length != len(page.tags) for length, page in zip(lengths, pages, strict=True)):
        return _UNKNOWN._replace(fill_order=fill_order, is_volume=is_volume)
    parts = [slice(2 * sizes.offsetsize), *(part for page in pages for part in _table(page, sizes))]
    first, *others = (list(page.tags.values()) for page in pages)
    every = [*first, *itertools.chain(*others)]
    excerpt = itemgetter(*parts)
    tag_layout = TagLayout(excerpt(head), excerpt, fill_order, is_volume)
    if geo_keys := _among(first, _GEO_KEYS):
        tag_layout = tag_layout._replace(
            crs=TagDigest.of(geo_keys, counted=_among(first, _PLACEMENT))
        )
    blocks = [*_among(first, _BLOCK_OFFSETS), *_among(first, _BLOCK_SIZES)]
    # A page that is out of reach may be a mask.
    is_last_page = head[parts[-1]] == bytes(sizes.offsetsize)
    if not is_last_page or _among(every, _SUB_PAGES) or len(blocks) != 2:
        return tag_layout
    counted = _among(every, _BLOCK_OFFSETS + _BLOCK_SIZES)
    told = [tag for tag in every if tag.code not in _BLOCK_OFFSETS + _BLOCK_SIZES + _REMARKS]
    return tag_layout._replace(
        structure=TagDigest.of(
            (t for t in told if t.code not in _GEO_KEYS + _PLACEMENT), counted=counted
        ),
        whole=TagDigest.of(told, counted=counted),
        arrays=tuple(
            (f"{sizes.byteorder}{t.count}{t.dataformat[-1]}", t.valueoffset) for t in blocks
        ),
        size_bytes=max(tag.valueoffset + tag.valuebytecount for tag in every),
    )


def _table(page: Any, sizes: Any) -> list[slice]:
    """Return the parts of a page's table: its length, its entries, and where the next page is."""
    tags = sorted(page.tags.values(), key=lambda tag: tag.offset)
    parts = [slice(page.offset, tags[0].offset)]
    for tag in tags:
        stop = tag.offset + sizes.tagsize
        holds_value = tag.offset < tag.valueoffset < stop
        varies = holds_value and tag.code not in (_FILL_ORDER, _IMAGE_DEPTH)
        parts.append(slice(tag.offset, tag.valueoffset if varies else stop))
    return [*parts, slice(stop, stop + sizes.offsetsize)]


def _among(tags: list[Any], codes: Container[int]) -> list[Any]:
    return [tag for tag in tags if tag.code in codes]
