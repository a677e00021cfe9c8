"""The names of the files that GDAL reads beside a raster."""

import re
from collections.abc import Iterable

from rasterbatch_workers.core.aio import gather_all
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.uris import is_web
from rasterbatch_workers.storage.store import Store

_WORLD_FILES = ("wld", "tfw", "tifw", "tiffw", "j2w", "jp2w", "pgw", "pngw", "jgw", "jpgw")
_COMPANIONS = {
    **dict.fromkeys(("bil", "bip", "bsq", "flt", "dat", "raw", "bin", "envi"), ("hdr", "prj")),
    "dem": ("hdr", "prj"),
    "img": ("hdr", "ige"),
    "grd": ("gri",),
    "rst": ("rdc", "ref"),
    "sdat": ("sgrd", "prj"),
    "asc": ("prj",),
}
"""Maps a raster's extension to the extensions of the files with its header, pixels or CRS."""
_COMPANION_ENDINGS = sorted({ending for endings in _COMPANIONS.values() for ending in endings})
SIDECAR_NAME = rf"(?i)\.(aux\.xml|msk|ovr|{'|'.join([*_WORLD_FILES, *_COMPANION_ENDINGS])})$"
_SIDECAR_NAME = re.compile(SIDECAR_NAME)


def is_sidecar(uri: str) -> bool:
    return _SIDECAR_NAME.search(uri) is not None


def changes_results(uri: str) -> bool:
    """Return whether a sidecar matters at full resolution. Overviews do not."""
    return not uri.lower().endswith(".ovr")


def candidates(uri: str) -> list[str]:
    """Return the URIs that a raster's sidecars would have, the likeliest first."""
    extension = _extension(uri).lower()
    endings = [extension[0] + extension[-1] + "w", extension + "w", "wld"] if extension[1:] else []
    world_files = [_with_extension(uri, ending) for ending in endings]
    return [*overriding(uri), *world_files, uri + ".ovr"]


def overriding(uri: str) -> list[str]:
    """Return the candidates that matter even to a raster with georeferencing of its own."""
    return [uri + ".aux.xml", uri + ".msk", *companions(uri)]


def companions(uri: str) -> list[str]:
    """Return the URIs of the other files of a format that is stored as several, such as ENVI."""
    endings = _COMPANIONS.get(_extension(uri).lower(), ())
    found = [_with_extension(uri, ending) for ending in endings]
    # ENVI names its header either a.hdr or a.dat.hdr.
    return [*found, uri + ".hdr"] if "hdr" in endings else found


def renamed(sidecar: str, raster: str, new_raster: str) -> str:
    """Return the name under which GDAL finds a sidecar once its raster has a new name."""
    if sidecar.startswith(raster + "."):
        return new_raster + sidecar.removeprefix(raster).lower()
    ending = _extension(sidecar).lower()
    return f"{new_raster.rpartition('.')[0]}.{ending if ending in _COMPANION_ENDINGS else 'wld'}"


def _extension(uri: str) -> str:
    _, dot, extension = uri.rpartition("/")[2].rpartition(".")
    return extension if dot else ""


def _with_extension(uri: str, ending: str) -> str:
    extension = _extension(uri)
    return uri.removesuffix(extension) + (ending.upper() if extension.isupper() else ending)


async def existing(store: Store, uris: Iterable[str]) -> tuple[str, ...]:
    """Return those of `uris` that exist, for one request each."""
    # A signed URL is good for one object only, so no other name can be derived from it.
    asked = [uri for uri in uris if not (is_web(uri) and "?" in uri)]
    found = await gather_all([_exists(store, uri) for uri in asked])
    return tuple(uri for uri, exists in zip(asked, found, strict=True) if exists)


async def _exists(store: Store, uri: str) -> bool:
    try:
        await store.stat(uri)
    except ObjectError as error:
        if error.means_absent:
            return False
        raise
    return True
