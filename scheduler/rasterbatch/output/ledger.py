"""Making the entries that record what a run has done to each unit."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.inputs.columns import flags
from rasterbatch.output.read_objects import ReadObjects, unless
from rasterbatch.planning.hashing import UNKNOWN
from rasterbatch.planning.history import EXTENT, LABEL, TYPES, Kind, with_columns
from rasterbatch.planning.updates import Updates
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.redaction import redact


class EntryBuilder:
    """Collects what the workers have seen of the units of `updates`, and makes their entries."""

    def __init__(self, updates: Updates) -> None:
        self._updates, self._history = updates, updates.history
        self._fresh = self._of_changes("fresh", np.arange(len(updates.units))).astype(bool)
        self._commits: dict[int, list[int]] = {}
        self.objects = ReadObjects(updates.units.catalog, updates.history)
        self.extents = np.full((len(updates.units), 4), np.nan)
        self.stale = np.zeros(len(updates.units), bool)
        """Which units are to be computed from scratch next time, whatever their change says."""

    def note_commit(self, number: int, commit_id: int) -> None:
        self._commits.setdefault(number, []).append(commit_id)

    def complete(self, numbers: Ints, dropped: Mapping[int, bytes | None]) -> pa.Table:
        """Return the entries of finished units. `dropped` overrides that of a unit's change."""
        units = self._updates.units.take(numbers)
        continued = np.where(self._fresh[numbers], -1, self._updates.earlier[numbers])
        objects, mixed = self.objects.rows_of(units, continued)
        about = {
            **self._commits_and_events(numbers, dropped),
            **self._state(numbers, continued, mixed),
            **self._extents(numbers, units, continued),
            **{LABEL + name: column for name, column in units.metadata(slice(None)).items()},
        }
        for number in numbers.tolist():
            self._commits.pop(number, None)
        owners = objects["owner"].to_numpy()
        first, names = np.diff(owners, prepend=-1) > 0, units.names().take(owners)
        in_first_rows = pa.array(owners, mask=~first)
        return with_columns(
            objects.drop_columns("owner"),
            first=first,
            commit=0,
            name=pc.if_else(flags(pc.equal(names, objects["uri"])) | ~first, None, names),
            **{name: pc.take(column, in_first_rows) for name, column in about.items()},
        )

    def partial(
        self, number: int, finished: bytes, dropped: bytes | None, etags: Sequence[str | None]
    ) -> pa.Table:
        """Return the entry of a unit that has committed only the windows in `finished`.

        `etags` are those of its objects, which the next run checks before it goes on.
        """
        numbers, units = np.array([number]), self._updates.units
        rows = units.sources[number].tolist()
        uris = units.catalog.objects["uri"].take(rows).to_pylist()
        read = [{"uri": uri, "etag": etag} for uri, etag in zip(uris, etags, strict=True)]
        return with_columns(
            pa.table({"uri": units.names(numbers)}),
            **self._commits_and_events(numbers, {number: dropped}),
            first=True,
            commit=0,
            kind=Kind.PARTIAL,
            # The sources of a VRT differ from slice to slice, so such a unit starts again.
            target=None if self.objects.has_sources(rows) else self._updates.target(number),
            finished=finished,
            sources=[each for each in read if each["uri"] == redact(each["uri"])],
        )

    def _commits_and_events(
        self, numbers: Ints, dropped: Mapping[int, bytes | None]
    ) -> dict[str, Any]:
        """Return the columns that complete and partial entries both have."""
        updates = self._updates
        begun, earlier = updates.begun[numbers], updates.earlier[numbers]
        before = self._history.column("commits", np.where(begun >= 0, begun, earlier)).to_pylist()
        names = "commits", "dropped", "dropped_bands", "dropped_from"
        rows = []
        for number, commits in zip(numbers.tolist(), before, strict=True):
            change = updates.changes[updates.change[number]]
            windows = dropped.get(number, change.dropped) if commits else None
            event = (windows, change.bands and json.dumps(change.bands), commits)
            own = [*(commits or ()), *self._commits.get(number, ())] or None
            rows.append((own, *(event if windows else (None, None, None))))
        columns = zip(names, zip(*rows, strict=True), strict=True)
        return {"key": updates.units.keys[numbers]} | {n: pa.array(c, TYPES[n]) for n, c in columns}

    def _state(self, numbers: Ints, continued: Ints, mixed: Flags) -> dict[str, Any]:
        """Return the columns that say how far units have come, given the entries they continue."""
        updates, history = self._updates, self._history
        # A unit that is only recalled keeps what it had, such as an older revision of the code.
        kept = np.where(updates.recalled[numbers], continued, -1)
        stale = mixed | self.stale[numbers] | self._of_changes("stale", numbers).astype(bool)
        restarted = np.where(
            continued < 0, self._had_rows(numbers), history.numbers("restarted", continued)
        )
        codes = np.where(kept < 0, np.uint64(updates.code), history.numbers("code", kept))
        return {
            "kind": np.full(len(numbers), Kind.COMPLETE),
            "coverage": pa.array(self._of_changes("coverage", numbers), pa.string()),
            "code": unless(codes, UNKNOWN),
            "restarted": unless(restarted, False),
            "stale": unless(stale | history.numbers("stale", continued), False),
            "migrated": unless(history.numbers("migrated", kept), False),
        }

    def _of_changes(self, name: str, numbers: Ints) -> NDArray[Any]:
        values = np.array([getattr(change, name) for change in self._updates.changes], object)
        return np.asarray(values[self._updates.change[numbers]])

    def _had_rows(self, numbers: Ints) -> Flags:
        """Return which units have rows from before the computation that this run completes."""
        updates = self._updates
        resumed = np.isin(updates.units.keys[numbers], np.array(list(updates.resumed), np.uint64))
        commits = self._history.column("commits", updates.earlier[numbers])
        return flags(commits.is_valid()) | ((updates.begun[numbers] >= 0) & ~resumed)

    def _extents(self, numbers: Ints, units: WorkList, continued: Ints) -> dict[str, pa.Array]:
        """Return each unit's box: the raster's if it has been opened, or else its footprint's."""
        seen = self.extents[numbers]
        extents = np.where(np.isnan(seen), self._history.extents(continued), seen)
        footprints = units.catalog.column("geometry")
        if footprints is not None and (unknown := np.isnan(extents[:, 0])).any():
            import shapely

            shapes = footprints.take(units.sources.firsts[unknown]).to_numpy()
            extents[unknown] = shapely.bounds(shapely.from_wkb(shapes))
        sides = zip(EXTENT, extents.T, strict=True)
        return {name: pa.array(side, mask=np.isnan(side)) for name, side in sides}
