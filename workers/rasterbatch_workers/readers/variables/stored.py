"""Byte ranges of one version of a file, shared by all the units that read its steps."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import partial

from rasterbatch_workers.core.errors import ObjectError, Reason, overwritten
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.readers.ranges import coalesce
from rasterbatch_workers.storage.backend import Body, Span
from rasterbatch_workers.storage.local import read_file
from rasterbatch_workers.storage.unit_io import UnitIO

_HEAD_BYTES = 2**18
_PAGE_BYTES = 2**15
_MAX_PAGES = 128
_MAX_GAP_BYTES = 2**14
_REQUESTS_AT_ONCE = 32


@contextlib.contextmanager
def holding(lock: threading.Lock, unit_io: UnitIO) -> Iterator[None]:
    """Hold a lock whose holder may wait for the network, and free the core while waiting for it."""
    with unit_io.waiting():
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class StoredFile:
    """Each request is charged to the unit that sends it, and fails if the file has changed."""

    def __init__(self, uri: str, unit_io: UnitIO) -> None:
        self.uri, self.remote = uri, bool(scheme(uri))
        self.etag: str | None = None
        (first,) = self._bodies([Span(0, _HEAD_BYTES)], unit_io)
        self.head, self.size, self.etag = first
        self._pages: dict[int, bytes] = {}
        self._page_lock = threading.Lock()

    def at_hand(self, span: Span) -> bytes | None:
        """Return bytes that need no request, or else None."""
        if span.stop <= len(self.head):
            return self.head[span.start : span.stop]
        if not self.remote:
            return self._checked(read_file(self.uri, span), span)
        pages = [self._pages.get(number, b"") for number in _pages_of(span)]
        start = span.start % _PAGE_BYTES
        return b"".join(pages)[start : start + span.stop - span.start] if all(pages) else None

    def read(self, spans: Sequence[Span], unit_io: UnitIO) -> list[bytes]:
        """Return the bytes of each span, fetching neighbours together."""
        found = {span: data for span in spans if (data := self.at_hand(span)) is not None}
        absent = sorted(set(spans) - found.keys(), reverse=True)
        joined = list(coalesce(absent[::-1], max_gap_bytes=_MAX_GAP_BYTES))
        for whole, body in zip(joined, self._bodies(joined, unit_io), strict=True):
            data = self._checked(body, whole)
            while absent and absent[-1].stop <= whole.stop:
                span = absent.pop()
                found[span] = data[span.start - whole.start : span.stop - whole.start]
        return [found[span] for span in spans]

    def read_with_pages(self, spans: Sequence[Span], unit_io: UnitIO) -> list[bytes]:
        """As `read`, but keep the surroundings of short spans, which usually hold more metadata."""
        short = [span for span in spans if span.stop - span.start <= _PAGE_BYTES // 4]
        numbers = sorted({number for span in short for number in _pages_of(span)})
        if 0 < len(numbers) <= _MAX_PAGES // 4:
            with holding(self._page_lock, unit_io):
                absent = [number for number in numbers if number not in self._pages]
                pages = [
                    Span(n * _PAGE_BYTES, min((n + 1) * _PAGE_BYTES, self.size)) for n in absent
                ]
                self._pages.update(zip(absent, self.read(pages, unit_io), strict=True))
                for oldest in list(self._pages)[:-_MAX_PAGES]:
                    del self._pages[oldest]
        return self.read(spans, unit_io)

    def corrupt(self, detail: str) -> ObjectError:
        return ObjectError(self.uri, Reason.CORRUPT, detail)

    def _bodies(self, spans: Sequence[Span], unit_io: UnitIO) -> list[Body]:
        if not self.remote:
            return [read_file(self.uri, span) for span in spans]
        if spans and self.etag and spans[-1].stop > self.size:
            raise self.corrupt("it ends before its data does")
        read = partial(unit_io.store.read, self.uri, etag=self.etag)
        bodies: list[Body] = []
        for first in range(0, len(spans), _REQUESTS_AT_ONCE):
            batch = spans[first : first + _REQUESTS_AT_ONCE]
            bodies += map(unit_io.result, [unit_io.start(partial(read, span)) for span in batch])
        return bodies

    def _checked(self, body: Body, span: Span) -> bytes:
        if body.size != self.size or (body.etag and self.etag and body.etag != self.etag):
            raise overwritten(self.uri)
        if len(body.data) != span.stop - span.start:
            raise self.corrupt("it ends before its data does")
        return body.data


def _pages_of(span: Span) -> range:
    return range(span.start // _PAGE_BYTES, -(-span.stop // _PAGE_BYTES))
