"""The raster of `--weights`, which a worker reads once and shares among its units."""

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import ObjectError, Reason, overwritten
from rasterbatch_workers.core.grid import PixelWindow, cell_shape
from rasterbatch_workers.core.raster import RasterMetadata, Version
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.sized_cache import SizedCache
from rasterbatch_workers.core.steps import FILE_NAME
from rasterbatch_workers.core.units import Asset, Unit
from rasterbatch_workers.pixels.layers import scenes_of
from rasterbatch_workers.pixels.scene import Scene
from rasterbatch_workers.pixels.selection import BandSelection

if TYPE_CHECKING:
    from rasterbatch_workers.tasks.unit import OpenUnit

T = TypeVar("T")
_CELL_PIXELS = 2**20
_ENTRY_BYTES = 512


class _Header(NamedTuple):
    info: RasterMetadata
    version: Version
    sources: dict[str, str | None]
    """The ETag of each object that has supplied weights, by its redacted URI."""


class WeightsCache:
    """What a worker keeps of the weights. The least recently used goes first."""

    def __init__(self, options: ReadOptions) -> None:
        # The job's own search for sidecars has not covered the weights.
        self.read_options = replace(options, sidecars="unmasked", cache=None)
        self.limit_bytes = options.memory_bytes // 8
        self.header: _Header | None = None
        self.making = threading.RLock()
        """Held while something is fetched, so that the dates in flight do not all fetch it."""
        self._lock, self._entries = threading.Lock(), SizedCache[Any](self.limit_bytes)

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Hashable, value: object, size_bytes: int) -> None:
        with self._lock:
            self._entries.put(key, value, size_bytes + _ENTRY_BYTES)


class WeightsRaster:
    """One unit's view of the weights. It opens the object only for what the worker lacks."""

    def __init__(self, uri: str, unit: "OpenUnit") -> None:
        self.uri, self._unit, self.cache = uri, unit, unit.workspace.weights
        self._scene: Scene | None = None
        if (header := self.cache.header) is None:
            with self._turn():
                header = self.cache.header = self.cache.header or self._first_header()
        self._header, self.grid, self.block_shape = (
            header,
            header.info.grid,
            header.info.block_shape,
        )
        unit.progress.sources = header.sources

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        # The holder of the lock may need this unit's core in order to go on.
        if not self.cache.making.acquire(blocking=False):
            with self._unit.unit_io.waiting():
                self.cache.making.acquire()
        try:
            yield
        except ObjectError as error:
            if error.reason is Reason.CHANGED:
                self.cache.header = None
            if error.reason in (Reason.MISSING, Reason.ARCHIVED):
                # The unit's own object is there, and must not be counted as missing.
                detail = f"these weights are {error.reason.value}; check --weights"
                raise ObjectError(self.uri, Reason.UNSUITABLE, detail) from error
            raise
        finally:
            self.cache.making.release()

    def _open(self, *, by_gdal: bool = False) -> Scene:
        from rasterbatch_workers.readers.opening import Opener

        options, unit_io, asset = self.cache.read_options, self._unit.unit_io, Asset(self.uri)
        by_gdal = by_gdal or options.reader == "gdal"
        opener = Opener(options, BandSelection(), with_crs=True, exposes_dataset=False)
        self._unit.held.callback(opener.close)
        fetched = unit_io.wait(lambda: opener.fetch(asset, unit_io.store, by_gdal=by_gdal))
        raster = opener.open(fetched, unit_io, self._unit.held, by_gdal=by_gdal)
        (scene,) = scenes_of(Unit(0, self.uri, (asset,)), [raster], BandSelection(), "bands")
        if scene.grid.crs is None and re.search(FILE_NAME, self.uri):
            detail = "name the variable that holds the weights, as in --weights people.nc::count"
            raise ObjectError(self.uri, Reason.UNSUITABLE, detail)
        if len(scene.names) != 1:
            detail = f"--weights needs a raster of one band, and this has {len(scene.names)}"
            raise ObjectError(self.uri, Reason.UNSUITABLE, detail)
        self._scene = scene
        return scene

    def _first_header(self) -> _Header:
        raster = self._open().layers[0].raster
        version = raster.version._replace(sources=())
        return _Header(raster.info, version, {redact(self.uri): version.etag})

    def kept(self, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """Return something derived from the weights. `make` gives it and its size, once."""
        key = self._header.version, key
        value: T | None = self.cache.get(key)
        if value is None:
            with self._turn():
                if (value := self.cache.get(key)) is None:
                    value, size_bytes = make()
                    self.cache.put(key, value, size_bytes)
        return value

    def read(self, rect: PixelWindow) -> NDArray[Any]:
        """Return the physical values of a rectangle on the grid, with NaN where there is none."""
        height, width = cell_shape(self.block_shape, _CELL_PIXELS)
        tops = range(rect.row_off // height * height, rect.row_off + rect.height, height)
        lefts = range(rect.col_off // width * width, rect.col_off + rect.width, width)
        image, version = np.empty((rect.height, rect.width)), self._header.version

        def paste(cell: PixelWindow, values: NDArray[Any] | None) -> bool:
            if values is not None:
                shared = cell.intersection(rect)
                image[shared.within(rect)] = values[shared.within(cell)]
            return values is not None

        def not_cached(cells: Sequence[PixelWindow]) -> list[PixelWindow]:
            return [cell for cell in cells if not paste(cell, self.cache.get((version, cell)))]

        corners = itertools.product(tops, lefts)
        cells = [PixelWindow(x, y, width, height).intersection(self.grid.rect) for y, x in corners]
        if cells := not_cached(cells):
            with self._turn():
                for cell, values in self._fetch(not_cached(cells)):
                    self.cache.put((version, cell), values, values.nbytes)
                    paste(cell, values)
        return image

    def _fetch(self, cells: list[PixelWindow]) -> Iterator[tuple[PixelWindow, NDArray[Any]]]:
        from rasterbatch_workers.readers.tiff.layout import NeedsGdal

        done = 0
        try:
            for each in self._decode(self._scene or self._open(), cells) if cells else ():
                done += 1
                yield each
        except NeedsGdal:
            yield from self._decode(self._open(by_gdal=True), cells[done:])

    def _decode(
        self, scene: Scene, cells: list[PixelWindow]
    ) -> Iterator[tuple[PixelWindow, NDArray[Any]]]:
        raster = scene.layers[0].raster
        if raster.version._replace(sources=()) != self._header.version:
            raise overwritten(self.uri)
        for cell, stored in zip(cells, scene.read(cells), strict=True):
            values, mask = scene.outputs(scene.physical(stored), None)
            absent = ~np.isfinite(values) if mask is None else mask | ~np.isfinite(values)
            self._header.sources.update(raster.version.sources)
            yield cell, np.where(absent, np.float32("nan"), values)[0]
