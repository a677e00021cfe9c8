"""Masking nodata, and converting stored values to physical values with scale and offset."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.raster import Pixels, RasterMetadata
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.pixels import products
from rasterbatch_workers.pixels.selection import BandSelection

Mask = NDArray[np.bool_]
# GDAL treats a float as nodata if it differs from nodata by less than this share of their sum.
_NODATA_TOLERANCE = 2 * float(np.finfo(np.float32).eps)
# Scales within this relative tolerance are equal, since one may have been rounded to float32.
_SAME_SCALE = 1e-6


class ScaleOffsetNodata(NamedTuple):
    """How the stored numbers of some bands become physical values; one entry per band."""

    nodata: tuple[float | None, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    @classmethod
    def resolve(
        cls, info: RasterMetadata, asset: Asset, band_selection: BandSelection, bands: Sequence[int]
    ) -> "ScaleOffsetNodata":
        """Return the user's overrides, or else what the file or the catalogue declares.

        Raises ObjectError if the file and the catalogue disagree on a scale or an offset, or if the
        offset cannot be determined.
        """
        asset = _with_product_scaling(info, asset, band_selection)
        declared_elsewhere = asset.nodata or asset.scale or asset.offset
        overridden = (
            band_selection.nodata
            or band_selection.scale
            or band_selection.offset
            or band_selection.raw
        )
        uniform = len({*info.nodata}) == len({*info.scales}) == len({*info.offsets}) == 1
        if uniform and not declared_elsewhere and not overridden:  # The usual case, kept cheap.
            count = len(bands)
            return cls(
                (_file_nodata(info, 0),) * count, info.scales[:1] * count, info.offsets[:1] * count
            )
        rows = [
            (
                _nodata(info, asset, band_selection, band - 1),
                *_scaling(info, asset, band_selection, band - 1),
            )
            for band in bands
        ]
        return cls(*zip(*rows, strict=True))

    @property
    def rescales(self) -> bool:
        return set(self.scales) != {1} or any(self.offsets)

    def rescales_band(self, position: int) -> bool:
        return (self.scales[position], self.offsets[position]) != (1, 0)

    def mask(self, stored: Pixels) -> Pixels:
        """Return the pixels with nodata masked."""
        values, mask = stored
        if len(set(self.nodata)) == 1:
            return Pixels(values, union_masks(mask, _is_nodata(values, self.nodata[0])))
        found = [_is_nodata(band, value) for band, value in zip(values, self.nodata, strict=True)]
        if any(band is not None for band in found):
            clear = np.zeros(values.shape[1:], bool)
            mask = union_masks(mask, np.stack([clear if band is None else band for band in found]))
        return Pixels(values, mask)

    def rescale(self, masked: Pixels) -> Pixels:
        if not self.rescales:
            return masked
        per_band = (-1,) + (1,) * (masked.values.ndim - 1)
        values = np.multiply(masked.values, np.reshape(self.scales, per_band), dtype=np.float64)
        values += np.reshape(self.offsets, per_band)
        return Pixels(values, masked.mask)


@functools.lru_cache(maxsize=256)
def describe(asset: str, scaling: ScaleOffsetNodata) -> str:
    """Return an asset's nodata, scale and offset as text for the run record."""
    words = [
        f"{name}=" + ",".join("none" if v is None else f"{v:.10g}" for v in _distinct(values))
        for name, values in zip(("nodata", "scale", "offset"), scaling, strict=True)
    ]
    return " ".join([f"{asset}:", *words] if asset else words)


def alpha_band(info: RasterMetadata, asset: Asset, band_selection: BandSelection) -> int | None:
    """Return the alpha band, whose zeros mask the other bands; None if a formula uses it.

    GDAL tags the last of four byte bands as alpha by default, also where it is near infrared.
    """
    return (
        info.alpha
        if info.alpha and info.alpha not in band_selection.named_bands(asset.name)
        else None
    )


