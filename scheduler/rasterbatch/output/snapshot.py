"""Reading an output folder without changing it, also while a run is writing to it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from rasterbatch.output import identity
from rasterbatch.output.folder import RESULTS, Folder, Part
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.tasks import schemas


class Outlines(NamedTuple):
    """The fields of a folder, as the columns `id` and `geometry` (WKB)."""

    table: pa.Table
    crs: str | None
    """As WKT; None where the fields have none."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The rows that a folder held at one moment, each of them once."""

    job: dict[str, Any]
    """What the folder's job computes, such as its `task` and `stats`."""
    schema: pa.Schema
    _folder: Folder
    _parts: list[Part]

    @classmethod
    async def of(cls, folder: Folder) -> "Snapshot":
        """Raise InputError if `folder` is not an output folder."""
        if (job := await identity.stored_identity(folder)) is None:
            raise InputError(f"{folder.root} is not an output folder; give the --out of a run")
        parts = await folder.parts(RESULTS)
        found = [await folder.read_table(part.results) for part in parts]
        schema = schemas.unify(pa.schema([]), *(each[0].schema for each in found if each))
        return cls(job, schema, folder, parts)

    async def tables(self) -> AsyncIterator[pa.Table]:
        """Yield the rows in no set order, as tables of `schema` that take some tens of MB."""
        for part in self._parts:
            if found := await self._folder.read_table(part.results):
                yield schemas.conform(found[0], self.schema)

    async def outlines(self) -> Outlines | None:
        """Return the fields' outlines; None for other windows, or before a run has stored them."""
        found = await self._folder.read_table("_state/outlines.parquet")
        return found and Outlines(found[0], found[1]["crs"])
