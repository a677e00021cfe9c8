"""Fetching many byte ranges of one object in few requests, ahead of their use."""

import bisect
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

from rasterbatch_workers.core.aio import gather_all
from rasterbatch_workers.core.errors import overwritten
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.storage.backend import Body, Span
from rasterbatch_workers.storage.local import read_file
from rasterbatch_workers.storage.unit_io import UnitIO

# Downloading a gap of this size takes about as much CPU as one more request, and far less time.
MAX_GAP_BYTES = 2**17
PREFETCH_BYTES = 2**23


def coalesce(spans: Iterable[Span], *, max_gap_bytes: int) -> list[Span]:
    """Return sorted, disjoint spans that cover the input, joined across short gaps."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1].stop + max_gap_bytes:
            previous = joined.pop()
            start, stop = previous.start, max(previous.stop, stop)
        joined.append(Span(start, stop))
    return joined


def prefetch_batches(spans: Sequence[Span]) -> Iterator[Sequence[Span]]:
    """Cut `spans`, in order, into the groups that are fetched together."""
    first = total = 0
    for number, span in enumerate(spans):
        total += span.stop - span.start
        if total >= PREFETCH_BYTES or number == len(spans) - 1:
            yield spans[first : number + 1]
            first, total = number + 1, 0


def requests_for(batch: Iterable[Span], head_bytes: int) -> list[Span]:
    """Return the ranges to request, given that the first `head_bytes` are already in memory."""
    missing = (span for span in batch if span.stop > max(head_bytes, span.start))
    return coalesce(missing, max_gap_bytes=MAX_GAP_BYTES)


class RangeReader:
    """Reads byte ranges of one version of one object, whose first bytes are `head`."""

    def __init__(self, uri: str, version: Version, head: bytes, unit_io: UnitIO) -> None:
        self.uri, self.version, self._head, self._unit_io = uri, version, head, unit_io

    def read(self, spans: Sequence[Span]) -> Iterator[memoryview]:
        """Yield the bytes of each span in order, fetching one batch ahead."""
        if len(self._head) == self.version.size or not scheme(self.uri):
            yield from map(self._read_locally, spans)
            return
        started: deque[Iterator[memoryview]] = deque()
        for batch in prefetch_batches(spans):
            requests = requests_for(batch, len(self._head))
            started.append(self._slices(batch, requests, self._start(requests)))
            if len(started) > 1:
                yield from started.popleft()
        for slices in started:
            yield from slices

    def requests(self, spans: Sequence[Span]) -> list[Span]:
        """Return the ranges that `read` would ask a remote store for."""
        groups = prefetch_batches(spans) if scheme(self.uri) else ()
        return [span for batch in groups for span in requests_for(batch, len(self._head))]

    def _start(self, requests: list[Span]) -> Future[list[Body]] | None:
        """Start a whole batch with one call to the event loop, since each call switches threads."""
        read = partial(self._unit_io.store.read, self.uri, etag=self.version.etag)
        return (
            self._unit_io.start(lambda: gather_all([read(span) for span in requests]))
            if requests
            else None
        )

    def _slices(
        self, batch: Sequence[Span], requests: list[Span], fetching: Future[list[Body]] | None
    ) -> Iterator[memoryview]:
        starts = [request.start for request in requests]
        bodies = self._unit_io.result(fetching) if fetching else []
        for start, stop in batch:
            if stop <= max(len(self._head), start):
                yield memoryview(self._head)[start:stop]
            else:
                number = bisect.bisect_right(starts, start) - 1
                data = memoryview(bodies[number].data)
                yield data[start - starts[number] : stop - starts[number]]

    def _read_locally(self, span: Span) -> memoryview:
        if span.stop <= len(self._head):
            return memoryview(self._head)[span.start : span.stop]
        self._unit_io.check()
        body = read_file(self.uri, span)
        if body.etag != self.version.etag:
            raise overwritten(self.uri)
        return memoryview(body.data)
