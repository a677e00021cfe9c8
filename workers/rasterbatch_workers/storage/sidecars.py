"""The names of the files that GDAL reads beside a raster."""

import re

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