def nodata_of(
    info: RasterMetadata, asset: Asset, band_selection: BandSelection
) -> tuple[float | None, ...]:
    """Return the nodata value of each band, from whichever source gives one."""
    if not asset.nodata and _is_as_delivered(info) and products.scaling_of(asset.uri):
        asset = asset._replace(nodata=(0.0,))
    return tuple(_nodata(info, asset, band_selection, index) for index in range(info.bands))


def lacks_nodata(info: RasterMetadata, asset: Asset, band_selection: BandSelection) -> bool:
    """Return whether some band has no nodata, mask or alpha, from any source that is known."""
    if info.has_mask or alpha_band(info, asset, band_selection):
        return False
    if _is_as_delivered(info) and products.scaling_of(asset.uri):
        return False
    return any(_nodata(info, asset, band_selection, index) is None for index in range(info.bands))


def union_masks(one: Mask | None, other: Mask | None) -> Mask | None:
    """Return the union of two masks, where None masks nothing."""
    if one is None or other is None:
        return other if one is None else one
    return one | other


def _distinct(values: tuple[float | None, ...]) -> tuple[float | None, ...]:
    return values[:1] if len(set(map(str, values))) == 1 else values


def _file_nodata(info: RasterMetadata, index: int) -> float | None:
    """Return a band's nodata as GDAL's mask takes it: for integers, without its fraction."""
    nodata = info.nodata[index]
    if nodata is not None and "int" in info.dtype and math.isfinite(nodata):
        return float(int(nodata))
    return nodata


def _nodata(
    info: RasterMetadata, asset: Asset, band_selection: BandSelection, index: int
) -> float | None:
    by_user = band_selection.nodata_for(asset.name)
    candidates = by_user, _file_nodata(info, index), _of_band(asset.nodata, index)
    return next((value for value in candidates if value is not None), None)


def _scaling(
    info: RasterMetadata, asset: Asset, band_selection: BandSelection, index: int
) -> tuple[float, float]:
    """Return the scale and offset of one band."""
    in_file = info.scales[index], info.offsets[index]
    # GDAL cannot tell a file that declares nothing from one that declares 1 and 0.
    file_declares = in_file != (1, 0)
    resolved = []
    for name, own, neutral in zip(("scale", "offset"), in_file, (1.0, 0.0), strict=True):
        by_user = band_selection.override_for(getattr(band_selection, name), asset.name)
        listed = _of_band(getattr(asset, name), index)
        if by_user is not None or band_selection.raw:
            resolved.append(neutral if by_user is None else by_user)
        elif not file_declares:
            resolved.append(listed or neutral)
        elif listed is None or math.isclose(own, listed, rel_tol=_SAME_SCALE):
            resolved.append(own)
        else:
            problem = (
                f"the file declares the {name} {own:g}, but its catalogue or product has {listed:g}"
            )
            raise _ambiguous_scaling_error(asset, name, problem)
    return resolved[0], resolved[1]


def _with_product_scaling(
    info: RasterMetadata, asset: Asset, band_selection: BandSelection
) -> Asset:
    """Return the asset with the scaling of its product, which its catalog or its key may show."""
    if any(info.offsets):
        return asset
    if asset.scale or asset.offset:
        known = _scaling_from_catalog(info, asset, band_selection)
    else:
        known = _scaling_from_key(info, asset, band_selection)
    if known is None:
        return asset
    scale = band_selection.override_for(band_selection.scale, asset.name)
    offset = band_selection.override_for(band_selection.offset, asset.name)
    if scale is None and offset is not None and offset <= -1:
        problem = (
            f"its product has the scale {known.scale:g}, which an offset of {offset:g} cannot fit"
        )
        _refuse_unless_raw(asset, band_selection, "scale", problem)
    # The product defines its offset in stored units, so a user's scale applies to the offset too.
    shift = known.offset if scale is None else known.offset * (scale / known.scale)
    return asset._replace(scale=(known.scale,), offset=(shift,), nodata=asset.nodata or (0.0,))


