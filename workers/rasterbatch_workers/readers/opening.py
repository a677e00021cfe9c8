"""Opening the objects of a job: `fetch` on the event loop, then `open` on the unit's thread."""

import contextlib
import threading
from functools import partial
from typing import TYPE_CHECKING, Any

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.raster import Raster
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.steps import Step
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.pixels.scaling import lacks_nodata
from rasterbatch_workers.pixels.selection import BandSelection
from rasterbatch_workers.readers.fetching import OWN_CLIENT, Fetched, Fetcher
from rasterbatch_workers.readers.registry import choose_reader
from rasterbatch_workers.readers.size_hints import SizeHints
from rasterbatch_workers.readers.source import ReaderContext, Source, existing
from rasterbatch_workers.readers.tiff import headers
from rasterbatch_workers.readers.tiff.header_cache import HeaderCache
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.local import read_if_small
from rasterbatch_workers.storage.store import Store
from rasterbatch_workers.storage.unit_io import UnitIO

if TYPE_CHECKING:
    from rasterbatch_workers.readers.variables.reader import StepReader


class Opener:
    """Opens each object from the cache, with one of the readers, or with GDAL alone."""

    def __init__(
        self,
        read_options: ReadOptions,
        band_selection: BandSelection,
        *,
        with_crs: bool,
        exposes_dataset: bool,
    ) -> None:
        """`exposes_dataset` says that a user's function gets the rasterio dataset itself."""
        self._read_options, self._band_selection = read_options, band_selection
        size_hints = SizeHints()
        self._fetcher = Fetcher(read_options, size_hints, exposes_dataset=exposes_dataset)
        self._context = ReaderContext(
            read_options=read_options,
            fetcher=self._fetcher,
            size_hints=size_hints,
            header_cache=HeaderCache(),
            with_crs=with_crs or bool(read_options.cache),
            exposes_dataset=exposes_dataset,
        )
        self._has_probed: bool | None = None if read_options.sidecars == "unmasked" else False
        """Whether any object needed a sidecar probe after opening; None before the first open."""
        self._steps: StepReader | None = None
        self._steps_lock = threading.Lock()
        self._cache: Any = None
        if read_options.cache:
            from rasterbatch_workers.readers.cache import open_cache

            self._cache = open_cache(read_options.cache, read_options.cache_bytes)

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()
        if self._cache is not None:
            self._cache.close()

    async def fetch(self, asset: Asset, store: Store, *, by_gdal: bool) -> Fetched:
        if Step.parse(asset.uri):
            return Fetched(asset, {})
        return await self._fetcher.fetch(asset, store, by_gdal=by_gdal)

    def in_memory(self, fetched: Fetched) -> bool:
        """Return whether an asset can be expected to open and read without the network."""
        return bool(fetched.copies) and self._has_probed is False

    def open(
        self, fetched: Fetched, unit_io: UnitIO, files: contextlib.ExitStack, *, by_gdal: bool
    ) -> Raster:
        """Return the raster, which stays usable until `files` closes."""
        if step := Step.parse(fetched.asset.uri):
            return self._open_step(step, unit_io, files)
        raster = self._open_through_cache(fetched, unit_io, files, by_gdal)
        probed = self._probe(fetched, raster, unit_io, by_gdal)
        return self._open_through_cache(probed, unit_io, files, by_gdal) if probed else raster

    def _open_step(self, step: Step, unit_io: UnitIO, files: contextlib.ExitStack) -> Raster:
        from rasterbatch_workers.readers.variables.reader import StepReader

        if self._context.exposes_dataset:
            detail = "a step of a variable is no rasterio dataset; write a function of one window"
            raise ObjectError(step.uri, Reason.UNSUITABLE, detail)
        with self._steps_lock:
            self._steps = self._steps or StepReader(self._read_options)
        return self._steps.open(step, unit_io, files)

    def _probe(
        self, fetched: Fetched, raster: Raster, unit_io: UnitIO, by_gdal: bool
    ) -> Fetched | None:
        """Look for sidecars of an open raster that has no nodata value or mask of its own.

        Return the asset fetched again with those sidecars, or None if there are none to add.
        """
        asset = fetched.asset
        if self._read_options.sidecars != "unmasked":
            return None
        needs_probe = (
            asset.sidecars is None
            and not raster.version.sidecar_etags
            and not self._band_selection.only_in_condition(asset.name)
            and lacks_nodata(raster.info, asset, self._band_selection)
        )
        self._has_probed = self._has_probed or needs_probe
        if not needs_probe or not (found := existing(sidecars.overriding(asset.uri), unit_io)):
            return None
        asset = asset._replace(sidecars=found, layout=None)
        return unit_io.wait(lambda: self._fetcher.prefetch(asset, unit_io.store, by_gdal))

    def _open_through_cache(
        self, fetched: Fetched, unit_io: UnitIO, files: contextlib.ExitStack, by_gdal: bool
    ) -> Raster:
        opener = partial(self._open, fetched, unit_io, files, by_gdal)
        if fetched.current is None:
            return opener()
        from rasterbatch_workers.readers.cache import CachedRaster

        return CachedRaster(fetched.asset.uri, fetched.current, self._cache, opener, unit_io.notes)

    def _open(
        self, fetched: Fetched, unit_io: UnitIO, files: contextlib.ExitStack, by_gdal: bool
    ) -> Raster:
        uri = fetched.asset.uri
        if by_gdal or scheme(uri) not in ("", *OWN_CLIENT):
            return Source(fetched, self._context, unit_io, files).gdal
        if not scheme(uri) and not fetched.asset.sidecars:
            fetched = _with_local_copy(fetched)
        return choose_reader(Source(fetched, self._context, unit_io, files))


def _with_local_copy(fetched: Fetched) -> Fetched:
    uri = fetched.asset.uri
    body = read_if_small(uri, settings.COPY_FIRST_BYTES)
    # Other formats may need the files beside them.
    is_tiff = body and body.data.startswith(headers.SIGNATURES)
    return fetched._replace(copies={uri: body}) if body and is_tiff else fetched
