"""Recognising a CRS that GDAL has built before, which is three quarters of the cost of an open."""

import io
from collections.abc import Hashable

_KEY_TAGS = (34735, 34736, 34737)
# Which of these a file has decides whether its keys describe the grid or ground control points.
_PLACEMENT_TAGS = (33550, 33922, 34264)
_MOST_REMEMBERED = 4096


class KnownCrs:
    """The WKT that GDAL gave for each signature. A worker's threads share it."""

    def __init__(self) -> None:
        self._by_signature: dict[Hashable, str] = {}

    def get(self, signature: Hashable | None) -> str | None:
        return self._by_signature.get(signature)

    def remember(self, signature: Hashable | None, crs: str | None) -> None:
        if signature and crs and len(self._by_signature) < _MOST_REMEMBERED:
            self._by_signature[signature] = crs


def signature(tiff: bytes) -> Hashable | None:
    """Return a value that is equal for whole TIFF files of the same CRS; None if in doubt."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(tiff), is_ome=False) as file:
            tags = file.pages.first.tags
            keys = tuple(tags.valueof(code) for code in _KEY_TAGS)
            placement = tuple(tags[code].count if code in tags else 0 for code in _PLACEMENT_TAGS)
    except Exception:  # GDAL will say what is wrong with the file, if anything is.
        return None
    return (*keys, *placement) if isinstance(keys[0], tuple) else None
