"""Opening the objects of a job: `fetch` on the event loop, then `open` on the unit's thread."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.raster import Raster
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.steps import Step
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.pixels.resampled import ResampledRaster
from rasterbatch_workers.pixels.resolution import resampling_of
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

Levels = Callable[[int | None], Raster]
"""Opens one overview of an object, or with None its full resolution."""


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
        self._fetcher = Fetcher(
            read_options,
            size_hints,
            exposes_dataset=exposes_dataset,
            reads_overviews=bool(band_selection.resolution_m),
        )
        self._context = ReaderContext(
            read_options=read_options,
            fetcher=self._fetcher,
            size_hints=size_hints,
            header_cache=HeaderCache(),
            with_crs=with_crs or bool(read_options.cache or band_selection.resolution_m),
            needs_full_metadata=self._needs_full_metadata,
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
            raster = self._open_step(step, unit_io, files)
            return self._resampled(fetched.asset, raster, lambda _: raster)
        levels = self._levels(fetched, unit_io, files, by_gdal)
        raster = levels(None)
        if probed := self._probe(fetched, raster, unit_io, by_gdal):
            levels = self._levels(probed, unit_io, files, by_gdal)
            raster = levels(None)
        return self._resampled(fetched.asset, raster, levels)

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
        """Look for the sidecars of an open raster that lacks a nodata value, a mask or overviews.

        Return the asset fetched again with those sidecars, or None if there are none to add.
        """
        asset, search, wanted = fetched.asset, self._read_options.sidecars, []
        is_unknown = asset.sidecars is None and not raster.version.sidecar_etags
        if search == "unmasked":
            needs_probe = (
                is_unknown
                and not self._band_selection.only_in_condition(asset.name)
                and lacks_nodata(raster.info, asset, self._band_selection)
            )
            self._has_probed = self._has_probed or needs_probe
            wanted += sidecars.overriding(asset.uri) if needs_probe else []
        lacks_overviews = self._band_selection.resolution_m and not raster.info.overviews
        if lacks_overviews and is_unknown and search != "listed" and not fetched.copies:
            wanted.append(asset.uri + ".ovr")
        if not wanted or not (found := existing(wanted, unit_io)):
            return None
        asset = asset._replace(sidecars=found, layout=None)
        return unit_io.wait(lambda: self._fetcher.prefetch(asset, unit_io.store, by_gdal))

    def _levels(
        self, fetched: Fetched, unit_io: UnitIO, files: contextlib.ExitStack, by_gdal: bool
    ) -> Levels:
        asset, store = fetched.asset, scheme(fetched.asset.uri)
        by_gdal = by_gdal or store not in ("", *OWN_CLIENT)
        is_copied = not (by_gdal or store or asset.sidecars)
        source = Source(
            _with_local_copy(fetched) if is_copied else fetched, self._context, unit_io, files
        )

        def opener(overview: int | None) -> Raster:
            level = source.at(overview)
            return level.gdal_level if by_gdal else choose_reader(level)

        if (current := fetched.current) is None:
            return opener
        from rasterbatch_workers.readers.cache import CachedRaster

        counted = None
        if self._band_selection.resolution_m:
            counted = sum(map(sidecars.changes_results, asset.sidecars or ()))
        return lambda overview: CachedRaster(
            asset.uri,
            current,
            self._cache,
            partial(opener, overview),
            unit_io.notes,
            overview,
            counted,
        )

    def _resampled(self, asset: Asset, full: Raster, levels: Levels) -> Raster:
        """Return the raster at the job's resolution."""
        if not self._band_selection.resolution_m:
            return full
        if self._context.exposes_dataset:
            detail = "--resolution cannot change a dataset; write a function of one window"
            raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
        resampling = resampling_of(asset, full.info, self._band_selection)
        if resampling.grid == full.info.grid:
            return full
        source = full if resampling.overview is None else levels(resampling.overview)
        return ResampledRaster(full, source, resampling)

    def _needs_full_metadata(self, asset: Asset) -> bool:
        selection = self._band_selection
        return bool(selection.resolution_m or (not asset.name and selection.formula_assets))


def _with_local_copy(fetched: Fetched) -> Fetched:
    uri = fetched.asset.uri
    body = read_if_small(uri, settings.COPY_FIRST_BYTES)
    # Other formats may need the files beside them.
    is_tiff = body and body.data.startswith(headers.SIGNATURES)
    return fetched._replace(copies={uri: body}) if body and is_tiff else fetched
