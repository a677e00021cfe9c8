"""Windows one at a time, for the tasks that need them as images."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np
import rasterio.windows
from affine import Affine
from rasterio.crs import CRS

from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.raster import Pixels
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.masks.window_masks import WindowMasks
from rasterbatch_workers.pixels.scaling import union_masks
from rasterbatch_workers.pixels.scene import Scene
from rasterbatch_workers.tasks.images import FrameValues, PeriodValues, SceneValues
from rasterbatch_workers.tasks.window import Frame, Window

if TYPE_CHECKING:
    from rasterbatch_workers.tasks.period import Period
    from rasterbatch_workers.tasks.period_reader import PeriodReader

_FRAME_FIELDS = tuple(field.name for field in fields(Frame))


@functools.lru_cache(maxsize=256)
def parse_crs(wkt: str | None) -> CRS | None:
    return CRS.from_wkt(wkt) if wkt else None


class Frames:
    """Describes the frames of some masks, by their numbers."""

    def __init__(self, uri: str, grid: GeoBox, window_masks: WindowMasks, windows: Windows) -> None:
        self._uri, self._grid, self.masks = uri, grid, window_masks
        owners = window_masks.frame_owner
        self._parts = (np.arange(len(owners)) - np.searchsorted(owners, owners)).tolist()
        self._described = windows.labels(window_masks.windows)

    def row(self, number: int) -> int:
        """Return the row of a frame's window."""
        return int(self.masks.windows[self.masks.frame_owner[number]])

    def frame(
        self, number: int, metadata: Mapping[str, Any], rect: PixelWindow | None = None
    ) -> Frame:
        """Return a frame. `rect` is its place on the grid, if the masks are on another."""
        a, b, c, d, e, f = self._grid.transform or (1, 0, 0, 0, 1, 0)
        masks, owner = self.masks, self.masks.frame_owner[number]
        left, top, width, height = rect or masks.frames[number].tolist()
        inside, attributes = masks.inside(number), dict(self._described[owner])
        return Frame(
            uri=self._uri,
            id=attributes.pop("id"),
            part=self._parts[number],
            window=rasterio.windows.Window(left, top, width, height),
            transform=Affine(a, b, c + a * left + b * top, d, e, f + d * left + e * top),
            crs=parse_crs(self._grid.crs),
            inside=np.ones((height, width), bool) if inside is None else inside,
            geometry=None if masks.geometries is None else masks.geometries[owner],
            attributes=attributes,
            metadata=metadata,
        )


def of_scene(
    frames: Frames, scene: Scene, metadata: Mapping[str, Any], order: list[int]
) -> Iterator[tuple[int, Frame, FrameValues]]:
    """Yield some frames of a scene in order, with their numbers and values."""
    for number, stored in zip(order, _read_frames(scene, frames.masks, order), strict=True):
        frame = frames.frame(number, metadata)
        hidden = np.zeros_like(frame.inside) if frames.masks.has_margin else ~frame.inside
        yield number, frame, SceneValues(scene, stored, hidden)


def of_period(
    frames: Frames,
    period: "Period",
    reader: "PeriodReader",
    metadata: Mapping[str, Any],
    order: list[int],
) -> Iterator[tuple[int, Frame, FrameValues]]:
    """Yield some frames of a period as they are done, with their numbers and values."""
    pieces = reader.pieces_of_frames(order)
    for position, pixels in reader.read(pieces):
        number, piece = order[position], pieces[position]
        names = period.names(frames.row(number), pixels.scenes)
        values = PeriodValues(
            [image for image in pixels.images if image],
            (piece.rect.height, piece.rect.width),
            piece.flat(),
            reader.mosaicked(piece, pixels.scenes),
        )
        yield number, frames.frame(number, {**metadata, "scenes": names}, piece.rect), values


def _read_frames(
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
    if rect.intersection(frame) == rect:
        values[rect.within(frame)] = pixels.values
        mask[rect.within(frame)] = False if pixels.mask is None else pixels.mask
    return Pixels(values, mask)


def with_pixels(frame: Frame, scene: Scene, values: FrameValues) -> Window:
    """Return the window that a user's function gets."""
    names = (layer.asset.name for layer in scene.layers)
    assets = dict(zip(names, map(masked, values.assets()), strict=True))
    plain = scene.plain_layer()
    return Window(
        **{name: getattr(frame, name) for name in _FRAME_FIELDS},
        pixels=masked(values.outputs())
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
