"""What GDAL has said of TIFF files, kept for the next file with the same tags."""

import math
from typing import Generic, NamedTuple, TypeVar

from rasterbatch_workers.core.raster import RasterMetadata, Version
from rasterbatch_workers.readers.tiff.headers import Header, TagDigest
from rasterbatch_workers.readers.tiff.layout import Encoding, Layout, Locate, block_counts

T = TypeVar("T")
_MOST_KEPT = 2**14


class CachedMetadata(NamedTuple):
    """What takes GDAL longer to find out than the open itself; None where it is not known."""

    crs: str | None = None
    has_mask: bool | None = None


class _Memo(Generic[T]):
    """Once full it takes no more, which suits a shuffled order better than forgetting would."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes | None, T] = {}

    def get(self, key: TagDigest | None, head: bytes) -> T | None:
        return self._by_digest.get(key.digest(head)) if key else None

    def keep(self, key: TagDigest | None, head: bytes, answer: T | None) -> None:
        digest = key.digest(head) if key else None
        if digest and answer is not None and len(self._by_digest) < _MOST_KEPT:
            self._by_digest[digest] = answer


class HeaderCache:
    """For files without sidecars, by their first bytes. A worker's threads share it."""

    def __init__(self) -> None:
        self._systems: _Memo[str] = _Memo()
        self._masks: _Memo[bool] = _Memo()
        self._rasters: _Memo[tuple[RasterMetadata, Encoding]] = _Memo()

    def metadata(self, header: Header) -> CachedMetadata:
        head, tag_layout = header
        return CachedMetadata(
            self._systems.get(tag_layout.crs, head), self._masks.get(tag_layout.structure, head)
        )

    def keep_metadata(self, header: Header, metadata: CachedMetadata) -> None:
        head, tag_layout = header
        self._systems.keep(tag_layout.crs, head, metadata.crs)
        self._masks.keep(tag_layout.structure, head, metadata.has_mask)

    def layout(self, header: Header, version: Version) -> Layout | None:
        """Return all that is needed to read a file without opening it."""
        head, tag_layout = header
        known = self._rasters.get(tag_layout.whole, head)
        if known is None or (places := tag_layout.listed_blocks(head)) is None:
            return None
        info, encoding = known
        return Layout(info, version, encoding, places.reshape(*block_counts(info, encoding), 2))

    def keep_layout(
        self, header: Header, info: RasterMetadata, encoding: Encoding, locate: Locate
    ) -> None:
        head, tag_layout = header
        if tag_layout.whole is None or (places := tag_layout.listed_blocks(head)) is None:
            return
        planes, rows, cols = counts = block_counts(info, encoding)
        offset, size = places[-1].tolist()
        # libtiff cuts a large uncompressed strip into blocks that the file does not list.
        as_listed = math.prod(counts) == len(places)
        if as_listed and locate([(planes - 1, rows - 1, cols - 1)]) == [(offset, offset + size)]:
            self._rasters.keep(tag_layout.whole, head, (info, encoding))
