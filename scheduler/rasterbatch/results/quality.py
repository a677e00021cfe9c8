"""How much of each field the rows of an output folder saw."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.output.folder import HEAD, UNTOUCHED, Folder
from rasterbatch.output.snapshot import Snapshot
from rasterbatch.results.groups import in_groups
from rasterbatch.results.rows import BUILT_IN_TASKS, Rows, distinct, has_valid_fraction
from rasterbatch.results.series import THIN_BELOW
from rasterbatch.results.spill import Spill
from rasterbatch_workers.core.arrays import Floats

MOST_LISTED = 50


class Day(NamedTuple):
    date: date
    observations: int
    """The fields that have a row that day, or the rows if the job has no fields."""
    clear_share: float
    """Their mean `valid_fraction`. A field counts once, with its highest."""
    seen_share: float
    """The share of them that are not thin."""


class Listed(NamedTuple):
    """A number of fields, and a description of the first few."""

    total: int = 0
    first: tuple[str, ...] = ()


@dataclass(slots=True)
class Quality:
    has_fields: bool
    untouched: Listed
    rows: int = 0
    clear_share: float | None = None
    """The mean `valid_fraction` of all rows; None if they have none."""
    empty_rows: int = 0
    days: list[Day] = field(default_factory=list)
    fields: int = 0
    """How many fields have a `valid_fraction`."""
    never_valid: Listed = field(default_factory=Listed)


class Stored(NamedTuple):
    """What `read` has taken from a folder."""

    snapshot: Snapshot
    tables: Spill
    untouched: Listed


async def read(folder: Folder, spill: Spill) -> Stored | None:
    """Copy the folder's rows into `spill`. Return None if no run has got as far as its job."""
    if await folder.read(HEAD) is None:
        return None
    snapshot = await Snapshot.of(folder)
    async for table in snapshot.tables():
        spill.append(table)
    untouched = Listed()
    if found := await folder.read_table(UNTOUCHED):
        first = next(found.batches(), found.schema.empty_table())[:MOST_LISTED].to_pylist()
        untouched = Listed(found.rows, tuple("{id} ({reason})".format_map(row) for row in first))
    return Stored(snapshot, spill, untouched)


def measure(stored: Stored) -> Quality:
    """Return the quality of the rows, holding only the fields' ids and one day's rows at once."""
    job, schema = stored.snapshot.job, stored.snapshot.schema
    has_fields = job.get("windows", "").startswith("fields")
    quality = Quality(has_fields, stored.untouched, stored.tables.rows)
    if not has_valid_fraction(schema):
        return quality
    rows = Rows(job, schema, stored.tables)
    with Spill() as shares:
        total = 0.0
        for table in _shares(rows):
            shares.append(table)
            total += table["share"].to_numpy().sum()
            quality.empty_rows += int((table["share"].to_numpy() == 0).sum())
        if not shares.rows:
            return quality
        quality.clear_share = total / shares.rows
        if has_fields:
            kind = rows.schema.field("id").type
            ids = distinct((table["id"] for table in shares), kind)
            valid = distinct((t["id"].filter(pc.greater(t["share"], 0)) for t in shares), kind)
            never = ids.filter(pc.invert(pc.is_in(ids, valid)))
            quality.fields = len(ids)
            first = tuple(map(str, never[:MOST_LISTED].to_pylist()))
            quality.never_valid = Listed(len(never), first)
        dated = (table.filter(table["day"].is_valid()) for table in shares)
        quality.days = [_day(table, has_fields) for table in in_groups(dated, ["day"])]
    return quality


def _shares(rows: Rows) -> Iterator[pa.Table]:
    """Yield the `id`, UTC `day` and valid `share` of the rows that state such a share."""
    for table in rows:
        shares: Floats = table["valid_fraction"].cast(pa.float64(), safe=False).to_numpy()
        days = table["date"].cast(pa.date32()) if "date" in rows.keys else None
        columns = {
            "id": table["id"],
            "day": pa.nulls(len(table), pa.date32()) if days is None else days,
            "share": np.nan_to_num(shares).clip(0, 1),
        }
        # A built-in task states no share only for a field that holds no pixel at all.
        is_built_in = rows.job.get("task") in BUILT_IN_TASKS
        yield pa.table(columns).filter(~np.isnan(shares) | is_built_in)


def _day(table: pa.Table, has_fields: bool) -> Day:
    column = table["share"]
    if has_fields:
        column = table.group_by("id", use_threads=False).aggregate([("share", "max")])["share_max"]
    shares = column.to_numpy()
    seen_share = float((shares >= THIN_BELOW).mean())
    return Day(table["day"][0].as_py(), len(shares), float(shares.mean()), seen_share)
