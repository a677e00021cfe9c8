"""The work that is left to do, and the entries that will record it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rasterbatch.planning import hashing, versions
from rasterbatch.planning.history import History, concatenate
from rasterbatch.planning.matching import VALUE_COLUMNS
from rasterbatch.planning.window_log import NO_WINDOWS
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.windows import Rows


class Change(NamedTuple):
    """How a unit's entry changes. Many units share one."""

    coverage: str
    """The unit's coverage afterwards."""
    fresh: bool = False
    """Whether the unit starts from scratch, so that nothing of its earlier entry holds."""
    dropped: bytes | None = None
    """The encoded WindowSet whose earlier rows are replaced."""
    bands: tuple[str, ...] | None = None
    """The bands whose earlier rows are replaced; None also drops those that are not asked for."""
    computed: bytes = NO_WINDOWS.encode()
    """The encoded WindowSet that is computed."""
    stale: bool = False
    """Whether the unit is to be computed from scratch when a run next selects it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Updates:
    """The units that get a new entry. The arrays have one row for each."""

    units: WorkList
    history: History
    earlier: Ints
    """The unit's complete entry, or -1."""
    begun: Ints
    """The unit's partial entry, or -1."""
    change: Ints
    """An index into `changes`."""
    changes: tuple[Change, ...]
    recalled: Flags
    """Whether the unit comes from the folder's memory, and not from the run's selection."""
    code: int
    resumed: Mapping[int, Rows]
    """As `WorkList.finished`."""

    def target(self, number: int) -> int:
        """Return a digest of all that a unit's new rows depend on, for resuming within the unit."""
        unit = self.units.take(slice(number, number + 1))
        objects = unit.catalog.take(unit.sources.flat())
        columns = [name for name in ("asset", *VALUE_COLUMNS) if objects.column(name) is not None]
        listed = versions.listed(objects)
        parts = (
            hashing.redact_uris(objects.objects["uri"]).to_pylist(),
            np.where(
                listed.etag != hashing.UNKNOWN, listed.etag, listed.size + listed.time
            ).tolist(),
            objects.objects.select(columns).to_pylist(),
            sorted(
                (name, each[0].as_py())
                for name, each in unit.metadata(slice(None)).items()
                if each[0].is_valid
            ),
            self.changes[self.change[number]].coverage,
            self.code,
        )
        return hashing.of_text(repr(parts))


class PeriodUpdate(NamedTuple):
    """How the entry of a period changes."""

    period: int
    earlier: int
    """The period's entry, or -1."""
    coverage: str
    bands: tuple[str, ...] | None
    """As in `Change`."""
    replaced: bytes
    """The encoded WindowSet whose earlier rows are replaced."""
    pending: bytes
    """Those of the replaced windows that some scene reaches, and that are therefore computed."""
    stale: bool
    is_selected: bool


class Unselected(NamedTuple):
    """What the folder holds beyond a run's selection."""

    keys: hashing.Hashes = np.zeros(0, np.uint64)
    """The keys of this shard's units."""
    objects: int = 0
    """How many objects of those units have rows."""
    windows: int = 0
    """How many windows have rows, but were not given to this run."""
    recomputed: int = 0
    """How many objects are to be read again for redrawn fields."""
    unreadable: int = 0
    """How many would be, but cannot be read from what the folder remembers."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Remaining:
    """The work that earlier runs have left to do."""

    work: WorkList
    updates: Updates | None = None
    """None for a job without an output folder."""
    update_of: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each unit of `work`: its row in `updates`, or under `--per` in `periods`."""
    unread: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows of `updates` that are recorded without any reading."""
    periods: tuple[PeriodUpdate, ...] = ()
    renamed: pa.Table = field(default_factory=lambda: concatenate([]))
    """Entries that give remembered units their present names, or forget their former ones."""
    skipped: int = 0
    """The number of objects that need not be read again."""
    unchecked: int = 0
    """How many skipped objects have no ETag or modification time that could show a change."""
    unneeded: int = 0
    """The number of objects that no window can touch, and that are therefore not opened."""
    unselected: Unselected = field(default_factory=Unselected)
