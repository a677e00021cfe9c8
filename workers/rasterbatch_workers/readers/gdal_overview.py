"""One overview of an object that GDAL has open."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels, ReadCost, Version
from rasterbatch_workers.readers.gdal_cost import gdal_cost
from rasterbatch_workers.readers.gdal_raster import GdalRaster
from rasterbatch_workers.readers.tiff import layout
from rasterbatch_workers.readers.tiff.headers import Header
from rasterbatch_workers.readers.tiff.layout import Block, Encoding
from rasterbatch_workers.storage.backend import Span

T = TypeVar("T")


class GdalOverview:
    """A Raster that covers the same ground as `full`, and has no georeferencing of its own."""

    def __init__(self, full: GdalRaster, position: int) -> None:
        self._full, self._position = full, position
        self.head, self.remote = full.head, full.remote
        self.info = self.call(
            lambda dataset: full.info._replace(
                grid=GeoBox(dataset.width, dataset.height, None, None),
                block_shape=dataset.block_shapes[0],
                overviews=(),
            )
        )

    @property
    def version(self) -> Version:
        return self._full.version

    def call(self, use: Callable[[Any], T]) -> T:
        return self._full.call(lambda _: use(self._full.overview_dataset(self._position)))

    def read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        return self._full.read(rects, bands, self._position)

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        return gdal_cost(self, rects, bands)

    def encoding(self) -> Encoding | None:
        """Return the encoding if the block reader can find the overview in the object itself."""
        if self._full.asset.sidecars or self._full.encoding() is None:
            return None
        header = self._full.header or Header.of(self.head)
        return self.call(lambda dataset: layout.encoding_of(dataset, self.info, header))

    def locate(self, blocks: Sequence[Block]) -> list[Span]:
        return self.call(lambda dataset: layout.locate(dataset, self.info, blocks))
