"""Choosing which key ranges of an ordered listing to request next. This module does no I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from rasterbatch.catalog.listing.keyspace import KeySpace

MAX_REQUESTS_PER_PAGE = 1.6
MAX_OPEN_RANGES = 64
_LOOKAHEAD_FACTOR = 4
_TRAIL_PAGES = 8
_MIN_PAGES_TO_SPLIT = 2


@dataclass(slots=True, eq=False)
class KeyRange:
    """The keys after `after`, up to and including `last`, that are still to be listed."""

    after: str
    last: str | None = None
    """None where the range runs to the end of the listing."""
    token: str | None = None
    """The previous page's continuation token; None at the start or after skipping ahead."""
    pages: float = 0
    """A guess at how many pages the range holds."""
    trail: tuple[str, ...] = ()
    """The boundaries of recent consecutive pages, used to estimate the key span of a page."""

    def holds(self, key: str) -> bool:
        return self.after < key and (self.last is None or key <= self.last)

    def reaches_beyond(self, key: str) -> bool:
        return self.last is None or key < self.last


class RangePlan:
    """Covers a prefix with concurrently listed ranges, and splits them as pages arrive.

    Listing a range takes one request per full page, plus one to reach its end. Ranges are split
    only while `requests + open ranges` stays within MAX_REQUESTS_PER_PAGE times the pages seen. The
    whole listing therefore stays within that factor of a sequential scan, however the keys
    are distributed.
    """

    def __init__(self, prefix: str, skip: Callable[[str], str | None]) -> None:
        """Start with one range that covers every wanted key under `prefix`.

        `skip` maps a key to the key to resume after, or to None if no later key is wanted.
        """
        self._skip = skip
        self._space = KeySpace(prefix)
        self._requests = self._keys = self._pages_seen = 0
        self._page_size = 1
        after = skip("")
        self.open = [] if after is None else [KeyRange(after)]

    def record(self, span: KeyRange, keys: Sequence[str], token: str | None) -> list[KeyRange]:
        """Record a page listed for `span`, and return the ranges to request next."""
        self._count(span, keys, truncated=token is not None)
        reached = max([span.after, *keys[-1:]])
        after = self._skip(reached) if token else None
        self._space.learn(keys)
        if after is None or not span.reaches_beyond(after):
            self.open.remove(span)
            return self._split_largest()
        if keys:
            if span.trail[-1:] != (span.after,):
                # For a range made by a split, count the gap before its first key as part of the
                # page's span.
                span.trail = (span.after if span.trail else keys[0],)
            span.trail = (*span.trail[-_TRAIL_PAGES:], after)
        span.after, span.token = after, token if after == reached else None
        span.pages = self._guess_pages(span)
        return [span, *self._split_largest()]

    def _count(self, span: KeyRange, keys: Sequence[str], *, truncated: bool) -> None:
        self._requests += 1
        self._keys += sum(map(span.holds, keys))
        self._page_size = max(self._page_size, len(keys))
        # A truncated page in the last range implies another page; count it now so that we can split
        # earlier.
        # The first page is exempt, because one page is too little to choose a split point from.
        unseen = truncated and span.last is None and self._requests > 1
        self._pages_seen = math.ceil((self._keys + unseen) / self._page_size)

    def _stride(self, span: KeyRange) -> int:
        """Return the estimated key-space distance that one page covers near `span`."""
        if not span.trail:
            return 1
        distance = self._space.number(span.trail[-1]) - self._space.number(span.trail[0])
        return max(1, distance // (len(span.trail) - 1))

    def _guess_pages(self, span: KeyRange) -> float:
        room = self._space.number(span.last) - self._space.number(span.after)
        stride = self._stride(span)
        # Most of the key space is empty, so cap the estimate at a few times the pages seen.
        return min(room, stride * _LOOKAHEAD_FACTOR * self._pages_seen) / stride

    def _split_largest(self) -> list[KeyRange]:
        allowed = min(MAX_OPEN_RANGES, MAX_REQUESTS_PER_PAGE * self._pages_seen - self._requests)
        added = []
        while self.open and len(self.open) + 1 <= allowed:
            span = max(self.open, key=lambda candidate: candidate.pages)
            if span.pages < _MIN_PAGES_TO_SPLIT:
                break
            if upper := self._halve(span):
                self.open.append(upper)
                added.append(upper)
        return added

    def _halve(self, span: KeyRange) -> KeyRange | None:
        """Shorten `span` to its lower half; return the upper half if it may hold wanted keys."""
        span.pages = min(span.pages, self._guess_pages(span)) / 2
        distance = int(self._stride(span) * Fraction(span.pages))  # Too large for a float.
        middle = self._space.key(self._space.number(span.after) + distance)
        if middle <= span.after or not span.reaches_beyond(middle):
            span.pages = 0
            return None
        after = self._skip(middle)
        upper = None
        if after is not None and span.reaches_beyond(after):
            upper = KeyRange(after, span.last, pages=span.pages, trail=span.trail)
        span.last = middle
        return upper


class EarlyEndTracker:
    """Recovers the keys that a store omitted by wrongly reporting the end of a listing.

    Only a page requested with StartAfter can end wrongly. The keys beyond such an end are therefore
    listed again, from the nearest earlier continuation token.
    """

    def __init__(self) -> None:
        self._gaps: list[KeyRange] = []
        self._tokens: dict[str, str | None] = {"": None}
        self._true_end: str | None = None

    def record(
        self, span: KeyRange, keys: Sequence[str], token: str | None, *, doubtful: bool
    ) -> None:
        """Record a page listed for `span`. Call this before `RangePlan.record` changes `span`."""
        reached = max([span.after, *keys[-1:]])
        if token and keys:
            self._tokens[keys[-1]] = token
        elif doubtful and span.reaches_beyond(reached):
            self._gaps.append(KeyRange(reached, span.last))
        elif not token and not doubtful:
            self._true_end = min(reached, self._true_end or reached)

    def unchecked(self) -> KeyRange | None:
        """Return the range to list again, with its continuation token; None if there is none."""
        gaps = [gap for gap in self._gaps if self._true_end is None or gap.after < self._true_end]
        if not gaps:
            return None
        gaps.sort(key=lambda gap: gap.after)
        after = max(key for key in self._tokens if key <= gaps[0].after)
        return KeyRange(after, gaps[-1].last, self._tokens[after])

    def was_missed(self, key: str) -> bool:
        """Return whether `key` lies beyond a doubtful end, where the first pass did not list it."""
        return any(gap.holds(key) for gap in self._gaps)
