"""The stored sets of windows, as a log with an epoch for each set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rasterbatch.output.folder import STATE, Folder
from rasterbatch.planning import hashing
from rasterbatch.planning.window_log import (
    EVERY_WINDOW,
    NO_WINDOWS,
    Intervals,
    WindowLog,
    WindowSet,
)

FOLDER = f"{STATE}/windows"
_NO_TABLE = 0
"""The name of the set of a job that has no table of windows: whole rasters or a grid."""


class StoredSet(NamedTuple):
    epoch: int
    windows: WindowSet
    outdated: WindowSet
    """Those of the windows that a later run gave another outline."""


async def window_log(folder: Folder, ledgers: pa.Table) -> tuple[WindowLog, dict[int, StoredSet]]:
    """Return the log, and by name each set of the ledgers whose file exists."""
    names = list(dict.fromkeys(reversed(ledgers["windows"].to_pylist())))
    if names == [_NO_TABLE]:
        return WindowLog(), {_NO_TABLE: StoredSet(1, EVERY_WINDOW, NO_WINDOWS)}
    keys = fingerprints = np.zeros(0, np.uint64)
    sets: dict[int, StoredSet] = {}
    for name in names:  # The newest comes first, and gives each window its present outline.
        if stored := await folder.read_table(f"{FOLDER}/{name:016x}.parquet"):
            own_keys, own_fingerprints = (column.to_numpy() for column in stored.read().columns)
            distinct, firsts = np.unique(own_keys, return_index=True)
            new = firsts[hashing.positions(distinct, keys) < 0]
            keys = np.append(keys, own_keys[new])
            fingerprints = np.append(fingerprints, own_fingerprints[new])
            numbers = hashing.positions(own_keys, keys)
            outdated = numbers[fingerprints[numbers] != own_fingerprints]
            sets[name] = StoredSet(0, WindowSet.of(numbers), WindowSet.of(outdated))
    # Sets of similar size are mostly alike, so this order gives each window few intervals.
    by_size = sorted(sets, key=lambda name: sets[name].windows.flags.sum())
    sets = {name: sets[name]._replace(epoch=epoch) for epoch, name in enumerate(by_size, 1)}
    redrawn = np.zeros(len(keys), bool)
    for each in sets.values():
        redrawn |= each.outdated.contains(np.arange(len(keys)))
    touched = ledgers["first_touched"].combine_chunks().flatten().to_numpy()
    log = WindowLog(
        epoch=len(sets),
        keys=keys,
        fingerprints=fingerprints,
        objects=np.zeros_like(keys),
        redrawn=redrawn,
        touched=np.isin(fingerprints, touched),
        outdated=np.zeros(len(keys), bool),
        intervals=_intervals(list(sets.values()), len(keys)),
    )
    return log, sets


def _intervals(sets: Sequence[StoredSet], window_count: int) -> Intervals:
    """Return the ranges of epochs in which each window has its present outline."""
    since, ended = np.zeros(window_count, np.int64), []
    for epoch, windows, outdated in (*sets, StoredSet(len(sets) + 1, NO_WINDOWS, NO_WINDOWS)):
        held = windows.difference(outdated).contains(np.arange(window_count))
        gone = np.flatnonzero(~held & (since > 0))
        ended.append(np.array([gone, since[gone], np.full(len(gone), epoch)]))
        since = np.where(held, np.where(since > 0, since, epoch), 0)
    return Intervals(*np.hstack(ended))
