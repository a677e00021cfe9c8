"""A cache of GDAL's metadata for TIFF files, keyed by a hash of their tags."""

import math
from typing import Generic, TypeVar

from rasterbatch_workers.core.raster import RasterMetadata, Version
from rasterbatch_workers.readers.tiff.headers import Header, TagDigest
from rasterbatch_workers.readers.tiff.layout import Encoding, Layout, Locate, block_counts

T = TypeVar("T")
_MAX_ENTRIES = 2**14


class _DigestMap(Generic[T]):
    """A bounded map from tag digests to values.

    Once full it accepts no new entries. Units arrive shuffled, so eviction would not raise the hit
    rate.
    """

    def __init__(self) -> None:
        self._by_digest: dict[bytes | None, T] = {}

    def get(self, key: TagDigest | None, head: bytes) -> T | None:
        return self._by_digest.get(key.digest(head)) if key else None

    def keep(self, key: TagDigest | None, head: bytes, value: T | None) -> None:
        digest = key.digest(head) if key else None
        if digest and value is not None and len(self._by_digest) < _MAX_ENTRIES:
            self._by_digest[digest] = value


class HeaderCache:
    """Caches metadata by TIFF header, for files without sidecars. A worker's threads share it."""

    def __init__(self) -> None:
        self._crs: _DigestMap[str] = _DigestMap()
        self._rasters: _DigestMap[tuple[RasterMetadata, Encoding]] = _DigestMap()

    def crs(self, header: Header) -> str | None:
        """Return the cached CRS, which takes GDAL longer to build than the open itself."""
        return self._crs.get(header.tag_layout.crs, header.head)

    def keep_crs(self, header: Header, crs: str | None) -> None:
        self._crs.keep(header.tag_layout.crs, header.head, crs)

    def layout(self, header: Header, version: Version) -> Layout | None:
        """Return the layout of a file whose tags match a cached file's, else None."""
        head, tag_layout = header
        known = self._rasters.get(tag_layout.whole, head)
        if known is None or (places := tag_layout.listed_blocks(head)) is None:
            return None
        info, encoding = known
        return Layout(info, version, encoding, places.reshape(*block_counts(info, encoding), 2))

    def keep_layout(
        self, header: Header, info: RasterMetadata, encoding: Encoding, locate: Locate
    ) -> None:
        """Cache a file's metadata and encoding, if GDAL's blocks match those in its tags."""
        head, tag_layout = header
        if tag_layout.whole is None or (places := tag_layout.listed_blocks(head)) is None:
            return
        planes, rows, cols = counts = block_counts(info, encoding)
        offset, size = places[-1].tolist()
        # libtiff cuts a large uncompressed strip into blocks that the file does not list.
        as_listed = math.prod(counts) == len(places)
        if as_listed and locate([(planes - 1, rows - 1, cols - 1)]) == [(offset, offset + size)]:
            self._rasters.keep(tag_layout.whole, head, (info, encoding))
