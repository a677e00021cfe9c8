"""The objects of a period, each opened only when it is first needed."""

import contextlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from rasterbatch_workers.core.aio import gather_all
from rasterbatch_workers.core.errors import ObjectError, Reason, overwritten
from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.raster import Pixels, Raster, ReadCost, Version
from rasterbatch_workers.core.units import OPEN_OBJECTS, Unit
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.readers.fetching import Fetched
from rasterbatch_workers.readers.opening import Opener
from rasterbatch_workers.storage.unit_io import UnitIO

_HEADER_BYTES = 2**17
_SCENES_AHEAD = 4


def withdrawn_by(unit: Unit, error: ObjectError) -> set[int]:
    """Return the optional scenes that an error shows to be gone."""
    if error.reason not in (Reason.MISSING, Reason.ARCHIVED):
        return set()
    return {
        number
        for number, scene in enumerate(unit.scenes)
        if scene.optional and any(unit.assets[each].uri == error.uri for each in scene.assets)
    }


@dataclass(slots=True)
class _Open:
    raster: Raster
    files: contextlib.ExitStack
    size_bytes: int
    reads: int = 0
    """The reads in progress, during which the object must stay open."""


class PeriodFiles(contextlib.ExitStack):
    """Opens a unit's scenes on its thread. Beyond a limit, the least recently used are closed."""

    def __init__(
        self,
        unit: Unit,
        opener: Opener,
        unit_io: UnitIO,
        *,
        by_gdal: bool,
        memory_bytes: int,
        withdrawn: set[int],
    ) -> None:
        """`withdrawn` holds the optional scenes that are known to be gone, and is added to."""
        super().__init__()
        self._unit, self._opener, self._unit_io, self._by_gdal = unit, opener, unit_io, by_gdal
        self._withdrawn, self._limit_bytes, self._used_bytes = withdrawn, memory_bytes, 0
        self._open: OrderedDict[int, _Open] = OrderedDict()
        self._scenes: dict[int, list[Raster]] = {}
        self._expected: deque[int] = deque()
        self._fetching: dict[int, Future[list[Fetched]]] = {}
        self.versions: list[Version | None] = [None] * len(unit.assets)
        """The version of each asset, kept up to date as objects are opened and read."""
        for number in withdrawn.copy():
            self._withdraw(number)

    def _withdraw(self, number: int) -> None:
        self._withdrawn.add(number)
        for position in self._unit.scenes[number].assets:
            uri = self._unit.assets[position].uri
            self._unit_io.notes["withdrawn", uri], self.versions[position] = uri, None

    def expect(self, scenes: Iterable[int]) -> None:
        """Fetch small objects a little ahead, for scenes that will be needed in this order."""
        self._expected = deque(scenes)
        self._fetch_ahead()

    def _fetch_ahead(self) -> None:
        while self._expected and len(self._fetching) < _SCENES_AHEAD:
            number = self._expected.popleft()
            if not any(number in each for each in (self._scenes, self._fetching, self._withdrawn)):
                self._fetching[number] = self._fetch(self._unit.scenes[number].assets)

    def _fetch(self, positions: Sequence[int]) -> Future[list[Fetched]]:
        fetch = partial(self._opener.fetch, store=self._unit_io.store, by_gdal=self._by_gdal)
        assets = [self._unit.assets[position] for position in positions]
        return self._unit_io.start(lambda: gather_all([fetch(asset) for asset in assets]))

    def rasters(self, number: int) -> list[Raster] | None:
        """Return a scene's rasters, or None if it is optional and gone."""
        if number not in self._scenes and number not in self._withdrawn:
            positions = self._unit.scenes[number].assets
            try:
                if number not in self._fetching:
                    self._fetching[number] = self._fetch(positions)
                fetched = self._unit_io.result(self._fetching.pop(number))
                self._scenes[number] = [
                    _Reopening(self, position, self._open_fetched(position, each).raster)
                    for position, each in zip(positions, fetched, strict=True)
                ]
            except ObjectError as error:
                if number not in withdrawn_by(self._unit, error):
                    raise
                self._withdraw(number)
            self._fetch_ahead()
        return self._scenes.get(number)

    def opened(self, position: int) -> _Open:
        """Return an asset's open raster, opening it again if it has been closed."""
        if position not in self._open:
            return self._open_fetched(position, *self._unit_io.result(self._fetch([position])))
        self._open.move_to_end(position)
        return self._open[position]

    def _open_fetched(self, position: int, fetched: Fetched) -> _Open:
        uri = fetched.asset.uri
        size_bytes = _HEADER_BYTES + sum(len(body.data) for body in fetched.copies.values())
        if not scheme(uri):
            # A local file takes a descriptor, and opening it again costs no request.
            size_bytes = self._limit_bytes // OPEN_OBJECTS
        self._make_room(size_bytes)
        files = self.enter_context(contextlib.ExitStack())
        raster = self._opener.open(fetched, self._unit_io, files, by_gdal=self._by_gdal)
        self.note_version(position, raster.version)
        self._open[position] = _Open(raster, files, size_bytes)
        self._used_bytes += size_bytes
        return self._open[position]

    def _make_room(self, size_bytes: int) -> None:
        while self._used_bytes + size_bytes > self._limit_bytes:
            idle = next((key for key, each in self._open.items() if not each.reads), None)
            if idle is None:
                return
            closed = self._open.pop(idle)
            closed.files.close()
            self._used_bytes -= closed.size_bytes

    def note_version(self, position: int, version: Version) -> None:
        """Raise ObjectError if an object is no longer the one that was first opened."""
        if (known := self.versions[position]) is not None:
            if known._replace(sources=()) != version._replace(sources=()):
                raise overwritten(self._unit.assets[position].uri)
            sources = dict(known.sources) | dict(version.sources)
            version = version._replace(sources=tuple(sorted(sources.items())))
        self.versions[position] = version


class _Reopening:
    """A Raster that holds only metadata, so that its object can be closed between reads."""

    def __init__(self, files: PeriodFiles, position: int, raster: Raster) -> None:
        self._files, self._position, self.info = files, position, raster.info

    @property
    def version(self) -> Version:
        version = self._files.versions[self._position]
        assert version is not None
        return version

    def read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        opened = self._files.opened(self._position)
        opened.reads += 1
        for count, pixels in enumerate(opened.raster.read(rects, bands), 1):
            if count == len(rects):
                opened.reads -= 1
                self._files.note_version(self._position, opened.raster.version)
            yield pixels

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        return self._files.opened(self._position).raster.cost(rects, bands)
