"""Under `--per`: the scenes and the fields of each unit, and the passes that the scenes form."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Flags, Floats, Ints
from rasterbatch_workers.core.periods import Times
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.units import PeriodScene

_PASS = timedelta(minutes=10)


@dataclass(frozen=True, slots=True, kw_only=True)
class SceneTable:
    """Scenes in their periods. A scene has a row for each period that it belongs to."""

    names: pa.Array
    asset_counts: NDArray[np.int32]
    times: Times
    """In UTC, with NaT for an undated scene."""
    platforms: Ints
    are_steps: Flags
    """Whether each scene is a step of a variable."""
    ranks: Ints
    """Lower for the scene that is preferred within a pass."""
    footprints: NDArray[np.object_]
    """WKB, or None for a scene that is paired with its field."""
    longitudes: Floats
    optional: Flags
    kept: dict[str, pa.ChunkedArray]
    """The properties that `--keep` copies into the results."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Mosaics:
    """Each of the ragged arrays has one list for each unit."""

    table: SceneTable
    scenes: Ragged
    """Rows of `table`, in the order of the unit's sources."""
    windows: Ragged
    window_homes: NDArray[np.int32]
    """The row in `table` of the home scene of each of `windows.values`."""
    object_counts: Ints
    """How many objects each unit stands for, so that no object is counted twice."""
    reach_m: float

    def in_order(self, mosaic: int) -> list[tuple[int, int, int]]:
        """Return each scene's pass, row and first asset, by pass and then from best to worst."""
        table, rows = self.table, self.scenes[mosaic]
        firsts = np.cumsum(table.asset_counts[rows]) - table.asset_counts[rows]
        passes = _passes(
            table.times[rows].tolist(), table.platforms[rows].tolist(), table.are_steps[rows]
        )
        ranked = zip(
            passes, table.ranks[rows].tolist(), rows.tolist(), firsts.tolist(), strict=True
        )
        return [(number, row, first) for number, _, row, first in sorted(ranked)]

    def homes_of(self, mosaic: int) -> Ints | None:
        """Return what `Unit.homes` holds."""
        homes = replace(self.windows, values=self.window_homes)[mosaic]
        if (homes == homes[0]).all():
            return None
        rows = np.array([row for _, row, _ in self.in_order(mosaic)])
        order = np.argsort(rows)
        return order[np.searchsorted(rows, homes, sorter=order)]

    def scenes_of(self, mosaic: int) -> tuple[PeriodScene, ...]:
        table = self.table
        return tuple(
            PeriodScene(
                table.names[row].as_py(),
                range(first, first + int(table.asset_counts[row])),
                number,
                (time := table.times[row].tolist()) and time.replace(tzinfo=UTC),
                table.footprints[row],
                (float(table.longitudes[row, 0]), float(table.longitudes[row, 1])),
                bool(table.optional[row]),
            )
            for number, row, first in self.in_order(mosaic)
        )


def _passes(times: list[datetime | None], platforms: list[int], are_steps: Flags) -> list[int]:
    """Return the number of each scene's pass, counting in the order of time."""
    numbers = [0] * len(times)
    begun: dict[int | None, tuple[datetime, int]] = {}
    count = 0
    dated = ((time, platforms[at], at) for at, time in enumerate(times) if time)
    for time, platform, at in sorted(dated):
        # Scenes with a date but no time are one pass, whatever their platform.
        owner = platform if time.time() != datetime.min.time() else None
        # The steps of a variable are separate measurements, however close in time.
        longest = timedelta() if are_steps[at] else _PASS
        if owner not in begun or time - begun[owner][0] > longest:
            count += 1
            begun[owner] = time, count
        numbers[at] = begun[owner][1]
    return numbers
