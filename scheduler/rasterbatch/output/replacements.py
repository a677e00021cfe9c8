"""Which rows of a results file newer entries, or redrawn windows, have made obsolete."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.output import parts as names
from rasterbatch.output.identity import separate_formulas
from rasterbatch.output.parts import Part
from rasterbatch.output.state import State
from rasterbatch.planning import hashing, versions
from rasterbatch.planning.history import LABEL, History, concatenate
from rasterbatch.planning.window_log import WindowSet
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.units import STORED_BANDS


class _Drop(NamedTuple):
    windows: bytes
    bands: str | None


class Replacements:
    """The events of entries that have not been finalized, and the log's outdated windows."""

    def __init__(self, state: State, entries: Sequence[pa.Table]) -> None:
        self._log, job = state.log, state.head.job
        self._formulas = separate_formulas(job)
        self._by_period = "per" in job
        self._is_grid = job.get("windows", "").startswith("grid")
        self._events = History(
            concatenate([each for each in entries if "dropped_from" in each.column_names])
        )
        self._by_part: dict[str, Ints] = {}
        commits = self._events.column("dropped_from").combine_chunks()
        events = pc.list_parent_indices(commits).to_numpy()
        holders = names.holders(commits.flatten().to_numpy(), state.parts)
        for position in np.unique(holders[holders >= 0]).tolist():
            self._by_part[state.parts[position].name] = np.unique(events[holders == position])
        self._named = None
        if job.get("windows") == "rectangles by uri" and (
            self._by_part or self._log.outdated.any()
        ):
            history = state.history()
            self._named = history.units(history.complete)

    def affect(self, part: Part) -> bool:
        return part.name in self._by_part or self._has_outdated_windows(part)

    def apply(self, part: Part, rows: pa.Table) -> tuple[pa.Table, Flags]:
        """Return rows of `part` with their units' present names, and which of them are obsolete."""
        obsolete = np.zeros(len(rows), bool)
        if not len(rows) or not self.affect(part):
            return rows, obsolete
        events = self._by_part.get(part.name, np.zeros(0, np.int64))
        rows = self._renamed(rows, events[self._events.numbers("former_key", events) > 0])
        windows = self._window_numbers(rows)
        if self._has_outdated_windows(part):
            obsolete |= WindowSet(self._log.outdated).contains(windows).any(axis=1)
        keys, unit_of_row = _units_of(rows, self._by_period)
        of_no_window = rows["id"].is_null().to_numpy()
        for drop, dropping in self._drops(events).items():
            if (of_units := np.isin(keys, dropping)[unit_of_row]).any():
                in_set = WindowSet.decode(drop.windows).contains(windows).any(axis=1)
                obsolete |= of_units & (in_set | of_no_window) & self._of_bands(rows, drop.bands)
        return rows, obsolete

    def _has_outdated_windows(self, part: Part) -> bool:
        return part.last < self._log.outdated_before and bool(self._log.outdated.any())

    def _drops(self, events: Ints) -> dict[_Drop, list[np.uint64]]:
        """Return the keys of the units for each distinct set of windows and bands."""
        drops = defaultdict(list)
        columns = (
            self._events.column(name, events).to_pylist() for name in ("dropped", "dropped_bands")
        )
        for key, windows, bands in zip(self._events.keys[events], *columns, strict=True):
            if windows:
                drops[_Drop(windows, bands)].append(key)
        return drops

    def _renamed(self, rows: pa.Table, events: Ints) -> pa.Table:
        if not len(events):
            return rows
        keys, unit_of_row = _units_of(rows, self._by_period)
        found = hashing.positions(keys, self._events.numbers("former_key", events))
        event_of_row = np.append(events, -1)[found][unit_of_row]
        if (event_of_row < 0).all():
            return rows
        for column, stored_as in (("uri", "name"), ("scene", f"{LABEL}scene")):
            if column in rows.column_names and stored_as in self._events.table.column_names:
                values = pc.coalesce(self._events.column(stored_as, event_of_row), rows[column])
                rows = rows.set_column(rows.column_names.index(column), column, values)
        return rows

    def _window_numbers(self, rows: pa.Table) -> Ints:
        """Return the numbers that the window of each row may have, as rows x candidates."""
        if self._is_grid:
            return np.asarray(rows["id"].fill_null(-1).to_numpy()[:, None])
        if not len(self._log):
            return np.full((len(rows), 1), -1)
        keys = versions.keys_of_rows(rows, self._named)
        return self._log.numbers(keys.ravel()).reshape(keys.shape)

    def _of_bands(self, rows: pa.Table, encoded: str | None) -> Flags | bool:
        if encoded is None or not self._formulas:
            return True
        bands = json.loads(encoded)
        others = [name for name in self._formulas if name not in bands]
        named = others if STORED_BANDS in bands else bands
        is_named = pc.is_in(rows["band"], pa.array(named, pa.string())).to_numpy()
        return np.asarray(~is_named if STORED_BANDS in bands else is_named)


def _units_of(rows: pa.Table, by_period: bool) -> tuple[hashing.Hashes, Ints]:
    """Return the keys of the units that have rows in a table, and each row's position in them."""
    name, key_of = ("date", hashing.of_dates) if by_period else ("uri", hashing.of_column)
    encoded = pc.dictionary_encode(rows[name].combine_chunks(), null_encoding="encode")
    return key_of(encoded.dictionary), encoded.indices.to_numpy()
