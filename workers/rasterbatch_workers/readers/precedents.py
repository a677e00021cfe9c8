"""What GDAL has said of small TIFF files, kept for the next file with the same header."""

import math

from rasterbatch_workers.readers.headers import HeaderReader
from rasterbatch_workers.readers.layout import Encoding, Layout, Locate, block_counts
from rasterbatch_workers.readers.raster import Info, Version

_MOST_KEPT = 2**14


class Precedents:
    """For whole files without sidecars. A worker's threads share it.

    Once full it takes no more, which suits a shuffled order better than forgetting would.
    """

    def __init__(self) -> None:
        self._headers = HeaderReader()
        self._systems: dict[bytes | None, str] = {}
        self._rasters: dict[bytes | None, tuple[Info, Encoding]] = {}

    def crs(self, tiff: bytes) -> str | None:
        """Return the WKT, which takes GDAL three quarters of an open to build."""
        return self._systems.get(self._headers.read(tiff).crs_key)

    def keep_crs(self, tiff: bytes, crs: str) -> None:
        if len(self._systems) < _MOST_KEPT and (key := self._headers.read(tiff).crs_key):
            self._systems[key] = crs

    def layout(self, tiff: bytes, version: Version) -> Layout | None:
        _, key, places = self._headers.read(tiff)
        if places is None or not (known := self._rasters.get(key)):
            return None
        info, encoding = known
        return Layout(info, version, encoding, places.reshape(*block_counts(info, encoding), 2))

    def keep_layout(self, tiff: bytes, info: Info, encoding: Encoding, locate: Locate) -> None:
        _, key, places = self._headers.read(tiff)
        if places is None or len(self._rasters) >= _MOST_KEPT:
            return
        planes, rows, cols = counts = block_counts(info, encoding)
        offset, size = places[-1].tolist()
        # libtiff cuts a large uncompressed strip into blocks that the file does not list.
        as_listed = math.prod(counts) == len(places)
        if as_listed and locate([(planes - 1, rows - 1, cols - 1)]) == [(offset, offset + size)]:
            self._rasters[key] = info, encoding
