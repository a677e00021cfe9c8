"""The scale, offset and nodata that turn a STAC asset's pixels into physical values."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rasterbatch.catalog.manifests.stac_assets import Item, bands_of, common_name
from rasterbatch.inputs.files import path_of
from rasterbatch_workers.pixels import products

_SENTINEL_2 = re.compile(
    r"(?i)MSI_?L(1C|2A)|S2MSI[12][AC]|sentinel-?s?2.*l(1c|2a)|^S2[A-D]_.*_L(1C|2A)$", re.MULTILINE
)
_LANDSAT = re.compile(rf"(?i){products.LANDSAT_PRODUCT}(T[12]|RT|S[RT])|landsat-c2(-?l2|ard-s[rt])")
_LANDSAT_BAND = re.compile(r"(?i)(?:^|[/_])(SR|ST)_B\d+(\.\w+)?$")
_BAND_NUMBER = re.compile(r"(?i)(^|[/_])B(0[1-9]|1[0-2]|8A)(_\d+m)?(\.\w+)?$")
_BAND_NAME = re.compile(r"(coastal|blue|green|red|rededge|nir|swir|cirrus)\d*(-jp2)?$")
_BASELINE_IN_NAME = re.compile(r"_N(\d\d)\.?(\d\d)")
_PRODUCT = ("s2:product_type", "product:type", "s2:product_uri", "sentinel:product_id")
_BASELINE = ("s2:processing_baseline", "sentinel:processing_baseline", "processing:version")
_CORRECTED = ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")


def radiometry(item: Item, key: str) -> dict[str, Any]:
    """Return an asset's `scale`, `offset`, `nodata` and `offset_doubt`; None where unknown."""
    asset = item["assets"][key]
    scale = _declared(item, asset, 1.0, "raster:scale", "scale")
    offset = _declared(item, asset, 0.0, "raster:offset", "offset")
    nodata = _declared(item, asset, None, "nodata")
    conflict = None
    if _is_sentinel_2_reflectance(item, key):
        scale, nodata = scale or [products.SENTINEL_2_SCALE], nodata or [0.0]
        shifted_offset = -products.SENTINEL_2_SHIFT * (scale[0] or products.SENTINEL_2_SCALE)
        resolved = _sentinel_2_offset(item, asset, offset[0] if offset else None, shifted_offset)
        if isinstance(resolved, str):
            offset, conflict = None, resolved
        else:
            offset = [resolved]
    elif not (scale or offset) and (known := _landsat_scaling(item, key)):
        scale, offset, nodata = [known.scale], [known.offset], nodata or [0.0]
    return {"scale": scale, "offset": offset, "nodata": nodata, "offset_doubt": conflict}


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


def _landsat_scaling(item: Item, key: str) -> products.Scaling | None:
    """Return the scaling of a Collection 2 Level-2 band, which USGS's own Items leave out."""
    if not _LANDSAT.search(_product_names(item)):
        return None
    asset = item["assets"][key]
    if named := _LANDSAT_BAND.search(key) or _LANDSAT_BAND.search(path_of(asset.get("href") or "")):
        return products.LANDSAT_SCALINGS[named[1].upper()]
    name = common_name(asset) or key.lower()
    if name.startswith("lwir"):
        return products.LANDSAT_SCALINGS["ST"]
    return products.LANDSAT_SCALINGS["SR"] if _BAND_NAME.match(name) else None


def _is_sentinel_2_reflectance(item: Item, key: str) -> bool:
    asset = item["assets"][key]
    href = path_of(asset.get("href") or "")
    numbered = _BAND_NUMBER.search(key) or _BAND_NUMBER.search(href)
    named = _BAND_NAME.match(common_name(asset) or key.lower())
    is_product = _SENTINEL_2.search(_product_names(item)) or products.baseline_in(href) is not None
    return bool((numbered or named) and is_product and "/MSK_" not in href)


def _baseline(item: Item, href: str) -> float | None:
    stated = str(_first(item["properties"], *_BASELINE))
    if re.fullmatch(r"\d\d?(\.\d+)?", stated):
        return float(stated)
    in_name = _BASELINE_IN_NAME.search(_product_names(item))
    return float(".".join(in_name.groups())) if in_name else products.baseline_in(href)


def _sentinel_2_offset(
    item: Item, asset: Mapping[str, Any], declared: float | None, shifted_offset: float
) -> float | str:
    """Return the offset of a Sentinel-2 reflectance band, or why it cannot be known."""
    corrected = _first(item["properties"], *_CORRECTED)
    href, collection = asset.get("href") or "", item.get("collection") or ""
    baseline = _baseline(item, href)
    # Earth Search's older collections remove the offset from most COGs' pixels, yet still declare
    # it (Element84/earth-search#9). JPEG 2000 assets and Collection 1 keep ESA's pixel values.
    maybe_corrected = (
        corrected is not None or "sentinel-cogs" in href or collection.endswith("l2a-cogs")
    ) and not (href.endswith(".jp2") or "-c1-" in collection)
    if maybe_corrected and corrected is True:
        return 0.0
    if maybe_corrected and (baseline is None or baseline >= products.FIRST_SHIFTED_BASELINE):
        # Some Earth Search Items have corrected pixels although their flag says otherwise
        # (Element84/earth-search#66 and #71).
        return (
            "Earth Search has removed the Sentinel-2 offset of 1000 from many Items "
            "that, like this one, do not have earthsearch:boa_offset_applied set to true"
        )
    if baseline is None:
        unknown = "the Item gives no Sentinel-2 processing baseline, on which the offset depends"
        return unknown if declared is None else declared
    expected = shifted_offset if baseline >= products.FIRST_SHIFTED_BASELINE else 0.0
    if declared is None or math.isclose(declared, expected, rel_tol=1e-6):
        return expected
    return (
        f"the Item declares the offset {declared:g}, "
        f"but Sentinel-2 baseline {baseline:05.2f} has {expected:g}"
    )
