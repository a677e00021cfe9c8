"""The names of the files that GDAL reads beside a raster."""

import re
from collections.abc import Iterable

from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.storage.retry import NoLogin
from rasterbatch_workers.storage.store import Store
from rasterbatch_workers.storage.uris import is_web

SIDECAR_NAME = r"(?i)\.(aux\.xml|msk|ovr|wld|tfw|tifw|tiffw|j2w|jp2w|pgw|pngw|jgw|jpgw)$"
_APPENDED = (".aux.xml", ".msk", ".ovr")
_SIDECAR_NAME = re.compile(SIDECAR_NAME)


def is_sidecar(uri: str) -> bool:
    return _SIDECAR_NAME.search(uri) is not None


def changes_results(uri: str) -> bool:
    """Return whether a sidecar matters at full resolution, which overviews do not."""
    return not uri.lower().endswith(".ovr")


def candidates(uri: str) -> list[str]:
    """Return the URIs that a raster's sidecars would have, the likeliest first."""
    folder, slash, name = uri.rpartition("/")
    stem, dot, extension = name.rpartition(".")
    world = []
    if dot and len(extension) > 1:
        endings = [extension[0] + extension[-1] + "w", extension + "w", "wld"]
        cased = str.upper if extension.isupper() else str.lower
        world = [f"{folder}{slash}{stem}.{cased(ending)}" for ending in endings]
    metadata, mask, overviews = (uri + ending for ending in _APPENDED)
    return [metadata, mask, *world, overviews]


def overriding(uri: str) -> list[str]:
    """Return the candidates that matter even to a raster with georeferencing of its own."""
    return candidates(uri)[:2]


def renamed(sidecar: str, raster: str) -> str:
    """Return the name under which GDAL finds `sidecar` beside a raster called `raster`."""
    ending = next((ending for ending in _APPENDED if sidecar.lower().endswith(ending)), None)
    return raster + ending if ending else raster.rpartition(".")[0] + ".wld"


async def existing(store: Store, uris: Iterable[str]) -> tuple[str, ...]:
    """Return those of `uris` that exist, for one request each."""
    found = []
    for uri in uris:
        if is_web(uri) and "?" in uri:
            continue  # A signed URL is good for one object only.
        try:
            await store.stat(uri)
        except ObjectError as error:
            # Without s3:ListBucket, S3 answers 403 for a key that does not exist.
            if isinstance(error, NoLogin) or error.reason not in (Reason.MISSING, Reason.DENIED):
                raise
        else:
            found.append(uri)
    return tuple(found)
