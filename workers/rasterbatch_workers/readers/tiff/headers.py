"""Hashing TIFF tags, to recognise files for which GDAL would report the same metadata.

The files of one field or tile differ from date to date only in their pixels and block offsets.
tifffile locates the tags. Their values are compared as raw bytes, and only GDAL interprets them. As
in tifffile, a page is one image file directory (IFD).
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
# ModelPixelScale, ModelTiepoint and ModelTransformation. Which of them a file has decides whether
# its GeoKeys describe the grid or ground control points.
_MODEL_TAGS = (33550, 33922, 34264)
_BLOCK_OFFSETS, _BLOCK_SIZES = (273, 324), (279, 325)
_DESCRIPTIVE_TAGS = (270, 305, 306)  # ImageDescription, Software and DateTime.
_SUB_PAGES = (330,)
_FILL_ORDER, _IMAGE_DEPTH = 266, 32997
_MAX_PAGES = 16

_Excerpt = Callable[[bytes], tuple[bytes, ...]]


class TagDigest(NamedTuple):
    """Hashes a chosen set of tags, in any file that has the same TagLayout."""

    label: bytes
    excerpt: _Excerpt
    min_head_bytes: int

    @classmethod
    def of(cls, tags: Iterable[Any], *, counted: Iterable[Any] = ()) -> "TagDigest":
        """Return a digest of the byte order, the values of `tags` and the lengths of `counted`."""
        label, values = [], [slice(2), slice(2, 4)]
        for tag in tags:
            label.append((tag.code, int(tag.dtype), tag.count))
            values.append(slice(tag.valueoffset, tag.valueoffset + tag.valuebytecount))
        label += [(tag.code, 0, tag.count) for tag in counted]
        return cls(repr(label).encode(), itemgetter(*values), max(value.stop for value in values))

    def digest(self, head: bytes) -> bytes | None:
        """Return the hash, or None if some tag values lie beyond the end of `head`."""
        if self.min_head_bytes > len(head):
            return None
        return hashlib.blake2b(self.label + b"".join(self.excerpt(head)), digest_size=16).digest()


class TagLayout(NamedTuple):
    """The byte offsets of tag values, shared by all TIFFs with the same IFD layout.

    A digest is None if two files could have the same hash and still differ in that metadata.
    """

    tables: tuple[bytes, ...]
    excerpt: _Excerpt
    """Extracts a file's IFDs, without their inline values, for comparison with `tables`."""
    fill_order: int | None = None
    is_volume: bool = False
    crs: TagDigest | None = None
    whole: TagDigest | None = None
    """Covers all the tags behind GDAL's metadata, except the offsets and sizes of the blocks."""
    arrays: tuple[tuple[str, int], ...] = ()
    """The `struct` format and the position of the blocks' offsets and of their sizes."""
    size_bytes: int | None = None
    """Where the last value of the last page ends."""

    def listed_blocks(self, tiff: bytes) -> NDArray[np.int64] | None:
        """Return each block's offset and size from the tags, or None if they are unreliable."""
        try:
            offsets, sizes = [struct.unpack_from(layout, tiff, at) for layout, at in self.arrays]
        except struct.error:
            return None
        both = offsets + sizes
        # libtiff replaces some zero offsets and sizes with estimates, and treats others as sparse.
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
"""Recently seen layouts. Most files match one of them, and then need no parsing."""


def _tag_layout_of(head: bytes) -> TagLayout:
    with parsed(head) as file:
        pages, sizes = list(itertools.islice(file.pages, _MAX_PAGES)), file.tiff
    fill_order, is_volume = int(pages[0].fillorder), pages[0].imagedepth > 1
    # tifffile skips tags whose values lie beyond `head`, so compare with each IFD's own count.
    lengths = (struct.unpack_from(sizes.tagnoformat, head, page.offset)[0] for page in pages)
    if any(length != len(page.tags) for length, page in zip(lengths, pages, strict=True)):
        return _UNKNOWN._replace(fill_order=fill_order, is_volume=is_volume)
    parts = [slice(2 * sizes.offsetsize), *(part for page in pages for part in _table(page, sizes))]
    first, *others = (list(page.tags.values()) for page in pages)
    all_tags = [*first, *itertools.chain(*others)]
    excerpt = itemgetter(*parts)
    tag_layout = TagLayout(excerpt(head), excerpt, fill_order, is_volume)
    if geo_keys := _with_codes(first, _GEO_KEYS):
        tag_layout = tag_layout._replace(
            crs=TagDigest.of(geo_keys, counted=_with_codes(first, _MODEL_TAGS))
        )
    blocks = [*_with_codes(first, _BLOCK_OFFSETS), *_with_codes(first, _BLOCK_SIZES)]
    # A further page beyond `head` could be a mask, so the structure would be unknown.
    is_last_page = head[parts[-1]] == bytes(sizes.offsetsize)
    if not is_last_page or _with_codes(all_tags, _SUB_PAGES) or len(blocks) != 2:
        return tag_layout
    counted = _with_codes(all_tags, _BLOCK_OFFSETS + _BLOCK_SIZES)
    hashed = [
        tag for tag in all_tags if tag.code not in _BLOCK_OFFSETS + _BLOCK_SIZES + _DESCRIPTIVE_TAGS
    ]
    return tag_layout._replace(
        whole=TagDigest.of(hashed, counted=counted),
        arrays=tuple(
            (f"{sizes.byteorder}{t.count}{t.dataformat[-1]}", t.valueoffset) for t in blocks
        ),
        size_bytes=max(tag.valueoffset + tag.valuebytecount for tag in all_tags),
    )


def _table(page: Any, sizes: Any) -> list[slice]:
    """Return the slices of a page's IFD: the entry count, the entries and the next IFD offset."""
    tags = sorted(page.tags.values(), key=lambda tag: tag.offset)
    parts = [slice(page.offset, tags[0].offset)]
    for tag in tags:
        stop = tag.offset + sizes.tagsize
        holds_value = tag.offset < tag.valueoffset < stop
        varies = holds_value and tag.code not in (_FILL_ORDER, _IMAGE_DEPTH)
        parts.append(slice(tag.offset, tag.valueoffset if varies else stop))
    return [*parts, slice(stop, stop + sizes.offsetsize)]


def _with_codes(tags: list[Any], codes: Container[int]) -> list[Any]:
    return [tag for tag in tags if tag.code in codes]
