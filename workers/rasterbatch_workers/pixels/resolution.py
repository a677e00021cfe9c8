"""The choices behind `--resolution`: the new grid, the bands that hold classes, the overview."""

import functools
import math
from typing import NamedTuple

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.raster import RasterMetadata
from rasterbatch_workers.core.units import Asset
from rasterbatch_workers.pixels import band_names
from rasterbatch_workers.pixels.binding import bind
from rasterbatch_workers.pixels.formulas import Band
from rasterbatch_workers.pixels.proximity import Proximity
from rasterbatch_workers.pixels.scaling import alpha_band, nodata_of
from rasterbatch_workers.pixels.selection import BandSelection

MAX_REFINEMENT = 1000
MAX_AVERAGED_PIXELS = 2**24
_TOLERANCE = 1e-6


class Resampling(NamedTuple):
    """How one raster is brought to the job's resolution."""

    grid: GeoBox
    overview: int | None
    """The position of the overview to read; None for the full resolution."""
    averaged: frozenset[int]
    """The bands to average. The others take the nearest pixel."""
    nodata: tuple[float | None, ...]
    alpha: int | None


def resampling_of(asset: Asset, info: RasterMetadata, selection: BandSelection) -> Resampling:
    """Raises ObjectError if the raster has no size in metres, or the change is too great."""
    metres = selection.resolution_m
    assert metres
    if not asset.name:
        selection = bind(selection, [asset], [info])
    sizes = Proximity(asset.uri, info.grid, "--resolution").pixel_size_m
    factors = metres / sizes[0], metres / sizes[1]
    classes, nodata = _class_bands(asset, info, selection), nodata_of(info, asset, selection)
    # An overview that was built without knowing the nodata value has blended it with the data.
    is_foreign = (str(ours) != str(own) for ours, own in zip(nodata, info.nodata, strict=True))
    may_blend = not classes and not any(is_foreign)
    usable = [
        (factor, position)
        for position, (factor, blends) in enumerate(info.overviews or ())
        if factor <= min(factors) * (1 + _TOLERANCE) and (may_blend or not blends)
    ]
    factor, overview = max(usable) if usable else (1, None)
    alpha, averaged = alpha_band(info, asset, selection), frozenset[int]()
    if selection.resampling == "average":
        averaged = frozenset(range(1, info.bands + 1)) - classes - {alpha}
    detail = f"its pixels of {sizes[0]:.3g} m are too"
    if min(factors) < 1 / MAX_REFINEMENT:
        detail += f" large; --resolution can be at most {MAX_REFINEMENT} times finer"
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
    if averaged and math.prod(factors) / factor**2 > MAX_AVERAGED_PIXELS:
        detail += " many to average; add overviews, or use --resampling nearest"
        raise ObjectError(asset.uri, Reason.TOO_LARGE, detail)
    return Resampling(_scaled_grid(info.grid, *factors), overview, averaged, nodata, alpha)


def _class_bands(asset: Asset, info: RasterMetadata, selection: BandSelection) -> set[int]:
    """Return the bands whose values must not be blended."""
    every = set(range(1, info.bands + 1))
    known = band_names.of_asset(asset.name, asset.uri, asset.band_names)
    is_mask = asset.name.lower() == "fmask" or (known and known[0] in band_names.CLEAR_TESTS)
    if selection.counts_classes or info.palette or is_mask:
        return every
    described = enumerate(band_names.of_descriptions(info.descriptions), 1)
    masks = {band for band, name in described if name in band_names.CLEAR_TESTS}
    terms = (term for formula in selection.formulas.values() for term in formula.terms)
    computed = {term for term in terms if isinstance(term, Band)}
    tested = {band for formula in selection.all_formulas for band in formula.bands} - computed
    names = {asset.name, "", *known}
    only_tested = {band.number for band in tested if band.asset in names}
    is_output = not selection.formulas and (not asset.name or asset.name in selection.assets)
    if is_output and info.bands == 1:
        return masks
    return masks | (only_tested - set(selection.bands if not asset.name else ()))


@functools.lru_cache(maxsize=256)
def _scaled_grid(grid: GeoBox, col_factor: float, row_factor: float) -> GeoBox:
    """Return the grid whose pixels are so many times as large, and have their centres on `grid`."""
    if max(abs(col_factor - 1), abs(row_factor - 1)) < _TOLERANCE:
        return grid
    a, b, c, d, e, f = grid.transform or ()
    if b or d:
        scaled = a * col_factor, b * row_factor, c, d * col_factor, e * row_factor, f
        size = max(1, round(grid.width / col_factor)), max(1, round(grid.height / row_factor))
        return GeoBox(*size, scaled, grid.crs)
    left, col_step, width = _scaled_axis(c, a, grid.width, col_factor)
    top, row_step, height = _scaled_axis(f, e, grid.height, row_factor)
    return GeoBox(width, height, (col_step, 0.0, left, 0.0, row_step, top), grid.crs)


def _scaled_axis(start: float, step: float, count: int, factor: float) -> tuple[float, float, int]:
    """Return the start, step and count of the new pixels along one axis.

    They are counted from the old pixels' edge that is next to the origin of the CRS. All the tiles
    of one lattice have that edge in common, so they share the new lattice too.
    """
    new_step = float(f"{step * factor:.12g}")
    anchor = round(start / abs(step) % 1, 6) % 1 * abs(step)
    begin, end = ((edge - anchor) / new_step for edge in (start, start + step * count))
    first, stop = (math.ceil(edge - 0.5 - _TOLERANCE) for edge in (begin, end))
    if first == stop:
        first = math.floor((begin + end) / 2)
    return anchor + first * new_step, new_step, max(1, stop - first)
