"""Rewriting a job's formulas in terms of the assets of one unit."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.raster import RasterMetadata
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.pixels import band_names, products
from rasterbatch_workers.pixels.band_names import CLEAR, CLEAR_TESTS, BandNames
from rasterbatch_workers.pixels.formulas import Band, Formula
from rasterbatch_workers.pixels.indices import INDICES
from rasterbatch_workers.pixels.scaling import ScaleOffsetNodata
from rasterbatch_workers.pixels.selection import BandSelection


def bind(
    selection: BandSelection, assets: Sequence[Asset], infos: Sequence[RasterMetadata]
) -> BandSelection:
    """Return the selection with common names and `clear` replaced by the bands of these assets.

    Raises ObjectError if the assets lack a band, or hold values that a known index cannot use.
    """
    formulas, own = selection.all_formulas, {"", *(asset.name for asset in assets)}
    foreign = {band for formula in formulas for band in formula.bands if band.asset not in own}
    has_near = any(formula.nears for formula in formulas)
    if foreign or has_near:
        named = [(a.name, band_names.of_asset(a.name, a.uri, a.band_names)) for a in assets]
        meanings = tuple((band, _meaning(band, assets, infos, named)) for band in sorted(foreign))
        selection = replace(
            selection,
            formulas={name: f.substitute(meanings) for name, f in selection.formulas.items()},
            where=selection.where and selection.where.substitute(meanings),
        )
        if has_near or Band(CLEAR, 1) in foreign:
            selection = _with_masks_as_stored(selection, named)
    for name in selection.indices:
        for asset, info in zip(assets, infos, strict=True):
            _check_index(name, selection, asset, info)
    return selection


def _meaning(
    band: Band,
    assets: Sequence[Asset],
    infos: Sequence[RasterMetadata],
    named: Sequence[tuple[str, BandNames]],
) -> Formula:
    found = band_names.find(band.asset, named)
    if found is None and len(assets) == 1 and not assets[0].name and band.number == 1:
        return _described(band.asset, assets[0], infos[0])
    if found is None or (band.number > 1 and (found.band or band.asset == CLEAR)):
        detail = f"its scene has no band {band.asset}.b{band.number}"
        raise ObjectError(assets[0].uri, Reason.UNSUITABLE, detail)
    asset, count = assets[found.position], len(named[found.position][1])
    if found.band and count != infos[found.position].bands:
        detail = (
            f"it has {infos[found.position].bands} band(s) where its catalogue or product has "
            f"{count}, so {band.asset} cannot be told; name bands by number, as in {asset.name}.b1"
        )
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
    meaning = Formula.of_band(Band(asset.name, found.band or band.number))
    return _clear(found.name, meaning) if band.asset == CLEAR else meaning


def _clear(kind: str, mask: Formula) -> Formula:
    return Formula.parse(CLEAR_TESTS[kind]).substitute(((Band("mask", 1), mask),))


def _described(name: str, asset: Asset, info: RasterMetadata) -> Formula:
    """Return the band of a single object that has this description."""
    names = band_names.of_descriptions(info.descriptions)
    (wanted,) = band_names.of_descriptions([name])
    is_repeated = names.count(wanted) > 1
    found = None if is_repeated else band_names.find(wanted or "", [("", names)])
    if found is None:
        listed = ", ".join(filter(None, names))
        detail = (
            f"{'several bands are' if is_repeated else 'no band is'} described as {name} "
            f"({f'its bands are {listed}' if listed else 'it has no descriptions'}); write b1, "
            "b2, ... for bands, or get assets from STAC or a --template with {asset}"
        )
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
    meaning = Formula.parse(f"b{found.band or 1}")
    return _clear(found.name, meaning) if name == CLEAR and wanted not in names else meaning


def _with_masks_as_stored(
    selection: BandSelection, named: Sequence[tuple[str, BandNames]]
) -> BandSelection:
    """Keep a scale, offset or nodata that is given for all assets away from the known masks."""
    masks = {asset: names[0] for asset, names in named if names and names[0] in CLEAR_TESTS}
    # In UDM2, 0 means cloud. As nodata, it would hide every cloud from `not clear`.
    no_nodata = {asset: math.nan for asset, name in masks.items() if name == "udm2"}
    return replace(selection, masks=frozenset(masks), nodata={**no_nodata, **selection.nodata})


def _check_index(name: str, selection: BandSelection, asset: Asset, info: RasterMetadata) -> None:
    """Raise ObjectError if a known index would be wrong on the stored integers of an asset."""
    used = [band.number for band in selection.formulas[name].bands if band.asset == asset.name]
    if not used or "int" not in info.dtype or max(used) > info.bands:
        return
    scaling = ScaleOffsetNodata.resolve(info, asset, selection, used)
    scale, offset = (
        selection.override_for(given, asset.name) for given in (selection.scale, selection.offset)
    )
    if INDICES[name.lower()].needs_reflectance and 1 in scaling.scales and scale is None:
        detail = (
            f"{name} needs reflectance from 0 to 1, but this file holds integers without a scale; "
            "state --scale, and --offset if the product has one"
        )
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
    is_stated = offset is not None or asset.offset or any(scaling.offsets) or selection.raw
    if not is_stated and products.hides_sentinel_2_offset(asset.uri):
        detail = (
            f"{name} depends on Sentinel-2's offset, but the key names no processing baseline; "
            "state --scale 0.0001 with --offset -0.1, or with --offset 0 if it has been removed"
        )
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
