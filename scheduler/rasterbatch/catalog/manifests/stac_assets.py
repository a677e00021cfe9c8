"""Which assets of a STAC Item a job reads, and where they are."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urljoin

from rasterbatch.catalog.patterns.pattern import has_raster_extension
from rasterbatch.inputs.files import path_of
from rasterbatch_workers.core import uris
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.pixels import band_names
from rasterbatch_workers.pixels.band_names import BandNames

Item = Mapping[str, Any]
StacAsset = Mapping[str, Any]

_RASTER_TYPE = re.compile(r"(?i)tiff|jp2")
_NOT_DATA = frozenset({"thumbnail", "overview", "preview", "browse", "metadata"})
_PICTURES = _NOT_DATA | {"visual"}
# Landsat has only the narrow near-infrared band.
_FALLBACK_NAMES = {"nir": "nir08"}


def bands_of(asset: StacAsset, extension: str) -> list[Mapping[str, Any]]:
    """Return the asset's bands from the `extension` field, or else from STAC 1.1's `bands`."""
    bands = asset.get(extension) or asset.get("bands") or []
    return [band if isinstance(band, Mapping) else {} for band in bands]


def common_name(asset: StacAsset) -> str | None:
    """Return the common name of an asset that has a single band."""
    name, *others = _common_names(asset)
    return None if others else name


def _common_names(asset: StacAsset) -> BandNames:
    bands = bands_of(asset, "eo:bands") or [asset]
    names = (band.get("common_name") or band.get("eo:common_name") for band in bands)
    return tuple(name.lower() if name else None for name in names)


def band_names_of(item: Item, key: str) -> BandNames | None:
    """Return the names by which formulas find an asset's bands; None if the Item gives none.

    The names of a known product come first, because catalogues leave some of its bands unnamed,
    and call several of them rededge.
    """
    asset = item["assets"][key]
    if _PICTURES.intersection([key.lower(), *(asset.get("roles") or ())]) and (
        len(_common_names(asset)) > 1
    ):
        return ()  # The colours of a picture are not reflectance.
    where = f"{item.get('collection')}/{item['id']}/{path_of(asset.get('href') or '')}"
    declared = _common_names(asset)
    return band_names.of_product(key, where) or (declared if any(declared) else None)


def rasters_of(item: Item, *, prefer_s3: bool) -> dict[str, StacAsset]:
    """Return the raster assets, each with the address that the job reads as its `href`."""
    rasters: dict[str, StacAsset] = {}
    for key, asset in item["assets"].items():
        # In stac-geoparquet, an asset that only other Items have is null.
        href = _href(asset, prefer_s3) if asset else None
        if href and (
            _RASTER_TYPE.search(asset.get("type") or "") or has_raster_extension(path_of(href))
        ):
            rasters[key] = {**asset, "href": href}
    return rasters


def choose(
    item: Item, rasters: Mapping[str, StacAsset], wanted: tuple[str, ...]
) -> dict[str, str | None]:
    """Map each wanted name to its asset key, or to None if the Item has no such asset.

    A mask that is wanted as `clear`, and a stack that holds a wanted band, are chosen under their
    own keys. So is every data asset if `wanted` is empty.
    """
    if not wanted:
        return {key: key for key, asset in rasters.items() if _is_data(key, asset)}
    chosen: dict[str, str | None] = {}
    under_own_key: dict[str, str] = {}
    for name in wanted:
        key, is_whole_asset = _resolve(item, rasters, name)
        if key is None or is_whole_asset:
            chosen[name] = key
        else:
            under_own_key[key] = key
    for name, key in chosen.items():
        aliases = [other for other in chosen if key and chosen[other] == key and other != name]
        if aliases:
            raise InputError(f"{name} and {aliases[0]} are both the asset {key}; use one name")
    return chosen | {key: key for key in under_own_key if key not in chosen.values()}


def _resolve(item: Item, rasters: Mapping[str, StacAsset], name: str) -> tuple[str | None, bool]:
    """Return the key of the asset that a name needs, and whether the name means all of it."""
    keys = _keys(rasters, name)
    if len(keys) == 1:
        return keys[0], True
    named = [
        (key, band_names.of_asset(key, rasters[key]["href"], band_names_of(item, key)))
        for key in keys or rasters
    ]
    if found := band_names.find(name, named):
        return named[found.position][0], found.band is None and name != band_names.CLEAR
    if keys:
        raise InputError(f"{name} could be any of the assets {', '.join(keys)}; name one")
    return None, True


def _is_data(key: str, asset: StacAsset) -> bool:
    roles = set(asset.get("roles") or [key.lower()])
    return "data" in roles or not roles & _NOT_DATA


def _keys(rasters: Mapping[str, StacAsset], name: str) -> list[str]:
    """Return the assets that have a name as their key, or else as the common name of their band."""
    if name in rasters:
        return [name]
    keys = {key: key.lower() for key in rasters}
    common = {key: common_name(asset) for key, asset in rasters.items()}
    for spelling in filter(None, (name.lower(), _FALLBACK_NAMES.get(name.lower()))):
        for names in (keys, common):
            if found := [key for key in rasters if names[key] == spelling]:
                return found
    return []


def _href(asset: StacAsset, prefer_s3: bool) -> str | None:
    main: str | None = asset.get("href")
    on_s3: str | None = ((asset.get("alternate") or {}).get("s3") or {}).get("href")
    return on_s3 or main if prefer_s3 else main or on_s3


def location_of(asset: StacAsset, document: str | None) -> str:
    """Return an asset's href, resolved against the URI of the `document` that holds its Item."""
    href: str = asset["href"]
    if uris.scheme(href) or document is None:
        return href
    if uris.is_web(document):
        return urljoin(document, href)
    if href.startswith("/"):
        return href
    scheme, separator, path = document.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(posixpath.dirname(path), href))
