"""The table of readers. A new format needs a module with one function, and a line here."""

from collections.abc import Callable

from rasterbatch_workers.core.raster import Raster
from rasterbatch_workers.readers.source import Source
from rasterbatch_workers.readers.tiff.reader import open_blocks

READERS: tuple[Callable[[Source], Raster | None], ...] = (open_blocks,)
"""Each returns a raster, or None to leave the object to the next. GDAL reads whatever is left."""


def choose_reader(source: Source) -> Raster:
    """Return the raster of the first reader that accepts the object."""
    for reader in READERS:
        if raster := reader(source):
            return raster
    return source.gdal_level
