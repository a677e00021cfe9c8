"""Ledgers: which units each results file completes, in which version and for which windows.

A ledger is written before its results file, whose header says how many ledger entries it covers. So
the one atomic write of the results file commits both, and a kill leaves at worst some extra
entries, which are ignored.
"""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rasterbatch.output.folder import LEDGERS, RESULTS, WINDOW_SETS, Folder, Part
from rasterbatch.planning.resume import EXTENT, History
from rasterbatch.planning.versions import EVERY_WINDOW, WindowDigests
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.uris import join

SCHEMA = pa.schema(
    {
        "key": pa.uint64(),
        "windows": pa.uint64(),
        # Whether the unit was computed from scratch, so that its earlier entries no longer count.
        "fresh": pa.bool_(),
        # Whether this entry may supersede rows of earlier parts.
        "replaces": pa.bool_(),
        "code": pa.uint64(),
        "etag_listed": pa.uint64(),
        "etag_read": pa.uint64(),
        "size_listed": pa.uint64(),
        "size_read": pa.uint64(),
        "time_listed": pa.uint64(),
        **dict.fromkeys(EXTENT, pa.float64()),
        # The fingerprints of the windows that no earlier entry had found on a raster.
        "first_touched": pa.list_(pa.uint64()),
    }
)


@dataclass(slots=True)
class Ledger:
    """The units that one results file completes, as a table of `SCHEMA`."""

    part: Part
    entries: pa.Table
    schema: pa.Schema
    """The schema of the results file."""
    rows: int
    settled: bool = False
    """Whether it is finalized: it matches its results file, and superseded rows are dropped."""

    async def save(self, folder: Folder) -> None:
        schema = base64.b64encode(self.schema.serialize()).decode()
        await folder.write_table(
            self.part.ledger, self.entries, schema=schema, rows=self.rows, settled=self.settled
        )


async def load_ledgers(
    folder: Folder, known: list[Ledger] | None = None
) -> tuple[list[Ledger], list[Part]]:
    """Return the ledgers of all results files, oldest first, and the parts with only a ledger.

    Ledgers in `known` are not read again. A results file without a ledger is an InputError.
    """
    present = set(await folder.parts(RESULTS))
    recorded = await folder.parts(LEDGERS)
    if strays := present.difference(recorded):
        # Another shard may have removed both files between the two listings.
        strays.intersection_update(await folder.parts(RESULTS))
    if strays:
        raise InputError(
            f"{folder.uri(min(strays).results)} has no ledger in {LEDGERS}, so its rows would be "
            "repeated; remove it to have its work done again, or use --overwrite"
        )
    held: dict[Part, Ledger | None] = {ledger.part: ledger for ledger in known or ()}
    unread = [part for part in recorded if part in present and part not in held]
    held |= zip(unread, await concurrently(_load(folder, part) for part in unread), strict=True)
    ledgers = [held.get(part) for part in recorded if part in present]
    return list(filter(None, ledgers)), [part for part in recorded if part not in present]


async def _load(folder: Folder, part: Part) -> Ledger | None:
    if (found := await folder.read_table(part.ledger)) is None:
        return None
    entries, header = found
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(header["schema"])))
    ledger = Ledger(part, entries, schema, header["rows"], header["settled"])
    if not ledger.settled and (results := await folder.read_table(part.results)):
        ledger.entries = entries.slice(0, results[1]["entries"])
        ledger.schema, ledger.rows = results[0].schema, results[0].num_rows
    return ledger


def all_entries(ledgers: list[Ledger]) -> pa.Table:
    return pa.concat_tables(
        [SCHEMA.empty_table(), *(ledger.entries.cast(SCHEMA) for ledger in ledgers)]
    )


def touched(ledgers: list[Ledger]) -> np.ndarray:
    """Return the fingerprints of every window that has been found on some raster."""
    return all_entries(ledgers)["first_touched"].combine_chunks().flatten().to_numpy()  # type: ignore[no-any-return]


async def load_history(folder: Folder, ledgers: list[Ledger]) -> History:
    entries = all_entries(ledgers)
    return History(entries, await load_window_sets(folder, entries["windows"].unique().to_pylist()))


async def load_window_sets(folder: Folder, names: list[int]) -> dict[int, WindowDigests]:
    """Return the stored window sets by name, leaving out any whose file is missing."""
    names = [name for name in names if name != EVERY_WINDOW]
    found: list[Any] = await concurrently(folder.read_table(_set_file(name)) for name in names)
    return {
        name: WindowDigests(*(column.to_numpy() for column in stored[0].columns))
        for name, stored in zip(names, found, strict=True)
        if stored
    }


async def save_window_set(folder: Folder, windows: WindowDigests) -> None:
    await folder.write_table(_set_file(windows.name), pa.table(windows._asdict()))


def _set_file(name: int) -> str:
    return join(WINDOW_SETS, f"{name:016x}.parquet")
