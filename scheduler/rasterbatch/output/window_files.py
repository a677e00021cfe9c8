"""Storing the log of a folder's windows, and the outlines of its fields."""

import asyncio
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.output.folder import STATE, WINDOW_LOG, Folder, StoredTable, encode
from rasterbatch.planning import hashing
from rasterbatch.planning.window_log import Intervals, WindowLog
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.storage.backend import ABSENT

_NUMBERS = ("epoch", "outdated_before", "removal_epoch")
_ARRAYS = ("keys", "fingerprints", "objects", "redrawn", "touched", "outdated")


class StoredLog(NamedTuple):
    log: WindowLog
    etag: str | None = ABSENT


class Outlines(NamedTuple):
    """The fields of a folder, as the columns `id` and `geometry` (WKB)."""

    table: pa.Table
    crs: str | None
    """As WKT; None where the fields have none."""


def decode_log(stored: StoredTable) -> StoredLog:
    table = stored.read()
    intervals = Intervals(
        pc.list_parent_indices(table["starts"]).to_numpy(),
        *(pc.list_flatten(table[name]).to_numpy() for name in ("starts", "stops")),
    )
    log = WindowLog(
        **{name: stored.header[name] for name in _NUMBERS},
        intervals=intervals,
        **{name: table[name].to_numpy() for name in _ARRAYS},
    )
    return StoredLog(log, stored.etag)


async def write_log(folder: Folder, log: WindowLog, over: StoredLog) -> StoredLog:
    data = await asyncio.to_thread(_encode_log, log)
    return StoredLog(log, await folder.write(WINDOW_LOG, data, over=over.etag))


def _encode_log(log: WindowLog) -> bytes:
    intervals = log.intervals.take(np.argsort(log.intervals.window, kind="stable"))
    offsets = np.searchsorted(intervals.window, np.arange(len(log) + 1)).astype(np.int32)
    table = pa.table(
        {
            **{name: getattr(log, name) for name in _ARRAYS},
            "starts": pa.ListArray.from_arrays(offsets, intervals.start),
            "stops": pa.ListArray.from_arrays(offsets, intervals.stop),
        }
    )
    header = {name: getattr(log, name) for name in _NUMBERS}
    return encode([table], table.schema, header, compression="zstd")


def outlines_name(log: WindowLog) -> str:
    return f"{STATE}/outlines-{log.epoch}.parquet"


async def read_outlines(folder: Folder, log: WindowLog) -> Outlines | None:
    stored = await folder.read_table(outlines_name(log))
    if stored is None:
        return None
    return Outlines(await asyncio.to_thread(stored.read), stored.header["crs"])


async def write_outlines(
    folder: Folder, windows: Windows, log: WindowLog, before: WindowLog
) -> None:
    """Store the fields for exports, together with the removed fields that still have rows."""
    tables = [pa.table({"id": windows.ids, "geometry": pa.array(windows.wkb, pa.large_binary())})]
    removed = log.touched & ~log.present
    if removed.any() and (earlier := await read_outlines(folder, before)):
        keys = hashing.mix(hashing.of_column(earlier.table["id"]))
        if earlier.crs == windows.crs:
            tables.append(earlier.table.filter(np.isin(keys, log.keys[removed])))
    header = {"crs": windows.crs}
    data = await asyncio.to_thread(encode, tables, tables[0].schema, header, compression="zstd")
    await folder.write(outlines_name(log), data)
