"""The common names of an asset's bands, by which a formula finds them in any product.

The scheduler uses these rules to choose a scene's assets, and a worker uses them again to find
the bands among those assets.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from rasterbatch_workers.core.errors import InputError

BandNames = tuple[str | None, ...]
"""A name for each band of an asset, or one name for an asset that is a band or a mask."""

CLEAR = "clear"
CLEAR_TESTS = {
    # Dark areas, vegetation, bare soil, water and unclassified pixels, as openEO keeps them.
    "scl": "mask in (2, 4, 5, 6, 7)",
    # Bits 0 to 5 are fill, dilated cloud, cirrus, cloud, shadow and snow.
    "qa_pixel": "mask & 63 == 0",
    # Bits 1 to 4 are cloud, adjacent to cloud, shadow and snow. The fill value 255 has them all.
    "hls_fmask": "mask & 30 == 0",
    "udm2": "mask == 1",
}
"""The test that `clear` stands for, by the name of the mask."""

# The names that can stand for a name in a formula, best first.
_ALTERNATIVES = {
    CLEAR: tuple(CLEAR_TESTS),
    # Landsat has only the narrow near-infrared band.
    "nir": ("nir", "nir08"),
    "rededge1": ("rededge1", "rededge071", "rededge"),
}
_SENTINEL_2 = {
    "B01": "coastal",
    "B02": "blue",
    "B03": "green",
    "B04": "red",
    "B05": "rededge1",
    "B06": "rededge2",
    "B07": "rededge3",
    "B08": "nir",
    "B8A": "nir08",
    "B09": "nir09",
    "B10": "cirrus",
    "B11": "swir16",
    "B12": "swir22",
}
_OLI = {1: "coastal", 2: "blue", 3: "green", 4: "red", 5: "nir08", 6: "swir16", 7: "swir22"}
_TM = {1: "blue", 2: "green", 3: "red", 4: "nir08", 5: "swir16", 7: "swir22"}
_PRODUCT_BANDS = {
    "sentinel_2": _SENTINEL_2,
    "hls_s30": _SENTINEL_2 | {"FMASK": "hls_fmask"},
    "hls_l30": {f"B0{number}": name for number, name in _OLI.items()} | {"FMASK": "hls_fmask"},
    "landsat_oli": {f"SR_B{number}": name for number, name in _OLI.items()},
    "landsat_tm": {f"SR_B{number}": name for number, name in _TM.items()},
}
_PRODUCT = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?P<hls_s30>HLS\.?S30)|(?P<hls_l30>HLS\.?L30)"
    r"|(?P<landsat_oli>L[CO]0[89]_)|(?P<landsat_tm>(?:LT0[45]|LE07)_)"
    r"|(?P<sentinel_2>S2[A-D]_|MSIL(?:1C|2A)|T\d\d[A-Z]{3}_\d{8}T\d{6}_"
    r"|(?<![^/])(?i:sentinel-?s?2(?:-c1)?(?:-l1c|-l2a)?(?:-cogs)?)/))"
)
_PRODUCT_BAND = re.compile(r"(?i)(SR_)?B\d[\dA]?")
_RESOLUTION = re.compile(r"(?i)_(\d0)m$")
_MASK = re.compile(r"(?i)scl|qa_pixel|(?:\w+_)?(udm2)(?:_clip)?")
_PLANET_IMAGE = re.compile(r"3B_AnalyticMS(?:_SR)?(_8b)?(?:_harmonized)?(?:_clip)?\.tif$")
_PLANET_4_BANDS = ("blue", "green", "red", "nir")
_PLANET_8_BANDS = ("coastal", "blue", "green05", "green", "yellow", "red", "rededge", "nir")
_COMMON = frozenset({*_SENTINEL_2.values(), *_ALTERNATIVES["rededge1"]})


class Found(NamedTuple):
    """Where a name of a formula is among the assets of a scene."""

    position: int
    band: int | None
    """The band of an asset with several named bands; None where the name means the asset."""
    name: str
    """The name under which it was found, such as nir08 for nir."""


def of_product(asset: str, key: str) -> BandNames:
    """Return the band names that follow from a product's own name for an asset, if any do.

    A name such as B05 means nothing unless `key` shows the product. If `key` names several
    products, the last one counts, since it is nearest to the file.
    """
    path = key.partition("?")[0]
    if "AnalyticMS" in path and (planet := _PLANET_IMAGE.search(path)):
        return _PLANET_8_BANDS if planet[1] else _PLANET_4_BANDS
    own = _RESOLUTION.sub("", asset).upper()
    if mask := _MASK.fullmatch(own):
        return ((mask[1] or own).lower(),)
    if own != "FMASK" and not _PRODUCT_BAND.fullmatch(own):
        return ()
    if f"_SR_{own}." in path:
        own = f"SR_{own}"
    products = [match.lastgroup or "" for match in _PRODUCT.finditer(path)]
    name = _PRODUCT_BANDS[products[-1]].get(own) if products else None
    return (name,) if name else ()


def of_asset(asset: str, uri: str, declared: Sequence[str | None] | None) -> BandNames:
    """Return the band names that the catalog declares, or else those that the key shows."""
    if declared is not None:
        return tuple(declared)
    return (asset.lower(),) if asset.lower() in _COMMON else of_product(asset, uri)


def of_descriptions(descriptions: Sequence[str | None]) -> BandNames:
    """Return band descriptions as names of formulas: "Near infrared" becomes near_infrared."""
    return tuple(text and re.sub(r"\W+", "_", text.strip().lower()) for text in descriptions)


def find(name: str, assets: Sequence[tuple[str, BandNames]]) -> Found | None:
    """Return where a common name or `clear` is, given each asset's name and band names.

    An asset of one band is better than a band of a stack, and B04_10m is better than B04_20m.
    Raises InputError if several are equally good.
    """
    for wanted in _ALTERNATIVES.get(name, (name,)):
        ranked = sorted(
            ((len(names) > 1, _resolution_m(asset)), position)
            for position, (asset, names) in enumerate(assets)
            if names.count(wanted) == 1
        )
        best = [position for rank, position in ranked if rank == ranked[0][0]]
        if len(best) > 1:
            choices = ", ".join(assets[position][0] for position in best)
            raise InputError(f"{name} could be any of the assets {choices}; name one")
        if best:
            names = assets[best[0]][1]
            return Found(best[0], names.index(wanted) + 1 if len(names) > 1 else None, wanted)
    return None


def _resolution_m(asset: str) -> int:
    return int(found[1]) if (found := _RESOLUTION.search(asset)) else 0


@functools.lru_cache(maxsize=64)
def spellings(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names, followed by those of several words that products have for the same assets.

    A template needs them to split a key such as x_SR_B4.TIF at the right underscore.
    """
    wanted = {each for name in names for each in _ALTERNATIVES.get(name, (name,))}
    landsat = [f"SR_B{n}" for bands in (_OLI, _TM) for n, name in bands.items() if name in wanted]
    numbers = [number for number, name in (_SENTINEL_2 | {"SCL": "scl"}).items() if name in wanted]
    sentinel_2 = [f"{number}_{metres}m" for number in numbers for metres in (10, 20, 60)]
    masks = ["QA_PIXEL"] if "qa_pixel" in wanted else []
    return tuple(dict.fromkeys([*names, *landsat, *sentinel_2, *masks]))


def advice(absent: Sequence[str], available: Sequence[str]) -> str:
    """Return a sentence to append to an error about names that no asset has; it may be empty."""
    if CLEAR in absent:
        return (
            ". `clear` needs Sentinel-2's SCL, Landsat's QA_PIXEL, the Fmask of HLS or Planet's "
            "UDM2; write the test of any other mask yourself, as in --where 'mask == 0'"
        )
    if _COMMON.intersection(absent) and any(map(_PRODUCT_BAND.match, available)):
        return (
            ". A band's number means different things in different products, so it is used only "
            "if the key names a product that has this band; otherwise write the formula with the "
            "assets' own names, as in 'ndvi=(B08-B04)/(B08+B04)'"
        )
    return ""
