"""Guesses at the size of an object, from recent objects with the same asset name.

A wrong guess costs a request, and changes no result.
"""

from typing import NamedTuple

from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.gdal import settings

_LARGE_IN_A_ROW = 32


class _RecentSizes(NamedTuple):
    small: bool = False
    """Whether the last object fitted in one GET."""
    large: int = 0
    """The number of consecutive large objects whose header fitted in the first read."""
    header_bytes: int = 0
    """The longest of those headers."""


class SizeHints:
    """Remembers recent object and header sizes by asset name. A worker's threads share it."""

    def __init__(self) -> None:
        self._by_name: dict[str, _RecentSizes] = {}

    def is_small(self, asset: Asset) -> bool:
        """Return whether to fetch the whole object at once."""
        if asset.size is None:
            return self._by_name.get(asset.name, _RecentSizes()).small
        return 0 < asset.size <= settings.COPY_FIRST_BYTES

    def first_read_bytes(self, asset: Asset) -> int:
        """Return how many bytes to request in order to get the header in one read."""
        seen = self._by_name.get(asset.name, _RecentSizes())
        if asset.size is None and seen.large >= _LARGE_IN_A_ROW:
            return min(settings.whole_chunks(2 * seen.header_bytes), settings.header_bytes(None))
        return settings.header_bytes(asset.size)

    def saw(self, asset: Asset, size: int, header_bytes: int | None) -> None:
        """Record an opened object's size, and the size of its header if that is known."""
        small, seen = (
            size <= settings.COPY_FIRST_BYTES,
            self._by_name.get(asset.name, _RecentSizes()),
        )
        self._by_name[asset.name] = (
            _RecentSizes(small)
            if small or header_bytes is None
            else _RecentSizes(False, seen.large + 1, max(seen.header_bytes, header_bytes))
        )
