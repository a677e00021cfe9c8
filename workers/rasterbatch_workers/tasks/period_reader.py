"""Reading the composite of a period's passes, piece by piece and within a limit on memory.

The pieces are cut into sections. A section is read one pass after another, so that few objects
are in use at a time, and each block is fetched once for a section.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rasterbatch_workers.core.arrays import Flags, Floats, Ints, group_starts
from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.raster import Pixels, ReadCost
from rasterbatch_workers.geometry import lattice
from rasterbatch_workers.geometry.lattice import Extension
from rasterbatch_workers.masks.batches import Batching
from rasterbatch_workers.masks.window_masks import WindowMasks
from rasterbatch_workers.pixels.mosaic import Choice, Mosaic, Piece, Target
from rasterbatch_workers.pixels.pass_pixels import PassPixels
from rasterbatch_workers.pixels.scene import Scene
from rasterbatch_workers.tasks import composites
from rasterbatch_workers.tasks.composites import Composite, Compositor, Stack
from rasterbatch_workers.tasks.scene_choice import SceneChoice

_STACK_FILE_BYTES = 2**31
# A field with more scenes than this in a pass is large, and most of them are far from any piece.
_FEW_SCENES = 4
# Footprints are simplified, so their boxes are widened by this share of their size.
_FOOTPRINT_SLACK = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Sources:
    """How a reader gets at the scenes of its unit, by their positions."""

    scene: Callable[[int], Scene | None]
    box: Callable[[int], Floats]
    """The box of a scene's footprint on the target's lattice; NaN if that is unknown."""
    expect: Callable[[Sequence[int]], None]


class PeriodReader:
    """The pixels of some fields in a period, for the output bands of one grid."""

    def __init__(
        self,
        target: Target,
        extension: Extension,
        window_masks: WindowMasks,
        choice: SceneChoice,
        sources: Sources,
        *,
        method: Composite,
        section_bytes: int,
    ) -> None:
        """The masks are on the extended grid, and pieces on the lattice of the target itself."""
        self._target, self._extension, self._masks = target, extension, window_masks
        self._sources = sources
        self._method, self._section_bytes = method, section_bytes
        fields = np.searchsorted(choice.rows, window_masks.windows)
        self._orders = [choice.orders(scenes, fields) for scenes in choice.passes]
        self._mosaic = Mosaic(
            target,
            sources.scene,
            lambda number, owners: choice.note_supplied(number, fields[owners]),
        )

    def _on_lattice(self, rect: PixelWindow) -> PixelWindow:
        """Return a rectangle of the extended grid in the columns and rows of the home scene."""
        _, left, top = self._extension
        return PixelWindow(rect.col_off - left, rect.row_off - top, rect.width, rect.height)

    def pieces_of_patches(self, batching: Batching, *, keep_index: bool) -> list[Piece]:
        """Return a piece for each batch, which must be one whole patch."""
        pieces = []
        for batch in batching.batches:
            (gather,) = batch.gathers
            assert gather.lengths is not None
            pieces.append(
                Piece(
                    self._on_lattice(batching.patches[gather.patch]),
                    partial(gather.index, keep=keep_index),
                    batch.owners,
                    np.diff(batch.starts, append=gather.lengths.sum()),
                )
            )
        return pieces

    def pieces_of_frames(self, frames: Sequence[int]) -> list[Piece]:
        """Return a piece for each frame, with the pixels that its task may see."""
        masks, sizes = self._masks, self._masks.visible_counts()
        return [
            Piece(
                self._on_lattice(PixelWindow(*masks.frames[frame].tolist())),
                partial(masks.visible, frame),
                masks.frame_owner[frame : frame + 1],
                sizes[frame : frame + 1],
            )
            for frame in frames
        ]

    def working_bytes(self, pixels: float, largest: int) -> int:
        """Return the memory that `read` needs beside that of one scene's blocks."""
        needed, values = 0.0, pixels * self._mosaic.bands
        if any(len(order) > 1 for _, orders in self._orders for order in orders):
            one = Piece(PixelWindow(0, 0, 1, 1), lambda: None, np.zeros(1, int), np.ones(1, int))
            # A second scene is read while the blocks of the first are held.
            needed += 2 * min(self._target.waiting_bytes, pixels * self._mosaic.bytes_of(one))
        if len(self._orders) > 1:
            least = largest * self._mosaic.bands * composites.BYTES_PER_VALUE
            needed += min(max(self._section_bytes, least), values * composites.BYTES_PER_VALUE)
            if self._method == "median":
                needed += min(self._section_bytes, values * 8 * len(self._orders))
        return int(needed)

    def read(self, pieces: Sequence[Piece]) -> Iterator[tuple[int, PassPixels]]:
        """Yield the position and composite of every piece, in an order that repeats on a retry."""
        one_step = np.zeros((len(self._orders), len(pieces)), np.int64)
        for section in self.sections(pieces):
            for number, _, pixels in self.read_steps(pieces[section], one_step[:, section]):
                yield section.start + number, pixels

    def read_steps(
        self, pieces: Sequence[Piece], steps: Ints
    ) -> Iterator[tuple[int, int, PassPixels]]:
        """Yield the position, step and composite of each step of the pieces of one section.

        `steps` is passes x pieces. A piece without any scene comes once, masked.
        """
        with contextlib.closing(Stack(self._target.scene.uri, self._section_bytes)) as stack:
            for number, step, pixels in self._composites(pieces, steps.tolist(), stack):
                yield number, step, self._filled(pixels, pieces[number])

    def _composites(
        self, pieces: Sequence[Piece], steps: list[list[int]], stack: Stack
    ) -> Iterator[tuple[int, int, PassPixels]]:
        passes = [self._choices(pieces, *each) for each in self._orders]
        firsts = (sorted({each.scenes[0] for ch in choices for each in ch}) for choices in passes)
        self._sources.expect([number for numbers in firsts for number in numbers])
        left = Counter(
            key
            for own, choices in zip(steps, passes, strict=True)
            for key in itertools.compress(enumerate(own), choices)
        )
        for number in sorted(set(range(len(pieces))) - {number for number, _ in left}):
            yield (
                number,
                steps[0][number],
                PassPixels([], np.ones(pieces[number].size, bool), set()),
            )
        running: dict[tuple[int, int], Compositor] = {}
        for own, choices in zip(steps, passes, strict=True):
            for number, pixels in self._mosaic.read(pieces, choices):
                key = number, own[number]
                left[key] -= 1
                if not left[key] and key not in running:
                    yield *key, pixels
                    continue
                running.setdefault(key, Compositor(self._method, stack)).add(pixels)
                if not left[key]:
                    yield *key, running.pop(key).result()

    def _filled(self, pixels: PassPixels, piece: Piece) -> PassPixels:
        """Return the pixels with a masked image wherever no scene has given one."""
        scene, images = self._target.scene, []
        assets = [layer.output_bands for layer in scene.layers if self._target.with_assets]
        for number, bands in enumerate([len(scene.names), *assets]):
            image = pixels.images[number] if pixels.images else None
            shape = bands, piece.size
            images.append(image or Pixels(np.zeros(shape), np.ones(shape, bool)))
        return pixels._replace(images=list(images))

    def cost(self, pieces: Sequence[Piece]) -> ReadCost:
        """Return what `read` would fetch if the scenes had no gaps within their rasters."""
        costs = [
            self._mosaic.cost(pieces[section], self._choices(pieces[section], *each))
            for section in self.sections(pieces)
            for each in self._orders
        ]
        return ReadCost(*map(sum, zip(ReadCost(0, 0), *costs, strict=True)))

    def mosaicked(self, piece: Piece, suppliers: set[int]) -> list[Scene]:
        """Return the scenes of a piece of one field, or none if that field has several passes."""
        if sum(bool(orders[order_of[piece.owners[0]]]) for order_of, orders in self._orders) > 1:
            return []
        return [*filter(None, map(self._sources.scene, suppliers))] or [self._target.scene]

    def _choices(
        self, pieces: Sequence[Piece], order_of: Ints, orders: list[list[int]]
    ) -> list[list[Choice]]:
        """Return the scenes of one pass for each piece; none for a piece without pixels."""
        boxes = {
            number: np.array([self._sources.box(scene) for scene in order])
            for number, order in enumerate(orders)
            if len(order) > _FEW_SCENES
        }
        choices = []
        for piece in pieces:
            own = order_of[piece.owners]
            numbers = [0] if len(orders) == 1 else np.unique(own).tolist()
            chosen = []
            for number in numbers if piece.size else ():
                scenes = orders[number]
                if number in boxes:
                    scenes = list(itertools.compress(scenes, self._may_reach(boxes[number], piece)))
                if scenes:
                    segments = np.flatnonzero(own == number) if len(numbers) > 1 else None
                    chosen.append(Choice(scenes, segments))
            choices.append(chosen)
        return choices

    def _may_reach(self, boxes: Floats, piece: Piece) -> Flags:
        rect = self._mosaic.around(piece.rect)
        halves = (boxes[:, 2:] - boxes[:, :2]) * (0.5 + _FOOTPRINT_SLACK) + np.divide(rect[2:], 2)
        apart = np.abs((boxes[:, :2] + boxes[:, 2:] - rect[2:]) / 2 - rect[:2])
        if turn := lattice.columns_per_turn(self._target.scene.grid):
            apart[:, 0] = np.minimum(apart[:, 0], np.abs(turn - apart[:, 0]))
        return np.asarray(~(apart > halves).any(axis=1))

    def sections(self, pieces: Sequence[Piece], *, keeps_steps: bool = False) -> Iterator[slice]:
        """Yield ranges of pieces whose composites fit in memory, cut between blocks if possible."""
        if len(self._orders) == 1 or not pieces:
            yield from [slice(0, len(pieces))] if pieces else []
            return
        most = self._section_bytes // composites.BYTES_PER_VALUE
        if self._method == "median" or keeps_steps:
            most = min(most, _STACK_FILE_BYTES // (8 * len(self._orders)))
        reached = np.cumsum([0, *(piece.size * self._mosaic.bands for piece in pieces)])
        corners = np.array([piece.rect[:2] for piece in pieces])
        cols, rows = (corners // self._target.scene.block_shape[::-1]).T
        edges, start = (group_starts(rows), group_starts(rows, cols)), 0
        while start < len(pieces):
            stop = max(start + 1, int(np.searchsorted(reached, reached[start] + most, "right")) - 1)
            if stop < len(pieces):
                cuts = (int(each[np.searchsorted(each, stop, "right") - 1]) for each in edges)
                stop = next((cut for cut in cuts if cut > start), stop)
            yield slice(start, stop)
            start = stop
