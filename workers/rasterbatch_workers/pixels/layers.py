"""Choosing the layers of a unit's assets, and grouping its output bands into scenes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.raster import Raster, RasterMetadata
from rasterbatch_workers.core.units import STORED_BANDS, Asset, Unit
from rasterbatch_workers.pixels import alignment
from rasterbatch_workers.pixels.binding import bind
from rasterbatch_workers.pixels.formulas import Formula
from rasterbatch_workers.pixels.scaling import ScaleOffsetNodata, alpha_band
from rasterbatch_workers.pixels.scene import GridMode, Layer, Scene
from rasterbatch_workers.pixels.selection import BandSelection


def scenes_of(
    unit: Unit, rasters: Sequence[Raster], band_selection: BandSelection, grid_mode: GridMode
) -> list[Scene]:
    """Return a unit's output bands, as one scene for each grid on which they are computed.

    With the form "bands", each output band is computed on the finest grid of the assets that it
    uses. With "image", all output bands share the finest of those grids. With "assets", there is
    also one grid, and the bands of assets that are not output are read as well.

    The condition is evaluated on each scene's grid, and does not affect the choice of grid. A unit
    that specifies its own grid is always one scene.
    """
    band_selection = _bound(band_selection, unit, rasters)
    layers, formulas = _layers_and_formulas(unit, rasters, band_selection, grid_mode)
    uri, where = unit.name, band_selection.where
    if unit.grid:
        return [Scene(uri, layers, formulas, where, _finest(layers)._replace(grid=unit.grid))]
    if len(layers) == 1:
        return [Scene(uri, layers, formulas, where, rasters[0].info)]
    if grid_mode == "assets":
        wanted = [
            layer for layer in layers if not band_selection.only_in_condition(layer.asset.name)
        ]
        return [Scene(uri, layers, formulas, where, _finest(wanted or layers))]
    if grid_mode == "image":
        wanted = [
            each for each in layers if each.names or any(map(each.is_used_by, formulas.values()))
        ]
        return [Scene(uri, layers, formulas, where, _finest(wanted or layers))]
    return _split_by_grid(uri, layers, formulas, where)


def scene_like(
    model: Scene,
    unit: Unit,
    rasters: Sequence[Raster],
    band_selection: BandSelection,
    grid_mode: GridMode,
) -> Scene:
    """Return the scene that computes the output bands of `model` from the assets of `unit`.

    Raises ObjectError if these assets do not give the same bands.
    """
    band_selection = _bound(band_selection, unit, rasters)
    layers, formulas = _layers_and_formulas(unit, rasters, band_selection, grid_mode)
    names = [name for layer in layers for name in layer.names]
    formulas = {name: formula for name, formula in formulas.items() if name in model.names}
    if grid_mode == "bands":
        layers = [
            each._replace(names=()) if set(each.names).isdisjoint(model.names) else each
            for each in layers
        ]
        layers = _needed(layers, formulas, band_selection.where)
    places = {name: place for place, name in enumerate(model.names)}
    layers.sort(key=lambda layer: places.get(next(iter(layer.names), ""), len(places)))
    if (*(name for layer in layers for name in layer.names), *formulas) != model.names:
        detail = (
            f"its scene has the bands {', '.join(names)}, but another scene of the period has "
            f"{', '.join(model.names)}; name what they share with --bands or --expr"
        )
        raise ObjectError(unit.assets[0].uri, Reason.UNSUITABLE, detail)
    outputs = [e for e in layers if e.names or any(map(e.is_used_by, formulas.values()))]
    scene = Scene(unit.name, layers, formulas, band_selection.where, _finest(outputs or layers))
    for name, own, other in zip(model.names, scene.descriptions, model.descriptions, strict=True):
        if own and other and own != other and own in model.descriptions:
            detail = (
                f"its band {name} is {own}, but that of another scene of the period is {other}; "
                "name the bands by their descriptions in --expr"
            )
            raise ObjectError(unit.assets[0].uri, Reason.UNSUITABLE, detail)
    return scene


def _bound(selection: BandSelection, unit: Unit, rasters: Sequence[Raster]) -> BandSelection:
    """Return the formulas that are asked of a unit, which may lack the assets of the others."""
    if unit.bands is not None:
        selection = replace(
            selection,
            formulas={
                name: each for name, each in selection.formulas.items() if name in unit.bands
            },
            indices=tuple(name for name in selection.indices if name in unit.bands),
        )
    return bind(selection, unit.assets, [raster.info for raster in rasters])


def _layers_and_formulas(
    unit: Unit, rasters: Sequence[Raster], band_selection: BandSelection, grid_mode: GridMode
) -> tuple[list[Layer], Mapping[str, Formula]]:
    single = len(unit.assets) == 1
    layers = [
        _layer(asset, raster, band_selection, single=single, read_all_bands=grid_mode == "assets")
        for asset, raster in zip(unit.assets, rasters, strict=True)
    ]
    if unit.bands is not None and STORED_BANDS not in unit.bands:
        layers = [layer._replace(names=()) for layer in layers]
    return layers, band_selection.formulas


def _needed(
    layers: Sequence[Layer], formulas: Mapping[str, Formula], where: Formula | None
) -> list[Layer]:
    used = [*formulas.values(), where]
    return [layer for layer in layers if layer.names or any(map(layer.is_used_by, used))]


def _split_by_grid(
    uri: str, layers: list[Layer], all_formulas: Mapping[str, Formula], where: Formula | None
) -> list[Scene]:
    targets = {
        name: _finest([layer for layer in layers if layer.is_used_by(formula)])
        for name, formula in all_formulas.items()
    }
    infos = [*(layer.raster.info for layer in layers if layer.names), *targets.values()]
    by_grid: dict[GeoBox, RasterMetadata] = {}
    for info in infos or [_finest(layers)]:
        by_grid.setdefault(info.grid, info)
    scenes = []
    for grid, info in by_grid.items():
        formulas = {name: f for name, f in all_formulas.items() if targets[name].grid == grid}
        own = [
            each if each.raster.info.grid == grid else each._replace(names=()) for each in layers
        ]
        scenes.append(Scene(uri, _needed(own, formulas, where), formulas, where, info))
    return scenes


def _finest(layers: Sequence[Layer]) -> RasterMetadata:
    infos = (layer.raster.info for layer in layers)
    return min(infos, key=lambda info: alignment.pixel_area(info.grid))


def _is_output(name: str, band_selection: BandSelection, *, single: bool) -> bool:
    if band_selection.formulas and not band_selection.bands:
        return False
    if single or band_selection.assets:
        return single or name in band_selection.assets
    return not (band_selection.where and name in band_selection.where.assets)


def _layer(
    asset: Asset,
    raster: Raster,
    band_selection: BandSelection,
    *,
    single: bool,
    read_all_bands: bool,
) -> Layer:
    info, is_output = raster.info, _is_output(asset.name, band_selection, single=single)
    every = range(1, info.bands + 1)
    output_bands = (band_selection.bands or every) if is_output else every if read_all_bands else ()
    bands = tuple(dict.fromkeys([*output_bands, *band_selection.named_bands(asset.name)])) or (1,)
    if max(bands) > info.bands:
        detail = f"it has {info.bands} band(s), so no b{max(bands)}"
        raise ObjectError(asset.uri, Reason.UNSUITABLE, detail)
    prefix = "" if single else f"{asset.name}."
    names = tuple([f"{prefix}b{band}" for band in output_bands]) if is_output else ()
    scaling = ScaleOffsetNodata.resolve(info, asset, band_selection, bands)
    return Layer(
        asset,
        raster,
        bands,
        len(output_bands),
        scaling,
        names,
        alpha_band(info, asset, band_selection),
    )
