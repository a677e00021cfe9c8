"""A cache that is limited by the size of its values."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class SizedCache(Generic[T]):
    """Drops the least recently used values beyond a limit. Threads must share it under a lock."""

    def __init__(self, limit: int, *, least: int = 1) -> None:
        """The newest `least` values stay, however large they are."""
        self._limit, self._least, self._used = limit, least, 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> T | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        """Add a value whose key is not in the cache."""
        self._entries[key] = value, size
        self._used += size
        while self._used > self._limit and len(self._entries) > self._least:
            self._used -= self._entries.popitem(last=False)[1][1]
