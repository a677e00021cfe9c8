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

Item = Mapping[str, Any]
StacAsset = Mapping[str, Any]

_RASTER_TYPE = re.compile(r"(?i)tiff|jp2")
_NOT_DATA = frozenset({"thumbnail", "overview", "preview", "browse", "metadata"})
# Landsat has only the narrow near-infrared band.
_FALLBACK_NAMES = {"nir": "nir08"}


def bands_of(asset: StacAsset, extension: str) -> list[Mapping[str, Any]]:
    """Return the asset's bands from the `extension` field, or else from STAC 1.1's `bands`."""
    bands = asset.get(extension) or asset.get("bands") or []
    return [band if isinstance(band, Mapping) else {} for band in bands]


def common_name(asset: StacAsset) -> str | None:
    """Return the common name of an asset that has a single band."""
    band, *others = bands_of(asset, "eo:bands") or [asset]
    name = band.get("common_name") or band.get("eo:common_name")
    return name.lower() if name and not others else None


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


def choose(rasters: Mapping[str, StacAsset], wanted: tuple[str, ...]) -> dict[str, str | None]:
    """Map each wanted name to its asset key, or to None if the Item has no such asset.

    If `wanted` is empty, every data asset is chosen under its own key.
    """
    if not wanted:
        return {key: key for key, asset in rasters.items() if _is_data(key, asset)}
    chosen = {name: _key(rasters, name) for name in wanted}
    for name, key in chosen.items():
        aliases = [other for other in chosen if key and chosen[other] == key and other != name]
        if aliases:
            raise InputError(f"{name} and {aliases[0]} are both the asset {key}; use one name")
    return chosen


def _is_data(key: str, asset: StacAsset) -> bool:
    roles = set(asset.get("roles") or [key.lower()])
    return "data" in roles or not roles & _NOT_DATA


def _key(rasters: Mapping[str, StacAsset], name: str) -> str | None:
    if name in rasters:
        return name
    keys = {key: key.lower() for key in rasters}
    common = {key: common_name(asset) for key, asset in rasters.items()}
    for spelling in filter(None, (name.lower(), _FALLBACK_NAMES.get(name.lower()))):
        for names in (keys, common):
            found = [key for key in rasters if names[key] == spelling]
            if len(found) > 1:
                raise InputError(f"{name} could be any of the assets {', '.join(found)}; name one")
            if found:
                return found[0]
    return None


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