def _scaling_from_catalog(
    info: RasterMetadata, asset: Asset, band_selection: BandSelection
) -> products.Scaling | None:
    """Return the scaling of the catalog's product, and refuse floats that it may not fit."""
    known = products.scaling_in_catalog(asset)
    if known and "float" in info.dtype and set(info.scales) == {1}:
        problem = "it holds floats, which may be scaled already, but its product has integers"
        if band_selection.override_for(band_selection.scale, asset.name) is None:
            _refuse_unless_raw(asset, band_selection, "scale", problem)
        if known.offset and band_selection.override_for(band_selection.offset, asset.name) is None:
            _refuse_unless_raw(asset, band_selection, "offset", problem)
    return known


def _scaling_from_key(
    info: RasterMetadata, asset: Asset, band_selection: BandSelection
) -> products.Scaling | None:
    """Return the scaling of the key's product, and refuse a file whose offset is in doubt."""
    known = products.scaling_of(asset.uri)
    if known and _is_as_delivered(info):
        return known
    unstated = band_selection.override_for(band_selection.offset, asset.name) is None
    if unstated and _may_have_hidden_offset(info, asset.uri, known):
        problem = (
            "its key names a product whose reflectance has an offset, but the file is not one "
            "uint16 band of that product"
        )
        _refuse_unless_raw(asset, band_selection, "offset", problem)
    return None


def _may_have_hidden_offset(info: RasterMetadata, uri: str, known: products.Scaling | None) -> bool:
    """Return whether a file that someone made from a product may still hold its stored numbers."""
    if info.dtype not in ("uint16", "int16", "uint32", "int32"):
        return False
    if known is not None:
        return known.offset != 0
    return info.bands > 1 and (products.baseline_in(uri) or 0) >= products.FIRST_SHIFTED_BASELINE


def _refuse_unless_raw(
    asset: Asset, band_selection: BandSelection, name: str, problem: str
) -> None:
    if not band_selection.raw:
        raise _ambiguous_scaling_error(asset, name, problem)


def _is_as_delivered(info: RasterMetadata) -> bool:
    """Return whether a file is uint16 without an offset, as Sentinel-2 and Landsat deliver it."""
    return info.dtype == "uint16" and not any(info.offsets)


def _ambiguous_scaling_error(asset: Asset, name: str, problem: str) -> ObjectError:
    flag = f"--{name} {asset.name}=VALUE" if asset.name else f"--{name} VALUE"
    detail = f"{problem}; state the right {name} with {flag}, or use --raw"
    return ObjectError(asset.uri, Reason.UNSUITABLE, detail)


def _of_band(values: Sequence[float | None] | None, index: int) -> float | None:
    if not values:
        return None
    return values[0] if len(values) == 1 else values[index] if index < len(values) else None


def _is_nodata(values: NDArray[Any], nodata: float | None) -> Mask | None:
    """Return where `values` are nodata, or None where none are."""
    if nodata is None or (values.dtype.kind != "f" and not float(nodata).is_integer()):
        return None
    found: Mask
    if values.dtype.kind != "f":
        found = values == int(nodata)
    elif math.isnan(nodata):
        found = np.isnan(values)
    else:
        found = _matches_float(values, nodata)
    return found if found.any() else None


def _matches_float(values: NDArray[Any], nodata: float) -> Mask:
    """Compare floats with nodata as GDAL's mask does, in the precision of the band."""
    with np.errstate(over="ignore", invalid="ignore"):
        wanted = values.dtype.type(nodata)
        if not np.isfinite(wanted):
            return np.asarray(values == np.float64(nodata))
        low, high = sorted(
            float(wanted) * ((1 + tolerance) / (1 - tolerance))
            for tolerance in (-_NODATA_TOLERANCE, _NODATA_TOLERANCE)
        )
        if low == high:
            return np.asarray(values == wanted)
        found: Mask = (values > np.float64(low)) & (values < np.float64(high))
        # Where GDAL's sum overflows, any difference is within its tolerance. That is how a tag
        # rounded to -3.4e38 comes to match the lowest float32.
        if np.isinf(abs(wanted) + np.finfo(values.dtype).max):
            found |= np.isinf(values + wanted) & np.isfinite(values)
        return found
