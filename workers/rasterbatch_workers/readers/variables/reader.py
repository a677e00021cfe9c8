"""One step of a variable as a Raster, read from a file that a worker opens once."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.grid import PixelWindow
from rasterbatch_workers.core.memory import too_large
from rasterbatch_workers.core.raster import Pixels, ReadCost
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.steps import Step
from rasterbatch_workers.readers.variables.chunk_cache import ChunkCache
from rasterbatch_workers.readers.variables.files import VariableFile
from rasterbatch_workers.readers.variables.stored import holding
from rasterbatch_workers.storage.unit_io import UnitIO

# About what an open file holds: its first bytes, some pages and the metadata that HDF5 caches.
_OPEN_FILE_BYTES = 2**20
_BATCH_BYTES = 2**24
Block = tuple[int, int, int]
"""A band, and the row and the column of a chunk as the file stores them."""


@dataclass(eq=False)
class _Shared:
    """A file that is open, or is about to be, and how many rasters use it."""

    file: VariableFile | None = None
    users: int = 0
    is_outdated: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class StepReader:
    """The open files and decoded chunks of one worker. Many threads use it at once."""

    def __init__(self, read_options: ReadOptions) -> None:
        self.memory_bytes = read_options.memory_bytes
        self.chunks = ChunkCache(read_options.block_cache_bytes)
        self._max_files = max(16, read_options.memory_bytes // 8 // _OPEN_FILE_BYTES)
        self._files: dict[str, _Shared] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self.chunks.close()
        for shared in list(self._files.values()):
            if shared.file:
                shared.file.close()

    def open(self, step: Step, unit_io: UnitIO, files: contextlib.ExitStack) -> "StepRaster":
        """Return the raster, which stays usable until `files` closes."""
        with self._lock:
            shared = self._files.pop(step.file, None) or _Shared()
            self._files[step.file] = shared
            shared.users += 1
        files.push(lambda _, error, __: self._release(step.file, shared, error))
        if not shared.file:
            with holding(shared.lock, unit_io):
                shared.file = shared.file or VariableFile(step.file, unit_io)
        unit_io.notes["opened", step.uri] = "ranges" if shared.file.stored.remote else "local"
        return StepRaster(step, shared, self, unit_io)

    def _release(self, uri: str, shared: _Shared, error: BaseException | None) -> None:
        with self._lock:
            shared.users -= 1
            has_changed = isinstance(error, ObjectError) and error.reason is Reason.CHANGED
            if has_changed and self._files.get(uri) is shared:
                self._files.pop(uri).is_outdated = True
            idle = (name for name, each in self._files.items() if not each.users)
            oldest = list(itertools.islice(idle, max(0, len(self._files) - self._max_files)))
            unused = [self._files.pop(name) for name in oldest]
            if shared.is_outdated and not shared.users:
                unused.append(shared)
        for each in unused:
            if each.file:
                each.file.close()


class StepRaster:
    """A Raster whose bands are the positions along the variable's other dimensions."""

    def __init__(self, step: Step, shared: _Shared, reader: StepReader, unit_io: UnitIO) -> None:
        assert shared.file
        self._file, self._shared, self._reader, self._unit_io = shared.file, shared, reader, unit_io
        self._variable = variable = self._file.variable(step.variable)
        # A variable without time serves every step, so that formulas can combine it with others.
        position = variable.steps.get(step.time, variable.steps.get(""))
        if position is None:
            raise ObjectError(step.uri, Reason.MISSING, "the file has no step at this time")
        self._uri, self._position = step.uri, position
        self.info, self.version = variable.info, self._file.version
        self._chunks = variable.array.chunks_from(min(variable.axes[:2]))
        self._chunk_bytes = math.prod(self._chunks) * variable.array.dtype.itemsize
        self._planes_per_chunk = math.prod(
            side for axis, side in enumerate(self._chunks) if axis not in variable.axes[:2]
        )

    def read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        if 2 * self._chunk_bytes > self._reader.memory_bytes:
            what = "decoding one chunk"
            raise too_large(self._uri, what, 2 * self._chunk_bytes, self._reader.memory_bytes)
        self._unit_io.notes["read", self._uri] = "blocks"
        time_axis = self._variable.axes.time
        if time_axis is not None and self._position >= self._variable.array.shape[time_axis]:
            # NetCDF-4 stores a variable only up to the last step that was written.
            shapes = ((len(bands), rect.height, rect.width) for rect in rects)
            return (Pixels(np.zeros(s, self.info.dtype), np.ones(s, bool)) for s in shapes)
        return self._read(rects, bands)

    def _read(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> Iterator[Pixels]:
        stored = list(map(self._as_stored, rects))
        needs = [self._blocks(rect, bands) for rect in stored]
        last_use = {block: number for number, blocks in enumerate(needs) for block in blocks}
        upcoming, at_once = iter(last_use), max(1, _BATCH_BYTES // self._chunk_bytes)
        held: dict[Block, NDArray[Any]] = {}
        for number, (rect, blocks) in enumerate(zip(stored, needs, strict=True)):
            for block in blocks:
                while block not in held:
                    held |= self._planes(list(itertools.islice(upcoming, at_once)))
            yield self._assemble(rect, bands, {block: held[block] for block in blocks})
            for block in blocks:
                if last_use[block] == number:
                    del held[block]

    def cost(self, rects: Sequence[PixelWindow], bands: Sequence[int]) -> ReadCost:
        """Return this step's share of its chunks, taking all arrays to compress equally well."""
        file = self._file
        if not file.stored.remote or len(file.stored.head) == file.stored.size:
            return ReadCost(0, 0)
        blocks = {block for rect in rects for block in self._blocks(self._as_stored(rect), bands)}
        arrays = [each.array for each in file.variables.values() if isinstance(each, tuple)]
        ratio = file.stored.size / sum(math.prod(a.shape) * a.dtype.itemsize for a in arrays)
        chunks = len(blocks) / self._planes_per_chunk
        return ReadCost(math.ceil(chunks), int(chunks * self._chunk_bytes * ratio))

    def _as_stored(self, rect: PixelWindow) -> PixelWindow:
        axes, grid = self._variable.axes, self.info.grid
        if axes.south_first:
            rect = rect._replace(row_off=grid.height - rect.row_off - rect.height)
        if axes.east_first:
            rect = rect._replace(col_off=grid.width - rect.col_off - rect.width)
        return rect

    def _blocks(self, rect: PixelWindow, bands: Sequence[int]) -> list[Block]:
        height, width = self.info.block_shape
        rows = range(rect.row_off // height, -(-(rect.row_off + rect.height) // height))
        cols = range(rect.col_off // width, -(-(rect.col_off + rect.width) // width))
        return list(itertools.product(dict.fromkeys(bands), rows, cols))

    def _assemble(
        self, rect: PixelWindow, bands: Sequence[int], planes: dict[Block, NDArray[Any]]
    ) -> Pixels:
        (height, width), axes = self.info.block_shape, self._variable.axes
        values = np.empty((len(bands), rect.height, rect.width), self.info.dtype)
        flipped = values[:, :: -1 if axes.south_first else 1, :: -1 if axes.east_first else 1]
        for slot, band in enumerate(bands):
            for _, row, col in self._blocks(rect, [band]):
                covered = PixelWindow(col * width, row * height, width, height)
                part = covered.intersection(rect)
                flipped[slot][part.within(rect)] = planes[band, row, col][part.within(covered)]
        if not self.info.has_mask:
            return Pixels(values)
        missing, low, high = self._variable.validity
        return Pixels(values, np.isin(values, missing) | (values < low) | (values > high))

    def _planes(self, blocks: list[Block]) -> dict[Block, NDArray[Any]]:
        """Return the blocks as arrays of rows and columns."""
        places = {block: self._place(block) for block in blocks}
        if self._planes_per_chunk == 1:
            chunks = self._load([cell for cell, _ in places.values()])
            return {block: chunks[cell][index] for block, (cell, index) in places.items()}
        cache = self._reader.chunks
        owner = self._file.stored.uri, self.version, self._variable.array.name
        found = {}
        # Other steps wait here for the chunks that they share, and do not fetch them again.
        with holding(self._shared.lock, self._unit_io):
            for block, (cell, index) in places.items():
                if (plane := cache.plane((owner, cell), index)) is not None:
                    found[block] = plane
            absent = {block: place for block, place in places.items() if block not in found}
            chunks = self._load([cell for cell, _ in absent.values()])
            for cell, chunk in chunks.items():
                cache.put((owner, cell), chunk)
        return found | {block: chunks[cell][at].copy() for block, (cell, at) in absent.items()}

    def _place(self, block: Block) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the position of a block's chunk, and that of its plane within the chunk."""
        (band, row, col), axes, shape = block, self._variable.axes, self._variable.array.shape
        cell, index, rest = {axes.y: row, axes.x: col}, [], band - 1
        for axis in reversed(range(len(shape))):
            if axis not in cell:
                position = self._position
                if axis != axes.time:
                    rest, position = divmod(rest, shape[axis])
                cell[axis], within = divmod(position, self._chunks[axis])
                index.append(within)
        return tuple(cell[axis] for axis in range(len(shape))), tuple(index[::-1])

    def _load(self, cells: list[tuple[int, ...]]) -> dict[tuple[int, ...], NDArray[Any]]:
        """Return these chunks, with y and x as their last axes."""
        array, cells = self._variable.array, list(dict.fromkeys(cells))
        with self._file.decoding():
            chunks = array.load([array.box(cell, self._chunks) for cell in cells], self._unit_io)
        spatial = self._variable.axes[:2]
        return {c: np.moveaxis(a, spatial, (-2, -1)) for c, a in zip(cells, chunks, strict=True)}
