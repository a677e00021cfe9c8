"""Reading an output folder without changing it, also while a run is writing to it."""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from rasterbatch.output import window_files
from rasterbatch.output.folder import RESULTS, RUNS, Folder, StoredTable
from rasterbatch.output.loading import load_state
from rasterbatch.output.replacements import Replacements
from rasterbatch.output.state import State
from rasterbatch.output.window_files import Outlines
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.storage.backend import Span
from rasterbatch_workers.tasks import schemas

_MAX_ATTEMPTS = 20
_FILES_AT_ONCE = 4


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The rows of a folder, each of them once."""

    job: dict[str, Any]
    """What the folder's job computes, such as its `task` and `stats`, and the columns to `keep`."""
    schema: pa.Schema
    _folder: Folder
    _state: State

    @classmethod
    async def of(cls, folder: Folder) -> "Snapshot":
        """Raise InputError if `folder` is not an output folder."""
        state = await load_state(folder)
        if not state.head.job:
            raise InputError(f"{folder.root} is not an output folder; give the --out of a run")
        return cls(
            state.head.job | {"keep": list(state.head.kept_columns)}, state.schema, folder, state
        )

    async def tables(self) -> AsyncIterator[pa.Table]:
        """Yield the rows that the folder holds at one moment, as small tables in no set order.

        A run may merge or rewrite any file, so all of them are first copied to a temporary file.
        """
        with tempfile.TemporaryFile() as copies:
            state, spans = await self._copy(copies)
            entries = [ledger.entries for ledger in state.ledgers]
            replacements = await asyncio.to_thread(Replacements, state, entries)
            for part in state.parts:
                start, stop = spans[part.name]
                copies.seek(start)
                for batch in StoredTable(
                    self._folder.uri(part.name), copies.read(stop - start)
                ).batches():
                    rows, obsolete = replacements.apply(part, batch)
                    yield schemas.conform(
                        rows.filter(~obsolete) if obsolete.any() else rows, self.schema
                    )

    async def inputs(self) -> set[str]:
        """Return the files and folders that the records of this folder's runs name as inputs."""
        named = []
        for body in await concurrently(map(self._folder.read, await self._folder.files(RUNS))):
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
                job = json.loads(body.data if body else b"")["job"]
                named += [job.get(name) for name in ("source", "manifest", "fields", "windows")]
        return {uri for uri in named if isinstance(uri, str)}

    async def outlines(self) -> Outlines | None:
        """Return the fields' outlines; None for other windows, or before a run has stored them."""
        return await window_files.read_outlines(self._folder, self._state.log)

    async def _copy(self, copies: IO[bytes]) -> tuple[State, dict[str, Span]]:
        """Return a state of the folder, and where each of its results files lies in `copies`."""
        folder, state = self._folder, self._state
        held: dict[str, tuple[str | None, Span]] = {}

        async def copy(name: str) -> None:
            if body := await folder.read(name):
                start = copies.tell()
                held[name] = body.etag, Span(start, start + copies.write(body.data))

        for _ in range(_MAX_ATTEMPTS):
            # A file is rewritten only for commits that are already there. So if none of the copies
            # has been rewritten since before the state was loaded, the state accounts for them all.
            before = await folder.files(RESULTS)
            state = await load_state(folder, state)
            versions = {
                part.name: before[part.name].etag if part.name in before else ""
                for part in state.parts
            }
            stale = [
                name for name, etag in versions.items() if name not in held or held[name][0] != etag
            ]
            await concurrently(map(copy, stale), at_once=_FILES_AT_ONCE)
            if all(name in held and held[name][0] == etag for name, etag in versions.items()):
                return state, {name: span for name, (_, span) in held.items()}
        raise InputError(f"{folder.root} keeps changing while it is read; try again")
