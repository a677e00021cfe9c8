"""Choosing how each object is opened and read."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rasterbatch_workers.bridge import Bridge
from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.messages import Asset, Reading, Recipe
from rasterbatch_workers.pixels.values import marks_no_pixel
from rasterbatch_workers.readers import headers
from rasterbatch_workers.readers.blocks import BlockRaster
from rasterbatch_workers.readers.datasets import GdalRaster, NeedsCopy, gdal_finds
from rasterbatch_workers.readers.hunches import Hunches
from rasterbatch_workers.readers.layout import Layout
from rasterbatch_workers.readers.precedents import Precedents
from rasterbatch_workers.readers.ranges import RangeReader
from rasterbatch_workers.readers.raster import Raster, Version
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.backend import Body, Span
from rasterbatch_workers.storage.local import read_if_small
from rasterbatch_workers.storage.retry import NoLogin
from rasterbatch_workers.storage.store import Store, unless_missing
from rasterbatch_workers.storage.uris import scheme

_OWN_CLIENT = ("s3", "gs", "az", "abfs", "abfss", "http", "https")


class Fetched(NamedTuple):
    """An asset after the requests that need no thread."""

    asset: Asset
    copies: dict[str, Body]
    current: Version | None = None
    """Set where the cache is to be used."""


class Opener:
    """Opens the objects of one job: `fetch` on the event loop, then `open` on a GDAL thread."""

    def __init__(self, reading: Reading, recipe: Recipe, *, with_crs: bool, for_user: bool) -> None:
        """`for_user` says that a user's function gets the dataset, and may ask it anything."""
        self._reading, self._recipe = reading, recipe
        self._opens_probe: bool | None = None if reading.sidecars == "unmasked" else False
        """Whether some object has had to be probed once open; None until one has been opened."""
        self._for_user, self._with_crs = for_user, with_crs or bool(reading.cache)
        self._precedents = Precedents()
        self._hunches = Hunches()
        self._cache: Any = None
        if reading.cache:
            from rasterbatch_workers.readers.cache import open_cache

            self._cache = open_cache(reading.cache, reading.cache_bytes)

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    async def fetch(self, asset: Asset, store: Store, *, by_gdal: bool) -> Fetched:
        """Settle an asset's sidecars, and fetch it whole where that beats opening it remotely."""
        return await self._prefetch(await self._with_sidecars(asset, store), store, by_gdal)

    def at_hand(self, fetched: Fetched) -> bool:
        """Return whether an asset can be expected to open and read without the network."""
        return bool(fetched.copies) and self._opens_probe is False

    async def _prefetch(self, asset: Asset, store: Store, by_gdal: bool) -> Fetched:
        uri, name = asset.uri, scheme(asset.uri)
        if name == "s3":
            await store.connections.s3.access(uri)  # For GDAL's thread to pick up.
        await store.authorize(uri)
        if settings.vsi_path(uri) is None:
            return Fetched(asset, await self._copy_all(asset, store))
        if self._cache is not None and name:
            entries = [await store.stat(file) for file in (uri, *(asset.sidecars or ()))]
            size, etag = entries[0].size or 0, entries[0].etag
            if etag:
                current = Version(size, etag, tuple(entry.etag for entry in entries[1:]))
                layout = asset.layout if asset.etag == etag else None
                return Fetched(asset._replace(size=size, layout=layout), {}, current)
        small = self._hunches.is_small(asset)
        # A VRT must stay beside the files that it names.
        if (
            small
            and not by_gdal
            and name in _OWN_CLIENT
            and not asset.sidecars
            and not _is_vrt(uri)
        ):
            body = await store.read(uri, Span(0, settings.COPY_FIRST_BYTES))
            if len(body.data) == body.size:
                return Fetched(asset, {uri: body})
            asset = asset._replace(size=body.size)
        return Fetched(asset, {})

    async def _with_sidecars(self, asset: Asset, store: Store) -> Asset:
        named = asset.sidecars
        if self._reading.sidecars != "listed":
            is_free = named is None and not scheme(asset.uri)
            # No listing or sample has looked for the header of a format that cannot do without.
            is_needed = not named and sidecars.companions(asset.uri)
            if self._reading.sidecars == "probe" or is_free or is_needed:
                named = await sidecars.existing(store, sidecars.overriding(asset.uri))
            elif named:
                # A manifest may name a sidecar that has since been removed.
                named = await sidecars.existing(store, named)
        if named and not self._for_user:
            named = tuple(filter(sidecars.changes_results, named))
        if not named and not asset.sidecars:
            return asset if named == asset.sidecars else asset._replace(sidecars=named)
        return asset._replace(sidecars=named, layout=None)

    async def _copy_all(self, asset: Asset, store: Store) -> dict[str, Body]:
        size = asset.size or (await store.stat(asset.uri)).size or 0
        if size > self._reading.memory_bytes // 4:
            detail = f"GDAL cannot read it where it is, and {size:,} bytes are too many to copy"
            raise ObjectError(asset.uri, Reason.TOO_LARGE, f"{detail}; raise --memory")
        bodies = {name: await unless_missing(store.read(name)) for name in asset.sidecars or ()}
        found = {name: body for name, body in bodies.items() if body}
        return {asset.uri: await store.read(asset.uri), **found}

    def open(
        self, fetched: Fetched, bridge: Bridge, files: contextlib.ExitStack, *, by_gdal: bool
    ) -> Raster:
        """Return the raster, which stays usable until `files` closes."""
        raster = self._open_or_recall(fetched, bridge, files, by_gdal)
        probed = self._probe(fetched, raster, bridge, by_gdal)
        return self._open_or_recall(probed, bridge, files, by_gdal) if probed else raster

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
        if not probes or not (found := _existing(sidecars.overriding(asset.uri), bridge)):
            return None
        asset = asset._replace(sidecars=found, layout=None)
        return bridge.wait(lambda: self._prefetch(asset, bridge.store, by_gdal))

    def _open_or_recall(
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
        if by_gdal or scheme(uri) not in ("", *_OWN_CLIENT):
            return self._open_dataset(fetched, bridge, files)
        if not scheme(uri) and not fetched.asset.sidecars:
            fetched = _with_local_copy(fetched)
        blocks = partial(
            BlockRaster, partial_blocks=self._reading.partial_blocks, notes=bridge.notes
        )
        if layout := self._known_layout(fetched):
            copy = fetched.copies.get(uri)
            bridge.notes["opened", uri] = _way(uri, remote=False) if copy else "index"
            ranges = RangeReader(uri, layout.version, copy.data if copy else b"", bridge)
            return blocks(layout.info, layout.encoding, layout.locate, ranges)
        raster = self._open_dataset(fetched, bridge, files)
        if not (encoding := raster.encoding()):
            return raster
        if fetched.copies and raster.header and not self._is_unplaced(raster):
            self._precedents.keep_layout(raster.header, raster.info, encoding, raster.locate)
        ranges = RangeReader(uri, raster.version, raster.head, bridge)
        return blocks(raster.info, encoding, raster.locate, ranges)

    def _known_layout(self, fetched: Fetched) -> Layout | None:
        """Return the layout of an object that needs no open: from an index, or a file like it."""
        asset = fetched.asset
        copy = fetched.copies.get(asset.uri)
        layout = Layout.from_bytes(asset.layout) if asset.layout else None
        # Without a copy, it is the reads that notice a stale index.
        if layout and layout.version.etag and (not copy or copy.etag == layout.version.etag):
            return layout
        if not copy or asset.sidecars:
            return None
        return self._precedents.layout(headers.Header.of(copy.data), Version(copy.size, copy.etag))

    def _is_unplaced(self, raster: GdalRaster) -> bool:
        grid = raster.info.grid
        return grid.transform is None or (self._with_crs and grid.crs is None)

    def _open_dataset(
        self, fetched: Fetched, bridge: Bridge, files: contextlib.ExitStack
    ) -> GdalRaster:
        """Return the raster as GDAL opens it, with any sidecars that georeference it."""
        asset, copies = fetched.asset, fetched.copies
        opened = partial(
            GdalRaster,
            with_crs=self._with_crs,
            first_read_bytes=self._hunches.first_read_bytes(asset),
            precedents=None if self._for_user else self._precedents,
            reading=self._reading,
        )
        try:
            raster = files.enter_context(opened(asset, copies, bridge))
        except NeedsCopy:
            copies = bridge.wait(lambda: self._copy_all(asset, bridge.store))
            raster = files.enter_context(opened(asset, copies, bridge))
        if self._is_unplaced(raster) and self._reading.sidecars != "listed":
            known = asset.sidecars or ()
            others = _without(
                filter(sidecars.changes_results, sidecars.candidates(asset.uri)), known
            )
            if found := _existing(others, bridge):
                raster.close()
                asset = asset._replace(sidecars=(*known, *found))
                if copies:
                    copies = bridge.wait(lambda: self._copy_all(asset, bridge.store))
                raster = files.enter_context(opened(asset, copies, bridge))
        header_bytes = raster.header.form.size_bytes if raster.header else None
        self._hunches.saw(asset, raster.version.size, header_bytes)
        files.push(lambda failed, *_: None if failed else raster.confirm_version())
        bridge.notes["opened", asset.uri] = _way(
            raster.authorization.alias(asset.uri), remote=raster.remote
        )
        if raster.version.sidecar_etags:
            bridge.notes["sidecars", asset.uri] = "used"
        return raster


def _existing(uris: list[str], bridge: Bridge) -> tuple[str, ...]:
    try:
        return bridge.wait(lambda: sidecars.existing(bridge.store, uris))
    except NoLogin as error:
        if not bridge.store.connections.gdal_may_have_login(error.uri):
            raise
        # GDAL may have a login that we lack, such as one in GDAL_HTTP_HEADERS.
        return tuple(uri for uri in uris if gdal_finds(uri, bridge))


def _with_local_copy(fetched: Fetched) -> Fetched:
    uri = fetched.asset.uri
    body = read_if_small(uri, settings.COPY_FIRST_BYTES)
    # Other formats may need the files beside them.
    is_tiff = body and body.data.startswith(headers.SIGNATURES)
    return fetched._replace(copies={uri: body}) if body and is_tiff else fetched


def _way(uri: str, *, remote: bool) -> str:
    """Return how the record names an open; `remote` says that GDAL went to the store."""
    if remote and (path := settings.vsi_path(uri)):
        return path.split("/")[1]
    return "copy" if scheme(uri) else "local"


def _is_vrt(uri: str) -> bool:
    return uri.lower().endswith(".vrt")


def _without(uris: Iterable[str], known: Sequence[str]) -> list[str]:
    return [uri for uri in uris if uri not in known]
