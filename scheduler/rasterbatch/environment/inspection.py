"""How one raster is stored, as far as that decides what reading it costs."""

import asyncio
import threading
from typing import Any, TypedDict

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.gdal.threads import GdalThreads
from rasterbatch_workers.readers.gdal_raster import GdalRaster
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.store import Store
from rasterbatch_workers.storage.unit_io import UnitIO


class Structure(TypedDict):
    """The properties of a raster's file that decide what reading it costs."""

    size_bytes: int
    driver: str
    shape: list[int]
    """Bands, rows and columns."""
    dtype: str
    tiled: bool
    block_shape: list[int]
    compression: str
    overviews: int
    header_bytes: int | None
    """The bytes before a TIFF's pixels; None for other formats, or if the IFD comes later."""
    block_reader: bool
    """Whether rasterbatch can fetch and decode its blocks without GDAL."""
    sidecars: list[str]


async def inspect(store: Store, uri: str) -> Structure:
    """Return a raster's structure. This costs one open and one HEAD per possible file."""
    size = (await store.stat(uri)).size
    if settings.vsi_path(uri) is None:
        raise ObjectError(
            uri,
            Reason.UNSUITABLE,
            "GDAL cannot reach it: its store has no driver, it is in a directory bucket, "
            "or its key has ./ or ../ in it",
        )
    if uri.startswith("s3://"):
        await store.connections.s3.access(uri)  # GDAL's thread reads the result from the backend.
    await store.authorize(uri)
    sidecar_uris = await sidecars.existing(store, sidecars.candidates(uri))
    asset = Asset(uri, size=size, sidecars=tuple(filter(sidecars.changes_results, sidecar_uris)))
    unit_io, threads = (
        UnitIO(store, threading.Event(), threading.Semaphore()),
        GdalThreads(1),
    )

    def describe() -> Structure:
        first = settings.header_bytes(size)
        with GdalRaster(asset, {}, unit_io, with_crs=False, first_read_bytes=first) as raster:
            block_reader = raster.encoding() is not None
            return raster.call(
                lambda dataset: _structure(raster, dataset, sidecar_uris, block_reader=block_reader)
            )

    try:
        return await threads.run(describe)
    finally:
        unit_io.stopping.set()
        await asyncio.gather(unit_io.drain(), threads.close(timeout_s=1))


def _structure(
    raster: GdalRaster, dataset: Any, sidecar_uris: tuple[str, ...], *, block_reader: bool
) -> Structure:
    info = raster.info
    rows, columns = info.block_shape
    return Structure(
        size_bytes=raster.version.size,
        driver=dataset.driver,
        shape=[info.bands, info.grid.height, info.grid.width],
        dtype=info.dtype,
        # A square block as wide as the raster could be a tile or a strip, and both read alike.
        tiled=columns != info.grid.width or rows == columns,
        block_shape=[rows, columns],
        compression=dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "NONE"),
        overviews=len(dataset.overviews(1)),
        header_bytes=_header_bytes(dataset),
        block_reader=block_reader,
        sidecars=[redact(uri) for uri in sidecar_uris],
    )


def _header_bytes(dataset: Any) -> int | None:
    if dataset.driver != "GTiff":
        return None
    levels = [None, *range(len(dataset.overviews(1)))]
    offsets = (dataset.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1, ovr=level) for level in levels)
    first = min((int(offset) for offset in offsets if offset), default=0)
    return first if int(dataset.get_tag_item("IFD_OFFSET", "TIFF", 1) or 0) < first else None
