"""Finalizing a folder: dropping superseded rows, and giving all parts the same schema.

Every step can be repeated, and a ledger is marked `settled` last, so the next run completes
whatever a killed run left unfinished. Only the files of dropped rows, such as chips, stay behind
if a run is killed between dropping the rows and deleting the files.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.output.folder import Folder
from rasterbatch.output.ledger import Ledger, all_entries, load_window_sets
from rasterbatch.planning import hashing, versions
from rasterbatch.planning.versions import WindowDigests
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.uris import join
from rasterbatch_workers.tasks import schemas
from rasterbatch_workers.tasks.base import OutputFiles

_PARTS_AT_ONCE = 2


async def finalize(
    folder: Folder,
    ledgers: list[Ledger],
    shard: tuple[int, int],
    *,
    named: WorkList | None,
    files: OutputFiles | None,
) -> None:
    """Finalize every part except those that other shards may still be writing.

    `named` is the job's work list if the windows are keyed by URI, and None otherwise.
    """
    idle = [each for each in ledgers if each.settled or not each.part.belongs_to_peer_of(shard)]
    if all(each.settled for each in idle):
        return
    schema = schemas.unify(*(each.schema for each in ledgers))
    newer = _Replacements(idle, named)
    outdated = [newer.affects(position) for position in range(len(idle))]
    if any(outdated):
        newer.window_sets = await load_window_sets(folder, newer.set_names)
    dropped_files: set[str] = set()

    async def rewrite(position: int) -> None:
        ledger = idle[position]
        if (found := await folder.read_table(ledger.part.results)) is None:
            return
        table, header = found
        drop = (
            newer.superseded_rows(position, table)
            if outdated[position]
            else np.zeros(len(table), bool)
        )
        if drop.any() or table.schema != schema:
            if files and drop.any():
                dropped_files.update(table[files.column].filter(drop).to_pylist())
            table = schemas.conform(table.filter(~drop), schema)
            await folder.write_table(ledger.part.results, table, entries=header["entries"])
        if (ledger.schema, ledger.rows) != (schema, len(table)):
            ledger.schema, ledger.rows = schema, len(table)
            await ledger.save(folder)

    affected = [
        n for n, each in enumerate(idle) if (outdated[n] and each.rows) or each.schema != schema
    ]
    await concurrently((rewrite(position) for position in affected), at_once=_PARTS_AT_ONCE)
    unsettled = [each for each in idle if not each.settled]
    if files and dropped_files:
        await _remove_files(folder, files, dropped_files, unsettled)
    for ledger in unsettled:
        ledger.settled = True
        await ledger.save(folder)


class _Replacements:
    """The entries of ledgers not yet finalized that may supersede rows of earlier parts."""

    def __init__(self, ledgers: list[Ledger], named: WorkList | None) -> None:
        self._ledgers, self._named = ledgers, named
        entries = all_entries(ledgers)
        sizes = [len(each.entries) for each in ledgers]
        live = entries["replaces"].to_numpy() & np.repeat(
            [not each.settled for each in ledgers], sizes
        )
        self._keys, self._sets = (
            entries["key"].to_numpy()[live],
            entries["windows"].to_numpy()[live],
        )
        self._positions = np.repeat(np.arange(len(ledgers)), sizes)[live]
        order = np.lexsort((-self._positions, self._keys))
        self._keys, self._sets, self._positions = (
            self._keys[order],
            self._sets[order],
            self._positions[order],
        )
        self.set_names: list[int] = sorted(set(self._sets.tolist()))
        self.window_sets: dict[int, WindowDigests] = {}

    def affects(self, position: int) -> bool:
        """Return whether a later part has recomputed any unit of the part at `position`."""
        if not len(self._keys):
            return False
        keys = self._ledgers[position].entries["key"].to_numpy()
        newest = np.searchsorted(self._keys, keys) % len(self._keys)
        return bool(((self._keys[newest] == keys) & (self._positions[newest] > position)).any())

    def superseded_rows(self, position: int, table: pa.Table) -> Flags:
        """Return which rows of a part a later part replaces."""
        encoded = pc.dictionary_encode(table["uri"].combine_chunks())
        unit_keys, unit = hashing.of_column(encoded.dictionary), encoded.indices.to_numpy()
        window_keys = versions.keys_of_rows(table, self._named)
        of_no_window = table["id"].is_null().to_numpy()
        drop = np.zeros(len(table), bool)
        for name in self.set_names:
            redone = np.isin(
                unit_keys, self._keys[(self._sets == name) & (self._positions > position)]
            )[unit]
            if windows := self.window_sets.get(name):
                in_set = np.isin(window_keys[redone], windows.keys).any(axis=1)
                redone[redone] = in_set | of_no_window[redone]
            drop |= redone
        return drop


async def _remove_files(
    folder: Folder, files: OutputFiles, dropped: set[str], newer: list[Ledger]
) -> None:
    """Delete the files of dropped rows, except those that a newer row has written again."""
    names = {uri.rpartition("/")[2] for uri in dropped}
    for ledger in newer:
        if ledger.rows and (found := await folder.read_table(ledger.part.results)):
            names -= {uri.rpartition("/")[2] for uri in found[0][files.column].to_pylist()}
    await folder.delete(join(files.folder, name) for name in names)
