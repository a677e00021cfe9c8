"""How the pixels of a STAC asset become physical values."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rasterbatch.manifests.assets import Item, bands_of, common_name

_L2A = re.compile(r"(?i)MSIL2A|S2MSI2A|sentinel-s?2.*l2a")
_BAND_NUMBER = re.compile(r"(?i)(^|[/_])B(0[1-9]|1[0-2]|8A)(_\d+m)?(\.\w+)?$")
_BAND_NAME = re.compile(r"(coastal|blue|green|red|rededge|nir|swir)\d*(-jp2)?$")
_BASELINE_IN_NAME = re.compile(r"_N(\d\d)\.?(\d\d)")
_PRODUCT = ("s2:product_type", "product:type", "s2:product_uri", "sentinel:product_id")
_BASELINE = ("s2:processing_baseline", "sentinel:processing_baseline", "processing:version")
_CORRECTED = ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")
# From baseline 04.00, ESA stores reflectance * 10000 + 1000.
_FIRST_SHIFTED_BASELINE = 4
_SHIFT = 1000
_SCALE = 1e-4


def radiometry(item: Item, key: str) -> dict[str, Any]:
    """Return an asset's `scale`, `offset`, `nodata` and `offset_doubt`; None where unknown."""
    asset = item["assets"][key]
    scale = _declared(item, asset, 1.0, "raster:scale", "scale")
    offset = _declared(item, asset, 0.0, "raster:offset", "offset")
    nodata = _declared(item, asset, None, "nodata")
    doubt = None
    if _is_l2a_reflectance(item, key):
        scale, nodata = scale or [_SCALE], nodata or [0.0]
        shifted = -_SHIFT * (scale[0] or _SCALE)
        settled = _l2a_offset(item, asset, offset[0] if offset else None, shifted)
        if isinstance(settled, str):
            offset, doubt = None, settled
        else:
            offset = [settled]
    return {"scale": scale, "offset": offset, "nodata": nodata, "offset_doubt": doubt}


def _declared(
    item: Item, asset: Mapping[str, Any], default: float | None, *names: str
) -> list[float | None] | None:
    """Return a value per band; since STAC 1.1 a band inherits from its asset and Item."""
    values = [
        _first(
            band,
            *names,
            otherwise=_first(asset, *names, otherwise=_first(item["properties"], names[0])),
        )
        for band in bands_of(asset, "raster:bands") or [{}]
    ]
    if all(value is None for value in values):
        return None
    return [default if value is None else float(value) for value in values]


def _first(fields: Mapping[str, Any], *names: str, otherwise: Any = None) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), otherwise)


def _product_names(item: Item) -> str:
    names = [item["id"], item.get("collection"), *map(item["properties"].get, _PRODUCT)]
    return "\n".join(map(str, names))


def _is_l2a_reflectance(item: Item, key: str) -> bool:
    asset = item["assets"][key]
    numbered = _BAND_NUMBER.search(key) or _BAND_NUMBER.search(asset.get("href") or "")
    named = _BAND_NAME.match(common_name(asset) or key.lower())
    return bool((numbered or named) and _L2A.search(_product_names(item)))


def _baseline(item: Item) -> float | None:
    stated = str(_first(item["properties"], *_BASELINE))
    if re.fullmatch(r"\d\d?(\.\d+)?", stated):
        return float(stated)
    in_name = _BASELINE_IN_NAME.search(_product_names(item))
    return float(".".join(in_name.groups())) if in_name else None


def _l2a_offset(
    item: Item, asset: Mapping[str, Any], declared: float | None, shifted: float
) -> float | str:
    """Return the offset of a Sentinel-2 L2A reflectance band, or why it cannot be known."""
    baseline = _baseline(item)
    corrected = _first(item["properties"], *_CORRECTED)
    href, collection = asset.get("href") or "", item.get("collection") or ""
    # Earth Search's first collections take the shift out of most COGs and declare it regardless
    # (Element84/earth-search#9). Its JPEG 2000 assets and Collection 1 are ESA's own pixels.
    maybe_corrected = (
        corrected is not None or "sentinel-cogs" in href or collection.endswith("l2a-cogs")
    ) and not (href.endswith(".jp2") or "-c1-" in collection)
    if maybe_corrected and corrected is True:
        return 0.0
    if maybe_corrected and (baseline is None or baseline >= _FIRST_SHIFTED_BASELINE):
        # Element84/earth-search#66 and #71 show corrected pixels under a flag that says otherwise.
        return (
            "Earth Search has removed the Sentinel-2 offset of 1000 from many Items "
            "that, like this one, do not have earthsearch:boa_offset_applied set to true"
        )
    if baseline is None:
        unknown = "the Item gives no Sentinel-2 processing baseline, on which the offset depends"
        return unknown if declared is None else declared
    expected = shifted if baseline >= _FIRST_SHIFTED_BASELINE else 0.0
    if declared is None or math.isclose(declared, expected, rel_tol=1e-6):
        return expected
    return (
        f"the Item declares the offset {declared:g}, "
        f"but Sentinel-2 baseline {baseline:05.2f} has {expected:g}"
    )
