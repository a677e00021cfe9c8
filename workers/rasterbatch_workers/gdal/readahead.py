"""Predicts the requests that GDAL's network drivers would make for a series of reads."""

from collections.abc import Iterable, Iterator

from rasterbatch_workers.gdal.settings import CHUNK_BYTES
from rasterbatch_workers.storage.backend import Span

_MOST_CHUNKS_AHEAD = 128


def gdal_requests(reads: Iterable[Span], *, head_bytes: int, size_bytes: int) -> Iterator[Span]:
    """Yield the ranges that GDAL would request, if it has cached the first `head_bytes`.

    This follows GDAL's VSICurlHandle::Read, which requests whole chunks. The number of chunks
    doubles whenever a request starts where the previous request ended.
    """
    cached = set(range(head_bytes // CHUNK_BYTES))
    count, last_stop = 1, -1
    for read in reads:
        stop = -(-read.stop // CHUNK_BYTES)
        for first in range(read.start // CHUNK_BYTES, stop):
            if first in cached:
                continue
            if first != last_stop:
                count = 1
            elif count < _MOST_CHUNKS_AHEAD:
                count *= 2
            count = max(count, stop - first)
            count = next((ahead for ahead in range(count) if first + ahead in cached), count)
            last_stop = first + count
            cached.update(range(first, last_stop))
            yield Span(first * CHUNK_BYTES, min(size_bytes, last_stop * CHUNK_BYTES))
