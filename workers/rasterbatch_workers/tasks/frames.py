"""Windows one at a time, for the tasks that need them as images."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import rasterio.windows
from affine import Affine
from rasterio.crs import CRS

from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.masks.window_masks import WindowMasks
from rasterbatch_workers.pixels.scaling import union_masks
from rasterbatch_workers.pixels.scene import Scene, apply_mask
from rasterbatch_workers.tasks.window import Frame, Window

_FRAME_FIELDS = tuple(field.name for field in fields(Frame))


@functools.lru_cache(maxsize=256)
def parse_crs(wkt: str | None) -> CRS | None:
    return CRS.from_wkt(wkt) if wkt else None


def frames_of(
    uri: str,
    grid: GeoBox,
    window_masks: WindowMasks,
    order: list[int],
    windows: Windows,
    metadata: Mapping[str, Any],
) -> Iterator[tuple[int, Frame]]:
    """Yield the row of each frame's window, and the frame."""
    a, b, c, d, e, f = grid.transform or (1, 0, 0, 0, 1, 0)
    owners = window_masks.frame_owner
    parts = (np.arange(len(owners)) - np.searchsorted(owners, owners)).tolist()
    rows, described = window_masks.windows.tolist(), windows.labels(window_masks.windows)
    for number in order:
        owner = owners[number]
        left, top, width, height = window_masks.frames[number].tolist()
        inside = window_masks.inside(number)
        attributes = dict(described[owner])
        yield (
            rows[owner],
            Frame(
                uri=uri,
                id=attributes.pop("id"),
                part=parts[number],
                window=rasterio.windows.Window(left, top, width, height),
                transform=Affine(a, b, c + a * left + b * top, d, e, f + d * left + e * top),
                crs=parse_crs(grid.crs),
                inside=np.ones((height, width), bool) if inside is None else inside,
                geometry=None
                if window_masks.geometries is None
                else window_masks.geometries[owner],
                attributes=attributes,
                metadata=metadata,
            ),
        )


def read_frames(
    scene: Scene, window_masks: WindowMasks, order: list[int]
) -> Iterator[list[Pixels]]:
    """Yield the stored values of each frame, padded with masked pixels past the raster's edge."""
    frames, rects = window_masks.frames[order], window_masks.rects(order, scene.grid)
    for frame, rect, layers in zip(frames.tolist(), rects, scene.read(rects), strict=True):
        yield [_padded(layer, rect, PixelWindow(*frame)) for layer in layers]


def _padded(pixels: Pixels, rect: PixelWindow, frame: PixelWindow) -> Pixels:
    if rect == frame:
        return pixels
    shape = (len(pixels.values), frame.height, frame.width)
    values, mask = np.zeros(shape, pixels.values.dtype), np.ones(shape, bool)
    values[rect.within(frame)] = pixels.values
    mask[rect.within(frame)] = False if pixels.mask is None else pixels.mask
    return Pixels(values, mask)


def with_pixels(frame: Frame, scene: Scene, stored: list[Pixels]) -> Window:
    """Return the window that a user's function gets."""
    physical = scene.physical(stored)
    excluded = union_masks(~frame.inside, scene.excluded(physical))
    assets = {
        layer.asset.name: masked(apply_mask(scene.output_bands(number, physical[number]), excluded))
        for number, layer in enumerate(scene.layers)
    }
    plain = scene.plain_layer()
    return Window(
        **{name: getattr(frame, name) for name in _FRAME_FIELDS},
        pixels=masked(scene.outputs(physical, excluded))
        if plain is None
        else assets[scene.layers[plain].asset.name],
        bands=scene.names,
        assets=assets,
    )


def masked(pixels: Pixels) -> np.ma.MaskedArray[Any, Any]:
    """Return a masked array that is a writable copy of the pixels, with NaN masked too."""
    values = np.array(pixels.values, order="C")
    mask = union_masks(pixels.mask, np.isnan(values) if values.dtype.kind == "f" else None)
    return np.ma.MaskedArray(
        values, np.zeros(values.shape, bool) if mask is None else np.array(mask)
    )
