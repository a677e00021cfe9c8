"""Noticing, as results arrive, that fields get several rows where `--per` would give them one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.catalog.acquisition import with_time
from rasterbatch.catalog.model import Catalog
from rasterbatch.job import Job
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.core.windows import Windows

_MOST_FLAGS = 2**24
_UNWATCHED = -1
# Neighbouring tiles share a strip at most, while the scenes of a series share most of their area.
_MOST_OVERLAP_OF_TILES = 0.25


class SameDay:
    """Finds the fields that get rows from several units of one day and asset.

    It keeps a flag for each field and such group of units. If those would be too many, it watches
    only the groups with the most units.
    """

    def __init__(self, work: WorkList, windows: Windows, days: pa.ChunkedArray) -> None:
        self._ids = windows.ids
        groups = _codes(days) * len(work) + _asset_codes(work)
        units = np.flatnonzero(days.is_valid().to_numpy())
        if work.pairing and not len(work.pairing.common):
            # Objects that are delivered for different fields cannot repeat each other.
            owners = work.pairing.of_object[work.sources.firsts[units]]
            pairs = _codes(groups[units]) * len(work.pairing.edges) + owners
            _, pair, sizes = np.unique(pairs, return_inverse=True, return_counts=True)
            units = units[sizes[pair] > 1]
        _, group, sizes = np.unique(groups[units], return_inverse=True, return_counts=True)
        count = min(int((sizes > 1).sum()), max(1, _MOST_FLAGS // len(windows)))
        slots = np.full(len(sizes), _UNWATCHED, np.int32)
        slots[np.argsort(-sizes, kind="stable")[:count]] = np.arange(count)
        self._slot_of_unit = np.full(len(work), _UNWATCHED, np.int32)
        self._slot_of_unit[units] = slots[group]
        self._seen = np.zeros((count, len(windows)), bool)
        self._repeated = np.zeros(len(windows), bool)

    def add(self, number: int, output: TaskOutput[Any]) -> None:
        if output.rows is not None and (slot := self._slot_of_unit[number]) != _UNWATCHED:
            seen = self._seen[slot]
            self._repeated[output.windows] |= seen[output.windows]
            seen[output.windows] = True

    def advice(self) -> Iterator[str]:
        if self._repeated.any():
            yield (
                f"at least {_fields(self._ids, self._repeated)} got several rows for one day and "
                "band, as happens where scenes overlap; --per day, with a new --out, gives one "
                "row from the best scenes"
            )


class AcrossTiles:
    """Finds the fields that get rows from several undated tiles of one asset.

    Once two rasters of a field cover much the same ground, the objects are taken for a series or
    for layers, which must not be mosaicked, and there is no advice.
    """

    def __init__(self, work: WorkList, windows: Windows) -> None:
        self._ids, self._watched = windows.ids, _asset_codes(work) == 0
        self._last_extents = np.full((len(windows), 4), np.nan, np.float32)
        self._repeated = np.zeros(len(windows), bool)
        self._are_tiles = True

    def add(self, number: int, output: TaskOutput[Any]) -> None:
        if not (self._are_tiles and self._watched[number] and output.extent):
            return
        rows = output.windows[:0] if output.rows is None else output.windows
        again = rows[~np.isnan(self._last_extents[rows, 0])]
        if len(again):
            self._are_tiles = _are_neighbours(self._last_extents[again], np.array(output.extent))
            self._repeated[again] = True
        self._last_extents[rows] = output.extent

    def advice(self) -> Iterator[str]:
        if self._are_tiles and self._repeated.any():
            yield (
                f"{_fields(self._ids, self._repeated)} got a row from each of several neighbouring "
                "tiles; --per all, with a new --out, gives one row for the whole field"
            )


Repeats = SameDay | AcrossTiles


def watch(job: Job, work: WorkList, windows: Windows) -> Repeats | None:
    """Return what looks for repeated rows among the results of `work`, if they can have any."""
    if job.periods is not None or not windows.are_fields or len(work) < 2:
        return None
    # Dates that cannot be read leave the objects neither dated nor certainly undated.
    with contextlib.suppress(InputError):
        catalog = Catalog(work.catalog.objects, work.labels.columns)
        if (times := with_time(catalog, required=True).column("time")) is not None:
            return SameDay(work, windows, times.take(work.label).cast(pa.date32()))
        return None if work.pairing else AcrossTiles(work, windows)
    return None


def _asset_codes(work: WorkList) -> Ints:
    """Return a number for each unit's asset. Units of whole scenes all have the number 0."""
    assets = work.labels.columns.get("asset")
    return np.zeros(len(work), np.int64) if assets is None else _codes(assets.take(work.label))


def _codes(values: pa.ChunkedArray | Ints) -> Ints:
    """Return numbers from 0 that are equal where the values are."""
    column = pa.chunked_array([values]) if isinstance(values, np.ndarray) else values
    return np.asarray(pc.index_in(column, column.unique()).to_numpy(), np.int64)


def _are_neighbours(others: NDArray[np.float32], extent: NDArray[np.float64]) -> bool:
    """Return whether an extent shares little of its area, or of theirs, with each of the others."""
    sides = np.minimum(others[:, 2:], extent[2:]) - np.maximum(others[:, :2], extent[:2])
    areas = np.minimum((others[:, 2:] - others[:, :2]).prod(1), (extent[2:] - extent[:2]).prod())
    return bool((sides.clip(0).prod(1) < _MOST_OVERLAP_OF_TILES * areas).all())


def _fields(ids: pa.Array, chosen: NDArray[np.bool_]) -> str:
    return f"{chosen.sum():,} field(s), such as {ids[int(chosen.argmax())].as_py()!r:.100},"
