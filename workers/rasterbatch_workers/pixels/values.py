"""What is data, and what it measures."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.messages import ALL_ASSETS, Asset, Recipe
from rasterbatch_workers.readers.raster import Info, Pixels

Mask = NDArray[np.bool_]
# GDAL takes a float for nodata when it is this close to it.
_NODATA_TOLERANCE = 4 * float(np.finfo(np.float32).eps)


class Calibration(NamedTuple):
    """How the stored numbers of some bands become physical values; one entry per band."""

    nodata: tuple[float | None, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    @classmethod
    def resolve(
        cls, info: Info, asset: Asset, recipe: Recipe, bands: Sequence[int]
    ) -> "Calibration":
        """Take the user's word, else the file's, else the catalogue's."""
        declared_elsewhere = asset.nodata or asset.scale or asset.offset
        overridden = recipe.nodata or recipe.scale or recipe.offset or recipe.raw
        uniform = len({*info.nodata}) == len({*info.scales}) == len({*info.offsets}) == 1
        if uniform and not declared_elsewhere and not overridden:  # The usual case, kept cheap.
            count = len(bands)
            return cls(
                (_file_nodata(info, 0),) * count, info.scales[:1] * count, info.offsets[:1] * count
            )
        nodata, scale, offset = (
            _stated(overrides, asset.name)
            for overrides in (recipe.nodata, recipe.scale, recipe.offset)
        )
        rows = []
        for index in (band - 1 for band in bands):
            declared = info.scales[index], info.offsets[index]
            if recipe.raw:
                declared = 1.0, 0.0
            elif declared == (1, 0):
                declared = _of_band(asset.scale, index) or 1.0, _of_band(asset.offset, index) or 0.0
            rows.append(
                (
                    _first(nodata, _file_nodata(info, index), _of_band(asset.nodata, index)),
                    declared[0] if scale is None else scale,
                    declared[1] if offset is None else offset,
                )
            )
        return cls(*zip(*rows, strict=True))

    @property
    def rescales(self) -> bool:
        return set(self.scales) != {1} or any(self.offsets)

    def mask(self, stored: Pixels) -> Pixels:
        """Return the pixels with nodata hidden."""
        values, hidden = stored
        if len(set(self.nodata)) == 1:
            return Pixels(values, either(hidden, _is_nodata(values, self.nodata[0])))
        found = [_is_nodata(band, value) for band, value in zip(values, self.nodata, strict=True)]
        if any(band is not None for band in found):
            clear = np.zeros(values.shape[1:], bool)
            hidden = either(hidden, np.stack([clear if band is None else band for band in found]))
        return Pixels(values, hidden)

    def rescale(self, masked: Pixels) -> Pixels:
        if not self.rescales:
            return masked
        per_band = (-1,) + (1,) * (masked.values.ndim - 1)
        values = np.multiply(masked.values, np.reshape(self.scales, per_band), dtype=np.float64)
        values += np.reshape(self.offsets, per_band)
        return Pixels(values, masked.hidden)


@functools.lru_cache(maxsize=256)
def describe(asset: str, calibration: Calibration) -> str:
    """Return a calibration in words, for the record."""
    words = [
        f"{name}=" + ",".join("none" if v is None else f"{v:.10g}" for v in _distinct(values))
        for name, values in zip(("nodata", "scale", "offset"), calibration, strict=True)
    ]
    return " ".join([f"{asset}:", *words] if asset else words)


def either(one: Mask | None, other: Mask | None) -> Mask | None:
    if one is None or other is None:
        return other if one is None else one
    return one | other


def _distinct(values: tuple[float | None, ...]) -> tuple[float | None, ...]:
    return values[:1] if len(set(map(str, values))) == 1 else values


def _file_nodata(info: Info, index: int) -> float | None:
    """Return a band's nodata as GDAL's mask takes it: for integers, without its fraction."""
    nodata = info.nodata[index]
    if nodata is not None and "int" in info.dtype and math.isfinite(nodata):
        return float(int(nodata))
    return nodata


def _stated(overrides: Mapping[str, float], asset: str) -> float | None:
    return overrides.get(asset, overrides.get(ALL_ASSETS))


def _first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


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
        margin = abs(nodata) * _NODATA_TOLERANCE if math.isfinite(nodata) else 0
        found = (values >= np.float64(nodata - margin)) & (values <= np.float64(nodata + margin))
    return found if found.any() else None
