"""Reading one pass on a target lattice: each pixel from the best scene that has data there.

A piece is a rectangle with the pixels that some fields have in it. Fields may rank the scenes
differently, so a piece has a part for each order of scenes. The scenes are taken in turn, and each
is read for all the parts that wait for it at once, so that its blocks are fetched once.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rasterbatch_workers.core.arrays import Flags, Ints, ragged_range
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.core.memory import too_large
from rasterbatch_workers.core.raster import Pixels, ReadCost
from rasterbatch_workers.pixels.gaps import Filling, Level, Share, Surroundings
from rasterbatch_workers.pixels.pass_pixels import Canvas, PassPixels
from rasterbatch_workers.pixels.proximity import Proximity
from rasterbatch_workers.pixels.regridding import Lookup, PixelSet, Regridding
from rasterbatch_workers.pixels.scaling import union_masks
from rasterbatch_workers.pixels.scene import Layer, Scene, apply_mask

# What a pixel with a gap takes beside its values: its position in three arrays, and its level.
_GAP_BYTES = 26


class Piece(NamedTuple):
    """Pixels of the target lattice, in consecutive segments that each belong to one field."""

    rect: PixelWindow
    flat: Callable[[], Ints | None]
    """Gives `PixelSet.flat`, which is too large to keep for all pieces."""
    owners: Ints
    lengths: Ints

    @property
    def size(self) -> int:
        return int(self.lengths.sum())


class Choice(NamedTuple):
    """The scenes, best first, for some segments of a piece."""

    scenes: Sequence[int]
    segments: Ints | None = None
    """None for all."""


class Target(NamedTuple):
    """What a pass is read for."""

    scene: Scene
    """Its grid gives the lattice, and every other scene must have its output bands."""
    with_assets: bool
    """Whether each of its layers is wanted too, beside the output bands."""
    waiting_bytes: int
    """The memory for pieces whose gaps wait for another scene."""
    memory_bytes: int


@dataclass(slots=True, eq=False)
class _Work:
    """A piece in progress."""

    number: int
    piece: Piece
    parts: "list[_Part]" = field(default_factory=list)
    """Those that are not finished."""
    canvas: Canvas | None = None


@dataclass(slots=True, eq=False)
class _Part:
    work: _Work
    scenes: deque[int]
    """The scenes that have not been tried."""
    segments: Ints | None
    filling: Filling | None = None

    def positions(self) -> Ints | None:
        """Return where its pixels are among those of the piece."""
        if self.segments is None:
            return None
        lengths = self.work.piece.lengths
        return ragged_range((np.cumsum(lengths) - lengths)[self.segments], lengths[self.segments])

    def wanted(self) -> PixelSet:
        whole, positions = PixelSet(self.work.piece.rect, self.work.piece.flat()), self.positions()
        return whole if positions is None else whole.subset(positions)


class Mosaic:
    """Reads pieces of passes on the lattice of a target."""

    def __init__(
        self,
        target: Target,
        scene_of: Callable[[int], Scene | None],
        on_supplied: Callable[[int, Ints], None],
    ) -> None:
        """`scene_of` opens a scene, or gives None to leave it out.

        `on_supplied` is told each scene's number, with the owners to which it has supplied data.
        """
        self._target, self._scene_of, self._on_supplied = target, scene_of, on_supplied
        scene = target.scene
        self._assets = scene.layers if target.with_assets else ()
        self._surroundings = None
        if scene.nears:
            metres = max(near.metres for near in scene.nears)
            self._surroundings = Surroundings(Proximity(scene.uri, scene.grid), metres)
        self._regriddings: dict[GeoBox, Regridding] = {}
        self._begun: dict[_Work, int] = {}
        """The pieces that hold memory, and how much."""
        self._begun_bytes = 0

    @property
    def bands(self) -> int:
        """How many values a pixel has in all the images of a result."""
        return len(self._target.scene.names) + sum(layer.output_bands for layer in self._assets)

    def around(self, rect: PixelWindow) -> PixelWindow:
        """Return the rectangle that is read for a piece."""
        return self._surroundings.around(rect) if self._surroundings else rect

    def bytes_of(self, piece: Piece) -> int:
        """Return the most memory that a piece takes while it waits for another scene."""
        scene = self._target.scene
        gaps = self.around(piece.rect).area if self._surroundings else piece.size
        return gaps * _GAP_BYTES + piece.size * (scene.bytes_per_pixel + 9 * self.bands)

    def read(
        self, pieces: Sequence[Piece], choices: Sequence[Sequence[Choice]]
    ) -> Iterator[tuple[int, PassPixels]]:
        """Yield the position and values of each piece that has a choice, as soon as it is done."""
        self._begun, self._begun_bytes, parts = {}, 0, []
        for number, (piece, chosen) in enumerate(zip(pieces, choices, strict=True)):
            work = _Work(number, piece)
            work.parts = [_Part(work, deque(scenes), segments) for scenes, segments in chosen]
            parts += work.parts
        return self._complete(parts, may_interrupt=True)

    def _complete(
        self, parts: Sequence[_Part], *, may_interrupt: bool
    ) -> Iterator[tuple[int, PassPixels]]:
        waiting: defaultdict[int, list[_Part]] = defaultdict(list)
        for part in parts:
            waiting[part.scenes[0]].append(part)
        number, limit_bytes = -1, self._target.waiting_bytes
        while waiting:
            # Orders mostly ascend, so going round the scenes seldom comes to one twice.
            number = min(waiting, key=lambda each: (each <= number, each))
            turn = [part for part in waiting.pop(number) if part.scenes]
            turn.sort(key=lambda part: part.work.number)
            unread = set(turn)
            for part in self._read_scene(number, turn):
                unread.remove(part)
                if part.scenes:
                    waiting[part.scenes[0]].append(part)
                else:
                    yield from self._finish(part)
                if may_interrupt and self._begun_bytes > limit_bytes:
                    begun = [p for work in self._begun for p in work.parts if p not in unread]
                    yield from self._complete(begun, may_interrupt=False)
                    limit_bytes = self._begun_bytes + self._target.waiting_bytes

    def _read_scene(self, number: int, parts: Sequence[_Part]) -> Iterator[_Part]:
        """Give each part what a scene has for it, and yield the part."""
        scene = self._scene_of(number) if parts else None
        layers = scene.layers if scene else ()
        sources = self._sources(layers, [self._rect_of(part) for part in parts])
        streams = [
            layer.read(rects)
            if (rects := [rect for rect in sources[layer.raster.info.grid] if rect.area])
            else iter(())
            for layer in layers
        ]
        for position, part in enumerate(parts):
            part.scenes.popleft()
            rects_by_grid = {grid: rects[position] for grid, rects in sources.items()}
            if scene and any(rect.area for rect in rects_by_grid.values()):
                filling = part.filling or self._begin(part)
                assert filling.missing
                stored = self._stored(layers, streams, rects_by_grid, filling.missing)
                filling.add(number, scene, *stored)
                if filling.missing is None:
                    part.scenes.clear()
            yield part

    def _rect_of(self, part: _Part) -> PixelWindow:
        if part.filling and part.filling.missing:
            return part.filling.missing.rect
        return self.around(part.work.piece.rect if part.segments is None else part.wanted().rect)

    def _regridding(self, layer: Layer) -> Regridding:
        grid = layer.raster.info.grid
        if grid not in self._regriddings:
            self._regriddings[grid] = Regridding(layer.asset.uri, grid, self._target.scene.grid)
        return self._regriddings[grid]

    def _sources(
        self, layers: Sequence[Layer], rects: Sequence[PixelWindow]
    ) -> dict[GeoBox, list[PixelWindow]]:
        """Return the rectangles to read on each grid of the layers."""
        sources: dict[GeoBox, list[PixelWindow]] = {}
        for layer in layers:
            info, memory_bytes = layer.raster.info, self._target.memory_bytes
            if info.grid not in sources:
                sources[info.grid] = list(map(self._regridding(layer).source_rect, rects))
            largest = max(rect.area for rect in sources[info.grid])
            if (
                needed := largest * len(layer.bands) * np.dtype(info.dtype).itemsize
            ) > memory_bytes:
                what = "reading it on the grid of the period's other scenes"
                raise too_large(layer.asset.uri, what, needed, memory_bytes)
        return sources

    def _begin(self, part: _Part) -> Filling:
        if part.work not in self._begun:
            self._begun[part.work] = self.bytes_of(part.work.piece)
            self._begun_bytes += self._begun[part.work]
        part.filling = Filling(part.wanted(), self._surroundings)
        return part.filling

    def _stored(
        self,
        layers: Sequence[Layer],
        streams: Sequence[Iterator[Pixels]],
        sources: dict[GeoBox, PixelWindow],
        wanted: PixelSet,
    ) -> tuple[list[Pixels], Flags | None]:
        """Return each layer's values of some pixels, and which pixels are off all the layers."""
        lookups: dict[GeoBox, Lookup] = {}
        stored = []
        for layer, stream in zip(layers, streams, strict=True):
            info = layer.raster.info
            if not (source := sources[info.grid]).area:
                shape = len(layer.bands), wanted.size
                stored.append(Pixels(np.zeros(shape, info.dtype), np.ones(shape, bool)))
                continue
            if info.grid not in lookups:
                lookups[info.grid] = self._regridding(layer).lookup(wanted, source)
            image, lookup = next(stream), lookups[info.grid]
            if lookup.source != source:
                image = next(layer.read([lookup.source]))
            stored.append(lookup.take(image))
        offs = [lookup.off for lookup in lookups.values() if lookup.off is not None]
        return stored, np.logical_and.reduce(offs) if len(offs) == len(lookups) else None

    def _finish(self, part: _Part) -> Iterator[tuple[int, PassPixels]]:
        """Compute a part's values, and yield those of its piece if no other part is left."""
        work = part.work
        canvas = work.canvas = work.canvas or Canvas(work.piece.size, 1 + len(self._assets))
        if part.filling:
            self._paste(part, part.filling, canvas)
        part.filling = None
        work.parts.remove(part)
        if not work.parts:
            self._begun_bytes -= self._begun.pop(work, 0)
            work.canvas = None
            yield work.number, canvas.result()

    def _paste(self, part: _Part, filling: Filling, canvas: Canvas) -> None:
        positions, levels = part.positions(), filling.levels
        off = None if levels is None else levels == Level.OFF_RASTER
        canvas.mark_off(positions, off)
        for share in filling.shares():
            if share.positions is None:
                canvas.paste(positions, self._evaluate(share, off))
            else:
                own = share.positions if positions is None else positions[share.positions]
                canvas.paste(own, self._evaluate(share, None))
        piece, chosen = part.work.piece, slice(None) if part.segments is None else part.segments
        owners, lengths = piece.owners[chosen], piece.lengths[chosen]
        for number, supplied in filling.suppliers():
            reached = owners
            if supplied is not None:
                reached = owners[np.logical_or.reduceat(supplied, np.cumsum(lengths) - lengths)]
            if len(reached):
                canvas.scenes.add(number)
                self._on_supplied(number, reached)

    def _evaluate(self, share: Share, off: Flags | None) -> list[Pixels | None]:
        scene = share.scene
        physical = scene.physical(share.stored)
        excluded = union_masks(scene.excluded(physical), off)
        assets = {
            (layer.asset.name, layer.output_bands): number
            for number, layer in enumerate(scene.layers)
        }
        images: list[Pixels | None] = [scene.outputs(physical, excluded)]
        plain = self._target.scene.plain_layer()
        for number, layer in enumerate(self._assets):
            found = assets.get((layer.asset.name, layer.output_bands))
            if number == plain:  # It is the output, whatever this scene calls it.
                images.append(images[0])
            elif found is None:
                images.append(None)
            else:
                images.append(apply_mask(scene.output_bands(found, physical[found]), excluded))
        return images

    def cost(self, pieces: Sequence[Piece], choices: Sequence[Sequence[Choice]]) -> ReadCost:
        """Return what `read` would fetch if the scenes had no gaps within their rasters."""
        wanted: defaultdict[int, list[PixelWindow]] = defaultdict(list)
        for piece, chosen in zip(pieces, choices, strict=True):
            for choice in chosen:
                rect = self._rect_of(_Part(_Work(0, piece), deque(), choice.segments))
                for number in choice.scenes:
                    wanted[number].append(rect)
                    scene = self._scene_of(number)
                    if scene and self._regridding(scene.layers[0]).holds(rect):
                        break
        costs = [ReadCost(0, 0)]
        for number, rects in wanted.items():
            layers = scene.layers if (scene := self._scene_of(number)) else ()
            sources = self._sources(layers, rects)
            for layer in layers:
                needed = [rect for rect in sources[layer.raster.info.grid] if rect.area]
                costs.append(layer.raster.cost(needed, layer.bands))
        return ReadCost(*map(sum, zip(*costs, strict=True)))
