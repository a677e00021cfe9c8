"""What a reader is given: one object, which GDAL opens only if the reader asks for that."""

import contextlib
import functools
from dataclasses import dataclass

from rasterbatch_workers.core.read_options import Reading
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.readers.fetching import Fetched, Fetcher
from rasterbatch_workers.readers.gdal_raster import GdalRaster, NeedsCopy, gdal_finds
from rasterbatch_workers.readers.size_hints import Hunches
from rasterbatch_workers.readers.tiff.header_cache import Precedents
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.retry import NoLogin
from rasterbatch_workers.storage.unit_io import Bridge


@dataclass(frozen=True, slots=True, kw_only=True)
class ReaderContext:
    """What the readers of one worker share."""

    reading: Reading
    fetcher: Fetcher
    size_hints: Hunches
    precedents: Precedents
    with_crs: bool
    """Whether the job needs each raster's CRS."""
    for_user: bool
    """Whether a user's function gets the dataset, which must then hold all its own metadata."""


@dataclass(frozen=True)
class Source:
    """One object on its unit's thread. What is opened for it stays open until `files` closes."""

    fetched: Fetched
    context: ReaderContext
    bridge: Bridge
    files: contextlib.ExitStack

    @functools.cached_property
    def gdal(self) -> GdalRaster:
        """The raster as GDAL opens it, with any sidecars that georeference it."""
        context, bridge, files = self.context, self.bridge, self.files
        asset, copies, _ = self.fetched
        opened = functools.partial(
            GdalRaster,
            with_crs=context.with_crs,
            first_read_bytes=context.size_hints.first_read_bytes(asset),
            precedents=None if context.for_user else context.precedents,
            reading=context.reading,
        )
        try:
            raster = files.enter_context(opened(asset, copies, bridge))
        except NeedsCopy:
            copies = bridge.wait(lambda: context.fetcher.copy_all(asset, bridge.store))
            raster = files.enter_context(opened(asset, copies, bridge))
        if self.lacks_georeferencing(raster) and context.reading.sidecars != "listed":
            known = asset.sidecars or ()
            candidates = filter(sidecars.changes_results, sidecars.candidates(asset.uri))
            if found := existing([uri for uri in candidates if uri not in known], bridge):
                raster.close()
                asset = asset._replace(sidecars=(*known, *found))
                if copies:
                    copies = bridge.wait(lambda: context.fetcher.copy_all(asset, bridge.store))
                raster = files.enter_context(opened(asset, copies, bridge))
        header_bytes = raster.header.form.size_bytes if raster.header else None
        context.size_hints.saw(asset, raster.version.size, header_bytes)
        files.push(lambda failed, *_: None if failed else raster.confirm_version())
        alias = raster.authorization.alias(asset.uri)
        bridge.notes["opened", asset.uri] = how_opened(alias, remote=raster.remote)
        if raster.version.sidecar_etags:
            bridge.notes["sidecars", asset.uri] = "used"
        return raster

    def lacks_georeferencing(self, raster: GdalRaster) -> bool:
        grid = raster.info.grid
        return grid.transform is None or (self.context.with_crs and grid.crs is None)


def existing(uris: list[str], bridge: Bridge) -> tuple[str, ...]:
    """Return the files that exist, from a unit's thread."""
    try:
        return bridge.wait(lambda: sidecars.existing(bridge.store, uris))
    except NoLogin as error:
        if not bridge.store.connections.gdal_may_have_login(error.uri):
            raise
        # GDAL may have a login that we lack, such as one in GDAL_HTTP_HEADERS.
        return tuple(uri for uri in uris if gdal_finds(uri, bridge))


def how_opened(uri: str, *, remote: bool) -> str:
    """Return how the record names an open; `remote` says that GDAL went to the store."""
    if remote and (path := settings.vsi_path(uri)):
        return path.split("/")[1]
    return "copy" if scheme(uri) else "local"
