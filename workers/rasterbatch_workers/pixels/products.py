"""The scale and offset of well-known products whose files declare neither."""

import re
from typing import NamedTuple

from rasterbatch_workers.core.units import Asset

SENTINEL_2_SCALE = 1e-4
# From processing baseline 04.00, ESA stores reflectance * 10000 + 1000 in both L1C and L2A.
FIRST_SHIFTED_BASELINE = 4
SENTINEL_2_SHIFT = 1000

_SENTINEL_2_PRODUCT = re.compile(r"MSIL(?:1C|2A)_\d{8}T\d{6}_N(\d\d)\d\d")
_SENTINEL_2_BAND = re.compile(
    r"(?i)(?<![^_.-])(B0?[1-9]|B1[0-2]|B8A|coastal|blue|green|red|rededge\d|nir\d*|swir\d+|cirrus)"
    r"(?=[_.-])"
)
_SENTINEL_2_FILE = re.compile(r"T\d\d[A-Z]{3}_(\d{8})T\d{6}_B\d[\dA][_.][^/]*$")
_FIRST_SHIFTED_DATE = "20220125"
LANDSAT_PRODUCT = r"L[CETO]0\d_(?:L2S[PR]|CU|AK|HI)_\d{6}_\d{8}_(?:\d{8}_)?02_"
"""The start of the name of a Collection 2 Level-2 scene, or of a tile of Analysis Ready Data."""
_LANDSAT_BAND = re.compile(rf"(?i){LANDSAT_PRODUCT}(?:T[12]_|RT_)?(SR|ST)_B\d+[_.-]")


class Scaling(NamedTuple):
    """Physical values are stored * scale + offset. All these products use 0 as nodata."""

    scale: float
    offset: float


LANDSAT_SCALINGS = {"SR": Scaling(2.75e-5, -0.2), "ST": Scaling(0.00341802, 149.0)}
"""Surface reflectance and surface temperature of Landsat Collection 2, Level 2."""


_ALL_SCALINGS = (
    Scaling(SENTINEL_2_SCALE, 0.0),
    Scaling(SENTINEL_2_SCALE, -SENTINEL_2_SHIFT * SENTINEL_2_SCALE),
    *LANDSAT_SCALINGS.values(),
)


def scaling_in_catalog(asset: Asset) -> Scaling | None:
    """Return the scaling of the product whose scale, offset and nodata the catalog gives."""
    if not (asset.scale and asset.offset) or list(asset.nodata or ()) != [0]:
        return None
    listed = *asset.scale, *asset.offset
    return next((known for known in _ALL_SCALINGS if known == listed), None)


def baseline_in(name: str) -> int | None:
    """Return the major processing baseline in the last Sentinel-2 product name within `name`."""
    found = _SENTINEL_2_PRODUCT.findall(name) if "MSIL" in name else None
    return int(found[-1]) if found else None


def hides_sentinel_2_offset(uri: str) -> bool:
    """Return whether a key is ESA's name for a band with an offset, but names no baseline."""
    file = _SENTINEL_2_FILE.search(uri.partition("?")[0])
    return file is not None and file[1] >= _FIRST_SHIFTED_DATE and baseline_in(uri) is None


def scaling_of(uri: str) -> Scaling | None:
    """Return the scaling of a band whose key shows its product, else None."""
    name = uri.partition("?")[0].rpartition("/")[2]
    if "_02_" in name and (landsat := _LANDSAT_BAND.search(name)):
        return LANDSAT_SCALINGS[landsat[1].upper()]
    baseline = baseline_in(uri)
    # The masks in a product's QI_DATA folder are named after bands too.
    if baseline is None or name.startswith("MSK_"):
        return None
    # A name with several bands in it is that of a stack or an index.
    if len(_SENTINEL_2_BAND.findall(name)) != 1:
        return None
    shift = SENTINEL_2_SHIFT if baseline >= FIRST_SHIFTED_BASELINE else 0
    return Scaling(SENTINEL_2_SCALE, -shift * SENTINEL_2_SCALE or 0.0)
