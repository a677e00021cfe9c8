"""Reading each field's pixels over time: a step for each pass, or for each period."""

import contextlib
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Floats, Ints
from rasterbatch_workers.core.memory import too_large
from rasterbatch_workers.core.periods import Periods, Times, local_days
from rasterbatch_workers.pixels.mosaic import Piece
from rasterbatch_workers.pixels.pass_pixels import PassPixels
from rasterbatch_workers.tasks.composites import Stack
from rasterbatch_workers.tasks.unit import OpenUnit, SceneWindows
from rasterbatch_workers.tasks.window import Frame

# Steps that wait for the rest of their stacks may take one part in this many of the pixel budget.
_WAITING_PART = 4


class FieldStack(NamedTuple):
    """One frame over time. Its `metadata` names the `scenes` that supplied data."""

    frame: Frame
    times: Times
    bands: tuple[str, ...]
    pixels: NDArray[np.floating[Any]]
    """Physical values as time x band x rows x columns, with NaN where there is no data."""

    @property
    def uri(self) -> str:
        return self.frame.uri


@contextlib.contextmanager
def stacks_of(
    unit: OpenUnit, placed: SceneWindows, periods: Periods | None
) -> Iterator[Iterator[tuple[int, FieldStack]]]:
    """Reserve memory, and yield an iterator of each frame's window row and stack."""
    series = _Series(unit, placed, periods)
    with (
        unit.reading_frames(placed, series.reader, series.kept_bytes),
        contextlib.closing(series.read()) as stacks,
    ):
        yield stacks


class _Series:
    """The stacks of one slice. Its fields are read together, so their steps wait for the last."""

    def __init__(self, unit: OpenUnit, placed: SceneWindows, periods: Periods | None) -> None:
        from rasterbatch_workers.tasks.frames import Frames

        (scene, masks), period = placed, unit.progress.period
        assert period
        self._unit, self._scene, self._period = unit, scene, period
        self.reader = period.reader(placed)
        self._frames = Frames(scene.uri, period.home_grid(scene), masks, unit.workspace.windows)
        self._order = masks.in_block_order(scene.block_shape)
        stored = (layer.raster.info.dtype for layer in scene.layers)
        self._dtype = np.result_type(np.float32, *stored)
        origin = (unit.unit.metadata or {}).get("date")
        times, self._steps = _steps(*period.times(masks.windows), periods, origin)
        self._times = times.T
        areas, depth = masks.frames[:, 2:].prod(axis=1), len(times)
        if periods:
            depth = max(len(set(own)) for own in self._steps.T.tolist())
        pixel_bytes = depth * len(scene.names) * self._dtype.itemsize
        largest, memory_bytes = int(areas.max()) * pixel_bytes, unit.workspace.memory_bytes
        if largest > memory_bytes:
            what = f"a stack of {depth:,} steps, which --size or a longer --per would shrink,"
            raise too_large(scene.uri, what, largest, memory_bytes)
        self._waiting_bytes = min(
            unit.workspace.budget.total_bytes // _WAITING_PART, int(areas.sum()) * pixel_bytes
        )
        self.kept_bytes = self._waiting_bytes + 2 * largest

    def read(self) -> Generator[tuple[int, FieldStack], None, None]:
        pieces = self.reader.pieces_of_frames(self._order)
        for section in self.reader.sections(pieces, keeps_steps=True):
            with contextlib.closing(Stack(self._scene.uri, self._waiting_bytes)) as waiting:
                yield from self._read_section(self._order[section], pieces[section], waiting)

    def _read_section(
        self, numbers: Sequence[int], pieces: Sequence[Piece], waiting: Stack
    ) -> Iterator[tuple[int, FieldStack]]:
        steps = self._steps[:, [piece.owners[0] for piece in pieces]]
        kept: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        scenes: defaultdict[int, set[int]] = defaultdict(set)
        for position, step, pixels in self.reader.read_steps(pieces, steps):
            self._unit.unit_io.check()
            # A pass that only comes near a field is no step of its stack.
            if pixels.off is None or not pixels.off.all():
                kept[position][step] = waiting.put(self._values(pixels))
                scenes[position] |= pixels.scenes
        for position, (number, piece) in enumerate(zip(numbers, pieces, strict=True)):
            self._unit.unit_io.check()
            row, own = self._frames.row(number), kept.pop(position, {})
            metadata = {"scenes": self._period.names(row, scenes[position])}
            frame = self._frames.frame(number, metadata, piece.rect)
            yield row, self._stack(frame, piece, own, waiting)

    def _values(self, pixels: PassPixels) -> NDArray[Any]:
        image = pixels.images[0]
        assert image is not None
        with np.errstate(over="ignore"):
            values = image.values.astype(self._dtype, order="C")
        if image.mask is not None:
            np.copyto(values, np.nan, where=image.mask)
        return values.ravel()

    def _stack(
        self, frame: Frame, piece: Piece, kept: dict[int, Any], waiting: Stack
    ) -> FieldStack:
        names, times = self._scene.names, self._times[piece.owners[0]]
        steps = list(kept)
        if not piece.size:
            # A field that is too small for any pixel still has its steps, or one without a date.
            steps = np.unique(self._steps[~np.isnat(times), piece.owners[0]]).tolist() or [0]
        steps.sort(key=lambda step: (times[step].astype(np.int64), step))
        pixels = np.full((len(steps), len(names), piece.rect.area), np.nan, self._dtype)
        visible = slice(None) if (flat := piece.flat()) is None else flat
        for image, step in zip(pixels, steps if piece.size else (), strict=False):
            values = waiting.get(kept[step], 0, len(names) * piece.size, self._dtype)
            image[:, visible] = values.reshape(len(names), -1)
        shape = len(steps), len(names), *frame.inside.shape
        return FieldStack(frame, times[steps], names, pixels.reshape(shape))


def _steps(
    times: Times, longitudes: Floats, periods: Periods | None, origin: date | None
) -> tuple[Times, Ints]:
    """Return the time of each pass's step, and the step's first pass, as passes x fields."""
    if periods is None:
        # The planner marks an exact midnight by a microsecond, which is no part of the time.
        steps = np.broadcast_to(np.arange(len(times))[:, None], times.shape)
        is_marked = times - times.astype("datetime64[D]") == np.timedelta64(1, "us")
        return np.where(is_marked, times.astype("datetime64[D]"), times), steps
    days = local_days(times, longitudes)
    firsts = replace(periods, origin=origin).first_days(days.ravel()).reshape(days.shape)
    if periods.needs_dates:
        firsts[np.isnat(days)] = np.datetime64("NaT", "D")
    elif origin is None:
        firsts[:] = np.fmin.reduce(days)
    steps = np.empty(days.shape, np.int64)
    for field, own in enumerate(firsts.view(np.int64).T):
        _, first, which = np.unique(own, return_index=True, return_inverse=True)
        steps[:, field] = first[which]
    return firsts.astype("datetime64[us]"), steps
