"""The requests that are made on the event loop before an object is opened."""

from typing import NamedTuple

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.core.uris import is_vrt, scheme
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.readers.size_hints import SizeHints
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.backend import Body, Span
from rasterbatch_workers.storage.store import Store, unless_missing

OWN_CLIENT = ("s3", "gs", "az", "abfs", "abfss", "http", "https")
"""The schemes whose ranges we can fetch ourselves, pinned to one version of the object."""


class Fetched(NamedTuple):
    """An asset that is ready to open, with its sidecars and any whole copies."""

    asset: Asset
    copies: dict[str, Body]
    """The files that were fetched whole, by URI."""
    current: Version | None = None
    """The object's version in the store. It is set only where the cache is to be used."""


class Fetcher:
    """Finds each object's sidecars, and downloads the object if that is cheaper than range reads.

    `exposes_dataset` says that a user's function gets the dataset, and may need any sidecar.
    """

    def __init__(
        self,
        read_options: ReadOptions,
        size_hints: SizeHints,
        *,
        exposes_dataset: bool,
        reads_overviews: bool = False,
    ) -> None:
        self._reads_overviews = reads_overviews
        self._read_options, self._size_hints, self._exposes_dataset = (
            read_options,
            size_hints,
            exposes_dataset,
        )

    async def fetch(self, asset: Asset, store: Store, *, by_gdal: bool) -> Fetched:
        """Find the asset's sidecars, then `prefetch` it."""
        return await self.prefetch(await self._with_sidecars(asset, store), store, by_gdal)

    async def prefetch(self, asset: Asset, store: Store, by_gdal: bool) -> Fetched:
        """Resolve credentials, then fetch the version or a whole copy if the open needs one."""
        uri, name = asset.uri, scheme(asset.uri)
        if name == "s3":
            # Resolve the credentials now, so that GDAL's thread can read them without waiting.
            await store.connections.s3.access(uri)
        await store.authorize(uri)
        if settings.vsi_path(uri) is None:
            return Fetched(asset, await self.copy_all(asset, store))
        # The cache is keyed by the object's version, and a VRT keeps that when its sources change.
        if self._read_options.cache and name and not is_vrt(uri):
            entries = [await store.stat(file) for file in (uri, *(asset.sidecars or ()))]
            size, etag = entries[0].size or 0, entries[0].etag
            if etag:
                current = Version(size, etag, tuple(entry.etag for entry in entries[1:]))
                layout = asset.layout if asset.etag == etag else None
                return Fetched(asset._replace(size=size, layout=layout), {}, current)
        small = self._size_hints.is_small(asset)
        # A VRT must stay beside the files that it names.
        if small and not by_gdal and name in OWN_CLIENT and not asset.sidecars and not is_vrt(uri):
            body = await store.read(uri, Span(0, settings.COPY_FIRST_BYTES))
            if len(body.data) == body.size:
                return Fetched(asset, {uri: body})
            asset = asset._replace(size=body.size)
        return Fetched(asset, {})

    async def _with_sidecars(self, asset: Asset, store: Store) -> Asset:
        named = asset.sidecars
        if self._read_options.sidecars != "listed":
            is_local_and_unknown = named is None and not scheme(asset.uri)
            # Some formats cannot be opened without a header file, which discovery has not looked
            # for.
            is_needed = not named and sidecars.companions(asset.uri)
            if self._read_options.sidecars == "probe" or is_local_and_unknown or is_needed:
                overviews = [asset.uri + ".ovr"] if self._reads_overviews else []
                named = await sidecars.existing(store, sidecars.overriding(asset.uri) + overviews)
            elif named:
                # A manifest may name a sidecar that has since been removed.
                named = await sidecars.existing(store, named)
        if named and self._reads_overviews:
            named = tuple(sorted(named, key=lambda uri: not sidecars.changes_results(uri)))
        elif named and not self._exposes_dataset:
            named = tuple(filter(sidecars.changes_results, named))
        if not named and not asset.sidecars:
            return asset if named == asset.sidecars else asset._replace(sidecars=named)
        return asset._replace(sidecars=named, layout=None)

    async def copy_all(self, asset: Asset, store: Store) -> dict[str, Body]:
        """Download the object and its sidecars, and return their bodies by URI."""
        size = asset.size or (await store.stat(asset.uri)).size or 0
        if size > self._read_options.memory_bytes // 4:
            detail = f"GDAL cannot read it where it is, and {size:,} bytes are too many to copy"
            raise ObjectError(asset.uri, Reason.TOO_LARGE, f"{detail}; raise --memory")
        bodies = {name: await unless_missing(store.read(name)) for name in asset.sidecars or ()}
        found = {name: body for name, body in bodies.items() if body}
        return {asset.uri: await store.read(asset.uri), **found}
