"""A local cache of decoded pixels, keyed by each object's version."""

import functools
import io
import json
from collections.abc import Callable, Iterator, Sequence

import diskcache
import numpy as np

from rasterbatch_workers.core.errors import InputError, overwritten
from rasterbatch_workers.core.grid import PixelWindow, cell_shape
from rasterbatch_workers.core.raster import Pixels, Raster, RasterMetadata, ReadCost, Version
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.readers.tiff.assembly import BlockAssembler, Cell
from rasterbatch_workers.readers.tiff.layout import FORMAT_VERSION, info_from_json

_CELL_PIXELS = 2**20
_MAX_LOG_BYTES = 2**23
_PAGE_BYTES = 4096


def open_cache(folder: str, size_bytes: int) -> diskcache.Cache:
    """Return the cache in `folder`, which several processes may share."""
    # diskcache does not count SQLite's write-ahead log, so part of the size is set aside for it.
    log_bytes = min(_MAX_LOG_BYTES, size_bytes // 4)
    try:
        return diskcache.Cache(
            folder,
            size_limit=size_bytes - log_bytes,
            eviction_policy="least-recently-used",
            sqlite_wal_autocheckpoint=max(1, log_bytes // _PAGE_BYTES // 2),
            sqlite_journal_size_limit=log_bytes,
        )
    except OSError as error:
        raise InputError(f"cannot use {folder} as a cache: {error}") from error


class CachedRaster:
    """A Raster that opens the underlying raster only on a cache miss.

    `version` must be the object's current version, just fetched from the store. The cache holds
    decoded cells rather than file bytes, so it works for every format and every reader.
    """

    def __init__(
        self,
        uri: str,
        version: Version,
        cache: diskcache.Cache,
        opener: Callable[[], Raster],
        notes: dict[tuple[str, str], str],
        overview: int | None = None,
        sidecars: int | None = None,
    ) -> None:
        """Only the first `sidecars` of `version` are reported; any other holds overviews."""
        self._uri, self._cache = uri, cache
        self._opener, self._notes = opener, notes
        self._key = json.dumps([FORMAT_VERSION, redact(uri), version, overview])
        self.version = version._replace(sidecar_etags=version.sidecar_etags[:sidecars])
        if stored := cache.get(self._key):
            self.info: RasterMetadata = info_from_json(json.loads(stored))
        else:
            self.info = self._source.info
            cache.set(self._key, json.dumps(self.info))

    @functools.cached_property
    def _source(self) -> Raster:
        source = self._opener()
        if source.version.etag != self.version.etag:
            raise overwritten(self._uri)
        return source

    def read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        shape = cell_shape(self.info.block_shape, _CELL_PIXELS)
        assembler = BlockAssembler(rects, shape)

        def extent(cell: Cell) -> PixelWindow:
            whole = PixelWindow(cell[1] * shape[1], cell[0] * shape[0], shape[1], shape[0])
            return whole.intersection(self.info.grid.rect)

        def cells() -> Iterator[Pixels]:
            keys = {cell: f"{self._key}{list(bands)}{shape}{cell}" for cell in assembler.rows}
            missing = dict.fromkeys(cell for cell, key in keys.items() if key not in self._cache)
            if missing:
                fresh = self._source.read([extent(cell) for cell in missing], bands)
            else:
                self._notes.setdefault(("read", self._uri), "cache")
            for cell, rows in assembler.rows.items():
                if cell in missing:
                    pixels = next(fresh)
                    self._store(keys[cell], pixels)
                elif stored := self._cache.get(keys[cell]):
                    pixels = _from_bytes(stored)
                else:  # The cell was evicted after the check above.
                    pixels = next(self._source.read([extent(cell)], bands))
                wanted = slice(rows.start, rows.stop)
                mask = None if pixels.mask is None else pixels.mask[:, wanted]
                yield Pixels(pixels.values[:, wanted], mask)

        return assembler.assemble(cells())

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        return self._source.cost(rects, bands)

    def _store(self, key: str, pixels: Pixels) -> None:
        self._cache.set(key, _to_bytes(pixels))
        # `set` evicts ten entries at most, which may be smaller than the one that it adds.
        if self._cache.volume() > self._cache.size_limit:
            self._cache.cull()


def _to_bytes(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    for array in pixels:
        if array is not None:
            np.save(buffer, array)
    return buffer.getvalue()


def _from_bytes(data: bytes) -> Pixels:
    buffer = io.BytesIO(data)
    values = np.load(buffer)
    return Pixels(values, np.load(buffer) if buffer.tell() < len(data) else None)
