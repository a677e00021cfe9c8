"""Guesses about an object of unknown size, from the latest ones of the same asset.

A wrong guess costs a request, and changes no result.
"""

from typing import NamedTuple

from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.gdal import settings

_LARGE_IN_A_ROW = 32


class _Seen(NamedTuple):
    small: bool = False
    """Whether the last object fitted in one GET."""
    large: int = 0
    """How many of the latest were large, with a header that the first read held."""
    header_bytes: int = 0
    """The longest of those headers."""


class SizeHints:
    """A worker's threads share it."""

    def __init__(self) -> None:
        self._by_name: dict[str, _Seen] = {}

    def is_small(self, asset: Asset) -> bool:
        """Return whether to fetch the whole object at once."""
        if asset.size is None:
            return self._by_name.get(asset.name, _Seen()).small
        return 0 < asset.size <= settings.COPY_FIRST_BYTES

    def first_read_bytes(self, asset: Asset) -> int:
        seen = self._by_name.get(asset.name, _Seen())
        if asset.size is None and seen.large >= _LARGE_IN_A_ROW:
            return min(settings.whole_chunks(2 * seen.header_bytes), settings.header_bytes(None))
        return settings.header_bytes(asset.size)

    def saw(self, asset: Asset, size: int, header_bytes: int | None) -> None:
        small, seen = size <= settings.COPY_FIRST_BYTES, self._by_name.get(asset.name, _Seen())
        self._by_name[asset.name] = (
            _Seen(small)
            if small or header_bytes is None
            else _Seen(False, seen.large + 1, max(seen.header_bytes, header_bytes))
        )
