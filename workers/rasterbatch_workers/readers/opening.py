"""Opening the objects of a job: `fetch` on the event loop, then `open` on the unit's thread."""

import contextlib
from functools import partial
from typing import Any

from rasterbatch_workers.core.raster import Raster
from rasterbatch_workers.core.read_options import Reading
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.pixels.scaling import marks_no_pixel
from rasterbatch_workers.pixels.selection import Recipe
from rasterbatch_workers.readers.fetching import OWN_CLIENT, Fetched, Fetcher
from rasterbatch_workers.readers.registry import choose_reader
from rasterbatch_workers.readers.size_hints import Hunches
from rasterbatch_workers.readers.source import ReaderContext, Source, existing
from rasterbatch_workers.readers.tiff import headers
from rasterbatch_workers.readers.tiff.header_cache import Precedents
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.local import read_if_small
from rasterbatch_workers.storage.store import Store
from rasterbatch_workers.storage.unit_io import Bridge


class Opener:
    """Opens each object from the cache, with one of the readers, or with GDAL alone."""

    def __init__(self, reading: Reading, recipe: Recipe, *, with_crs: bool, for_user: bool) -> None:
        """`for_user` says that a user's function gets the dataset, and may ask it anything."""
        self._reading, self._recipe, size_hints = reading, recipe, Hunches()
        self._fetcher = Fetcher(reading, size_hints, for_user=for_user)
        self._context = ReaderContext(
            reading=reading,
            fetcher=self._fetcher,
            size_hints=size_hints,
            precedents=Precedents(),
            with_crs=with_crs or bool(reading.cache),
            for_user=for_user,
        )
        self._opens_probe: bool | None = None if reading.sidecars == "unmasked" else False
        """Whether some object has had to be probed once open; None until one has been opened."""
        self._cache: Any = None
        if reading.cache:
            from rasterbatch_workers.readers.cache import open_cache

            self._cache = open_cache(reading.cache, reading.cache_bytes)

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    async def fetch(self, asset: Asset, store: Store, *, by_gdal: bool) -> Fetched:
        return await self._fetcher.fetch(asset, store, by_gdal=by_gdal)

    def at_hand(self, fetched: Fetched) -> bool:
        """Return whether an asset can be expected to open and read without the network."""
        return bool(fetched.copies) and self._opens_probe is False

    def open(
        self, fetched: Fetched, bridge: Bridge, files: contextlib.ExitStack, *, by_gdal: bool
    ) -> Raster:
        """Return the raster, which stays usable until `files` closes."""
        raster = self._open_through_cache(fetched, bridge, files, by_gdal)
        probed = self._probe(fetched, raster, bridge, by_gdal)
        return self._open_through_cache(probed, bridge, files, by_gdal) if probed else raster

    def _probe(
        self, fetched: Fetched, raster: Raster, bridge: Bridge, by_gdal: bool
    ) -> Fetched | None:
        """Probe an open object whose nodata or mask may lie beside it; None if nothing does."""
        asset = fetched.asset
        if self._reading.sidecars != "unmasked":
            return None
        probes = (
            asset.sidecars is None
            and not raster.version.sidecar_etags
            and not self._recipe.only_in_condition(asset.name)
            and marks_no_pixel(raster.info, asset, self._recipe)
        )
        self._opens_probe = self._opens_probe or probes
        if not probes or not (found := existing(sidecars.overriding(asset.uri), bridge)):
            return None
        asset = asset._replace(sidecars=found, layout=None)
        return bridge.wait(lambda: self._fetcher.prefetch(asset, bridge.store, by_gdal))

    def _open_through_cache(
        self, fetched: Fetched, bridge: Bridge, files: contextlib.ExitStack, by_gdal: bool
    ) -> Raster:
        opener = partial(self._open, fetched, bridge, files, by_gdal)
        if fetched.current is None:
            return opener()
        from rasterbatch_workers.readers.cache import CachedRaster

        return CachedRaster(fetched.asset.uri, fetched.current, self._cache, opener, bridge.notes)

    def _open(
        self, fetched: Fetched, bridge: Bridge, files: contextlib.ExitStack, by_gdal: bool
    ) -> Raster:
        uri = fetched.asset.uri
        if by_gdal or scheme(uri) not in ("", *OWN_CLIENT):
            return Source(fetched, self._context, bridge, files).gdal
        if not scheme(uri) and not fetched.asset.sidecars:
            fetched = _with_local_copy(fetched)
        return choose_reader(Source(fetched, self._context, bridge, files))


def _with_local_copy(fetched: Fetched) -> Fetched:
    uri = fetched.asset.uri
    body = read_if_small(uri, settings.COPY_FIRST_BYTES)
    # Other formats may need the files beside them.
    is_tiff = body and body.data.startswith(headers.SIGNATURES)
    return fetched._replace(copies={uri: body}) if body and is_tiff else fetched
