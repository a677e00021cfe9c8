"""The input of a reader: one object, which is opened with GDAL only on demand."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.readers.fetching import Fetched, Fetcher
from rasterbatch_workers.readers.gdal_overview import GdalOverview
from rasterbatch_workers.readers.gdal_raster import GdalRaster, NeedsCopy, gdal_finds
from rasterbatch_workers.readers.size_hints import SizeHints
from rasterbatch_workers.readers.tiff.header_cache import HeaderCache
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.retry import NoLogin
from rasterbatch_workers.storage.unit_io import UnitIO


@dataclass(frozen=True, slots=True, kw_only=True)
class ReaderContext:
    """What the readers of one worker share."""

    read_options: ReadOptions
    fetcher: Fetcher
    size_hints: SizeHints
    header_cache: HeaderCache
    with_crs: bool
    """Whether the job needs each raster's CRS."""
    exposes_dataset: bool
    """Whether a user's function gets the dataset, which must then hold all its own metadata."""
    needs_full_metadata: Callable[[Asset], bool]
    """Whether the job cannot do without what an older index lacks, such as descriptions."""


@dataclass(frozen=True)
class Source:
    """An object to read on its unit's thread. Opened datasets stay open until `files` closes."""

    fetched: Fetched
    context: ReaderContext
    unit_io: UnitIO
    files: contextlib.ExitStack
    overview: int | None = None
    """The position of the overview to read. It is set only if the raster has listed overviews."""
    full: "Source | None" = None
    """The source of the full resolution, whose open dataset an overview shares."""

    def at(self, overview: int | None) -> "Source":
        return self if overview is None else replace(self, overview=overview, full=self)

    @functools.cached_property
    def gdal(self) -> GdalRaster:
        """The raster as GDAL opens it, with any sidecars that georeference it."""
        if self.full:
            return self.full.gdal
        context, unit_io, files = self.context, self.unit_io, self.files
        asset, copies, _ = self.fetched
        opened = functools.partial(
            GdalRaster,
            with_crs=context.with_crs,
            first_read_bytes=context.size_hints.first_read_bytes(asset),
            header_cache=None if context.exposes_dataset else context.header_cache,
            read_options=context.read_options,
        )
        try:
            raster = files.enter_context(opened(asset, copies, unit_io))
        except NeedsCopy:
            copies = unit_io.wait(lambda: context.fetcher.copy_all(asset, unit_io.store))
            raster = files.enter_context(opened(asset, copies, unit_io))
        if self.lacks_georeferencing(raster) and context.read_options.sidecars != "listed":
            known = asset.sidecars or ()
            candidates = filter(sidecars.changes_results, sidecars.candidates(asset.uri))
            if found := existing([uri for uri in candidates if uri not in known], unit_io):
                raster.close()
                asset = asset._replace(sidecars=(*known, *found))
                if copies:
                    copies = unit_io.wait(lambda: context.fetcher.copy_all(asset, unit_io.store))
                raster = files.enter_context(opened(asset, copies, unit_io))
        header_bytes = raster.header.tag_layout.size_bytes if raster.header else None
        context.size_hints.saw(asset, raster.version.size, header_bytes)
        files.push(lambda failed, *_: None if failed else raster.confirm_version())
        alias = raster.authorization.alias(asset.uri)
        unit_io.notes["opened", asset.uri] = how_opened(alias, remote=raster.remote)
        if raster.version.sidecar_etags:
            unit_io.notes["sidecars", asset.uri] = "used"
        return raster

    @functools.cached_property
    def gdal_level(self) -> GdalRaster | GdalOverview:
        """The wanted overview, or else the full resolution, as GDAL opens it."""
        return self.gdal if self.overview is None else GdalOverview(self.gdal, self.overview)

    def lacks_georeferencing(self, raster: GdalRaster) -> bool:
        grid = raster.info.grid
        return grid.transform is None or (self.context.with_crs and grid.crs is None)


def existing(uris: list[str], unit_io: UnitIO) -> tuple[str, ...]:
    """Return those of `uris` that exist. Call this from a unit's thread."""
    try:
        return unit_io.wait(lambda: sidecars.existing(unit_io.store, uris))
    except NoLogin as error:
        if not unit_io.store.connections.gdal_may_have_login(error.uri):
            raise
        # GDAL may have a login that we lack, such as one in GDAL_HTTP_HEADERS.
        return tuple(uri for uri in uris if gdal_finds(uri, unit_io))


def how_opened(uri: str, *, remote: bool) -> str:
    """Return the key under which the run record counts an open, such as "vsis3" or "copy".

    `remote` says that GDAL read the object from the store itself.
    """
    if remote and (path := settings.vsi_path(uri)):
        return path.split("/")[1]
    return "copy" if scheme(uri) else "local"
