"""The values of groups that are too large for memory, as sorted pieces in a temporary file."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.tasks import distributions
from rasterbatch_workers.tasks.moments import Segments

_PAGE_VALUES = 1024
# Integers have few distinct values, so their pieces mostly never reach the disk.
_UNWRITTEN_BYTES = 2**22


class _Piece(NamedTuple):
    """Ascending distinct values with their weights, as records in the file."""

    offset: int
    length: int
    record: np.dtype[Any]
    pages: NDArray[Any]
    """The first value of each page."""


class Spill:
    """Takes sorted pieces of each group, and gives a group back in ranges of its values."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_UNWRITTEN_BYTES)  # noqa: SIM115
        self._pieces: defaultdict[int, list[_Piece]] = defaultdict(list)
        self.weights: defaultdict[int, float] = defaultdict(float)
        """The total weight of each group that is held."""

    def close(self) -> None:
        self._file.close()

    def add(self, segments: Segments) -> None:
        """Store sorted segments."""
        sizes, values, weights = distributions.distinct(segments)
        kind = weights.dtype if weights.dtype.kind == "f" else np.min_scalar_type(weights.max())
        records = np.empty(len(values), [("value", values.dtype), ("weight", kind)])
        records["value"], records["weight"] = values, weights
        offset, starts = self._file.seek(0, os.SEEK_END), np.cumsum(sizes) - sizes
        self._file.write(records.view(np.uint8).data)
        for group, start, size in np.column_stack([segments.groups, starts, sizes]).tolist():
            pages = values[start : start + size : _PAGE_VALUES].copy()
            piece = _Piece(offset + start * records.itemsize, size, records.dtype, pages)
            self._pieces[group].append(piece)
            self.weights[group] += float(weights[start : start + size].sum())

    def pop(self, group: int, most_values: int) -> Iterator[Segments]:
        """Yield a group's values in ascending ranges of about `most_values`, each unsorted."""
        pieces = self._pieces.pop(group)
        del self.weights[group]
        step = max(1, most_values // _PAGE_VALUES)
        cuts = np.unique(np.sort(np.concatenate([each.pages for each in pieces]))[step::step])
        for low, high in zip([None, *cuts], [*cuts, None], strict=True):
            parts = [self._read(piece, low, high) for piece in pieces]
            values = np.concatenate([part["value"] for part in parts])
            weights = np.concatenate([part["weight"] for part in parts], dtype=np.float64)
            if len(values):
                layout = np.array([[group], [0], [len(values)]])
                yield Segments(values, weights, layout[0], layout[1], layout[2])

    def _read(self, piece: _Piece, low: Any, high: Any) -> NDArray[Any]:
        """Return the records from the value `low` up to `high`, where None is no limit."""
        first = 0 if low is None else max(0, int(piece.pages.searchsorted(low)) - 1)
        last = len(piece.pages) if high is None else int(piece.pages.searchsorted(high))
        start, stop = first * _PAGE_VALUES, min(last * _PAGE_VALUES, piece.length)
        self._file.seek(piece.offset + start * piece.record.itemsize)
        data = self._file.read((stop - start) * piece.record.itemsize)
        records = np.frombuffer(data, piece.record)
        values = np.ascontiguousarray(records["value"])
        start = 0 if low is None else int(values.searchsorted(low))
        stop = len(values) if high is None else int(values.searchsorted(high))
        return records[start:stop].copy()
